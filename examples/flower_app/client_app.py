"""A device's part of a round. Its SuperNode's `--node-config` names its `model` and its `data`."""

import numpy as np
from exchange import pack, unpack
from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

import trainmod

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    config, number = context.run_config, message.content["config"]["server-round"]
    schedule = trainmod.optim.cosine_schedule(config["lr"], config["rounds"])
    with np.load(context.node_config["data"]) as data:
        images, labels = data["images"], data["labels"]

    with trainmod.load(context.node_config["model"], threads=1) as module:
        unpack(message.content["arrays"], module)
        optimizer = trainmod.optim.AdamW(module.named_parameters(), schedule(number - 1))
        history = trainmod.Trainer(module, optimizer).fit(
            (images, labels),
            epochs=config["local-epochs"],
            batch_size=config["batch-size"],
            seed=number,
            progress=False,
        )
        metrics = MetricRecord({"num-examples": len(labels), "loss": history["loss"][-1]})
        return Message(RecordDict({"arrays": pack(module), "metrics": metrics}), reply_to=message)
