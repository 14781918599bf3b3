"""The greatest sizes of a method's tensors, which is what ExecuTorch sets memory aside for."""

from __future__ import annotations

import math

from trainmod.errors import ExportError
from trainmod.ir.dims import Bounds, Dim
from trainmod.ir.prefix import at_most
from trainmod.ir.samples import Samples
from trainmod.ir.value import Value

# Below this many elements, ExecuTorch's own kernels are done before XNNPACK has set itself up.
SMALL = 64


class Sizes:
    """The upper bounds of sizes and shapes, given those of the symbols."""

    def __init__(self, bounds: Bounds) -> None:
        self._samples = Samples(bounds)
        self._known: dict[Dim, int] = {}

    def bound(self, size: Dim) -> int:
        if isinstance(size, int):
            return size
        if size not in self._known:
            greatest = self._samples.greatest(at_most(size))
            if greatest is None or greatest >= 2**31:
                raise ExportError(
                    f"ExecuTorch plans memory for the largest batch, but the size {size} has no "
                    "usable maximum. Give each torch.export.Dim in dynamic_shapes a small max=."
                )
            self._known[size] = greatest
        return self._known[size]

    def shape(self, value: Value) -> tuple[int, ...]:
        return tuple(map(self.bound, value.shape))

    def count(self, value: Value) -> int:
        return math.prod(self.shape(value))

    def nbytes(self, value: Value) -> int:
        return self.count(value) * value.dtype.itemsize

    def suits_xnnpack(self, value: Value) -> bool:
        return self.count(value) >= SMALL
