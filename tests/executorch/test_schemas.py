"""Our flatbuffer schemas against the `.fbs` files that ExecuTorch ships. This needs no torch.

It reads the installed package's, and those of each wheel in the folder EXECUTORCH_WHEELS.
"""

import importlib.metadata
import os
import re
import zipfile
from pathlib import Path

import pytest

from trainmod.backends.executorch.format import schema, xnnpack
from trainmod.io.flatbuffer import Schema

FOLDER = os.environ.get("EXECUTORCH_WHEELS")
WHEELS = sorted(Path(FOLDER).glob("*.whl")) if FOLDER else []
SYNONYMS = {"int32": "int", "uint32": "uint", "int64": "long", "uint64": "ulong", "uint8": "ubyte"}

# We rewrite other tools' programs and .ptd files, so we must know every field of those. Of an
# XNNPACK graph we need only the fields that we write.
FORMATS = {
    "schema/program.fbs": (schema.PROGRAM, True),
    "extension/flat_tensor/serialize/flat_tensor.fbs": (schema.FLAT_TENSOR, True),
    "backends/xnnpack/serialization/schema.fbs": (xnnpack.SCHEMA, False),
    "backends/xnnpack/serialization/runtime_schema.fbs": (xnnpack.SCHEMA, False),
}
# Fields that older releases lack, and that we only pass on.
ADDED_LATER = {("DelegateCall", "scratch")}
# Our name for a field or a union's member -> theirs, where ours is not a part of theirs.
RENAMED = {
    "a": "input_id input1_id",
    "b": "input2_id filter_id",
    "c": "input3_id bias_id",
    "d": "input4_id",
    "e": "input5_id",
    "value": "value int_val bool_val double_val string_val xvalue_union padding_value",
    "data": "data storage",
    "low": "output_min",
    "high": "output_max",
    "bounds": "output_min_max",
    "before": "pre_paddings",
    "after": "post_paddings",
    "stride_h": "stride_height subsampling_height",
    "stride_w": "stride_width subsampling_width",
    "extra_h": "adjustment_height",
    "extra_w": "adjustment_width",
    "quantization": "quant_params",
    "constants": "constant_data",
    "inline_constants": "constant_buffer",
    "inline_sizes": "mem_buffer_sizes",
    "Mean": "XNNGlobalAvgPooling2d",
    "Rsqrt": "XNNReciprocalSquareRoot",
    "BatchMatMul": "XNNBatchMatrixMultiply",
    **{f"Concat{count}": f"XNNConcatenate{count}" for count in range(2, 6)},
}


class Theirs:
    def __init__(self, wheel, path):
        root = importlib.metadata.distribution("executorch").locate_file("")
        root = (zipfile.Path(wheel) if wheel else root) / "executorch"
        text = (root / path).read_text() + (root / "schema/scalar_type.fbs").read_text()
        text = re.sub(r"//.*|\(.*?\)|executorch_flatbuffer\.", "", text)
        self.root = re.search(r"root_type (\w+)", text)[1]
        self.identifier = re.search(r'file_identifier "(\w+)"', text)[1].encode()
        self.enums = {
            name: (kind, {key: int(code) for key, code in re.findall(r"(\w+)\s*=\s*(\d+)", body)})
            for name, kind, body in re.findall(r"enum (\w+)\s*:\s*(\w+)\s*{(.*?)}", text, re.S)
        }
        self.tables = {
            name: re.findall(r"(\w+)\s*:\s*([\w\[\]]+)\s*(?:=\s*(\w+))?\s*;", body)
            for name, body in re.findall(r"table (\w+)\s*{(.*?)}", text, re.S)
        }
        self.unions = {
            name: re.findall(r"(\w+)(?:\s*:\s*(\w+))?", body)
            for name, body in re.findall(r"union (\w+)\s*{(.*?)}", text, re.S)
        }


def same_name(mine, their):
    return their in RENAMED[mine].split() if mine in RENAMED else mine in their


def differences(ours, theirs, mine, their, whole):
    """Each way in which our type `mine` is not laid out as their type `their`."""
    mine = "[ubyte]" if mine == "bytes" else mine
    if mine[0] == their[0] == "[":
        yield from differences(ours, theirs, mine[1:-1], their[1:-1], whole)
    elif mine in ours.members and their in theirs.unions:
        members, others = ours.members[mine], theirs.unions[their]
        if len(members) > len(others) or (whole and len(members) < len(others)):
            yield f"{mine} has {len(members)} members, and {their} {len(others)}"
        for (member, table), (other, its_table) in zip(members, others, strict=False):
            if not same_name(member, other):
                yield f"{member} has the tag of {other}"
            if table in ours.fields:
                yield from differences(ours, theirs, table, its_table or other, whole)
    elif mine in ours.fields and their in theirs.tables:
        fields, others = ours.fields[mine], theirs.tables[their]
        for field in fields[len(others) :]:
            if (mine, field.name) not in ADDED_LATER:
                yield f"{their} lacks {field.name}"
        if whole and len(fields) < len(others):
            yield f"{mine} lacks {others[len(fields)][0]}"
        for field, (name, kind, default) in zip(fields, others, strict=False):
            if not same_name(field.name, name):
                yield f"{mine}.{field.name} has the place of {their}.{name}"
            if default not in ("", "0") and theirs.enums.get(kind, (0, {}))[1].get(default) != 0:
                yield f"{their}.{name} is {default} when it is absent"
            yield from differences(ours, theirs, field.type, kind, whole)
    else:
        their = theirs.enums[their][0] if their in theirs.enums else their
        if mine != SYNONYMS.get(their, their):
            yield f"{mine} is not {their}"


@pytest.fixture(params=[None, *WHEELS], ids=lambda wheel: wheel.name if wheel else "installed")
def wheel(request):
    return request.param


@pytest.mark.parametrize("path", FORMATS)
def test_each_field_has_upstreams_place_and_type(wheel, path):
    (ours, whole), theirs = FORMATS[path], Theirs(wheel, path)
    assert list(differences(ours, theirs, ours.root, theirs.root, whole)) == []
    if "runtime_schema" not in path:  # which keeps an older identifier, and accepts both
        assert ours.identifier == theirs.identifier


def test_each_code_is_upstreams(wheel):
    enums = {name: codes for name, (_, codes) in Theirs(wheel, "schema/program.fbs").enums.items()}
    names = {"uint8": "BYTE", "int8": "CHAR", "int16": "SHORT", "int32": "INT", "int64": "LONG"}
    names |= {"float16": "HALF", "float32": "FLOAT", "float64": "DOUBLE"}
    for dtype, code in schema.SCALAR_TYPES.items():
        assert enums["ScalarType"][names.get(dtype.name, dtype.name.upper())] == code
    assert enums["DataLocation"]["SEGMENT"] == schema.IN_SEGMENT
    assert enums["TensorDataLocation"]["EXTERNAL"] == schema.EXTERNAL
    assert enums["TensorShapeDynamism"]["DYNAMIC_BOUND"] == schema.BOUNDED


@pytest.mark.parametrize(
    "fields", ["size:ulong offset:ulong", "offset:uint size:ulong", "offset:ulong"]
)
def test_a_wrong_table_shows(fields):
    wrong = Schema("Segment", b"ET12", {"Segment": fields}, {})
    assert list(
        differences(wrong, Theirs(None, "schema/program.fbs"), "Segment", "DataSegment", True)
    )
