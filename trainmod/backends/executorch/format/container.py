"""A `.pte` as its plans and the blocks of data that they refer to by index or by name."""

from __future__ import annotations

import bisect
import struct
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainmod.backends.executorch.format import schema
from trainmod.errors import ArtifactError
from trainmod.io import atomic, checksum
from trainmod.io.checksum import Buffer
from trainmod.io.flatbuffer import MalformedError, Table

_HEADER = struct.Struct("<4sIQQQ")
_SEGMENT_ALIGNMENT = 128
# XNNPACK may read this far past the end of a tensor.
OVERREAD = 64


@dataclass
class Pte:
    """Blocks are bytes or flat views of bytes. One object in two places is stored once."""

    plans: list[Table] = field(default_factory=list)
    # By a tensor's data_buffer_idx, where 0 means none: if its memory is planned, its first values
    # are in `mutable`; if not, it is in `constants`.
    constants: list[Buffer] = field(default_factory=lambda: [b""])
    mutable: list[Buffer] = field(default_factory=lambda: [b""])
    # By a delegate's processed.index.
    payloads: list[Buffer] = field(default_factory=list)
    named: dict[str, Buffer] = field(default_factory=dict)

    def plan(self, name: str) -> Table | None:
        return next((plan for plan in self.plans if plan["name"] == name), None)


class Segments:
    """The part of a file after its flatbuffer, as it is laid out."""

    def __init__(self) -> None:
        self.pieces: list[Buffer] = []
        self.size = 0
        self.table: list[Table] = []
        self._offsets: dict[int, int] = {}

    def _append(self, block: Buffer, alignment: int) -> int:
        padding = -self.size % alignment
        self.pieces += [bytes(padding), block]
        self._offsets[id(block)] = start = self.size + padding
        self.size = start + len(block)
        return start

    def add(self, block: Buffer) -> int:
        """The index of a segment that holds `block`."""
        if id(block) not in self._offsets:
            self._append(block, _SEGMENT_ALIGNMENT)
        self.table.append({"offset": self._offsets[id(block)], "size": len(block)})
        return len(self.table) - 1

    def add_several(self, blocks: list[Buffer]) -> Table:
        start = self._append(b"", _SEGMENT_ALIGNMENT)
        offsets = [self._append(block, 16) - start for block in blocks]
        self.table.append({"offset": start, "size": self.size - start})
        return {"segment_index": len(self.table) - 1, "offsets": offsets}

    def after(self, head: bytearray) -> tuple[int, list[Buffer]]:
        """Where the segments start when they follow `head`, and the whole file's pieces."""
        padding = -len(head) % _SEGMENT_ALIGNMENT
        return len(head) + padding, [head, bytes(padding), *self.pieces, bytes(OVERREAD)]


def padded(pte: Pte) -> Pte:
    """`pte` with room after its last constant, so that the runtime can map its constants."""
    return replace(pte, constants=[*pte.constants, bytes(OVERREAD)])


def as_bytes(pte: Pte) -> bytes:
    return b"".join(pieces(pte))


def save(path: Path, pte: Pte) -> None:
    """Write `pte` with a seal, whole or not at all."""
    with atomic.staged(path) as temporary:
        checksum.write_sealed(temporary, pieces(pte))


def pieces(pte: Pte) -> list[Buffer]:
    """The file's bytes, in pieces that share the blocks' memory."""
    segments = Segments()
    for payload in pte.payloads:
        segments.add(payload)
    root = {
        "version": 0,
        "execution_plan": pte.plans,
        "constant_buffer": [],
        "backend_delegate_data": [],
        "constant_segment": segments.add_several(pte.constants),
        "mutable_data_segments": [segments.add_several(pte.mutable)] if pte.mutable[1:] else None,
        "named_data": [
            {"key": key, "segment_index": segments.add(block)} for key, block in pte.named.items()
        ],
        "segments": segments.table,
    }
    head = schema.PROGRAM.write(root, header_size=_HEADER.size)
    base, whole = segments.after(head)
    _HEADER.pack_into(head, 8, b"eh00", _HEADER.size, len(head), base, segments.size)
    return whole


def read(data: Buffer, name: str, *, plans: bool = True) -> Pte:
    """The file `name`, whose blocks are views of `data`. Without `plans`, only named data."""
    view = memoryview(data)
    identifier = bytes(view[4:8])
    if identifier != schema.PROGRAM.identifier:
        if identifier[:2] != b"ET" or not identifier[2:].isdigit():
            raise ArtifactError(f"{name} is not a .pte file. Pass an ExecuTorch program.")
        age = "newer" if identifier > schema.PROGRAM.identifier else "older"
        raise ArtifactError(
            f"{name} has ExecuTorch's format version {identifier.decode()}, {age} than the ET12 "
            "that this trainmod reads. Upgrade trainmod, or export the model again with this one."
        )
    try:
        return _read(view, plans)
    except MalformedError as error:
        raise damaged(name, str(error)) from error


def damaged(name: str, problem: str) -> ArtifactError:
    return ArtifactError(
        f"{name} is truncated or damaged: {problem}. Copy it again, or export the model again."
    )


def require(condition: object, problem: str) -> None:
    if not condition:
        raise MalformedError(problem)


def cut(view: memoryview, start: int, size: int) -> memoryview:
    require(start + size <= len(view), "it claims more data than it holds")
    return view[start : start + size]


def _read(view: memoryview, with_plans: bool) -> Pte:
    require(len(view) >= 64, "it is shorter than a header")
    magic, _, size, base, _ = _HEADER.unpack_from(view, 8)
    if magic != b"eh00":
        size, base = len(view), 0
    root = schema.PROGRAM.read(cut(view, 0, size), skip=() if with_plans else ("execution_plan",))
    table = root["segments"] or []
    # A named segment may be one of the constants, and must then stay one object with it.
    spans = {(s["offset"], s["size"]): cut(view, base + s["offset"], s["size"]) for s in table}

    def segment(index: int) -> memoryview:
        require(index < len(table), "it refers to a segment that it lacks")
        return spans[table[index]["offset"], table[index]["size"]]

    named = root["named_data"] or []
    pte = Pte(named={entry["key"] or "": segment(entry["segment_index"]) for entry in named})
    if not with_plans:
        return pte
    shared = {table[e["segment_index"]]["offset"]: segment(e["segment_index"]) for e in named}

    def several(group: Table | None) -> list[Buffer]:
        if group is None or len(group["offsets"] or ()) < 2:
            return [b""]
        whole, start = segment(group["segment_index"]), table[group["segment_index"]]["offset"]
        ends = [*sorted(set(group["offsets"])), len(whole)]
        require(ends[-2] <= len(whole), "it claims more data than it holds")
        blocks: list[Buffer] = [b""]
        for offset in group["offsets"][1:]:
            end = ends[bisect.bisect_left(ends, offset) + 1]
            blocks.append(shared.get(start + offset) or whole[offset:end])
        return blocks

    pte.constants = several(root["constant_segment"])
    if len(pte.constants) == 1:  # before ExecuTorch 0.7 they could be in the flatbuffer
        pte.constants += [entry["data"] or b"" for entry in (root["constant_buffer"] or [])[1:]]
    if root["mutable_data_segments"]:
        pte.mutable = several(root["mutable_data_segments"][0])
    pte.plans = root["execution_plan"] or []
    inline = root["backend_delegate_data"] or []
    for plan in pte.plans:
        _check_plan(plan, pte)
        for delegate in plan["delegates"]:
            require(delegate["processed"], "a delegate has no data")
            index = delegate["processed"]["index"]
            if delegate["processed"]["location"] == schema.IN_SEGMENT:
                pte.payloads.append(segment(index))
            else:
                require(index < len(inline) and inline[index]["data"], "a delegate has no data")
                pte.payloads.append(inline[index]["data"])
            delegate["processed"] = {"location": schema.IN_SEGMENT, "index": len(pte.payloads) - 1}
    _check_arenas(pte.plans)
    return pte


def _check_plan(plan: Table, pte: Pte) -> None:
    """Refuse a plan whose indices or tensors reach outside what the file holds."""
    lists = ("name", "values", "inputs", "outputs", "chains", "delegates", "non_const_buffer_sizes")
    require(all(plan[key] is not None for key in lists), "a method is incomplete")
    require(all(value["val"] for value in plan["values"]), "a method has an empty value")
    count, arenas = len(plan["values"]), plan["non_const_buffer_sizes"]
    require(
        all(0 <= index < count for index in (*plan["inputs"], *plan["outputs"])),
        "a method refers to a value that it lacks",
    )
    for tensor in schema.tensors(plan):
        sizes, order = tensor["sizes"], tensor["dim_order"]
        require(
            sizes is not None
            and len(sizes) <= 16
            and min(sizes, default=0) >= 0
            and sorted(order or ()) == list(range(len(sizes))),
            "a tensor has an impossible shape",
        )
        size, place = schema.nbytes(tensor), schema.place_of(tensor)
        index = tensor["data_buffer_idx"]
        if place is not None:
            arena, offset = place
            require(
                0 < arena < len(arenas) and offset + size <= arenas[arena],
                "a tensor lies outside its method's memory",
            )
        if index and not schema.is_external(tensor):
            blocks = pte.constants if place is None else pte.mutable
            require(
                index < len(blocks) and size <= len(blocks[index]),
                "it claims more data than it holds",
            )


def _check_arenas(plans: list[Table]) -> None:
    """The runtime would allocate and fill whatever a damaged size says."""
    used = sum(schema.nbytes(t) for plan in plans for t in schema.tensors(plan))
    sizes = [size for plan in plans for size in plan["non_const_buffer_sizes"][1:]]
    require(
        all(0 <= size < 2 * used + 2**26 for size in sizes),
        "a method asks for far more memory than it uses",
    )
