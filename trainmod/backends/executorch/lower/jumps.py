"""The instructions that count a loop's steps, and jump."""

from __future__ import annotations

from trainmod.backends.executorch.lower.assembler import Assembler
from trainmod.ir import dims
from trainmod.ir.dims import Dim


class Loop:
    """Writes the start of a loop. The instructions that follow are its body, until `close`.

    Attributes:
        step: The number that holds the index of the current step.
    """

    def __init__(self, code: Assembler, steps: Dim, reverse: bool, serves: int) -> None:
        self._code, self._reverse, self._serves = code, reverse, serves
        self._steps = code.extent(dims.to_extent(steps))
        self.step, self._flag = code.variable(), code.variable(False)
        zero = code.literal(0)
        self._call("gt", self._steps, zero, self._flag)
        self._skip = code.jump_unless(self._flag, serves=serves)
        if reverse:
            self._call("sub", self._steps, code.literal(1), self.step)
        else:
            self._call("add", zero, zero, self.step)
        self._start, self._run_before = code.position, code.most_run

    def close(self, most_steps: int) -> None:
        """Write the end of the loop."""
        code = self._code
        self._call("sub" if self._reverse else "add", self.step, code.literal(1), self.step)
        if self._reverse:
            self._call("lt", self.step, code.literal(0), self._flag)
        else:
            self._call("ge", self.step, self._steps, self._flag)
        code.jump_unless(self._flag, self._start, self._serves)
        code.land(self._skip)
        code.repeated += (code.most_run - self._run_before) * (most_steps - 1)

    def _call(self, operator: str, *args: int) -> None:
        self._code.call(f"executorch_prim::{operator}.Scalar", args, self._serves)
