"""ExecuTorch's training tables, and the description of a `.pte` that has only those."""

from __future__ import annotations

import math
from typing import Any

from trainmod.backends.executorch.format import schema
from trainmod.backends.executorch.format.container import Pte
from trainmod.backends.executorch.format.ours import make_plan
from trainmod.errors import ArtifactError, quoted
from trainmod.io.flatbuffer import Table
from trainmod.module.manifest import Manifest, MethodManifest, Port
from trainmod.module.signature import JointTables, check_tables

_PREFIXES = (
    "__et_training_gradients_index_",
    "__et_training_parameters_index_",
    "__et_training_fqn_",
)
_NUMBERS = {"Int": "int64", "Double": "float64", "Bool": "bool"}


def write(method: str, tables: JointTables) -> list[Table]:
    """The three constant methods that describe a training method."""
    columns: tuple[list[tuple[str, object]], ...] = (
        [("Int", tables.gradients_index)],
        [("Int", tables.parameters_index)],
        [("String", fqn) for fqn in tables.fqns],
    )
    plans = []
    for prefix, column in zip(_PREFIXES, columns, strict=True):
        values = [{"val": (kind, {"value": value})} for kind, value in column]
        plans.append(make_plan(prefix + method, values, (), range(len(values))))
    return plans


def read(pte: Pte, name: str) -> dict[str, JointTables]:
    """Each training method's tables, checked against its outputs."""
    found = {}
    for plan in pte.plans:
        method = plan["name"]
        tables = [pte.plan(prefix + method) for prefix in _PREFIXES]
        if not any(tables):
            continue
        gradients, parameters, fqns = (
            _column(table, kind, prefix + method, name)
            for table, kind, prefix in zip(tables, ("Int", "Int", "String"), _PREFIXES, strict=True)
        )
        length = len(plan["outputs"])
        found[method] = check_tables(method, length, gradients[0], parameters[0], fqns)
    if not found:
        raise ArtifactError(
            f"{name} is an inference-only .pte: none of its methods "
            f"({quoted(plan['name'] for plan in pte.plans)}) has training tables, so it has no "
            "gradients. Export the PyTorch model with trainmod.export."
        )
    return found


def _column(plan: Table | None, kind: str, table: str, name: str) -> list[Any]:
    entries = [] if plan is None else entries_of(plan, "outputs")
    if not entries or any(found != kind or entry["value"] is None for found, entry in entries):
        raise ArtifactError(
            f"the training tables of {name} are incomplete: {table} is missing or holds the wrong "
            "type. Export the model again."
        )
    return [entry["value"] for _, entry in entries]


def entries_of(plan: Table, side: str) -> list[tuple[str, Table]]:
    """The kind and the contents of each of a plan's "inputs" or "outputs"."""
    return [plan["values"][index]["val"] for index in plan[side]]


def buffers_of(plan: Table, tables: JointTables) -> dict[str, Table]:
    """The named mutable tensors that are not the method's parameters."""
    parameters = tables.split(entries_of(plan, "outputs")).parameters
    taken = {schema.place_of(entry) for _, entry in parameters.values()}
    return {
        fqn: tensor
        for tensor in schema.tensors(plan)
        if (fqn := schema.name_of(tensor)) and tensor["scalar_type"] in schema.DTYPES
        if schema.place_of(tensor) not in (None, *taken)
    }


def describe(pte: Pte, name: str) -> Manifest:
    """A manifest for a file that another tool wrote."""
    methods, state = {}, {}
    for method, tables in read(pte, name).items():
        plan: Any = pte.plan(method)
        inputs, symbols = _inputs(plan, name)
        results = tables.split(entries_of(plan, "outputs"))
        outputs = tuple(
            _port(f"output_{i}" if i else "loss", entry, name)
            for i, entry in enumerate(results.outputs)
        )
        for fqn, weight in results.parameters.items():
            _check_pair(method, fqn, results.gradients[fqn], weight)
            state[fqn] = Port(fqn, weight[1]["sizes"], "float32")
        buffers = {k: v for k, v in buffers_of(plan, tables).items() if k not in tables.fqns}
        state |= {fqn: _port(fqn, ("Tensor", tensor), name) for fqn, tensor in buffers.items()}
        methods[method] = MethodManifest(
            inputs=inputs,
            outputs=outputs,
            eval_outputs=(),
            inference_outputs=(),
            needs={},
            parameters=tables.fqns,
            buffers=tuple(buffers),
            symbols=symbols,
            conditions=(),
            index_ranges=(),
        )
    frozen = _frozen_tensors(pte)
    return Manifest(
        methods=methods,
        state=tuple(state.values()),
        frozen_hash="",
        frozen_tensors=len(frozen),
        frozen_values=sum(math.prod(tensor["sizes"]) for tensor in frozen),
        frozen_bytes=sum(map(schema.nbytes, frozen)),
    )


def _inputs(plan: Table, name: str) -> tuple[tuple[Port, ...], dict[str, tuple[int, int | None]]]:
    """A method's inputs, and the bounds of the symbols in their shapes."""
    # An input that is not a tensor was fixed at export, and the runtime takes no other value.
    tensors = [entry for entry in entries_of(plan, "inputs") if entry[0] == "Tensor"]
    ports = tuple(_port(f"input_{i}", entry, name) for i, entry in enumerate(tensors))
    # The file has a bound for each dimension of a dynamic input, and not which of them vary.
    symbols: dict[str, tuple[int, int | None]] = {
        symbol: (1, bound)
        for port, (_, tensor) in zip(ports, tensors, strict=True)
        for symbol, bound in zip(port.shape, tensor["sizes"], strict=True)
        if isinstance(symbol, str)
    }
    return ports, symbols


def _frozen_tensors(pte: Pte) -> list[Table]:
    """One tensor for each block of constant data, scalars aside."""
    by_block = {
        tensor["data_buffer_idx"]: tensor
        for plan in pte.plans
        for tensor in schema.tensors(plan)
        if tensor["data_buffer_idx"] and schema.place_of(tensor) is None and tensor["sizes"]
    }
    return list(by_block.values())


def _check_pair(
    method: str, fqn: str, gradient: tuple[str, Table], weight: tuple[str, Table]
) -> None:
    if gradient[0] != "Tensor" or weight[0] != "Tensor":
        problem = "or its gradient is not a tensor"
    elif gradient[1]["sizes"] != weight[1]["sizes"]:
        problem = f"has shape {weight[1]['sizes']}, but its gradient {gradient[1]['sizes']}"
    elif schema.place_of(weight[1]) is None or not weight[1]["data_buffer_idx"]:
        problem = "is not a weight in the method's own memory (as with alloc_graph_input=False)"
    elif any(schema.DTYPES.get(t["scalar_type"]) != "float32" for _, t in (gradient, weight)):
        raise ArtifactError(
            f"weight {fqn!r} of method {method!r} is not float32, the only type that trainmod "
            "trains. Export the model in float32."
        )
    else:
        return
    raise ArtifactError(
        f"the training tables of method {method!r} disagree with its outputs: {fqn!r} {problem}. "
        "Export the model again, with trainmod.export if you can."
    )


def _port(port: str, entry: tuple[str, Table], name: str) -> Port:
    kind, tensor = entry
    if kind in _NUMBERS:
        return Port(port, (), _NUMBERS[kind])
    if kind != "Tensor" or tensor["scalar_type"] not in schema.DTYPES:
        raise ArtifactError(
            f"{port!r} of {name} has a type that NumPy cannot hold. Export the model with "
            "trainmod.export."
        )
    shape = tuple(
        f"{port}_{axis}" if tensor["shape_dynamism"] and size > 1 else size
        for axis, size in enumerate(tensor["sizes"])
    )
    return Port(port, shape, schema.DTYPES[tensor["scalar_type"]].name)
