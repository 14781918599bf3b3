"""A convolution's two gradients as operations of their own, until a pass chooses their form.

Their images are 2-D, of fixed sizes.
"""

from __future__ import annotations

from typing import Any

from trainmod.ir import kernels
from trainmod.ir.primitive import FLOAT, FLOATS, Primitive, TensorType, Typed
from trainmod.ir.windows import Windows


def _of_input(gradient: Typed, weight: Typed, windows: Windows, groups: int) -> TensorType:
    return TensorType((gradient.shape[0], weight.shape[1] * groups, *windows.image), FLOAT)


def _of_weight(gradient: Typed, x: Typed, windows: Windows, groups: int) -> TensorType:
    return TensorType((gradient.shape[1], x.shape[1] // groups, *windows.kernel), FLOAT)


def _row(name: str, infer: Any, evaluate: Any) -> Primitive:
    def with_windows(*operands: Any, windows: Windows, groups: int) -> Any:
        return evaluate(*operands, groups=groups, **vars(windows))

    return Primitive(name, [FLOATS, FLOATS], ["windows", "groups"], infer, with_windows)


# (gradient, weight)
INPUT_GRADIENT = _row("conv_input_gradient", _of_input, kernels.conv_input_gradient)
# (gradient, x)
WEIGHT_GRADIENT = _row("conv_weight_gradient", _of_weight, kernels.conv_weight_gradient)
