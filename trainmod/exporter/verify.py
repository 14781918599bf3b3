"""Run a written artifact, and hold it to what PyTorch computes for the original model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trainmod.backends import load
from trainmod.errors import ExportError, InputError
from trainmod.exporter.calling import Call
from trainmod.exporter.ir.evaluate import Array
from trainmod.exporter.oracle import Answer, run_eagerly, two_losses
from trainmod.exporter.tensors import to_array
from trainmod.extents import resolve
from trainmod.formats.manifest import Manifest, MethodManifest
from trainmod.module import TrainingModule

# Rounding can tip a ReLU or a maximum the other way. So one draw of several must be exact, and
# none may be far off.
_DRAWS = 5
_FAR_OFF = 0.05
_GRADIENT_TOLERANCE = 1e-4
_OUTPUT_TOLERANCE = 1e-3
_NUDGE = 0.02


@dataclass(frozen=True)
class Miss:
    message: str
    is_far_off: bool


def verify(path: Path, backend: str, calls: Mapping[str, Call], manifest: Manifest) -> None:
    with load(path, backend=backend, seed=0) as module:
        for name, call in calls.items():
            described = manifest.methods[name]
            _verify(module, name, call, described, list(call.examples.values()))
            _verify_other_sizes(module, name, call, described)
            _verify_all_state_is_kept(module, name, call)


def _verify_all_state_is_kept(module: TrainingModule, method: str, call: Call) -> None:
    first, second = two_losses(call, module._state())
    if not np.isclose(first, second, rtol=1e-5, atol=1e-7, equal_nan=True):
        raise ExportError(
            f"method {method!r} remembers something between calls that is not a buffer: the same "
            f"step gave the losses {first:.6g} and then {second:.6g}. Keep it with "
            "register_buffer, or take it as an input and return it."
        )


def _verify_other_sizes(
    module: TrainingModule, method: str, call: Call, described: MethodManifest
) -> None:
    pairs = zip(described.inputs, call.examples.values(), strict=True)
    extents = {e: n for port, x in pairs for e, n in zip(port.shape, x.shape, strict=True)}
    given = {name: extents[name] for name in described.symbols}
    least = {name: bounds[0] for name, bounds in described.symbols.items()}
    shorter = {name: min(max(size - 1, least[name], 2), size) for name, size in given.items()}
    if shorter != given and (cut := _cut(module, call, described, shorter)):
        _verify(module, method, call, described, cut[0])
    # Torch traces `if length > 1` as true without recording that it asked.
    for name in (name for name in given if least[name] == 1 < given[name]):
        if not (cut := _cut(module, call, described, given | {name: 1})):
            continue
        inputs, theirs = cut
        ours = module.execute_forward_backward(method, [to_array(x) for x in inputs])[0]
        if not np.allclose(ours, theirs, rtol=_FAR_OFF, atol=1e-4):
            raise ExportError(
                f"method {method!r} takes another path through the model's code when the dynamic "
                f"dimension {name!r} is 1: the loss is {theirs} in PyTorch and {ours} exported. "
                f"Remove that branch, or declare Dim({name!r}, min=2)."
            )


def _verify(
    module: TrainingModule, method: str, call: Call, described: MethodManifest, inputs: list[Tensor]
) -> None:
    live = module._state()
    first = {name: array.copy() for name, array in live.items()}
    generator = np.random.default_rng(0)
    for _ in range(_DRAWS):
        for name in described.parameters:
            live[name][...] = _nudged(first[name], generator)
        misses = _draw(module, method, call, described, inputs)
        for name, array in first.items():
            live[name][...] = array
        if not misses:
            return
        if any(miss.is_far_off for miss in misses):
            break
    worst = sorted(misses, key=lambda miss: not miss.is_far_off)
    more = f"; and {len(worst) - 3} more" if len(worst) > 3 else ""
    raise ExportError(
        f"method {method!r} does not match PyTorch on the {module.backend} backend, so "
        f"nothing was written: {'; '.join(miss.message for miss in worst[:3])}{more}. Look for "
        "code that does something else when it is traced or called again, or report it as a bug."
    )


def _nudged(weight: Array, generator: np.random.Generator) -> Array:
    """Near the real weights, but with no zeros for a wrong gradient to hide behind."""
    noise = generator.standard_normal(weight.shape, np.float32)
    return weight + _NUDGE * noise * np.where(weight == 0, np.float32(1), weight)


def _draw(
    module: TrainingModule, method: str, call: Call, described: MethodManifest, inputs: list[Tensor]
) -> list[Miss]:
    state = {name: array.copy() for name, array in module._state().items()}
    arrays = [to_array(x) for x in inputs]
    try:
        evaluated = Answer(list(module.evaluate(method, arrays)), {}, {})
        outputs = list(module.execute_forward_backward(method, arrays))
    except InputError as error:
        raise ExportError(f"the example inputs cannot be run: {error}") from error
    stepped = Answer(outputs, module.named_gradients(method), module.named_buffers(method))
    misses: list[Miss] = []
    for ours, ports, evaluate in (
        (stepped, described.outputs, False),
        (evaluated, described.eval_outputs, True),
    ):
        try:
            exact = run_eagerly(call, inputs, state, torch.float64, evaluate)
        except Exception as error:
            raise ExportError(
                f"the export cannot be verified, because the model fails in PyTorch in float64: "
                f"{type(error).__name__}: {error}. Mend that, or pass verify=False."
            ) from error
        if not evaluate and not all(
            np.isfinite(x).all() for x in (exact.outputs[0], *exact.gradients.values())
        ):
            raise ExportError(
                "the export cannot be verified, because PyTorch's own loss or gradients are NaN or "
                "infinite on the example inputs. Pass a real batch as the example."
            )
        names = [f"{'eval-mode ' if evaluate else ''}output {port.name!r}" for port in ports]
        # PyTorch's float32 error only widens the allowance, so it is seldom needed.
        if any(_compare(ours, exact, exact, names)):
            rounded = run_eagerly(call, inputs, state, torch.float32, evaluate)
            misses += _compare(ours, exact, rounded, names)
    return misses


def _compare(ours: Answer, exact: Answer, rounded: Answer, names: Sequence[str]) -> Iterator[Miss]:
    floor = 1e-6 * max(map(_largest, exact.gradients.values()), default=0.0)
    for name, gradient in ours.gradients.items():
        answers = gradient, exact.gradients[name], rounded.gradients[name]
        yield from _misses(f"the gradient of {name!r}", *answers, _GRADIENT_TOLERANCE, floor)
    for name, buffer in ours.state.items():
        answers = buffer, exact.state[name], rounded.state[name]
        yield from _misses(f"buffer {name!r}", *answers, _OUTPUT_TOLERANCE, 1e-6)
    if len(exact.outputs) != len(names):
        yield Miss(f"it has {len(names)} outputs, not {len(exact.outputs)}", True)
        return
    for name, *outputs in zip(names, ours.outputs, exact.outputs, rounded.outputs, strict=True):
        yield from _misses(name, outputs[0], outputs[1], outputs[2], _OUTPUT_TOLERANCE, 1e-6)


def _largest(x: Array) -> float:
    return float(np.abs(x).max(initial=0.0))


def _misses(
    what: str, ours: Array, exact: Array, rounded: Array, tolerance: float, floor: float
) -> Iterator[Miss]:
    if ours.shape != exact.shape:
        yield Miss(f"{what} has shape {ours.shape}, not {exact.shape}", True)
        return
    if exact.dtype.kind != "f":
        # A near tie can change a predicted class or an order, as it does in PyTorch.
        if not (np.array_equal(ours, exact) or np.array_equal(ours, rounded)):
            yield Miss(f"{what} has other values", False)
        return
    # A mask filled with the type's lowest number is as good as infinite, in either precision.
    ordinary = np.abs(exact) < 1e38
    if not ordinary.all():
        if (np.abs(ours[~ordinary]) < 1e38).any():
            yield Miss(f"{what} is finite where PyTorch's is not", True)
        ours, exact, rounded = ours[ordinary], exact[ordinary], rounded[ordinary]
    own_error = 0.0 if rounded is exact else _largest(rounded - exact)
    allowed = max(tolerance * _largest(exact), 4 * own_error, floor)
    error = np.abs(ours - exact)
    if not _largest(error) <= allowed:
        excess = np.linalg.norm(np.maximum(error - allowed, 0))
        message = f"{what} is off by {_largest(error):.3g}, where {allowed:.3g} is allowed"
        yield Miss(message, not excess <= _FAR_OFF * np.linalg.norm(exact))


def _cut(
    module: TrainingModule, call: Call, described: MethodManifest, sizes: Mapping[str, int]
) -> tuple[list[Tensor], Array] | None:
    """The example cut down to these sizes and PyTorch's loss on it, if the model takes it."""
    if not all(resolve(condition, sizes) for condition in described.conditions):
        return None
    pairs = zip(described.inputs, call.examples.values(), strict=True)
    inputs = [x[tuple(slice(resolve(extent, sizes)) for extent in port.shape)] for port, x in pairs]
    try:
        loss = run_eagerly(call, inputs, module._state(), torch.float32, evaluate=False).outputs[0]
    except Exception:
        return None
    return (inputs, loss) if np.isfinite(loss).all() else None
