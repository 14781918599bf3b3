"""Replacements for what the model calls, so that the numbers that it gets back are tracked."""

from __future__ import annotations

import builtins
import contextlib
import datetime
import functools
import io
import json
import math
import os
import random
import secrets
import sys
import threading
import time
import types
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainmod.frontends.torch.compat import FakeTensor
from trainmod.frontends.torch.process import replaced_here
from trainmod.frontends.torch.python_state import bounds
from trainmod.frontends.torch.python_state.experiment import Experiment
from trainmod.frontends.torch.python_state.observer import (
    NUMPY,
    RANDOM,
    Observer,
    is_called_by_model,
)
from trainmod.frontends.torch.python_state.text import Text
from trainmod.frontends.torch.python_state.tracked import (
    Tracked,
    apply,
    escaped,
    plain,
    track,
    tracked_in,
)

_MODULES = (random, np, np.random, secrets, uuid, os, time, datetime, math)
_OWNERS = ("random", "numpy.random", "secrets", "uuid", "time", "math")
_NUMPYS = (np.random.RandomState, np.random.Generator)
_GENERATORS = (random.Random, *_NUMPYS, np.random.BitGenerator, np.random.SeedSequence)
_LOGGERS = ("_csv", "tensorboardX", "tqdm", "wandb", "mlflow", "loguru")
_SEEDING = ("seed", "setstate", "set_state")
_READERS = ("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__format__")


class Wrappers:
    """The wrappers of one rehearsal. For other threads, and afterwards, they change nothing."""

    def __init__(self, experiment: Experiment, observer: Observer) -> None:
        self.experiment = experiment
        self._observer = observer
        # By id: the generators whose draws were tracked.
        self.followed: set[int] = set()
        self._thread: int | None = threading.get_ident()

    def retire(self) -> None:
        self._thread = None

    @property
    def are_active(self) -> bool:
        return self._thread == threading.get_ident()

    def replace(self, x: Any) -> Any:
        """A wrapper for `x` if it leads to random numbers, the time, `math` or a log; else `x`."""
        return Wrapper(x, self) if _needs_wrapper(x) or _is_log(x) else x

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        observer, name = self._observer, getattr(function, "__name__", "")
        owner = _generator_of(function)
        is_live = owner is not None and id(owner) not in observer.seeded
        args = [x._target if type(x) is Wrapper else x for x in args]
        sources = tracked_in((args, kwargs))
        count = len(observer.draws)
        if owner is None and sources and not _makes_generator(function):
            return apply(function, *args, **kwargs)
        result = function(*plain(args), **plain(kwargs))
        # The observer keeps only the draws that were not followed.
        drawn, observer.draws[count:] = observer.draws[count:], []
        if name in _SEEDING or isinstance(result, _GENERATORS):
            given = [x for x in (*args, *kwargs.values()) if x is not None]
            is_fixed = bool(given) and not sources and not any(map(self._is_live, given))
            self._note_seed(owner if name in _SEEDING else result, is_fixed)
            return self.replace(result)
        if name in ("getstate", "get_state") or not (drawn or is_live or sources):
            return result
        origin = drawn[0] if drawn else observer.describe(RANDOM)
        self.followed |= {id(owner), id(getattr(owner, "bit_generator", None))}
        if name == "shuffle":
            if len(args[0]) > 1 and self.experiment.decide(origin, False, bounds.ANY):
                args[0][:] = [*args[0][1:], args[0][0]]
            return result
        if name == "choice" and len(args) == 1 and not kwargs and isinstance(args[0], Sequence):
            return args[0][self._position(origin, len(args[0]))]
        is_plain = owner is not None and not sources
        if kwargs.keys() in ({"low", "high"}, {"a", "b"}) and not args:
            args, kwargs = [kwargs[key] for key in sorted(kwargs, reverse="low" in kwargs)], {}
        within = bounds.of_draw(name, args, isinstance(owner, _NUMPYS))
        is_known = is_plain and not kwargs
        return track(result, origin, self.experiment, within if is_known else bounds.ANY)

    def _position(self, origin: str, count: int) -> int:
        others = sorted({*range(1, min(count, 16)), count - 1} - {0})
        return int(self.experiment.use("escape", origin, 0, lambda _: others))

    def _is_live(self, x: Any) -> bool:
        return isinstance(x, _GENERATORS) and id(x) not in self._observer.seeded

    def _note_seed(self, generator: Any, is_fixed: bool) -> None:
        if is_fixed and not isinstance(generator, random.SystemRandom):
            self._observer.seeded[id(generator)] = generator
        else:
            self._observer.seeded.pop(id(generator), None)


class Wrapper:
    """A module, a class, a function or a generator, whose calls go through `Wrappers.call`."""

    __slots__ = ("_target", "_wrappers")

    def __init__(self, target: Any, wrappers: Wrappers) -> None:
        self._target = target
        self._wrappers = wrappers

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._target)

    def __getattr__(self, name: str) -> Any:
        if name == "dtype" and (self._target is int or self._target is float):
            return np.dtype(self._target)
        found = getattr(self._target, name)
        if not self._wrappers.are_active:
            return found
        if _is_log(self._target) and callable(found):
            return lambda *_, **__: None
        if self._target is math and callable(found):
            return functools.partial(apply, found)
        return self._wrappers.replace(found)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._wrappers.are_active:
            return self._target(*args, **kwargs)
        if self._target is int or self._target is float:
            return apply(self._target, *args, **kwargs)
        return self._wrappers.call(self._target, args, kwargs)

    def __instancecheck__(self, x: Any) -> bool:
        return isinstance(x, self._target)

    def __or__(self, other: Any) -> Any:
        return self._target | original(other)

    def __ror__(self, other: Any) -> Any:
        return original(other) | self._target


def original(x: Any) -> Any:
    return x._target if type(x) is Wrapper else x


def _needs_wrapper(x: Any) -> bool:
    kind = type(x)
    if kind is types.ModuleType:
        return x in _MODULES
    if issubclass(kind, type):
        return issubclass(x, (*_GENERATORS, datetime.date))
    if issubclass(kind, _GENERATORS):
        return True
    if kind in (types.MethodType, types.BuiltinMethodType):
        owner = x.__self__
        if issubclass(type(owner), _GENERATORS) or owner is datetime.datetime or x is os.urandom:
            return True
        return owner is time or owner is math or owner is datetime.date
    is_function = kind in (types.FunctionType, type(np.random.default_rng))
    return is_function and (x.__module__ in _OWNERS or x is np.random.seed)


def _is_log(x: Any) -> bool:
    """An open file, or a library's writer of metrics, which a rehearsal must not write to."""
    kind = type(x)
    if issubclass(kind, io.IOBase):
        return not x.closed and x.writable()
    module = x.__name__ if issubclass(kind, types.ModuleType) else kind.__module__
    is_torchs = module == "torch.utils.tensorboard.writer"
    return is_torchs or str(module).partition(".")[0] in _LOGGERS


def _generator_of(function: Any) -> Any:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, _GENERATORS):
        return owner
    return NUMPY if function in (np.random.seed, np.random.sample, np.random.ranf) else None


def _makes_generator(function: Any) -> bool:
    is_class = isinstance(function, type) and issubclass(function, _GENERATORS)
    return is_class or function is np.random.default_rng


def tracked_len(growing: Mapping[int, Callable[[int], Any]]) -> Callable[[Any], Any]:
    """`len`, whose result is tracked for the containers in `growing`, by id."""

    def length(x: Any) -> Any:
        if type(x) is Tracked:
            return apply(builtins.len, x)
        if type(x) is Text:
            return x.derived(builtins.len(x))
        return growing[id(x)](builtins.len(x)) if id(x) in growing else builtins.len(x)

    return length


class _Unwrapping(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {key: original(x) for key, x in (kwargs or {}).items()}
        return func(*escaped(tuple(map(original, args))), **escaped(kwargs))


@contextlib.contextmanager
def unwrapping() -> Iterator[None]:
    """Give plain values to what would not ask a proxy for one, such as `torch.tensor`."""
    from_numpy, default = torch.from_numpy, json.JSONEncoder.default

    def encodable(encoder: json.JSONEncoder, x: Any) -> Any:
        return plain(x) if type(x) is Tracked else default(encoder, x)

    with (
        replaced_here(torch, "from_numpy", lambda x: from_numpy(escaped(x))),
        replaced_here(json.JSONEncoder, "default", encodable),
        _Unwrapping(),
    ):
        yield


@contextlib.contextmanager
def reading_any_tensor(experiment: Experiment) -> Iterator[None]:
    """Answer `.item()` and its like with a tracked value, as a line that logs the loss needs."""

    def read(name: str, method: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_called_by_model(sys._getframe()):
            return method(tensor, *args, **kwargs)
        count = len(experiment.tracer.raised)
        with contextlib.suppress(Exception):
            return method(tensor, *args, **kwargs)
        del experiment.tracer.raised[count:]
        shape = [size if isinstance(size, int) else 2 for size in tensor.shape]
        ones = np.ones(shape, float if tensor.is_floating_point() else int)
        origin = "the value of a tensor"
        if name in ("numpy", "tolist"):
            return track(ones if name == "numpy" else ones.tolist(), origin, experiment, bounds.ANY)
        number = Tracked(ones.flat[0].item(), origin, experiment)
        return number if name == "item" else getattr(number, name)(*args)

    with contextlib.ExitStack() as patches:
        for name in _READERS:
            # The tracer knows `Tensor.numpy` by its identity.
            owner = FakeTensor if name == "numpy" or name in vars(FakeTensor) else Tensor
            reader = functools.partial(read, name, getattr(owner, name))
            patches.enter_context(replaced_here(owner, name, reader))
        yield
