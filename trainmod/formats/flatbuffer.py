"""As much of the FlatBuffers format as a checkpoint needs.

The `flatbuffers` package checks no bounds when it reads, and copies every tensor when it writes.
"""

from __future__ import annotations

import struct
from collections import deque
from typing import Any, NamedTuple

from trainmod.arrays import ALIGNMENT
from trainmod.formats.blob import Blob


class Scalar(NamedTuple):
    format: str
    value: float


class Vector(NamedTuple):
    """`length` scalars in the buffer `data`."""

    length: int
    data: Any


def build(root: tuple[Any, ...], identifier: bytes) -> list[Any]:
    """Buffers that join into a flatbuffer. `identifier` may have more bytes after its four.

    A plain tuple is a table, whose fields are None, a Scalar, a str, a Vector, a table or a list of
    tables. Long vectors come last, aligned, and are not copied.
    """
    out = bytearray(4) + identifier
    pending: deque[tuple[int, Any]] = deque([(0, root)])
    long: list[tuple[int, Vector]] = []

    def pad(alignment: int, skew: int = 0) -> None:
        out.extend(bytes(-(len(out) + skew) % alignment))

    while pending:
        pointer, item = pending.popleft()
        if isinstance(item, Vector) and len(item.data) > 1024:
            long.append((pointer, item))
            continue
        if isinstance(item, str):
            item = Vector(len(item.encode()), item.encode() + b"\0")
        if isinstance(item, Vector):
            pad(8, 4)
            start = len(out)
            out += struct.pack("<I", item.length) + bytes(item.data)
        elif isinstance(item, list):
            pad(4)
            start = len(out)
            out += struct.pack("<I", len(item)) + bytes(4 * len(item))
            pending += [(start + 4 + 4 * index, table) for index, table in enumerate(item)]
        else:  # a vtable, then its table, in which each field has eight bytes
            pad(2)
            vtable = len(out)
            slots = [0 if value is None else 8 + 8 * index for index, value in enumerate(item)]
            out += struct.pack(f"<{len(item) + 2}H", 4 + 2 * len(item), 8 + 8 * len(item), *slots)
            pad(8)
            start = len(out)
            out += struct.pack("<i", start - vtable) + bytes(4 + 8 * len(item))
            for slot, value in zip(slots, item, strict=True):
                if isinstance(value, Scalar):
                    struct.pack_into("<" + value.format, out, start + slot, value.value)
                elif value is not None:
                    pending.append((start + slot, value))
        struct.pack_into("<I", out, pointer, start - pointer)

    pieces: list[Any] = [out]
    position = len(out)
    for pointer, vector in long:
        padding = -(position + 4) % ALIGNMENT
        struct.pack_into("<I", out, pointer, position + padding - pointer)
        pieces += [bytes(padding) + struct.pack("<I", vector.length), vector.data]
        position += padding + 4 + len(vector.data)
    return pieces


class Table:
    """A table in a file that may be damaged. Every read is checked."""

    def __init__(self, blob: Blob, pointer: int = 0, budget: list[int] | None = None) -> None:
        self._blob = blob
        # Offsets can share their targets, and so make a small file describe a huge one.
        self._budget = [len(blob.data)] if budget is None else budget
        self._spend(4)
        self._start = pointer + self._read("I", pointer)
        self._vtable = self._start - self._read("i", self._start)

    def _spend(self, size: int) -> None:
        self._budget[0] -= size
        if self._budget[0] < 0:
            raise self._blob.damaged("it claims more data than it holds")

    def _read(self, format: str, position: int) -> Any:
        if not 0 <= position <= len(self._blob.data) - struct.calcsize("<" + format):
            raise self._blob.damaged("it points past its own end")
        return struct.unpack_from("<" + format, self._blob.data, position)[0]

    def _field(self, index: int) -> int | None:
        entry = 4 + 2 * index
        offset = (
            self._read("H", self._vtable + entry) if entry < self._read("H", self._vtable) else 0
        )
        return self._start + offset if offset else None

    def scalar(self, index: int, format: str, default: float = 0) -> Any:
        position = self._field(index)
        return default if position is None else self._read(format, position)

    def vector(self, index: int, itemsize: int) -> tuple[int, int]:
        """Where a vector's items start, and how many there are."""
        pointer = self._field(index)
        if pointer is None:
            return 0, 0
        start = pointer + self._read("I", pointer)
        count = self._read("I", start)
        if start + 4 + count * itemsize > len(self._blob.data):
            raise self._blob.damaged("it claims more data than it holds")
        return start + 4, count

    def integers(self, index: int) -> tuple[int, ...]:
        start, count = self.vector(index, 8)
        self._spend(count)
        return struct.unpack_from(f"<{count}q", self._blob.data, start)

    def text(self, index: int) -> str:
        start, count = self.vector(index, 1)
        self._spend(count // 8)
        try:
            return self._blob.data[start : start + count].decode()
        except UnicodeDecodeError:
            raise self._blob.damaged("a name in it is not text") from None

    def table(self, index: int) -> Table | None:
        pointer = self._field(index)
        return None if pointer is None else Table(self._blob, pointer, self._budget)

    def tables(self, index: int) -> list[Table]:
        start, count = self.vector(index, 4)
        return [Table(self._blob, start + 4 * item, self._budget) for item in range(count)]
