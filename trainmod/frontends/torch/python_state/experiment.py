"""One run of the model in which chosen uses of tracked values get another value than their own."""

from __future__ import annotations

import math
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainmod.frontends.torch.python_state import bounds
from trainmod.frontends.torch.python_state.observer import is_models, location_in_model
from trainmod.frontends.torch.sizes.symbols import Symbols
from trainmod.frontends.torch.tensors import numpy_dtype
from trainmod.frontends.torch.tracing.location import Location, frames_from
from trainmod.frontends.torch.tracing.tracer import Tracer
from trainmod.ir import primitives as prims
from trainmod.ir.primitive import ANY, Primitive, like_first
from trainmod.ir.value import Value

# How a value was used, and the model's stack at that moment.
Site = tuple[str, tuple[tuple[types.CodeType, int], ...]]
# The op of a tensor that changes from call to call. No graph that is kept has it.
UNKNOWN = Primitive("unknown", [ANY], ["origin"], like_first, None)

_FAR = (1000, 10**6)


@dataclass(frozen=True)
class Use:
    """A place where a tracked value becomes a plain one, and what else it might have been."""

    origin: str
    alternatives: list[Any]
    location: Location | None = None
    # Which of `int` and `float` the code there names, each with the id of its globals.
    casts: Set[tuple[int, str]] = frozenset()


@dataclass
class Experiment:
    """`changes` says which of its alternatives each site gets."""

    changes: Mapping[Site, int]
    tracer: Tracer
    symbols: Symbols
    # Gets the origin of each value for which there is no other to try.
    lost: list[str]
    uses: dict[Site, Use] = field(default_factory=dict)
    # What has been used in the present call, or None between calls. Only a first use is changed,
    # so that a loop still ends.
    used: set[tuple[Site, str]] | None = None

    def decide(self, origin: str, answer: bool, within: bounds.Bounds) -> bool:
        if within[0] > 0 or within[1] < 0:
            return answer
        return bool(self.use("decision", origin, answer, lambda _: [not answer]))

    def escape(self, origin: str, value: Any, within: bounds.Bounds) -> Any:
        if not isinstance(value, int | float | bytes | np.number | np.bool_ | np.ndarray):
            self.lost.append(origin)
        return self.use("escape", origin, value, lambda _: _other_values(value, within))

    def look_up(self, origin: str, key: Any) -> Any:
        return self.use("key", origin, key, lambda frame: _other_keys(key, frame))

    def use(
        self, how: str, origin: str, value: Any, others: Callable[[types.FrameType], list[Any]]
    ) -> Any:
        frames = [frame for frame, _ in frames_from(sys._getframe())]
        frames = [frame for frame in _inside_the_trace(frames) if is_models(frame)]
        if self.used is None or not frames:
            return value
        site = how, tuple((frame.f_code, frame.f_lasti) for frame in frames)
        if (site, origin) in self.used:
            return value
        self.used.add((site, origin))
        frame, alternatives = frames[0], others(frames[0])
        if site not in self.uses:
            location = location_in_model(self.tracer)
            names = {"int", "float"}.intersection(frame.f_code.co_names if how == "escape" else ())
            casts = {(id(frame.f_globals), name) for name in names}
            self.uses[site] = Use(origin, alternatives, location, casts)
        if site not in self.changes or not alternatives:
            return value
        return alternatives[self.changes[site] % len(alternatives)]

    def skips_ahead(self, origin: str) -> bool:
        """Whether to give the list `origin` the length that it would have many calls later."""
        site = f"length of {origin}", ()
        self.uses.setdefault(site, Use(origin, [True]))
        return site in self.changes

    def unknown(self, origin: str, tensor: Tensor) -> Tensor:
        """A tensor like `tensor`, of which the graph knows only where it comes from."""
        if tensor.is_complex():
            return tensor
        with torch.no_grad():
            result = torch.empty(tensor.shape, dtype=tensor.dtype)
        shape, dtype = self.symbols.shape(tensor.shape), numpy_dtype(tensor.dtype)
        source = Value(prims.INPUT, name=origin, shape=shape, dtype=dtype)
        self.tracer.bind(result, Value(UNKNOWN, [source], origin=origin))
        return result


def _inside_the_trace(frames: list[types.FrameType]) -> Iterator[types.FrameType]:
    """The frames that the exporter's own call of the model leads to."""
    for frame in frames:
        if frame.f_globals.get("__name__") == "trainmod.frontends.torch.tracing.session":
            return
        yield frame


def _other_values(value: Any, within: bounds.Bounds) -> list[Any]:
    """Near values come first: a far one may be the count of a loop."""
    if isinstance(value, bool | np.bool_):
        return [not value]
    if isinstance(value, bytes):
        return [bytes(len(value)), b"\x7f" * len(value), b"\xfe" * len(value)]
    if isinstance(value, np.ndarray) and value.dtype == bool:
        return [~value]
    if isinstance(value, np.ndarray) and value.dtype.kind in "iuf":
        others = [np.roll(value, 1), value + 1, value * 0, value + np.array(_FAR[1])]
        return [np.asarray(x).astype(value.dtype) for x in others if not np.array_equal(x, value)]
    if not isinstance(value, int | float | np.integer | np.floating):
        return []
    low, high = within
    candidates = [value + 1, value - 1, 0, *_FAR, -_FAR[1]]
    if isinstance(value, int | np.integer):
        candidates[-1] = -1  # the last entry of a table
    clipped = [type(value)(min(max(x, low), high)) for x in candidates if math.isfinite(x)]
    return [x for x in dict.fromkeys(clipped) if x != value]


def _other_keys(key: Any, frame: types.FrameType) -> list[Any]:
    """The keys of the tables that `frame` names, since `key` is being looked up in one of them."""
    code, owner = frame.f_code, frame.f_locals.get("self")
    parts = [owner, *getattr(owner, "__dict__", {}).values()]
    scopes = [frame.f_locals, frame.f_globals, vars(type(owner))]
    scopes += [vars(part) for part in parts if type(part).__dictoffset__]
    named = [s[name] for s in scopes for name in code.co_names + code.co_varnames if name in s]
    found: list[Any] = []
    for table in (*named, *code.co_consts):
        if issubclass(type(table), dict | set | frozenset | tuple):
            keys = [x for x in table if type(x) is type(key) and x != key]
            found += keys[:2] + keys[-1:]
    # Most of a function's strings are messages and names, not keys.
    if type(key) is not str:
        found += [x for x in code.co_consts if type(x) is type(key) and x != key]
    return list(dict.fromkeys(found))
