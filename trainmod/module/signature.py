"""What a method takes and gives, and the split of a joint graph's flat list of outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from trainmod.errors import ArtifactError

T = TypeVar("T")


class TensorSpec(NamedTuple):
    """A tensor's name, its shape with `None` for a dynamic dimension, and its NumPy dtype."""

    name: str
    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class Signature:
    """One method of an artifact.

    Its joint graph returns the user outputs, then from `gradients_index` a gradient for each of
    `fqns`, then from `parameters_index` the weights themselves. `eval_inputs` and `eval_outputs`
    are those of `evaluate`, and are empty if the artifact has no eval graph.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    eval_inputs: tuple[TensorSpec, ...]
    eval_outputs: tuple[TensorSpec, ...]
    fqns: tuple[str, ...]
    gradients_index: int
    parameters_index: int


def check_tables(
    method: str, outputs: int, gradients_index: int, parameters_index: int, fqns: Sequence[str]
) -> None:
    """Refuse index and FQN tables that cannot describe a joint graph with this many outputs."""
    count = len(fqns)
    if len(set(fqns)) != count:
        problem = "they list a weight twice"
    elif not (
        gradients_index > 0
        and count > 0
        and parameters_index == gradients_index + count
        and outputs == parameters_index + count
    ):
        problem = (
            f"they name {count} weights, with gradients from output {gradients_index} and "
            f"parameters from output {parameters_index}, but there are {outputs} outputs"
        )
    else:
        return
    raise ArtifactError(
        f"the training tables of method {method!r} disagree with its outputs: {problem}. "
        "Export the model again."
    )


def split(
    method: str, signature: Signature, flat: Sequence[T]
) -> tuple[dict[str, T], dict[str, T]]:
    """The gradients and the parameters in a joint graph's flat list, each by FQN."""
    first, second, fqns = signature.gradients_index, signature.parameters_index, signature.fqns
    check_tables(method, len(flat), first, second, fqns)
    return (
        dict(zip(fqns, flat[first:second], strict=True)),
        dict(zip(fqns, flat[second:], strict=True)),
    )
