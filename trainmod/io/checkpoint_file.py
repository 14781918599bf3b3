"""A checkpoint's container: safetensors, with a version, a checksum and a JSON description."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainmod.arrays import Array
from trainmod.errors import ArtifactError
from trainmod.io import atomic

VERSION = 2
MAX_HEADER = 16 << 20

# Nothing may follow a safetensors file's data, so the checksum is the header's first value: the
# CRC-32 of every byte of the file but its own eight digits.
_OPENING = b'{"__metadata__":{"trainmod.checksum":"crc32:'
_DIGITS = slice(8 + len(_OPENING), 16 + len(_OPENING))
_VERSION_KEY, _DESCRIPTION_KEY = "trainmod.version", "trainmod.description"

_CODES = {"BOOL": np.dtype(bool)} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in (("f", (2, 4, 8)), ("i", (1, 2, 4, 8)), ("u", (1, 2, 4, 8)))
    for size in sizes
}
_CODE_OF = {dtype: code for code, dtype in _CODES.items()}
_AGAIN = "Copy it again, or use an earlier checkpoint."


def write(
    path: Path, tensors: Mapping[str, Array], description: Mapping[str, Any], version: int = 1
) -> None:
    """Write the arrays from where they lie: the library's writer would first copy them all.

    `version` is the first that has all of `description`, so that older releases read what they can.
    """
    metadata = {
        "trainmod.checksum": "crc32:00000000",
        _VERSION_KEY: str(version),
        _DESCRIPTION_KEY: json.dumps(description, separators=(",", ":")),
        "format": "pt",  # Transformers refuses a file without it.
    }
    header: dict[str, Any] = {"__metadata__": metadata}
    data, end = [], 0
    # Widest first keeps every tensor aligned.
    for name, array in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        span = [end, end := end + array.nbytes]
        header[name] = {"dtype": _CODE_OF[array.dtype], "shape": array.shape, "data_offsets": span}
        data.append(array.ravel().data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER:
        raise ArtifactError(
            f"cannot write {path}: its header would take {len(text)} bytes, and the limit is "
            f"{MAX_HEADER}. Start a new run, to drop the history of this one."
        )
    head = bytearray(len(text).to_bytes(8, "little") + text)
    head[_DIGITS] = _checksum(head, *data)
    atomic.write(path, head, *data)


def read(path: Path) -> tuple[dict[str, Array], dict[str, Any] | None]:
    """The file's tensors, and its description unless it is a plain safetensors file."""
    import safetensors

    data = _contents(path)
    try:
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        metadata = header.get("__metadata__") or {}
        description = None
        # One changed byte cannot hide all three keys, and so pass the file off as a plain one.
        if any(key.startswith("trainmod.") for key in metadata):
            _verify(path, data, metadata.get(_VERSION_KEY))
            description = dict(json.loads(metadata[_DESCRIPTION_KEY]))
        entries = safetensors.deserialize(data)
        return {name: _array(path, name, entry) for name, entry in entries}, description
    except (
        AttributeError,
        KeyError,
        RecursionError,
        TypeError,
        ValueError,
        safetensors.SafetensorError,
    ) as error:
        raise ArtifactError(f"{path} is truncated or damaged ({error}). {_AGAIN}") from error


def _contents(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():
            kind = "a folder" if path.is_dir() else "not an ordinary file"
            raise ArtifactError(f"{path} is {kind}, but a checkpoint is one safetensors file.")
        with open(path, "rb", buffering=0) as file:
            _check_start(path, file.read(9), path.stat().st_size)
            file.seek(0)
            return file.readall()
    except OSError as error:
        raise ArtifactError(f"cannot read {path}: {error.strerror}. Check the path.") from error


def _check_start(path: Path, start: bytes, size: int) -> None:
    claimed = int.from_bytes(start[:8], "little")
    if not size:
        problem = f"is empty. {_AGAIN}"
    elif start.startswith((b"PK\x03\x04", b"\x80\x02\x8a")):
        problem = (
            "is a zip archive or a pickle, such as torch.save writes, not a safetensors file. "
            "Save the weights with safetensors.torch.save_file."
        )
    elif start[8:] != b"{":
        problem = "is damaged, or is not a safetensors file. Pass what save_checkpoint wrote."
    elif claimed > size - 8:
        problem = f"is truncated or damaged: its header claims {claimed} of {size} bytes. {_AGAIN}"
    elif claimed > MAX_HEADER:
        problem = f"has a header of {claimed} bytes, which is over the limit of {MAX_HEADER}."
    else:
        return
    raise ArtifactError(f"{path} {problem}")


def _verify(path: Path, data: bytes, version: str | None) -> None:
    if version is not None and int(version) > VERSION:
        raise ArtifactError(
            f"{path} has format version {version}, but this trainmod reads up to {VERSION}. "
            "Upgrade trainmod if a newer one wrote it; otherwise the file is damaged."
        )
    if data[_DIGITS] != _checksum(data):
        raise ArtifactError(
            f"{path} is truncated or damaged: its checksum does not match its contents. {_AGAIN}"
        )


def _checksum(head: bytes | bytearray, *rest: memoryview) -> bytes:
    crc = zlib.crc32(head[: _DIGITS.start])
    for piece in (memoryview(head)[_DIGITS.stop :], *rest):
        crc = zlib.crc32(piece, crc)
    return b"%08x" % crc


def _array(path: Path, name: str, entry: Mapping[str, Any]) -> Array:
    code = entry["dtype"]
    if code == "BF16":  # the upper half of a float32
        widened = np.frombuffer(entry["data"], "<u2").astype(np.uint32) << 16
        return widened.view(np.float32).reshape(entry["shape"])
    if code not in _CODES:
        raise ArtifactError(f"{name!r} in {path} is {code}, which NumPy lacks. Save it as float32.")
    return np.frombuffer(entry["data"], _CODES[code]).reshape(entry["shape"])
