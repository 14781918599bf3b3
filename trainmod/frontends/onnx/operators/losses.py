"""Classification losses."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from trainmod.frontends.onnx.operators.activations import log_softmax
from trainmod.frontends.onnx.operators.registry import operator
from trainmod.frontends.onnx.values import (
    single,
)


@operator("NegativeLogLikelihoodLoss", fixed=["weight"])
def likelihood_loss(
    log_probabilities: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    return F.nll_loss(
        log_probabilities, target.long(), weight, ignore_index=ignore_index, reduction=reduction
    )


@operator(
    "SoftmaxCrossEntropyLoss",
    "com.microsoft.SoftmaxCrossEntropyLossInternal",
    fixed=["weight"],
    numbers=["ignore_index"],
)
def cross_entropy(
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: Any = -100,
    *,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    logs = log_softmax(scores, 1)
    ignored = single(ignore_index)
    return likelihood_loss(logs, target, weight, ignore_index=ignored, reduction=reduction), logs
