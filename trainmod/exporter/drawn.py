"""The numbers that a traced graph's random operators draw, for verification to replay."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from trainmod.exporter.ir import dims, evaluate
from trainmod.exporter.ir.evaluate import Array
from trainmod.exporter.ir.value import Value, walk
from trainmod.exporter.passes.random_draws import expand_draws
from trainmod.formats.manifest import RANDOM_STATE


class Drawn:
    """One random operator's result in one call of the artifact."""

    def __init__(self, draws: TracedDraws, index: int, call: _Call) -> None:
        self._draws, self._index, self._call = draws, index, call
        self.stream = draws.streams[index]
        self.is_used = draws.is_used[index]
        self.shape = call.shape(draws.results[index])

    def values(self) -> Array:
        """What the artifact draws."""
        root = self._draws.expanded[self._index]
        return self._call.evaluate(root)[root]

    def resamples(self) -> Iterator[Array]:
        """What it would draw with other seeds, from the same operands."""
        root = self._draws.expanded[self._index]
        arrays, sizes = self._call.evaluate(root), self._call.sizes
        seeds = self._draws.seeds[self._index]
        changed = dict.fromkeys(seeds)
        for value in walk([root]):
            if any(x in changed for x in value.inputs):
                changed[value] = None
        generator = np.random.default_rng(0)
        while True:
            state = generator.integers(1 << 24, size=4).astype(np.float32)
            for value in changed:
                inputs = [arrays[x] for x in value.inputs]
                arrays[value] = state if value in seeds else evaluate.apply(value, inputs, sizes)
            yield arrays[root]


class TracedDraws:
    """The random operators of one graph, in the order that they were called."""

    def __init__(self, results: Sequence[Value], roots: Sequence[Value]) -> None:
        """`results` are what the operators drew, and `roots` are the graph's results."""
        used = set(walk(roots)) if results else set()
        self.results: list[Value] = []
        # Equal for two operators if the model wound its generator back between them.
        self.streams: list[tuple[int, ...]] = []
        self.is_used: list[bool] = []
        # The leaves through which each operator reads the random state.
        self.seeds: list[set[Value]] = []
        seen: set[Value] = set()
        for result in results:
            own = [x for x in walk([result]) if x.op == "uniform" and x not in seen]
            seen.update(own)
            if own:
                self.results.append(result)
                self.streams.append(tuple(x["key"] for x in own))
                self.is_used.append(any(x in used for x in own))
                self.seeds.append({x.inputs[0] for x in own})

    @functools.cached_property
    def expanded(self) -> list[Value]:
        return expand_draws(self.results)

    def __call__(
        self, inputs: Mapping[str, Array], state: Mapping[str, Array], sizes: Mapping[str, int]
    ) -> list[Drawn]:
        """The draws of a call with these inputs and this state, both by name."""
        call = _Call(inputs, state, sizes)
        return [Drawn(self, index, call) for index in range(len(self.results))]


class _Call:
    def __init__(
        self, inputs: Mapping[str, Array], state: Mapping[str, Array], sizes: Mapping[str, int]
    ) -> None:
        self._inputs, self._state, self.sizes = inputs, state, sizes
        # What depends on the batch is kept, or each draw would run the model up to it again.
        self._kept: dict[Value, Array] = {}

    def shape(self, value: Value) -> tuple[int, ...]:
        return tuple(dims.substitute(size, self.sizes) for size in value.shape)

    def evaluate(self, root: Value) -> dict[Value, Array]:
        """`root`, and all that it is computed from."""
        arrays: dict[Value, Array] = {}
        for value in walk([root]):
            if value in self._kept:
                arrays[value] = self._kept[value]
            elif value.op == "input":
                arrays[value] = self._kept[value] = self._inputs[value["name"]]
            # A buffer that steps update was still a constant when it was traced.
            elif value.op in ("state", "constant") and value["name"] in self._state:
                arrays[value] = self._state[value["name"]]
                if value["name"] != RANDOM_STATE:
                    self._kept[value] = arrays[value]
            else:
                arrays[value] = evaluate.apply(value, [arrays[x] for x in value.inputs], self.sizes)
                if any(x in self._kept for x in value.inputs):
                    self._kept[value] = arrays[value]
        return arrays
