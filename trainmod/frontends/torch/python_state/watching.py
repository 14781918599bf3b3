"""Tracing a method while watching the Python around it."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Mapping

from trainmod.frontends.torch.calling import Call
from trainmod.frontends.torch.python_state import changes
from trainmod.frontends.torch.python_state.following import follow
from trainmod.frontends.torch.python_state.observer import Observer
from trainmod.frontends.torch.sizes.symbols import Symbols
from trainmod.frontends.torch.snapshot import Snapshot
from trainmod.frontends.torch.tracing.joint import Traced, trace
from trainmod.frontends.torch.tracing.tracer import Tracer
from trainmod.ir.value import Value

# A call with dynamic sizes is traced again and again, but its rehearsals would be the same.
_cleared: weakref.WeakSet[Call] = weakref.WeakSet()


def watched_trace(
    call: Call,
    leaves: Mapping[str, Value],
    symbols: Symbols | None = None,
) -> Traced:
    """`trace`, but refuse a graph that another call, draw or time of day would not repeat."""
    state = changes.StateFilter([call.model])
    seen: list[str] = []
    holding_sizes: set[str] = set()

    @contextlib.contextmanager
    def watch(snapshot: Snapshot, tracer: Tracer, _evaluate: bool) -> Iterator[None]:
        observer = Observer(tracer)
        with observer.watching():
            yield
        seen.extend(observer.draws)
        for slot in state.since(snapshot):
            seen.append(changes.describe(changes.name_of(slot)))
            if changes.holds_size(slot.after, tracer):
                holding_sizes.add(seen[-1])
        # Whether one of these has moved on cannot be seen.
        seen.extend(changes.describe(path) for path, _ in snapshot.iterators)

    training, evaluation, symbols = trace(call, leaves, symbols=symbols, around=watch)
    symbols.kept_in = sorted(holding_sizes)
    if seen and call not in _cleared:
        # One method may read the state that another writes.
        calls = [call, *(other for other in call.methods if other is not call)]
        for _ in call.findings.ways.each():
            follow(calls, leaves, training.updates.keys(), seen)
        _cleared.add(call)
    return training, evaluation, symbols
