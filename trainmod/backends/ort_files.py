"""Where the two ONNX Runtime backends differ: what they load and save."""

from __future__ import annotations

from pathlib import Path

from trainmod.backends import Options, OrtArtifacts, as_file
from trainmod.backends.ort_module import OrtModule
from trainmod.errors import InputError
from trainmod.formats import atomic, onnx_file, ort_folder, ort_foreign, ort_optimizer
from trainmod.formats.onnx_proto import ModelProto
from trainmod.formats.optimizer_record import OptimizerRecord


class OnnxFileModule(OrtModule):
    _backend = "onnxruntime"

    def __init__(self, source: Path | bytes, options: Options) -> None:
        super().__init__(onnx_file.read(source), options)

    def _save(self, path: Path, optimizer: OptimizerRecord | None) -> None:
        self._check_files()
        with atomic.staged(path) as staged:
            onnx_file.rewrite(self._program, staged)


class OrtFolderModule(OrtModule):
    _backend = "onnxruntime-training"
    _saves_optimizer = True

    def __init__(self, source: Path | OrtArtifacts, options: Options) -> None:
        self._folder = ort_folder.read(source if isinstance(source, Path) else _files(source))
        program = self._folder.program
        super().__init__(program, options)
        if program.foreign:
            if options.seed is not None:
                ort_foreign.seed_dropout(program.training[ort_foreign.METHOD].model, options.seed)
            # With no checksum to go by, only the runtime can tell whether the graph is sound.
            self._prepare_step(ort_foreign.METHOD)

    def _save(self, path: Path, optimizer: OptimizerRecord | None) -> None:
        self._check_files()
        for fqn, moment in optimizer.first_moments.items() if optimizer else ():
            if fqn not in self._folder.trained or moment.shape != self._arrays[fqn].shape:
                raise InputError(
                    f"the optimizer has state for {fqn!r} with shape {moment.shape}, which is not "
                    "a trained weight of this module. Pass this module's own optimizer."
                )
        with atomic.staged(path) as staged:
            ort_folder.rewrite(self._folder, staged, optimizer)

    def _artifact_optimizer(self) -> OptimizerRecord | None:
        self._check_open()
        data = self._folder.models.get(ort_folder.OPTIMIZER)
        if data is None:
            return None
        for blob in self._folder.optimizer_blobs:
            blob.check_unchanged()
        state = self._folder.optimizer_state
        return ort_optimizer.describe(ModelProto.FromString(data), state, ort_folder.OPTIMIZER)

    def _release(self) -> None:
        super()._release()
        del self._folder


def _files(artifacts: OrtArtifacts) -> dict[str, Path | bytes]:
    files = {
        ort_folder.CHECKPOINT: as_file(artifacts.checkpoint, "checkpoint"),
        ort_folder.TRAINING: as_file(artifacts.training_model, "training_model"),
    }
    if artifacts.eval_model is not None:
        files[ort_folder.EVAL] = as_file(artifacts.eval_model, "eval_model")
    if artifacts.optimizer_model is not None:
        files[ort_folder.OPTIMIZER] = as_file(artifacts.optimizer_model, "optimizer_model")
    return files
