"""ONNX Runtime's training checkpoint. The fields are those of ort_training_checkpoint.fbs."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainmod.arrays import ALIGNMENT, Array
from trainmod.backends.onnxruntime.format import edit
from trainmod.backends.onnxruntime.format.wire import raw
from trainmod.errors import ArtifactError
from trainmod.io import checksum
from trainmod.io.blob import Blob
from trainmod.io.flatbuffer import MalformedError, Schema, Table
from trainmod.module.manifest import check_version

VERSION = 2
# A flatbuffer's offsets reach 2 GiB. Past this, tensors go to "<checkpoint>.data".
INLINE_LIMIT = 2_000_000_000

_SCHEMA = Schema(
    "Checkpoint",
    b"ODTC",
    {
        "Checkpoint": "version:int module:Module groups:[Group] properties:Properties",
        "Module": "trained:[Tensor] frozen:[Tensor] is_nominal:bool has_external_data:bool",
        "Tensor": """name:string doc:string dims:[long] type:int data:span strings:[string]
            external_offset:long""",
        "Group": "name:string step:long lr:float weights:[Moments]",
        "Moments": "name:string moments:[Tensor]",
        "Properties": "ints:[Int] floats:[Float] strings:[String]",
        "Int": "name:string value:long",
        "Float": "name:string value:float",
        "String": "name:string value:string",
    },
    {},
)
_PROPERTY_TYPES = {"ints": int, "floats": float, "strings": str}
# Nothing points to these bytes, so they go when upstream tools rewrite the file, as the seal does.
_MARK = b"trainmod"


@dataclass(frozen=True)
class OptimizerState:
    step: int
    lr: float
    # "momentum0" or "momentum1" -> FQN -> values.
    moments: dict[str, dict[str, Array]]


@dataclass(frozen=True)
class OrtCheckpoint:
    trained: dict[str, Array]
    frozen: dict[str, Array]
    optimizer: OptimizerState | None = None
    properties: dict[str, int | float | str] = field(default_factory=dict)


def write(checkpoint: OrtCheckpoint, path: Path) -> None:
    state = checkpoint.optimizer
    tables = [checkpoint.trained, checkpoint.frozen, *(state.moments.values() if state else ())]
    external = sum(a.nbytes + 256 for table in tables for a in table.values()) > INLINE_LIMIT
    outside: list[Any] = []

    def tensor(name: str, array: Array) -> Table:
        header = {"name": name, "doc": "", "dims": array.shape, "type": edit.type_code(array.dtype)}
        if not external or array.nbytes <= 1024:
            return header | {"data": raw(array)}
        offset = sum(map(len, outside))
        outside.extend([raw(array), bytes(-array.nbytes % ALIGNMENT)])
        return header | {"external_offset": offset}

    module = {
        "trained": [tensor(*entry) for entry in checkpoint.trained.items()],
        "frozen": [tensor(*entry) for entry in checkpoint.frozen.items()],
        "has_external_data": external,
    }
    groups = []
    if state is not None:
        weights = [
            {"name": fqn, "moments": [tensor(k, table[fqn]) for k, table in state.moments.items()]}
            for fqn in next(iter(state.moments.values()), {})
        ]
        groups.append({"name": "group0", "step": state.step, "lr": state.lr, "weights": weights})
    items = checkpoint.properties.items()
    properties = {
        key: [{"name": name, "value": value} for name, value in items if isinstance(value, kind)]
        for key, kind in _PROPERTY_TYPES.items()
    }
    root = {"version": VERSION, "module": module, "groups": groups, "properties": properties}
    checksum.write_sealed(path, _SCHEMA.pieces(root, header=_MARK))
    if external:
        checksum.write_sealed(path.with_name(path.name + ".data"), outside)


def read(blob: Blob) -> tuple[OrtCheckpoint, list[Blob]]:
    """The checkpoint, whose arrays are views, and the files that they are views of."""
    ours = blob.data[8:16] == _MARK or blob.is_sealed
    if ours:
        blob.verify()
    if blob.data[4:8] != _SCHEMA.identifier:
        raise blob.damaged("it is not an ONNX Runtime training checkpoint")
    try:
        header = _SCHEMA.read(blob.data, skip=("module", "groups", "properties"))
        check_version(header["version"], VERSION, blob.name)
        root = _SCHEMA.read(blob.data)
    except MalformedError as error:
        raise blob.damaged(str(error)) from None
    module = root["module"]
    if module is None:
        raise blob.damaged("it holds no weights")
    if module["is_nominal"]:
        raise ArtifactError(
            f"{blob.name} is a nominal checkpoint, which names the weights but holds no values. "
            "Use the full checkpoint, which generate_artifacts writes beside it."
        )
    blobs = [blob]
    if module["has_external_data"]:
        blobs.append(blob.beside((blob.path.name if blob.path else "checkpoint") + ".data"))
        if ours:
            blobs[1].verify()

    def tensors(tables: list[Table] | None) -> dict[str, Array]:
        found = dict(_tensor(table, blobs) for table in tables or ())
        if len(found) < len(tables or ()):
            raise blob.damaged("two of its tensors have one name")
        return found

    trained, frozen = tensors(module["trained"]), tensors(module["frozen"])
    claimed = sum(array.nbytes for array in (*trained.values(), *frozen.values()))
    if claimed > sum(len(part.data) for part in blobs):
        raise blob.damaged("it claims more data than it holds")
    optimizer = None
    if root["groups"]:
        group = root["groups"][0]
        moments: dict[str, dict[str, Array]] = {}
        for weight in group["weights"] or ():
            fqn = weight["name"]
            for kind, values in tensors(weight["moments"]).items():
                if fqn not in trained or values.shape != trained[fqn].shape:
                    raise blob.damaged(f"its optimizer state for {fqn!r} fits no trained weight")
                moments.setdefault(kind, {})[fqn] = values
        optimizer = OptimizerState(group["step"], group["lr"], moments)
    properties = {
        entry["name"] or "": entry["value"] or kind()
        for key, kind in _PROPERTY_TYPES.items()
        for entry in (root["properties"] or {}).get(key) or ()
    }
    return OrtCheckpoint(trained, frozen, optimizer, properties), blobs


def _tensor(table: Table, blobs: list[Blob]) -> tuple[str, Array]:
    name, shape = table["name"] or "", tuple(table["dims"] or ())
    dtype = edit.dtype_of(table["type"], name, blobs[0].name)
    if table["data"] is None and len(blobs) > 1:
        return name, blobs[1].array(table["external_offset"], shape, dtype, name)
    start, size = table["data"] or (0, 0)
    return name, blobs[0].array(start, shape, dtype, name, size)
