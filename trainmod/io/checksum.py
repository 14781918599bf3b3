"""The seal at the end of each file that we write: the length and CRC-32 of what precedes it.

CRC-32 catches every change within four neighbouring bytes, and misses other damage once in four
billion. It guards against accidents, not against an attacker.

The seal's bytes are also a valid `metadata_props` entry of an ONNX model. So one seal serves for
protobuf files, where every byte must parse, and for flatbuffers, which ignore what follows them.

A damaged seal looks like none, so a reader must also call `verify` when the body is marked as ours.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable
from typing import Any, TypeAlias

from trainmod.errors import ArtifactError

# Anything with a C-contiguous buffer: bytes, memoryview, mmap or an array.
Buffer: TypeAlias = Any

KEY = "trainmod.checksum"
_PREFIX = b"\x72\x34\x0a\x11" + KEY.encode() + b"\x12\x1fcrc32:"
SEAL_SIZE = len(_PREFIX) + 25
_BLOCK = 1 << 18


def seal(crc: int, size: int) -> bytes:
    return _PREFIX + b"%08x:%016x" % (crc, size)


def write_sealed(path: str | os.PathLike[str], pieces: Iterable[Buffer]) -> bytes:
    """Write `pieces` without joining them, then their seal, which is returned. It is not atomic."""
    crc = 0
    with open(path, "wb") as file:
        for piece in pieces:
            crc = zlib.crc32(piece, crc)
            file.write(piece)
        ending = seal(crc, file.tell())
        file.write(ending)
    return ending


def is_sealed(data: Buffer) -> bool:
    """Whether `data`, a file's bytes or its last `SEAL_SIZE`, ends in what looks like a seal."""
    return len(data) >= SEAL_SIZE and bytes(data[-SEAL_SIZE:]).startswith(_PREFIX)


def verify(data: Buffer, name: str) -> None:
    """Refuse the bytes of the file `name` unless they end in their own seal."""
    with memoryview(data) as view:
        size = max(len(view) - SEAL_SIZE, 0)
        _compare(bytes(view[size:]), zlib.crc32(view[:size]), size, name)


def verify_file(descriptor: int, name: str) -> None:
    """`verify` for an open file, of which only a block is in memory at a time."""
    with open(descriptor, "rb", buffering=0, closefd=False) as file:
        size = max(file.seek(0, os.SEEK_END) - SEAL_SIZE, 0)
        file.seek(0)
        block = memoryview(bytearray(min(_BLOCK, size)))
        crc, left = 0, size
        while left and (count := file.readinto(block[:left])):
            crc = zlib.crc32(block[:count], crc)
            left -= count
        _compare(file.read(SEAL_SIZE), crc, size, name)


def _compare(found: bytes, crc: int, size: int, name: str) -> None:
    if found == seal(crc, size):
        return
    problem = (
        "is damaged: its checksum does not match its contents"
        if is_sealed(found)
        else "is truncated or damaged: the checksum that trainmod wrote at its end is missing"
    )
    raise ArtifactError(f"{name} {problem}. Copy it again, or export the model again.")
