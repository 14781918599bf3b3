"""Running the user's model on other tensors, and giving it back exactly as it was."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and then buffers, a tied one under its first name alone."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


def half_types(model: nn.Module) -> set[torch.dtype]:
    return {x.dtype for x in named_tensors(model).values()} & {torch.float16, torch.bfloat16}


@contextlib.contextmanager
def borrowed(model: nn.Module, tensors: Mapping[str, Tensor], *, evaluate: bool) -> Iterator[None]:
    """Put `tensors` in place of the model's own. What forward sets on a module is undone too."""
    replacements = {id(tensor): tensors[name] for name, tensor in named_tensors(model).items()}
    saved: list[tuple[Any, Any]] = []
    for module in model.modules():
        containers = [x for x in vars(module).values() if isinstance(x, dict | list | set)]
        saved += [(x, list(x.items() if isinstance(x, dict) else x)) for x in containers]
        saved.append((vars(module), list(vars(module).items())))
    try:
        # Also where a module keeps a second reference to a weight, as RNNs do in a list.
        for container, items in saved:
            if not isinstance(container, set):
                for key, item in items if isinstance(container, dict) else enumerate(items):
                    if id(item) in replacements:
                        container[key] = replacements[id(item)]
        if evaluate:
            model.eval()
        yield
    finally:
        for container, items in saved:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(items)
