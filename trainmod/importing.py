"""From another framework's model to a PyTorch module. Torch and onnx are imported on first use."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from trainmod.backends.options import File, OrtArtifacts, as_file
from trainmod.errors import BackendUnavailableError, InputError

if TYPE_CHECKING:
    from torch import nn


def from_onnx(
    source: File | OrtArtifacts, *, outputs: str | Sequence[str] | None = None
) -> nn.Module:
    """Read an ONNX model as a `torch.nn.Module`, whose float weights are parameters.

    Its `forward` takes the graph's inputs, by position or name, and returns the graph's output, or
    a tuple of several.

    Args:
        source: The path or bytes of a model. Or ONNX Runtime's training artifacts, as a folder or
            `OrtArtifacts`: their eval model, with the checkpoint's values and trained weights.
        outputs: The names of the tensors to return instead, which may be inner ones.
    """
    given = source if isinstance(source, OrtArtifacts) else as_file(source, "source")
    names = [outputs] if isinstance(outputs, str) else outputs
    is_list = isinstance(names, Sequence) and all(isinstance(name, str) for name in names)
    if names is not None and not (is_list and names):
        raise InputError(f"outputs must be a list of one or more tensor names, but is {outputs!r}.")
    for package in ("torch", "onnx"):
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise BackendUnavailableError(
                f"from_onnx needs {package}, which cannot be imported ({error}). Run "
                '`pip install ".[export]"` in a clone of trainmod.'
            ) from error
    from trainmod.frontends.onnx.building import build

    return build(given, names)
