"""The batches that a method is checked on: the example, and others that are made from it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trainmod.extents import resolve
from trainmod.module.manifest import MethodManifest

_SEARCH = 16
_MOST_COMBINATIONS = 1000


@dataclass(frozen=True, eq=False)
class Batch:
    inputs: list[Tensor]
    sizes: dict[str, int]


def batches(examples: Sequence[Tensor], method: MethodManifest) -> list[Batch]:
    """The example; then other sizes, each dynamic dimension at 1, all of them at 1, each at 0."""
    pairs = list(zip(method.inputs, examples, strict=True))
    extents = {e: n for port, x in pairs for e, n in zip(port.shape, x.shape, strict=True)}
    given = {name: extents[name] for name in method.symbols}
    ones = [name for name in given if _allows(method, given | {name: 1})]
    other = _other_sizes(method, given)
    all_ones = given | dict.fromkeys(ones, 1)
    wanted = [other, *(given | {name: 1} for name in ones), all_ones]
    # Where the example is 1 already, the others have not yet been seen to vary beside a 1.
    wanted += [other | {name: 1} for name in given if given[name] == 1]
    wanted += [sizes | {name: 0} for sizes in (other, all_ones) for name in given]
    found = [Batch(list(examples), given)]
    for sizes in wanted:
        if _allows(method, sizes) and all(sizes != batch.sizes for batch in found):
            inputs = [_resized(x, [resolve(e, sizes) for e in port.shape]) for port, x in pairs]
            found.append(Batch(inputs, sizes))
    return found


def other_values(example: Batch) -> list[Batch]:
    """The example with masks that select nothing, everything and about half.

    Its integers are drawn again from among its own. Floats stay, as repeated ones would tie.
    """
    generator = torch.Generator().manual_seed(0)

    def redrawn(x: Tensor, share: float) -> Tensor:
        if x.dtype == torch.bool:
            return torch.rand(x.shape, generator=generator) < share
        if x.is_floating_point() or not x.numel():
            return x
        return x.flatten()[torch.randint(x.numel(), x.shape, generator=generator)]

    if all(x.is_floating_point() for x in example.inputs):
        return []
    return [Batch([redrawn(x, p) for x in example.inputs], example.sizes) for p in (0, 1, 0.5)]


def padded(example: Batch, method: MethodManifest) -> list[Batch]:
    """The example with padding, if it has none: the artifact may skip what is padded.

    The rows of a matrix of ones get zeros at their ends, and those of labels get ignored ones.
    """
    ignored = {x.input: x.ignored for x in method.index_ranges if x.ignored is not None}
    inputs = list(example.inputs)
    for position, (port, x) in enumerate(zip(method.inputs, inputs, strict=True)):
        if x.ndim != 2 or x.shape[1] < 4 or not x.numel() or x.is_floating_point():
            continue
        filler = ignored.get(port.name, 0)
        if (x != filler).all() if port.name in ignored else (x == 1).all():
            inputs[position] = x = x.clone()
            x[0, x.shape[1] // 2 :] = x[:, -(x.shape[1] // 4) :] = filler
    is_new = any(x is not y for x, y in zip(inputs, example.inputs, strict=True))
    return [Batch(inputs, example.sizes)] if is_new else []


def _allows(method: MethodManifest, sizes: Mapping[str, int]) -> bool:
    for name, (least, greatest) in method.symbols.items():
        if sizes[name] < least or (greatest is not None and sizes[name] > greatest):
            return False
    try:
        has_shapes = all(resolve(e, sizes) >= 0 for port in method.inputs for e in port.shape)
        return has_shapes and all(resolve(condition, sizes) for condition in method.conditions)
    except ZeroDivisionError:
        return False


def _other_sizes(method: MethodManifest, given: dict[str, int]) -> dict[str, int]:
    """Sizes above 1 that differ from the example's, and if they can from each other."""
    sizes = dict(given)
    for name, size in given.items():
        # A smaller batch is real data, and takes less memory.
        near = [*range(size - 1, size - _SEARCH, -1), *range(max(size + 1, 3), size + _SEARCH), 2]
        allowed = [n for n in near if n > 1 and n != size and _allows(method, sizes | {name: n})]
        distinct = [n for n in allowed[:2] if n not in sizes.values()]
        sizes[name] = (distinct or allowed or [size])[0]
    if sizes != given:
        return sizes
    # A condition may let dimensions move only together.
    steps = itertools.product((-1, 1, -2, 2, 0), repeat=len(given))
    for step in itertools.islice(steps, _MOST_COMBINATIONS):
        moved = {name: size + by for (name, size), by in zip(given.items(), step, strict=True)}
        if _allows(method, moved):
            return moved
    return given


def _resized(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x` cut down, or repeated. Repeated floats shrink at random, so that rows differ."""
    generator = torch.Generator().manual_seed(0)
    if not x.numel():  # an empty cache has nothing to repeat
        made = torch.zeros(shape, dtype=x.dtype)
        return made.normal_(generator=generator) if x.is_floating_point() else made
    for axis, size in enumerate(shape):
        length = x.shape[axis]
        if size <= length:
            x = x.narrow(axis, 0, size)
            continue
        more = x.index_select(axis, torch.arange(size - length) % length)
        if x.is_floating_point() and not torch.equal(more, more.round()):  # not a mask or a count
            more *= torch.empty_like(more).uniform_(0.25, 1, generator=generator)
        x = torch.cat([x, more], axis)
    return x
