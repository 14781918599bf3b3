"""Large operators in forms that ONNX Runtime runs in less time. All are standard operators."""

from __future__ import annotations

from collections import defaultdict

from trainmod.backends.onnxruntime.lower.raw_node import node
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value

# From this many entries, a pass over a tensor takes longer than starting a node.
_LARGE = 8192
# A Gemm lays a transposed left side out again for every 128 of its columns. A Transpose does so
# once, which pays from this many columns on, for a matrix that stays in the cache.
_MANY_COLUMNS = 384
_SHORTEST_SIDE, _MOST_ENTRIES = 128, 1 << 21


def speed_up(graph: Graph) -> Graph:
    """`graph` with quicker gradients of its GELUs and of its weights."""
    readers = defaultdict(list)
    for value in graph:
        for x in value.inputs:
            readers[x].append(value)
    results = set(graph.results)

    def rule(new: Value, old: Value) -> Value | None:
        match new:
            case Value(prims.MATMUL, [a, b], {"transpose_a": True}) if _is_wide(new):
                return ops.matmul(_laid_out(a), b, transpose_b=new["transpose_b"])
            case Value(prims.ADD) if (z := _cdf_argument(new)) is not None and old not in results:
                if _is_large(z) and all(_keeps_nan(reader, old) for reader in readers[old]):
                    return node("HardSigmoid", [node("Erf", [z], z.shape)], z.shape, alpha=0.5)
            case Value(op, [x, number]) if op in prims.BINARY and _ends_in_one(x, number):
                return ops.reshape(new.with_inputs([ops.reshape(x, (-1,)), number]), new.shape)
        return None

    return graph.rewrite(rule)


def _ends_in_one(x: Value, number: Value) -> bool:
    """Whether a broadcast of `number` over `x` would start anew at each entry."""
    return number.rank == 0 and x.rank > 1 and x.shape[-1] == 1 and _is_large(x)


def _is_large(value: Value) -> bool:
    return dims.example_of(dims.numel(value.shape)) >= _LARGE


def _cdf_argument(value: Value) -> Value | None:
    """`z`, if `value` is `erf(z) / 2 + 1 / 2`."""
    match value.inputs:
        case [Value(prims.MUL, [Value(prims.ERF, [z]), Value(scalar=0.5)]), Value(scalar=0.5)]:
            return z if z.shape == value.shape else None
    return None


def _keeps_nan(reader: Value, cdf: Value) -> bool:
    """Whether `reader` is NaN wherever the argument of `cdf` is, even if Erf should lose that."""
    z = _cdf_argument(cdf)
    sources = {z}
    match z:
        case Value(prims.MUL, [x, Value(scalar=float(factor))]) if 0 < factor <= 1:
            sources.add(x)
    products = [x for x in reader.inputs if x.op is prims.MUL]
    operands = {*reader.inputs, *(x for product in products for x in product.inputs)}
    return reader.op in (prims.ADD, prims.MUL) and not sources.isdisjoint(operands)


def _is_wide(product: Value) -> bool:
    if product.rank != 2:
        return False
    depth, rows = map(dims.example_of, product.inputs[0].shape)
    suits_transpose = min(depth, rows) >= _SHORTEST_SIDE and depth * rows <= _MOST_ENTRIES
    return suits_transpose and dims.example_of(product.shape[1]) >= _MANY_COLUMNS


def _laid_out(a: Value) -> Value:
    """The transpose of `a`, made as a batch of one. The optimisers would fold a matrix's back."""
    rows, columns = a.shape
    batch = ops.reshape(a, (1, rows, columns))
    transposed = node("Transpose", [batch], (1, columns, rows), perm=(0, 2, 1))
    return ops.reshape(transposed, (columns, rows))
