"""From a model to a standalone folder: trace, compile, add the update, write, verify."""

from __future__ import annotations

import math
import os
import tempfile
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from trainmod import progress
from trainmod.backends.loading import load
from trainmod.backends.options import check_options
from trainmod.backends.table import STANDALONE_DEFAULT, Backend, backend_named
from trainmod.errors import ExportError
from trainmod.export import as_budget, check_installed
from trainmod.io import atomic, standalone_folder
from trainmod.optim import AdamW, checks
from trainmod.standalone import optimizers

if TYPE_CHECKING:
    from trainmod.frontends.torch.front_end import TorchFrontEnd
    from trainmod.module.manifest import Manifest
    from trainmod.optim.base import Optimizer


def export_standalone(
    model: Any,
    example_inputs: Any,
    folder: str | os.PathLike[str],
    *,
    backend: str = STANDALONE_DEFAULT,
    optimizer: optimizers.Factory = AdamW,
    max_grad_norm: float | None = None,
    seed: int | None = 0,
    output_names: Any = None,
    capture: Any = (),
    inference_outputs: Any = None,
    dynamic_shapes: Any = None,
    quantize: str | None = None,
    inference_methods: Any = (),
    max_memory: int | None = None,
    verify: bool = True,
) -> Path:
    """Write `model` and its optimizer as plain inference models, which train without Python.

    The arguments that are not listed here are those of `export`.

    Args:
        folder: Where to write. Nothing is left there, or changed, if the export fails.
        backend: `onnxruntime` for `.onnx` files, or `executorch` for `.pte` files.
        optimizer: Is called with the trained weights by FQN, and returns one of `optim`'s.
        max_grad_norm: Clip the gradients to this joint norm before each update.
        seed: Drives dropout, as that of `load` does.
        max_memory: As for `export`, for the train model with the options in `trainmod.json`.
        verify: Run the written files, and raise `ExportError` unless they match the Python loop.
    """
    from trainmod.frontends.torch import versions

    folder, chosen = atomic.as_path(folder, "folder"), backend_named(backend)
    optimizers.check_factory(optimizer)
    seed = check_options(data=None, threads=None, seed=seed, providers=None).seed
    settings = _Settings(optimizer, _as_norm(max_grad_norm), seed, as_budget(max_memory))
    versions.require()
    check_installed(chosen, verify=verify)
    from trainmod.frontends.torch.feeds import example_feeds
    from trainmod.frontends.torch.front_end import TorchFrontEnd
    from trainmod.frontends.torch.process import one_export_at_a_time
    from trainmod.standalone import verification

    with one_export_at_a_time():
        front_end = TorchFrontEnd(
            model,
            example_inputs=example_inputs,
            output_names=output_names,
            capture=capture,
            inference_outputs=inference_outputs,
            dynamic_shapes=dynamic_shapes,
            quantize=quantize,
            inference_methods=inference_methods,
        )
        with (
            progress.shown(f"exporting {folder.name}"),
            atomic.staged(folder, standalone_folder.KIND) as temporary,
            tempfile.TemporaryDirectory(dir=temporary.parent) as scratch,
        ):
            ordinary = Path(scratch, "model") if verify else None
            manifest, built = _write(front_end, chosen, settings, temporary, ordinary)
            if ordinary is not None:
                with load(ordinary, backend=chosen.name, seed=0) as module:
                    front_end.verify(module, manifest)
                    progress.report("verifying the standalone models")
                    batches = example_feeds(model, example_inputs, manifest)
                    is_rough = quantize == "int8-dynamic"
                    verification.verify(temporary, chosen, module, built, batches, rough=is_rough)
        for text in front_end.warnings():
            warnings.warn(text, stacklevel=2)
    return folder


class _Settings(NamedTuple):
    optimizer: optimizers.Factory
    max_norm: float | None
    seed: int | None
    max_memory: int | None


def _as_norm(limit: Any) -> float | None:
    if limit is None or (isinstance(limit, float) and limit == math.inf):
        return None
    return checks.number("max_grad_norm", limit, positive=True)


def _write(
    front_end: TorchFrontEnd,
    backend: Backend,
    settings: _Settings,
    folder: Path,
    ordinary: Path | None,
) -> tuple[Manifest, Optimizer]:
    """Write `folder`, and at `ordinary` the export that the Python loop would train."""
    from trainmod.compiler import compile_program
    from trainmod.standalone.building import FolderWriter

    try:
        progress.report("tracing the model")
        traced = front_end.trace()
        writer = FolderWriter(traced, settings.optimizer, settings.max_norm, settings.seed)
        reserved = writer.reserved_bytes()
        program = compile_program(traced, backend.in_an_app(), settings.max_memory, reserved)
        progress.report("writing the files")
        writer.write(folder, program, backend)
        if ordinary is not None:
            backend.write(program, ordinary)
    except NotImplementedError as error:
        raise ExportError(f"the model cannot be exported to {backend.name}: {error}.") from error
    return program.manifest, writer.optimizer
