"""Dynamic dimensions: from `dynamic_shapes` to torch's symbols, and from those to ours."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensor
from torch.export.dynamic_shapes import Dim as ExportDim
from torch.export.dynamic_shapes import _DerivedDim, _DimHint, _DimHintType, _StaticDim
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from trainmod.errors import ExportError
from trainmod.exporter.capture.location import is_users
from trainmod.exporter.ir import dims
from trainmod.extents import Extent

_UNBOUNDED = 1 << 62


class Symbols:
    """The dynamic dimensions of one method."""

    def __init__(self) -> None:
        self.environment = ShapeEnv()
        self._sizes: dict[str, torch.SymInt] = {}
        self._ours: dict[sympy.Symbol, sympy.Symbol] = {}
        self._may_be_fixed: set[str] = set()
        self._declared: dict[str, tuple[int, int | None]] = {}
        self.example_sizes: dict[str, int] = {}

    def declare(self, inputs: Mapping[str, tuple[Sequence[int], Any]]) -> dict[str, list[Any]]:
        """Each input's shape for tracing, from its example's shape and dynamic_shapes entry."""
        axes = {
            (name, axis): spec
            for name, (shape, entry) in inputs.items()
            for axis, spec in _by_axis(name, len(shape), entry).items()
        }
        shapes: dict[str, list[Any]] = {name: list(shape) for name, (shape, _) in inputs.items()}
        # A derived dimension, such as 2 * frames, comes after the one that it is derived from.
        for (name, axis), spec in sorted(axes.items(), key=lambda x: isinstance(x[1], _DerivedDim)):
            shapes[name][axis] = self._dimension(name, axis, shapes[name][axis], spec)
        return shapes

    def _dimension(self, input_name: str, axis: int, example: int, spec: Any) -> Any:
        where = f"dimension {axis} of input {input_name!r}"
        if spec is None or isinstance(spec, int | _StaticDim):
            return example
        if isinstance(spec, _DimHint):
            if spec.type == _DimHintType.STATIC:
                return example
            name = f"{input_name}_{axis}"
            if spec.type == _DimHintType.AUTO:
                self._may_be_fixed.add(name)
        elif isinstance(spec, _DerivedDim):
            if spec.root.__name__ in self._sizes:
                return spec.fn(self._sizes[spec.root.__name__])
            name = f"{input_name}_{axis}"
        elif isinstance(spec, ExportDim):
            name = spec.__name__
        else:
            raise ExportError(
                f"dynamic_shapes gives {spec!r} for {where}. Pass a torch.export.Dim, or None."
            )
        least = max(int(spec.min or 1), 1)
        greatest = None if spec.max is None or spec.max >= _UNBOUNDED else int(spec.max)
        if example < least or (greatest is not None and example > greatest):
            raise ExportError(
                f"{where} is {example} in the example, outside its dynamic range of {least} to "
                f"{greatest}. Widen the range, or pass another example."
            )
        if self.example_sizes.setdefault(name, example) != example:
            raise ExportError(
                f"the dynamic dimension {name!r} is {self.example_sizes[name]} in one example "
                f"input, but {where} is {example}. Give sizes that differ different Dims."
            )
        if name not in self._sizes:
            self._declared[name] = (least, greatest)
            self._sizes[name] = self._new_size(name, example, least, greatest)
        return self._sizes[name]

    def _new_size(self, name: str, example: int, least: int, greatest: int | None) -> Any:
        hint = max(example, 2)  # torch takes a size of 1 to be fixed
        source = ConstantSource(f"{name}_{len(self._sizes)}")
        symbol = self.environment.create_symbol(hint, source, DimDynamic.DYNAMIC)
        self._ours[symbol] = dims.symbol(name, hint)
        size = self.environment.create_symintnode(symbol, hint=hint)
        self.environment.constrain_symbol_range(
            symbol, max(least, 2), _UNBOUNDED if greatest is None else max(greatest, 3)
        )
        return size

    @contextlib.contextmanager
    def keeping_len_dynamic(self) -> Iterator[None]:
        """Python makes an int of what `__len__` returns, so `len(batch)` would fix the size."""
        original = builtins.len
        if self._sizes:
            builtins.len = lambda x: x.shape[0] if type(x) is FakeTensor and x.ndim else original(x)
        try:
            yield
        finally:
            builtins.len = original

    @property
    def eliminated(self) -> int:
        """How many symbols the traced code has shown to be fixed, or tied to others."""
        return len(self.environment.replacements)

    def expression(self, size: Any) -> Any:
        if not isinstance(size, torch.SymInt | torch.SymFloat):
            return size
        expression = size.node.expr
        if expression.free_symbols:
            return expression.xreplace(self._ours)
        return int(expression) if isinstance(size, torch.SymInt) else float(expression)

    def shape(self, sizes: Iterable[Any]) -> dims.Shape:
        return tuple(self.expression(size) for size in sizes)

    def depends_on_data(self, sizes: Iterable[Any]) -> bool:
        return any(
            not size.node.expr.free_symbols <= self._ours.keys()
            for size in sizes
            if isinstance(size, torch.SymInt)
        )

    def bounds(self, bounded: bool) -> dict[str, tuple[int, int | None]]:
        """The range of each symbol that is left. With `bounded`, the example limits an open one."""
        result: dict[str, tuple[int, int | None]] = {}
        for name, size in self._sizes.items():
            now = self.expression(size)
            if dims.is_static(now) and name not in self._may_be_fixed:
                raise ExportError(
                    f"the dimension {name!r} was declared dynamic, but the model's code works only "
                    f"when it is {now}{self._fixed_where(size)}. Take sizes from the tensors "
                    "(x.shape[0]) instead of writing numbers, or leave that dimension fixed."
                )
            if isinstance(now, sympy.Symbol):
                least, greatest = self._declared[name]
                known_least, known_greatest = result.get(now.name, (1, None))
                limits = [x for x in (greatest, known_greatest) if x is not None]
                result[now.name] = (max(least, known_least), min(limits, default=None))
        if bounded:
            return {n: (low, high or self.example_sizes[n]) for n, (low, high) in result.items()}
        return result

    def _fixed_where(self, size: torch.SymInt) -> str:
        place: Any = self.environment.replacements_slocs.get(size.node._expr)
        if place is None or not _is_in_users_code(place):
            return ""
        return f" (see {place.framework_loc.filename}:{place.framework_loc.lineno})"

    def conditions(self) -> tuple[Extent, ...]:
        """What the traced code assumed of the sizes, and every batch must therefore satisfy."""
        found: dict[Extent, None] = {}
        for guard in self.environment.guards:
            condition = self.environment.replace(guard.expr).xreplace(self._ours)
            is_torchs = not _is_in_users_code(guard.sloc)
            if not condition.free_symbols or (is_torchs and _only_skips_a_shortcut(condition)):
                continue
            try:
                found[dims.to_extent(condition)] = None
            except NotImplementedError as error:
                raise ExportError(
                    f"the model's code depends on its dynamic sizes in a way that cannot be "
                    f"checked at run time ({condition}). Leave those dimensions fixed."
                ) from error
        return tuple(found)


def _is_in_users_code(place: Any) -> bool:
    return is_users(getattr(place.framework_loc, "filename", "<"))


def _only_skips_a_shortcut(condition: Any) -> bool:
    """Torch looks for sizes that are 1, or equal, to choose strides. The general graph holds."""
    if isinstance(condition, sympy.Ne):
        return True
    if isinstance(condition, sympy.StrictLessThan | sympy.StrictGreaterThan):
        return bool(condition.lts == 1)
    if isinstance(condition, sympy.LessThan | sympy.GreaterThan):
        return bool(condition.lts == 2)
    return isinstance(condition, sympy.Or) and any(map(_only_skips_a_shortcut, condition.args))


def _by_axis(name: str, rank: int, entry: Any) -> dict[int, Any]:
    if entry is None:
        return {}
    if isinstance(entry, list | tuple) and len(entry) == rank:
        return dict(enumerate(entry))
    if isinstance(entry, Mapping) and all(type(a) is int and -rank <= a < rank for a in entry):
        return {axis % rank: spec for axis, spec in entry.items()}
    raise ExportError(
        f"dynamic_shapes gives {entry!r} for input {name!r}, which has {rank} dimensions. "
        "Pass a dict from axis to torch.export.Dim, such as {0: Dim('batch', max=64)}."
    )
