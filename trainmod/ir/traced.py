"""What a front end hands to the compiler: graphs as they were traced, weights, and size facts."""

from __future__ import annotations

from dataclasses import dataclass, field

from trainmod.arrays import Array
from trainmod.extents import Extent
from trainmod.ir.program import JointMethod


@dataclass(frozen=True, kw_only=True)
class SizeFacts:
    """What tracing found out about a method's dynamic dimensions, each by its symbol."""

    # The least size, and the greatest if there is one.
    bounds: dict[str, tuple[int, int | None]]
    # The size in the example batch, with room to grow for a cache or an empty dimension.
    examples: dict[str, int]
    # The relations between sizes that the traced code relied on.
    conditions: tuple[Extent, ...]


@dataclass(frozen=True, kw_only=True)
class TracedMethod:
    """One method's graphs, before any pass, and the names of their results."""

    graphs: JointMethod
    # The training graph gives `outputs`, a gradient for each of `parameters`, and a new value for
    # each of `buffers`.
    outputs: tuple[str, ...]
    parameters: tuple[str, ...]
    buffers: tuple[str, ...]
    # The eval graph gives `eval_outputs`, of which `predict` gives `inference_outputs` by default.
    eval_outputs: tuple[str, ...]
    inference_outputs: tuple[str, ...]
    sizes: SizeFacts


@dataclass(frozen=True, kw_only=True)
class TracedProgram:
    methods: dict[str, TracedMethod]
    # The first values of every method's parameters and buffers, by FQN.
    state: dict[str, Array]
    # The weights that training leaves alone, by FQN. The graphs hold them as constants.
    frozen: dict[str, Array]
    # The size of each that they hold as a stored matrix instead.
    stored_bytes: dict[str, int] = field(default_factory=dict)
