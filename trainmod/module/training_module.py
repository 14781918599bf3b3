"""`TrainingModule`: every check and contract that the backends share, and the hooks they fill."""

from __future__ import annotations

import os
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from trainmod.arrays import Array, Outputs, outputs_named
from trainmod.errors import ArtifactError, InputError, StateError, TrainmodError, quoted
from trainmod.interrupts import is_interrupt, snapshot
from trainmod.io.artifact_files import ArtifactFiles
from trainmod.io.atomic import as_path, warn_of_file_name
from trainmod.module import loaded
from trainmod.module.checks import failed_check
from trainmod.module.inputs import InputChecker
from trainmod.module.manifest import RANDOM_STATE, Manifest, Port
from trainmod.module.method import LoadedMethod, TrainedArrays
from trainmod.module.optimizer_record import OptimizerRecord
from trainmod.module.shortcut import BoundStep, shortcut
from trainmod.module.signature import Signature

Inputs = Sequence[Any] | Mapping[str, Any]

_FAILED = "its last step failed"
_copy = np.ndarray.copy


class FrozenWeights(NamedTuple):
    """A summary of the weights that do not train. `hash` is empty if they cannot be read."""

    hash: str
    tensors: int
    values: int
    bytes: int


class TrainingModule(ABC):
    """A trainable artifact, loaded on one runtime. Get one from `trainmod.load`.

    Calls from several threads run one at a time.
    """

    def __init__(
        self,
        manifest: Manifest,
        trained: Mapping[str, TrainedArrays],
        buffers: Mapping[str, Array],
        *,
        seed: int | None,
        eval_inputs: Mapping[str, tuple[Port, ...]] | None = None,
    ) -> None:
        """For backends.

        `trained` holds each method's live gradients and parameters, and `buffers` every method's
        live buffers. `eval_inputs` is for foreign eval graphs that take other inputs than the step.
        """
        self._lock = threading.RLock()
        self._threads: int | None = None
        loaded.register(self)
        self._closed = False
        self._manifest = manifest
        eval_inputs = eval_inputs or {}
        self._methods = {
            name: LoadedMethod(name, method, trained[name], buffers, eval_inputs.get(name))
            for name, method in manifest.methods.items()
        }
        self._arrays: dict[str, Array] = {}
        for method in self._methods.values():
            self._arrays |= method.parameters
        self._arrays |= buffers
        if RANDOM_STATE in buffers:
            seed_random_state(buffers[RANDOM_STATE], seed)

    @property
    def backend(self) -> str:
        """The name of the backend that runs this module."""
        return self._backend

    @property
    def method_names(self) -> tuple[str, ...]:
        """The trainable methods."""
        return tuple(name for name, method in self._manifest.methods.items() if method.trains)

    def signature(self, method_name: str = "forward") -> Signature:
        """What the method takes and gives."""
        return self._method(method_name).signature

    def execute_forward_backward(self, method_name: str, inputs: Inputs) -> Outputs:
        """Run the forward and backward passes, and return the user outputs, which are yours."""
        with self._lock:
            method = self._trainable(method_name, "execute_forward_backward")
            if method.shortcut is not None:
                stage, run, results = method.shortcut
                if stage(inputs):
                    method.no_gradients = _FAILED
                    try:
                        run()
                    except Exception as error:  # the long way will fail too, and say why
                        if is_interrupt(error):
                            raise
                    else:
                        method.no_gradients = None
                        return method.step_outputs(map(_copy, results))
            arrays = method.step_inputs.check(inputs)
            restore_buffers = snapshot(method.updated) if method.updated else None
            method.no_gradients = _FAILED
            try:
                outputs = method.step_outputs(self._step(method_name, arrays))
                method.no_gradients = None
            except BaseException as error:
                if restore_buffers is not None:
                    restore_buffers()
                _explain(error, method, method.step_inputs, arrays)
            if method.wants_shortcut:
                bound = self._bound_step(method_name)
                method.shortcut = bound and shortcut(bound, method.manifest)
                method.wants_shortcut = False
            return outputs

    def named_parameters(self, method_name: str = "forward") -> dict[str, Array]:
        """FQN -> live, writable array of each trained weight."""
        return self._trainable(method_name, "named_parameters").parameters.copy()

    def named_gradients(self, method_name: str = "forward") -> dict[str, Array]:
        """FQN -> writable gradient of the last step alone, valid until the next step."""
        with self._lock:
            method = self._trainable(method_name, "named_gradients")
            if method.no_gradients:
                raise StateError(
                    f"method {method_name!r} has no gradients: {method.no_gradients}. Call "
                    f"execute_forward_backward({method_name!r}, inputs) first."
                )
            return method.gradients.copy()

    def named_buffers(self, method_name: str = "forward") -> dict[str, Array]:
        """FQN -> live array of each buffer that training updates."""
        return self._trainable(method_name, "named_buffers").buffers.copy()

    def evaluate(self, method_name: str, inputs: Inputs) -> Outputs:
        """The step's outputs in eval mode. Weights, buffers and gradients stay as they are."""
        with self._lock:
            self._trainable(method_name, "evaluate")
            method = self._evaluable(method_name, "evaluate")
            names = tuple(port.name for port in method.manifest.eval_outputs)
            return self._run_eval(method, method.eval_inputs, inputs, names)

    def predict(
        self, method_name: str, inputs: Inputs, *, outputs: Sequence[str] | None = None
    ) -> Outputs:
        """The inference outputs, or `outputs`, in eval mode, from only the inputs they need."""
        with self._lock:
            method = self._evaluable(method_name, "predict")
            names = self._chosen(method, outputs, "outputs")
            needed = self._needs(method_name, names)
            if outputs is not None and isinstance(inputs, Mapping | Sequence):
                # Asking for fewer outputs does not oblige the caller to pass fewer inputs.
                usual = self._needs(method_name, method.manifest.inference_outputs)
                if len(inputs) == len(usual) and set(needed) < set(usual):
                    needed = usual
            if not method.manifest.trains:
                needed = method.inputs_passed(inputs, needed)
            return self._run_eval(method, method.predict_inputs(needed), inputs, names)

    def save(self, path: str | os.PathLike[str], *, optimizer: Any = None) -> Path:
        """Write the trainable artifact with today's weights, whole or not at all."""
        with self._lock:
            self._check_open()
            destination = as_path(path)
            self._files.check_artifact(destination)
            record = None if optimizer is None else self._record_to_save(optimizer)
            if self._saves_folder:
                warn_of_file_name(destination, stacklevel=2)
            self._save(destination, record)
            self._files.add(destination)
            return destination

    def export_inference(
        self,
        path: str | os.PathLike[str],
        output_names: Sequence[str] | None = None,
        *,
        method_name: str = "forward",
    ) -> Path:
        """Write `predict`, with today's weights, as a model for the stock inference runtime."""
        with self._lock:
            method = self._evaluable(method_name, "export_inference")
            names = self._chosen(method, output_names, "output_names")
            self._needs(method_name, names)
            destination = as_path(path)
            self._files.check_other(destination, "an inference model")
            self._export_inference(destination, method_name, names)
            return destination

    def close(self) -> None:
        """Free the runtime. Later calls raise; arrays handed out earlier stay safe to read."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._methods, self._arrays = {}, {}
                self._release()

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed " if self._closed else ""
        return f"<{state}TrainingModule on {self._backend}: {quoted(self._manifest.methods)}>"

    def __reduce__(self) -> NoReturn:
        raise StateError(
            "a TrainingModule holds a live runtime, and cannot be copied or pickled. Call save(), "
            "then trainmod.load() where you need the copy."
        )

    # The hooks. Each runs under the lock, on an open module, with checked arguments. Inputs are
    # aligned, C-ordered arrays of the right dtype and shape; they may be read-only.

    @abstractmethod
    def _step(self, method: str, inputs: list[Array]) -> Sequence[Array]:
        """Fill the live gradients, update the buffers, and return new arrays of the outputs.

        If it raises, the caller puts the buffers back.
        """

    @abstractmethod
    def _infer(
        self, method: str, inputs: dict[str, Array], outputs: tuple[str, ...]
    ) -> Sequence[Array]:
        """New arrays of these eval outputs. `inputs` holds at least what `_needs` names."""

    @abstractmethod
    def _save(self, path: Path, optimizer: OptimizerRecord | None) -> None:
        """Write the artifact through `io.atomic`."""

    @abstractmethod
    def _export_inference(self, path: Path, method: str, outputs: tuple[str, ...]) -> None:
        """Write the inference model through `io.atomic`."""

    @abstractmethod
    def _release(self) -> None:
        """Drop the runtime's objects, other than those that live arrays keep alive."""

    def _bound_step(self, method: str) -> BoundStep | None:
        """The step that has just been made, if one call on the same memory can make the next."""
        return None

    def _needs(self, method: str, outputs: tuple[str, ...]) -> tuple[str, ...]:
        """The inputs that these eval outputs are computed from, in the method's order."""
        manifest = self._manifest.methods[method]
        for name in outputs:
            if name not in manifest.needs:
                raise InputError(
                    f"method {method!r} has no output {name!r}. Choose from "
                    f"{quoted(manifest.needs)}, or export again with capture= to add a submodule's."
                )
        return manifest.inputs_for(outputs)

    def _frozen(self) -> FrozenWeights:
        manifest = self._manifest
        return FrozenWeights(
            hash=manifest.frozen_hash,
            tensors=manifest.frozen_tensors,
            values=manifest.frozen_values,
            bytes=manifest.frozen_bytes,
        )

    def _artifact_optimizer(self) -> OptimizerRecord | None:
        """The artifact's optimizer model, with any state that its checkpoint holds."""
        return None

    # For the rest of the package.

    def _set_origin(
        self, backend: str, files: ArtifactFiles, *, saves_folder: bool, threads: int | None = None
    ) -> None:
        """Take what `load` knows: the files that it read, its options and facts of the backend."""
        self._threads = threads
        self._backend = backend
        self._files = files
        self._saves_folder = saves_folder

    def _state(self) -> dict[str, Array]:
        """Every method's live weights and buffers by FQN, dropout's counter included."""
        self._check_open()
        return self._arrays.copy()

    def _check_open(self) -> None:
        if self._closed:
            raise StateError("this module is closed. Call trainmod.load() to get a new one.")

    def _method(self, name: str) -> LoadedMethod:
        try:
            return self._methods[name]
        except (KeyError, TypeError):
            pass
        self._check_open()
        came = repr(name) if isinstance(name, str) else f"named by a {type(name).__name__}"
        raise InputError(
            f"this artifact has no method {came}. Pass one of {quoted(self._methods)} as the "
            "method's name."
        )

    def _trainable(self, name: str, call: str) -> LoadedMethod:
        try:  # each further call would slow a small model's step
            if (method := self._methods[name]).parameters:
                return method
        except (KeyError, TypeError):
            pass
        self._method(name)
        raise InputError(
            f"{name!r} is an inference method, which has no loss and trains nothing, so {call} "
            f"does not take it. Call predict({name!r}, inputs), or pass one of "
            f"{quoted(self.method_names)}."
        )

    def _evaluable(self, name: str, call: str) -> LoadedMethod:
        method = self._method(name)
        if not method.manifest.eval_outputs:
            raise ArtifactError(
                f"{call} needs an eval graph, but this artifact has none for method {name!r}. "
                "Load it with its eval model, or export the model with trainmod.export."
            )
        return method

    def _chosen(
        self, method: LoadedMethod, names: Sequence[str] | None, option: str
    ) -> tuple[str, ...]:
        if names is None:
            if not method.manifest.inference_outputs:
                raise InputError(
                    f"method {method.name!r} gives only its loss, so it has no inference outputs. "
                    f"Name what you want in {option}= (for a foreign eval model, any inner "
                    "tensor), or export a model that also returns its predictions."
                )
            return method.manifest.inference_outputs
        chosen = (names,) if isinstance(names, str) else names
        if (
            not isinstance(chosen, Sequence)
            or not all(isinstance(name, str) for name in chosen)
            or not chosen
            or len(set(chosen)) < len(chosen)
        ):
            raise InputError(
                f"{option} must be a sequence of one or more distinct names, but is {names!r}."
            )
        return tuple(chosen)

    def _record_to_save(self, optimizer: Any) -> OptimizerRecord | None:
        """What `save` writes of `optimizer`. Only a folder has a place for one."""
        if not hasattr(optimizer, "_record"):
            raise InputError(
                f"optimizer must be one of trainmod.optim's, but is a {type(optimizer).__name__}. "
                "Pass one of those, or leave it out."
            )
        if not self._saves_folder:
            warnings.warn(
                f"an artifact of the {self._backend} backend has no place for an optimizer's "
                "state. Use trainmod.save_checkpoint to keep it.",
                stacklevel=3,
            )
            return None
        record: OptimizerRecord = optimizer._record()
        return record

    def _run_eval(
        self, method: LoadedMethod, checker: InputChecker, inputs: Inputs, names: tuple[str, ...]
    ) -> Outputs:
        arrays = checker.check(inputs)
        try:
            results = self._infer(method.name, dict(zip(checker.names, arrays, strict=True)), names)
        except Exception as error:
            _explain(error, method, checker, arrays)
        return outputs_named(names)(results)


def seed_random_state(state: Array, seed: int | None) -> None:
    """Set the seed in dropout's buffer. The step count stays, so a saved run goes on."""
    if seed is None:
        if state[2:].any():
            return
        seed = int.from_bytes(os.urandom(6), "little")
    seed %= 2**48 - 59  # a prime, so that seeds that differ only in their high bits still differ
    state[:2] = seed % 2**24, seed >> 24


def _explain(
    error: BaseException, method: LoadedMethod, checker: InputChecker, arrays: Sequence[Array]
) -> NoReturn:
    """Raise `error` from a hook as the error that says most about its cause."""
    if is_interrupt(error) or isinstance(error, ArtifactError):
        raise error
    if error.__cause__ is not None and is_interrupt(error.__cause__):
        raise error.__cause__  # the backend took it for the runtime's
    explanation = failed_check(error, method.manifest.checks) or checker.explain(arrays)
    if explanation is not None:
        raise explanation from error
    if isinstance(error, TrainmodError):
        raise error
    raise StateError(
        f"the runtime failed on this batch ({type(error).__name__}: {error}). Weights and buffers "
        "are as they were. Check the batch's sizes and indices."
    ) from error
