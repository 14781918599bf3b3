"""When an artifact that rounds its activations is near enough to PyTorch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from trainmod.arrays import Array
from trainmod.frontends.torch.verification.tolerance import Miss, ordinary

# The least cosine of all the gradients as one vector, and of any one array.
_WHOLE = 0.95
_SINGLE = 0.8
_FAR_OFF = 0.5
# The greatest ratio of two norms.
_LENGTHS = 1.25
# A gradient with a smaller share of the whole one's norm may be little but rounding error.
_NEGLIGIBLE = 1e-3
_FLOOR = 1e-6


def misses(ours: Mapping[str, Array], theirs: Mapping[str, Array]) -> Iterator[Miss]:
    """The arrays that point another way than PyTorch's, or have another length."""
    products = {}
    for name in ours.keys() & theirs.keys():
        a, b = ours[name].squeeze(), theirs[name].squeeze()
        if a.shape != b.shape:
            yield Miss(f"{name} has shape {ours[name].shape}, not {theirs[name].shape}", True)
        elif b.dtype.kind == "f" and (ordinary(a) != ordinary(b)).any():
            yield Miss(f"{name} is NaN or infinite in other places than PyTorch's", True)
        elif b.dtype.kind == "f":
            a, b = (x[ordinary(x)].astype(np.float64) for x in (a, b))
            products[name] = np.array([a @ b, a @ a, b @ b])
    gradients = {name for name in products if name.startswith("the gradient")}
    whole = sum((products[name] for name in gradients), np.zeros(3))
    yield from _compare("the whole gradient", whole, _WHOLE, _FLOOR)
    for name in sorted(products):
        floor = _NEGLIGIBLE * np.sqrt(whole[2]) if name in gradients else 0
        yield from _compare(name, products[name], _SINGLE, max(floor, _FLOOR))


def _compare(name: str, products: Array, least: float, floor: float) -> Iterator[Miss]:
    dot, (ours, theirs) = products[0], np.sqrt(products[1:])
    if max(ours, theirs) <= floor:
        return
    cosine, ratio = dot / (ours * theirs), ours / theirs
    if not cosine >= least:
        message = f"{name} has a cosine of {cosine:.3f} with PyTorch's, where {least} is needed"
        yield Miss(message, not cosine >= _FAR_OFF, name)
    elif not 1 / _LENGTHS <= ratio <= _LENGTHS:
        yield Miss(f"{name} is {ratio:.3g} times as long as PyTorch's", False, name)
