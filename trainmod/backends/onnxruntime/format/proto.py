"""ONNX's protobuf classes, without the rest of the `onnx` package.

Importing that package costs more time and memory than training a small model does. Its generated
module stands alone, and protobuf gives the same classes to whoever loads it again.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from google.protobuf.message import DecodeError

__all__ = [
    "AttributeProto",
    "DecodeError",
    "GraphProto",
    "ModelProto",
    "NodeProto",
    "TensorProto",
    "ValueInfoProto",
]


def _classes() -> ModuleType:
    package = None if "onnx" in sys.modules else importlib.util.find_spec("onnx")
    if package and package.origin:
        file = Path(package.origin).with_name("onnx_ml_pb2.py")
        spec = importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", file)
        if spec and spec.loader and file.is_file():
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
    return importlib.import_module("onnx")


if TYPE_CHECKING:
    from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto
else:
    _module = _classes()
    AttributeProto = _module.AttributeProto
    GraphProto = _module.GraphProto
    ModelProto = _module.ModelProto
    NodeProto = _module.NodeProto
    TensorProto = _module.TensorProto
    ValueInfoProto = _module.ValueInfoProto
