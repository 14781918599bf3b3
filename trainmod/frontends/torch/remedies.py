"""The settings that turn off the well-known techniques which an artifact cannot hold."""

from __future__ import annotations

import ast
import contextlib
import linecache
import re

from trainmod.frontends.torch.tracing.location import Location

_SPEC_AUGMENT = (
    "This is SpecAugment, whose masks are random numbers drawn with NumPy, and an artifact runs no "
    "Python. Set `apply_spec_augment=False` in the model's config, and mask the inputs instead."
)
_LAYER_DROP = (
    "This is LayerDrop, which skips layers at random, and an artifact runs every layer. Set "
    "`layerdrop=0.0` in the model's config (or `encoder_layerdrop` and `decoder_layerdrop`)."
)


def known_remedy(location: Location) -> str | None:
    """The cause and the setting, if the code at `location` is one of these techniques."""
    source = _function_at(location)
    if re.search(r"(?i)spec_?aug", source) and re.search(r"\b(np|numpy)\.random\b", source):
        return _SPEC_AUGMENT
    code = linecache.getline(location.file or "", location.line)
    is_the_test = re.search(r"(?i)layer_?drop|skip_the_layer|dropout_probability", code)
    return _LAYER_DROP if is_the_test and re.search(r"(?i)layer_?drop", source) else None


def known_remedy_in(description: str) -> str | None:
    """`known_remedy`, for the first place that `description` names."""
    place = re.search(r", at (.+?):(\d+)\b", description)
    return known_remedy(Location(None, place[1], int(place[2]))) if place else None


def _function_at(location: Location) -> str:
    """The source of the outermost function that has this line."""
    lines = linecache.getlines(location.file or "")
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(ast.parse("".join(lines))):
            if isinstance(node, ast.FunctionDef):
                span = range(node.lineno, (node.end_lineno or 0) + 1)
                if location.line in span:
                    return "".join(lines[number - 1] for number in span)
    return ""
