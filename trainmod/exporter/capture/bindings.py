"""Which value each tensor of a trace holds."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from trainmod.errors import ExportError
from trainmod.exporter.capture.aliases import Cell
from trainmod.exporter.capture.location import Location
from trainmod.exporter.capture.symbols import Symbols
from trainmod.exporter.ir import ops
from trainmod.exporter.ir.value import Value
from trainmod.exporter.tensors import to_array


class Bindings:
    def __init__(self, symbols: Symbols, location: Callable[[], Location]) -> None:
        self._symbols = symbols
        self._location = location
        # By id, with the tensor, so that the id is not reused.
        self._cells: dict[int, tuple[Tensor, Cell]] = {}
        self._outside: set[Cell] = set()

    def bind(self, tensor: Tensor, value: Value) -> Cell:
        """Give `tensor` storage of its own, which holds `value`."""
        cell = Cell(value)
        cell.strides = self._symbols.shape(tensor.stride())
        self.alias(tensor, cell)
        return cell

    def alias(self, tensor: Tensor, cell: Cell) -> None:
        self._cells[id(tensor)] = (tensor, cell)

    def cell(self, tensor: Tensor) -> Cell:
        if id(tensor) not in self._cells:
            if isinstance(tensor, FakeTensor):
                raise ExportError(f"a tensor {self._location()} was made outside the traced call.")
            with _disable_current_modes():
                self._outside.add(self.bind(tensor, ops.constant(to_array(tensor).copy())))
        return self._cells[id(tensor)][1]

    def store(self, tensor: Tensor, value: Value) -> None:
        cell = self.cell(tensor)
        if cell.root in self._outside:
            raise ExportError(
                f"the code {self._location()} writes to a tensor that outlives the call but is not "
                "a buffer. Register it with register_buffer, so that it is kept between steps."
            )
        cell.write(ops.cast(value, cell.read().dtype))
