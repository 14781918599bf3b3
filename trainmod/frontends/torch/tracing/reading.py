"""Python code that reads a tensor's value: that of a constant, or else what `Reader` answers."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch

from trainmod.errors import ExportError
from trainmod.frontends.torch import compat
from trainmod.frontends.torch.branches.messages import data_dependent, known_check
from trainmod.frontends.torch.branches.reader import Reader
from trainmod.frontends.torch.tracing.location import Location
from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.evaluate import evaluate
from trainmod.ir.graph import walk
from trainmod.ir.value import BOOL, FLOAT, Value


def read(value: Value, reader: Reader, location: Location, seen: dict[str, Location]) -> Any:
    """The number in `value`. The named constants that it rests on are added to `seen`."""
    if _is_draw_below_zero(value):
        return False
    if known := known_check(sys._getframe()):
        passing, reason = known
        reader.require(value if passing else ~value, reason)
        return passing
    if _are_fixed([value], location, seen):
        return evaluate([value])[0].item()
    if value.dtype == BOOL:
        return reader.truth(value)
    if value.dtype == FLOAT:
        reader.try_with_casts()
        raise data_dependent(location)
    reader.note_read()
    return reader.size(value)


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


def _is_draw_below_zero(value: Value) -> bool:
    """LayerDrop tests `torch.rand([]) < p` even when it is switched off, with p = 0."""
    return (
        value.op is prims.LT and value.inputs[0].op is prims.UNIFORM and value.inputs[1].scalar == 0
    )
