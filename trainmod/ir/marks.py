"""The mark of activation checkpointing, which only a front end makes and the planner removes."""

from __future__ import annotations

from trainmod.ir.primitive import ANY, Primitive, like_first

# Its operand, as read by a block that is computed again. No pass sees through it, so none merges
# that block with the first one. `block` tells the blocks apart.
AGAIN = Primitive("again", [ANY], ["block"], like_first, lambda x, block: x)
