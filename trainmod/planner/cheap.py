"""Which values are better computed again for the backward pass than held for it.

An activation's output, a normalised tensor, a convolution's windows and a dropout mask each follow
in a few quick steps from what is held anyway, or from something much smaller.
"""

from __future__ import annotations

from trainmod.ir import primitives as prims
from trainmod.planner.steps import Steps

# A product of this depth costs about what an element-wise step does.
_SHALLOW = 16
_LONGEST_RECIPE = 64
# A result this many times smaller than an operand is held, which saves a pass over that operand.
_REDUCED = 8


def cheap_recipes(steps: Steps, value_bytes: int) -> dict[int, list[int]]:
    """For each such value, in the order of the forward pass, the steps that compute it again.

    `value_bytes` is what one more step adds to a loaded graph.
    """
    saved = {x for reads in steps.reads[steps.turn :] for x in reads if x < steps.turn}
    # For the steps that would be repeated, the bytes that must be held for that.
    repeated: dict[int, int] = {}
    held: set[int] = set()
    recipes = {}

    def cost(x: int) -> int:
        return 0 if x in held else repeated.get(x, steps.sizes[x])

    for step in range(steps.turn):
        size = steps.sizes[step]
        if size <= value_bytes:
            held.add(step)
            continue
        sources = sum(map(cost, steps.reads[step]))
        if _is_quick(steps, step) and sources < size:
            repeated[step] = sources
        if step not in saved:
            continue
        recipe = _recipe(steps, step, repeated, held) if step in repeated else []
        if recipe and 2 * (sources + len(recipe) * value_bytes) <= size:
            recipes[step] = recipe
            held.update({x for made in recipe for x in steps.reads[made]} - set(recipe))
        else:
            held.add(step)
    return recipes


def _is_quick(steps: Steps, step: int) -> bool:
    value = steps.values[step]
    if any(steps.sizes[x] >= _REDUCED * steps.sizes[step] for x in steps.reads[step]):
        return False
    if value.op is prims.MATMUL:
        depth = value.inputs[0].shape[-2 if value["transpose_a"] else -1]
        return isinstance(depth, int) and depth <= _SHALLOW
    return value.op not in (prims.CONV, prims.TOPK)


def _recipe(steps: Steps, step: int, repeated: dict[int, int], held: set[int]) -> list[int]:
    """The steps from what is held to `step`, or none if they are too many."""
    found, pending = {step}, [step]
    while pending:
        for x in steps.reads[pending.pop()]:
            if x in repeated and x not in held and x not in found:
                found.add(x)
                pending.append(x)
        if len(found) > _LONGEST_RECIPE:
            return []
    return sorted(found)
