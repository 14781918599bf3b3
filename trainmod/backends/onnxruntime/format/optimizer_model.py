"""optimizer_model.onnx, which is read for its attributes and never run."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from trainmod.arrays import Array
from trainmod.backends.onnxruntime.format import edit
from trainmod.backends.onnxruntime.format.ort_checkpoint import OptimizerState
from trainmod.backends.onnxruntime.format.proto import ModelProto, TensorProto
from trainmod.errors import ArtifactError, quoted
from trainmod.module.manifest import Port
from trainmod.module.optimizer_record import OptimizerRecord

_CLIP = "InplaceClipGradNorm"


def build(record: OptimizerRecord) -> ModelProto:
    """The model for `record`, with the inputs that ONNX Runtime's Optimizer feeds by name."""
    model = edit.new_model("optimizer")
    graph = model.graph
    for name, dtype in (("learning_rate", "float32"), ("step", "int64")):
        graph.input.append(edit.value_info(name, Port(name, (1,), dtype)))
    moments = ["first_order_moments"]
    if record.kind == "adamw":
        moments.append("second_order_moments")
    for name in ("params", "gradients", *moments):
        sequence = graph.input.add(name=name).type.sequence_type
        sequence.elem_type.tensor_type.elem_type = TensorProto.FLOAT
    gradients = "gradients"
    if record.max_norm is not None:
        gradients = "clipped_gradients"
        norm = float(record.max_norm)
        graph.node.append(
            edit.node(_CLIP, ["gradients"], gradients, domain=edit.MICROSOFT, max_norm=norm)
        )
    if record.kind == "sgd":
        inputs = ["learning_rate", "params", gradients]
        update = edit.node("SGDOptimizerV2", inputs, "updated", domain=edit.MICROSOFT)
    else:
        update = edit.node(
            "AdamWOptimizer",
            ["learning_rate", "step", "params", gradients, *moments],
            "updated",
            domain=edit.MICROSOFT,
            alpha=float(record.betas[0]),
            beta=float(record.betas[1]),
            epsilon=float(record.eps),
            weight_decay=float(record.weight_decay),
            correct_bias=int(record.correct_bias),
            adam_mode=int(record.adam_mode),
        )
    graph.node.append(update)
    flag_shape = () if record.kind == "sgd" else (1,)
    graph.output.append(edit.value_info("updated", Port("updated", flag_shape, "bool")))
    edit.declare_domains(model)
    return model


def state(record: OptimizerRecord, weights: Mapping[str, Array]) -> OptimizerState:
    """What a checkpoint holds of `record`. Upstream wants moments for every trained weight."""
    given = {"momentum0": record.first_moments, "momentum1": record.second_moments}
    moments = {
        kind: {
            fqn: table[fqn] if fqn in table else np.zeros(weight.shape, weight.dtype)
            for fqn, weight in weights.items()
        }
        for kind, table in given.items()
        if record.kind == "adamw"
    }
    return OptimizerState(record.step, 1e-3 if record.lr is None else record.lr, moments)


def describe(model: ModelProto, state: OptimizerState | None, file: str) -> OptimizerRecord:
    """The optimizer in `model`, with the checkpoint's state for it."""
    *before, update = model.graph.node
    clips = [node.op_type for node in before] == [_CLIP]
    if update.op_type not in ("AdamWOptimizer", "SGDOptimizerV2") or (before and not clips):
        raise ArtifactError(
            f"{file} must hold ONNX Runtime's AdamW or SGD optimizer, but holds "
            f"{quoted(node.op_type for node in model.graph.node)}. Build the optimizer from "
            "trainmod.optim instead."
        )

    def number(name: str, default: float, node_index: int = -1) -> float:
        value = edit.attribute(model.graph.node[node_index], name, default)
        if not (math.isfinite(value) and value >= 0):
            raise ArtifactError(f"{file} is damaged: its {name} is {value}. Copy it again.")
        # The shortest decimal that rounds to this float32 is the one that its author wrote.
        return float(str(np.float32(value)))

    record = OptimizerRecord("sgd")
    if update.op_type == "AdamWOptimizer":  # the defaults are those of the operator's schema
        record = OptimizerRecord(
            "adamw",
            betas=(number("alpha", 0.9), number("beta", 0.999)),
            eps=number("epsilon", 1e-8),
            weight_decay=number("weight_decay", 0.01),
            adam_mode=int(number("adam_mode", 0)),
            correct_bias=bool(number("correct_bias", 1)),
        )
    if clips:
        record = dataclasses.replace(record, max_norm=number("max_norm", 1.0, 0))
    if state is None:
        return record
    moments = state.moments if record.kind == "adamw" else {}
    return dataclasses.replace(
        record,
        step=state.step,
        lr=float(str(np.float32(state.lr))),
        first_moments=moments.get("momentum0", {}),
        second_moments=moments.get("momentum1", {}),
    )
