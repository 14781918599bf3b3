"""Weights in a `.ptd`: moving them out of a program, and back in."""

from __future__ import annotations

import struct
from collections.abc import Collection
from pathlib import Path

from trainmod.backends.executorch.format import container, schema
from trainmod.backends.executorch.format.container import Pte
from trainmod.errors import ArtifactError
from trainmod.io import checksum
from trainmod.io.checksum import Buffer
from trainmod.io.flatbuffer import MalformedError, Table

_HEADER = struct.Struct("<4sIQQQQ")
_LAYOUT = ("scalar_type", "sizes", "dim_order")


def path_beside(program: Path) -> Path:
    """Where a program's `.ptd` is written, and looked for."""
    return program.with_name(program.name.removesuffix(".pte") + ".ptd")


def wants_data(pte: Pte) -> bool:
    return any(schema.is_external(t) for plan in pte.plans for t in schema.tensors(plan))


def move_out(pte: Pte, keep: Collection[str], *, mappable: bool = False) -> list[Buffer]:
    """Take the constants, and the named data but for `keep`, out of `pte`; give the `.ptd`.

    A runtime maps each segment by itself. With `mappable`, one includes what XNNPACK may overread.
    """
    segments = container.Segments()
    entries: dict[str, Table] = {}
    for plan in pte.plans:
        for tensor in schema.tensors(plan):
            index = tensor.get("data_buffer_idx")
            if index and schema.place_of(tensor) is None:
                # The runtime holds a tensor to its key's shape, so each view has its own key.
                key = f"constant_{index}_{tensor['scalar_type']}_{list(tensor['sizes'])}"
                if key not in entries:
                    entries[key] = {
                        "segment_index": segments.add(pte.constants[index]),
                        "tensor_layout": {field: tensor[field] for field in _LAYOUT},
                    }
                tensor["data_buffer_idx"] = 0
                info = {"fully_qualified_name": key, "location": schema.EXTERNAL}
                tensor["extra_tensor_info"] = info
    if mappable:
        for segment in segments.table:
            segment["size"] += container.OVERREAD
        segments.add(bytes(container.OVERREAD))
    for key in [key for key in pte.named if key not in keep]:
        entries[key] = {"segment_index": segments.add(pte.named.pop(key))}
    del pte.constants[1:]
    named = [{"key": key} | entry for key, entry in entries.items()]
    root = {"version": 0, "segments": segments.table, "named_data": named}
    head = schema.FLAT_TENSOR.write(root, header_size=_HEADER.size)
    base, whole = segments.after(head)
    start = 8 + _HEADER.size
    _HEADER.pack_into(head, 8, b"FH01", _HEADER.size, start, len(head) - start, base, segments.size)
    return whole


def move_in(pte: Pte, data: Buffer, name: str) -> None:
    """Make `pte` whole with `data`, the bytes of its `.ptd`, which is called `name`."""
    entries = read(data, name)
    indices: dict[tuple[bool, int], int] = {}
    for plan in pte.plans:
        for tensor in filter(schema.is_external, schema.tensors(plan)):
            key = schema.name_of(tensor) or ""
            block, layout = entries.get(key, (b"", None))
            if layout is None or any(layout[field] != tensor[field] for field in _LAYOUT):
                problem = "is not in it" if layout is None else "has another shape or type there"
                raise ArtifactError(
                    f"{name} does not hold this program's weights: {key!r} {problem}. Pass the "
                    ".ptd that was exported with the .pte."
                )
            if len(block) < schema.nbytes(tensor):
                raise container.damaged(name, "it claims more data than it holds")
            planned = schema.place_of(tensor) is not None
            blocks = pte.mutable if planned else pte.constants
            if indices.setdefault((planned, id(block)), len(blocks)) == len(blocks):
                blocks.append(block)
            tensor["data_buffer_idx"] = indices[planned, id(block)]
            tensor["extra_tensor_info"] = {"fully_qualified_name": key} if planned else None
    # What describes no tensor is a delegate's.
    pte.named |= {key: block for key, (block, layout) in entries.items() if layout is None}


def read(data: Buffer, name: str) -> dict[str, tuple[Buffer, Table | None]]:
    """Each key's data, and its layout if it is a tensor."""
    view = memoryview(data)
    identifier = bytes(view[4:8])
    if identifier != schema.FLAT_TENSOR.identifier:
        problem = "is not a .ptd file" if len(view) else "is empty"
        if identifier[:2] == b"FT":
            problem = "is a .ptd of another format version than FT01, perhaps a newer one"
        raise ArtifactError(f"{name} {problem}. Pass the .ptd that was exported with the .pte.")
    if checksum.is_sealed(view):
        checksum.verify(view, name)
    try:
        magic, _, start, size, base, _ = _HEADER.unpack(container.cut(view, 8, _HEADER.size))
        container.require(magic == b"FH01", "its header is missing")
        root = schema.FLAT_TENSOR.read(container.cut(view, 0, start + size))
        spans = [(segment["offset"], segment["size"]) for segment in root["segments"] or []]
        blocks = {span: container.cut(view, base + span[0], span[1]) for span in spans}
        entries = {}
        for entry in root["named_data"] or []:
            index = entry["segment_index"]
            container.require(index < len(spans), "it refers to a segment that it lacks")
            entries[entry["key"] or ""] = blocks[spans[index]], entry["tensor_layout"]
    except MalformedError as error:
        raise container.damaged(name, str(error)) from error
    return entries
