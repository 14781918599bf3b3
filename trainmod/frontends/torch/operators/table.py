"""The one place to look up how a torch operator is handled.

`handling(op)` gives the ways in the order that they are tried, and the tracer follows it. To print
it, run `python -m trainmod.frontends.torch.operators NAME`.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

import torch

from trainmod.frontends.torch import compat
from trainmod.frontends.torch.compat import OpOverload
from trainmod.frontends.torch.operators import composites, schemas
from trainmod.frontends.torch.operators.randomness import DRAWS
from trainmod.frontends.torch.operators.rules import DECOMPOSITIONS, RULES, complex_numbers
from trainmod.frontends.torch.operators.selections import NEED_ENTRIES, SELECTIONS, check_entries
from trainmod.frontends.torch.sizes import sized_forms, sized_views


class Way(enum.Enum):
    """The ways to handle an operator, from the first to see a call to the last."""

    # Above autograd, which differentiates what they call.
    SIZED_FORM = "with a dynamic size, our own form of the Python function"
    SUBSTITUTE = "our own form, in other operators"
    SPECIAL_CASE = "for some arguments, our own form in other operators"

    # In the tracer, which needs no rule for these.
    QUERY = "answered by torch, and not recorded"
    ASSERTION = "a check when the graph runs, if it is of values"
    READ = "the value of a constant; else a size, or a branch of which each way is traced"
    VIEW_CHANGE = "the tensor becomes this view of what it was"
    DRAW = "computed from uniform random numbers"
    SELECTION = "with a mask or counts, other operators and a size that depends on values"
    NEEDS_ENTRIES = "of a selection, a check that it is not empty"
    WRITE = "this plain form is computed, and stored in the argument"
    WRITING_DECOMPOSITION = "other operators, which write to the arguments"
    COMPOSITE = "torch defines it by other operators"

    # In the tracer, which finds the shape of the result and then its value.
    SIZED_SHAPE = "with a dynamic size, our own formula for the result's shape"
    CONVOLUTION_SHAPE = "torch's shape, without the conditions that only pick its kernel"
    STRIDED_VIEW = "a gather from the tensor's storage"
    COMPLEX_RULE = "with a complex tensor, primitives on its two parts"
    RULE = "primitives"
    DECOMPOSITION = "other operators"


# Each way with its function, or with None where the tracer needs none or there is none.
Handling = dict[Way, Any]


def _is_in_range(size: Any, min: int | None = None, max: int | None = None) -> tuple[Any, str]:
    holds = (min is None or size >= min) & (max is None or size <= max)
    return holds, f"a size must be from {min} to {max}"


def _are_equal(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a == b).all() if a.shape == b.shape else torch.zeros((), dtype=torch.bool)


_QUERIES = {
    "prim::device",
    "prim::layout",
    "aten::_has_same_storage_numel",
    "aten::dim",
    "aten::is_contiguous",
    "aten::is_non_overlapping_and_dense",
    "aten::is_same_size",
    "aten::is_strides_like_format",
    "aten::sym_is_contiguous",
    "aten::sym_numel",
    "aten::sym_size",
    "aten::sym_storage_offset",
    "aten::sym_stride",
}
_ASSERTIONS: dict[str, Callable[..., Any]] = {
    "aten::_assert_async": lambda holds, message="": (holds, message),
    "aten::_assert_scalar": lambda holds, message: (holds, message),
    "aten::_assert_tensor_metadata": lambda *_, **__: (True, ""),
    "aten::sym_constrain_range": _is_in_range,
    "aten::sym_constrain_range_for_size": _is_in_range,
}
# Forward-mode derivatives start from zeros that have no memory, on which fake kernels fail.
_COMPOSITES = {"aten::_efficientzerotensor": torch.zeros}
# Each gives the scalar tensor that the operator reads.
_READERS: dict[str, Callable[..., Any]] = {
    "aten::_local_scalar_dense": lambda x: x,
    "aten::allclose": lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
    "aten::equal": _are_equal,
}


def handling(op: OpOverload) -> Handling:
    """The ways in which `op` is handled, in order. A call that none of them takes is refused."""
    return _above_autograd(op) | _in_tracer(op)


def function_handling(name: str) -> Handling:
    """What is done to torch's Python functions of this name, before they call an operator."""
    for function, form in sized_forms.FORMS.items():
        if function.__name__ == name:
            return {Way.SIZED_FORM: form}
    return {}


def _above_autograd(op: OpOverload) -> Handling:
    ways = function_handling(compat.schema(op).name.removeprefix("aten::"))
    if substitute := composites.substitutes().get(op):
        ways[Way.SUBSTITUTE] = substitute
    if special := composites.SPECIAL_CASES.get(op):
        ways[Way.SPECIAL_CASE] = special
    return ways


def _in_tracer(op: OpOverload) -> Handling:
    name = compat.schema(op).name
    if name in _QUERIES or op.namespace == "profiler":
        return {Way.QUERY: None}
    if name in _ASSERTIONS:
        return {Way.ASSERTION: _ASSERTIONS[name]}
    if name in _READERS:
        return {Way.READ: _READERS[name]}
    if torch.Tag.inplace_view in op.tags:
        plain = schemas.plain_form(op)
        return {Way.VIEW_CHANGE: plain if plain is not None and plain.is_view else None}
    if name in _COMPOSITES:
        return {Way.COMPOSITE: _COMPOSITES[name]}
    if op in DRAWS:
        return {Way.DRAW: DRAWS[op]}
    ways: Handling = {Way.SELECTION: SELECTIONS[name]} if name in SELECTIONS else {}
    if name in NEED_ENTRIES:
        ways[Way.NEEDS_ENTRIES] = check_entries
    # A rule may write to its arguments, but not to `out`.
    if compat.schema(op).is_mutable and (name not in RULES or schemas.out_names(op)):
        return ways | _writing(op)
    if name not in RULES and (kernel := compat.composite_kernel(op)):
        return ways | {Way.COMPOSITE: kernel}
    return ways | _computing(op)


def _writing(op: OpOverload) -> Handling:
    if plain := schemas.plain_form(op):
        return {Way.WRITE: plain}
    return {Way.WRITING_DECOMPOSITION: _decomposition(op)}


def _computing(op: OpOverload) -> Handling:
    name = compat.schema(op).name
    if name == "aten::as_strided":
        return {Way.STRIDED_VIEW: None}
    is_convolution = name.startswith("aten::convolution")
    found = {
        Way.SIZED_SHAPE: sized_views.SHAPES.get(op),
        Way.CONVOLUTION_SHAPE: sized_views.convolution if is_convolution else None,
        Way.COMPLEX_RULE: complex_numbers.rule_for if complex_numbers.has_rule(name) else None,
        Way.RULE: RULES.get(name),
        Way.DECOMPOSITION: _decomposition(op),
    }
    return {way: function for way, function in found.items() if function is not None}


def _decomposition(op: OpOverload) -> Callable[..., Any] | None:
    """Ours, or else torch's."""
    return DECOMPOSITIONS.get(compat.schema(op).name) or compat.decomposition(op)
