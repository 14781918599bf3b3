"""What the examples share: the choice of backend, and a place for the exported model."""

import argparse
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

# trainmod.export picks the backend from the path's suffix.
SUFFIXES = {"executorch": ".pte", "onnxruntime-training": "", "onnxruntime": ".onnx"}


def parser_with_backend(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--backend", choices=SUFFIXES, default="onnxruntime")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but is {text}")
    return int(text)


@contextlib.contextmanager
def temporary_artifact(backend: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "model" + SUFFIXES[backend])
