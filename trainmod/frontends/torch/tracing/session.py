"""Running models on stand-ins under one tracer, and leaving them and the process as they were."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trainmod.errors import ExportError
from trainmod.frontends.torch import compat, process
from trainmod.frontends.torch.branches import messages, numbers
from trainmod.frontends.torch.branches.padded import padded
from trainmod.frontends.torch.calling import Call
from trainmod.frontends.torch.compat import FakeTensor
from trainmod.frontends.torch.operators import randomness
from trainmod.frontends.torch.operators.composites import substituted
from trainmod.frontends.torch.sizes.symbols import Symbols
from trainmod.frontends.torch.snapshot import Snapshot, preserved
from trainmod.frontends.torch.tensors import half_types, numpy_dtype, widened
from trainmod.frontends.torch.tracing import backward
from trainmod.frontends.torch.tracing.interception import Interception
from trainmod.frontends.torch.tracing.location import Location, describe_modules, locate
from trainmod.frontends.torch.tracing.stand_ins import StandIns, leaves_under
from trainmod.frontends.torch.tracing.trace import Trace, TraceAgain
from trainmod.frontends.torch.tracing.tracer import Tracer
from trainmod.frontends.torch.tracing.updates import Changes, places_of
from trainmod.ir import primitives as prims
from trainmod.ir.value import Value

# Entered just around a call and its backward pass: (the state before it, the tracer, eval mode).
Around = Callable[[Snapshot, Tracer, bool], contextlib.AbstractContextManager[Any]]


@contextlib.contextmanager
def session(calls: Sequence[Call], symbols: Symbols) -> Iterator[Session]:
    """Python state that one run leaves is there for the next, and is put back at the end."""
    names = {key: name for call in calls for key, name in describe_modules(call.model).items()}
    tracer = Tracer(symbols, names, {x for call in calls for x in half_types(call.model)})
    others = {name: x for call in calls for name, x in call.arguments.items()}
    others |= {type(call.model).__name__ + str(i): call.model for i, call in enumerate(calls)}
    reading = [call.findings.ways for call in calls if call.findings.ways.reads_values]
    with (
        process.interrupts_held(),
        numbers.kept_as_tensors(reading),
        preserved(calls[0].model, others) as snapshot,
        _tracing(symbols, names, has_counts=bool(reading)),
    ):
        yield Session(calls, symbols, tracer, snapshot)


class Session:
    def __init__(
        self,
        calls: Sequence[Call],
        symbols: Symbols,
        tracer: Tracer,
        snapshot: Snapshot,
    ) -> None:
        self.tracer = tracer
        self.snapshot = snapshot
        self._symbols = symbols
        every = dict.fromkeys((*calls, *calls[0].methods))
        models = [call.model for call in every]
        named = [pair for call in every for pair in call.named_tensors().items()]
        self._own = {call: list(call.named_tensors()) for call in calls}
        self._moved = {name for call in calls for name in call.findings.moved}
        self._rebound = {name for call in calls for name in call.findings.rebound}
        self._installs = any(call.findings.escapes for call in calls)
        self._stand_ins = StandIns(tracer, named, snapshot.tensors, self._moved)
        self._places = places_of(models, self._stand_ins.tensors)
        self._interception = Interception(tracer, self._stand_ins)

    def run(
        self,
        call: Call,
        shapes: Mapping[str, list[Any]],
        leaves: Mapping[str, Value],
        *,
        evaluate: bool,
        around: Around | None = None,
    ) -> Trace:
        """One training step or eval call, with `leaves` for the weights and buffers."""
        evaluate = evaluate or not call.trains
        draws = len(self.tracer.draws)
        self.tracer.reader.begin(call.findings.ways, evaluate=evaluate)
        with self.tracer:
            self._stand_ins.reset(leaves)
        self._install()
        inputs, values = self._inputs(call, shapes)
        with randomness.seeded(0), self.tracer, self._in_mode(call, evaluate):
            changes = Changes(self.tracer, self._stand_ins, self._places)
            with (
                contextlib.nullcontext()
                if around is None
                else around(Snapshot(call.model, call.arguments), self.tracer, evaluate)
            ):
                result = self._call(call, inputs, values, evaluate)
                self._learn(call, changes)
            if evaluate:
                result.discarded = changes.overwritten()
            else:
                result.updates = changes.updates(leaves)
                changes.check_ties()
                call.findings.warnings.update(changes.warnings(self.snapshot.arrays))
        result.order = list(self.tracer.bindings.order)
        result.repeated = dict(self.tracer.repeated)
        result.draws = self.tracer.draws[draws:]
        return padded(result, self.tracer.reader, call.findings.warnings)

    def _install(self) -> None:
        """Put stand-ins into the model itself, where handing them to operations is not enough."""
        stand_ins = self._stand_ins
        for name in self._rebound:
            table, key = self._places[name][0]
            table[key] = stand_ins.fakes[name]
            stand_ins.release(name)
        for slot in self.snapshot.slots():
            found = stand_ins.name_of(slot.before) if self._installs else None
            if found is not None and found not in self._rebound:
                slot.set(stand_ins.fakes[found])
            # As after `sign = Sign.apply`, which would be handed the weights themselves.
            elif (apply := compat.rebound_apply(slot.before)) is not None:
                slot.set(apply)

    def _inputs(
        self, call: Call, shapes: Mapping[str, list[Any]]
    ) -> tuple[list[Tensor], dict[str, Value]]:
        inputs, values = [], {}
        for name, example in call.examples.items():
            inputs.append(torch.empty(shapes[name], dtype=widened(example.dtype)))
            shape, dtype = self._symbols.shape(shapes[name]), numpy_dtype(example.dtype)
            values[name] = Value(prims.INPUT, name=name, shape=shape, dtype=dtype)
            self.tracer.bind(inputs[-1], values[name])
            if name in call.differentiable:
                inputs[-1].requires_grad_()
                if not call.differentiable[name]:
                    inputs[-1] = inputs[-1].clone()
        return inputs, values

    @contextlib.contextmanager
    def _in_mode(self, call: Call, evaluate: bool) -> Iterator[None]:
        """`eval()` is traced too: an override may merge an adapter into its weight."""
        if not evaluate:
            yield
            return
        before = Snapshot(call.model)
        with self._interception.active():
            call.model.eval()
        switched = before.changes()
        yield
        for slot in switched:
            slot.set(slot.before)

    def _call(
        self, call: Call, inputs: list[Tensor], values: dict[str, Value], evaluate: bool
    ) -> Trace:
        tracer = self.tracer
        self._stand_ins.escaped = False
        with self._interception.active():
            outputs, captured = call.run(inputs)
        self._interception.check_none_caught()
        outputs = [(name, self._stand_ins.of(x)) for name, x in outputs]
        for name, x in (*outputs, *captured.items()):
            if x.is_complex():
                raise ExportError(
                    f"output {name!r} is complex, and outputs must be real. Return "
                    "torch.view_as_real of it."
                )
        result = Trace(
            values,
            [(name, tracer.read(x)) for name, x in outputs],
            {name: tracer.read(x) for name, x in captured.items()},
            values_read=tracer.values_read,
        )
        if not evaluate:
            found = self._differentiate(call, backward.loss_of(outputs, tracer))
            result.gradients, result.has_gradient = found
        return result

    def _differentiate(self, call: Call, loss: Tensor) -> tuple[dict[str, Value], bool]:
        stand_ins = self._stand_ins
        stand_ins.escaped |= any(not isinstance(x, FakeTensor) for x in leaves_under(loss))
        if loss.requires_grad and not stand_ins.escaped:
            with self._interception.active():
                loss.backward()
            self._interception.check_none_caught()
        self._check_none_escaped(call)
        call.findings.warnings.update(backward.check_strays(stand_ins))
        return backward.gradients(self.tracer, stand_ins, self._own[call], call.model)

    def _check_none_escaped(self, call: Call) -> None:
        if self._stand_ins.escaped:
            call.findings.escapes = True
            raise (ExportError if self._installs else TraceAgain)(
                "a tensor that requires a gradient is used by code that cannot be traced: it is "
                "a weight of a TorchScript module, or goes from a tuple or a stored view into "
                "TorchScript or torch.func. Use a plain module, and pass its own attribute."
            )

    def _learn(self, call: Call, changes: Changes) -> None:
        """A buffer that is replaced leaves its aliases behind, which this run did not know."""
        trained = self._stand_ins.trained
        rebound = changes.rebound() - trained
        moved = (changes.moved() - trained) | rebound
        if not (moved <= self._moved and rebound <= self._rebound):
            call.findings.moved |= moved
            call.findings.rebound |= rebound
            raise TraceAgain(
                f"the forward pass replaces the buffers {sorted(moved)} in some calls only. Write "
                "to them in place, with copy_."
            )


@contextlib.contextmanager
def _tracing(symbols: Symbols, names: Mapping[int, str], has_counts: bool) -> Iterator[None]:
    with (
        process.quiet(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),
        # Libraries check these flags to leave out shortcuts that read a tensor's value.
        compat.compiling(process.replaced_here),
        substituted(),
        symbols.keeping_len_dynamic(has_counts),
        compat.fake_tensors(symbols.environment),
    ):
        try:
            yield
        except ExportError:
            raise
        except Exception as error:
            location = locate(reversed(list(traceback.walk_tb(error.__traceback__))), names)
            raise _explained(error, location) from error


def _explained(error: Exception, location: Location) -> ExportError:
    if ".numpy()" in str(error):
        return messages.leaves_torch(location)
    is_branch = any(x in str(error) for x in ("Operator cond", "Operator while"))
    if is_branch or isinstance(error, compat.DATA_DEPENDENT_ERRORS):
        return messages.data_dependent(location)
    if str(error).startswith("Cannot swap"):
        return ExportError(
            f"swap_tensors cannot be exported. It is called {location}. Write with copy_ instead."
        )
    if "read-only" in str(error):
        return ExportError(
            f"the code {location} writes to a tensor through .numpy(), which cannot be traced. "
            "Write to the tensor itself."
        )
    return ExportError(
        f"the model could not be traced {location}: {type(error).__name__}: {error}\n"
        "Check that it runs on example_inputs, and computes with torch alone."
    )
