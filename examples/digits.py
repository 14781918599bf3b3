"""Export a small CNN, and train it on scikit-learn's handwritten digits on each backend."""

import argparse
import math
import sys
import time
from pathlib import Path

import numpy as np
import torch
from common import SUFFIXES, positive, temporary_artifact
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import trainmod

BATCH_SIZE = 32
LEAST_ACCURACY = 0.97

Digits = tuple[np.ndarray, np.ndarray]


class DigitsNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(32 * 4 * 4, 10),
        )

    def forward(self, image: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.layers(image)
        return nn.functional.cross_entropy(logits, label), logits


def split_digits() -> tuple[Digits, Digits]:
    """1,437 images to train on and 360 held out, each with their labels."""
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    x, x_test, y, y_test = train_test_split(
        images, digits.target.astype(np.int64), test_size=0.2, random_state=0
    )
    return (x, y), (x_test, y_test)


def export(model: DigitsNet, path: Path, data: Digits) -> None:
    example = tuple(torch.from_numpy(array[:BATCH_SIZE]) for array in data)
    batch = {0: torch.export.Dim("batch", max=BATCH_SIZE)}
    trainmod.export(
        model, example, path, output_names=("loss", "logits"), dynamic_shapes=(batch, batch)
    )


def train(module: trainmod.TrainingModule, data: Digits, epochs: int, progress: bool) -> int:
    """Returns the number of steps made."""
    steps = epochs * math.ceil(len(data[0]) / BATCH_SIZE)
    schedule = trainmod.optim.cosine_schedule(1e-2, steps, warmup_steps=steps // 10)
    optimizer = trainmod.optim.AdamW(module.named_parameters(), schedule)
    trainer = trainmod.Trainer(module, optimizer)
    trainer.fit(data, epochs=epochs, batch_size=BATCH_SIZE, progress=progress)
    return steps


def accuracy(module: trainmod.TrainingModule, data: Digits) -> float:
    images, labels = data
    batches = np.split(images, range(BATCH_SIZE, len(images), BATCH_SIZE))
    logits = np.concatenate([module.predict("forward", (batch,))["logits"] for batch in batches])
    return float(np.mean(logits.argmax(1) == labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=SUFFIXES, action="append", help="may be repeated")
    parser.add_argument("--epochs", type=positive, default=10)
    options = parser.parse_args()

    training, held_out = split_digits()
    scores = []
    for backend in options.backend or ("executorch", "onnxruntime-training"):
        with temporary_artifact(backend) as path:
            print(f"Exporting for {backend}...", flush=True)
            torch.manual_seed(0)
            export(DigitsNet(), path, training)
            with trainmod.load(path) as module:
                start = time.perf_counter()
                steps = train(module, training, options.epochs, progress=True)
                step_ms = 1000 * (time.perf_counter() - start) / steps
                scores.append(accuracy(module, held_out))
        print(f"{backend}: held-out accuracy {scores[-1]:.1%}, {step_ms:.2f} ms per step")
    if min(scores) < LEAST_ACCURACY:
        sys.exit(f"The accuracy is below {LEAST_ACCURACY:.0%}.")


if __name__ == "__main__":
    main()
