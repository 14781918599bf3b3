"""Sequences, which are lists, and optional values, which may be None."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trainmod.frontends.onnx.graph import Graph
from trainmod.frontends.onnx.operators.registry import Call, operator
from trainmod.frontends.onnx.values import (
    Known,
    single,
)


@operator("SequenceEmpty")
def empty(*, dtype: int | None = None) -> list[Any]:
    return []


@operator("SequenceConstruct", raw=["items"])
def construct(*items: Any) -> list[Any]:
    return list(items)


@operator("SequenceLength", raw=["sequence"])
def length(sequence: list[Any]) -> Known:
    return Known.of([len(sequence)], [], torch.int64)


@operator("SequenceAt", raw=["sequence"], numbers=["position"])
def item_at(sequence: list[Any], position: Any) -> Any:
    return sequence[single(position)]


@operator("SequenceInsert", raw=["sequence", "item"], numbers=["position"])
def insert(sequence: list[Any], item: Any, position: Any = None) -> list[Any]:
    index = len(sequence) if position is None else single(position)
    return [*sequence[:index], item, *sequence[index:]]


@operator("SequenceErase", raw=["sequence"], numbers=["position"])
def erase(sequence: list[Any], position: Any = -1) -> list[Any]:
    rest = list(sequence)
    del rest[single(position)]
    return rest


@operator("SplitToSequence", numbers=["split"])
def split_to_sequence(
    x: Tensor, split: Any = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    if split is None and not keepdims:
        return list(x.unbind(axis))
    return list(x.split(1 if split is None else split, axis))


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return torch.stack(sequence, axis) if new_axis else torch.cat(sequence, axis)


@operator("SequenceMap", raw=["inputs"], is_pure=False)
def map_over(*inputs: Any, body: Graph, call: Call) -> tuple[list[Any], ...]:
    rows = [
        call.runner.run(body, [x[i] if isinstance(x, list) else x for x in inputs])
        for i in range(len(inputs[0]))
    ]
    return tuple([row[i] for row in rows] for i in range(len(body.outputs)))


@operator("Optional", "OptionalGetElement", raw=["x"])
def optional(x: Any = None, *, type: Any = None) -> Any:
    return x


@operator("OptionalHasElement", raw=["x"])
def has_element(x: Any = None) -> Known:
    return Known.of([x is not None], [], torch.bool)
