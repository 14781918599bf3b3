"""What tests of every kind share."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Backend -> the suffix that makes `export` choose it.
SUFFIXES = {"executorch": ".pte", "onnxruntime-training": "", "onnxruntime": ".onnx"}
BACKENDS = tuple(SUFFIXES)
