"""From a model to a standalone folder: trace, compile, add the update, write, verify."""

from __future__ import annotations

import math
import os
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainmod import progress
from trainmod.backends.loading import load
from trainmod.backends.options import check_options
from trainmod.backends.table import STANDALONE_DEFAULT, Backend, backend_named
from trainmod.errors import ExportError
from trainmod.export import _check_installed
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
    inference_methods: Any = (),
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
        verify: Run the written files, and raise `ExportError` unless they match the Python loop.
    """
    from trainmod.frontends.torch import versions

    folder, chosen = atomic.as_path(folder, "folder"), backend_named(backend)
    optimizers.check_factory(optimizer)
    seed = check_options(data=None, threads=None, seed=seed, providers=None).seed
    max_norm = None
    if not isinstance(max_grad_norm, float | None) or max_grad_norm not in (None, math.inf):
        max_norm = checks.number("max_grad_norm", max_grad_norm, positive=True)
    versions.require()
    _check_installed(chosen, verify=verify)
    from trainmod.frontends.torch.front_end import TorchFrontEnd
    from trainmod.frontends.torch.process import one_export_at_a_time

    with one_export_at_a_time():
        front_end = TorchFrontEnd(
            model,
            example_inputs=example_inputs,
            output_names=output_names,
            capture=capture,
            inference_outputs=inference_outputs,
            dynamic_shapes=dynamic_shapes,
            inference_methods=inference_methods,
        )
        with (
            progress.shown(f"exporting {folder.name}"),
            atomic.staged(folder, standalone_folder.KIND) as temporary,
            tempfile.TemporaryDirectory(dir=temporary.parent) as scratch,
        ):
            ordinary = Path(scratch, "model") if verify else None
            manifest, built = _write(
                front_end, chosen, temporary, ordinary, optimizer, max_norm=max_norm, seed=seed
            )
            if ordinary is not None:
                is_several = isinstance(model, Mapping)
                examples = example_inputs if is_several else {"forward": example_inputs}
                _verify(front_end, chosen, temporary, ordinary, manifest, built, examples)
        for text in front_end.warnings():
            warnings.warn(text, stacklevel=2)
    return folder


def _write(
    front_end: TorchFrontEnd,
    backend: Backend,
    folder: Path,
    ordinary: Path | None,
    factory: optimizers.Factory,
    **options: Any,
) -> tuple[Manifest, Optimizer]:
    """Write `folder`, and at `ordinary` the export that the Python loop would train."""
    from trainmod.compiler import compile_program
    from trainmod.standalone import building

    try:
        progress.report("tracing the model")
        traced = front_end.trace()
        program = compile_program(traced, backend)
        method = program.manifest.methods[building.trained_method(program.manifest)]
        optimizer = optimizers.build(factory, {n: program.state[n] for n in method.parameters})
        progress.report("writing the files")
        digest = building.model_digest(traced)
        building.write_folder(
            folder, program, backend, digest=digest, optimizer=optimizer, **options
        )
        if ordinary is not None:
            backend.write(program, ordinary)
    except NotImplementedError as error:
        raise ExportError(f"the model cannot be exported to {backend.name}: {error}.") from error
    return program.manifest, optimizer


def _verify(
    front_end: TorchFrontEnd,
    backend: Backend,
    folder: Path,
    ordinary: Path,
    manifest: Manifest,
    optimizer: Optimizer,
    examples: Mapping[str, Any],
) -> None:
    from trainmod.frontends.torch.feeds import example_feeds
    from trainmod.standalone import verification

    with load(ordinary, backend=backend.name, seed=0) as module:
        front_end.verify(module, manifest)
        progress.report("verifying the standalone models")
        batches = {n: example_feeds(examples[n], method) for n, method in manifest.methods.items()}
        verification.verify(folder, backend, module, optimizer, batches)
