"""The loss that a backward pass starts from, and the gradients that it leaves."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from trainmod.errors import ExportError
from trainmod.frontends.torch.compat import FakeTensor
from trainmod.frontends.torch.tensors import numpy_dtype
from trainmod.frontends.torch.tracing.stand_ins import StandIns
from trainmod.frontends.torch.tracing.tracer import Tracer
from trainmod.ir import ops
from trainmod.ir.value import Value


def loss_of(outputs: Sequence[tuple[str, Tensor]], tracer: Tracer) -> Tensor:
    if not outputs:
        raise ExportError("the model returns no tensor. Return the scalar loss first.")
    name, loss = outputs[0]
    if loss.numel() != 1 or not loss.is_floating_point():
        raise ExportError(
            f"the loss must be a floating-point scalar, but the model's first output ({name!r}) is "
            f"{numpy_dtype(loss.dtype)} with shape {tracer.read(loss).shape}. Return the loss "
            "first and reduce it with .mean(); a Transformers model needs `labels` to compute one."
        )
    return loss


def gradients(
    tracer: Tracer, stand_ins: StandIns, names: Sequence[str], model: nn.Module
) -> tuple[dict[str, Value], bool]:
    """The `.grad` of each trained weight among `model`'s `names`, and whether any has one."""
    fakes = stand_ins.fakes
    known = {id(x) for x in fakes.values()}
    for name, x in model.named_parameters():
        if isinstance(x, FakeTensor) and id(x) not in known and x.is_leaf and x.grad is not None:
            raise ExportError(
                f"the forward pass assigns a new Parameter to {name!r}, which no optimizer would "
                "hold. Create it in __init__, or if it is made on first use, run the model once."
            )
    for name in sorted(stand_ins.trained - set(names)):
        if fakes[name].grad is not None:
            raise ExportError(
                f"the loss of {type(model).__name__} depends on {name!r}, which only another "
                "method has among its parameters. Register it in both, or detach it."
            )
    found = {name: fakes[name].grad for name in names if name in stand_ins.trained}
    values = {
        name: ops.full(fakes[name].shape, 0.0) if gradient is None else tracer.read(gradient)
        for name, gradient in found.items()
    }
    return values, any(gradient is not None for gradient in found.values())


def check_strays(stand_ins: StandIns) -> list[str]:
    """Refuse a gradient that should have reached a weight. Return a warning for any other."""
    warnings = []
    for stray in stand_ins.strays:
        if stray.leaf.grad is None or any(stray.leaf is x for x in stand_ins.differentiated):
            continue
        if stray.source is not None:
            raise ExportError(
                f"{stray.description}, used {stray.location}, was computed from the trained weight "
                f"{stray.source!r} before the call. It keeps its old value, yet passes a gradient "
                "to that weight. Compute it inside forward, or store a `.detach().clone()`."
            )
        warnings.append(
            f"{stray.description} requires a gradient, but is not among the model's parameters, so "
            "it is exported as a constant. To train it, register it as an nn.Parameter, or its "
            "module as a submodule (nn.ModuleList for a list); otherwise detach it."
        )
    return warnings
