"""Answering the questions about dynamic sizes that come up in a trace, by who asks.

The model's code gets the answer for the traced sizes, which becomes a condition of the artifact.
So does a check of torch's, since eager fails without it. But most questions are torch looking for
a shortcut or choosing strides. Those are sent down the general path, and leave no condition.
"""

from __future__ import annotations

import enum
import os
import re
import sys
from types import FrameType
from typing import Any, Protocol

import numpy as np
import sympy
import torch

from trainmod.arrays import Array
from trainmod.frontends.torch import compat
from trainmod.frontends.torch.sizes.expressions import from_torch
from trainmod.frontends.torch.tracing.location import Location, frames_from, is_users, locate
from trainmod.ir import dims
from trainmod.ir.samples import Samples

_MESSENGERS = {*compat.QUESTION_FILES, __file__}
# Torch's functions that work out strides, which a graph does not have.
_LAYOUT = re.compile("contiguous|stride|should_swap|memory_format|channels_last|overlapping")
# Torch's Python code that a model runs as it would its own.
_LAYERS = tuple(os.path.dirname(x.__file__ or "") for x in (torch.nn, torch.distributions))
# Calls whose C++ asks only about strides.
_LAYOUT_CALLS = (
    *(torch.reshape, torch.Tensor.reshape, torch.Tensor.reshape_as, torch.Tensor.contiguous),
    *(torch.flatten, torch.Tensor.flatten, torch.adaptive_avg_pool1d),
)


class Asker(enum.Enum):
    MODEL = enum.auto()
    CHECK = enum.auto()
    LAYOUT = enum.auto()
    LAYER = enum.auto()
    TORCH = enum.auto()


class CountReader(Protocol):
    """What answers the questions that have a count in them: a size that depends on values."""

    def knows(self, question: Any) -> bool | None: ...

    def answer(self, question: Any, default: bool | None, asker: Asker) -> int: ...


class Generality(enum.Enum):
    """How far a trace avoids conditions. A model that fails with one is tried with the next."""

    FULL = enum.auto()
    # A slice such as `x[:, 1:2]` is taken not to be empty, so that it broadcasts.
    NONEMPTY = enum.auto()
    # Slices and torch's shortcuts are as they are at the traced sizes.
    NONE = enum.auto()


class Environment(compat.SymbolTable):
    """Torch's table of symbols. Its `guards` hold only what the graph relies on."""

    reader: CountReader

    def __init__(self, generality: Generality) -> None:
        super().__init__()
        self.generality = generality
        self.samples = Samples({})
        # Formulas and their traced values, where another value may or may not change the result.
        self.doubts: dict[Any, int] = {}
        # Every answer that the model's code was given.
        self.branches: dict[Any, None] = {}
        # Whether a condition comes from the sizes that happened to be traced.
        self.depends_on_hints = False
        self.has_failed = False
        self.replaced_at: dict[Any, Location] = {}
        self._open: dict[Any, None] = {}
        self._allowed: tuple[int, Array] = (0, np.array([True]))
        self._values: dict[Any, Array | None] = {}

    def answer(self, question: Any, traced: Any, default: bool | None) -> bool | None:
        asker = _asker(sys._getframe(), question)
        asker = Asker.TORCH if asker is Asker.LAYER else asker
        if isinstance(traced, bool):
            return self._answer(question, traced, default, asker)
        # It asks for a size as a plain number.
        self.depends_on_hints |= asker is Asker.TORCH
        if asker is Asker.MODEL:
            self.branches[sympy.Eq(question, traced)] = None
        return None

    def answer_on_data(self, question: Any, default: bool | None) -> int:
        asker = _asker(sys._getframe(), question)
        if self.is_probing():
            return asker is Asker.CHECK or self.reader.answer(question, default, Asker.LAYOUT)
        return self.reader.answer(question, default, asker)

    def _answer(self, question: Any, hint: bool, default: bool | None, asker: Asker) -> bool | None:
        """The answer, if it needs no condition. `default` leads to a path that suits any size."""
        fact = question if hint else sympy.Not(question)
        is_torchs = asker in (Asker.TORCH, Asker.LAYOUT)
        if is_torchs and _skips_a_shortcut(fact):
            return hint
        if asker is Asker.MODEL:
            self.branches[fact] = None
        if self.always(fact):
            return hint if self.samples.is_complete or asker is Asker.LAYOUT else None
        if asker is Asker.CHECK:
            self.has_failed |= not hint
            return None
        is_shortcut = is_torchs and default is not None and _skips_a_shortcut(sympy.Not(fact))
        if is_shortcut and self.generality is not Generality.NONE:
            return default
        if asker is Asker.LAYOUT:
            return hint
        if self.values(fact) is not None and self.holds_above_one(fact):
            self.doubts[fact] = 1
            return hint
        self.depends_on_hints |= is_torchs
        return None

    def on_elimination(self, symbol: sympy.Symbol) -> None:
        self.replaced_at.setdefault(symbol, locate(frames_from(sys._getframe()), {}))

    def branch(self, question: Any) -> bool:
        """The answer to a comparison that the model hands to torch, as in `is_causal=n > 1`."""
        if compat.hint(question) is None:
            return bool(self.reader.answer(compat.formula(question), None, Asker.MODEL))
        answer = self._answer(compat.formula(question), compat.hint(question), None, Asker.MODEL)
        return self.assume(question) if answer is None else answer

    def decide(self, question: Any) -> bool | None:
        """The answer to `question` if it is the same at all sizes, and else None."""
        if isinstance(question, bool):
            return question
        if compat.hint(question) is None:
            return self.reader.knows(compat.formula(question))
        fact = question if compat.hint(question) else torch.sym_not(question)
        if self.generality is Generality.NONE or self.always(compat.formula(fact)):
            compat.check(fact)
            return bool(compat.hint(question))
        self._open[compat.formula(fact)] = None
        return None

    def count_decided(self) -> int:
        """How many questions that `decide` left open have been settled by later conditions."""
        return sum(map(self.always, self._open))

    def doubt(self, size: Any) -> None:
        """Go on with the traced value of `size`, and have others tried before they are accepted."""
        if isinstance(size, torch.SymInt | torch.SymBool):
            formula, traced = compat.formula(size), compat.hint(size)
            if self.values(formula) is None:
                compat.fix(size)
            elif formula.free_symbols:
                self.doubts[formula] = int(traced)
                if isinstance(size, torch.SymBool):
                    self.branches[formula] = None

    def values(self, formula: Any) -> Array | None:
        """`formula` at each sample, or None if it is not integer arithmetic on the sizes."""
        if formula not in self._values:
            try:
                self._values[formula] = self.samples.of(dims.to_extent(from_torch(formula)))
            except (NotImplementedError, KeyError):
                self._values[formula] = None
        return self._values[formula]

    def allowed(self) -> Array:
        """Which samples meet the conditions so far."""
        count, allowed = self._allowed
        for guard in self.guards[count:]:
            if (meets := self.values(guard.expr)) is not None:
                allowed = allowed & (meets != 0)
        self._allowed = len(self.guards), allowed
        return allowed

    def always(self, fact: Any) -> bool:
        """Whether `fact` holds at every allowed sample. Only of complete samples is that proof."""
        return self._holds(fact, self.allowed())

    def holds_above_one(self, fact: Any) -> bool:
        """Whether `fact` is proved for all allowed sizes but 1."""
        if self.samples.is_complete:
            above_one = np.min(list(self.samples.sizes.values()), axis=0) > 1
            return self._holds(fact, self.allowed() & above_one)
        return self.proves(fact, least=2)

    def _holds(self, fact: Any, where: Array) -> bool:
        values = self.values(fact)
        return values is not None and bool(where.any() and ((values != 0) | ~where).all())


def _asker(frame: FrameType, question: Any) -> Asker:
    """C++ has no frame, but it calls a node's methods, where Python goes through a SymBool's."""
    is_python = False
    while frame.f_code.co_filename in _MESSENGERS and frame.f_back is not None:
        if frame.f_code.co_name in compat.CHECK_FUNCTIONS:
            return Asker.CHECK
        is_python = frame.f_code.co_filename != compat.SYM_NODE_FILE
        if not is_python and compat.asks_about_strides(frame, question):
            return Asker.LAYOUT
        frame = frame.f_back
    if is_users(frame.f_code.co_filename) or frame.f_code.co_filename.startswith("<"):
        return Asker.MODEL if is_python else Asker.TORCH
    is_intercepted = frame.f_code.co_name == "__torch_function__"
    if is_intercepted and frame.f_locals.get("func") in _LAYOUT_CALLS:
        return Asker.LAYOUT
    # A sort of the strides compares them in a method of its key.
    asking = frame.f_back if frame.f_code.co_name == "__lt__" and frame.f_back else frame
    if _LAYOUT.search(asking.f_code.co_qualname):
        return Asker.LAYOUT
    is_layer = is_python and frame.f_code.co_filename.startswith(_LAYERS)
    return Asker.LAYER if is_layer else Asker.TORCH


def _skips_a_shortcut(fact: Any) -> bool:
    """Torch has shortcuts for sizes that are 0, 1 or equal. The path without them is general."""
    if isinstance(fact, sympy.Ne):
        return True
    if isinstance(fact, sympy.And):
        return all(map(_skips_a_shortcut, fact.args))
    return isinstance(fact, sympy.Or) and any(map(_skips_a_shortcut, fact.args))
