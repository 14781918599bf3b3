"""Reading and writing ONNX models with their weights kept out of protobuf, which would copy them.

A file of ours has the format's version as a metadata entry near its start, and a seal at its end.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from trainmod.arrays import ALIGNMENT, Array
from trainmod.backends.onnxruntime.format import edit
from trainmod.backends.onnxruntime.format.proto import (
    DecodeError,
    GraphProto,
    ModelProto,
    TensorProto,
)
from trainmod.errors import ArtifactError
from trainmod.io import checksum, kinds
from trainmod.io.blob import Blob
from trainmod.module import manifest

Message = TypeVar("Message", ModelProto, TensorProto)

VERSION = 1
VERSION_KEY = "trainmod.version"
MANIFEST_KEY = "trainmod.manifest"
# In each graph of a folder: a hash of the manifest, which ties the files of one export together.
FOLDER_KEY = "trainmod.folder"
# Protobuf reads no message of 2 GiB or more.
INLINE_LIMIT = 2_000_000_000

# Field numbers, from onnx.proto.
_GRAPH, _METADATA = 7, 14  # of ModelProto
_INITIALIZER = 5  # of GraphProto
_RAW_DATA, _DOC_STRING = 9, 12  # of TensorProto
# How a field's value is encoded: the low three bits of its tag.
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_HEADER = 6  # bytes that `_header` takes
_ALIGN_ABOVE = 1024


def raw(array: Array) -> Array:
    """An array's values in C order, as bytes."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def pieces(model: ModelProto, tensors: Mapping[str, Array], *, mark: bool = False) -> list[Any]:
    """Buffers that join into `model` with `tensors` as more initializers, large ones aligned."""
    head = ModelProto(ir_version=model.ir_version)
    if mark:
        head.metadata_props.add(key=VERSION_KEY, value=str(VERSION))
    rest = ModelProto()
    for field, value in model.ListFields():
        if field.name not in ("graph", "ir_version"):
            rest.MergeFrom(ModelProto(**{field.name: value}))
    start = head.SerializeToString() + rest.SerializeToString()
    graph: list[Any] = [model.graph.SerializeToString()]
    position = len(start) + _HEADER + len(graph[0])
    for name, array in tensors.items():
        prefix = edit.tensor_header(name, array).SerializeToString()
        if array.nbytes > _ALIGN_ABOVE:
            padding = -(position + len(prefix) + 3 * _HEADER) % ALIGNMENT
            prefix += _header(_DOC_STRING, padding) + b" " * padding
        prefix += _header(_RAW_DATA, array.nbytes)
        graph += [_header(_INITIALIZER, len(prefix) + array.nbytes) + prefix, raw(array)]
        position += _HEADER + len(prefix) + array.nbytes
    return [start + _header(_GRAPH, position - len(start) - _HEADER), *graph]


def _header(field: int, size: int) -> bytes:
    """A field's tag and length. The length is always five bytes, so offsets are known ahead."""
    length = [size >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)] + [size >> 28]
    return bytes([field << 3 | _DELIMITED, *length])


def write(path: Path, model: ModelProto, tensors: Mapping[str, Array], *, seal: bool) -> None:
    """Write `model` with `tensors` as initializers, in a second file if they are too large."""
    if model.ByteSize() + sum(a.nbytes + 256 for a in tensors.values()) > INLINE_LIMIT:
        large = {name: array for name, array in tensors.items() if array.nbytes > _ALIGN_ABOVE}
        tensors = {name: array for name, array in tensors.items() if name not in large}
        model = _with_external_data(path, model, large)
    if seal:
        checksum.write_sealed(path, pieces(model, tensors, mark=True))
    else:
        with open(path, "wb") as file:
            file.writelines(pieces(model, tensors))


def _with_external_data(path: Path, model: ModelProto, tensors: Mapping[str, Array]) -> ModelProto:
    data: list[Any] = []
    offsets, position = {}, 0
    for name, array in tensors.items():
        padding = -array.nbytes % ALIGNMENT
        data += [raw(array), bytes(padding)]
        offsets[name] = position
        position += array.nbytes + padding
    unnamed = path.with_name(path.name + ".data")
    location = path.name + _data_suffix(checksum.write_sealed(unnamed, data))
    unnamed.replace(path.with_name(location))
    result = ModelProto()
    result.CopyFrom(model)
    for name, array in tensors.items():
        proto = edit.tensor_header(name, array)
        proto.data_location = TensorProto.EXTERNAL
        proto.external_data.add(key="location", value=location)
        proto.external_data.add(key="offset", value=str(offsets[name]))
        proto.external_data.add(key="length", value=str(array.nbytes))
        result.graph.initializer.append(proto)
    return result


def _data_suffix(seal: bytes) -> str:
    """New contents get a new name, so that a save can switch to them by replacing one file."""
    crc, size = seal.decode().split(":")[-2:]
    return f".{crc}{size[-8:]}.data"


def check(blob: Blob) -> dict[str, str]:
    """Check a model's version and checksum if it has them, and return its `trainmod.` metadata."""
    if blob.is_sealed:
        blob.verify()
    elif (kind := kinds.kind_of(blob.data[: kinds.HEAD_SIZE])) is not None:
        raise ArtifactError(f"{blob.name} must be an ONNX model, but it is {kind}.")
    metadata = {}
    for field, start, value, end in _fields(blob, 0, len(blob.data)):
        if field == _METADATA and b"trainmod." in blob.data[value : min(end, value + 32)]:
            manifest.check_size(end - value, blob.name)
            for entry in _parse(ModelProto, blob.data[start:end], blob).metadata_props:
                metadata[str(entry.key)] = str(entry.value)
    if metadata:
        version = metadata.get(VERSION_KEY, "")
        known = version.isdecimal() and len(version) < 10
        manifest.check_version(int(version) if known else None, VERSION, blob.name)
        blob.verify()
    return metadata


def read(blob: Blob) -> tuple[ModelProto, dict[str, Array], list[Blob]]:
    """A model of ours without its initializers, views of those, and the files that hold them."""
    data = blob.data
    outer, inner, tensors = [], [], {}
    external: dict[str, Blob] = {}
    for field, start, value, end in _fields(blob, 0, len(data)):
        if field != _GRAPH:
            outer.append(data[start:end])
            continue
        run = value
        for part, part_start, part_value, part_end in _fields(blob, value, end):
            if part == _INITIALIZER:
                inner.append(data[run:part_start])
                run = part_end
                name, array = _read_tensor(blob, part_value, part_end, external)
                tensors[name] = array
        inner.append(data[run:end])
    graph = [_header(_GRAPH, sum(map(len, inner))), *inner]
    model = _parse(ModelProto, b"".join(outer + graph), blob)
    _drop_stamps(model)
    return model, tensors, [blob, *external.values()]


def _read_tensor(blob: Blob, first: int, last: int, external: dict[str, Blob]) -> tuple[str, Array]:
    header, offset, size = [], first, 0
    for field, start, value, end in _fields(blob, first, last):
        if field == _RAW_DATA:
            offset, size = value, end - value
        else:
            header.append(blob.data[start:end])
    proto = _parse(TensorProto, b"".join(header), blob)
    dtype = edit.dtype_of(proto.data_type, proto.name, blob.name)
    if proto.data_location == TensorProto.EXTERNAL:
        location, blob, offset, size = _locate(proto, blob, external)
        blob.verify()
        if not location.endswith(_data_suffix(blob.data[-checksum.SEAL_SIZE :])):
            raise blob.damaged("it is the external data of another model")
    return proto.name, blob.array(offset, proto.dims, dtype, proto.name, size)


def _locate(proto: TensorProto, model: Blob, opened: dict[str, Blob]) -> tuple[str, Blob, int, int]:
    entries = {entry.key: entry.value for entry in proto.external_data}
    location = str(entries.get("location", ""))
    if location not in opened:
        opened[location] = model.beside(location)
    blob = opened[location]
    try:
        offset = int(entries.get("offset", 0))
        size = int(entries.get("length", len(blob.data) - offset))
    except ValueError:
        raise model.damaged(f"{proto.name!r} has no valid place in its external data") from None
    if not 0 <= offset <= offset + size <= len(blob.data):
        raise blob.damaged(f"{proto.name!r} claims more external data than the file holds")
    return location, blob, offset, size


def read_whole(blob: Blob) -> ModelProto:
    """A model whose weights are elsewhere, with any external data that it has taken in."""
    if len(blob.data) >= 2**31:
        raise blob.damaged("it is larger than any ONNX model can be")
    model = _parse(ModelProto, blob.data[:], blob)
    if not model.graph.node or not model.opset_import or model.ir_version < 3:
        raise blob.damaged("it does not hold a whole ONNX model")
    if not _names_are_text(model.graph):
        raise blob.damaged("a name in it is not text")
    _drop_stamps(model)
    opened: dict[str, Blob] = {}
    for proto in _tensors(model):
        if proto.data_location == TensorProto.EXTERNAL:
            _, data, offset, size = _locate(proto, blob, opened)
            proto.raw_data = data.data[offset : offset + size]
            proto.ClearField("external_data")
            proto.ClearField("data_location")
    return model


def _names_are_text(graph: GraphProto) -> bool:
    """Protobuf hands back a name that is not UTF-8 as bytes."""
    names: list[object] = [graph.name, *(entry.name for entry in graph.initializer)]
    for node in edit.all_nodes(graph.node):
        names += (node.domain, *node.input, *node.output)
    for info in (*graph.input, *graph.output, *graph.value_info):
        names += (info.name, *(dim.dim_param for dim in info.type.tensor_type.shape.dim))
    return bytes not in map(type, names)


def _tensors(model: ModelProto) -> Iterator[TensorProto]:
    graphs: list[GraphProto] = [model.graph]
    nodes = [*model.graph.node, *(node for body in model.functions for node in body.node)]
    for node in edit.all_nodes(nodes):
        for entry in node.attribute:
            if entry.HasField("t"):
                yield entry.t
            elif entry.HasField("g"):
                graphs.append(entry.g)
            elif entry.HasField("sparse_tensor"):
                yield from (entry.sparse_tensor.values, entry.sparse_tensor.indices)
    for graph in graphs:
        yield from graph.initializer


def _drop_stamps(model: ModelProto) -> None:
    """Remove what the next write adds again."""
    for index in reversed(range(len(model.metadata_props))):
        if model.metadata_props[index].key in (VERSION_KEY, checksum.KEY):
            del model.metadata_props[index]


def _parse(kind: type[Message], data: bytes, blob: Blob) -> Message:
    try:
        message: Message = kind.FromString(data)
    except DecodeError as error:
        raise blob.damaged("it does not parse as an ONNX model") from error
    return message


def _fields(blob: Blob, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each length-delimited field's number, start, value's start and end; others are number 0."""
    data = blob.data

    def varint(position: int) -> tuple[int, int]:
        value = 0
        for shift, byte in enumerate(data[position : min(position + 10, end)]):
            value |= (byte & 0x7F) << 7 * shift
            if byte < 0x80:
                return value, position + shift + 1
        raise blob.damaged("it does not parse as an ONNX model")

    while position < end:
        start = position
        tag, position = varint(position)
        field, encoding = tag >> 3, tag & 7
        if field and encoding in (_VARINT, _DELIMITED):
            value, position = varint(position)
            size = value if encoding == _DELIMITED else 0
        elif field and encoding in (_FIXED64, _FIXED32):
            size = 8 if encoding == _FIXED64 else 4
        else:
            raise blob.damaged("it does not parse as an ONNX model")
        if size > end - position:
            raise blob.damaged(f"it claims {size} bytes of data where it holds {end - position}")
        number = field if encoding == _DELIMITED else 0
        yield number, start, position, position + size
        position += size
