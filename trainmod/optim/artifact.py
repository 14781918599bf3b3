"""The optimizer that ONNX Runtime's training artifacts describe."""

from __future__ import annotations

import numpy as np

from trainmod.errors import ArtifactError, InputError
from trainmod.module.optimizer_record import OptimizerRecord
from trainmod.module.training_module import TrainingModule
from trainmod.optim import checks
from trainmod.optim.adam import AdamW, LateDecayAdamW, UncorrectedAdamW
from trainmod.optim.base import Optimizer, Rate
from trainmod.optim.sgd import SGD

_ADAMW = {
    (kind._adam_mode, kind._correct_bias): kind
    for kind in (AdamW, LateDecayAdamW, UncorrectedAdamW)
}


def from_artifact(module: TrainingModule, lr: Rate = 1e-3) -> Optimizer:
    """The optimizer of the module's `optimizer_model.onnx`, with any state in its checkpoint."""
    checks.module(module)
    weights = {}
    for method in module.method_names:
        weights.update(module.named_parameters(method))
    record = module._artifact_optimizer()
    if record is None:
        raise ArtifactError(
            "from_artifact needs ONNX Runtime training artifacts with an optimizer_model.onnx, but "
            f"this {module.backend} module has none. Build one, such as optim.AdamW(parameters)."
        )
    optimizer: Optimizer
    try:
        if record.kind == "sgd":
            optimizer = SGD(weights)
        else:
            betas = record.betas
            # ONNX Runtime takes 1 - beta in float32. Mode 0 follows PyTorch instead, so that an
            # AdamW of ours comes back from `save` bit for bit.
            if record.adam_mode == 1:
                betas = float(np.float32(betas[0])), float(np.float32(betas[1]))
            optimizer = _ADAMW[record.adam_mode, record.correct_bias](
                weights, betas=betas, eps=record.eps, weight_decay=record.weight_decay
            )
        _take_up(optimizer, record)
    except (InputError, KeyError) as error:
        raise ArtifactError(
            f"the artifact's optimizer cannot be used ({error}). Generate the artifacts again."
        ) from error
    optimizer.lr = lr
    optimizer._max_norm = record.max_norm
    return optimizer


def _take_up(optimizer: Optimizer, record: OptimizerRecord) -> None:
    if not (record.step or record.first_moments):
        return
    state = dict(optimizer._state)
    if record.kind == "adamw":
        for name in state.keys() & record.first_moments.keys():
            state[name] = {
                "exp_avg": record.first_moments[name],
                "exp_avg_sq": record.second_moments[name],
            }
    optimizer.load_state_dict({**optimizer._settings(), "step": record.step, "state": state})
