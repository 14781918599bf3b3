"""PyTorch's own answers: the user's module, run eagerly as a training loop runs it."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from trainmod.arrays import Array
from trainmod.frontends.torch import compat
from trainmod.frontends.torch.process import quiet
from trainmod.frontends.torch.snapshot import preserved
from trainmod.frontends.torch.verification.distributions import Distributions
from trainmod.frontends.torch.verification.loans import Loans
from trainmod.frontends.torch.verification.precision import Converted
from trainmod.frontends.torch.verification.replay import Draw, Replay
from trainmod.frontends.torch.verification.storage import Copies, detach_history, on_copies
from trainmod.frontends.torch.verification.subject import Subject, leaves


@dataclass(frozen=True)
class Answer:
    """One call's results. The arrays are valid until the next call."""

    outputs: list[Array]
    gradients: dict[str, Array] = field(default_factory=dict)
    # The weights and buffers that the artifact holds as state, after the call.
    state: dict[str, Array] = field(default_factory=dict)
    # What PyTorch did that no artifact does.
    faults: list[str] = field(default_factory=list)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer, under each of its names."""
    parameters = model.named_parameters(remove_duplicate=False)
    return dict([*parameters, *model.named_buffers(remove_duplicate=False)])


def to_numpy(x: Tensor) -> Array:
    x = x.detach().to_dense()
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    is_narrow = x.is_floating_point() and x.itemsize < 4
    return (x.float() if is_narrow else x).numpy(force=True)


class Oracle:
    """Consecutive calls of one model. Whatever a call leaves in it is there for the next."""

    def __init__(
        self,
        subject: Subject,
        copies: Copies,
        loans: Loans,
        floats: torch.dtype,
        dtypes: Mapping[torch.dtype, torch.dtype],
    ) -> None:
        self._subject = subject
        self._model = subject.model
        self._copies = copies
        self.loans = loans
        self._floats = floats
        self._dtypes = dtypes
        self._is_evaluating = False
        self._positions: set[int] = set()

    def run(
        self,
        inputs: Sequence[Tensor],
        state: Mapping[str, Array],
        draws: Sequence[Draw] = (),
        *,
        evaluate: bool = False,
        seed: int = 0,
        distributions: Distributions | None = None,
    ) -> Answer:
        """A step or an evaluation from `state`. Make every step before the first evaluation."""
        self._load(state)
        for x in self._model.parameters():
            x.grad = None
        given = [
            x.to(self._floats if x.is_floating_point() else x.dtype, copy=True) for x in inputs
        ]
        trained = {n: x for n, x in self._model.named_parameters() if x.requires_grad}
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        replay = Replay(draws, distributions)
        converted = Converted(self._dtypes) if self._dtypes else contextlib.nullcontext()
        loans = self.loans or contextlib.nullcontext()
        with replay if draws else contextlib.nullcontext(), converted, self._copies, loans:
            if evaluate and not self._is_evaluating:
                self._is_evaluating = True
                self._model.eval()
            outputs = self._subject(given)
            if not evaluate and outputs[0].requires_grad:
                outputs[0].backward()
        faults = replay.implausible
        if replay.positions & self._positions:
            faults.append("the model seeds its own generator, but an artifact draws anew each step")
        self._positions |= replay.positions
        if evaluate:
            return Answer(list(map(to_numpy, outputs)), faults=faults)
        gradients = {
            n: torch.zeros_like(x) if x.grad is None else x.grad for n, x in trained.items()
        }
        return Answer(
            list(map(to_numpy, outputs)),
            {name: to_numpy(x) for name, x in gradients.items()},
            {name: to_numpy(x) for name, x in tensors_of(self._model).items() if name in state},
            faults,
        )

    def _load(self, state: Mapping[str, Array]) -> None:
        for name, x in tensors_of(self._model).items():
            # The switch to eval mode may have written to a weight, to merge an adapter.
            if name not in state or (self._is_evaluating and isinstance(x, nn.Parameter)):
                continue
            values = torch.from_numpy(state[name])
            values = torch.view_as_complex(values) if x.is_complex() else values
            detach_history(x)
            if self._copies.holds(x) and x.shape == values.shape and 0 not in x.stride():
                x.data.copy_(values)
            else:
                _replace(
                    self._model, name, values.to(self._dtypes.get(x.dtype, x.dtype), copy=True)
                )


def _replace(model: nn.Module, name: str, values: Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    owner = model.get_submodule(path)
    old = compat.parameter_table(owner).get(leaf)
    if old is None:
        compat.buffer_table(owner)[leaf] = values
    elif old.is_inference():
        compat.parameter_table(owner)[leaf] = nn.Parameter(values, old.requires_grad)
    else:
        old.data = values


@contextlib.contextmanager
def eagerly(subject: Subject, floats: torch.dtype, state: Collection[str] = ()) -> Iterator[Oracle]:
    """The model in this precision. It and the global generators end as they began.

    `state` names the tensors that the calls will be given values for.
    """
    model = subject.model
    dtypes = dict.fromkeys(float_types(subject) - {floats}, floats)
    generators = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            quiet(),
            preserved(model, {"example_inputs": subject.example_inputs}) as snapshot,
        ):
            for name, x in tensors_of(model).items():
                if x.is_inference():  # autograd may not use it
                    _replace(model, name, x.clone())
            # Each call gets its own copy of the inputs.
            inputs = set(map(id, leaves(subject.example_inputs)))
            others = [x for _, x in snapshot.tensors if id(x) not in inputs]
            named = tensors_of(model)
            changing = {name: x for name, x in named.items() if x.requires_grad or name in state}
            frozen = {name: x for name, x in named.items() if name not in changing}
            loans = Loans(frozen, changing.values(), subject.stored, dtypes)
            with on_copies([*named.values(), *others], dtypes, loans.holds) as copies:
                yield Oracle(subject, copies, loans, floats, dtypes)
    finally:
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        torch.set_rng_state(generators[2])


def float_types(subject: Subject) -> set[torch.dtype]:
    """The types that stand for "a float" in this model. A cast to any other is meant to round."""
    own = {x.dtype for x in tensors_of(subject.model).values() if x.is_floating_point()}
    doubles = {x.dtype for x in subject.examples()} & {torch.float64}
    return {torch.float32, torch.get_default_dtype(), *own, *doubles}
