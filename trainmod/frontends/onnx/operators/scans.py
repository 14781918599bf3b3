"""Scan. An export makes a loop of it if its body is plain arithmetic, and unrolls it if not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainmod.errors import ExportError
from trainmod.frontends.onnx.graph import Graph
from trainmod.frontends.onnx.operators.registry import OPERATORS, Call, operator
from trainmod.frontends.onnx.values import Known, as_tensor, is_traced
from trainmod.frontends.torch import compat
from trainmod.frontends.torch.operators.composites import differentiated
from trainmod.frontends.torch.operators.composites.differentiated import Step
from trainmod.frontends.torch.operators.composites.loops import Tensors

_LONGEST_UNROLLED = 4096
# None of these draws, indexes by a tensor or updates a buffer, so a loop's step may hold them.
_PLAIN = """
    Abs Add And Cast Clip Concat ConstantOfShape Div Einsum Elu Equal Erf Exp Expand Flatten Gelu
    Gemm Greater GreaterOrEqual HardSigmoid HardSwish Identity LayerNormalization LeakyRelu Less
    LessOrEqual Log LogSoftmax MatMul Max Mean Min Mul Neg Not Or Pow PRelu Reciprocal ReduceMax
    ReduceMean ReduceSum Relu Reshape Selu Shape Sigmoid Slice Softmax Softplus Softsign Split Sqrt
    Squeeze Sub Sum Tanh Transpose Unsqueeze Where
"""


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
    state, sequences = inputs[:-num_scan_inputs], list(inputs[-num_scan_inputs:])
    for i, axis in enumerate(scan_input_axes):
        sequences[i] = sequences[i].movedim(axis, 0)
    for i, is_reversed in enumerate(scan_input_directions):
        sequences[i] = sequences[i].flip(0) if is_reversed else sequences[i]
    outer = {name: call.runner.get(name) for name in body.outer_names()}
    tensors = {name: x for name, x in outer.items() if isinstance(x, Tensor)}

    def step(old: Tensors, entries: Tensors, shared: Tensors) -> tuple[Tensors, Tensors]:
        runner = call.runner.holding(outer | dict(zip(tensors, shared, strict=True)))
        results = as_tensor(runner.run(body, [*old, *entries]))
        return results[: len(old)], results[len(old) :]

    can_loop = _is_plain(body) and all(isinstance(x, Tensor | Known) for x in outer.values())
    run = run_steps if can_loop else _unrolled
    last, stacks = run(step, state, sequences, [*tensors.values()])
    outputs = list(stacks)
    for i, is_reversed in enumerate(scan_output_directions):
        outputs[i] = outputs[i].flip(0) if is_reversed else outputs[i]
    for i, axis in enumerate(scan_output_axes):
        outputs[i] = outputs[i].movedim(0, axis)
    return *last, *outputs


def _is_plain(body: Graph) -> bool:
    """Whether all of its operators are plain, and none takes a size from a step's values."""
    varying = set(body.inputs)
    for node in body.nodes:
        if node.op not in _PLAIN.split():
            return False
        found = OPERATORS[node.op]
        roles = zip(found.input_names(len(node.inputs)), node.inputs, strict=True)
        if any(role in found.roles.numbers and name in varying for role, name in roles):
            return False
        if node.op != "Shape" and not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
    return True


def run_steps(
    step: Step, state: Tensors, sequences: Tensors, shared: Tensors
) -> tuple[Tensors, Tensors]:
    """The last state and the stacked outputs of a plain `step`, which an export traces once."""
    run = differentiated.scan if any(map(is_traced, sequences)) else _unrolled
    return run(step, state, sequences, shared)


def _unrolled(
    step: Step, state: Tensors, sequences: Tensors, shared: Tensors
) -> tuple[Tensors, Tensors]:
    length = sequences[0].shape[0]
    is_dynamic = not isinstance(length, int)
    if is_dynamic:  # steps past the end repeat the last input, and change nothing
        index = torch.arange(_longest(length)).clamp_max(length - 1)
        sequences = [x.index_select(0, index) for x in sequences]
    rows = []
    for time, entries in enumerate(zip(*(x.unbind(0) for x in sequences), strict=True)):
        new, row = step(state, entries, shared)
        if is_dynamic:
            is_inside = torch.scalar_tensor(length, dtype=torch.int64) > time
            new = [torch.where(is_inside, a, b) for a, b in zip(new, state, strict=True)]
        state = new
        rows.append(row)
    outputs = [torch.stack(column) for column in zip(*rows, strict=True)]
    if is_dynamic:
        outputs = [x.index_select(0, torch.arange(length)) for x in outputs]
    return state, outputs


def _longest(length: Any) -> int:
    if not compat.formula(length).free_symbols:
        return int(length)
    longest = compat.upper_bound(length)
    if longest > _LONGEST_UNROLLED:
        raise ExportError(
            "a Scan whose body is more than plain arithmetic is unrolled to its longest sequence, "
            f"so a dynamic length needs a bound of at most {_LONGEST_UNROLLED}. Pass, say, "
            "Dim('time', max=128)."
        )
    return int(longest)
