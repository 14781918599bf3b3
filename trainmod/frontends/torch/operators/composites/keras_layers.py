"""What Keras 3 does on its torch backend that cannot be traced, and what replaces it."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from trainmod.frontends.torch.process import replaced_here

_RANDOM = "keras.src.backend.torch.random"


def _generator(original: Callable[[Any], Any], seed: Any) -> Any:
    """Keras seeds a generator from a counter at each draw. An artifact has its own counter."""
    if isinstance(seed, sys.modules[_RANDOM].SeedGenerator):
        seed.next()
    elif seed is not None:  # an integer asks for the same numbers at every call
        return original(seed)
    return None


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """Put the replacements in place for this thread, if Keras is in use."""
    random = sys.modules.get(_RANDOM)
    with contextlib.ExitStack() as stack:
        if (original := getattr(random, "torch_seed_generator", None)) is not None:
            generator = functools.partial(_generator, original)
            stack.enter_context(replaced_here(random, "torch_seed_generator", generator))
        yield
