"""Convolutions, plain and transposed, in one to three dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trainmod.frontends.torch.operators.rules.registry import Result, rule
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.convolution import direct
from trainmod.ir.convolution.gradients import INPUT_GRADIENT, WEIGHT_GRADIENT
from trainmod.ir.counts import counts_in
from trainmod.ir.primitive import Primitive
from trainmod.ir.value import FLOAT, Value
from trainmod.ir.windows import Windows

# A number for each axis of an image, or one for all of them.
Sizes = Sequence[Any]


def windows_of(
    image: dims.Shape,
    places: dims.Shape,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
) -> Windows:
    """Describe the windows of a convolution or pool, from PyTorch's arguments."""

    def per_axis(sizes: Sizes) -> tuple[Any, ...]:
        return tuple(sizes) * (len(image) // len(sizes))

    return Windows(
        image, places, per_axis(kernel), per_axis(stride), per_axis(padding), per_axis(dilation)
    )


def as_image_operator(
    op: Primitive, inputs: list[Value], windows: Windows, channels: int, **attrs: Any
) -> Value:
    """The `conv` or `max_pool` primitive, which a pass expands unless a runtime can use it."""
    lift = 2 - len(windows.image)
    after = tuple(max(size, 0) for size in windows.overhang())
    inputs = [ops.reshape(x, (*x.shape[:2], *(1,) * lift, *x.shape[2:])) for x in inputs]
    shape = (inputs[0].shape[0], channels, *windows.places)
    result = Value(
        op,
        inputs,
        places=(1,) * lift + windows.places,
        stride=(1,) * lift + windows.stride,
        padding=((0, 0),) * lift + tuple(zip(windows.padding, after, strict=True)),
        dilation=(1,) * lift + windows.dilation,
        channels_last=False,
        **attrs,
    )
    return ops.reshape(result, shape)


def fits_image_operator(windows: Windows) -> bool:
    return len(windows.image) <= 2 and dims.is_static(*windows.padding, *windows.overhang())


def _forward(x: Value, weight: Value, windows: Windows, groups: int) -> Value:
    if fits_image_operator(windows):
        return as_image_operator(prims.CONV, [x, weight], windows, weight.shape[0], groups=groups)
    return direct.forward(x, weight, windows, groups)


def _is_plain(windows: Windows, *operands: Value) -> bool:
    """Whether only the batch may vary, and not with values, so that a pass can choose the form."""
    sizes = [size for x in operands for size in x.shape[1:]]
    is_fixed = dims.is_static(*sizes, *windows.image, *windows.padding) and 0 not in sizes
    return len(windows.image) == 2 and is_fixed and not counts_in(tuple(x.shape for x in operands))


def _input_gradient(gradient: Value, weight: Value, windows: Windows, groups: int) -> Value:
    if _is_plain(windows, gradient, weight):
        return Value(INPUT_GRADIENT, [gradient, weight], windows=windows, groups=groups)
    return direct.input_gradient(gradient, weight, windows, groups, may_be_frozen=True)


def _weight_gradient(gradient: Value, x: Value, windows: Windows, groups: int) -> Value:
    if _is_plain(windows, gradient, x):
        return Value(WEIGHT_GRADIENT, [gradient, x], windows=windows, groups=groups)
    return direct.weight_gradient(gradient, x, windows, groups)


@rule("convolution")
def convolve(
    out: Result,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    _output_padding: Sizes,
    groups: int,
) -> Value:
    if x.dtype != FLOAT:
        raise NotImplementedError("its tensors are not floating-point")
    if transposed:
        windows = windows_of(
            out.shape[2:], x.shape[2:], weight.shape[2:], stride, padding, dilation
        )
        y = direct.input_gradient(x, weight, windows, groups, may_be_frozen=True)
    else:
        windows = windows_of(
            x.shape[2:], out.shape[2:], weight.shape[2:], stride, padding, dilation
        )
        y = _forward(x, weight, windows, groups)
    return y if bias is None else y + ops.along(bias, 1, y.rank)


@rule("convolution_backward")
def convolve_backward(
    outs: list[Result | None],
    gradient: Value,
    x: Value,
    weight: Value,
    _bias_shape: object,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    _output_padding: Sizes,
    groups: int,
    *_: object,
) -> list[Value]:
    image, result = (gradient, x) if transposed else (x, gradient)
    windows = windows_of(
        image.shape[2:], result.shape[2:], weight.shape[2:], stride, padding, dilation
    )
    # In this order, the windows kept from the forward pass are freed before new ones are made.
    of_weight = _weight_gradient(result, image, windows, groups)
    of_bias = ops.reshape(ops.reduce(prims.SUM, gradient, [0, *range(2, x.rank)]), (-1,))
    of_input = _forward if transposed else _input_gradient
    return [of_input(gradient, weight, windows, groups), of_weight, of_bias]
