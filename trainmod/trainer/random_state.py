"""The state of the generators that may shuffle or augment a run's data, as JSON can hold it."""

from __future__ import annotations

import base64
import json
import random
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from trainmod.trainer.batches import Batches


class RandomState:
    """Python's, NumPy's and torch's global generators, and those of any DataLoader."""

    def __init__(self, data: Iterable[Batches]) -> None:
        self._data = [batches for batches in data if batches.runs_user_code]

    def get(self) -> dict[str, Any]:
        if not self._data:
            return {}
        torch_states = (bytes(generator.get_state().numpy()) for generator in self._of_torch())
        return {
            "python": json.dumps(random.getstate()),
            "numpy": json.dumps(np.random.get_state(legacy=False), default=np.ndarray.tolist),
            "torch": [base64.b64encode(state).decode() for state in torch_states],
        }

    def set(self, state: Mapping[str, Any]) -> None:
        if not self._data:
            return
        if "python" in state:
            version, words, gauss = json.loads(state["python"])
            random.setstate((version, tuple(words), gauss))
        if "numpy" in state:
            np.random.set_state(json.loads(state["numpy"]))
        for generator, text in zip(self._of_torch(), state.get("torch", ()), strict=False):
            generator.set_state(generator.get_state().new_tensor(list(base64.b64decode(text))))

    def _of_torch(self) -> list[Any]:
        torch = sys.modules.get("torch")
        if torch is None:
            return []
        parts = (part for batches in self._data for part in batches.parts())
        own = (getattr(part, "generator", None) for part in parts)
        return [torch.default_generator, *(g for g in own if isinstance(g, torch.Generator))]
