"""Telling from an artifact's contents which backend reads it, or else what it is."""

from __future__ import annotations

import os
import re
from pathlib import Path

from trainmod.backends.options import Source
from trainmod.backends.table import BACKENDS, Backend
from trainmod.errors import ArtifactError
from trainmod.io import kinds, standalone_folder

_LOADABLE = "Pass a training .pte, an .onnx from trainmod.export, or a training artifacts folder."


def detect(source: Source) -> Backend:
    """The backend that reads `source`. Raises `ArtifactError` if there is none."""
    if isinstance(source, bytes):
        if source.endswith(standalone_folder.ENDING):
            raise _standalone("the given data is one model of")
        return _by_head(source[: kinds.HEAD_SIZE], "the given data")
    if isinstance(source, Path):
        return _by_path(source)
    return next(
        backend
        for backend in BACKENDS
        if backend.separate_files and isinstance(source, backend.separate_files)
    )


def _by_path(path: Path) -> Backend:
    try:
        if path.is_dir():
            return _by_folder(path)
        if path.exists() and not path.is_file():  # opening a pipe would wait for ever
            raise ArtifactError(f"{path} is not an ordinary file. {_LOADABLE}")
        with open(path, "rb") as file:
            head = file.read(kinds.HEAD_SIZE)
            file.seek(max(file.seek(0, os.SEEK_END) - len(standalone_folder.ENDING), 0))
            ending = file.read()
    except OSError as error:
        raise ArtifactError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    if ending == standalone_folder.ENDING or _is_beside_standalone_models(path):
        raise _standalone(f"{path} is one file of")
    return _by_head(head, str(path))


def _is_beside_standalone_models(path: Path) -> bool:
    is_data = standalone_folder.FILES.fullmatch(path.name) and path.suffix not in (".onnx", ".pte")
    return bool(is_data) and os.path.isfile(path.with_name(standalone_folder.DESCRIPTION))


def _standalone(subject: str) -> ArtifactError:
    return ArtifactError(
        f"{subject} a folder from export_standalone, whose models run on a plain inference "
        "runtime. To go on in Python, load a file from trainmod.export, and bring the state over "
        "with state_to_checkpoint."
    )


def _by_head(head: bytes, name: str) -> Backend:
    if not head:
        raise ArtifactError(f"{name} is empty. Copy it again, or export the model again.")
    # These come first, since some of them may start with the one byte that marks an ONNX model.
    if (kind := kinds.kind_of(head)) is not None:
        raise ArtifactError(f"{name} is not a trainable artifact: it is {kind}. {_LOADABLE}")
    for backend in BACKENDS:
        if backend.magic and re.match(backend.magic, head):
            return backend
    raise ArtifactError(
        f"{name} is damaged or of the wrong kind: it starts like neither a .pte nor an ONNX model. "
        + _LOADABLE
    )


def _by_folder(folder: Path) -> Backend:
    kinds.refuse_unusable_artifacts(folder)
    for backend in BACKENDS:
        if any(os.path.lexists(folder / name) for name in backend.folder_files):
            return backend
    if os.path.lexists(folder / standalone_folder.DESCRIPTION):
        raise _standalone(f"{folder} is")
    expected = " nor ".join(name for backend in BACKENDS for name in backend.folder_files)
    raise ArtifactError(f"{folder} is a folder that holds neither {expected}. {_LOADABLE}")
