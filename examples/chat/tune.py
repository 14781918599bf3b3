"""Tune an exported chat model on a JSONL file of conversations. Run it again to resume."""

import argparse
import hashlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path

import conversations
import numpy as np
from bundle import ADAPTER_CONFIG, Bundle, at_least, run
from template import IGNORED, Example

import trainmod

Batch = tuple[np.ndarray, np.ndarray]


class Shuffled:
    """One example a batch, in an order that depends only on the epoch."""

    def __init__(self, examples: list[Example]) -> None:
        self._examples = examples
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return len(self._examples)

    def __iter__(self) -> Iterator[Batch]:
        for index in np.random.default_rng(self._epoch).permutation(len(self)):
            tokens, labels = self._examples[index]
            yield np.array([tokens]), np.array([labels])


def count_labels(batch: Batch) -> int:
    return int((batch[1][:, 1:] != IGNORED).sum())


def checkpoint_for(bundle: Bundle, options: argparse.Namespace) -> Path:
    """A file of its own for each export, data and setting, so that only the same run resumes."""
    digest = hashlib.sha256(options.data.read_bytes())
    digest.update((bundle.folder / ADAPTER_CONFIG).read_bytes())
    digest.update(repr((bundle.length, options.lr, options.accumulate)).encode())
    return bundle.folder / f"checkpoint-{digest.hexdigest()[:8]}.safetensors"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="what export.py wrote")
    add("data", type=Path, help='on each line, {"messages": [{"role": ..., "content": ...}, ...]}')
    add("--adapter", type=Path, help="where to write it (default: FOLDER/adapter)")
    add("--epochs", type=at_least(1), default=3)
    add("--lr", type=at_least(0, float), default=1e-3)
    add("--accumulate", type=at_least(1), default=1, help="conversations in an update")
    add("--checkpoint-every", type=at_least(1), default=10, help="in updates")
    add("--threads", type=at_least(1))
    return parser.parse_args()


def main() -> None:
    options = parse()
    bundle = Bundle.read(options.folder)
    adapter = options.adapter or bundle.folder / "adapter"
    data = conversations.read(options.data, bundle.template(), bundle.length)
    print(f"Conversations: {data.conversations}. Cut to {bundle.length} tokens: {data.cut}.")
    if data.left_out:
        print(f"Left out, as the cut came before the assistant's first turn: {data.left_out}.")
    checkpoint = checkpoint_for(bundle, options)
    if checkpoint.exists():
        print(f"Resuming from {checkpoint}")

    with bundle.load(options.threads) as module:
        updates = options.epochs * math.ceil(len(data.examples) / options.accumulate)
        schedule = trainmod.optim.cosine_schedule(options.lr, updates)
        optimizer = trainmod.optim.AdamW(module.named_parameters(), schedule)
        trainer = trainmod.Trainer(
            module, optimizer, accumulate=options.accumulate, max_grad_norm=1.0
        )

        def after_epoch(logs: dict[str, float]) -> None:
            bundle.save_adapter(module, adapter)
            print(f"epoch {logs['epoch']}: loss {logs['loss']:.3f}", flush=True)

        try:
            trainer.fit(
                Shuffled(data.examples),
                epochs=options.epochs,
                batch_weight=count_labels,
                checkpoint=checkpoint,
                checkpoint_every=options.checkpoint_every,
                resume=True,
                callback=after_epoch,
            )
        except KeyboardInterrupt:
            sys.exit("Stopped. Run the same command to resume.")
        bundle.save_adapter(module, adapter)
    print(f"Saved the adapter in {adapter}")


if __name__ == "__main__":
    run(main)
