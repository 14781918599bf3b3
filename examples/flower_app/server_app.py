"""The server's part: average what the devices send, and score and save it after each round."""

import time
from collections.abc import Iterable

import numpy as np
from exchange import pack, unpack
from flwr.app import ArrayRecord, Context, Message, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

import trainmod

app = ServerApp()


class AverageOfSurvivors(FedAvg):
    """FedAvg that goes on while any device answers, and counts those that did."""

    def __init__(self) -> None:
        super().__init__(fraction_evaluate=0.0, min_train_nodes=1, min_available_nodes=1)
        self.answers = 0

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        failures = [reply for reply in replies if reply.has_error()]
        for reply in failures:
            print(f"A device dropped out of round {server_round}: {reply.error.reason}")
        self.answers = len(replies) - len(failures)
        if not self.answers:
            raise RuntimeError(f"No device finished round {server_round}.")
        return super().aggregate_train(server_round, replies)


def wait_for_devices(grid: Grid, count: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while (joined := len(list(grid.get_node_ids()))) < count:
        if time.monotonic() > deadline:
            raise RuntimeError(f"Only {joined} of {count} devices joined in {seconds} s.")
        time.sleep(1)


def accuracy(module: trainmod.TrainingModule, path: str, batch_size: int) -> float:
    with np.load(path) as data:
        images, labels = data["images"], data["labels"]
    batches = np.split(images, range(batch_size, len(images), batch_size))
    logits = np.concatenate([module.predict("forward", (batch,))["logits"] for batch in batches])
    return float(np.mean(logits.argmax(1) == labels))


@app.main()
def main(grid: Grid, context: Context) -> None:
    config, strategy = context.run_config, AverageOfSurvivors()
    with trainmod.load(config["model"], threads=1) as module:

        def after_round(number: int, arrays: ArrayRecord) -> MetricRecord:
            unpack(arrays, module)
            score = accuracy(module, config["held-out"], config["batch-size"])
            if number:  # Flower also scores the initial weights, as round 0.
                trainmod.save_checkpoint(config["output"], module)
                print(f"round {number}: {strategy.answers} devices, accuracy {score:.1%}")
            return MetricRecord({"accuracy": score})

        wait_for_devices(grid, config["devices"], config["round-timeout"])
        strategy.start(
            grid,
            pack(module),
            num_rounds=config["rounds"],
            timeout=config["round-timeout"],
            evaluate_fn=after_round,
        )
