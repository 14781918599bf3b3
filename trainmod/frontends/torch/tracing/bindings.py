"""Which value each tensor of a trace holds."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from torch import Tensor

from trainmod.errors import ExportError
from trainmod.frontends.torch.compat import FakeTensor
from trainmod.frontends.torch.sizes.symbols import Symbols
from trainmod.frontends.torch.snapshot import untraced
from trainmod.frontends.torch.tensors import to_array
from trainmod.frontends.torch.tracing.aliases import Cell
from trainmod.frontends.torch.tracing.location import Location
from trainmod.ir import ops
from trainmod.ir.value import Value


class Bindings:
    def __init__(self, symbols: Symbols, location: Callable[[], Location]) -> None:
        self._symbols = symbols
        self._location = location
        # By id, with the tensor, so that the id is not reused. The weak reference makes
        # `swap_tensors`, which no mode sees, fail.
        self._cells: dict[int, tuple[Tensor, Cell, weakref.ref[Tensor]]] = {}
        # The fake tensor that takes a real one's place, or the real one if it is a constant.
        self.stand_in: Callable[[Tensor], Tensor] = lambda tensor: tensor
        self._outside: set[Cell] = set()
        # Each value as it is given to a tensor: eager's order, which the schedule starts from.
        self.order: list[Value] = []

    def bind(self, tensor: Tensor, value: Value) -> Cell:
        """Give `tensor` storage of its own, which holds `value`."""
        cell = Cell(value)
        cell.strides = self._symbols.shape(tensor.stride())
        self.alias(tensor, cell)
        return cell

    def alias(self, tensor: Tensor, cell: Cell) -> None:
        self._cells[id(tensor)] = (tensor, cell, weakref.ref(tensor))
        self.order.append(cell.read())

    def knows(self, tensor: Tensor) -> bool:
        return id(tensor) in self._cells

    def cell(self, tensor: Tensor) -> Cell:
        tensor = self.stand_in(tensor)
        if id(tensor) not in self._cells:
            if isinstance(tensor, FakeTensor):
                raise ExportError(f"a tensor {self._location()} was made outside the traced call.")
            self.alias(tensor, self.constant(tensor))
        return self._cells[id(tensor)][1]

    def constant(self, real: Tensor) -> Cell:
        """A cell with the present contents of `real`, which the call may not write to."""
        with untraced():
            cell = Cell(ops.constant(to_array(real).copy()))
            cell.strides = tuple(real.stride())
        self._outside.add(cell)
        return cell

    def store(self, tensor: Tensor, value: Value) -> None:
        cell = self.cell(tensor)
        if cell.root in self._outside:
            raise ExportError(
                f"the code {self._location()} writes to a tensor that outlives the call but is not "
                "a buffer. Register it with register_buffer, so that it is kept between steps."
            )
        cell.write(ops.cast(value, cell.read().dtype))
        self.order.append(cell.root.read())
