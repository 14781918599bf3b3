"""What an artifact of ours says about itself. It is the same on every backend."""

from __future__ import annotations

from dataclasses import dataclass

from trainmod.extents import Extent

# Dropout's hidden buffer: float32[4], holding the seed's low and high 24 bits and then the step
# count's. It is float because ONNX Runtime's native Module can update no other type.
RANDOM_STATE = "__trainmod_random_state__"


@dataclass(frozen=True)
class Port:
    """A named tensor. `dtype` is NumPy's name for it."""

    name: str
    shape: tuple[Extent, ...]
    dtype: str


@dataclass(frozen=True)
class IndexRange:
    """An input whose entries are used as indices in [0, size), unless they equal `ignored`.

    With `whole`, every entry is so used and can be checked before a run. Without, only some are,
    and the range serves to explain a run that failed.
    """

    input: str
    size: int
    ignored: int | None
    whole: bool


@dataclass(frozen=True)
class MethodManifest:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    eval_outputs: tuple[Port, ...]
    # The eval outputs that predict and export_inference give by default.
    inference_outputs: tuple[str, ...]
    # Eval output -> the inputs that it is computed from, in the order of `inputs`.
    needs: dict[str, tuple[str, ...]]
    # FQNs of the trained weights, in the gradients' order, and of the buffers that a step updates.
    parameters: tuple[str, ...]
    buffers: tuple[str, ...]
    # Symbol -> its least and greatest size. Each is, by itself, a dimension of some input.
    symbols: dict[str, tuple[int, int | None]]
    # Relations between the symbols that the traced code relied on.
    conditions: tuple[Extent, ...]
    index_ranges: tuple[IndexRange, ...]


@dataclass(frozen=True)
class Manifest:
    methods: dict[str, MethodManifest]
    # Every trained weight and updated buffer of every method.
    state: tuple[Port, ...]
    # Of the model's frozen weights as PyTorch held them, so the same on every backend.
    frozen_hash: str
    frozen_tensors: int
    frozen_values: int
    frozen_bytes: int
