"""One graph as an ExecuTorch execution plan."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from trainmod.arrays import Array, address
from trainmod.backends.executorch.format import ours, schema, weight_names
from trainmod.backends.executorch.format.container import Pte
from trainmod.backends.executorch.lower import jumps, kernels, loops, memory, xnnpack
from trainmod.backends.executorch.lower import own_primitives as own
from trainmod.backends.executorch.lower.assembler import Assembler
from trainmod.backends.executorch.lower.kernels import Item, Kernel
from trainmod.backends.executorch.lower.memory import Place
from trainmod.backends.executorch.lower.sizes import Sizes
from trainmod.backends.executorch.lower.xnnpack import Node
from trainmod.io.flatbuffer import Table
from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.prefix import PREFIX
from trainmod.ir.value import Value


class Store:
    """The data that a program's plans share, each piece once."""

    def __init__(self, state: Mapping[str, Array]) -> None:
        self.pte = Pte()
        self.state = state
        # FQN -> its index among the mutable blocks, and its offset in the arena.
        self.slots: dict[str, tuple[int, int]] = {}
        self._blocks: dict[Hashable, tuple[Array, memoryview]] = {}
        self._constants: dict[int, int] = {}
        self._keys: dict[int, str] = {}
        self._payloads: dict[bytes, int] = {}
        offset = memory.START
        for fqn, array in state.items():
            self.slots[fqn] = len(self.pte.mutable), offset
            self.pte.mutable.append(_bytes_of(array))
            offset += memory.aligned(array.nbytes + 1)

    def _block(self, array: Array) -> memoryview:
        """Small arrays share a block if they are equal, and others if they view one memory."""
        key: Hashable = (address(array), array.nbytes) if array.flags.c_contiguous else id(array)
        key = array.tobytes() if array.nbytes <= 256 else key
        if key not in self._blocks:
            self._blocks[key] = array, _bytes_of(array)
        return self._blocks[key][1]

    def constant(self, array: Array) -> int:
        """Store `array` among the constants, and return its index."""
        block = self._block(array)
        if id(block) not in self._constants:
            self._constants[id(block)] = len(self.pte.constants)
            self.pte.constants.append(block)
        return self._constants[id(block)]

    def key(self, array: Array) -> str:
        """Store `array` as named data, which a delegate reads, and return its name."""
        block = self._block(array)
        key = self._keys.setdefault(id(block), weight_names.numbered(len(self._keys)))
        self.pte.named[key] = block
        return key

    def payload(self, data: bytes) -> int:
        """Store a delegate's payload, and return its index."""
        if data not in self._payloads:
            self._payloads[data] = len(self.pte.payloads)
            self.pte.payloads.append(data)
        return self._payloads[data]


def _bytes_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


class Emitter:
    """Emits the instructions of `graph`, with the values in `fixed` at the places given."""

    def __init__(
        self,
        store: Store,
        sizes: Sizes,
        inputs: Sequence[Value],
        graph: Graph,
        fixed: Mapping[Value, Place],
    ) -> None:
        self._store, self._sizes = store, sizes
        self._code = Assembler()
        self._known: dict[Hashable, int] = {}
        self._loops: dict[Value, jumps.Loop] = {}

        steps, results = memory.schedule(inputs, graph), graph.results
        calls = choose_calls(steps, sizes)
        states = {x: (ours.STATE, store.slots[x["name"]][1]) for x in steps if x.op is prims.STATE}
        in_place = {value for value, call in calls.items() if call.in_place}
        self._places = memory.plan(steps, results, {**fixed, **states}, in_place, sizes)

        self._inputs = [self.tensor(x) for x in inputs]
        self._read_symbols(inputs)
        serves = _results_served(steps, results)
        for value in steps:
            if value.op is own.ENTER:
                self._enter(value, serves[value])
            elif value.op is own.REPEAT:
                self._repeat(value, serves[value])
            elif isinstance(call := calls.get(value), Node):
                self._call_node(call, value, serves[value])
            elif call is not None:
                self._call_kernel(call, value, serves[value])

    def plan(self, name: str, outputs: Sequence[int]) -> Table:
        """Build the plan of all that has been emitted."""
        return self._code.plan(name, self._inputs, outputs)

    @property
    def serves(self) -> list[int]:
        """For each instruction, a bit for each result that needs it."""
        return self._code.serves

    def update(self, fqn: str, value: Value) -> None:
        """Overwrite a buffer, once all that could fail or read it has run."""
        buffer = self.state(fqn)
        self._code.call("aten::copy_", [buffer, self.tensor(value), self._argument(False), buffer])

    def state(self, fqn: str) -> int:
        """The index among the plan's values of a weight or buffer."""
        if ("state", fqn) not in self._known:
            array, (index, offset) = self._store.state[fqn], self._store.slots[fqn]
            tensor = _tensor(array.shape, array.dtype, (ours.STATE, offset), fqn)
            self._known["state", fqn] = self._code.declare(
                "Tensor", tensor | {"data_buffer_idx": index}
            )
        return self._known["state", fqn]

    def tensor(self, value: Value) -> int:
        """The index among the plan's values of `value`, which is declared on first use."""
        if value.op is prims.STATE:
            return self.state(value["name"])
        root, static = memory.origin(value), dims.is_static(*value.shape)
        # Each write to a stack makes it end at that entry.
        static = static and value.op not in (prims.TRIM, own.STACK)
        place, shape = self._places.get(value), self._sizes.shape(value)
        is_stored = root.op is prims.CONSTANT and static
        index = self._store.constant(root["array"]) if is_stored else None
        # A tensor of fixed shape is only a description of memory, which any equal one can serve as.
        key: Hashable = (place, index, shape, value.dtype) if static else value
        name = ours.input_name(value["name"]) if value.op is prims.INPUT else None
        key = name or key
        if key not in self._known:
            if place and place[0] == ours.STATE:
                self._declare_weight_under(value)
            tensor = _tensor(shape, value.dtype, place, name) | {"data_buffer_idx": index}
            tensor["shape_dynamism"] = None if static else schema.BOUNDED
            self._known[key] = self._code.declare("Tensor", tensor)
        return self._known[key]

    def _declare_weight_under(self, view: Value) -> None:
        """List the whole weight that `view` is part of, as a view has no first values itself."""
        while view.op is not prims.STATE:
            view = view.inputs[0]
        self.state(view["name"])

    def _argument(self, argument: Any) -> int:
        if isinstance(argument, Value):
            return self._loops[argument].step if argument in self._loops else self.tensor(argument)
        if isinstance(argument, tuple | list):
            kind = "IntList" if isinstance(argument, tuple) else "TensorList"
            return self._code.list_of(kind, [*map(self._argument, argument)])
        if argument is None or type(argument) in (bool, int, float, str):
            return self._code.literal(argument)
        return self._code.extent(dims.to_extent(dims.dim(argument)))

    def _read_symbols(self, inputs: Sequence[Value]) -> None:
        """Emit the instructions that read each dynamic size from the inputs."""
        for x in inputs:
            for axis, size in enumerate(x.shape):
                symbol = dims.to_extent(size)
                if isinstance(symbol, str):
                    self._code.read_symbol(symbol, self.tensor(x), axis)

    def _enter(self, enter: Value, serves: int) -> None:
        self._carry(loops.first_state(enter), serves)
        self._loops[enter] = jumps.Loop(self._code, enter["steps"], enter["reverse"], serves)

    def _repeat(self, repeat: Value, serves: int) -> None:
        enter = repeat.inputs[0]
        self._carry(loops.next_state(repeat), serves)
        self._loops[enter].close(self._sizes.bound(enter["steps"]))

    def _carry(self, state: Sequence[tuple[Value, Value]], serves: int) -> None:
        """Copy each value to its memory, unless it was computed there."""
        for target, value in state:
            if self._places.get(value) != self._places[target]:
                self._call_kernel(kernels.copy(value), target, serves)

    def _call_kernel(self, kernel: Kernel, value: Value, serves: int) -> None:
        if value.op is PREFIX:
            self._code.count_symbol(value["length"].name, self.tensor(value.inputs[1]), serves)
        args = [
            self._item(x.scalar, serves) if isinstance(x, Item) else self._argument(x)
            for x in ((*kernel.args, value) if kernel.has_result else kernel.args)
        ]
        if "::" in kernel.name:
            self._code.call(kernel.name, args, serves)
            return
        # An ATen kernel also takes a place for what it returns.
        returned = [value.inputs[1], value] if value.op is own.TOPK_INTO else value
        self._code.call(f"aten::{kernel.name}", [*args, self._argument(returned)], serves)

    def _item(self, scalar: Value, serves: int) -> int:
        number = self._code.variable()
        self._code.call("aten::_local_scalar_dense", [self.tensor(scalar), number], serves)
        return number

    def _call_node(self, node: Node, value: Value, serves: int) -> None:
        keys = tuple(self._store.key(weight["array"]) for weight in node.weights)
        identity = delegate_identity(node, value), keys
        if identity not in self._known:
            index = self._store.payload(xnnpack.payload(node, value, self._sizes.shape, keys))
            self._known[identity] = self._code.add_delegate(
                {
                    "id": "XnnpackBackend",
                    "processed": {"location": schema.IN_SEGMENT, "index": index},
                    "compile_specs": [{"key": ours.WEIGHT_KEY, "value": k.encode()} for k in keys],
                }
            )
        args = [self.tensor(x) for x in (*node.operands, value)]
        self._code.call_delegate(self._known[identity], args, serves)


def _results_served(steps: Sequence[Value], results: Sequence[Value]) -> dict[Value, int]:
    """For each step, a bit for each result that is computed from it."""
    serves = dict.fromkeys(steps, 0)
    for position, result in enumerate(results):
        serves[result] |= 1 << position
    for value in reversed(steps):
        for x in value.inputs:
            serves[x] |= serves[value]
    return serves


def choose_calls(steps: Sequence[Value], sizes: Sizes) -> dict[Value, Node | Kernel]:
    """What computes each step that needs an instruction."""
    return {value: kernels.choose(value, sizes) for value in steps if _computes(value)}


def delegate_identity(node: Node, value: Value) -> Hashable:
    """What two calls must have in common, besides their weights, to share one delegate."""
    types = tuple((x.shape, x.dtype) for x in (*node.operands, *node.weights, value))
    return node.kind, *node.fields.items(), node.bounds, node.on_bits, types


def _computes(value: Value) -> bool:
    """Whether `value` needs a call. A view or bare memory does only to learn its size."""
    if value.op in (prims.INPUT, prims.STATE, prims.CONSTANT, own.ASSEMBLE, own.ENTER, own.REPEAT):
        return False
    is_memory = value.op in (own.EMPTY, own.STACK) or memory.offset_in_input(value) is not None
    return not is_memory or not dims.is_static(*value.shape)


def _tensor(shape: Sequence[int], dtype: Any, place: Place | None, name: str | None) -> Table:
    return {
        "scalar_type": schema.SCALAR_TYPES[dtype],
        "sizes": shape,
        "dim_order": tuple(range(len(shape))),
        "allocation_info": place and schema.allocation(*place),
        "extra_tensor_info": name and {"fully_qualified_name": name},
    }
