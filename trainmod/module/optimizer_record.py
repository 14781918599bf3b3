"""An optimizer as ONNX Runtime's training artifacts hold one, in plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from trainmod.arrays import Array


@dataclass(frozen=True)
class OptimizerRecord:
    kind: Literal["adamw", "sgd"]
    # What optimizer_model.onnx holds. Its SGD has no options, and so uses none of these.
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01
    # 0 is PyTorch's AdamW. 1 adds eps before the bias correction, and decays after the update.
    adam_mode: int = 0
    correct_bias: bool = True
    # The norm that the model clips all gradients to before an update, if it does.
    max_norm: float | None = None
    # What the checkpoint holds: the updates made so far, the rate, and Adam's moments by FQN.
    step: int = 0
    lr: float | None = None
    first_moments: dict[str, Array] = field(default_factory=dict)
    second_moments: dict[str, Array] = field(default_factory=dict)
