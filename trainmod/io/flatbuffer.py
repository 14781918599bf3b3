"""Whole FlatBuffers to and from plain Python data, driven by a schema. Reading checks every bound.

A table is a dict, a union a (member's name, table) pair, and a vector a sequence; `bytes` is a
vector of ubyte that is read without a copy. So is `span`, which reads as its (offset, length) and
is written without a copy too. An absent scalar reads as zero, and anything else as None.

The `flatbuffers` package checks no bounds when it reads, and copies every tensor when it writes.
"""

from __future__ import annotations

import struct
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from trainmod.arrays import ALIGNMENT

Table: TypeAlias = dict[str, Any]

_SCALARS = {
    **{"bool": "?", "byte": "b", "ubyte": "B", "short": "h", "int": "i", "uint": "I"},
    **{"long": "q", "ulong": "Q", "float": "f", "double": "d"},
}
_UINT = struct.Struct("<I")


class MalformedError(ValueError):
    """The bytes are not a flatbuffer of this schema."""


class _Field(NamedTuple):
    name: str
    type: str
    # Its place in the vtable. A union's tag has the place before.
    slot: int


class _Layout(NamedTuple):
    """How a table with a given set of fields is written."""

    vtable: bytes
    packer: struct.Struct
    alignment: int
    # In the packer's order: "scalar", "tag" or "offset", then the field's name and type.
    parts: tuple[tuple[str, str, str], ...]
    children: tuple[tuple[str, str, int], ...]


class Schema:
    """`tables` lists each table's fields in order, as "name:type"; `unions` each one's members.

    A member is a table's name, or "Member:Table". No table may contain itself.
    """

    def __init__(
        self, root: str, identifier: bytes, tables: Mapping[str, str], unions: Mapping[str, str]
    ) -> None:
        self.root = root
        self.identifier = identifier
        self.members = {
            name: [(entry.split(":")[0], entry.split(":")[-1]) for entry in text.split()]
            for name, text in unions.items()
        }
        self.tags = {
            name: {member: tag for tag, (member, _) in enumerate(members, 1)}
            for name, members in self.members.items()
        }
        self.fields: dict[str, list[_Field]] = {}
        for name, text in tables.items():
            fields, slot = self.fields.setdefault(name, []), -1
            for entry in text.split():
                field, kind = entry.split(":")
                slot += 2 if kind in unions else 1
                fields.append(_Field(field, kind, slot))
        self._layouts: dict[tuple[Any, ...], _Layout] = {}

    def read(self, data: Any, *, skip: Collection[str] = ()) -> Table:
        """The root table, without its fields in `skip`."""
        reader = _Reader(self, memoryview(data))
        try:
            return reader.table(self.root, reader.follow(0), skip)
        except (struct.error, IndexError, UnicodeDecodeError) as error:
            raise MalformedError("an offset or a name in it is not valid") from error

    def write(self, root: Table, *, header_size: int = 0) -> bytearray:
        """`root`, with `header_size` zeros after the identifier for the caller to fill."""
        return bytearray().join(self.pieces(root, header=bytes(header_size)))

    def pieces(self, root: Table, *, header: bytes = b"") -> list[Any]:
        """Buffers that join into the flatbuffer. The spans come last, aligned."""
        writer = _Writer(self, bytearray(bytes(4) + self.identifier + header))
        _UINT.pack_into(writer.out, 0, writer.table(self.root, root))
        pieces, end = [writer.out], len(writer.out)
        for place, data in writer.spans:
            padding = -(end + 4) % ALIGNMENT
            _UINT.pack_into(writer.out, place, end + padding - place)
            pieces += [bytearray(padding) + _UINT.pack(len(data)), data]
            end += padding + 4 + len(data)
        return pieces

    def layout(self, name: str, present: tuple[str, ...]) -> _Layout:
        if (name, present) not in self._layouts:
            self._layouts[name, present] = self._lay_out(name, present)
        return self._layouts[name, present]

    def _lay_out(self, name: str, present: tuple[str, ...]) -> _Layout:
        fields = {field.name: field for field in self.fields[name]}
        entries = []
        for field in map(fields.__getitem__, present):
            if field.type in _SCALARS:
                entries.append((_SCALARS[field.type], field.slot, "scalar", field))
            else:
                entries.append(("I", field.slot, "offset", field))
            if field.type in self.members:
                entries.append(("B", field.slot - 1, "tag", field))
        # Widest first, so that no field needs padding once the first is aligned.
        entries.sort(key=lambda entry: -struct.calcsize(entry[0]))
        places = [0] * max((entry[1] + 1 for entry in entries), default=0)
        codes, children = "<i", []
        for code, slot, role, field in entries:
            places[slot] = struct.calcsize(codes)
            if role == "offset":
                children.append((field.name, field.type, places[slot]))
            codes += code
        packer = struct.Struct(codes)
        return _Layout(
            vtable=struct.pack(f"<{len(places) + 2}H", 2 * len(places) + 4, packer.size, *places),
            packer=packer,
            alignment=8 if entries and struct.calcsize(entries[0][0]) == 8 else 4,
            parts=tuple((role, field.name, field.type) for _, _, role, field in entries),
            children=tuple(children),
        )


class _Writer:
    """Writes a parent before its children, since offsets must point forward."""

    def __init__(self, schema: Schema, out: bytearray) -> None:
        self.schema = schema
        self.out = out
        self.vtables: dict[bytes, int] = {}
        self.spans: list[tuple[int, Any]] = []

    def start(self, alignment: int) -> int:
        """Pad so that what follows a four-byte prefix is aligned, and give the prefix's place."""
        self.out += bytes((-4 - len(self.out)) % alignment)
        return len(self.out)

    def table(self, name: str, table: Table) -> int:
        out, schema = self.out, self.schema
        layout = schema.layout(name, tuple([key for key in table if table[key] is not None]))
        if layout.vtable not in self.vtables:
            self.vtables[layout.vtable] = self.start(2)
            out += layout.vtable
        start = self.start(layout.alignment)
        scalars = []
        for role, key, kind in layout.parts:
            if role == "scalar":
                scalars.append(table[key])
            elif role == "tag":
                member, _ = table[key]
                scalars.append(schema.tags[kind][member])
            else:
                scalars.append(0)  # an offset, which is filled in below
        out += layout.packer.pack(start - self.vtables[layout.vtable], *scalars)
        for key, kind, place in layout.children:
            if kind == "span":
                self.spans.append((start + place, table[key]))
            else:
                _UINT.pack_into(out, start + place, self.child(kind, table[key]) - start - place)
        return start

    def child(self, kind: str, value: Any) -> int:
        if kind[0] == "[":
            return self.vector(kind[1:-1], value)
        if kind in ("string", "bytes"):
            data = value.encode() if kind == "string" else bytes(value)
            start = self.start(4 if kind == "string" else 16)
            self.out += _UINT.pack(len(data)) + data + b"\0"
            return start
        if kind in self.schema.members:
            member, value = value
            kind = self.schema.members[kind][self.schema.tags[kind][member] - 1][1]
        return self.table(kind, value)

    def vector(self, kind: str, items: Sequence[Any]) -> int:
        count = len(items)
        if kind in _SCALARS:
            start = self.start(8 if _SCALARS[kind] in "qQd" else 4)
            self.out += struct.pack(f"<I{count}{_SCALARS[kind]}", count, *items)
            return start
        start = self.start(4)
        self.out += _UINT.pack(count) + bytes(4 * count)
        for place, item in zip(range(start + 4, len(self.out), 4), items, strict=True):
            _UINT.pack_into(self.out, place, self.child(kind, item) - place)
        return start


class _Reader:
    def __init__(self, schema: Schema, data: memoryview) -> None:
        self.schema = schema
        self.data = data
        self.vtables: dict[int, tuple[int, ...]] = {}
        # Offsets may share a target, so a small file could describe an endless amount.
        self.budget = 16 * len(data)

    def follow(self, place: int) -> int:
        offset: int = _UINT.unpack_from(self.data, place)[0]
        return place + offset

    def spend(self, amount: int) -> None:
        self.budget -= amount
        if self.budget < 0:
            raise MalformedError("it claims more data than it holds")

    def vtable(self, start: int) -> tuple[int, ...]:
        place = start - struct.unpack_from("<i", self.data, start)[0]
        if place not in self.vtables:
            size = struct.unpack_from("<H", self.data, place)[0] if place >= 0 else 0
            if size < 4:
                raise MalformedError("a table in it has no list of fields")
            self.spend(size)
            self.vtables[place] = struct.unpack_from(f"<{size // 2 - 2}H", self.data, place + 4)
        return self.vtables[place]

    def table(self, name: str, start: int, skip: Collection[str] = ()) -> Table:
        self.spend(8)
        places = self.vtable(start)
        table: Table = {}
        for key, kind, slot in self.schema.fields[name]:
            place = places[slot] if slot < len(places) and key not in skip else 0
            if kind in _SCALARS:
                code = "<" + _SCALARS[kind]
                table[key] = struct.unpack_from(code, self.data, start + place)[0] if place else 0
            elif not place:
                table[key] = None
            elif kind in self.schema.members:
                tag = self.data[start + places[slot - 1]] if places[slot - 1] else 0
                if not 0 < tag <= len(self.schema.members[kind]):
                    raise MalformedError(f"it has an entry of the unknown kind {tag}")
                member, kind = self.schema.members[kind][tag - 1]
                table[key] = member, self.table(kind, self.follow(start + place))
            else:
                table[key] = self.child(kind, self.follow(start + place))
        return table

    def child(self, kind: str, start: int) -> Any:
        if kind in self.schema.fields:
            return self.table(kind, start)
        item = kind[1:-1] if kind[0] == "[" else "ubyte"
        count = _UINT.unpack_from(self.data, start)[0]
        start += 4
        end = start + count * struct.calcsize(_SCALARS.get(item, "I"))
        if end > len(self.data):
            raise MalformedError("it claims more data than it holds")
        self.spend(end - start)
        if kind == "span":
            return start, count
        if kind == "bytes":
            return self.data[start:end]
        if kind == "string":
            return str(self.data[start:end], "utf-8")
        if item in _SCALARS:
            return struct.unpack_from(f"<{count}{_SCALARS[item]}", self.data, start)
        return [self.child(item, self.follow(place)) for place in range(start, end, 4)]
