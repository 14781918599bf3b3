"""The negative log-likelihood, whose labels are checked as PyTorch checks them."""

from __future__ import annotations

from trainmod.frontends.torch.operators.rules.registry import Result, rule
from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.value import Value

_NONE, _MEAN, _SUM = range(3)


def _class_axis(x: Value) -> int:
    return 0 if x.rank == 1 else 1


def _classes(x: Value, labels: Value, weights: Value | None, ignored: int) -> tuple[Value, ...]:
    """Each example's class, whether it is ignored, and minus its weight, to index `x`'s classes."""
    axis = _class_axis(x)
    labels = ops.reshape(labels, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    skipped = ops.eq(labels, ignored)
    index = ops.check(ops.where(skipped, 0, labels), x.shape[axis])
    factor = -1.0 if weights is None else ops.take(-weights, index, 0)
    return index, skipped, ops.where(skipped, 0.0, factor)


def _total(x: Value) -> Value:
    return ops.reshape(ops.reduce(prims.SUM, x, range(x.rank)), ())


@rule("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    outs: list[Result], x: Value, labels: Value, weights: Value | None, reduction: int, ignored: int
) -> list[Value]:
    index, skipped, factor = _classes(x, labels, weights, ignored)
    picked = ops.gather(x, index, _class_axis(x))
    picked = picked if weights is None else picked * -factor
    picked = ops.where(skipped, 0.0, picked)
    if reduction == _MEAN:
        loss = _total(picked) / _total(factor)
    else:
        loss = -(_total(picked) if reduction == _SUM else ops.reshape(picked, outs[0].shape))
    return [loss, -_total(factor)]


@rule("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    out: Result,
    gradient: Value,
    x: Value,
    labels: Value,
    weights: Value | None,
    reduction: int,
    ignored: int,
    _: Value,
) -> Value:
    index, skipped, factor = _classes(x, labels, weights, ignored)
    if reduction == _MEAN:
        gradient = gradient / _total(factor)
    else:
        gradient = -(gradient if reduction == _SUM else ops.reshape(gradient, index.shape))
    gradient = gradient if weights is None else gradient * -factor
    source = ops.where(skipped, 0.0, gradient)
    return ops.scatter(ops.full(out.shape, 0.0), index, source, _class_axis(x), add=True)
