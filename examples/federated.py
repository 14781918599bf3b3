"""Train on the digits across three devices with Flower, and compare with training in one place.

This process is the Flower server. Each device is a process that holds a third of the images and a
trainmod module, and talks to the server over loopback. Only the trained weights travel.
"""

import os

# Flower reads these when it is imported.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ.setdefault("FLWR_LOG_LEVEL", "ERROR")

import multiprocessing
import socket
import sys
from pathlib import Path

import numpy as np
from common import parser_with_backend, positive, temporary_artifact
from flwr.client import NumPyClient, start_client
from flwr.common import NDArrays, ndarrays_to_parameters
from flwr.server import ServerConfig, SimpleClientManager, start_server
from flwr.server.strategy import FedAvg

import trainmod

DEVICES, LOCAL_EPOCHS, BATCH_SIZE = 3, 2, 32
LARGEST_GAP = 0.02


def set_weights(module: trainmod.TrainingModule, values: NDArrays) -> None:
    for weight, value in zip(module.named_parameters().values(), values, strict=True):
        weight[...] = value


class Device(NumPyClient):
    def __init__(self, module: trainmod.TrainingModule, data: tuple[np.ndarray, ...]) -> None:
        self.module, self.data = module, data
        self.optimizer = trainmod.optim.AdamW(module.named_parameters())

    def fit(self, parameters: NDArrays, config: dict) -> tuple[NDArrays, int, dict]:
        set_weights(self.module, parameters)
        self.optimizer.lr = config["lr"]
        trainmod.Trainer(self.module, self.optimizer).fit(
            self.data,
            epochs=LOCAL_EPOCHS,
            batch_size=BATCH_SIZE,
            seed=config["round"],
            progress=False,
        )
        return list(self.module.named_parameters().values()), len(self.data[0]), {}


def run_device(address: str, path: Path, data: tuple[np.ndarray, ...]) -> None:
    with trainmod.load(path, threads=1) as module:
        start_client(server_address=address, client=Device(module, data).to_client(), insecure=True)


class Fleet(SimpleClientManager):
    """Starts the devices once the server listens, and ends the run if one of them dies."""

    def __init__(self, devices: list) -> None:
        super().__init__()
        self.devices = devices

    def wait_for(self, num_clients: int, timeout: int = 1) -> bool:
        for device in self.devices:
            if device.pid is None:
                device.start()
        while not super().wait_for(num_clients, timeout):
            if not all(device.is_alive() for device in self.devices):
                sys.exit("A device's process ended early.")
        return True


def federate(path: Path, data: tuple[np.ndarray, ...], strategy: FedAvg, rounds: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    spawn = multiprocessing.get_context("spawn")
    shards = [tuple(array[i::DEVICES] for array in data) for i in range(DEVICES)]
    devices = [spawn.Process(target=run_device, args=(address, path, shard)) for shard in shards]
    try:
        start_server(
            server_address=address,
            client_manager=Fleet(devices),
            strategy=strategy,
            config=ServerConfig(rounds),
        )
        for device in devices:
            device.join()
    finally:
        for device in filter(lambda device: device.is_alive(), devices):
            device.terminate()


def main() -> None:
    import digits  # Not at the top, where each device would import it, and torch with it.

    parser = parser_with_backend(__doc__)
    parser.add_argument("--rounds", type=positive, default=10)
    options = parser.parse_args()

    training, held_out = digits.split_digits()
    schedule = trainmod.optim.cosine_schedule(1e-2, options.rounds)
    with temporary_artifact(options.backend) as path:
        digits.export(path, training)
        with trainmod.load(path, threads=1) as module:
            digits.train(module, training, options.rounds * LOCAL_EPOCHS, progress=False)
            central = digits.accuracy(module, held_out)

        with trainmod.load(path, threads=1) as module:

            def score(number: int, weights: NDArrays, config: dict) -> None:
                set_weights(module, weights)
                print(
                    f"round {number}: accuracy {digits.accuracy(module, held_out):.1%}", flush=True
                )

            strategy = FedAvg(
                initial_parameters=ndarrays_to_parameters([*module.named_parameters().values()]),
                on_fit_config_fn=lambda number: {"round": number, "lr": schedule(number - 1)},
                evaluate_fn=score,
                fraction_evaluate=0,
                min_fit_clients=DEVICES,
                min_available_clients=DEVICES,
                accept_failures=False,
            )
            federate(path, training, strategy, options.rounds)
            federated = digits.accuracy(module, held_out)

    print(f"held-out accuracy: federated {federated:.1%}, central {central:.1%}")
    if federated < central - LARGEST_GAP:
        sys.exit("Federated training ended more than two points below central training.")


if __name__ == "__main__":
    main()
