"""From a model to an artifact: trace, compile, write, verify.

Only the front end uses torch. It and the compiler are imported on first use, so that training
needs neither, and a missing torch gets a clear message.
"""

from __future__ import annotations

import importlib
import numbers
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainmod import progress
from trainmod.backends.loading import load
from trainmod.backends.table import Backend, backend_for_path, backend_named
from trainmod.errors import BackendUnavailableError, ExportError, InputError
from trainmod.io import atomic

if TYPE_CHECKING:
    from trainmod.frontends.torch.front_end import TorchFrontEnd
    from trainmod.module.manifest import Manifest


def export(
    model: Any,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    backend: str | None = None,
    output_names: Any = None,
    capture: Any = (),
    inference_outputs: Any = None,
    dynamic_shapes: Any = None,
    quantize: str | None = None,
    inference_methods: Any = (),
    max_memory: int | None = None,
    verify: bool = True,
) -> Path:
    """Write `model`, which returns its scalar loss first, as a trainable artifact.

    Args:
        model: An `nn.Module`, or a dict of them by method name. With a dict, `example_inputs` and
            the four options that name outputs or shapes are dicts by method too.
        example_inputs: A tuple of arguments for `forward`, or a dict of keyword arguments.
        path: Where to write. Nothing is left there, or changed, if the export fails.
        backend: By default `executorch` for `.pte`, `onnxruntime` for `.onnx`, and otherwise
            `onnxruntime-training`, which writes a folder.
        output_names: One name for each tensor that the model returns.
        capture: Submodules whose outputs become extra, last outputs.
        inference_outputs: What `predict` gives by default; otherwise all but the loss.
        dynamic_shapes: Which dimensions may vary, as `torch.export` takes it.
        quantize: "int8", "int4" or "int8-dynamic", to round the large frozen matrices and tables.
        inference_methods: The methods that have no loss, and only `predict` with the others'
            weights.
        max_memory: The bytes of private memory that loading, the largest batch and AdamW may add
            to a process. Export recomputes and tiles as little as fits, or raises `ExportError`.
        verify: Run the written file, and raise `ExportError` unless it matches PyTorch.
    """
    from trainmod.frontends.torch import versions

    path = atomic.as_path(path)
    chosen = backend_for_path(path) if backend is None else backend_named(backend)
    max_memory = as_budget(max_memory)
    versions.require()
    check_installed(chosen, verify=verify)
    if chosen.writes_folder:
        atomic.warn_of_file_name(path, stacklevel=2)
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
            quantize=quantize,
            inference_methods=inference_methods,
        )
        with progress.shown(f"exporting {path.name}"), atomic.staged(path) as temporary:
            manifest = _write(front_end, chosen, temporary, max_memory)
            if verify:
                progress.report("loading the file")
                with load(temporary, backend=chosen.name, seed=0) as module:
                    front_end.verify(module, manifest)
        for text in front_end.warnings():
            warnings.warn(text, stacklevel=2)
    return path


def as_budget(max_memory: Any) -> int | None:
    """`max_memory` as a whole number of bytes. A float will do, as in `200e6`."""
    if max_memory is None:
        return None
    is_number = isinstance(max_memory, numbers.Real) and not isinstance(max_memory, bool)
    if not is_number or not 1 <= max_memory < 2**63:
        raise InputError(
            f"max_memory must be a positive number of bytes, but is {max_memory!r}. Pass, say, "
            "200_000_000 for 200 MB, or None for no limit."
        )
    return int(max_memory)


def _write(
    front_end: TorchFrontEnd, backend: Backend, path: Path, max_memory: int | None
) -> Manifest:
    """Trace, compile and write. Only the manifest is kept, to leave memory for verification."""
    from trainmod.compiler import compile_program

    try:
        progress.report("tracing the model")
        program = compile_program(front_end.trace(), backend, max_memory)
        progress.report("writing the file")
        backend.write(program, path)
    except NotImplementedError as error:
        raise ExportError(f"the model cannot be exported to {backend.name}: {error}.") from error
    return program.manifest


def check_installed(backend: Backend, *, verify: bool) -> None:
    for package in backend.export_needs:
        _require(package, extra=backend.name)
    if verify and (problem := backend.problem()) is not None:
        raise BackendUnavailableError(
            f"verify=True runs the written file, but the {backend.name} backend cannot run here: "
            f"{problem} Or pass verify=False."
        )


def _require(package: str, extra: str) -> None:
    try:
        importlib.import_module(package)
    except ImportError as error:
        raise BackendUnavailableError(
            f"exporting needs {package}, which cannot be imported ({error}). Run "
            f'`pip install ".[{extra}]"` in a clone of trainmod.'
        ) from error
