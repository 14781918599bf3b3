"""Python code that reads a tensor's value: fine for a constant, an error for anything else."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trainmod.errors import ExportError
from trainmod.frontends.torch import compat
from trainmod.frontends.torch.tracing.location import Location, frames_from
from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.evaluate import evaluate
from trainmod.ir.graph import walk
from trainmod.ir.value import Value


def data_dependent(location: Location) -> ExportError:
    return ExportError(
        f"data-dependent control flow cannot be exported: the code {location} reads a tensor's "
        "value (an `if` on a tensor, .item(), .tolist() or .numpy()), and that value changes from "
        "step to step. Keep it a tensor: compute both branches and choose with torch.where."
    )


def read(
    reader: Callable[..., Any], args: Sequence[Any], location: Location, seen: dict[str, Location]
) -> Any:
    """`reader` of `args` as arrays. The named constants that it rests on are added to `seen`."""
    values = [x for x in args if isinstance(x, Value)]
    if _is_draw_below_zero(values[0]) or _is_check_of_variances():
        return False
    if not _are_fixed(values, location, seen):
        raise data_dependent(location)
    return reader(*evaluate(values), *args[len(values) :])


def contents(value: Value, location: Location, seen: dict[str, Location]) -> torch.Tensor | None:
    """`value` as a real tensor, unless it changes from step to step."""
    if not _are_fixed([value], location, seen):
        return None
    with compat.no_dispatch_modes():
        return torch.tensor(evaluate([value])[0].copy())


def _are_fixed(values: Sequence[Value], location: Location, seen: dict[str, Location]) -> bool:
    sources = walk(values)
    for value in sources:
        if value.op is prims.REFUSED:
            raise ExportError(value["why"])
        if value.op in (prims.INPUT, prims.STATE, prims.SIZE, prims.UNIFORM) or not dims.is_static(
            *value.shape
        ):
            return False
    for value in sources:
        if value.op is prims.CONSTANT and value["name"] is not None:
            seen.setdefault(value["name"], location)
    return True


def _is_check_of_variances() -> bool:
    """`gaussian_nll_loss` reads a value only to reject a negative variance, and then clamps."""
    code = torch.nn.functional.gaussian_nll_loss.__code__
    return any(frame.f_code is code for frame, _ in frames_from(sys._getframe()))


def _is_draw_below_zero(value: Value) -> bool:
    """LayerDrop tests `torch.rand([]) < p` even when it is switched off, with p = 0."""
    return (
        value.op is prims.LT and value.inputs[0].op is prims.UNIFORM and value.inputs[1].scalar == 0
    )
