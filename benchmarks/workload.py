"""One model at one batch size, and the folder of files prepared for it."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Batch = tuple[np.ndarray, ...]

MODELS = ("xor", "mlp", "cnn", "mobilenet_v2", "lstm_state", "minilm", "smollm_lora")
# Two of reference/large.py, each with a smaller one that runs in the same rounds.
SMALLER = {"lstm_long": "lstm_240", "large_table": "table_10k"}
DEFAULT_MODELS = (*MODELS, *SMALLER)
# The others there, which run only when they are asked for.
OPTIONAL_MODELS = ("qwen_lora", "smollm_long")
LARGE_MODELS = ("minilm", "smollm_lora")
# These also run with a batch that is so many times their own.
GROWTH_MODELS = ("mlp", "cnn")
GROWTH = 10


@dataclass(frozen=True)
class Workload:
    reference: str
    cache: str
    model: str
    scale: int = 1

    @property
    def name(self) -> str:
        return self.model if self.scale == 1 else f"{self.model}-x{self.scale}"

    @property
    def folder(self) -> Path:
        return Path(self.cache, self.name)

    @property
    def oracle(self) -> Path:
        return self.folder / "oracle"

    def facts(self) -> dict[str, Any]:
        """What `oracle.prepare` returned."""
        return json.loads((self.oracle / "prepared.json").read_text())["value"]

    def batch(self, draw: int) -> Batch:
        files = sorted((self.oracle / str(draw)).glob("input_*.npy"))
        return tuple(np.load(file) for file in files)

    def gradients(self, draw: int) -> Path:
        return self.oracle / str(draw) / "gradients"
