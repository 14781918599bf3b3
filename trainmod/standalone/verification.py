"""Run a standalone folder as an app would, and hold it to the Python loop.

That loop runs an ordinary export of the same program, which has been verified against PyTorch,
with the user's own optimizer. Each step starts from the folder's state, so errors do not add up.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from trainmod.arrays import Array
from trainmod.backends.table import Backend
from trainmod.errors import ExportError, InputError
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
Run: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]

_STEPS = 3
# How far rounding may move an entry of a gradient or an output: a share of the tensor's largest
# entry, and of the largest in any gradient, since one that is truly zero is all rounding error.
_TOLERANCE, _NOISE = 1e-3, 1e-5
# Rounding can also tip a ReLU or a maximum. This share of a result's norm allows for that, and a
# step has several tries. Where activations are rounded to integers, it tips many of them.
_TIPPED, _TIPPED_IF_ROUGH = 0.05, 0.5
_TRIES = 3
_ROUNDING = 4 * np.finfo(np.float32).eps
# The two round a moment that is about to turn denormal in different ways.
_LEAST_MOMENT = 2.0**-94


class _MismatchError(Exception):
    """Names the result that differs."""


def verify(
    folder: Path,
    backend: Backend,
    module: TrainingModule,
    optimizer: Optimizer,
    batches: Mapping[str, Sequence[Batch]],
    *,
    rough: bool,
) -> None:
    """Raise `ExportError` unless the models in `folder` match `module` on each method's batches.

    `rough` says that the models round their activations.
    """
    comparison = _Comparison(folder, backend, module, optimizer, rough=rough)
    try:
        with np.errstate(all="ignore"):
            method = trained_method(module._manifest.methods)
            example, *others = batches[method]
            comparison.train(method, [*[example] * _STEPS, *others])
            for title, (method, inputs, outputs) in inferences(module._manifest).items():
                feeds = [{name: batch[name] for name in inputs} for batch in batches[method]]
                comparison.infer(title, method, feeds, outputs)
    except _MismatchError as error:
        raise ExportError(
            f"the standalone {comparison.title} model does not match the Python loop on "
            f"{backend.name}, so nothing was written: {error} differs. Report it as a bug."
        ) from None


class _Comparison:
    def __init__(
        self,
        folder: Path,
        backend: Backend,
        module: TrainingModule,
        optimizer: Optimizer,
        *,
        rough: bool,
    ) -> None:
        self.title = "train"
        self._folder, self._backend = folder, backend
        self._module, self._optimizer = module, optimizer
        self._tipped = _TIPPED_IF_ROUGH if rough else _TIPPED
        self._description = described.read(folder)
        self._layout = self._description.state
        self._state = states.checked(self._description, folder / STATE_FILE)

    def train(self, method: str, batches: Sequence[Batch]) -> None:
        run = self._opened("train")
        for batch in batches:
            for _ in range(_TRIES - 1):
                with contextlib.suppress(_MismatchError):
                    self._step(run, method, batch)
                    break
            else:
                self._step(run, method, batch)

    def _step(self, run: Run, method: str, batch: Batch) -> None:
        """Make a step on both sides, and compare them. The state moves on even if they differ."""
        self._set_module()
        try:
            wanted = self._module.execute_forward_backward(method, batch)
        except InputError:  # the model's own checks may refuse a resized batch
            return
        gradients = self._module.named_gradients(method)
        gradients = {fqn: gradients[fqn] for fqn in self._optimizer._weights}
        lr = self._optimizer.lr
        rate = np.array([lr(self._steps()) if callable(lr) else lr], np.float32)
        *outputs, state = run([*batch.values(), self._state, rate])
        try:
            self._check_outputs(outputs, wanted)
            if np.isfinite(wanted[0]).all() and np.isfinite(norm(gradients.values())):
                self._check_buffers(state)
                self._check_update(state, gradients)
            else:
                _require(state.tobytes() == self._state.tobytes(), "the unchanged state")
        finally:
            self._state = state

    def infer(
        self, title: str, method: str, batches: Sequence[Batch], outputs: Sequence[str]
    ) -> None:
        run = self._opened(title)
        self._set_module()
        for batch in batches:
            try:
                if title == "evaluate":
                    wanted = self._module.evaluate(method, batch)
                else:
                    wanted = self._module.predict(method, batch, outputs=outputs)
            except InputError:
                continue
            self._check_outputs(run([*batch.values(), self._state]), wanted)

    def _opened(self, title: str) -> Run:
        self.title, description = title, self._description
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
                f"the standalone {self.title} model fails on {self._backend.name} ({error}), so "
                "nothing was written. Report it as a bug."
            ) from error

    def _steps(self) -> int:
        return int(self._layout.step.read(self._state))

    def _set_module(self) -> None:
        for fqn, array in self._module._state().items():
            array[...] = self._layout.tensors[fqn].read(self._state)

    def _check_outputs(self, outputs: Sequence[Array], wanted: Sequence[Array]) -> None:
        _require(len(outputs) == len(wanted), "the number of outputs")
        for position, (ours, theirs) in enumerate(zip(outputs, wanted, strict=True)):
            _require(self._is_close(ours, theirs), f"output {position}")

    def _check_buffers(self, state: Array) -> None:
        for fqn, array in self._module._state().items():
            if fqn not in self._optimizer._weights:
                ours = self._layout.tensors[fqn].read(state)
                same = np.array_equal if fqn == RANDOM_STATE else self._is_close
                _require(same(ours, array), repr(fqn))

    def _check_update(self, state: Array, gradients: Mapping[str, Array]) -> None:
        """Allow each entry what the Python optimizer makes of a rounding error in its gradient."""
        if self._description.max_grad_norm is not None:
            clip_grad_norm(gradients, self._description.max_grad_norm)
        noise = _NOISE * max(map(_peak, gradients.values()))
        wanted = self._updated(gradients)
        allowed = _ROUNDING * np.abs(wanted) + _LEAST_MOMENT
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
            is_right = self._is_within(ours, theirs, slack, scale=theirs - before)
            _require(is_right, f"the update of {name}")
        _require(self._layout.step.read(state) == self._steps() + 1, "the step count")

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

    def _is_close(self, ours: Array, theirs: Array) -> bool:
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return False
        if ours.dtype.kind != "f":  # a near tie can change a predicted class
            return bool(np.count_nonzero(ours != theirs) <= self._tipped * ours.size)
        return self._is_within(ours, theirs, _TOLERANCE * _peak(theirs) + _NOISE, scale=theirs)

    def _is_within(self, ours: Array, theirs: Array, slack: Array | float, scale: Array) -> bool:
        """Whether the error past `slack` is small beside `scale`, where `theirs` is finite."""
        finite = np.isfinite(theirs)
        if not np.array_equal(finite, np.isfinite(ours)):
            return False
        excess = np.fmax(np.abs(ours - theirs) - slack, 0)
        return norm([excess[finite]]) <= self._tipped * norm([scale[np.isfinite(scale)]])


def _require(is_right: bool, what: str) -> None:
    if not is_right:
        raise _MismatchError(what)


def _peak(x: Array) -> float:
    return float(np.abs(x[np.isfinite(x)]).max(initial=0))
