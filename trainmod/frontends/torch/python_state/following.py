"""Rehearsing a model until it is clear whether its results depend on what was seen to change.

The first rehearsal alters nothing. It shows what differs by the second call, and where the model
uses a tracked value. Each later one gives another value to one of those uses, as a later step or
another draw might. If every call of every rehearsal has the first one's graph, the graph holds.
"""

from __future__ import annotations

import collections
import copy
import dis
import itertools
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

from trainmod.errors import ExportError
from trainmod.frontends.torch.calling import Call
from trainmod.frontends.torch.python_state import changes
from trainmod.frontends.torch.python_state.comparison import TracedCall, difference
from trainmod.frontends.torch.python_state.experiment import UNKNOWN, Site, Use
from trainmod.frontends.torch.python_state.logging_only import only_logs
from trainmod.frontends.torch.python_state.observer import CLOCK, RANDOM, is_models
from trainmod.frontends.torch.python_state.rehearsal import Knowledge, Rehearsal
from trainmod.frontends.torch.remedies import known_remedy_in
from trainmod.frontends.torch.tracing.trace import TraceAgain
from trainmod.ir.graph import walk
from trainmod.ir.value import Value

_MOST_REHEARSALS = 100
_MOST_NAMED = 4
_RAISE = dis.opmap["RAISE_VARARGS"]


@dataclass
class Outcome:
    uses: dict[Site, Use]
    # What may be the cause of a difference or an error, the likeliest first.
    suspects: list[str]
    lost: list[str]
    differing: str | None = None
    error: BaseException | None = None


def follow(
    calls: Sequence[Call], leaves: Mapping[str, Value], updated: Set[str], seen: Sequence[str]
) -> None:
    """Raise ExportError unless every result of `calls` is free of what `seen` describes."""
    # What the tracer learns from a branch that we force must not shape the artifact.
    learnt = [copy.deepcopy(call.findings) for call in calls]
    try:
        _explore(_Follower(calls, leaves, updated), seen)
    finally:
        for call, findings in zip(calls, learnt, strict=True):
            call.findings = findings


def _explore(follower: _Follower, seen: Sequence[str]) -> None:
    outcome = follower.rehearse({})
    _judge(outcome, outcome.suspects or seen, None)
    uses = dict(outcome.uses)
    # Each with the alterations that lead to it.
    pending: collections.deque[tuple[dict[Site, int], Site]]
    pending = collections.deque(({}, site) for site in uses)
    while pending:
        outer, site = pending.popleft()
        cause = uses[next(iter(outer), site)]
        failures = []
        for choice in range(len(uses[site].alternatives)):
            alterations = outer | {site: choice}
            outcome = follower.rehearse(alterations)
            if outcome.error is not None and not _is_harmless(outcome.error, uses[site]):
                failures.append(outcome)
                continue
            outcome.error = None
            _judge(outcome, [cause.origin], cause)
            pending += [(alterations, new) for new in outcome.uses if new not in uses]
            uses = outcome.uses | uses
        # One value that does not fit, such as an index out of range, shows nothing.
        if failures and len(failures) == len(uses[site].alternatives):
            _judge(failures[0], [cause.origin], cause)
        if follower.count > _MOST_REHEARSALS:
            raise _refusal([cause.origin], cause, None, "it is used in too many places")
    decisions = {site: 0 for site in uses if site[0] == "decision"}
    if len(decisions) > 1 and (outcome := follower.rehearse(decisions)).error is None:
        _judge(outcome, [uses[site].origin for site in decisions], None)


class _Follower:
    def __init__(
        self, calls: Sequence[Call], leaves: Mapping[str, Value], updated: Set[str]
    ) -> None:
        self._calls = calls
        self._knowledge = Knowledge()
        self._new = lambda: Rehearsal(calls, leaves, updated, self._knowledge)
        # By call and mode: the graph of a first call.
        self._expected: dict[tuple[Call, bool], TracedCall] = {}
        self.count = 0

    def rehearse(self, alterations: Mapping[Site, int]) -> Outcome:
        """Start again for as long as a rehearsal shows how to track more closely."""
        knowledge = self._knowledge
        while True:
            known = len(knowledge.casts) + len(knowledge.unbounded)
            outcome = self._rehearse(alterations)
            knowledge.casts.update(*(use.casts for use in outcome.uses.values()))
            is_settled = len(knowledge.casts) + len(knowledge.unbounded) == known
            if is_settled or outcome.differing is not None:
                return outcome

    def _rehearse(self, alterations: Mapping[Site, int]) -> Outcome:
        self.count += 1
        rehearsal = self._new()
        outcome = Outcome({}, [], rehearsal.lost)
        try:
            self._trace_first_calls()
            with rehearsal.started(alterations) as experiment:
                outcome.uses = experiment.uses
                for call, evaluate in self._steps(rehearsal):
                    graph = rehearsal.run(call, evaluate)
                    result = difference(self._expected.setdefault((call, evaluate), graph), graph)
                    if result is not None:
                        outcome.differing = f"{result} in eval mode" if evaluate else result
                        outcome.suspects = _carried_into(graph, rehearsal.changed)
                        break
        except TraceAgain:
            return self._rehearse(alterations)
        except (ExportError, SystemExit) as error:
            outcome.error = error
        if not outcome.suspects:
            # A tensor that the graph does not read is the least likely.
            names = sorted(rehearsal.changed, key=lambda name: bool(rehearsal.changed[name]))
            outcome.suspects = [use.origin for use in outcome.uses.values()]
            outcome.suspects += map(changes.describe, names)
        return outcome

    def _trace_first_calls(self) -> None:
        """A rehearsal's own first call is the first method's training step."""
        steps = [(call, evaluate) for call in self._calls for evaluate in (False, True)]
        for step in steps[1:]:
            if step not in self._expected:
                rehearsal = self._new()
                with rehearsal.started({}):
                    self._expected[step] = rehearsal.run(*step)

    def _steps(self, rehearsal: Rehearsal) -> Iterator[tuple[Call, bool]]:
        """Each call comes again after itself, and after the others, until nothing changes."""
        steps = [(call, evaluate) for call in self._calls for evaluate in (False, True)]
        for step in steps:
            yield step
            if rehearsal.changing[-1]:
                yield step
        if any(rehearsal.changing[1:]):
            yield from steps


def _carried_into(graph: TracedCall, changed: Mapping[str, list[Value]]) -> list[str]:
    """The tensors from earlier calls that `graph` reads."""
    values = set(walk(graph.results.values()))
    inputs = set(graph.trace.inputs.values())
    earlier = values.intersection(itertools.takewhile(lambda x: x not in inputs, graph.trace.order))
    names = [name for name, left in changed.items() if earlier.intersection(left)]
    return [*map(changes.describe, names), *(x["origin"] for x in values if x.op is UNKNOWN)]


def _is_harmless(error: BaseException, use: Use) -> bool:
    # The model's own code would have failed as well, on a list that has run out.
    if use.location is None:
        return isinstance(error.__cause__, IndexError) or _is_deliberate(error)
    return _is_deliberate(error) or only_logs(use.location.file or "", use.location.line)


def _is_deliberate(error: BaseException) -> bool:
    """A `raise` or an `assert` of the model's own gives no result, and so no wrong one."""
    last = (error.__cause__ or error).__traceback__
    if isinstance(error, SystemExit) or last is None:
        return True
    while last.tb_next is not None:
        last = last.tb_next
    return is_models(last.tb_frame) and last.tb_frame.f_code.co_code[last.tb_lasti] == _RAISE


def _judge(outcome: Outcome, suspects: Sequence[str], use: Use | None) -> None:
    if outcome.differing is not None:
        raise _refusal(suspects, use, outcome.differing, None)
    if outcome.error is not None:
        reason = f"a later call would fail to trace: {str(outcome.error).splitlines()[0]}"
        raise _refusal(suspects, use, None, reason.rstrip(".")) from outcome.error
    if outcome.lost:
        raise _refusal(outcome.lost, None, None, "it is read where export cannot follow it")


def _refusal(
    suspects: Sequence[str], use: Use | None, result: str | None, reason: str | None
) -> ExportError:
    named = list(dict.fromkeys(suspects))[:_MOST_NAMED]
    state = [x for x in named if not x.startswith((RANDOM, CLOCK))]
    causes = [x for x in named if x not in state]
    places = [*causes, str(use.location)] if use else causes
    known = next(filter(None, map(known_remedy_in, places)), None)
    remedies = [known] if known else []
    if causes and not known:
        remedies.append("Draw random numbers with torch, or pass the value as an input.")
    if state:
        causes.append(f"{' or '.join(state)}, which changes between calls but is not a buffer")
        remedies.append(
            "Keep such state in a tensor made with register_buffer, and choose with torch.where, "
            "or pass it as an input."
        )
    verdict = f"{result} depends" if result else "the model's results may depend"
    return ExportError(
        f"{verdict} on {', or on '.join(causes)}. "
        + (f"It is used {use.location}. " if use and use.location else "")
        + (f"Export cannot rule that out, because {reason}. " if reason else "")
        + "The artifact runs no Python, so every step would do what the first did. "
        + " ".join(remedies)
    )
