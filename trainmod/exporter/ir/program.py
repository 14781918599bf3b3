"""What a lowering is given: each method's graphs, the first weights, and the manifest."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from trainmod.exporter.ir.value import Value
from trainmod.formats.manifest import Manifest


@dataclass(frozen=True)
class Method:
    """The graphs of one method, in the order of its entry in the manifest.

    A result can be any value: a leaf, or the same one as another result. Leaves of one name are the
    same tensor, in every graph. A graph may read state that only another method trains. Constants
    with the same contents share one array object, in every graph of a program.
    """

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    gradients: tuple[Value, ...]
    # Each buffer's value after the step.
    updates: tuple[Value, ...]
    eval_outputs: tuple[Value, ...]

    @property
    def training_results(self) -> tuple[Value, ...]:
        return self.outputs + self.gradients + self.updates


@dataclass(frozen=True)
class Program:
    manifest: Manifest
    methods: dict[str, Method]
    state: dict[str, np.ndarray[Any, Any]]
