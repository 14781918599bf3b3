"""What makes a function a pass: it states its conditions, and can be checked and dumped.

With TRAINMOD_CHECK_PASSES=1, as in the tests, the graph is verified after each pass. With
TRAINMOD_DUMP_PASSES=FOLDER, it is written there after each.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeAlias

from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.primitive import Primitive
from trainmod.ir.printer import format_graph
from trainmod.ir.verifier import MalformedGraphError, example_type, verify

Options = ParamSpec("Options")
Pass: TypeAlias = Callable[Concatenate[Graph, Options], Graph]


def graph_pass(
    *, requires: Sequence[Callable[[Graph], bool]] = (), removes: Collection[Primitive] = ()
) -> Callable[[Pass[Options]], Pass[Options]]:
    """Mark a rewrite that keeps the type of each result.

    It may rely on `requires` holding for the graph that it is given, and leaves none of `removes`.
    """

    def decorate(rewrite: Pass[Options]) -> Pass[Options]:
        name = rewrite.__name__

        @functools.wraps(rewrite)
        def run(graph: Graph, /, *args: Options.args, **kwargs: Options.kwargs) -> Graph:
            if _is_checking():
                _check_requirements(name, graph, requires)
            try:
                result = rewrite(graph, *args, **kwargs)
            except ValueError as error:  # from a shape rule
                raise MalformedGraphError(f"in {name}: {error}") from error
            observe(name, result, graph, removes)
            return result

        return run

    return decorate


def observe(
    stage: str, graph: Graph, before: Graph | None = None, removed: Collection[Primitive] = ()
) -> None:
    """Dump and check what `stage` has made, where the environment asks for that."""
    if folder := os.environ.get("TRAINMOD_DUMP_PASSES"):
        os.makedirs(folder, exist_ok=True)
        path = Path(folder, f"{len(os.listdir(folder)):03}-{stage}.txt")
        path.write_text(format_graph(graph), encoding="utf-8")
    if _is_checking():
        try:
            _check(graph, before, removed)
        except MalformedGraphError as error:
            raise MalformedGraphError(f"after {stage}: {error}") from error


def _is_checking() -> bool:
    return os.environ.get("TRAINMOD_CHECK_PASSES", "") not in ("", "0")


def _check_requirements(
    name: str, graph: Graph, conditions: Sequence[Callable[[Graph], bool]]
) -> None:
    for condition in conditions:
        if not condition(graph):
            raise MalformedGraphError(f"{name} requires that the graph {condition.__name__}")


def _check(graph: Graph, before: Graph | None, removed: Collection[Primitive]) -> None:
    verify(graph, sound=set(before or ()))
    if left := {value.op.name for value in graph if value.op in removed}:
        raise MalformedGraphError(f"the graph still has {', '.join(sorted(left))}")
    if before is not None:
        old = [example_type(x) for x in before.results]
        new = [example_type(x) for x in graph.results]
        if old != new:
            raise MalformedGraphError(f"the results were {old}, and are {new}")


def has_no_placeholders(graph: Graph) -> bool:
    return not any(value.op in prims.PLACEHOLDERS for value in graph)


def has_no_twins(graph: Graph) -> bool:
    """Whether no operation is done twice on the same inputs, as after `simplify`."""
    keys = [(x.op, x.inputs, *x.attrs.items()) for x in graph if x.inputs]
    return len(set(keys)) == len(keys)


def has_channels_first(graph: Graph) -> bool:
    return not any(value.attrs.get("channels_last") for value in graph)
