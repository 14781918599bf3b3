"""An optimizer as ONNX Runtime's training artifacts hold one."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from trainmod.errors import InputError
from trainmod.module.optimizer_record import OptimizerRecord


def record(optimizer: Any) -> OptimizerRecord:
    """The optimizer's settings and state, whose memory it shares."""
    settings = [(group.options, optimizer._rate_now(group)) for group in optimizer._groups]
    options, lr = settings[0]
    if any(setting != settings[0] for setting in settings):
        raise _no_place(optimizer._kind, "groups that differ")
    common = OptimizerRecord("sgd", step=optimizer._steps, lr=lr, max_norm=optimizer._max_norm)
    if optimizer._kind == "SGD" and not options["momentum"] and not options["weight_decay"]:
        return common
    is_adamw = optimizer._kind == "AdamW" or (
        optimizer._kind == "Adam" and not options["weight_decay"]
    )
    if not is_adamw or options["amsgrad"]:
        raise _no_place(optimizer._kind, options)
    if optimizer._offsets:
        raise _no_place(optimizer._kind, "weights that have had different numbers of updates")
    state = optimizer._state
    return replace(
        common,
        kind="adamw",
        betas=options["betas"],
        eps=options["eps"],
        weight_decay=options["weight_decay"],
        adam_mode=optimizer._adam_mode,
        correct_bias=optimizer._correct_bias,
        first_moments={name: slots["exp_avg"] for name, slots in state.items()},
        second_moments={name: slots["exp_avg_sq"] for name, slots in state.items()},
    )


def _no_place(kind: str, settings: object) -> InputError:
    return InputError(
        "ONNX Runtime's artifacts can hold plain SGD, or AdamW without amsgrad, with one setting "
        f"for all weights, but this is {kind} with {settings}. Save without optimizer=, and keep "
        "its state with trainmod.save_checkpoint."
    )
