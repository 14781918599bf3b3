"""The commonest activations, in fewer passes over memory than PyTorch's decompositions take."""

from __future__ import annotations

import math

from trainmod.frontends.torch.operators.rules.registry import Result, rule
from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.primitive import Primitive
from trainmod.ir.value import FLOAT, Value


@rule("relu")
def relu(out: Result, x: Value) -> Value:
    return ops.clamp(x, 0.0) if x.dtype == FLOAT else ops.maximum(x, 0)


@rule("threshold_backward")
def threshold_backward(out: Result, gradient: Value, x: Value, threshold: float) -> Value:
    return ops.where(x <= float(threshold), 0.0, gradient)


@rule("hardtanh_backward")
def hardtanh_backward(out: Result, gradient: Value, x: Value, low: float, high: float) -> Value:
    return ops.where((x <= float(low)) | (float(high) <= x), 0.0, gradient)


@rule("sigmoid_backward")
def sigmoid_backward(out: Result, gradient: Value, y: Value) -> Value:
    return gradient * (y * (1.0 - y))


@rule("tanh_backward")
def tanh_backward(out: Result, gradient: Value, y: Value) -> Value:
    return gradient * (1.0 - y * y)


@rule("silu")
def silu(out: Result, x: Value) -> Value:
    return x * ops.sigmoid(x)


@rule("silu_backward")
def silu_backward(out: Result, gradient: Value, x: Value) -> Value:
    s = ops.sigmoid(x)
    return gradient * (s + x * s * (1.0 - s))


@rule("gelu")
def gelu(out: Result, x: Value, approximate: str) -> Value:
    return ops.gelu(x, approximate == "tanh")


@rule("gelu_backward")
def gelu_backward(out: Result, gradient: Value, x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        beta, kappa, square = math.sqrt(2 / math.pi), 0.044715, x * x
        s = ops.sigmoid(x * (square * (2 * beta * kappa) + 2 * beta))
        inner = x * (square * (6 * beta * kappa) + 2 * beta)
        return gradient * (s + inner * (s * (1.0 - s)))
    z = x * math.sqrt(0.5)
    density = ops.exp(-math.log(math.pi) / 2 - z * z)
    return gradient * (z * density + ops.normal_cdf(x))


def _softmax_over(op: Primitive, x: Value, axis: int) -> Value:
    if x.rank == 0:
        return ops.reshape(ops.softmax(ops.reshape(x, (1,)), op), ())
    return ops.move_axis(ops.softmax(ops.move_axis(x, axis, -1), op), -1, axis)


def _sum(x: Value, axis: int) -> Value:
    return ops.reduce(prims.SUM, x, [axis] if x.rank else [])


@rule("_softmax")
def softmax(out: Result, x: Value, axis: int, *_: object) -> Value:
    return _softmax_over(prims.SOFTMAX, x, axis)


@rule("_log_softmax")
def log_softmax(out: Result, x: Value, axis: int, *_: object) -> Value:
    return _softmax_over(prims.LOG_SOFTMAX, x, axis)


@rule("_softmax_backward_data")
def softmax_backward(out: Result, gradient: Value, y: Value, axis: int, *_: object) -> Value:
    product = gradient * y
    return product - y * _sum(product, axis)


@rule("_log_softmax_backward_data")
def log_softmax_backward(out: Result, gradient: Value, y: Value, axis: int, *_: object) -> Value:
    match gradient:
        case Value(prims.SCATTER, [Value(scalar=0), index, source], {"add": True}):
            # As after a cross-entropy: the one-hot gradient over a vocabulary is never built.
            if gradient["axis"] == axis % y.rank:
                dense = ops.exp(y) * -_sum(source, axis)
                return ops.scatter(dense, index, source, axis, add=True)
    return gradient - ops.exp(y) * _sum(gradient, axis)
