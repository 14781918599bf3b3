"""What the traces of a method have shown of its branches on values, and which way to go next."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Self

from trainmod.frontends.torch.tracing.location import Location

# The lines of the model's code that are running, innermost first.
Site = tuple[tuple[CodeType, int], ...]
# A site, and how many branches the call has taken there before.
Key = tuple[Site, int]
Answers = dict[Key, bool]


@dataclass(frozen=True)
class Decision:
    """One branch on a value, and the way that a trace took."""

    key: Key
    answer: bool
    location: Location
    # Why the model is refused if both ways work and differ. None for a test of a count.
    refusal: Callable[[], Exception] | None
    # Whether torch asked if two sizes are equal. It may be after a shortcut, or may need them so.
    is_optional: bool = False


@dataclass
class Ways:
    # Whether the code makes Python numbers of values, so that `len` and its like must keep them.
    reads_values: bool = False
    # The globals in which `int` or its like is given such a number, by their id and that name.
    casts: dict[tuple[int, str], dict[str, Any]] = field(default_factory=dict)
    # Where values are read. Once the ways are settled, a read at any other site is refused.
    sites: set[Site] = field(default_factory=set)
    is_settled: bool = False
    # The answer to try first at each site: the one that did not raise the last time.
    habits: dict[Site, bool] = field(default_factory=dict)
    # By whether it is in eval mode: the answers for the next trace, and those that have worked.
    answers: dict[bool, Answers] = field(default_factory=dict)
    working: dict[bool, list[Answers]] = field(default_factory=dict)
    # The branches of the latest trace, also if it failed.
    taken: list[Decision] = field(default_factory=list)

    def __deepcopy__(self, _: object) -> Self:
        """A rehearsal only follows the ways, and the globals in here must not be copied."""
        return self

    @property
    def learnt(self) -> int:
        """A number that grows whenever a trace finds that it must be made again."""
        return self.reads_values + len(self.casts)

    def each(self) -> Iterator[None]:
        """Set each of the working ways in turn, and the first of them last."""
        for i in reversed(range(max(map(len, self.working.values()), default=1))):
            self.answers = {mode: ways[i % len(ways)] for mode, ways in self.working.items()}
            yield
