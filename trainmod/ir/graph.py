"""A graph: its results, and the schedule that orders the values they are computed from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from trainmod.ir.primitive import Primitive
from trainmod.ir.value import Value

# (new, old) -> what to put in old's place, or None for new, which is old on its rewritten inputs.
Rule = Callable[[Value, Value], Value | None]


def walk(roots: Iterable[Value]) -> list[Value]:
    """`roots` in their order, each after all that it is computed from, and nothing twice."""
    done: dict[Value, None] = {}
    for root in roots:
        path = [] if root in done else [(root, iter(root.inputs))]
        while path:
            value, inputs = path[-1]
            for x in inputs:
                if x not in done:
                    path.append((x, iter(x.inputs)))
                    break
            else:
                done[value] = None
                path.pop()
    return list(done)


@dataclass(frozen=True)
class Graph:
    """Iterating gives the schedule, which is the order to run in and so decides peak memory.

    A result can be any value: a leaf, or the same one as another result.
    """

    results: tuple[Value, ...]
    schedule: tuple[Value, ...]

    @staticmethod
    def of(results: Iterable[Value], order: Iterable[Value] = ()) -> Graph:
        """Schedule what `results` need as in `order`, and the rest just before its first use."""
        results = tuple(results)
        needed = set(walk(results))
        return Graph(results, tuple(x for x in walk([*order, *results]) if x in needed))

    def __iter__(self) -> Iterator[Value]:
        return iter(self.schedule)

    def uses(self) -> Counter[Value]:
        """How many times each value is read, or returned."""
        uses = Counter(self.results)
        uses.update(x for value in self for x in value.inputs)
        return uses

    def dependents(self, *leaves: Primitive) -> set[Value]:
        """The leaves of these kinds, and every value that is computed from one."""
        found: set[Value] = set()
        for value in self:
            if value.op in leaves or not found.isdisjoint(value.inputs):
                found.add(value)
        return found

    def rewrite(self, rule: Rule) -> Graph:
        """Apply `rule` to each value in turn. What it builds takes that value's turn."""
        done: dict[Value, Value] = {}
        for old in self:
            new = old.with_inputs([done[x] for x in old.inputs])
            replacement = rule(new, old)
            done[old] = new if replacement is None else replacement
        return Graph.of([done[x] for x in self.results], done.values())

    def replace(self, rule: Callable[[Value], Value | None]) -> Graph:
        """`rewrite`, for a rule that needs no facts about the old graph."""
        return self.rewrite(lambda new, _: rule(new))
