"""One method's joint graph and eval graph, traced from the model."""

from __future__ import annotations

import contextlib
import traceback
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _compiling_state_context
from torch._subclasses.fake_tensor import FakeTensorMode

from trainmod.errors import ExportError
from trainmod.exporter import randomness
from trainmod.exporter.borrowing import borrowed, half_types, named_tensors
from trainmod.exporter.calling import Call
from trainmod.exporter.capture import reading
from trainmod.exporter.capture.location import Location, describe_modules, locate
from trainmod.exporter.capture.symbols import Symbols
from trainmod.exporter.capture.tracer import Tracer
from trainmod.exporter.composites import substituted
from trainmod.exporter.ir import ops
from trainmod.exporter.ir.value import Value
from trainmod.exporter.tensors import numpy_dtype, widened


@dataclass
class Trace:
    inputs: dict[str, Value]
    outputs: list[tuple[str, Value]]
    captured: dict[str, Value]
    gradients: dict[str, Value] = field(default_factory=dict)
    updates: dict[str, Value] = field(default_factory=dict)
    values_read: dict[str, Location] = field(default_factory=dict)
    draws: list[tuple[Any, list[Value]]] = field(default_factory=list)

    @property
    def results(self) -> list[Value]:
        named = (self.captured, self.gradients, self.updates)
        return [x for _, x in self.outputs] + [x for values in named for x in values.values()]


def trace(call: Call, leaves: Mapping[str, Value]) -> tuple[Trace, Trace, Symbols]:
    """The training step and the eval-mode call. `leaves` stands for the weights and buffers."""
    symbols = Symbols()
    shapes = symbols.declare(
        {name: (x.shape, call.dynamic_shapes[name]) for name, x in call.examples.items()}
    )
    while True:
        eliminated = symbols.eliminated
        training = _trace(call, leaves, symbols, shapes, evaluate=False)
        evaluation = _trace(call, leaves, symbols, shapes, evaluate=True)
        # If two symbols turned out equal on the way, early values still have both in their shapes.
        if symbols.eliminated == eliminated:
            return training, evaluation, symbols


def _trace(
    call: Call,
    leaves: Mapping[str, Value],
    symbols: Symbols,
    shapes: Mapping[str, list[Any]],
    *,
    evaluate: bool,
) -> Trace:
    names = describe_modules(call.model)
    tracer = Tracer(symbols, names, half_types(call.model))
    originals = named_tensors(call.model)
    with _tracing(symbols, names):
        tensors = {name: _fake_like(x) for name, x in originals.items()}
        for name, tensor in tensors.items():
            tracer.bind(tensor, leaves[name])
        inputs, values = [], {}
        for name, example in call.examples.items():
            inputs.append(torch.empty(shapes[name], dtype=widened(example.dtype)))
            shape, dtype = symbols.shape(shapes[name]), numpy_dtype(example.dtype)
            values[name] = Value("input", (), shape, dtype, name=name)
            tracer.bind(inputs[-1], values[name])
        with borrowed(call.model, tensors, evaluate=evaluate), tracer:
            outputs, captured = call.run(inputs)
            for name, x in (*outputs, *captured.items()):
                if x.is_complex():
                    raise ExportError(
                        f"output {name!r} is complex, and outputs must be real. Return "
                        "torch.view_as_real of it."
                    )
            result = Trace(
                values,
                [(name, tracer.read(x)) for name, x in outputs],
                {name: tracer.read(x) for name, x in captured.items()},
                values_read=tracer.values_read,
                draws=tracer.draws,
            )
            if not evaluate:
                trained = {name: x for name, x in tensors.items() if x.requires_grad}
                result.gradients = _differentiate(tracer, outputs, trained)
                result.updates = _updates(tracer, call.model, originals, leaves)
    return result


def _fake_like(tensor: Tensor) -> Tensor:
    fake = torch.empty(tensor.shape, dtype=widened(tensor.dtype))
    return nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake


@contextlib.contextmanager
def _tracing(symbols: Symbols, names: Mapping[int, str]) -> Iterator[None]:
    with (
        randomness.seeded(0),
        warnings.catch_warnings(action="ignore"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),
        # Libraries check these flags to leave out shortcuts that read a tensor's value.
        _compiling_state_context(),
        substituted(),
        symbols.keeping_len_dynamic(),
        enable_python_dispatcher(),
        FakeTensorMode(shape_env=symbols.environment, allow_non_fake_inputs=True),
    ):
        try:
            yield
        except ExportError:
            raise
        except Exception as error:
            location = locate(reversed(list(traceback.walk_tb(error.__traceback__))), names)
            is_branch = any(
                x in str(error) for x in (".numpy()", "Operator cond", "Operator while")
            )
            if is_branch or isinstance(error, reading.DATA_DEPENDENT):
                raise reading.data_dependent(location) from error
            raise ExportError(
                f"the model could not be traced {location}: {type(error).__name__}: {error}\n"
                "Check that it runs on example_inputs, and computes with torch alone."
            ) from error


def _differentiate(
    tracer: Tracer, outputs: list[tuple[str, Tensor]], trained: Mapping[str, Tensor]
) -> dict[str, Value]:
    if not outputs:
        raise ExportError("the model returns no tensor. Return the scalar loss first.")
    name, loss = outputs[0]
    if loss.numel() != 1 or not loss.is_floating_point():
        raise ExportError(
            f"the loss must be a floating-point scalar, but the model's first output ({name!r}) is "
            f"{numpy_dtype(loss.dtype)} with shape {tracer.read(loss).shape}. Return the loss "
            "first and reduce it with .mean(); a Transformers model needs `labels` to compute one."
        )
    gradients: Any = [None] * len(trained)
    if loss.requires_grad:
        gradients = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
    if all(gradient is None for gradient in gradients):
        raise ExportError(
            "there is nothing to train: the loss does not depend on any weight that requires a "
            "gradient. Look for .detach() or torch.no_grad() between the weights and the loss."
        )
    return {
        name: ops.full(weight.shape, 0.0) if gradient is None else tracer.read(gradient)
        for (name, weight), gradient in zip(trained.items(), gradients, strict=True)
    }


def _updates(
    tracer: Tracer, model: nn.Module, originals: Mapping[str, Tensor], leaves: Mapping[str, Value]
) -> dict[str, Value]:
    """The buffers that the call wrote to or replaced, with their new values."""
    now = dict(model.named_parameters(remove_duplicate=False))
    now |= dict(model.named_buffers(remove_duplicate=False))  # type: ignore[arg-type]
    updates = {}
    for name, original in originals.items():
        value, leaf = tracer.read(now[name]), leaves[name]
        if value is leaf:
            continue
        if original.requires_grad:
            raise ExportError(
                f"the forward pass writes to the trained weight {name!r}, as Embedding's max_norm "
                "does. Only the optimizer may: apply that constraint to named_parameters() instead."
            )
        if value.shape != leaf.shape:
            raise ExportError(
                f"the forward pass changes the shape of buffer {name!r} from {leaf.shape} to "
                f"{value.shape}. Give it its final shape before the export."
            )
        updates[name] = ops.cast(value, leaf.dtype)
    return updates
