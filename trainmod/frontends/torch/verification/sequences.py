"""One sequence of calls, made on the artifact and in PyTorch, and where they disagree."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from trainmod import progress
from trainmod.arrays import Array
from trainmod.errors import ExportError, InputError, StateError
from trainmod.frontends.torch.verification import cosines
from trainmod.frontends.torch.verification.batches import Batch
from trainmod.frontends.torch.verification.distributions import Distributions
from trainmod.frontends.torch.verification.oracle import (
    Answer,
    Oracle,
    eagerly,
    float_types,
    tensors_of,
    to_numpy,
)
from trainmod.frontends.torch.verification.storage import memory_of
from trainmod.frontends.torch.verification.subject import Subject
from trainmod.frontends.torch.verification.tolerance import Miss, Quantity, largest
from trainmod.module.manifest import RANDOM_STATE, Manifest
from trainmod.module.training_module import TrainingModule

_GRADIENT_TOLERANCE = 1e-4
_OUTPUT_TOLERANCE = 1e-3
_FLOOR = 1e-6
_NUDGE = 0.02
# A few units in float32's last place.
_JITTER = 2.0**-21


@dataclass(frozen=True)
class Case:
    batch: Batch
    evaluate: bool


@dataclass
class Attempt:
    """One call of a sequence: all that is needed to make it again, and how it went."""

    case: Case
    seed: int
    weights_seed: int
    buffers: dict[str, Array]
    misses: list[Miss] = field(default_factory=list)
    # What waits for a second opinion, with the artifact's array and PyTorch's first.
    doubts: dict[Quantity, tuple[Array, Array]] = field(default_factory=dict)
    is_finite: bool = True


class Sequences:
    """The sequences of one method. Each starts from the weights and buffers as exported."""

    def __init__(
        self,
        module: TrainingModule,
        manifest: Manifest,
        name: str,
        subject: Subject,
        example: Batch,
    ) -> None:
        self._module, self._name, self._subject, self._example = module, name, subject, example
        self._method = manifest.methods[name]
        self._live = subject.own_state(module._state())
        updated = {fqn for method in manifest.methods.values() for fqn in method.buffers}
        self._buffers = {n: None for n in self._live if subject.fqns.get(n, n) in updated}
        self._originals = {n: x.detach() for n, x in tensors_of(subject.model).items()}
        self._first = {n: self._live[n].copy() for n in self._buffers}
        # An inference method must follow every weight that the others train.
        weights = self._method.parameters or [n for n in self._live if n not in self._buffers]
        self._weights = {n: self._original(n) for n in weights}
        self._weights_seed: int | None = None
        self._seeds = itertools.count(1000)
        self._distributions = Distributions()
        self._is_double = torch.float64 in float_types(subject)
        self._gradient_scale = 0.0

    def _original(self, name: str) -> Array:
        return to_numpy(self._originals[name]).astype(self._live[name].dtype, copy=False)

    def check_start(self) -> list[Miss]:
        """Whether the artifact's weights and buffers begin as the model's."""
        return [
            Miss(f"{name!r} does not start from the model's values", True)
            for name in (*self._method.parameters, *self._method.buffers)
            if name != RANDOM_STATE and not _is_same(self._live[name], self._original(name))
        ]

    def reset(self) -> None:
        """Give the artifact back the state that it was loaded with."""
        for name, array in (self._weights | self._first).items():
            self._live[name][...] = array
        self._weights_seed = None

    def run(self, lead: int, cases: Sequence[Case]) -> list[Attempt]:
        """Make `lead` steps on the example, of which only gross errors count, and then `cases`."""
        for name, array in self._first.items():
            if name != RANDOM_STATE:
                self._live[name][...] = array
        calls: list[Attempt] = []
        floats = torch.float64 if self._is_double else torch.float32
        with eagerly(self._subject, floats, self._live) as oracle:
            for case in [*[Case(self._example, False)] * lead, *cases]:
                count = f"{len(calls) + 1} of {lead + len(cases)}"
                progress.report(f"verifying {self._name!r}, call {count}")
                if case.evaluate and calls and not calls[-1].case.evaluate:
                    calls[-1].misses += self._lost_writes(oracle)
                seed = next(self._seeds)
                weights_seed = calls[-1].weights_seed if case.evaluate and calls else seed
                buffers = {name: self._live[name].copy() for name in self._buffers}
                calls.append(Attempt(case, seed, weights_seed, buffers))
                self._first_opinion(oracle, calls[-1], is_lead=len(calls) <= lead)
        if any(call.doubts for call in calls):
            self._second_opinion(calls)
        for call in calls[:lead]:
            call.misses = [miss for miss in call.misses if miss.is_far_off]
        return calls

    def _first_opinion(self, oracle: Oracle, call: Attempt, is_lead: bool) -> None:
        is_example = call.case.batch is self._example
        try:
            theirs = self._ask(oracle, call, distributions=self._distributions)
        except Exception as error:
            if not is_example:
                return  # the model does not take this batch
            raise ExportError(
                f"the export cannot be verified, because method {self._name!r} fails in PyTorch "
                f"when it is called for real, or called again: {type(error).__name__}: {error}. "
                "Mend that, or pass verify=False."
            ) from error
        call.misses += [Miss(fault, True) for fault in dict.fromkeys(theirs.faults)]
        call.is_finite = _is_finite(theirs)
        if not is_example and not call.is_finite:
            return
        try:
            ours = self._artifacts_answer(call.case)
        except InputError as error:
            if is_example:
                raise ExportError(f"the example inputs cannot be run: {error}") from error
            return
        except StateError as error:
            call.misses.append(Miss(str(error.__cause__ or error), True))
            return
        if len(ours.outputs) != len(theirs.outputs):
            call.misses.append(
                Miss(f"it has {len(ours.outputs)} outputs, not {len(theirs.outputs)}", True)
            )
            return
        for name in sorted(ours.gradients.keys() ^ theirs.gradients.keys()):
            call.misses.append(Miss(f"only one of them trains {name!r}", True))
        if self._subject.approximate and call.is_finite:
            call.misses += cosines.misses(
                self._arrays(ours, call.case), self._arrays(theirs, call.case)
            )
            return
        scale = max(map(largest, theirs.gradients.values()), default=0.0)
        if is_example and not call.case.evaluate:
            self._gradient_scale = scale
        floor = _FLOOR * max(scale, self._gradient_scale)
        their_arrays = self._arrays(theirs, call.case)
        for name, array in self._arrays(ours, call.case).items():
            if name not in their_arrays:
                continue
            is_gradient = name.startswith("the gradient")
            limits = (_GRADIENT_TOLERANCE, floor) if is_gradient else (_OUTPUT_TOLERANCE, _FLOOR)
            quantity, other = Quantity(name, *limits), their_arrays[name]
            # A bare squeeze() drops a dimension that happens to be 1, and a graph's rank is fixed.
            if not is_example and array.squeeze().shape == other.squeeze().shape:
                array = array.reshape(other.shape)
            miss = quantity.compare(array, other, other)
            counts = miss is not None and (miss.is_far_off or not is_lead)
            if counts or not (call.is_finite or call.case.evaluate):
                call.doubts[quantity] = array.copy(), other.copy()

    def _second_opinion(self, calls: list[Attempt]) -> None:
        """Make the calls again in the other precision, to learn how much is rounding."""
        last = max(i for i, call in enumerate(calls) if call.doubts)
        try:
            floats = torch.float32 if self._is_double else torch.float64
            verdicts = self._judge(calls[: last + 1], floats, jitter=False)
        except ExportError:
            raise
        except Exception:
            # The model has only its own precision, so rounding errors are provoked in that.
            floats = torch.float64 if self._is_double else torch.float32
            verdicts = self._judge(calls[: last + 1], floats, jitter=True)
        for call, miss in verdicts:
            call.misses.append(miss)
        for call in calls:
            call.doubts = {}

    def _judge(
        self, calls: list[Attempt], floats: torch.dtype, jitter: bool
    ) -> list[tuple[Attempt, Miss]]:
        verdicts = []
        with eagerly(self._subject, floats, self._live) as oracle:
            for number, call in enumerate(calls, 1):
                progress.report(f"verifying {self._name!r} again, call {number} of {len(calls)}")
                try:
                    second = self._ask(oracle, call, jitter=jitter)
                except Exception:
                    if call.doubts:
                        raise
                    continue
                is_more_exact = floats == torch.float64 and not jitter
                is_finite = _is_finite(second) if is_more_exact else call.is_finite
                if call.case == Case(self._example, False) and not is_finite:
                    raise ExportError(
                        "the export cannot be verified, because PyTorch's own loss or gradients "
                        "are NaN or infinite on the example inputs. Pass a real batch as the "
                        "example."
                    )
                arrays = self._arrays(second, call.case)
                for quantity, (ours, first) in call.doubts.items():
                    other = arrays[quantity.name]
                    exact, rounded = (other, first) if is_more_exact else (first, other)
                    if miss := quantity.compare(ours, exact, rounded):
                        verdicts.append((call, miss))
        return verdicts

    def _ask(
        self,
        oracle: Oracle,
        call: Attempt,
        *,
        jitter: bool = False,
        distributions: Distributions | None = None,
    ) -> Answer:
        """PyTorch's answer. The artifact is left in the state that the call starts from."""
        if self._weights_seed != call.weights_seed:
            generator = np.random.default_rng(call.weights_seed)
            for name, weight in self._weights.items():
                self._live[name][...] = _nudged(weight, generator)
            self._weights_seed = call.weights_seed
        for name, array in call.buffers.items():
            self._live[name][...] = array
        batch, state = call.case.batch, self._live
        draws = self._subject.draws[call.case.evaluate](
            self._feeds(batch), self._module._state(), batch.sizes
        )
        if jitter:
            generator = np.random.default_rng(0)
            state = state | {name: _jittered(state[name], generator) for name in self._weights}
        return oracle.run(
            batch.inputs,
            state,
            draws,
            evaluate=call.case.evaluate,
            seed=call.seed,
            distributions=distributions,
        )

    def _feeds(self, batch: Batch) -> dict[str, Array]:
        pairs = zip(self._method.inputs, batch.inputs, strict=True)
        return {port.name: to_numpy(x).astype(port.dtype, order="C") for port, x in pairs}

    def _artifacts_answer(self, case: Case) -> Answer:
        inputs = list(self._feeds(case.batch).values())
        if not self._method.trains:
            names = [port.name for port in self._method.eval_outputs]
            return Answer(list(self._module.predict(self._name, inputs, outputs=names)))
        if case.evaluate:
            return Answer(list(self._module.evaluate(self._name, inputs)))
        outputs = list(self._module.execute_forward_backward(self._name, inputs))
        return Answer(outputs, self._module.named_gradients(self._name), self._live)

    def _arrays(self, answer: Answer, case: Case) -> dict[str, Array]:
        """An answer's arrays, by what a message calls them."""
        ports = self._method.eval_outputs if case.evaluate else self._method.outputs
        kind = "eval-mode output" if case.evaluate else "output"
        return (
            {f"the gradient of {name!r}": x for name, x in answer.gradients.items()}
            | {f"buffer {name!r}": x for name, x in answer.state.items() if name in self._buffers}
            | {f"{kind} {port.name!r}": x for port, x in zip(ports, answer.outputs, strict=True)}
        )

    def _lost_writes(self, oracle: Oracle) -> Iterator[Miss]:
        """What PyTorch's steps have changed, and the artifact's steps never do."""
        kept = {memory_of(self._originals[n]) for n in self._live.keys() & self._originals.keys()}
        for name, x in tensors_of(self._subject.model).items():
            original = self._originals.get(name)
            if name in self._weights:
                has_changed = not _is_same(to_numpy(x), self._live[name])
            elif original is None or memory_of(original) in kept:
                continue
            elif oracle.loans.holds(x) and x.is_set_to(original):
                has_changed = oracle.loans.has_changed(x)
            else:
                has_changed = not _is_same(to_numpy(x), to_numpy(original))
            if has_changed:
                yield Miss(f"PyTorch's step writes to {name!r}, and the artifact's does not", True)


def _is_same(a: Array, b: Array) -> bool:
    return np.array_equal(a, b) or np.array_equal(a, b, equal_nan=True)


def _is_finite(answer: Answer) -> bool:
    return all(np.isfinite(x).all() for x in (*answer.outputs[:1], *answer.gradients.values()))


def _nudged(weight: Array, generator: np.random.Generator) -> Array:
    """Near the real weights, but with no zeros for a wrong gradient to hide behind."""
    noise = generator.standard_normal(weight.shape, np.float32)
    return weight + _NUDGE * noise * np.where(weight == 0, np.float32(1), weight)


def _jittered(weight: Array, generator: np.random.Generator) -> Array:
    return np.asarray(weight + _JITTER * weight * generator.standard_normal(weight.shape, "f4"))
