"""Python code that reads a tensor's value: fine for a constant, an error for anything else."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from trainmod.errors import ExportError
from trainmod.exporter.capture.location import Location
from trainmod.exporter.ir import dims, ops
from trainmod.exporter.ir.evaluate import evaluate
from trainmod.exporter.ir.value import Value, walk

DATA_DEPENDENT = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)

READERS: dict[str, Any] = {
    "aten::_local_scalar_dense": lambda x: x.item(),
    "aten::equal": np.array_equal,
    "aten::allclose": np.allclose,
}


def data_dependent(location: Location) -> ExportError:
    return ExportError(
        f"data-dependent control flow cannot be exported: the code {location} reads a tensor's "
        "value (an `if` on a tensor, .item(), .tolist() or .numpy()), and that value changes from "
        "step to step. Keep it a tensor: compute both branches and choose with torch.where."
    )


def read(name: str, args: Sequence[Any], location: Location, seen: dict[str, Location]) -> Any:
    """The answer of one of READERS. The named constants that it rests on are added to `seen`."""
    values = [x for x in args if isinstance(x, Value)]
    if _is_draw_below_zero(values[0]):
        return False
    for value in walk(values):
        if value.op == "refused":
            raise ExportError(value["why"])
        if value.op in ("input", "state", "size") or not dims.is_static(*value.shape):
            raise data_dependent(location)
        if value.op == "constant" and value["name"] is not None:
            seen.setdefault(value["name"], location)
    return READERS[name](*evaluate(values), *args[len(values) :])


def _is_draw_below_zero(value: Value) -> bool:
    """LayerDrop tests `torch.rand([]) < p` even when it is switched off, with p = 0."""
    return (
        value.op == "lt" and value.inputs[0].op == "uniform" and ops.scalar_of(value.inputs[1]) == 0
    )
