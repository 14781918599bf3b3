"""Noticing, in the exporting thread alone, each random number or time that the model takes."""

from __future__ import annotations

import contextlib
import datetime
import gc
import os
import random
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from trainmod.frontends.torch import process
from trainmod.frontends.torch.tracing.location import Location, frames_from, is_users
from trainmod.frontends.torch.tracing.tracer import Tracer

RANDOM = "a random number from Python or NumPy"
CLOCK = "the time"
# NumPy's stubs leave out part of this module.
_np_random: Any = np.random
NUMPY = _np_random.rand.__self__

_TIMERS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
_CLOCKS = {*_TIMERS, *(f"{name}_ns" for name in _TIMERS), "localtime", "gmtime", "strftime"}
_DATES = {"now", "utcnow", "today"}
_CLOCK_OWNERS = (time, datetime.datetime, datetime.date)
_ENTROPY = {"urandom", "getrandom"}
_DRAWS = {"random", "getrandbits"}
_NAMES = _CLOCKS | _DATES | _ENTROPY | _DRAWS
_STANDARD = os.path.dirname(os.__file__) + os.sep
# These draw for their caller. The rest of the standard library, such as tempfile, draws for itself.
_DRAWING = ("random", "secrets", "uuid", "statistics", "numpy", "trainmod")


def is_models(frame: types.FrameType) -> bool:
    """Whether `frame` runs the user's code or a library's, and not Python's, NumPy's or torch's."""
    file, package = frame.f_code.co_filename, _package(frame)
    is_standard = package in sys.stdlib_module_names and file.startswith((_STANDARD, "<"))
    is_cell = file.startswith(("<ipython", "<python-input"))
    return (is_users(file) or is_cell) and not is_standard and package != "numpy"


def is_called_by_model(frame: types.FrameType) -> bool:
    """`is_models`, looking past this package's proxies and wrappers."""
    ours = (str(__package__), process.__name__)
    frames = (f for f, _ in frames_from(frame))
    return is_models(next(f for f in frames if not _module(f).startswith(ours)))


def location_in_model(tracer: Tracer) -> Location:
    """The model's own line, also from inside `random` or NumPy, and in the backward pass."""
    frame = next(frame for frame, _ in frames_from(sys._getframe()) if is_models(frame))
    return Location(tracer.location().submodule, frame.f_code.co_filename, frame.f_lineno)


def _module(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _package(frame: types.FrameType) -> str:
    return _module(frame).partition(".")[0]


class Observer:
    """Describes each draw, and each look at the clock, in `draws`."""

    def __init__(
        self,
        tracer: Tracer,
        on_function: Callable[[types.CodeType, dict[str, Any]], None] | None = None,
    ) -> None:
        """`on_function` gets the code and globals of each of the model's, as it first starts."""
        self._tracer = tracer
        self._on_function = on_function
        self.draws: list[str] = []
        # By id: the generators that this call seeded itself, so that every call draws alike.
        self.seeded: dict[int, Any] = {}
        self._entered: dict[int, types.CodeType] = {}
        # The thread in which the garbage collector is running, if it is.
        self._collecting: int | None = None

    def describe(self, what: str) -> str:
        return f"{what}, taken {location_in_model(self._tracer)}"

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # A debugger and a coverage tool use settrace, which this leaves alone.
        previous: Any = sys.getprofile()
        with _NUMPY_LOCK.installed(), self._skipping_operators(), self._noting_collections():
            sys.setprofile(self._on_event)
            try:
                yield
            finally:
                sys.setprofile(previous if callable(previous) else None)
                if not callable(previous) and hasattr(previous, "enable"):
                    previous.enable()  # cProfile's is no function

    @contextlib.contextmanager
    def _skipping_operators(self) -> Iterator[None]:
        """Most of a trace is spent in the tracer, which a profile function slows severalfold."""
        dispatch = self._tracer.__torch_dispatch__

        def unwatched(_: Tracer, *args: Any, **kwargs: Any) -> Any:
            previous = sys.getprofile()
            sys.setprofile(None)
            try:
                return dispatch(*args, **kwargs)
            finally:
                sys.setprofile(previous)

        # Later Pythons rewrite all bytecode at each setprofile, which costs more than it saves.
        if sys.version_info < (3, 12):
            vars(self._tracer)["__torch_dispatch__"] = types.MethodType(unwatched, self._tracer)
        try:
            yield
        finally:
            vars(self._tracer).pop("__torch_dispatch__", None)

    @contextlib.contextmanager
    def _noting_collections(self) -> Iterator[None]:
        """The collector runs finalisers and callbacks amid the model's code, but not for it."""

        def first(phase: str, _: object) -> None:
            if phase == "start":
                self._collecting = threading.get_ident()

        def last(phase: str, _: object) -> None:
            if phase == "stop":
                self._collecting = None

        gc.callbacks[:] = [first, *gc.callbacks, last]
        try:
            yield
        finally:
            gc.callbacks[:] = [x for x in gc.callbacks if x not in (first, last)]

    def _on_event(self, frame: types.FrameType, event: str, function: Any) -> None:
        if self._collecting is not None and self._collecting == threading.get_ident():
            return
        if event == "call":
            code = frame.f_code
            if id(code) not in self._entered:
                self._entered[id(code)] = code
                if self._on_function is not None and is_models(frame):
                    self._on_function(code, frame.f_globals)
            if code is random.Random.seed.__code__ and frame.f_locals["a"] is not None:
                self.seeded[id(frame.f_locals["self"])] = frame.f_locals["self"]
        elif event == "c_call" and function.__name__ in _NAMES:
            self._on_builtin(frame, function.__name__, function.__self__)

    def _on_builtin(self, frame: types.FrameType, name: str, owner: Any) -> None:
        if name in _ENTROPY:
            self.on_draw(frame, None)
        elif name in _DRAWS and isinstance(owner, random.Random):
            self.on_draw(frame, owner)
        elif any(owner is clock for clock in _CLOCK_OWNERS) and is_called_by_model(frame):
            self.draws.append(self.describe(CLOCK))

    def on_draw(self, frame: types.FrameType, generator: Any) -> None:
        callers = (f for f, _ in frames_from(frame) if is_models(f) or _package(f) not in _DRAWING)
        caller = next(callers, None)
        if id(generator) not in self.seeded and caller is not None and is_models(caller):
            self.draws.append(self.describe(RANDOM))


class _NumpyLock:
    """The lock of NumPy's global generator. A profile function is not told of its calls."""

    def __init__(self) -> None:
        self._lock = np.random.MT19937().lock
        # NumPy checks this class's name. It is kept for good, as another thread may be drawing.
        self._generator = type("MT19937", (np.random.MT19937,), {"lock": self})()

    def __enter__(self) -> None:
        # The profile function is the exporting thread's own.
        observer = getattr(sys.getprofile(), "__self__", None)
        if isinstance(observer, Observer):
            observer.on_draw(sys._getframe(1), NUMPY)
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        original, state = _np_random.get_bit_generator(), _np_random.get_state(legacy=False)
        try:
            _np_random.set_bit_generator(self._generator)
            yield
        finally:
            _np_random.set_bit_generator(original)
            _np_random.set_state(state)


_NUMPY_LOCK = _NumpyLock()
