"""What Keras 3 does on its torch backend that cannot be traced, and what replaces it."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from trainmod.frontends.torch.process import replaced_here

_RANDOM = "keras.src.backend.torch.random"


def _generator(original: Callable[[Any], Any], seed: Any) -> Any:
    """Keras seeds a generator from a counter at each draw. An artifact has its own counter."""
    if isinstance(seed, sys.modules[_RANDOM].SeedGenerator):
        seed.next()
    elif seed is not None:  # an integer asks for the same numbers at every call
        return original(seed)
    return None


def _recurrence(
    original: Callable[..., Any], step: Any, inputs: Any, *args: Any, **options: Any
) -> Any:
    """Unless it is unrolled, Keras's loop lists the batch's rows, which fixes their number."""
    if (
        not isinstance(inputs, Tensor)
        or options.get("time_major")
        or isinstance(inputs.shape[0], int)
    ):
        return original(step, inputs, *args, **options)
    if options.get("go_backwards"):  # the unrolled loop cannot reverse a mask
        inputs, mask = inputs.flip(1), options.get("mask")
        options |= {"go_backwards": False, "mask": None if mask is None else mask.flip(1)}
    return original(step, inputs, *args, **options | {"unroll": True})


_REPLACEMENTS: dict[tuple[str, str], Callable[..., Any]] = {
    (_RANDOM, "torch_seed_generator"): _generator,
    ("keras.src.backend.torch.rnn", "rnn"): _recurrence,
}


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """Put the replacements in place for this thread, if Keras is in use."""
    with contextlib.ExitStack() as stack:
        for (module, name), replacement in _REPLACEMENTS.items():
            owner = sys.modules.get(module)
            if (original := getattr(owner, name, None)) is not None:
                stack.enter_context(
                    replaced_here(owner, name, functools.partial(replacement, original))
                )
        yield
