"""The values and instructions of one execution plan, as they are being written."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from trainmod.backends.executorch.format import ours
from trainmod.errors import ExportError
from trainmod.extents import Extent
from trainmod.io.flatbuffer import Table

EVERY_OUTPUT = -1
# The runtime takes a run of more instructions than this for an endless one, and fails.
_MOST_RUN = 10_000_000

_SIZE_OPERATORS = {
    "+": "add",
    "*": "mul",
    "//": "floordiv",
    "%": "mod",
    "max": "sym_max",
    "min": "sym_min",
}
_SCALARS = {bool: "Bool", int: "Int", float: "Double", str: "String"}


class _Instruction(NamedTuple):
    kind: str
    fields: Table
    # A bit for each result that needs it.
    serves: int


class Assembler:
    """Writes a plan. Each method that declares a value returns its index among the plan's values.

    Sizes are computed before all else, so that they are known whichever jumps are taken. Only
    those that come from a tensor's values wait for it.
    """

    def __init__(self) -> None:
        self._values: list[Table] = []
        self._sizing: list[_Instruction] = []
        self._code: list[_Instruction] = []
        self._operators: dict[str, int] = {}
        self._delegates: list[Table] = []
        self._literals: dict[Hashable, int] = {}
        self._extents: dict[Extent, int] = {}
        # How many instructions loops run again, at most.
        self.repeated = 0
        # For each size that waits for a tensor, the results that the tensor serves.
        self._waiting: dict[Extent, int] = {}

    def plan(self, name: str, inputs: Sequence[int], outputs: Sequence[int]) -> Table:
        """Build the plan of all that has been written."""
        if (count := len(self._sizing) + self.most_run) > _MOST_RUN:
            raise ExportError(
                f"the loops over the longest sequence would run {count:,} instructions, but "
                f"ExecuTorch stops a call after {_MOST_RUN:,}. Export with a shorter sequence or "
                "a smaller max= for its torch.export.Dim, or with backend='onnxruntime'."
            )
        operators = []
        for operator in self._operators:
            base, _, overload = operator.partition(".")
            operators.append({"name": base, "overload": overload})
        instructions = []
        for kind, fields, _ in (*self._sizing, *self._code):
            if kind == ours.JUMP:
                fields = fields | {ours.DESTINATION: len(self._sizing) + fields[ours.DESTINATION]}
            instructions.append({"instr_args": (kind, fields)})
        return ours.make_plan(
            name, self._values, inputs, outputs, instructions, operators, self._delegates
        )

    @property
    def serves(self) -> list[int]:
        """For each instruction of the plan, a bit for each result that needs it."""
        return [instruction.serves for instruction in (*self._sizing, *self._code)]

    def declare(self, kind: str, fields: Table) -> int:
        self._values.append({"val": (kind, fields)})
        return len(self._values) - 1

    def variable(self, first: int | bool = 0) -> int:
        """Declare a number that instructions may write."""
        return self.declare(_SCALARS[type(first)], {"value": first})

    def literal(self, x: Any) -> int:
        """Declare a number, a string or None."""
        if x is None:
            return self._shared("Null", {})
        return self._shared(_SCALARS[type(x)], {"value": x})

    def list_of(self, kind: str, items: Sequence[int]) -> int:
        return self._shared(kind, {"items": tuple(items)})

    def _shared(self, kind: str, fields: Table) -> int:
        key = kind, repr(fields)
        if key not in self._literals:
            self._literals[key] = self.declare(kind, fields)
        return self._literals[key]

    def read_symbol(self, symbol: str, tensor: int, axis: int) -> None:
        """Take a dynamic size from an axis of an input."""
        if symbol not in self._extents:
            self._extents[symbol] = self.variable()
        args = [tensor, self.literal(axis), self._extents[symbol]]
        self._sizing.append(self._kernel_call("aten::sym_size.int", args, EVERY_OUTPUT))

    def count_symbol(self, symbol: str, scalar: int, serves: int) -> None:
        """Take a size from the number in a scalar tensor."""
        self._extents[symbol], self._waiting[symbol] = self.variable(), serves
        self.call("aten::_local_scalar_dense", [scalar, self._extents[symbol]], serves)

    def extent(self, extent: Extent) -> int:
        """Declare a size, which is computed from the symbols that have been read."""
        if isinstance(extent, int):
            return self.literal(extent)
        if isinstance(extent, tuple) and extent not in self._extents:
            operation, left, right = extent
            args = [self.extent(left), self.extent(right), self.variable()]
            operator = f"executorch_prim::{_SIZE_OPERATORS[operation]}.Scalar"
            if waits := [self._waiting[x] for x in (left, right) if x in self._waiting]:
                self._waiting[extent] = waits[0] & waits[-1]
                self.call(operator, args, self._waiting[extent])
            else:
                self._sizing.append(self._kernel_call(operator, args, EVERY_OUTPUT))
            self._extents[extent] = args[-1]
        return self._extents[extent]

    def add_delegate(self, delegate: Table) -> int:
        """List a delegate, and return the index that calls it."""
        self._delegates.append(delegate)
        return len(self._delegates) - 1

    def call_delegate(self, index: int, args: Sequence[int], serves: int) -> None:
        self._code.append(_Instruction("DelegateCall", {"index": index, "args": args}, serves))

    def call(self, operator: str, args: Sequence[int], serves: int = EVERY_OUTPUT) -> None:
        self._code.append(self._kernel_call(operator, args, serves))

    def _kernel_call(self, operator: str, args: Sequence[int], serves: int) -> _Instruction:
        index = self._operators.setdefault(operator, len(self._operators))
        return _Instruction("KernelCall", {"index": index, "args": args}, serves)

    @property
    def position(self) -> int:
        """Where the next instruction goes."""
        return len(self._code)

    @property
    def most_run(self) -> int:
        """How many instructions the code so far runs, at most."""
        return len(self._code) + self.repeated

    def jump_unless(self, condition: int, destination: int = 0, serves: int = EVERY_OUTPUT) -> int:
        """Write a jump, and return its position. A jump ahead gets its destination by `land`."""
        fields = {"cond_value_index": condition, ours.DESTINATION: destination}
        self._code.append(_Instruction(ours.JUMP, fields, serves))
        return self.position - 1

    def land(self, jump: int) -> None:
        """Make the jump at this position go to the next instruction."""
        self._code[jump].fields[ours.DESTINATION] = self.position
