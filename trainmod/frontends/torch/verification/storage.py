"""Moving a model's own tensors onto copies of their memory for a while.

The tensors stay the same objects, so their hooks run and every reference to them holds. Those that
share memory share its copy. The user's memory is never written to.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainmod.frontends.torch import compat
from trainmod.frontends.torch.compat import TorchDispatchMode

Memory = tuple[int, torch.dtype]


def memory_of(x: Any) -> Memory | None:
    """What is equal for tensors that are views of each other. None unless `x` has plain memory."""
    is_plain = isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested
    if not is_plain or x.is_meta or x.is_quantized or not compat.has_storage(x):
        return None
    if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    return compat.storage_id(x), x.dtype


@dataclass(frozen=True)
class _Copy:
    flat: Tensor
    start: int

    def view(self, x: Tensor) -> Tensor:
        return self.flat.as_strided(x.shape, x.stride(), x.storage_offset() - self.start)


class Copies(TorchDispatchMode):
    """The copies. As a mode, it also leads to them any alias that was not found beforehand."""

    def __init__(self, tensors: Iterable[Tensor], dtypes: Mapping[torch.dtype, torch.dtype]):
        super().__init__()
        groups = defaultdict(list)
        for x in tensors:
            groups[memory_of(x)].append(x)
        self._copies = {memory: _copy(group, dtypes) for memory, group in groups.items()}
        self._own = {memory_of(copy.flat) for copy in self._copies.values()}

    def holds(self, x: Tensor) -> bool:
        """Whether `x` lies in one of the copies."""
        return memory_of(x) in self._own

    def counterpart(self, x: Any) -> Any:
        """The view of a copy that stands for `x`, or `x` itself if its memory was not copied."""
        if type(x) is list:
            return [self.counterpart(item) for item in x]
        copy = self._copies.get(memory_of(x))
        if copy is None or x.storage_offset() < copy.start:
            return x
        return copy.view(x) if end_of(x) <= copy.start + len(copy.flat) else x

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: self.counterpart(x) for name, x in (kwargs or {}).items()}
        return func(*map(self.counterpart, args), **kwargs)


def end_of(x: Tensor) -> int:
    """The offset in its memory just past the last entry of `x`."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return int(x.storage_offset()) + last + 1


def _copy(group: list[Tensor], dtypes: Mapping[torch.dtype, torch.dtype]) -> _Copy:
    start, end = min(int(x.storage_offset()) for x in group), max(map(end_of, group))
    flat = group[0].data.as_strided((end - start,), (1,), start)
    return _Copy(flat.to("cpu", dtypes.get(flat.dtype, flat.dtype), copy=True), start)


@contextlib.contextmanager
def on_copies(
    tensors: Iterable[Tensor],
    dtypes: Mapping[torch.dtype, torch.dtype],
    is_lent: Callable[[Tensor], bool],
) -> Iterator[Copies]:
    """Put `tensors` on copies, converted by `dtypes`, with no `.grad`; and back at the end.

    Those that are lent stay on their own memory.
    """
    tensors = [x for x in tensors if _is_movable(x)]
    bases = [base for x in tensors if not x.is_leaf and (base := compat.view_base(x)) is not None]
    movable = tuple({id(x): x for x in (*bases, *tensors)}.values())
    copies = Copies([x for x in movable if not is_lent(x)], dtypes)
    originals = [x.data for x in movable]
    versions = [compat.write_count(x) for x in movable]
    grads = [(x, x.grad) for x in movable if x.is_leaf]
    retyped = [x for x in movable if not x.is_leaf and (x.dtype in dtypes or not x.is_cpu)]

    def restore() -> None:
        for x, data in zip(movable, originals, strict=True):
            x.data = data
        compat.set_write_counts(movable, versions)
        for x, grad in grads:
            detach_history(x)
            if x.is_leaf:
                x.grad = grad
        for view in retyped:
            _ = view.grad_fn

    try:
        for x, _ in grads:
            x.grad = None
        for x, data in zip(movable, originals, strict=True):
            x.data = data if is_lent(data) else copies.counterpart(data)
        # Autograd then derives these views of weights anew, as after an optimizer's step.
        torch.autograd.graph.increment_version(retyped)
        yield copies
    finally:
        try:
            restore()
        except KeyboardInterrupt:
            restore()
            raise


def detach_history(x: Tensor) -> None:
    """Make a buffer a leaf again, if a call has written to it a value that has a gradient."""
    if compat.view_base(x) is None and not x.is_leaf:
        x.detach_()


def _is_movable(x: Tensor) -> bool:
    if memory_of(x) is None or not x.numel() or x.is_inference() or x.is_conj() or x.is_neg():
        return False
    # An earlier call's result belongs to that call's graph.
    base = compat.view_base(x)
    return (x if base is None else base).is_leaf
