"""The training loop."""

from trainmod.trainer.loop import Trainer

__all__ = ["Trainer"]
