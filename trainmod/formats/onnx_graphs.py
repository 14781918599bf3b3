"""What the exporter hands to the two ONNX formats."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from trainmod.arrays import Array
from trainmod.formats.manifest import Manifest

if TYPE_CHECKING:
    import onnx

OPSET = 20


@dataclass(frozen=True)
class MethodGraphs:
    """Two graphs without initializers, whose nodes name the program's constants.

    Each takes the method's user inputs, its parameters, its buffers, then any other state that it
    reads. `training` gives the user outputs, a gradient for each parameter and a new value for each
    buffer; `evaluation` gives the eval outputs. Every output is a distinct tensor written by a
    node, and the names that nodes write are private and unique in the program.
    """

    training: onnx.GraphProto
    evaluation: onnx.GraphProto


@dataclass(frozen=True)
class OnnxProgram:
    manifest: Manifest
    methods: dict[str, MethodGraphs]
    # The trained weights and updated buffers, by FQN.
    state: dict[str, Array]
    # The frozen weights, by FQN, and every other constant.
    constants: dict[str, Array]
