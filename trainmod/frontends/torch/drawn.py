"""The numbers that a traced graph's random operators draw, for verification to replay."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trainmod.arrays import Array
from trainmod.ir import dims, evaluate
from trainmod.ir import primitives as prims
from trainmod.ir.graph import walk
from trainmod.ir.primitive import ANY, BOOLS, Primitive, like_first
from trainmod.ir.value import Value
from trainmod.module.manifest import RANDOM_STATE

_ONLY_WHEN = Primitive("only_when", [ANY, BOOLS], [], like_first, None)


def only_when(condition: Value, result: Value) -> Value:
    """Mark a draw's `result` as made on one way of a branch."""
    return Value(_ONLY_WHEN, [result, condition])


class TracedDraws:
    """The random operators of one graph, in the order that they were called."""

    def __init__(self, results: Sequence[Value], roots: Sequence[Value]) -> None:
        """`results` are what the operators drew, and `roots` are the graph's results."""
        self._results = results
        self._used = {x for x in walk(roots) if x.op is prims.UNIFORM} if results else set()
        self._draws_of = functools.cache(self._draws)

    def _draws(self, results: tuple[Value, ...]) -> list[tuple[Value, list[Value], bool]]:
        draws = []
        seen: set[Value] = set()
        for result in results:
            own = [x for x in walk([result]) if x.op is prims.UNIFORM and x not in seen]
            if own:
                seen.update(own)
                draws.append((result, own, not self._used.isdisjoint(own)))
        return draws

    def __call__(
        self, inputs: Mapping[str, Array], state: Mapping[str, Array], sizes: Mapping[str, int]
    ) -> list[Drawn]:
        """The draws of a call with these inputs and this state, both by name."""
        evaluator = _Evaluator(inputs, state, sizes)
        made = tuple(x for x in map(evaluator.if_made, self._results) if x is not None)
        return [Drawn(*draw, evaluator) for draw in self._draws_of(made)]


@dataclass(frozen=True, eq=False)
class Drawn:
    """One random operator's result in one call of the artifact."""

    result: Value
    # The uniform numbers that the operator itself takes, and not its operands.
    uniforms: list[Value]
    is_used: bool
    evaluator: _Evaluator

    @property
    def stream(self) -> tuple[int, ...]:
        """Equal for two operators if the model wound its generator back between them."""
        return tuple(x["key"] for x in self.uniforms)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.evaluator.shape(self.result)

    def values(self) -> Array:
        """What the artifact draws."""
        return self.evaluator.run(self.result)[self.result]

    def resamples(self) -> Iterator[Array]:
        """What it would make of other uniform numbers, with the same operands."""
        arrays = self.evaluator.run(self.result)
        formula: dict[Value, None] = {}
        for value in walk([self.result]):
            if any(x in formula or x in self.uniforms for x in value.inputs):
                formula[value] = None
        generator = np.random.default_rng(0)
        while True:
            for value in self.uniforms:
                arrays[value] = np.asarray(generator.random(arrays[value].shape, np.float32))
            for value in formula:
                arrays[value] = self.evaluator.apply(value, arrays)
            yield arrays[self.result]


class _Evaluator:
    """Evaluates parts of a traced graph for one call."""

    def __init__(
        self, inputs: Mapping[str, Array], state: Mapping[str, Array], sizes: Mapping[str, int]
    ) -> None:
        self._inputs, self._state, self._sizes = inputs, state, sizes
        # SymPy takes far longer over a size than NumPy over a small array.
        self._size = functools.cache(lambda size: dims.substitute(size, sizes))
        # What depends on the batch is kept, or each draw would run the model up to it again.
        self._kept: dict[Value, Array] = {}

    def shape(self, value: Value) -> tuple[int, ...]:
        if value.op is prims.TRIM:
            return self.run(value)[value].shape
        return tuple(map(self._size, value.shape))

    def if_made(self, result: Value) -> Value | None:
        """`result` without its marks, or None if this call takes another way."""
        while result.op is _ONLY_WHEN:
            result, condition = result.inputs
            if not self.run(condition)[condition]:
                return None
        return result

    def apply(self, value: Value, arrays: Mapping[Value, Array]) -> Array:
        return evaluate.apply(value, [arrays[x] for x in value.inputs], self._sizes)

    def run(self, root: Value) -> dict[Value, Array]:
        """`root`, and all that it is computed from."""
        arrays: dict[Value, Array] = {}
        for value in walk([root]):
            if value in self._kept:
                arrays[value] = self._kept[value]
            elif value.op is prims.INPUT:
                arrays[value] = self._kept[value] = self._inputs[value["name"]]
            # A buffer that steps update may have been a constant when it was traced.
            elif value.op in (prims.STATE, prims.CONSTANT) and value["name"] in self._state:
                arrays[value] = self._state[value["name"]]
                if value["name"] != RANDOM_STATE:
                    self._kept[value] = arrays[value]
            else:
                arrays[value] = self.apply(value, arrays)
                if any(x in self._kept for x in value.inputs):
                    self._kept[value] = arrays[value]
        return arrays
