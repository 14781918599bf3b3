"""The weights and buffers of all of an artifact's methods, by FQN."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set

import numpy as np
from torch import Tensor, nn

from trainmod.arrays import Array
from trainmod.errors import ExportError
from trainmod.frontends.torch.calling import Call
from trainmod.frontends.torch.tensors import named_tensors, to_array
from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.value import Value


class Weights:
    def __init__(self, models: Mapping[str, nn.Module], inference: Sequence[Call] = ()) -> None:
        """`models` train. The `inference` methods add, as frozen, what those do not have."""
        self.arrays: dict[str, Array] = {}
        self.tensors: dict[str, Tensor] = {}
        self.trained: set[str] = set()
        self._stored: set[str] = set()
        tensors: dict[str, Tensor] = {}
        names: dict[int, str] = {}
        for method, model in models.items():
            trained = {name for name, x in model.named_parameters() if x.requires_grad}
            if not trained:
                raise ExportError(
                    f"there is nothing to train in method {method!r}: no parameter of "
                    f"{type(model).__name__} requires a gradient. Call requires_grad_() on some, "
                    "or name the method in inference_methods."
                )
            for name, tensor in named_tensors(model).items():
                if tensors.setdefault(name, tensor) is not tensor or name not in self.arrays:
                    self._add(name, tensor)
                if names.setdefault(id(tensor), name) != name and name in trained:
                    raise ExportError(
                        f"one weight is {names[id(tensor)]!r} in one method and {name!r} in "
                        f"{method!r}. Methods share weights by name, so give it the same in both."
                    )
            self.trained |= trained
            self._stored |= model.state_dict(keep_vars=True).keys()
        for call in inference:
            for name, tensor in call.named_tensors().items():
                if name not in self.arrays:
                    self._add(name, tensor)
            stored = call.model.state_dict(keep_vars=True)
            self._stored |= {call.fqns.get(name, name) for name in stored}
        self.leaves = {
            name: self.state(name) if name in self.trained else ops.constant(array, name=name)
            for name, array in self.arrays.items()
        }

    def _add(self, name: str, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ExportError(
                f"{name!r} has no values yet. Load the weights, or run the model once."
            )
        try:
            array = to_array(tensor)
        except (NotImplementedError, TypeError, RuntimeError) as error:
            raise ExportError(
                f"{name!r} cannot be stored: {error}. Use a dense float, integer or bool tensor."
            ) from error
        self.tensors.setdefault(name, tensor)
        first = self.arrays.setdefault(name, array)
        if first is not array and not np.array_equal(first, array, equal_nan=True):
            raise ExportError(
                f"two methods have different weights named {name!r}, and methods share a weight "
                "that has the same name. Use one submodule in both, or rename one."
            )

    def state(self, name: str) -> Value:
        array = self.arrays[name]
        return Value(prims.STATE, name=name, shape=array.shape, dtype=array.dtype)

    def frozen(self, updated: Set[str]) -> dict[str, Array]:
        """What PyTorch would save, and training does not change."""
        names = (self.arrays.keys() & self._stored) - self.trained - updated
        return {name: self.arrays[name] for name in sorted(names)}
