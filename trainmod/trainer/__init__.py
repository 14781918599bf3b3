"""The training loop."""

from trainmod.trainer.fit import Trainer

__all__ = ["Trainer"]
