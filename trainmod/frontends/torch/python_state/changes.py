"""Which of the changes that a call made are Python state, and tracking what they left behind."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainmod.frontends.torch import compat
from trainmod.frontends.torch.python_state import bounds
from trainmod.frontends.torch.python_state.comparison import are_equal_literals
from trainmod.frontends.torch.python_state.experiment import Experiment
from trainmod.frontends.torch.python_state.tracked import NUMBERS, Tracked
from trainmod.frontends.torch.snapshot import MISSING, Slot, Snapshot, holders
from trainmod.frontends.torch.tracing.tracer import Tracer
from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.graph import walk

CONTAINERS = (holders.Sequence, holders.Items, holders.Members)
_PLAIN = (bool, int, float, str, bytes, torch.Size)
_DEPTH = 4


class StateFilter:
    """Tells Python state from the weights and buffers, which the artifact keeps."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._ours: set[tuple[int, str]] = set()
        for module in (module for model in models for module in model.modules()):
            for table in (compat.buffer_table(module), compat.parameter_table(module)):
                self._ours |= {(id(table), name) for name, x in table.items() if x is not None}

    def since(self, snapshot: Snapshot) -> list[Slot]:
        return [slot for slot in snapshot.changes() if self._is_state(slot)]

    def _is_state(self, slot: Slot) -> bool:
        holder, before, after = slot.holder, slot.before, slot.after
        if isinstance(holder, holders.TensorFields) or type(holder.target) is torch.Generator:
            return False
        if type(holder) is holders.Attributes and (id(holder.target), slot.key) in self._ours:
            return False
        return not (type(before) is type(after) and type(after) in _PLAIN and before == after)


def describe(path: str) -> str:
    return f"`{path}`"


def name_of(slot: Slot) -> str:
    """A container that grows is named as a whole."""
    is_entry = isinstance(slot.holder, CONTAINERS) and is_resized(slot)
    return slot.holder.path if is_entry or isinstance(slot.holder, holders.Sequence) else slot.path


def is_resized(slot: Slot) -> bool:
    return slot.before is MISSING or slot.after is MISSING


def trend(before: Any, after: Any) -> bounds.Bounds:
    """The range of a number that goes on as it has begun."""
    if not all(issubclass(type(x), Real) for x in (before, after)):
        return bounds.ANY
    return (after, math.inf) if after > before else (-math.inf, after)


def tracked(before: Any, after: Any, origin: str, experiment: Experiment, depth: int = 0) -> Any:
    """`after`, in which each number or tensor that is not as in `before` is tracked."""
    kind: Any = type(after)
    if after is before or kind in (Tracked, bool) or depth > _DEPTH:
        return after
    if issubclass(kind, NUMBERS):
        is_same = type(before) is kind and np.array_equal(before, after)
        return after if is_same else Tracked(after, origin, experiment)
    if issubclass(kind, Tensor):
        read = experiment.tracer.read
        is_same = isinstance(before, Tensor) and are_equal_literals(read(before), read(after))
        is_weight = isinstance(after, nn.Parameter)
        return after if is_same or is_weight else experiment.unknown(origin, after)
    old = _parts(before) if type(before) is kind else {}
    parts = _parts(after)
    new = {
        key: tracked(old.get(key, MISSING), x, origin, experiment, depth + 1)
        for key, x in parts.items()
    }
    changed = {key: x for key, x in new.items() if x is not parts[key]}
    if changed and issubclass(kind, tuple):
        return tuple.__new__(kind, new.values())
    for key, x in changed.items():
        (after if issubclass(kind, list | dict | collections.deque) else vars(after))[key] = x
    return after


def holds_size(x: Any, tracer: Tracer, depth: int = 0) -> bool:
    """Whether `x` has in it a dynamic size, or a tensor that is made from one and no input."""
    kind = type(x)
    if kind in (torch.SymInt, torch.SymFloat, torch.SymBool):
        return True
    if kind is compat.FakeTensor and tracer.bindings.knows(x):
        sources = walk([tracer.read(x)])
        is_sized = any(y.op is prims.SIZE or not dims.is_static(*y.shape) for y in sources)
        return is_sized and not any(y.op is prims.INPUT for y in sources)
    parts = x if kind is torch.Size else _parts(x).values()
    return depth < _DEPTH and any(holds_size(part, tracer, depth + 1) for part in parts)


def _parts(x: Any) -> dict[Any, Any]:
    kind = type(x)
    if kind is torch.Size or issubclass(kind, nn.Module | type) or callable(x):
        return {}
    if issubclass(kind, tuple | list | collections.deque):
        return dict(enumerate(x))
    if issubclass(kind, dict):
        return dict(x)
    return dict(vars(x)) if kind.__dictoffset__ else {}
