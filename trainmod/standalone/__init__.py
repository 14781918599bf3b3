"""Training without Python: plain inference models that take a state and return the next one."""

from trainmod.standalone.checkpoints import checkpoint_to_state, state_to_checkpoint
from trainmod.standalone.export import export_standalone

__all__ = ["checkpoint_to_state", "export_standalone", "state_to_checkpoint"]
