"""Views and in-place writes, turned into values that never change."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.value import INT, Value

View = Callable[[Value], Value]


class Cell:
    """The present contents of a tensor. A view's cell follows its parent's, and writes to it."""

    def __init__(self, value: Value, parent: Cell | None = None, view: View | None = None) -> None:
        self._value = value
        self._parent = parent
        self._view = view
        self.root: Cell = self if parent is None else parent.root
        self.version: int = 0 if parent is None else self.root.version
        # Of a root alone: how the tensor lies in its storage.
        self.strides: dims.Shape = ()

    def read(self) -> Value:
        if self.version != self.root.version:
            assert self._parent is not None and self._view is not None
            self._value, self.version = self._view(self._parent.read()), self.root.version
        return self._value

    def write(self, value: Value) -> None:
        if self._parent is None or self._view is None:
            self.version += 1
        else:
            self._parent.write(_put_back(self._view, self._parent.read(), value))
            self.version = self.root.version
        self._value = value


def _put_back(view: View, base: Value, part: Value) -> Value:
    """`base`, with `part` where `view` looks."""
    # A cast that does nothing, so that the builders do not merge the view with what made `base`.
    marked = Value(prims.CAST, [base], dtype=base.dtype)
    step, whole = view(marked), part
    while step is not marked:
        source = step.inputs[0]
        if step.op is prims.RESHAPE:
            whole = ops.reshape(whole, source.shape)
        elif step.op is prims.TRANSPOSE:
            whole = ops.transpose(whole, np.argsort(step["perm"]))
        elif step.op is prims.SLICE and step["step"] == 1:
            whole = replace_range(source, whole, step["axis"], step["start"])
        else:
            count = dims.numel(base.shape)
            places = ops.reshape(view(ops.reshape(ops.arange(count), base.shape)), (-1,))
            flat = ops.scatter(
                ops.reshape(base, (count,)), places, ops.reshape(part, (-1,)), 0, add=False
            )
            return ops.reshape(flat, base.shape)
        step = source
    return whole


def replace_range(x: Value, part: Value, axis: int, start: dims.Dim) -> Value:
    end = start + part.shape[axis]
    after = ops.slice_(x, axis, end, x.shape[axis] - end)
    return ops.concat([ops.slice_(x, axis, 0, start), part, after], axis)


def strided_view(root: Cell, shape: dims.Shape, strides: dims.Shape, offset: dims.Dim) -> View:
    """`as_strided`, which addresses the storage under a tensor."""
    if not dims.is_static(*root.strides):
        raise NotImplementedError("it is given a tensor whose strides are dynamic")
    order = sorted(range(len(root.strides)), key=lambda axis: -root.strides[axis])
    span = 1
    for axis in reversed(order):
        size = root.read().shape[axis]
        if size != 1 and root.strides[axis] != span:
            raise NotImplementedError("it is given a tensor with gaps in its storage")
        span *= size

    def view(x: Value) -> Value:
        places = ops.full((1,) * len(shape), offset, INT)
        for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
            places = places + ops.along(ops.arange(size) * stride, axis, len(shape))
        return ops.take(ops.reshape(ops.transpose(x, order), (-1,)), places, 0)

    return view
