"""What the exporter hands to the two ONNX formats, and what they hand to the backends."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from trainmod.arrays import Array
from trainmod.backends.onnxruntime.format.proto import ModelProto
from trainmod.io.blob import Blob
from trainmod.module.manifest import Manifest, Port

if TYPE_CHECKING:
    import onnx

OPSET = 20
# The newest that ONNX Runtime 1.19.2 reads.
IR_VERSION = 10


@dataclass(frozen=True)
class OnnxMethod:
    """Two graphs without initializers, whose nodes name the program's constants.

    Each takes the method's user inputs, its parameters, its buffers, then any other state that it
    reads. `training` gives the user outputs, a gradient for each parameter and a new value for each
    buffer; `evaluation` gives the eval outputs. Every output is a distinct tensor written by a
    node, and the names that nodes write are private and unique in the program. An inference
    method's `training` has no nodes and no outputs.
    """

    training: onnx.GraphProto
    evaluation: onnx.GraphProto


@dataclass(frozen=True)
class OnnxProgram:
    manifest: Manifest
    methods: dict[str, OnnxMethod]
    # The trained weights and updated buffers, by FQN.
    state: dict[str, Array]
    # The frozen weights, by FQN, and every other constant.
    constants: dict[str, Array]


@dataclass(frozen=True)
class Runnable:
    """One computation within `model`, which reads state and constants by their names."""

    # The model, or its bytes.
    source: ModelProto | bytes
    # Each table maps a public name to the tensor that carries it.
    inputs: dict[str, str]
    outputs: dict[str, str]
    gradients: dict[str, str] = field(default_factory=dict)
    updates: dict[str, str] = field(default_factory=dict)

    @property
    def model(self) -> ModelProto:
        return ModelProto.FromString(self.source) if isinstance(self.source, bytes) else self.source


@dataclass(frozen=True)
class LoadedProgram:
    manifest: Manifest
    training: dict[str, Runnable]
    evaluation: dict[str, Runnable]
    state: dict[str, Array]
    constants: dict[str, Array]
    # The files that some of `constants` are views of.
    blobs: list[Blob]
    # Method -> what `grain.measure` gave for it.
    grains: dict[str, int] = field(default_factory=dict)
    # Only for what other tools wrote, whose declared output shapes may be wrong.
    foreign: bool = False
    eval_inputs: dict[str, tuple[Port, ...]] = field(default_factory=dict)

    def pack_models(self) -> None:
        """Hold each model as its bytes, which take an eighth of the memory, until it is needed."""
        tables = (self.training, self.evaluation)
        models = {id(x.source): x.model for table in tables for x in table.values()}
        packed = {key: model.SerializeToString() for key, model in models.items()}
        for table in tables:
            table.update({n: replace(x, source=packed[id(x.source)]) for n, x in table.items()})
