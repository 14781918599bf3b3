"""Checking a batch against what a graph takes: count, names, dtypes, shapes and index ranges."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray  # a lookup in the module would cost each step a little

from trainmod import extents
from trainmod.arrays import Array, as_array, convert
from trainmod.errors import InputError, quoted
from trainmod.module.manifest import IndexRange, MethodManifest, Port

_REMEMBERED_SHAPES = 1024


class InputChecker:
    """Turns what a caller passed into the arrays for `ports`, some or all of a method's inputs."""

    def __init__(self, call: str, name: str, method: MethodManifest, ports: Sequence[Port]) -> None:
        self.names = tuple(port.name for port in ports)
        self._call = call
        self._name = name
        self._method = method
        self._ports = tuple(ports)
        self._dtypes = tuple(enumerate(np.dtype(port.dtype) for port in ports))
        self._ranges = [
            (self.names.index(limit.input), limit)
            for limit in method.index_ranges
            if limit.input in self.names
        ]
        self._whole = [(position, limit) for position, limit in self._ranges if limit.whole]
        self._good_shapes: set[tuple[tuple[int, ...], ...]] = set()

    def check(self, inputs: Any) -> list[Array]:
        if type(inputs) is not tuple or len(inputs) != len(self.names):
            inputs = self._ordered(inputs)
        arrays = [*inputs]
        shapes: tuple[tuple[int, ...], ...] = ()
        for position, dtype in self._dtypes:
            array = arrays[position]
            if not (type(array) is ndarray and array.dtype == dtype and array.flags.carray):
                array = arrays[position] = self._converted(self._ports[position], dtype, array)
            shapes += (array.shape,)
        if shapes not in self._good_shapes:
            self._check_shapes(shapes)
        for position, limit in self._whole:
            outlier = _outlier(arrays[position], limit)
            if outlier is not None:
                raise self._range_error(limit, outlier)
        return arrays

    def explain(self, arrays: Sequence[Array]) -> InputError | None:
        """The index that made a run on `arrays` fail, if one is out of its range."""
        for position, limit in self._ranges:
            outlier = _outlier(arrays[position], limit)
            if outlier is not None:
                return self._range_error(limit, outlier)
        return None

    def _what(self, name: str) -> str:
        return f"input {name!r} of method {self._name!r}"

    def _ordered(self, inputs: Any) -> Sequence[Any]:
        names = self.names
        if isinstance(inputs, Mapping):
            if len(inputs) == len(names) and all(name in inputs for name in names):
                return [inputs[name] for name in names]
            missing = [name for name in names if name not in inputs]
            extra = [name for name in inputs if name not in names]
            problems = []
            if missing:
                problems.append(f"lacks {quoted(missing)}")
            if extra:
                problems.append(f"has the unexpected {quoted(extra)}")
            came = f"a mapping that {' and '.join(problems)}. Pass exactly those names"
        elif isinstance(inputs, Sequence) and not isinstance(inputs, str | bytes | bytearray):
            if len(inputs) == len(names):
                return inputs
            came = f"{len(inputs)}. Pass one array for each, in that order"
        else:
            kind = "bare array" if hasattr(inputs, "shape") else type(inputs).__name__
            came = f"a {kind}. Pass a tuple such as (x,), or a mapping by input name"
        raise InputError(
            f"{self._call} of method {self._name!r} takes {len(names)} "
            f"input{'' if len(names) == 1 else 's'} ({quoted(names, 64)}), but got {came}."
        )

    def _converted(self, port: Port, dtype: np.dtype[Any], value: object) -> Array:
        what = self._what(port.name)
        array = as_array(value, what)
        if array.ndim != len(port.shape):
            raise self._shape_error(port, array.shape, f"is {array.dtype} with")
        return convert(array, dtype, what)

    def _check_shapes(self, shapes: Sequence[tuple[int, ...]]) -> None:
        sizes: dict[str, int] = {}
        sources: dict[str, str] = {}
        for port, shape in zip(self._ports, shapes, strict=True):
            if len(shape) != len(port.shape) or any(
                isinstance(extent, int) and extent != size
                for extent, size in zip(port.shape, shape, strict=True)
            ):
                raise self._shape_error(port, shape, "has")
            for axis, (extent, size) in enumerate(zip(port.shape, shape, strict=True)):
                if not isinstance(extent, str):
                    continue
                here = f"dimension {axis} of {self._what(port.name)}"
                if sizes.setdefault(extent, size) != size:
                    raise InputError(
                        f"{here} must equal {sources[extent]}, which is {sizes[extent]}, but is "
                        f"{size} (shape {shape}). Pass inputs of one batch."
                    )
                sources.setdefault(extent, f"dimension {axis} of input {port.name!r}")
                low, high = self._method.symbols.get(extent, (1, None))
                if size < low or (high is not None and size > high):
                    bounds = f"at least {low}" if high is None else f"from {low} to {high}"
                    raise InputError(
                        f"{here} must be {bounds}, but is {size} (shape {shape}). Pass a size in "
                        "that range, or export with a wider one in dynamic_shapes."
                    )
        self._check_relations(shapes, sizes, sources)
        if len(self._good_shapes) >= _REMEMBERED_SHAPES:
            self._good_shapes.clear()
        self._good_shapes.add(tuple(shapes))

    def _check_relations(
        self, shapes: Sequence[tuple[int, ...]], sizes: dict[str, int], sources: dict[str, str]
    ) -> None:
        def formula(extent: extents.Extent) -> str:
            known = sorted(extents.symbols(extent))
            where = "; ".join(f"{name} is {sources[name]}, now {sizes[name]}" for name in known)
            return f"{extents.describe(extent)}, where {where}"

        def value(extent: extents.Extent) -> int | None:
            try:
                return extents.resolve(extent, sizes)
            except KeyError:  # it depends on an input that this call does not take
                return None
            except ZeroDivisionError:
                return 0

        for port, shape in zip(self._ports, shapes, strict=True):
            for axis, (extent, size) in enumerate(zip(port.shape, shape, strict=True)):
                if isinstance(extent, tuple) and value(extent) not in (None, size):
                    raise InputError(
                        f"dimension {axis} of {self._what(port.name)} must be {value(extent)}, but "
                        f"is {size}. Make it {formula(extent)}."
                    )
        for condition in self._method.conditions:
            if value(condition) == 0:
                raise InputError(
                    f"method {self._name!r} was exported for sizes that meet {formula(condition)}. "
                    "Pass such sizes, or export again with an example of this size."
                )

    def _shape_error(self, port: Port, shape: tuple[int, ...], verb: str) -> InputError:
        wanted = tuple(extent if isinstance(extent, int) else None for extent in port.shape)
        if len(shape) == len(wanted):
            remedy = "Pass that shape, or export with dynamic_shapes to let a dimension vary"
        elif len(shape) == len(wanted) + 1 and np.dtype(port.dtype).kind in "iu" and shape[-1] > 1:
            remedy = "Pass class indices, not one-hot rows, and check the order of the inputs"
        elif len(shape) == len(wanted) - 1:
            remedy = "Check the order of the inputs, and that the batch dimension is there"
        else:
            remedy = "Check the order of the inputs, or reshape it"
        return InputError(
            f"{self._what(port.name)} must be {port.dtype} with shape {wanted}, but {verb} shape "
            f"{shape}. {remedy}."
        )

    def _range_error(self, limit: IndexRange, outlier: int) -> InputError:
        ignored = "" if limit.ignored is None else f" (or {limit.ignored}, which is ignored)"
        return InputError(
            f"{self._what(limit.input)} must hold indices from 0 to {limit.size - 1}{ignored}, but "
            f"holds {outlier}, which is out of range. Check the labels or token ids."
        )


def _outlier(array: Array, limit: IndexRange) -> int | None:
    if array.size <= 32:  # a NumPy reduction takes longer to start than this takes to finish
        for value in array.ravel().tolist():
            if not 0 <= value < limit.size and value != limit.ignored:
                return int(value)
        return None
    if array.min() >= 0 and int(array.max()) < limit.size:
        return None
    wrong = (array < 0) | (array >= limit.size)
    if limit.ignored is not None:
        wrong &= array != limit.ignored
    return int(array[wrong][0]) if wrong.any() else None
