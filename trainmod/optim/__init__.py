"""Optimizers, learning-rate schedules, clipping and accumulation, on NumPy arrays."""

from trainmod.optim.adam import Adam, AdamW
from trainmod.optim.artifact import from_artifact
from trainmod.optim.gradients import GradientAccumulator, clip_grad_norm, clip_grad_value
from trainmod.optim.schedules import cosine_schedule, linear_schedule, step_schedule
from trainmod.optim.sgd import SGD

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "GradientAccumulator",
    "clip_grad_norm",
    "clip_grad_value",
    "cosine_schedule",
    "from_artifact",
    "linear_schedule",
    "step_schedule",
]
