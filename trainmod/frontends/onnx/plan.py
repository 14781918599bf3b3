"""All that a module from `from_onnx` holds besides its tensors. It never changes."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from trainmod.frontends.onnx.graph import Graph
from trainmod.frontends.onnx.values import Known


@dataclass(frozen=True, kw_only=True)
class Input:
    name: str
    # Its name as one of `forward`'s parameters.
    identifier: str
    dtype: torch.dtype | None
    rank: int | None
    is_sequence: bool
    is_needed: bool


@dataclass(frozen=True, kw_only=True)
class Plan:
    graph: Graph
    inputs: list[Input]
    # A name in the graph -> its small constant.
    known: dict[str, Known]
    # A name in the graph -> the path of its parameter, buffer or layer.
    paths: dict[str, str]
    # The type of some of the file's weights -> the type that they were given.
    floats: dict[torch.dtype, torch.dtype]
