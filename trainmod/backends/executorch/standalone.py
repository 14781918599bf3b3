"""One model of a standalone export, run as an app would: through the plain `Module`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainmod.arrays import Array
from trainmod.backends.executorch import runtime


class Runner:
    """No module may change the number of the runtime's threads while one of these is in use."""

    def __init__(self, path: Path, weights: Path | None, options: Mapping[str, Any]) -> None:
        """The bindings always map the files, which is all that `options` can ask for."""
        load = runtime.bindings()._load_for_executorch
        with runtime.Pool.lock:
            self._module = load(str(path), weights and str(weights))

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        with runtime.Pool.lock:
            results = self._module.forward([runtime.as_tensor(np.array(x)) for x in inputs])
        return [np.array(runtime.as_array(result)) for result in results]
