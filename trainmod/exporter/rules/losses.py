"""The negative log-likelihood, whose labels are checked as PyTorch checks them."""

from __future__ import annotations

from trainmod.exporter.ir import ops
from trainmod.exporter.ir.value import FLOAT, Value
from trainmod.exporter.rules.registry import Result, rule

_NONE, _MEAN, _SUM = range(3)


def _classes(x: Value, labels: Value, weights: Value | None, ignored: int) -> tuple[Value, ...]:
    """Each example's class, whether it counts, and its weight, shaped to index `x`'s class axis."""
    axis = min(x.rank - 1, 1)
    labels = ops.reshape(labels, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    skipped = ops.eq(labels, ignored)
    index = ops.check(ops.where(skipped, 0, labels), x.shape[axis])
    weight = ops.cast(ops.not_(skipped), FLOAT)
    return (
        index,
        skipped,
        weight if weights is None else ops.mul(weight, ops.take(weights, index, 0)),
    )


def _total(x: Value) -> Value:
    return ops.reshape(ops.reduce("sum", x, range(x.rank)), ())


@rule("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    outs: list[Result], x: Value, labels: Value, weights: Value | None, reduction: int, ignored: int
) -> list[Value]:
    index, skipped, weight = _classes(x, labels, weights, ignored)
    losses = ops.neg(ops.gather(x, index, min(x.rank - 1, 1)))
    losses = ops.where(skipped, 0.0, losses if weights is None else ops.mul(losses, weight))
    if reduction == _NONE:
        return [ops.reshape(losses, outs[0].shape), _total(weight)]
    loss = _total(losses)
    return [ops.div(loss, _total(weight)) if reduction == _MEAN else loss, _total(weight)]


@rule("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    out: Result,
    gradient: Value,
    x: Value,
    labels: Value,
    weights: Value | None,
    reduction: int,
    ignored: int,
    total_weight: Value,
) -> Value:
    index, skipped, weight = _classes(x, labels, weights, ignored)
    if reduction == _NONE:
        gradient = ops.reshape(gradient, index.shape)
    elif reduction == _MEAN:
        gradient = ops.div(gradient, total_weight)
    gradient = ops.neg(gradient)
    source = ops.where(skipped, 0.0, gradient if weights is None else ops.mul(gradient, weight))
    return ops.scatter(ops.full(out.shape, 0.0), index, source, min(x.rank - 1, 1), add=True)
