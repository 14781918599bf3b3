"""Matrix products."""

from __future__ import annotations

from trainmod.frontends.torch.operators.rules.registry import Result, rule
from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.value import FLOAT, Value


@rule("mm", "bmm")
def product(out: Result, a: Value, b: Value) -> Value:
    if a.shape[-1] == 0:
        return ops.full((*a.shape[:-1], b.shape[-1]), 0, out.dtype)
    if a.dtype != FLOAT:
        rows = ops.reshape(a, (*a.shape, 1))
        columns = ops.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
        return ops.reshape(ops.reduce(prims.SUM, rows * columns, [-2]), out.shape)
    return ops.matmul(a, b)


@rule("addmm", "baddbmm")
def add_product(out: Result, bias: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    result = product(out, a, b) * alpha
    return result if beta == 0 else result + bias * beta


@rule("mv", "dot", "vdot")
def vector_product(out: Result, a: Value, b: Value) -> Value:
    return ops.reshape(ops.reduce(prims.SUM, a * b, [-1]), out.shape)


@rule("addbmm")
def add_products(out: Result, bias: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    inner = b.shape[0] * b.shape[1]
    a = ops.reshape(ops.transpose(a, (1, 0, 2)), (a.shape[1], inner))
    return add_product(out, bias, a, ops.reshape(b, (inner, b.shape[2])), beta, alpha)
