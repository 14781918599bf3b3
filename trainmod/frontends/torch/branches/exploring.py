"""Tracing every way through a method's branches on values, and making one trace of them.

Python cannot go back to a branch, so each other way is a new trace, with the earlier answers
repeated. A way that raises makes its branch a check. Two that work are joined.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from trainmod.errors import ExportError
from trainmod.frontends.torch.branches import joining, messages, raising
from trainmod.frontends.torch.branches.checks import with_checks
from trainmod.frontends.torch.branches.ways import Answers, Decision, Ways
from trainmod.frontends.torch.tracing.trace import Trace
from trainmod.ir.value import Value

_MOST_WAYS = 64
# How many branches that are not tests of a count may be open at once, as in `if a and b: raise`.
_DEEPEST = 6


@dataclass(frozen=True)
class _Raised:
    error: ExportError
    reason: str


def explored(
    trace_once: Callable[[], Trace], ways: Ways, leaves: Mapping[str, Value], *, evaluate: bool
) -> Trace:
    """The trace that is right for every batch, with its checks in its outputs."""
    explorer = _Explorer(trace_once, ways, leaves, evaluate)
    ways.is_settled = False
    outcome = explorer.ways_from({}, depth=0)
    if isinstance(outcome, _Raised):
        raise (*explorer.mistakes, outcome.error)[0]
    if not (evaluate or outcome.has_gradient) and explorer.mistakes:
        raise explorer.mistakes[0]
    ways.working[evaluate], ways.answers[evaluate] = explorer.working, explorer.working[0]
    ways.is_settled = True
    return with_checks(outcome, evaluate=evaluate)


class _Explorer:
    def __init__(
        self,
        trace_once: Callable[[], Trace],
        ways: Ways,
        leaves: Mapping[str, Value],
        evaluate: bool,
    ) -> None:
        self._trace_once, self._ways, self._evaluate = trace_once, ways, evaluate
        self._joiner = joining.Joiner(leaves)
        self.working: list[Answers] = []
        # The errors that the model did not raise itself.
        self.mistakes: list[ExportError] = []

    def ways_from(self, answers: Answers, depth: int) -> Trace | _Raised:
        """All the ways that start with `answers`, as one."""
        outcome, taken = self._attempt(answers)
        for i in reversed(range(len(answers), len(taken))):
            decision, works = taken[i], isinstance(outcome, Trace)
            if decision.is_optional and (works or decision.key[0] != taken[-1].key[0]):
                continue
            is_open = works and decision.refusal is not None
            if is_open and decision.refusal and depth >= _DEEPEST:
                raise decision.refusal()
            if not works:
                self._ways.habits[decision.key[0]] = not decision.answer
            flipped = {x.key: x.answer for x in taken[:i]} | {decision.key: not decision.answer}
            outcome = self._joined(decision, outcome, self.ways_from(flipped, depth + is_open))
        return outcome

    def _attempt(self, answers: Answers) -> tuple[Trace | _Raised, list[Decision]]:
        ways = self._ways
        ways.answers[self._evaluate] = answers
        try:
            trace = self._trace_once()
        except ExportError as error:
            reason = raising.reason(error) if ways.taken else None
            if reason is None:
                if 0 < len(answers) <= len(ways.taken):
                    branch = ways.taken[len(answers) - 1].location
                    error.args = (f"{error} This is on one way of the branch {branch}.",)
                raise
            if not raising.is_deliberate(error):
                self.mistakes.append(error)
            return _Raised(error, reason), ways.taken
        self.working.append({x.key: x.answer for x in ways.taken})
        if len(self.working) > _MOST_WAYS:
            raise ExportError(
                f"data-dependent control flow cannot be exported: with the branch "
                f"{ways.taken[-1].location} there are over {_MOST_WAYS} ways through the model, "
                "and each is traced. An empty selection needs no `if`: its sum is 0, so write "
                "`x[mask].sum() / mask.sum().clamp(min=1)` for its mean."
            )
        return trace, ways.taken

    def _joined(
        self, decision: Decision, taken: Trace | _Raised, other: Trace | _Raised
    ) -> Trace | _Raised:
        match taken, other:
            case Trace() as first, Trace() as second:
                return self._joiner.joined(decision, first, second)
            case (Trace() as trace, _Raised(_, reason)) | (_Raised(_, reason), Trace() as trace):
                message = messages.of_check(decision.location, reason)
                conditions = [
                    dataclasses.replace(x, message=message) if x.key == decision.key else x
                    for x in trace.conditions
                ]
                return dataclasses.replace(trace, conditions=conditions)
        return taken
