"""Answering Python code that reads a value which changes from batch to batch.

A whole number becomes a symbol, which can be a size. A truth is decided as `Ways` says, and the
trace then holds only where that answer does.
"""

from __future__ import annotations

import functools
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch

from trainmod.errors import ExportError
from trainmod.frontends.torch import compat
from trainmod.frontends.torch.branches import messages
from trainmod.frontends.torch.branches.guards import is_of_counts
from trainmod.frontends.torch.branches.numbers import CASTS
from trainmod.frontends.torch.branches.ways import Answers, Decision, Key, Site, Ways
from trainmod.frontends.torch.sizes.questions import Asker
from trainmod.frontends.torch.sizes.symbols import Symbols
from trainmod.frontends.torch.tracing.location import Location, frames_from, is_users
from trainmod.frontends.torch.tracing.trace import TraceAgain
from trainmod.ir import counts, dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.counts import Count, Range, Ranges
from trainmod.ir.graph import walk
from trainmod.ir.merging import Interner
from trainmod.ir.value import BOOL, INT, Value

_MOST_BRANCHES = 512
# A count that must be a plain number is traced at each of its values, if they are so few.
_MOST_VALUES = 33


@dataclass(frozen=True)
class Reading:
    """Where a count comes from."""

    source: Value
    location: Location
    low: dims.Dim | None
    # The room to leave for it if nothing bounds it. Without, the model is then refused.
    usual: dims.Dim | None


class Fact(NamedTuple):
    """A `Condition` before padding, with the ranges that were known before it."""

    holds: Any  # a Value, or a relation between sizes
    ranges: Ranges
    message: str | None
    key: Key | None = None


class Reader:
    """One for a session. Its counts outlive a call, as Python's state may hold them."""

    def __init__(
        self,
        symbols: Symbols,
        location: Callable[[], Location],
        is_decomposing: Callable[[], bool],
        raised: list[tuple[Exception, Location]],
    ) -> None:
        """`raised` gets each error, as the model's code may catch it and go on."""
        self._raised = raised
        self._symbols, self._location, self._is_decomposing = symbols, location, is_decomposing
        self.readings: dict[Count, Reading] = {}
        self.ranges: Ranges = {}
        self.begin(Ways(), evaluate=False)
        symbols.environment.reader = self

    def begin(self, ways: Ways, *, evaluate: bool) -> None:
        """Start a call."""
        self._ways, ways.taken = ways, []
        self._answers: Answers = ways.answers.get(evaluate, {})
        self.facts: list[Fact] = []
        self._interner = Interner()
        self._sizes: dict[Value, int | torch.SymInt] = {}
        self._known: dict[Any, bool] = {}
        self._taken_to_differ: set[Any] = set()
        self._visits: Counter[Site] = Counter()

    def size(self, value: Value, usual: dims.Dim | None = None) -> int | torch.SymInt:
        """The number in `value`. Two that are computed alike are the same symbol."""
        self._keep_sizes()
        value = ops.cast(ops.reshape(value, ()), INT)
        identity = self._identity(value)
        if identity not in self._sizes:
            within = counts.range_of_value(value, self.ranges)
            if usual is not None and within.low is None:
                within = Range(0, within.high)
            count, self._sizes[identity] = self._symbols.new_count(within)
            self.readings[count] = Reading(value, self._location(), within.low, usual)
            self.ranges = {**self.ranges, count: within}
        size = self._sizes[identity]
        low, high = counts.range_of(self._symbols.expression(size), self.ranges)
        return low if isinstance(low, int) and low == high else size

    def truth(self, value: Value) -> bool:
        """Which way a branch on `value` goes in this trace."""
        value = ops.cast(ops.reshape(value, ()), BOOL)
        identity = self._identity(value)
        if identity not in self._known:
            refusal = functools.partial(messages.of_branch, value, self._location())
            decision = self._decide(None if is_of_counts(value) else refusal)
            holds = value if decision.answer else ~value
            self.facts.append(Fact(holds, self.ranges, None, decision.key))
            self._known[identity] = decision.answer
        return self._known[identity]

    def require(self, value: Value, reason: str) -> None:
        """Make a run fail unless `value` is true. A check that cannot be computed is left out."""
        if not any(x.op is prims.REFUSED for x in walk([value])):
            holds = ops.cast(ops.reshape(value, ()), BOOL)
            self.facts.append(Fact(holds, self.ranges, messages.of_check(self._location(), reason)))

    def assume(self, fact: Any, message: str | None, key: Key | None = None) -> None:
        """Go on where `fact`, a relation between sizes, holds."""
        self.facts.append(Fact(fact, self.ranges, message, key))
        self._known |= {fact: True, sympy.Not(fact): False}
        self.ranges = counts.narrowed(self.ranges, fact)

    def note_read(self) -> Site:
        """Note that the model reads a value here, unless it may not."""
        frames = frames_from(sys._getframe())
        site = tuple((f.f_code, line) for f, line in frames if is_users(f.f_code.co_filename))
        if self._ways.is_settled and site not in self._ways.sites:
            raise self.refusal()
        self._ways.sites.add(site)
        self._keep_sizes()
        return site

    def refusal(self, error: ExportError | None = None) -> ExportError:
        """Note `error`, or else the usual one for a read, and return it to be raised."""
        error = error or messages.data_dependent(self._location())
        self._raised.append((error, self._location()))
        return error

    def try_with_casts(self) -> None:
        """If the model may be calling `int`, `float` or `range`, trace again with our own."""
        frames = (f for f, _ in frames_from(sys._getframe()) if is_users(f.f_code.co_filename))
        frame, learnt = next(frames), self._ways.learnt
        for name in (CASTS.keys() & frame.f_code.co_names) - frame.f_globals.keys():
            if not self._ways.is_settled:
                self._ways.reads_values = True
                self._ways.casts[id(frame.f_globals), name] = frame.f_globals
        if self._ways.learnt != learnt:
            raise self.refusal(TraceAgain("a value is made a Python number"))

    def knows(self, question: Any) -> bool | None:
        """The answer to a question about counts, if it is the same for every batch."""
        return self._knows(self._ours(question))

    def answer(self, question: Any, default: bool | None, asker: Asker) -> int:
        """Answer a question in torch's symbols. `default` leads to a path that suits any size."""
        fact = self._ours(question)
        if isinstance(fact, sympy.Expr):
            return dims.example_of(fact) if asker is Asker.LAYOUT else self._plain_number(question)
        known = self._knows(fact)
        if asker is Asker.LAYOUT:
            return _at_examples(fact) if known is None or _is_equality(fact) else known
        if default is not None:
            return default if known is None or known != _at_examples(fact) else known
        # A derivative's sizes fit where the forward pass's did, or PyTorch has a case for nothing.
        if asker is Asker.CHECK and compat.running_node_number() is not None:
            return True
        if asker is Asker.TORCH or (asker is Asker.CHECK and self._is_in_decomposition()):
            # Padding makes the general path right for 0 and 1 too.
            general = _above_one(fact)
            if general is not None and (general or asker is Asker.TORCH):
                return general
        if known is not None:
            return known
        if asker is Asker.CHECK:
            reason = messages.of_size_check(sys._getframe(), fact)
            self._hold(question, messages.of_check(self._location(), reason))
            return True
        if asker is Asker.TORCH and _is_equality(fact):
            return self._are_equal(sympy.Eq(*question.args)) == isinstance(fact, sympy.Eq)
        return self._branch(question)

    def _are_equal(self, question: Any) -> bool:
        """No, unless torch has been seen to fail without it. That promises nothing of a batch."""
        if question in self._taken_to_differ:
            return False
        decision = self._decide(None, is_optional=True)
        if decision.answer:
            self._hold(question, None, decision.key)
        else:
            self._taken_to_differ.add(question)
        return decision.answer

    def _branch(self, question: Any) -> bool:
        fact = self._ours(question)
        is_guard = all(is_of_counts(self.readings[x].source) for x in counts.counts_in(fact))
        refusal = functools.partial(messages.data_dependent, self._location())
        decision = self._decide(None if is_guard else refusal, _at_examples(fact))
        self._hold(question if decision.answer else sympy.Not(question), None, decision.key)
        return decision.answer

    def _decide(
        self,
        refusal: Callable[[], Exception] | None,
        likely: bool = False,
        is_optional: bool = False,
    ) -> Decision:
        site, ways = self.note_read(), self._ways
        if len(ways.taken) >= _MOST_BRANCHES:
            raise self.refusal()
        key = site, self._visits[site]
        self._visits[site] += 1
        answer = self._answers.get(key, likely if is_optional else ways.habits.get(site, likely))
        ways.taken.append(Decision(key, answer, self._location(), refusal, is_optional))
        return ways.taken[-1]

    def _hold(self, question: Any, message: str | None, key: Key | None = None) -> None:
        self.assume(self._ours(question), message, key)
        if isinstance(question, sympy.Eq):
            self._symbols.equate(*question.args)

    def _plain_number(self, size: Any) -> int:
        """Branch on each value that `size` can have."""
        self.try_with_casts()
        low, high = counts.range_of(self._ours(size), self.ranges)
        if high is not None:
            high = dims.upper_bound(high, self._symbols.declared)
        if not (isinstance(low, int) and isinstance(high, int) and high - low < _MOST_VALUES):
            raise self.refusal(messages.plain_number(self._location()))
        for number in range(low, high):
            is_it = sympy.Eq(size, number)
            known = self.knows(is_it)
            if known or (known is None and self._branch(is_it)):
                return number
        self._symbols.equate(size, sympy.Integer(high))
        return high

    def _knows(self, fact: Any) -> bool | None:
        if fact in self._known:
            return self._known[fact]
        return _decided(fact, tuple((x, self.ranges[x]) for x in counts.counts_in(fact)))

    def _ours(self, question: Any) -> Any:
        fact = self._symbols.translated(question)
        if not all(isinstance(x, dims.Symbol) for x in fact.free_symbols):
            raise ExportError(
                f"the code {self._location()} cannot be exported: it needs the size of a result "
                "whose shape is data-dependent, and docs/operators.md lists no such operator."
            )
        return fact

    def _identity(self, value: Value) -> Value:
        """One value for all that are computed alike, and for all the sums of one mask."""
        match value:
            case Value(prims.RESHAPE, [Value(prims.SUM, [Value(prims.CAST, [mask])])]):
                if mask.dtype == BOOL and value.dtype == INT:
                    flat = ops.reshape(mask, (dims.numel(mask.shape),))
                    value = Value(prims.SUM, [ops.cast(flat, INT)], axes=(0,))
        self._interner.intern([value])
        return self._interner.done[value]

    def _is_in_decomposition(self) -> bool:
        """A decomposition may need entries where the operator that it stands for does not."""
        frames = frames_from(sys._getframe())
        return self._is_decomposing() or any(compat.is_decomposition(f) for f, _ in frames)

    def _keep_sizes(self) -> None:
        if not self._ways.reads_values:
            self._ways.reads_values = True
            raise self.refusal(TraceAgain("a size depends on values"))


@functools.lru_cache(maxsize=4096)
def _at_examples(fact: Any) -> bool:
    """The answer where counts are large, and differ."""
    return bool(fact.xreplace({x: sympy.Integer(x.example) for x in fact.free_symbols}))


@functools.lru_cache(maxsize=4096)
def _decided(fact: Any, ranges: tuple[tuple[Count, Range], ...]) -> bool | None:
    return counts.decide(fact, dict(ranges))


def _is_equality(fact: Any) -> bool:
    return isinstance(fact, sympy.Eq | sympy.Ne)


@functools.lru_cache(maxsize=4096)
def _above_one(fact: Any) -> bool | None:
    """The answer, if it is the same wherever the counts are sizes of 2 or more."""
    ranges = dict.fromkeys(counts.counts_in(fact), Range(2, None))
    return counts.decide(fact, ranges) if all(x.is_nonnegative for x in ranges) else None
