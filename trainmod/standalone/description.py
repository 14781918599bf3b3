"""`trainmod.json`: what a standalone folder holds, for an app's author and for the conversions."""

from __future__ import annotations

import dataclasses
import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainmod.errors import ArtifactError
from trainmod.io.standalone_folder import DESCRIPTION
from trainmod.module import manifest
from trainmod.standalone.layout import Layout, Place

VERSION = 1
STATE_FILE = "state.bin"
STATE, LR, NEXT_STATE = "trainmod_state", "trainmod_lr", "trainmod_next_state"


@dataclass(frozen=True, kw_only=True)
class Description:
    backend: str
    # "train", "evaluate" and so on -> its "file", its "inputs" and "outputs", and its "sizes".
    models: dict[str, Any]
    # The file of frozen weights that the models need, if there is one.
    weights: str | None
    # What a client must set to stay within `max_memory`, under the runtime's own names.
    session_options: dict[str, Any]
    max_memory: int | None
    state: Layout
    # What a state of this model holds at `state.fingerprint`.
    fingerprint: list[int]
    # The FQNs of the trained weights. The other tensors are buffers.
    parameters: list[str]
    frozen_hash: str
    # The optimizer's kind, rate and groups, as in its `state_dict`.
    optimizer: dict[str, Any]
    max_grad_norm: float | None


_FIELDS = [field.name for field in dataclasses.fields(Description)]


def write(folder: Path, description: Description) -> None:
    """Write `description` into `folder`. This is not atomic."""
    document = {"version": VERSION} | dataclasses.asdict(description)
    document["checksum"] = _checksum(document)
    (folder / DESCRIPTION).write_text(_formatted(document) + "\n", encoding="ascii")


def read(folder: Path) -> Description:
    path = folder / DESCRIPTION
    try:
        if not path.is_file():
            raise ArtifactError(
                f"{folder} is not a folder with a {DESCRIPTION} in it. Pass the folder that "
                "export_standalone wrote."
            )
        manifest.check_size(path.stat().st_size, str(path))
        document = json.loads(path.read_bytes())
        manifest.check_version(document.get("version"), VERSION, str(path))
        if document["checksum"] != _checksum(document):
            raise ValueError("its checksum does not match its contents")
        fields = {name: document[name] for name in _FIELDS}
        return Description(state=_layout(**fields.pop("state")), **fields)
    except OSError as error:
        raise ArtifactError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ArtifactError(
            f"{path} is truncated, damaged or edited ({problem}). Copy it again, or export the "
            "model again."
        ) from error


def _checksum(document: dict[str, Any]) -> str:
    """A checksum of the values alone, so that a tool may format the file in its own way."""
    values = json.loads(json.dumps([document[name] for name in _FIELDS]), parse_int=float)
    return f"crc32:{zlib.crc32(json.dumps(values, sort_keys=True).encode()):08x}"


def _formatted(value: Any, indent: str = "") -> str:
    """JSON with each tensor on one line."""
    inner = indent + "  "
    if isinstance(value, dict) and value and "shape" not in value:
        lines = [f"{inner}{json.dumps(key)}: {_formatted(x, inner)}" for key, x in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + _formatted(x, inner) for x in value) + f"\n{indent}]"
    return json.dumps(value)


def _layout(length: int, tensors: Any, moments: Any, step: Any, fingerprint: Any) -> Layout:
    return Layout(
        length=length,
        tensors=_places(tensors),
        moments={fqn: _places(slots) for fqn, slots in moments.items()},
        step=_place(**step),
        fingerprint=_place(**fingerprint),
    )


def _places(entries: dict[str, Any]) -> dict[str, Place]:
    return {name: _place(**entry) for name, entry in entries.items()}


def _place(offset: int, shape: list[int], dtype: str) -> Place:
    return Place(offset, tuple(shape), dtype)
