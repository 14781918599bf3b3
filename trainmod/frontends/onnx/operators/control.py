"""If, Loop and Scan. An export unrolls the loops."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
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
from trainmod.frontends.torch.operators.composites.recurrent import unrolled_length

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


@operator("Scan", is_pure=False)
def scan(
    *inputs: Tensor,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    call: Call,
) -> tuple[Any, ...]:
    state, sequences = list(inputs[:-num_scan_inputs]), list(inputs[-num_scan_inputs:])
    for i, axis in enumerate(scan_input_axes):
        sequences[i] = sequences[i].movedim(axis, 0)
    for i, is_reversed in enumerate(scan_input_directions):
        sequences[i] = sequences[i].flip(0) if is_reversed else sequences[i]

    def step(state: list[Any], items: list[Tensor]) -> list[Any]:
        return call.runner.run(body, [*state, *items])

    state, outputs = unroll(step, state, sequences)
    for i, is_reversed in enumerate(scan_output_directions):
        outputs[i] = outputs[i].flip(0) if is_reversed else outputs[i]
    for i, axis in enumerate(scan_output_axes):
        outputs[i] = outputs[i].movedim(0, axis)
    return *state, *outputs


def unroll(
    step: Callable[[list[Any], list[Tensor]], list[Any]],
    state: list[Any],
    sequences: Sequence[Tensor],
) -> tuple[list[Any], list[Tensor]]:
    """The last state and the stacked outputs of `step`, which returns its state and then those."""
    length = sequences[0].shape[0]
    steps = unrolled_length(length, "a Scan or recurrent node")
    is_dynamic = not isinstance(length, int)
    if is_dynamic:  # steps past the end repeat the last input, and change nothing
        index = torch.arange(steps).clamp_max(length - 1)
        sequences = [x.index_select(0, index) for x in sequences]
    rows = []
    for time, items in enumerate(zip(*(x.unbind(0) for x in sequences), strict=True)):
        results = step(state, list(items))
        new = results[: len(state)]
        if is_dynamic:
            new = _choose(torch.scalar_tensor(length, dtype=torch.int64) > time, new, state)
        state = new
        rows.append(results[len(state) :])
    outputs = [_stacked(rows, column) for column in range(len(rows[0]))]
    if is_dynamic:
        outputs = [x.index_select(0, torch.arange(length)) for x in outputs]
    return state, outputs
