"""Run a standalone folder as an app would, and hold it to the Python loop.

That loop runs an ordinary export of the same program, which has been verified against PyTorch,
with the user's own optimizer. Each step starts from the folder's state, so errors do not add up.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from trainmod.arrays import Array
from trainmod.backends.table import Backend
from trainmod.errors import ExportError
from trainmod.interrupts import is_interrupt
from trainmod.module.manifest import RANDOM_STATE
from trainmod.module.training_module import TrainingModule
from trainmod.optim import clip_grad_norm
from trainmod.optim.base import Optimizer
from trainmod.optim.gradients import norm
from trainmod.standalone import description as described
from trainmod.standalone import state as states
from trainmod.standalone.building import inferences, trained_method
from trainmod.standalone.description import STATE_FILE

Batch: TypeAlias = Mapping[str, Array]

_STEPS = 3
# How far rounding may move an entry of a gradient or an output: a share of the tensor's largest
# entry, and of the largest in any gradient, since one that is truly zero is all rounding error.
_TOLERANCE, _NOISE = 1e-3, 1e-5
# Rounding can also tip a ReLU or a maximum. This share of a result's norm allows for that.
_TIPPED = 0.05
_ROUNDING = 4 * np.finfo(np.float32).eps


def verify(
    folder: Path,
    backend: Backend,
    module: TrainingModule,
    optimizer: Optimizer,
    batches: Mapping[str, Sequence[Batch]],
) -> None:
    """Raise `ExportError` unless the models in `folder` match `module` on each method's batches."""
    comparison = _Comparison(folder, backend, module, optimizer)
    with np.errstate(all="ignore"):
        method = trained_method(module._manifest)
        comparison.train(method, [*batches[method], *batches[method][:1] * _STEPS])
        for title, (method, inputs, outputs) in inferences(module._manifest).items():
            feeds = [{name: batch[name] for name in inputs} for batch in batches[method]]
            comparison.infer(title, method, feeds, outputs)


class _Comparison:
    def __init__(
        self, folder: Path, backend: Backend, module: TrainingModule, optimizer: Optimizer
    ) -> None:
        self._folder, self._backend = folder, backend
        self._module, self._optimizer = module, optimizer
        self._description = described.read(folder)
        self._layout = self._description.state
        self._state = states.checked(self._description, folder / STATE_FILE)
        self._title = "train"

    def train(self, method: str, batches: Sequence[Batch]) -> None:
        run, optimizer = self._opened("train"), self._optimizer
        for batch in batches:
            rate = optimizer.lr(self._steps()) if callable(optimizer.lr) else optimizer.lr
            *outputs, state = run([*batch.values(), self._state, np.array([rate], np.float32)])
            self._set_module()
            wanted = self._module.execute_forward_backward(method, batch)
            self._check_outputs(outputs, wanted)
            gradients = self._module.named_gradients(method)
            gradients = {fqn: gradients[fqn] for fqn in optimizer._weights}
            if np.isfinite(wanted[0]).all() and np.isfinite(norm(gradients.values())):
                self._check_buffers(state)
                self._check_update(state, gradients)
            else:
                self._require(state.tobytes() == self._state.tobytes(), "the unchanged state")
            self._state = states.checked(self._description, state)

    def infer(
        self, title: str, method: str, batches: Sequence[Batch], outputs: Sequence[str]
    ) -> None:
        run = self._opened(title)
        self._set_module()
        for batch in batches:
            if title == "evaluate":
                wanted = self._module.evaluate(method, batch)
            else:
                wanted = self._module.predict(method, batch, outputs=outputs)
            self._check_outputs(run([*batch.values(), self._state]), wanted)

    def _opened(self, title: str) -> Callable[[Sequence[Array]], Any]:
        self._title, description = title, self._description
        path = self._folder / description.models[title]["file"]
        weights = self._folder / description.weights if description.weights else None
        runner = self._guarded(
            lambda: self._backend.open_standalone(path, weights, description.session_options)
        )
        return lambda inputs: self._guarded(lambda: runner(inputs))

    def _guarded(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except Exception as error:  # the runtimes have exception types of their own
            if is_interrupt(error):
                raise
            raise ExportError(
                f"the standalone {self._title} model fails on {self._backend.name} ({error}), so "
                "nothing was written. Report it as a bug."
            ) from error

    def _steps(self) -> int:
        return int(self._layout.step.read(self._state))

    def _set_module(self) -> None:
        for fqn, array in self._module._state().items():
            array[...] = self._layout.tensors[fqn].read(self._state)

    def _check_outputs(self, outputs: Sequence[Array], wanted: Sequence[Array]) -> None:
        self._require(len(outputs) == len(wanted), "the number of outputs")
        for position, (ours, theirs) in enumerate(zip(outputs, wanted, strict=True)):
            self._require(_is_close(ours, theirs), f"output {position}")

    def _check_buffers(self, state: Array) -> None:
        for fqn, array in self._module._state().items():
            if fqn not in self._optimizer._weights:
                ours = self._layout.tensors[fqn].read(state)
                same = np.array_equal if fqn == RANDOM_STATE else _is_close
                self._require(same(ours, array), repr(fqn))

    def _check_update(self, state: Array, gradients: Mapping[str, Array]) -> None:
        """Allow each entry what the Python optimizer makes of a rounding error in its gradient."""
        if self._description.max_grad_norm is not None:
            clip_grad_norm(gradients, self._description.max_grad_norm)
        noise = _NOISE * max(map(_peak, gradients.values()))
        wanted = self._updated(gradients)
        allowed = _ROUNDING * np.abs(wanted) + np.finfo(np.float32).tiny * 2**32
        for sign in (1, -1):
            moved = {
                fqn: g + np.float32(sign * (_TOLERANCE * _peak(g) + noise))
                for fqn, g in gradients.items()
            }
            allowed += np.abs(self._updated(moved) - wanted)
        places = {repr(fqn): self._layout.tensors[fqn] for fqn in gradients}
        places |= {f"{slot} of {fqn!r}": x for fqn, slot, x in self._layout.named_moments()}
        for name, place in places.items():
            ours, theirs, before, slack = map(place.read, (state, wanted, self._state, allowed))
            is_right = _is_within(ours, theirs, slack, scale=theirs - before)
            self._require(is_right, f"the update of {name}")
        self._require(self._layout.step.read(state) == self._steps() + 1, "the step count")

    def _updated(self, gradients: Mapping[str, Array]) -> Array:
        """The state with the Python optimizer's next step."""
        layout, optimizer = self._layout, self._optimizer
        moments: dict[str, dict[str, Array]] = {fqn: {} for fqn in layout.moments}
        for fqn, slot, place in layout.named_moments():
            moments[fqn][slot] = place.read(self._state)
        optimizer.load_state_dict(optimizer._settings() | {"step": self._steps(), "state": moments})
        for fqn, weight in optimizer._weights.items():
            weight[...] = layout.tensors[fqn].read(self._state)
        optimizer.step(gradients)
        tensors = self._module._state() | optimizer._weights
        return states.assemble(self._description, tensors, optimizer._state, optimizer._steps)

    def _require(self, is_right: bool, what: str) -> None:
        if not is_right:
            raise ExportError(
                f"the standalone {self._title} model does not match the Python loop on "
                f"{self._backend.name}, so nothing was written: {what} differs at step "
                f"{self._steps() + 1}. Report it as a bug."
            )


def _peak(x: Array) -> float:
    return float(np.abs(x[np.isfinite(x)]).max(initial=0))


def _is_close(ours: Array, theirs: Array) -> bool:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if ours.dtype.kind != "f":  # a near tie can change a predicted class
        return bool(np.count_nonzero(ours != theirs) <= _TIPPED * ours.size)
    return _is_within(ours, theirs, _TOLERANCE * _peak(theirs) + _NOISE, scale=theirs)


def _is_within(ours: Array, theirs: Array, slack: Array | float, scale: Array) -> bool:
    """Whether the error past `slack` is small beside `scale`, where `theirs` is finite."""
    finite = np.isfinite(theirs)
    if not np.array_equal(finite, np.isfinite(ours)):
        return False
    excess = np.fmax(np.abs(ours - theirs) - slack, 0)
    return norm([excess[finite]]) <= _TIPPED * norm([scale[np.isfinite(scale)]])
