"""Which form of a trained convolution is the quickest, for its shapes and its neighbours."""

from __future__ import annotations

import math
from collections.abc import Set
from typing import NamedTuple, Protocol

from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.convolution import direct, few_channels, planar, winograd
from trainmod.ir.convolution.gradients import WEIGHT_GRADIENT
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.ir.windows import Windows, before_elementwise
from trainmod.passes.target import Target

# With fewer pixels in the batch, Winograd's transforms of the weight take longer than they save.
_LEAST_PIXELS = 256
# The most that whole tiles may add to an image.
_MOST_WASTE = 1.35
# A channel's matrix grows as the square of its pixels.
_LARGEST_PLANE = 64


class Form(Protocol):
    def forward(self, x: Value, weight: Value, windows: Windows, groups: int) -> Value: ...

    def input_gradient(
        self, gradient: Value, weight: Value, windows: Windows, groups: int
    ) -> Value: ...

    def weight_gradient(
        self, gradient: Value, x: Value, windows: Windows, groups: int
    ) -> Value: ...


def windows_of(value: Value) -> Windows:
    """The windows of a `conv` or a `max_pool`."""
    axes = slice(1, 3) if value["channels_last"] else slice(2, 4)
    return Windows(
        image=value.inputs[0].shape[axes],
        places=value["places"],
        kernel=value.inputs[1].shape[axes] if value.op is prims.CONV else value["kernel"],
        stride=value["stride"],
        padding=tuple(before for before, _ in value["padding"]),
        dilation=value["dilation"],
    )


class _Layer(NamedTuple):
    """The shapes of a convolution. A dynamic batch counts as in the example."""

    batch: int
    outputs: int
    # In one group.
    inputs: int
    groups: int
    windows: Windows

    @staticmethod
    def of(value: Value) -> _Layer | None:
        """The shapes of `value` or of what it is a gradient of, if only the batch may vary."""
        weight = value if value.op is WEIGHT_GRADIENT else value.inputs[1]
        windows = windows_of(value) if value.op is prims.CONV else value["windows"]
        sizes = (*weight.shape, *windows.image, *windows.places)
        if not dims.is_static(*sizes, value["groups"]) or 0 in sizes:
            return None
        if windows.image[0] == 1:  # a 1-D one, whose gradients are direct already
            return None
        batch = dims.example_of(value.inputs[0].shape[0])
        return _Layer(batch, weight.shape[0], weight.shape[1], value["groups"], windows)

    @property
    def suits_winograd(self) -> bool:
        windows, side = self.windows, winograd.BACKWARD_SIDE
        is_dense = windows.stride == windows.dilation == (1, 1) and self.groups == 1
        if windows.kernel != (3, 3) or not is_dense or max(windows.padding) > 2:
            return False
        waste = math.prod(size + -size % side for size in windows.image) / windows.count
        has_pixels = waste <= _MOST_WASTE and self.batch * windows.count >= _LEAST_PIXELS * waste
        # It lays out fewer copies of the inputs than the direct form does, but more of the outputs.
        is_wide = min(self.inputs, self.outputs) >= 32 or self.inputs >= self.outputs >= 16
        return has_pixels and is_wide

    @property
    def suits_planes(self) -> bool:
        """Whether it is depthwise, with smaller matrices than the batch's windows would be."""
        is_depthwise = self.groups == self.outputs > 1 and self.inputs == 1
        pixels = dims.numel(self.windows.image)
        is_small = pixels <= min(0.7 * self.batch * self.windows.taps, _LARGEST_PLANE)
        return is_depthwise and is_small and self.batch >= 4

    def suits_few_channels(self, is_pooled: bool) -> bool:
        """The direct form copies lines: slowly with a stride, and in no order for a pool."""
        if self.groups > 1 or self.inputs > 4 or self.windows.taps == 1:
            return False
        is_stem = self.windows.stride[1] > 1 and self.windows.taps > 9
        return self.batch >= 4 if is_stem else is_pooled and self.batch >= 8


class Forms:
    """The form of each trained convolution of a graph, which is that of its gradients too.

    A gradient's second operand is one of the convolution's, and stands for it in the sets here.
    """

    def __init__(self, graph: Graph, varying: Set[Value], target: Target) -> None:
        self._target = target
        self._pooled: set[Value] = set()
        self._beside_planes: set[Value] = set()
        trained = {x for x in graph if x.op is prims.CONV and x.inputs[1] in varying}
        for second in graph:
            if second.op is not prims.MAX_POOL and second not in trained:
                continue
            if (first := before_elementwise(second.inputs[0])) not in trained:
                continue
            if second.op is prims.MAX_POOL:
                self._pooled.update(first.inputs)
            elif self._is_planar(_Layer.of(first)):
                self._beside_planes.update(second.inputs)
            elif self._is_planar(_Layer.of(second)):
                self._beside_planes.update(first.inputs)

    def _is_planar(self, layer: _Layer | None) -> bool:
        return self._target.small_products and layer is not None and layer.suits_planes

    def of(self, value: Value) -> Form:
        layer, operand = _Layer.of(value), value.inputs[1]
        if layer is None or self._target.has_budget:
            return direct
        is_pointwise = layer.windows.is_pointwise and layer.groups == 1
        if self._is_planar(layer) or (is_pointwise and operand in self._beside_planes):
            return planar
        if layer.suits_winograd:
            return winograd
        return few_channels if layer.suits_few_channels(operand in self._pooled) else direct
