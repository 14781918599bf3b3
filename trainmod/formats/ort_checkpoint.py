"""ONNX Runtime's training checkpoint. Field numbers are those of ort_training_checkpoint.fbs."""

from __future__ import annotations

import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainmod.arrays import ALIGNMENT, Array
from trainmod.errors import ArtifactError
from trainmod.formats import checksum, flatbuffer
from trainmod.formats import onnx_edit as edit
from trainmod.formats.blob import Blob
from trainmod.formats.flatbuffer import Scalar, Table, Vector
from trainmod.formats.manifest import check_version
from trainmod.formats.onnx_wire import raw

VERSION = 2
# A flatbuffer's offsets reach 2 GiB. Past this, tensors go to "<checkpoint>.data".
INLINE_LIMIT = 2_000_000_000

_IDENTIFIER = b"ODTC"
# Nothing points to these bytes, so they go when upstream tools rewrite the file, as the seal does.
_MARK = b"trainmod"


@dataclass(frozen=True)
class OptimizerState:
    step: int
    lr: float
    # "momentum0" or "momentum1" -> FQN -> values.
    moments: dict[str, dict[str, Array]]


@dataclass(frozen=True)
class Checkpoint:
    trained: dict[str, Array]
    frozen: dict[str, Array]
    optimizer: OptimizerState | None = None
    properties: dict[str, int | float | str] = field(default_factory=dict)


def write(checkpoint: Checkpoint, path: Path) -> None:
    state = checkpoint.optimizer
    tables = [checkpoint.trained, checkpoint.frozen, *(state.moments.values() if state else ())]
    external = sum(a.nbytes + 256 for table in tables for a in table.values()) > INLINE_LIMIT
    outside: list[Any] = []

    def tensor(name: str, array: Array) -> tuple[Any, ...]:
        dims = Vector(array.ndim, struct.pack(f"<{array.ndim}q", *array.shape))
        header = (name, "", dims, Scalar("i", edit.type_code(array.dtype)))
        if not external or array.nbytes <= 1024:
            return (*header, Vector(array.nbytes, raw(array)))
        offset = sum(map(len, outside))
        outside.extend([raw(array), bytes(-array.nbytes % ALIGNMENT)])
        return (*header, None, None, Scalar("q", offset))

    module = (
        [tensor(*entry) for entry in checkpoint.trained.items()],
        [tensor(*entry) for entry in checkpoint.frozen.items()],
        None,
        Scalar("?", external),
    )
    groups = []
    if state is not None:
        weights = [
            (fqn, [tensor(kind, table[fqn]) for kind, table in state.moments.items()])
            for fqn in next(iter(state.moments.values()), {})
        ]
        groups.append(("group0", Scalar("q", state.step), Scalar("f", state.lr), weights))
    items = checkpoint.properties.items()
    properties = (
        [(name, Scalar("q", value)) for name, value in items if isinstance(value, int)],
        [(name, Scalar("f", value)) for name, value in items if isinstance(value, float)],
        [(name, value) for name, value in items if isinstance(value, str)],
    )
    root = (Scalar("i", VERSION), module, groups, properties)
    checksum.write_sealed(path, flatbuffer.build(root, _IDENTIFIER + _MARK))
    if external:
        checksum.write_sealed(path.with_name(path.name + ".data"), outside)


def read(blob: Blob) -> tuple[Checkpoint, list[Blob]]:
    """The checkpoint, whose arrays are views, and the files that they are views of."""
    ours = blob.data[8:16] == _MARK or blob.is_sealed
    if ours:
        blob.verify()
    if blob.data[4:8] != _IDENTIFIER:
        raise blob.damaged("it is not an ONNX Runtime training checkpoint")
    root = Table(blob)
    check_version(root.scalar(0, "i"), VERSION, blob.name)
    module = root.table(1)
    if module is None:
        raise blob.damaged("it holds no weights")
    if module.scalar(2, "?"):
        raise ArtifactError(
            f"{blob.name} is a nominal checkpoint, which names the weights but holds no values. "
            "Use the full checkpoint."
        )
    blobs = [blob]
    if module.scalar(3, "?"):
        blobs.append(blob.beside((blob.path.name if blob.path else "checkpoint") + ".data"))
        if ours:
            blobs[1].verify()

    def tensors(tables: list[Table]) -> dict[str, Array]:
        found = dict(_tensor(table, blobs) for table in tables)
        if len(found) < len(tables):
            raise blob.damaged("two of its tensors have one name")
        return found

    trained, frozen = tensors(module.tables(0)), tensors(module.tables(1))
    if sum(a.nbytes for a in (*trained.values(), *frozen.values())) > sum(
        len(part.data) for part in blobs
    ):
        raise blob.damaged("it claims more data than it holds")
    optimizer = None
    for group in root.tables(2)[:1]:
        moments: dict[str, dict[str, Array]] = {}
        for weight in group.tables(3):
            fqn = weight.text(0)
            for kind, values in tensors(weight.tables(1)).items():
                if fqn not in trained or values.shape != trained[fqn].shape:
                    raise blob.damaged(f"its optimizer state for {fqn!r} fits no trained weight")
                moments.setdefault(kind, {})[fqn] = values
        optimizer = OptimizerState(group.scalar(1, "q"), group.scalar(2, "f"), moments)
    properties: dict[str, int | float | str] = {}
    if (bag := root.table(3)) is not None:
        properties |= {entry.text(0): entry.scalar(1, "q") for entry in bag.tables(0)}
        properties |= {entry.text(0): entry.scalar(1, "f", 0.0) for entry in bag.tables(1)}
        properties |= {entry.text(0): entry.text(1) for entry in bag.tables(2)}
    return Checkpoint(trained, frozen, optimizer, properties), blobs


def _tensor(table: Table, blobs: list[Blob]) -> tuple[str, Array]:
    name, shape = table.text(0), table.integers(2)
    dtype = edit.dtype_of(table.scalar(3, "i"), name, blobs[0].name)
    offset = table.scalar(6, "q", -1)
    if offset >= 0 and len(blobs) > 1:
        return name, blobs[1].array(offset, shape, dtype, name)
    start, size = table.vector(4, 1)
    return name, blobs[0].array(start, shape, dtype, name, size)
