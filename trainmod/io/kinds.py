"""Files that people take for a model, known by their first bytes."""

from __future__ import annotations

import os
from pathlib import Path

from trainmod.errors import ArtifactError
from trainmod.io.flatbuffer import MalformedError, Schema

HEAD_SIZE = 4096

_POINTER = b"version https://git-lfs"
_ORT_FORMAT = (
    "in ONNX Runtime's .ort format, which is made from an .onnx file for minimal builds and is "
    "not read here: use the .onnx that it was converted from"
)
_NOMINAL = (
    "a nominal checkpoint of ONNX Runtime training artifacts, which names the weights but holds "
    "no values: use the full checkpoint, with its models"
)
# As much of a checkpoint as says whether it is nominal.
_CHECKPOINT = Schema(
    "Checkpoint",
    b"ODTC",
    {"Checkpoint": "version:int module:Module", "Module": "trained:uint frozen:uint nominal:bool"},
    {},
)
# (offset, bytes there, what such a file is)
_KINDS = (
    (4, b"ODTC", "only the checkpoint of ONNX Runtime training artifacts"),
    (4, b"FT01", "a .ptd, which holds only weights and goes in data= beside its .pte"),
    (4, b"ORTM", f"a model {_ORT_FORMAT}"),
    (4, b"TFL3", "a TensorFlow Lite model"),
    (8, b'{"', "a safetensors file, which load_checkpoint loads into a module"),
    (0, b"PK\x03\x04", "a zip archive, such as torch.save writes"),
    (0, b"GGUF", "a GGUF model"),
    (0, _POINTER, "a Git LFS pointer, whose file `git lfs pull` fetches"),
)


def kind_of(head: bytes) -> str | None:
    """What a file that starts with `head` is, if it is of a kind that holds no model to read."""
    if _is_nominal(head):
        return _NOMINAL
    return next((kind for offset, magic, kind in _KINDS if head.startswith(magic, offset)), None)


def _is_nominal(head: bytes) -> bool:
    try:
        module = head.startswith(_CHECKPOINT.identifier, 4) and _CHECKPOINT.read(head)["module"]
    except MalformedError:
        return False
    return bool(module and module["nominal"])


def refuse_pointer(head: bytes, name: str) -> None:
    """Say so if the file that starts with `head` only stands for one that Git LFS keeps."""
    if head.startswith(_POINTER):
        raise ArtifactError(f"{name} is {kind_of(head)}. Run that, or download the file itself.")


def refuse_unusable_artifacts(folder: Path) -> None:
    """Say so if `folder` has its models only as .ort files, or only a nominal checkpoint."""
    converted = sorted(path.name for path in folder.glob("*.ort"))
    if converted and not any(folder.glob("*.onnx")):
        raise ArtifactError(
            f"{folder} holds {', '.join(converted)}. Each is a model {_ORT_FORMAT}."
        )
    nominal = folder / "nominal_checkpoint"
    if os.path.isfile(nominal) and not os.path.lexists(folder / "checkpoint"):
        raise ArtifactError(f"{folder} has no file named checkpoint, and {nominal} is {_NOMINAL}.")
