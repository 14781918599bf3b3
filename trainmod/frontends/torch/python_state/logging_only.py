"""Telling from its source that an `if` only logs, for when its branch cannot be traced."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Sequence, Set

_WRITERS = {
    *("print", "pprint", "write", "flush", "warn", "log", "debug", "info", "warning", "error"),
    *("add_scalar", "add_scalars", "add_histogram", "add_image", "add_text", "log_metric"),
}


def only_logs(file: str, line: int) -> bool:
    """Whether `line` is the test of an `if` that prints, and sets only variables of its own."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return False
    functions = [x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef) and _spans(x, line)]
    # The outermost function, since an inner one may set its variables.
    for node in ast.walk(functions[0]) if functions else ():
        if isinstance(node, ast.If) and _spans(node.test, line):
            inside = set(ast.walk(node))
            others = [x for x in ast.walk(functions[0]) if x not in inside]
            shared = {x.id for x in others if isinstance(x, ast.Name)}
            for x in others:
                shared.update(x.names if isinstance(x, ast.Global | ast.Nonlocal) else ())
            return _all_log([node], shared)
    return False


def _spans(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _all_log(statements: Sequence[ast.stmt], shared: Set[str]) -> bool:
    return all(_logs(statement, shared) for statement in statements)


def _logs(statement: ast.stmt, shared: Set[str]) -> bool:
    match statement:
        case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(_, name))):
            return name in _WRITERS
        case ast.Assign(targets):
            return all(_is_own(target, shared) for target in targets)
        case ast.If(_, body, otherwise):
            return _all_log(body + otherwise, shared)
        case ast.For(target, _, body, otherwise):
            return _is_own(target, shared) and _all_log(body + otherwise, shared)
        case ast.With(_, body):
            return _all_log(body, shared)
    return False


def _is_own(target: ast.expr, shared: Set[str]) -> bool:
    if isinstance(target, ast.Tuple):
        return all(_is_own(part, shared) for part in target.elts)
    return isinstance(target, ast.Name) and target.id not in shared
