"""Writing planned loops into a graph, tile after tile."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.tiling import parallel, partial
from trainmod.passes.tiling.loops import Exit, Loop
from trainmod.passes.tiling.splits import Part, Sizes, Split, cut, join


def unroll(graph: Graph, loops: Sequence[Loop], sizes: Sizes) -> Graph:
    """`graph` with each exit computed by its loop, which runs in the turn of its first exit."""
    whole: dict[Value, Value] = {}
    exits: dict[Value, tuple[_Body, Exit]] = {}
    cones: dict[Value, list[tuple[_Body, Split]]] = defaultdict(list)
    for loop in loops:
        body = _Body(loop, sizes, whole)
        exits |= {exit_.value: (body, exit_) for exit_ in loop.exits}
        for value, split in loop.cone:
            cones[value].append((body, split))

    turns: dict[Value | _Body, None] = {}
    for value in graph:
        for body, split in cones.get(value, ()):
            body.compute(value, split)
        if value in exits:
            body, exit_ = exits[value]
            whole[value] = body.leave(exit_)
            turns[body] = None
        else:
            whole[value] = value.with_inputs([whole[x] for x in value.inputs])
            turns[whole[value]] = None
    order = [x for turn in turns for x in (turn if isinstance(turn, _Body) else [turn])]
    return Graph.of([whole[x] for x in graph.results], order)


class _Body:
    """The values of one loop. Iterating gives them in the order to run in."""

    def __init__(self, loop: Loop, sizes: Sizes, whole: Mapping[Value, Value]) -> None:
        self._cone, self._whole = loop.cone, whole
        self._tiles = sizes.tiles(loop.extent, loop.length)
        self._parts: dict[Part, list[Value]] = {}
        self._steps: list[list[Value]] = [[] for _ in self._tiles]
        self._results: list[Value] = []

    def __iter__(self) -> Iterator[Value]:
        for steps in self._steps:
            yield from steps
        yield from self._results

    def compute(self, value: Value, split: Split) -> None:
        """Compute every tile of a value in the cone."""
        self._parts[value, split] = self._computed(value, split, self._cone[value, split])

    def leave(self, exit_: Exit) -> Value:
        """Compute every tile's share of an exit, and return the whole of it."""
        value, split = exit_.value, exit_.split
        if exit_.is_reduced:
            total = partial.Total(value, split)
            inputs = self._inputs(exit_.operands)
            for tile, steps, operands in zip(self._tiles, self._steps, inputs, strict=True):
                steps += total.add(tile, operands)
            result = total.result()
        else:
            parts = self._computed(value, split, exit_.operands)
            result = join(parts, split, self._tiles, value.shape)
        self._results.append(result)
        return result

    def _computed(self, value: Value, split: Split, operands: Sequence[Part]) -> list[Value]:
        inputs = self._inputs(operands)
        for tile, steps, parts in zip(self._tiles, self._steps, inputs, strict=True):
            steps.append(parallel.compute(value, split, tile, parts))
        return [steps[-1] for steps in self._steps]

    def _inputs(self, operands: Sequence[Part]) -> Iterator[tuple[Value, ...]]:
        """For each tile, its part of each of `operands`."""
        for x, split in operands:
            if (x, split) not in self._parts:
                source = self._whole[x]
                parts = [cut(source, split, tile) if split else source for tile in self._tiles]
                self._parts[x, split] = parts
        return zip(*(self._parts[operand] for operand in operands), strict=True)
