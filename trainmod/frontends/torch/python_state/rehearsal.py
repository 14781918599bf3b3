"""Several calls of a model in a row, with its Python state carried from each to the next."""

from __future__ import annotations

import builtins
import contextlib
import functools
import itertools
import math
import random
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from trainmod.frontends.torch.calling import Call
from trainmod.frontends.torch.process import replaced_here
from trainmod.frontends.torch.python_state import changes
from trainmod.frontends.torch.python_state.comparison import TracedCall
from trainmod.frontends.torch.python_state.experiment import Experiment, Site
from trainmod.frontends.torch.python_state.observer import CLOCK, Observer, is_models
from trainmod.frontends.torch.python_state.silencing import silenced
from trainmod.frontends.torch.python_state.tracked import Tracked, bounds_of
from trainmod.frontends.torch.python_state.wrappers import (
    Wrapper,
    Wrappers,
    reading_any_tensor,
    tracked_len,
    unwrapping,
)
from trainmod.frontends.torch.sizes.symbols import Symbols
from trainmod.frontends.torch.snapshot import MISSING, Slot, Snapshot, holders
from trainmod.frontends.torch.tracing.session import session
from trainmod.ir import primitives as prims
from trainmod.ir.value import Value

_LONG = 1025


@dataclass
class Knowledge:
    """What rehearsals have shown, which the later ones start from."""

    # The paths whose contents change even when a call is only repeated.
    moving: set[str] = field(default_factory=set)
    # Those of them that do not only rise, or only fall.
    unbounded: set[str] = field(default_factory=set)
    # By their id, the globals in which `int` or `float` is given a tracked value, with that name.
    casts: set[tuple[int, str]] = field(default_factory=set)
    # By id, an item of each iterator. It is used again, since an iterator cannot be wound back.
    items: dict[int, Any] = field(default_factory=dict)


class Rehearsal:
    """The calls are traced at fixed sizes. Leaving the block undoes all that they did."""

    def __init__(
        self,
        calls: Sequence[Call],
        leaves: Mapping[str, Value],
        updated: Set[str],
        knowledge: Knowledge,
    ) -> None:
        self._calls = calls
        self._leaves = dict(leaves)
        self._varying = [n for n, x in leaves.items() if x.op is prims.STATE or n in updated]
        self._knowledge = knowledge
        self._state = changes.StateFilter(call.model for call in calls)
        self._stale: set[Value] = set()
        self._last: tuple[Call, bool] | None = None
        self._growing: dict[int, Callable[[int], Any]] = {}
        self._len = tracked_len(self._growing)
        self._exit = contextlib.ExitStack()
        # By name: what the calls changed, and the value of each tensor that they left there.
        self.changed: dict[str, list[Value]] = {}
        # For each call, whether it changed anything.
        self.changing: list[bool] = []
        self._eval_changed = False
        # What changes, but could not be tracked.
        self.lost: list[str] = []

    @contextlib.contextmanager
    def started(self, alterations: Mapping[Site, int]) -> Iterator[Experiment]:
        symbols = Symbols()
        with session(self._calls, symbols) as self._session, self._exit:
            self._experiment = Experiment(alterations, self._session.tracer, symbols, self.lost)
            self._observer = Observer(self._session.tracer, self._shadow_globals)
            self._wrappers = Wrappers(self._experiment, self._observer)
            self._exit.callback(self._wrappers.retire)
            yield self._experiment

    def run(
        self, call: Call, evaluate: bool, shapes: Mapping[str, list[int]] | None = None
    ) -> TracedCall:
        """Trace the next call, with inputs of `shapes` or else of the example's."""
        is_repeat, self._last = self._last == (call, evaluate), (call, evaluate)
        resumes = not evaluate and self._eval_changed
        shapes = shapes or {name: list(x.shape) for name, x in call.examples.items()}
        trace = self._session.run(
            call,
            shapes,
            self._leaves,
            evaluate=evaluate,
            around=lambda snapshot, *_: self._around(call, snapshot, is_repeat, resumes),
        )
        self._eval_changed |= evaluate and self.changing[-1]
        graph = TracedCall(trace, frozenset(self._stale))
        self._stale.update(trace.inputs.values())
        for name in () if evaluate else self._varying:
            leaf = self._leaves[name]
            self._stale.add(leaf)
            self._leaves[name] = Value(leaf.op, **leaf.attrs)
        return graph

    @contextlib.contextmanager
    def _around(
        self, call: Call, before: Snapshot, is_repeat: bool, resumes: bool
    ) -> Iterator[None]:
        experiment, observer = self._experiment, self._observer
        self._place_wrappers(before)
        if resumes:
            _resume_training(call.model)
        snapshot = Snapshot(call.model, call.arguments)
        observer.seeded.clear()
        experiment.used = set()
        try:
            with (
                silenced(),
                reading_any_tensor(experiment),
                replaced_here(builtins, "__import__", self._importer()),
                unwrapping(),
                observer.watching(),
            ):
                yield
        finally:
            experiment.used = None
        # A library may keep a clock where we do not look, to draw its progress bar by.
        self.lost += [draw for draw in observer.draws if not draw.startswith(CLOCK)]
        found = [slot for slot in self._state.since(snapshot) if not self._is_wrapper(slot)]
        self.changing.append(bool(found))
        for slot in found:
            self._note(slot, is_repeat)
        for slot in found:
            if changes.name_of(slot) in self._knowledge.moving:
                self._track(slot, snapshot)
        for slot in found:
            if changes.name_of(slot) in self._knowledge.moving:
                self._skip_ahead(slot)

    def _is_wrapper(self, slot: Slot) -> bool:
        is_global = isinstance(slot.holder, holders.Global)
        return is_global and (type(slot.after) is Wrapper or slot.after is self._len)

    def _note(self, slot: Slot, is_repeat: bool) -> None:
        name = changes.name_of(slot)
        values = self.changed.setdefault(name, [])
        if issubclass(type(slot.after), Tensor) and slot.holder.has_references:
            values.append(self._session.tracer.read(slot.after))
        if is_repeat:
            self._knowledge.moving.add(name)
        if type(slot.before) is Tracked:
            (low, high), (least, greatest) = bounds_of(slot.before), bounds_of(slot.after)
            if least < low or greatest > high:
                self._knowledge.unbounded.add(name)

    def _track(self, slot: Slot, snapshot: Snapshot) -> None:
        holder, name = slot.holder, changes.name_of(slot)
        origin = changes.describe(name)
        if not holder.has_references:
            self._track_contents(holder, origin, snapshot)
            return
        if isinstance(holder, changes.CONTAINERS) and changes.is_resized(slot):
            self._track_length(holder.target, origin)
        if slot.after is MISSING and isinstance(holder, holders.Sequence):
            # The entries are being used up, and those to come may be unlike the first.
            items = [changes.tracked(MISSING, x, origin, self._experiment) for x in holder.target]
            holder.target.clear()
            holder.target.extend(items)
        if slot.after is MISSING or isinstance(holder, holders.Members):
            return
        value = changes.tracked(slot.before, slot.after, origin, self._experiment)
        if type(value) in (list, tuple, dict, set, str) and type(slot.before) is type(value):
            if len(value) != len(slot.before):
                self._track_length(value, origin)
        elif type(value) is Tracked and value is not slot.after:
            is_entry = isinstance(holder, holders.Sequence) and len(holder.target) > 1
            if name not in self._knowledge.unbounded and not is_entry:
                before = 0 if slot.before is MISSING else slot.before
                within = changes.trend(before, slot.after)
                value = Tracked(slot.after, origin, self._experiment, within)
        if value is not slot.after:
            slot.set(value)

    def _skip_ahead(self, slot: Slot) -> None:
        """A list's length also shows in its slices, its sum and its truth, which pass no proxy."""
        if isinstance(slot.holder, holders.Sequence) and changes.is_resized(slot):
            items, growth = slot.holder.target, 1 if slot.before is MISSING else -1
        elif type(slot.before) is list and type(slot.after) is list:
            items = slot.holder.read()[slot.key]
            growth = len(items) - len(slot.before)
        else:
            return
        if growth and self._experiment.skips_ahead(changes.describe(changes.name_of(slot))):
            if growth > 0:
                items.extend([items[-1]] * (_LONG - len(items)))
            else:
                items.clear()

    def _track_length(self, container: Any, origin: str) -> None:
        within = 0, getattr(container, "maxlen", None) or math.inf
        self._exit.callback(len, container)  # which keeps its id from being reused
        self._growing[id(container)] = functools.partial(
            Tracked, origin=origin, experiment=self._experiment, within=within
        )

    def _track_contents(self, holder: holders.Holder, origin: str, snapshot: Snapshot) -> None:
        """An array or an `itertools.count` is tracked in each place that refers to it."""
        target = holder.target
        if isinstance(holder, holders.GeneratorState):
            # Draws from Python's generators are seen as they happen, unless C code makes them.
            if id(target) not in self._wrappers.followed and target is not random._inst:
                self.lost.append(origin)
            return
        places = [slot for slot in snapshot.slots() if slot.before is target]
        for place in places:
            place.set(Tracked(target, origin, self._experiment))
        if not places:
            self.lost.append(origin)

    def _place_wrappers(self, snapshot: Snapshot) -> None:
        iterators = {id(x): path for path, x in snapshot.iterators}
        for slot in snapshot.slots():
            if isinstance(slot.holder, holders.Members):
                continue
            if id(slot.before) in iterators:
                items = map(self._item_of, itertools.repeat(slot.before))
                slot.set(Tracked(items, changes.describe(slot.path), self._experiment))
            elif (wrapper := self._wrappers.replace(slot.before)) is not slot.before:
                slot.set(wrapper)

    def _item_of(self, iterator: Iterator[Any]) -> Any:
        if id(iterator) not in self._knowledge.items:
            self._knowledge.items[id(iterator)] = next(iterator), iterator
        return self._knowledge.items[id(iterator)][0]

    def _shadow_globals(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Called as a function of the model first starts, so it reaches a library's too."""
        for name in code.co_names:
            old = new = namespace.get(name, MISSING)
            if old is not MISSING:
                new = self._wrappers.replace(old)
            elif name == "len":
                new = self._len
            elif (id(namespace), name) in self._knowledge.casts:
                new = Wrapper(getattr(builtins, name), self._wrappers)
            if new is not old:
                holder = holders.Global(namespace, name, "")
                self._exit.callback(holder.restore)
                holder.write(name, new)

    def _importer(self) -> Callable[..., Any]:
        original = builtins.__import__

        def importer(*args: Any, **kwargs: Any) -> Any:
            module, frame = original(*args, **kwargs), sys._getframe(2)
            # A module that is being imported would keep the wrapper for good.
            is_local = frame.f_code.co_name != "<module>" and is_models(frame)
            return self._wrappers.replace(module) if is_local else module

        return importer


def _resume_training(model: nn.Module) -> None:
    """Call `train()` as a loop would after an evaluation: an override may clear a cache."""
    modes = [(module, module.training) for module in model.modules()]
    model.train(model.training)
    for module, training in modes:
        module.training = training
