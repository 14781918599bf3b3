"""What a method takes and gives, and the split of a joint graph's flat list of outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from trainmod.errors import ArtifactError
from trainmod.module.manifest import MethodManifest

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
    are those of `evaluate`, and are empty if the artifact has no eval graph. An inference
    method has no `fqns`, and its `outputs` are its `eval_outputs`.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    eval_inputs: tuple[TensorSpec, ...]
    eval_outputs: tuple[TensorSpec, ...]
    fqns: tuple[str, ...]
    gradients_index: int
    parameters_index: int


@dataclass(frozen=True)
class JointResults(Generic[T]):
    """The parts of a joint graph's flat list: [outputs | gradients | parameters]."""

    outputs: list[T]
    gradients: dict[str, T]
    parameters: dict[str, T]

    def flat(self) -> list[T]:
        return [*self.outputs, *self.gradients.values(), *self.parameters.values()]


@dataclass(frozen=True)
class JointTables:
    """The index and FQN tables, which say where a joint graph's flat list is cut."""

    gradients_index: int
    fqns: tuple[str, ...]

    @classmethod
    def of(cls, method: MethodManifest) -> JointTables:
        return cls(len(method.outputs), method.parameters)

    @property
    def parameters_index(self) -> int:
        return self.gradients_index + len(self.fqns)

    @property
    def length(self) -> int:
        """How long the flat list is."""
        return self.parameters_index + len(self.fqns)

    @property
    def gradient_range(self) -> range:
        return range(self.gradients_index, self.parameters_index)

    def split(self, flat: Sequence[T]) -> JointResults[T]:
        return JointResults(*_cut(flat, self.fqns, self.fqns))

    def positions(self) -> JointResults[int]:
        """Where each part's entries are in the flat list."""
        return self.split(range(self.length))


@dataclass(frozen=True)
class StepResults(Generic[T]):
    """The parts of what a step computes: [outputs | gradients | updates].

    That is the list that the compiler and the lowerings work on. It has no parameters, which need
    no computing, but has each buffer's value after the step.
    """

    outputs: list[T]
    gradients: dict[str, T]
    updates: dict[str, T]

    def flat(self) -> list[T]:
        return [*self.outputs, *self.gradients.values(), *self.updates.values()]


def step_length(method: MethodManifest) -> int:
    """How many results a step of `method` computes."""
    return len(method.outputs) + len(method.parameters) + len(method.buffers)


def split_step(
    flat: Sequence[T], parameters: Sequence[str], buffers: Sequence[str]
) -> StepResults[T]:
    """The results of a step that trains `parameters` and updates `buffers`."""
    return StepResults(*_cut(flat, parameters, buffers))


def _cut(
    flat: Sequence[T], middle: Sequence[str], last: Sequence[str]
) -> tuple[list[T], dict[str, T], dict[str, T]]:
    """Cut `flat` in three. The second and third parts have an entry for each of these FQNs."""
    last_index = len(flat) - len(last)
    middle_index = last_index - len(middle)
    return (
        list(flat[:middle_index]),
        dict(zip(middle, flat[middle_index:last_index], strict=True)),
        dict(zip(last, flat[last_index:], strict=True)),
    )


def check_tables(
    method: str, length: int, gradients_index: int, parameters_index: int, fqns: Sequence[str]
) -> JointTables:
    """The tables that a file gives, unless they cannot describe a flat list of this length."""
    tables = JointTables(gradients_index, tuple(fqns))
    is_consistent = parameters_index == tables.parameters_index and length == tables.length
    if len(set(fqns)) != len(fqns):
        problem = "they list a weight twice"
    elif gradients_index <= 0 or not fqns or not is_consistent:
        problem = (
            f"they name {len(fqns)} weights, with gradients from output {gradients_index} and "
            f"parameters from output {parameters_index}, but there are {length} outputs"
        )
    else:
        return tables
    raise ArtifactError(
        f"the training tables of method {method!r} disagree with its outputs: {problem}. "
        "Export the model again."
    )
