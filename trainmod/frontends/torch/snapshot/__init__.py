"""The Python state that a model reaches: what has changed in it, and putting it back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainmod.frontends.torch import compat
from trainmod.frontends.torch.snapshot.holders import MISSING, Holder, TensorContents
from trainmod.frontends.torch.snapshot.reach import Reach

__all__ = ["MISSING", "Slot", "Snapshot", "preserved", "untraced"]


@dataclass(frozen=True, eq=False)
class Slot:
    """One attribute, item, variable or array. A value is MISSING where there is no such entry."""

    holder: Holder
    key: Any
    before: Any
    after: Any

    @property
    def path(self) -> str:
        """Such as `encoder.step`, `history[3]`, `Schedule.calls`, or a variable's name."""
        return self.holder.path_of(self.key)

    def set(self, value: Any) -> None:
        with untraced():
            self.holder.write(self.key, value)


class Snapshot:
    """The state as it is now. It keeps references, and copies only arrays and generators.

    Args:
        model: Where the walk starts. Paths are relative to it.
        others: More objects to start from, by their paths.
        contents: Also copy the contents of tensors other than Parameters, for an eager run.
    """

    def __init__(
        self, model: Any, others: Mapping[str, Any] | None = None, *, contents: bool = False
    ) -> None:
        with untraced():
            reach = Reach({"": model, **(others or {})})
            self._holders = reach.holders
            for path, x in reach.tensors if contents else ():
                if not isinstance(x, nn.Parameter) and x.layout == torch.strided and not x.is_meta:
                    self._holders.append(TensorContents(x, path))
        # Each with its path. A built-in iterator or a generator cannot be wound back.
        self.tensors = reach.tensors
        self.arrays = reach.arrays
        self.iterators = reach.iterators

    def slots(self) -> Iterator[Slot]:
        """Every entry that refers to an object, as the snapshot found it."""
        for holder in self._holders:
            for key, value in holder.saved.items() if holder.has_references else ():
                yield Slot(holder, key, value, value)

    def changes(self) -> list[Slot]:
        """The entries that now hold another object, or other contents."""
        with untraced():
            return [Slot(h, *entry) for h in self._holders for entry in h.differences()]

    def restore(self) -> None:
        """Put everything back, in the same objects. A Ctrl-C meanwhile is raised afterwards."""
        try:
            with untraced():
                for holder in self._holders:
                    holder.restore()
        except KeyboardInterrupt:
            self.restore()
            raise


@contextlib.contextmanager
def preserved(
    model: Any, others: Mapping[str, Any] | None = None, *, contents: bool = False
) -> Iterator[Snapshot]:
    """Undo, at the end, whatever the block does to the state that `model` reaches."""
    snapshot = Snapshot(model, others, contents=contents)
    try:
        yield snapshot
    finally:
        snapshot.restore()


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Torch computes for real here, even in the middle of a trace."""
    with compat.no_dispatch_modes(), compat.no_function_modes():
        yield
