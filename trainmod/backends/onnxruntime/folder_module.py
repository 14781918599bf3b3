"""The `onnxruntime-training` backend: a folder of ONNX Runtime's training artifacts.

Ours run on any build of ONNX Runtime. Those of other tools need its training build.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from trainmod.arrays import Array
from trainmod.backends.onnxruntime import runtime
from trainmod.backends.onnxruntime.foreign import artifacts
from trainmod.backends.onnxruntime.format import optimizer_model, training_folder
from trainmod.backends.onnxruntime.format.proto import ModelProto
from trainmod.backends.onnxruntime.module import OrtModule
from trainmod.backends.options import LoadOptions, OrtArtifacts, as_file
from trainmod.backends.trial import Trial
from trainmod.errors import BackendUnavailableError, InputError
from trainmod.io import atomic
from trainmod.io.blob import MAP_ABOVE
from trainmod.module.optimizer_record import OptimizerRecord


class OrtFolderModule(OrtModule):
    def __init__(self, source: Path | OrtArtifacts, options: LoadOptions) -> None:
        files = source if isinstance(source, Path) else _by_usual_name(source)
        self._folder = training_folder.read(files, read_foreign=artifacts.foreign_program)
        super().__init__(self._folder.program, options)
        self._trial: Trial | None = None
        if self._program.foreign:
            self._load_foreign(source, options)

    def _load_foreign(self, source: Path | OrtArtifacts, options: LoadOptions) -> None:
        if (problem := runtime.problem(training=True)) is not None:
            raise BackendUnavailableError(
                "another tool wrote these training artifacts, so they need the gradient operators "
                f"of ONNX Runtime's training build, but {problem} Or do without that build: "
                "trainmod.from_onnx(folder) reads these artifacts as a PyTorch module, and "
                "trainmod.export writes that for any backend, with the same losses."
            )
        program = self._program
        if options.seed is not None:
            artifacts.seed_dropout(program.training[artifacts.METHOD].model, options.seed)
        # With no checksum to go by, only the runtime can tell whether the graph is sound.
        size = sum(array.nbytes for array in (program.state | program.constants).values())
        self._trial = Trial(
            str(source) if isinstance(source, Path) else "the given set of training artifacts",
            OrtFolderModule,
            (self._lasting_source(source, size), options),
            import_runtime=runtime.package,
            size=size + sum(map(len, self._folder.models.values())),
        )
        self._trial.load()
        self._prepare_step(artifacts.METHOD)

    def _lasting_source(self, source: Path | OrtArtifacts, size: int) -> OrtArtifacts:
        """The artifacts for a trial, which may come after a small model's files have gone."""
        checkpoint = (
            source / training_folder.CHECKPOINT
            if isinstance(source, Path)
            else as_file(source.checkpoint, "checkpoint")
        )
        if isinstance(checkpoint, Path):
            checkpoint = checkpoint.resolve()
            if size <= MAP_ABOVE and not os.path.exists(f"{checkpoint}.data"):
                checkpoint = checkpoint.read_bytes()
        models = self._folder.models
        return OrtArtifacts(
            checkpoint=checkpoint,
            training_model=models[training_folder.TRAINING],
            eval_model=models.get(training_folder.EVAL),
        )

    def _step(self, method: str, inputs: list[Array]) -> Sequence[Array]:
        if self._trial:
            self._trial.step(self, method, inputs)
        return super()._step(method, inputs)

    def _infer(
        self, method: str, inputs: dict[str, Array], outputs: tuple[str, ...]
    ) -> Sequence[Array]:
        if self._trial:
            self._trial.infer(self, method, inputs, outputs)
        return super()._infer(method, inputs, outputs)

    def _export_inference(self, path: Path, method: str, outputs: tuple[str, ...]) -> None:
        if self._trial:  # the export may load the eval graph, which a trial without a batch does
            self._trial.infer(self, method, {}, outputs)
        super()._export_inference(path, method, outputs)

    def _save(self, path: Path, optimizer: OptimizerRecord | None) -> None:
        self._check_files()
        moments = optimizer.first_moments if optimizer else {}
        for fqn, moment in moments.items():
            if fqn not in self._folder.trained or moment.shape != self._arrays[fqn].shape:
                raise InputError(
                    f"the optimizer has state for {fqn!r} with shape {moment.shape}, which is not "
                    "a trained weight of this module. Pass this module's own optimizer."
                )
        with atomic.staged(path) as staged:
            training_folder.rewrite(self._folder, staged, optimizer)

    def _artifact_optimizer(self) -> OptimizerRecord | None:
        self._check_open()
        data = self._folder.models.get(training_folder.OPTIMIZER)
        if data is None:
            return None
        for blob in self._folder.optimizer_blobs:
            blob.check_unchanged()
        state = self._folder.optimizer_state
        return optimizer_model.describe(
            ModelProto.FromString(data), state, training_folder.OPTIMIZER
        )

    def _release(self) -> None:
        super()._release()
        del self._folder, self._trial


def _by_usual_name(given: OrtArtifacts) -> dict[str, Path | bytes]:
    """The separate files, by the names that they would have in a folder."""
    files = {
        training_folder.CHECKPOINT: as_file(given.checkpoint, "checkpoint"),
        training_folder.TRAINING: as_file(given.training_model, "training_model"),
    }
    if given.eval_model is not None:
        files[training_folder.EVAL] = as_file(given.eval_model, "eval_model")
    if given.optimizer_model is not None:
        files[training_folder.OPTIMIZER] = as_file(given.optimizer_model, "optimizer_model")
    return files
