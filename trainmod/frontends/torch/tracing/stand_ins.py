"""The fake tensor that takes the place of each weight, buffer and alias of one in a trace.

The model keeps its own tensors, and each operation is handed their stand-ins. So it does not
matter how the code reaches a weight, and tables keyed by a weight or its id still work.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from trainmod.errors import ExportError
from trainmod.frontends.torch import compat
from trainmod.frontends.torch.compat import FakeTensor
from trainmod.frontends.torch.snapshot import untraced
from trainmod.frontends.torch.tensors import widened
from trainmod.frontends.torch.tracing import overlaps
from trainmod.frontends.torch.tracing.aliases import Cell
from trainmod.frontends.torch.tracing.location import Location
from trainmod.frontends.torch.tracing.tracer import Tracer
from trainmod.ir.value import Value


@dataclass(frozen=True)
class Stray:
    """A tensor that requires a gradient, but is neither a trained weight nor a view of one."""

    description: str
    location: Location
    # The leaf that receives its gradient.
    leaf: Tensor
    # A trained weight that it was computed from before the call.
    source: str | None


def is_trained(x: Tensor) -> bool:
    return isinstance(x, nn.Parameter) and x.requires_grad


class StandIns:
    """Make it inside the trace.

    Args:
        tracer: Holds the stand-ins' values.
        named: The weights and buffers with their names. Those of one name share a stand-in.
        reachable: Every tensor known to be within the model's reach, with its path.
        moved: The buffers that get other memory at each call, so that nothing stays tied to them.
    """

    def __init__(
        self,
        tracer: Tracer,
        named: Sequence[tuple[str, Tensor]],
        reachable: Sequence[tuple[str, Tensor]],
        moved: Set[str],
    ) -> None:
        self._tracer = tracer
        self.tensors: dict[str, Tensor] = {}
        self._names: dict[int, str] = {}
        self._named: dict[str, list[Tensor]] = {}
        for name, x in named:
            self.tensors.setdefault(name, x)
            self._named.setdefault(name, [])
            if id(x) not in self._names:
                self._names[id(x)] = name
                self._named[name].append(x)
        self._moved = moved
        self._paths = {id(x): path for path, x in reachable}
        # `swap_tensors` passes no mode, but it refuses a tensor that has a weak reference.
        self._weak = [weakref.ref(x) for _, x in reachable]
        # By the real tensor's id, with that tensor so that the id is not reused.
        self._known: dict[int, tuple[Tensor, Tensor | None]] = {}
        # The memory of each tensor that is no view of another, whatever `.data` is set to later.
        self._storages: dict[str, Tensor] = {}
        # A weight's AccumulateGrad node, and so its hooks, last only while something holds it.
        self._accumulators: list[Any] = []
        self.fakes: dict[str, Tensor] = {}
        self.cells: dict[str, Cell] = {}
        self.strays: list[Stray] = []
        # What the model's own code takes derivatives by, such as the points of a physics loss.
        self.differentiated: list[Tensor] = []
        # What shares memory with a named tensor but does not follow it, so that must not change.
        self.untied: list[tuple[str, str]] = []
        # Whether a weight reached an operator itself, by a way that no mode sees.
        self.escaped = False
        with untraced():
            self.trained = {name for name, x in self.tensors.items() if is_trained(x)}
            self._memory = overlaps.Memory(self.tensors)
            self._roots = self._find_roots()
        tracer.bindings.stand_in = self._escaping

    def _find_roots(self) -> dict[str, str]:
        """For each name, the tensor that it is a view of, or itself."""
        roots: dict[str, str] = {}
        largest_first = sorted(self.tensors, key=lambda name: -self.tensors[name].numel())
        for name in sorted(largest_first, key=lambda name: name not in self.trained):
            x = self.tensors[name]
            others = [other for other in self._memory.shared_with(x) if roots.get(other) == other]
            if others and name in self.trained:
                raise ExportError(
                    f"the trained weights {others[0]!r} and {name!r} are two Parameters over the "
                    "same memory, and would come apart in training. Use one Parameter in both "
                    "places, and take its transpose or slice in forward; or clone one of them."
                )
            root = None if name in self._moved else self._containing(x, others)
            roots[name] = root or name
            for other in others if root is None else ():
                self.untied += [(repr(name), other), (repr(other), name)]
        return roots

    def _containing(self, x: Tensor, names: Iterable[str]) -> str | None:
        for name in names:
            if name not in self._moved and overlaps.offset_in(self.tensors[name], x) is not None:
                return name
        return None

    def is_root(self, name: str) -> bool:
        return self._roots[name] == name

    def reset(self, leaves: Mapping[str, Value]) -> None:
        """Begin a call, in which the weights and buffers hold `leaves` and have no gradients."""
        for name in sorted(self.tensors, key=lambda name: not self.is_root(name)):
            if name not in self.fakes or name in self._moved:
                self._create(name, leaves[name])
            self._tracer.bindings.alias(self.fakes[name], self.cells[name])
            if self.is_root(name):
                self.cells[name].write(leaves[name])
            if name in self.trained:
                self.fakes[name].requires_grad_().grad = None

    def _create(self, name: str, leaf: Value) -> None:
        real = self.tensors[name]
        if self.is_root(name):
            with untraced():
                strides = overlaps.dense_strides(real)
            fake = torch.empty_strided(real.shape, strides, dtype=widened(real.dtype))
            self._tracer.bind(fake, leaf)
            self._storages[name] = fake
            fake = fake.detach()
        else:
            fake = self._view(real, self._roots[name])
        cell = self._tracer.bindings.cell(fake)
        if isinstance(real, nn.Parameter):
            fake = nn.Parameter(fake, name in self.trained)
        elif real.requires_grad and fake.grad_fn is None:
            fake = self._stray(real, fake)
        # A root's own cell, and not a view's, so that reading it gives the very leaf.
        self.fakes[name], self.cells[name] = fake, cell.root if self.is_root(name) else cell
        for x in self._named[name]:
            self._known[id(x)] = x, fake
        _copy_hooks(real, fake)
        if name in self.trained:
            self._accumulators += _copy_accumulator_hooks(real, fake)

    def release(self, name: str) -> None:
        """The model now holds the stand-in itself. Other references keep the old contents."""
        self._known.pop(id(self.tensors[name]), None)

    def name_of(self, real: object) -> str | None:
        return self._names.get(id(real))

    def of(self, x: Tensor) -> Tensor:
        """What to compute with in place of `x`: itself, if it is fake or a plain constant."""
        if isinstance(x, FakeTensor):
            return x
        with compat.no_function_modes():
            known = self._known.get(id(x))
            # The code may have called `requires_grad_` on a constant since it was first seen.
            if known is None or (known[1] is None and x.requires_grad):
                if compat.is_functorch_wrapper(x):
                    return x
                with torch.enable_grad(), self._tracer:
                    made = self._unregistered(x)
                    self._known[id(x)] = x, made
                    if made is not None:
                        _copy_hooks(x, made)
        fake = self._known[id(x)][1]
        return x if fake is None else fake

    def sharing_with(self, array: Any) -> list[str]:
        """The names of the tensors whose memory a NumPy array shows."""
        with untraced():
            return self._memory.under(array)

    def _escaping(self, real: Tensor) -> Tensor:
        """`of`, for a tensor that has got below autograd."""
        fake = self.of(real)
        self.escaped |= fake is not real and fake.requires_grad
        return fake

    def _unregistered(self, real: Tensor) -> Tensor | None:
        with untraced():
            shared = [name for name in self._memory.shared_with(real) if self.is_root(name)]
            root = self._containing(real, shared)
        if root is None:
            where = f"{self._describe(real)}, used {self._tracer.location()},"
            self.untied += [(where, name) for name in shared]
        fake = None if root is None else self._view(real, root)
        if real.requires_grad and (fake is None or fake.grad_fn is None):
            if fake is None:
                fake = torch.empty(real.shape, dtype=widened(real.dtype))
                self._tracer.bindings.alias(fake, self._tracer.bindings.constant(real))
            return self._stray(real, fake)
        return fake

    def _view(self, real: Tensor, root: str) -> Tensor:
        with untraced():
            offset = overlaps.offset_in(self.tensors[root], real)
            is_attached = compat.view_base(real) is self.tensors[root] and real.grad_fn is not None
        assert offset is not None
        whole = self.fakes[root] if is_attached else self._storages[root]
        return overlaps.view_of(whole, tuple(real.shape), real.stride(), offset)

    def _stray(self, real: Tensor, contents: Tensor) -> Tensor:
        with untraced():
            is_leaf = real.is_leaf
            names = [self.name_of(x) for x in leaves_under(real)]
            # A view that was taken under no_grad says that it requires a gradient, but passes none.
            base = compat.view_base(real)
            if is_leaf and base is not None and base.requires_grad:
                return contents
        source = next((name for name in names if name in self.trained), None)
        leaf = contents.detach().requires_grad_()
        self.strays.append(Stray(self._describe(real), self._tracer.location(), leaf, source))
        if is_leaf:
            return leaf
        fake = leaf.clone()
        self._tracer.bindings.alias(fake, self._tracer.bindings.cell(contents))
        return fake

    def _describe(self, real: Tensor) -> str:
        path = self.name_of(real) or self._paths.get(id(real))
        return f"a tensor of shape {tuple(real.shape)}" if path is None else f"the tensor `{path}`"


def _copy_hooks(real: Tensor, fake: Tensor) -> None:
    if fake.requires_grad:
        for hook in compat.gradient_hooks(real):
            fake.register_hook(hook)
        for hook in compat.post_accumulate_hooks(real):
            fake.register_post_accumulate_grad_hook(lambda _, hook=hook: hook(real))


def _copy_accumulator_hooks(real: Tensor, fake: Tensor) -> list[Any]:
    """Copy the hooks on the node that fills `.grad`. Return the new node if there are any."""
    if real.is_inference():
        return []
    with untraced():
        node = get_gradient_edge(real).node
    nodes = []
    for register in ("register_prehook", "register_hook"):
        # Only a handle shows the table of a node's hooks.
        with getattr(node, register)(lambda *_: None) as handle:
            hooks = [hook for key, hook in handle.hooks_dict_ref().items() if key != handle.id]
        for hook in hooks:
            nodes.append(get_gradient_edge(fake).node)
            getattr(nodes[-1], register)(hook)
    return nodes


def leaves_under(x: Tensor) -> Iterator[Tensor]:
    """The tensors that a backward pass from `x` would give gradients to."""
    nodes: list[Any] = [x.grad_fn]
    seen = {None}
    while nodes:
        node = nodes.pop()
        if node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            if compat.is_accumulator(node):
                yield node.variable
