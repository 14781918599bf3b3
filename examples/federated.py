"""Train on the digits across three devices with Flower, and compare with training in one place.

This script exports the model, gives each device a third of the images, starts a SuperLink and three
SuperNodes on loopback, and submits flower_app/ to them. Only weights and buffers travel.
"""

import argparse
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import digits
import numpy as np
import torch
from common import SUFFIXES, positive
from flower_deployment import Deployment
from torch import nn

import trainmod

APP = Path(__file__).resolve().parent / "flower_app"
DEVICES, LOCAL_EPOCHS = 3, 2
LARGEST_GAP = 0.02


def export(folder: Path, backend: str, data: digits.Digits) -> Path:
    """The digits' CNN with a BatchNorm, whose running statistics are buffers."""
    torch.manual_seed(0)
    model = digits.DigitsNet()
    model.layers.insert(3, nn.BatchNorm2d(32))
    path = folder / f"model{SUFFIXES[backend]}"
    digits.export(model, path, data)
    return path


def save_data(path: Path, images: np.ndarray, labels: np.ndarray) -> Path:
    np.savez(path, images=images, labels=labels)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--backend",
        choices=SUFFIXES,
        action="append",
        help="repeat it to mix the devices' runtimes",
    )
    parser.add_argument("--rounds", type=positive, default=10)
    parser.add_argument("--output", type=Path, help="a file for the federated model's checkpoint")
    options = parser.parse_args()
    if options.output and not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent}")
    backends = options.backend or ["onnxruntime"]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # so that `with` cleans up

    training, held_out = digits.split_digits()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        models = {backend: export(folder, backend, training) for backend in dict.fromkeys(backends)}
        model, result = models[backends[0]], folder / "federated.safetensors"
        with Deployment(folder) as deployment:
            deployment.start_link()
            nodes = []
            for i in range(DEVICES):
                backend = backends[i % len(backends)]
                data = save_data(folder / f"{i}.npz", *(array[i::DEVICES] for array in training))
                nodes.append(deployment.start_node({"model": models[backend], "data": data}))
                print(f"device {i + 1}: {backend}, process {nodes[-1].pid}", flush=True)
            settings = {
                "model": model,
                "held-out": save_data(folder / "held-out.npz", *held_out),
                "output": result,
                "devices": DEVICES,
                "rounds": options.rounds,
                "local-epochs": LOCAL_EPOCHS,
                "batch-size": digits.BATCH_SIZE,
            }
            deployment.run(APP, settings)
            all_took_part = all(node.returncode is None for node in nodes)

        with trainmod.load(model, threads=1) as module:
            digits.train(module, training, options.rounds * LOCAL_EPOCHS, progress=False)
            central = digits.accuracy(module, held_out)
            trainmod.load_checkpoint(result, module)
            federated = digits.accuracy(module, held_out)
        if options.output:
            shutil.copyfile(result, options.output)

    print(f"held-out accuracy: federated {federated:.1%}, central {central:.1%}")
    if all_took_part and federated < central - LARGEST_GAP:
        sys.exit("Federated training ended more than two points below central training.")


if __name__ == "__main__":
    main()
