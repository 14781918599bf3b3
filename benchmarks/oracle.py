"""What PyTorch says about a workload: its batches, true gradients and arithmetic."""

from __future__ import annotations

import importlib.util
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import arithmetic, gradients
from benchmarks.reference import large
from benchmarks.workload import Workload


def build(workload: Workload) -> Any:
    """The reference file's `Case`, whose weights are seeded and so the same in every process."""
    if workload.model in large.CASES:
        return large.build(workload.model)
    spec = importlib.util.spec_from_file_location("reference_models", workload.reference)
    assert spec and spec.loader
    models = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.dont_write_bytecode, before = True, sys.dont_write_bytecode  # the folder may not be ours
    spec.loader.exec_module(models)
    sys.dont_write_bytecode = before
    return models.build(workload.model)


def example(workload: Workload) -> tuple[Tensor, ...]:
    return tuple(map(torch.from_numpy, workload.batch(0)))


def loss_of(outputs: Tensor | tuple[Tensor, ...]) -> Tensor:
    return outputs if isinstance(outputs, Tensor) else outputs[0]


def trained(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def _autograd(model: nn.Module, batch: tuple[Tensor, ...]) -> dict[str, np.ndarray]:
    weights = trained(model)
    loss = loss_of(model(*batch))
    found = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return {name: gradient.numpy() for name, gradient in zip(weights, found, strict=True)}


def prepare(workload: dict[str, Any]) -> dict[str, Any]:
    work = Workload(**workload)
    case, wide = build(work), build(work).module.double()
    allowances = []
    for draw in range(gradients.DRAWS):
        parts = [case.batch() for _ in range(work.scale)]
        batch = tuple(torch.cat(columns) for columns in zip(*parts, strict=True))
        exact = _autograd(wide, tuple(x.double() if x.is_floating_point() else x for x in batch))
        allowances.append(gradients.allowances(exact, _autograd(case.module, batch)))
        # Stored as float32: the rounding is a thousandth of the smallest allowance.
        narrow = ((name, value.astype(np.float32)) for name, value in exact.items())
        gradients.save(work.gradients(draw), narrow)
        inputs = ((f"input_{index:02}", x.numpy()) for index, x in enumerate(batch))
        gradients.save(work.gradients(draw).parent, inputs)
    layers = list(case.module.modules())
    return {
        "allowances": allowances,
        "flops": arithmetic.needed_flops(lambda: loss_of(case.module(*batch))),
        "weights": sum(weight.numel() for weight in case.module.parameters()),
        "shapes": {name: list(weight.shape) for name, weight in trained(case.module).items()},
        "has_conv2d": any(isinstance(layer, nn.Conv2d) for layer in layers),
        "imports": sorted({type(layer).__module__ for layer in layers} - {"reference_models"}),
    }
