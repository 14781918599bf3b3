"""The mode above autograd, which sees what Python does to tensors and the dispatcher does not."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, redispatch_function

from trainmod.errors import ExportError
from trainmod.frontends.torch import compat, process
from trainmod.frontends.torch.branches import messages, scalars
from trainmod.frontends.torch.branches.numbers import Indices, Number
from trainmod.frontends.torch.compat import FakeTensor
from trainmod.frontends.torch.snapshot import untraced
from trainmod.frontends.torch.tracing.location import Location, is_users
from trainmod.frontends.torch.tracing.stand_ins import StandIns
from trainmod.frontends.torch.tracing.tracer import Tracer

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
# They call the user's hooks and Functions, whose code must be intercepted too.
_BACKWARD = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_TO_NUMPY = {Tensor.numpy, Tensor.__array__}
_NEED_MEMORY = {Tensor.data_ptr, Tensor.__dlpack__, Tensor.__reduce_ex__, Tensor.__deepcopy__}
# Errors that eager PyTorch would not have raised.
_OF_TRACING = (
    ExportError,
    NotImplementedError,
    *compat.UNSUPPORTED_FAKE_ERRORS,
    *compat.DATA_DEPENDENT_ERRORS,
)


class Interception(TorchFunctionMode):
    """Hands each operation the stand-ins of its tensors, and follows `tensor.data = ...`."""

    def __init__(self, tracer: Tracer, stand_ins: StandIns) -> None:
        super().__init__()
        self._tracer = tracer
        self._stand_ins = stand_ins
        self._failures: list[tuple[Exception, Exception, Location]] = []

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with compat.function_arguments_converted(self._substituted), self:
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        process.deliver_interrupt()
        known = len(self._tracer.raised)
        try:
            return self._call(func, types, args, kwargs or {})
        except Exception as error:
            # Torch's argument parser turns the error of a read, as in `x[:n]`, into another.
            errors = [error, *(inner for inner, _ in self._tracer.raised[known:])]
            causes = [x for x in errors if isinstance(x, _OF_TRACING)]
            # `torch.tensor([a, b])` reads the memory of tensors `a` and `b`.
            if causes or func in _NEED_MEMORY or "data is not allocated" in str(error):
                self._failures.append((error, (causes or errors)[0], self._tracer.location()))
            raise

    def _call(self, func: Any, types: Any, given: Any, kwargs: Any) -> Any:
        args, kwargs = self._substituted(given), self._substituted(kwargs)
        if func == _SET_DATA:
            return self._set_data(given[0], *args)
        if func in _TO_NUMPY:
            return self._to_numpy(func, args, kwargs)
        if func is torch.autograd.grad:
            self._stand_ins.differentiated += args[1]
        if func in _BACKWARD:
            with self:
                return redispatch_function(func, types, args, kwargs)
        if (read := scalars.read(self._tracer, func, args, kwargs)) is not NotImplemented:
            return read
        result = func(*args, **kwargs)
        # As `x.add_(1)` and `x.float()` return `x` itself.
        is_same = args and isinstance(result, Tensor) and result is args[0]
        return given[0] if is_same else result

    def _substituted(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            return self._stand_ins.of(x)
        if type(x) is Number:
            return x.tensor
        if type(x) is Indices:
            return torch.arange(*x.ends)
        if type(x) is dict:
            return {key: self._substituted(item) for key, item in x.items()}
        if type(x) is slice:
            return slice(*self._substituted((x.start, x.stop, x.step)))
        if isinstance(x, tuple | list):
            items = [self._substituted(item) for item in x]
            if any(new is not old for new, old in zip(items, x, strict=True)):
                return items if isinstance(x, list) else tuple(items)
        return x

    def _set_data(self, given: Tensor, target: Tensor, source: Any) -> None:
        if not isinstance(given, FakeTensor) and self._stand_ins.name_of(given) is None:
            raise ExportError(
                f"the code {self._tracer.location()} sets `.data` of a tensor that outlives the "
                "call but is not a buffer. Register it with register_buffer, so that it is kept "
                "between steps."
            )
        if not isinstance(source, Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(source).__name__}")
        source = source.detach()
        target.data = source
        self._tracer.bindings.alias(target, self._tracer.bindings.cell(source))

    def _to_numpy(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A constant's contents. They are read-only, as no write to them would be traced."""
        tracer, x = self._tracer, args[0]
        if isinstance(x, FakeTensor):
            x = tracer.contents(x)
            if x is None or args[0].is_complex():
                raise messages.leaves_torch(tracer.location())
        with untraced():
            array = func(x, *args[1:], **kwargs).view()
        array.flags.writeable = False
        return array

    def check_none_caught(self) -> None:
        """Refuse if the model caught an error that only tracing raises."""
        below = [(e, e, at) for e, at in self._tracer.raised if isinstance(e, _OF_TRACING)]
        for error, cause, location in self._failures + below:
            frames = traceback.walk_tb(error.__traceback__)
            if any(is_users(frame.f_code.co_filename) for frame, _ in frames):
                if isinstance(cause, compat.DATA_DEPENDENT_ERRORS):
                    cause = messages.data_dependent(location)
                raise ExportError(
                    f"the model caught an error that the code {location} raises only when it is "
                    f"traced, so the artifact would always take the `except` path: {cause}"
                ) from error
