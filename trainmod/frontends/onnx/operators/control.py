"""If and Loop. An export unrolls the loop."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainmod.frontends.onnx.graph import Graph
from trainmod.frontends.onnx.operators.registry import Call, operator
from trainmod.frontends.onnx.values import (
    Known,
    always,
    as_tensor,
    branch,
    is_traced,
    single,
)

# A loop that may stop on a tensor's value is exported with all its steps, up to this many.
_MOST_MASKED_STEPS = 1024


def _holds(condition: Any) -> bool:
    return branch(single(condition.tolist()) != 0)


def _same_shape(a: Any, b: Any) -> bool:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.ndim == b.ndim):
        return False
    return all(always(m == n) for m, n in zip(a.shape, b.shape, strict=True))


def _only_if(condition: Tensor, x: Any) -> Any:
    """`x`, which gets no gradient unless `condition` holds, not even a NaN from unused work."""
    if isinstance(x, Tensor) and x.requires_grad:
        return torch.where(condition, x, x.detach())
    return x


def _choose(condition: Tensor, first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    pairs = [(as_tensor(a), as_tensor(b)) for a, b in zip(first, second, strict=True)]
    if all(_same_shape(a, b) for a, b in pairs):
        return [torch.where(condition, a, b) for a, b in pairs]
    return list(first if _holds(condition) else second)


@operator("If", raw=["condition"], is_pure=False)
def if_else(
    condition: Any, *, then_branch: Graph, else_branch: Graph, call: Call
) -> tuple[Any, ...]:
    if not is_traced(condition):
        return tuple(call.runner.run(then_branch if _holds(condition) else else_branch, []))
    condition = condition.reshape(())
    first = call.runner.run(then_branch, [], functools.partial(_only_if, condition))
    second = call.runner.run(else_branch, [], functools.partial(_only_if, ~condition))
    return tuple(_choose(condition, first, second))


def _scalar(number: int, dtype: torch.dtype) -> Known:
    return Known.of([number], [], dtype)


def _stacked(rows: Sequence[Sequence[Any]], column: int) -> Tensor:
    return torch.stack([as_tensor(row[column]) for row in rows]) if rows else torch.empty(0)


@operator("Loop", raw=["count", "condition", "state"], is_pure=False)
def loop(
    count: Any = None, condition: Any = None, *state: Any, body: Graph, call: Call
) -> tuple[Any, ...]:
    most = math.inf if count is None else single(count.tolist())
    stops_early = condition is not None
    goes_on: Any = condition if stops_early else _scalar(True, torch.bool)
    carried = list(state)
    rows: list[list[Any]] = []
    collected = range(len(body.outputs) - 1 - len(carried))
    can_mask = always(most <= _MOST_MASKED_STEPS) and not collected
    while branch(len(rows) < most):
        step = _scalar(len(rows), torch.int64)
        is_masked = is_traced(goes_on) and can_mask
        if not is_masked and not _holds(goes_on):
            break
        if is_masked:
            active = goes_on.reshape(())
            outer = functools.partial(_only_if, active)
            results = call.runner.run(body, [step, goes_on, *map(outer, carried)], outer)
            goes_on = active & as_tensor(results[0])
            carried = _choose(active, results[1:], carried)
        else:
            results = call.runner.run(body, [step, goes_on, *carried])
            goes_on = results[0] if stops_early else goes_on
            carried = results[1 : 1 + len(carried)]
        rows.append(results[1 + len(carried) :])
    return *carried, *(_stacked(rows, column) for column in collected)
