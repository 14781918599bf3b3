"""What one traced call gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from trainmod.errors import ExportError
from trainmod.frontends.torch.branches.ways import Key
from trainmod.frontends.torch.tracing.location import Location
from trainmod.ir.value import Value


@dataclass(frozen=True)
class Condition:
    """What must hold of a batch for a trace to be right: a check, or the way of a branch."""

    holds: Value
    # A check has a message. A branch has a key, and gets a message if its other way raises.
    message: str | None
    key: Key | None = None


@dataclass
class Trace:
    inputs: dict[str, Value]
    outputs: list[tuple[str, Value]]
    captured: dict[str, Value]
    gradients: dict[str, Value] = field(default_factory=dict)
    updates: dict[str, Value] = field(default_factory=dict)
    values_read: dict[str, Location] = field(default_factory=dict)
    draws: list[tuple[Any, list[Value]]] = field(default_factory=list)
    # The buffers and weights that an eval call wrote to, each with the value that it had.
    discarded: dict[str, Value] = field(default_factory=dict)
    # Each value that a tensor has held since the session began, in the order that it came to.
    order: list[Value] = field(default_factory=list)
    # The positions in `order` where a checkpointed block ran again, with its number.
    repeated: dict[int, int] = field(default_factory=dict)
    conditions: list[Condition] = field(default_factory=list)
    # Whether the loss depends on a trained weight.
    has_gradient: bool = False

    @property
    def results(self) -> list[Value]:
        named = (self.captured, self.gradients, self.updates)
        return [x for _, x in self.outputs] + [x for values in named for x in values.values()]

    @property
    def drawn(self) -> list[Value]:
        return [x for _, values in self.draws for x in values]

    def with_results(self, new: Callable[[Value], Value], moved: Mapping[Value, Value]) -> Trace:
        """With `new` of each result. `moved` says what has taken the place of other values."""
        return replace(
            self,
            outputs=[(name, new(x)) for name, x in self.outputs],
            captured={name: new(x) for name, x in self.captured.items()},
            gradients={name: new(x) for name, x in self.gradients.items()},
            updates={name: new(x) for name, x in self.updates.items()},
            order=[moved.get(x, x) for x in self.order],
        )


class TraceAgain(ExportError):
    """The trace is void, but it has added to `Call.findings` what a new session needs."""
