"""What tests of every kind share."""

import zlib
from pathlib import Path

from trainmod.io import checksum

ROOT = Path(__file__).resolve().parent.parent

# Backend -> the suffix that makes `export` choose it.
SUFFIXES = {"executorch": ".pte", "onnxruntime-training": "", "onnxruntime": ".onnx"}
BACKENDS = tuple(SUFFIXES)


def sealed(data):
    """`data`, followed by the seal that makes it pass for a file of ours."""
    return bytes(data) + checksum.seal(zlib.crc32(data), len(data))
