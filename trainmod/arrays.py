"""Allocating arrays, converting what a caller passes, and naming what a call returns."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, SupportsIndex, TypeAlias

import numpy as np

from trainmod.errors import InputError, quoted

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"

ALIGNMENT = 64


def aligned_zeros(shape: Sequence[int], dtype: Any) -> Array:
    """Zeros that start on a cache line. A large array costs no memory until it is written."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    # A spare line at the end is for vector kernels that read past their last element.
    block = np.zeros(size + 2 * ALIGNMENT, np.uint8)
    return np.ndarray(tuple(shape), dtype, block, -address(block) % ALIGNMENT)


def aligned_copy(array: Array) -> Array:
    copy = aligned_zeros(array.shape, array.dtype)
    copy[...] = array
    return copy


def address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def as_array(value: object, what: str) -> Array:
    """`value` as a numeric array of its own dtype, sharing its memory where it can."""
    try:
        if hasattr(value, "detach") and hasattr(value, "is_floating_point"):
            value = _from_torch(value, what)
        elif isinstance(value, np.ndarray) and type(value).__name__ == "MaskedArray":
            raise InputError(f"{what} is a masked array. Pass its .filled(value) instead.")
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise InputError(
            f"{what} must be an array, but this {type(value).__name__} does not convert to one "
            f"({error}). Pass a NumPy array, a CPU tensor or evenly nested lists."
        ) from error
    if array.dtype.kind not in "biuf":
        if array.dtype.name == "bfloat16":
            return array.astype(np.float32)
        came = "None" if value is None else f"a {type(value).__name__} of {array.dtype}"
        raise InputError(f"{what} must hold real numbers, but is {came}. Pass a numeric array.")
    return array


def _from_torch(tensor: Any, what: str) -> Array:
    if tensor.device.type != "cpu":
        raise InputError(f"{what} must be on the CPU, but is on {tensor.device}. Call .cpu().")
    tensor = tensor.detach()
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()  # NumPy has no bfloat16
    array: Array = tensor.resolve_neg().numpy()
    return array


def convert(array: Array, dtype: np.dtype[Any], what: str) -> Array:
    """`array` as aligned, C-ordered `dtype`. Floats may round; an integer must keep its value."""
    if array.dtype == dtype:
        return array if array.flags.c_contiguous and array.flags.aligned else array.copy("C")
    with np.errstate(all="ignore"):
        result = array.astype(dtype, order="C")
        if array.dtype.kind == "f" and dtype.kind == "f":
            changed = np.isinf(result)
            if changed.any():
                changed = changed & np.isfinite(array)
        else:
            # Each comparison alone misses a case: a sign that wraps, or rounding in float64.
            changed = (result != array) | (result.astype(array.dtype) != array)
    if changed.any():
        raise InputError(
            f"{what} must be {dtype}, but is {array.dtype} and holds {array[changed].flat[0]}, "
            f"which {dtype} cannot hold. Check the order of the inputs, or convert it yourself "
            "if the change is meant."
        )
    return result


class Outputs(tuple[Any, ...]):
    """A call's results: a tuple of arrays that can also be indexed by name."""

    __slots__ = ()
    _positions: ClassVar[dict[str, int]] = {}

    def __getitem__(self, key: SupportsIndex | slice | str) -> Any:
        if isinstance(key, str):
            if key not in self._positions:
                raise UnknownOutputError(
                    f"there is no output {key!r}. Choose from {quoted(self._positions)}."
                )
            key = self._positions[key]
        return tuple.__getitem__(self, key)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (tuple(self._positions), tuple(self))


class UnknownOutputError(InputError, KeyError):
    __str__ = InputError.__str__  # KeyError's would put the message in quotes


@functools.lru_cache(maxsize=256)
def outputs_named(names: tuple[str, ...]) -> type[Outputs]:
    """The type of results with these names. On the type, they cost a step nothing."""
    positions = {name: position for position, name in enumerate(names)}
    return type("Outputs", (Outputs,), {"__slots__": (), "_positions": positions})


def _rebuild(names: tuple[str, ...], values: Iterable[Array]) -> Outputs:
    return outputs_named(names)(values)
