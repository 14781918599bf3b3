"""The fields of ExecuTorch's program and flat-tensor formats, and their enumerations."""

from __future__ import annotations

import math

import numpy as np

from trainmod.io.flatbuffer import Schema, Table

PROGRAM = Schema(
    "Program",
    b"ET12",
    {
        "Program": """version:uint execution_plan:[ExecutionPlan] constant_buffer:[Buffer]
            backend_delegate_data:[Buffer] segments:[DataSegment] constant_segment:Subsegments
            mutable_data_segments:[Subsegments] named_data:[NamedData]""",
        "Buffer": "data:bytes",
        "DataSegment": "offset:ulong size:ulong",
        "Subsegments": "segment_index:uint offsets:[ulong]",
        "NamedData": "key:string segment_index:uint",
        "ExecutionPlan": """name:string container_meta_type:Container values:[EValue] inputs:[int]
            outputs:[int] chains:[Chain] operators:[Operator] delegates:[Delegate]
            non_const_buffer_sizes:[long] non_const_buffer_device:[BufferDevice]""",
        "Container": "encoded_inp_str:string encoded_out_str:string",
        "BufferDevice": "buffer_idx:int device_type:byte device_index:byte",
        "Operator": "name:string overload:string",
        "Delegate": "id:string processed:DataReference compile_specs:[CompileSpec]",
        "DataReference": "location:byte index:uint",
        "CompileSpec": "key:string value:bytes",
        "EValue": "val:Value",
        "Null": "",
        "Int": "value:long",
        "Bool": "value:bool",
        "Double": "value:double",
        "String": "value:string",
        "IntList": "items:[long]",
        "DoubleList": "items:[double]",
        "BoolList": "items:[bool]",
        "TensorList": "items:[int]",
        "Tensor": """scalar_type:byte storage_offset:int sizes:[int] dim_order:[ubyte]
            requires_grad:bool data_buffer_idx:uint allocation_info:Allocation layout:byte
            shape_dynamism:byte extra_tensor_info:TensorInfo""",
        "Allocation": "memory_id:uint memory_offset_low:uint memory_offset_high:uint",
        "TensorInfo": """mutable_data_segments_idx:ulong fully_qualified_name:string location:byte
            device_type:byte device_index:byte""",
        "Chain": "inputs:[int] outputs:[int] instructions:[Instruction] stacktrace:[FrameList]",
        "Instruction": "instr_args:Call",
        "KernelCall": "index:int args:[int]",
        "DelegateCall": "index:int args:[int] scratch:[Scratch]",
        "Scratch": "allocation:Allocation size:ulong",
        "MoveCall": "move_from:int move_to:int",
        "JumpFalseCall": "cond_value_index:int destination_instruction:int",
        "FreeCall": "value_index:int",
        "FrameList": "items:[Frame]",
        "Frame": "filename:string lineno:int name:string context:string",
    },
    {
        "Value": """Null Int Bool Double Tensor String IntList DoubleList BoolList TensorList
            OptionalTensorList:TensorList""",
        "Call": "KernelCall DelegateCall MoveCall JumpFalseCall FreeCall",
    },
)

FLAT_TENSOR = Schema(
    "FlatTensor",
    b"FT01",
    {
        "FlatTensor": "version:uint segments:[DataSegment] named_data:[NamedData]",
        "DataSegment": "offset:ulong size:ulong",
        "NamedData": "key:string segment_index:uint tensor_layout:TensorLayout",
        "TensorLayout": "scalar_type:byte sizes:[int] dim_order:[ubyte]",
    },
    {},
)

# A delegate's payload is in a segment; a tensor's data is in a .ptd; a tensor's sizes are bounds.
IN_SEGMENT = EXTERNAL = BOUNDED = 1

SCALAR_TYPES = {
    np.dtype(name): code
    for name, code in {
        **{"uint8": 0, "int8": 1, "int16": 2, "int32": 3, "int64": 4, "float16": 5},
        **{"float32": 6, "float64": 7, "bool": 11, "uint16": 27, "uint32": 28, "uint64": 29},
    }.items()
}
DTYPES = {code: dtype for dtype, code in SCALAR_TYPES.items()}
# qint32, bfloat16 and bits16; the other types that NumPy lacks take one byte.
_ITEM_SIZES = {code: dtype.itemsize for code, dtype in DTYPES.items()} | {14: 4, 15: 2, 22: 2}


def tensors(plan: Table) -> list[Table]:
    return [value["val"][1] for value in plan["values"] if value["val"][0] == "Tensor"]


def nbytes(tensor: Table) -> int:
    count: int = math.prod(tensor["sizes"])
    return count * _ITEM_SIZES.get(tensor["scalar_type"], 1)


def name_of(tensor: Table) -> str | None:
    name: str | None = (tensor.get("extra_tensor_info") or {}).get("fully_qualified_name")
    return name


def is_external(tensor: Table) -> bool:
    return (tensor.get("extra_tensor_info") or {}).get("location") == EXTERNAL


def place_of(tensor: Table) -> tuple[int, int] | None:
    """The arena and the offset in it, if the tensor's memory is planned."""
    info = tensor.get("allocation_info")
    if info is None:
        return None
    return info["memory_id"], info["memory_offset_high"] << 32 | info["memory_offset_low"]


def allocation(arena: int, offset: int) -> Table:
    high, low = divmod(offset, 2**32)
    return {"memory_id": arena, "memory_offset_low": low, "memory_offset_high": high}
