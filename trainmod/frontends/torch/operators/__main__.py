"""Print how an operator is handled: `python -m trainmod.frontends.torch.operators add.Tensor`."""

from __future__ import annotations

import argparse
import functools
import inspect
from collections.abc import Sequence
from typing import Any

from trainmod.frontends.torch.compat import OpOverload
from trainmod.frontends.torch.operators import schemas
from trainmod.frontends.torch.operators.table import Handling, Way, function_handling, handling


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Print how the export handles a torch operator.")
    parser.add_argument("name", help="such as gelu, add.Tensor, aten.add.Tensor or prims::sin")
    name = parser.parse_args(argv).name
    found = {str(op): handling(op) for op in _overloads_named(name)}
    if not found and (ways := function_handling(name)):
        found = {name: ways}
    if not found:
        parser.error(f"torch has no operator {name!r}. Pass the name that an ExportError gives.")
    for title, ways in found.items():
        print(title)
        _print_ways(ways)


def _overloads_named(name: str) -> list[OpOverload]:
    """The overloads that `[namespace.]operator[.overload]` stands for."""
    for full_name in (f"aten.{name}", name.replace("::", ".")):
        namespace, _, rest = full_name.partition(".")
        operator, _, overload = rest.partition(".")
        if found := schemas.overloads(operator, namespace):
            return [op for op in found if not overload or str(op) == full_name]
    return []


def _print_ways(ways: Handling) -> None:
    if not ways:
        print("  refused")
    for way, function in ways.items():
        if function is None and way in (Way.VIEW_CHANGE, Way.WRITING_DECOMPOSITION):
            print("  refused")
            continue
        print(f"  {way.name.lower().replace('_', ' ')}: {way.value}")
        if function is not None and way is not Way.COMPOSITE:
            print(f"    {_source(function)}")


def _source(function: Any) -> str:
    """The name of a function and where it is defined."""
    if isinstance(function, OpOverload):
        return str(function)
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    if not inspect.isfunction(function):
        return repr(function)
    code = function.__code__
    return f"{code.co_name}, at {code.co_filename}:{code.co_firstlineno}"


if __name__ == "__main__":
    main()
