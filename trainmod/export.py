"""From a PyTorch model to an artifact. This is the only package that computes with torch.

This file imports none of it, so that a missing or untested torch gets a clear message.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import os
from pathlib import Path
from typing import Any

from trainmod import backends
from trainmod.errors import BackendUnavailableError, ExportError
from trainmod.io import atomic

# The tracer uses private parts of torch.
_TESTED = {"torch": "2.13.0"}
_SUFFIXES = {".pte": "executorch", ".onnx": "onnxruntime"}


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
        verify: Run the written file, and raise `ExportError` unless it matches PyTorch.
    """
    path = atomic.as_path(path)
    if backend is None:
        backend = _SUFFIXES.get(path.suffix.lower(), "onnxruntime-training")
    backends.check_name(backend)
    _require("torch", "export")
    if backend != "executorch":
        _require("onnx", backend)
    if verify and (problem := backends.problem(backend)) is not None:
        raise BackendUnavailableError(
            f"verify=True runs the written file, but the {backend} backend cannot run here: "
            f"{problem} Or pass verify=False."
        )
    if backend == "onnxruntime-training":
        atomic.warn_of_file_name(path, stacklevel=2)
    from trainmod.frontends.torch import pipeline, process

    options = {
        "example_inputs": example_inputs,
        "output_names": output_names,
        "capture": capture,
        "inference_outputs": inference_outputs,
        "dynamic_shapes": dynamic_shapes,
    }
    with process.one_export_at_a_time():
        pipeline.run(model, path, backend, options, verify)
    return path


def _require(package: str, extra: str) -> None:
    try:
        module = importlib.import_module(package)
        version = str(getattr(module, "__version__", None) or importlib.metadata.version(package))
    except ImportError as error:
        raise BackendUnavailableError(
            f"exporting needs {package}, which cannot be imported ({error}). Run "
            f'`pip install ".[{extra}]"` in a clone of trainmod.'
        ) from error
    tested = _TESTED.get(package, version)
    if version.split(".")[:2] != tested.split(".")[:2]:
        raise ExportError(
            f"exporting is tested with {package} {tested}, but {package} {version} is installed. "
            f"Run `pip install {package}=={tested}`; only the machine that exports needs it."
        )
