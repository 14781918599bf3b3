"""Dynamic dimensions: from `dynamic_shapes` to torch's symbols, and from those to ours."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.export.dynamic_shapes import Dim as ExportDim

from trainmod import extents
from trainmod.arrays import Array
from trainmod.errors import ExportError
from trainmod.extents import Extent
from trainmod.frontends.torch import compat
from trainmod.frontends.torch.sizes import sized_calls
from trainmod.frontends.torch.sizes.expressions import from_torch
from trainmod.frontends.torch.sizes.questions import Environment, Generality
from trainmod.ir import counts, dims
from trainmod.ir.counts import Count
from trainmod.ir.samples import Samples

_ARITHMETIC: dict[str, Any] = extents.ARITHMETIC | {"max": torch.sym_max, "min": torch.sym_min}
_UNBOUNDED = 1 << 62
# What a count is taken to be where only strides depend on it.
_LARGE_COUNT = 1009


class Symbols:
    """The dynamic dimensions of one method."""

    def __init__(
        self,
        generality: Generality = Generality.FULL,
        hints: Mapping[str, int] | None = None,
        fixed: Mapping[str, int] | None = None,
    ) -> None:
        """Trace at the sizes in `hints`, not the example's. Those in `fixed` are plain ints."""
        self.environment = Environment(generality)
        self.hints = dict(hints or {})
        self.declared: dict[str, tuple[int, int | None]] = {}
        self.example_sizes: dict[str, int] = {}
        # The conditions that stand for the doubts, once those have been tried.
        self.limits: list[Extent] = []
        # The Python state in which a call has left one of these sizes.
        self.kept_in: list[str] = []
        self._fixed = fixed or {}
        self._sizes: dict[str, Any] = {}
        self._ours: dict[sympy.Symbol, sympy.Symbol] = {}
        self._counts: dict[sympy.Symbol, Count] = {}
        self._translations: dict[Any, Any] = {}
        self._may_be_fixed: set[str] = set()
        self._may_be_empty: Callable[[str], bool] | None = None

    def declare(
        self,
        inputs: Mapping[str, tuple[Sequence[int], Any]],
        may_be_empty: Callable[[str], bool] | None = None,
    ) -> dict[str, list[Any]]:
        """Each input's shape for tracing, from its example's shape and dynamic_shapes entry.

        A dimension is at least 1, unless its Dim allows 0 and `may_be_empty` of its name does.
        """
        self._may_be_empty = may_be_empty
        axes = {
            (name, axis): spec
            for name, (shape, entry) in inputs.items()
            for axis, spec in _by_axis(name, len(shape), entry).items()
        }
        shapes: dict[str, list[Any]] = {name: list(shape) for name, (shape, _) in inputs.items()}
        # A derived dimension, such as 2 * frames, comes after the one that it is derived from.
        for (name, axis), spec in sorted(
            axes.items(), key=lambda x: isinstance(x[1], compat.DerivedDim)
        ):
            shapes[name][axis] = self._dimension(name, axis, shapes[name][axis], spec)
        names = {str(theirs): ours.name for theirs, ours in self._ours.items()}
        self.environment.samples = Samples(
            {theirs: _widened(*self.declared[ours]) for theirs, ours in names.items()},
            {theirs: self.hints[ours] for theirs, ours in names.items()},
        )
        return shapes

    def _dimension(self, input_name: str, axis: int, example: int, spec: Any) -> Any:
        where = f"dimension {axis} of input {input_name!r}"
        if spec is None or isinstance(spec, int | compat.StaticDim):
            return example
        if isinstance(spec, compat.DimHint):
            if spec.type == compat.DimHintType.STATIC:
                return example
            name = f"{input_name}_{axis}"
            if spec.type == compat.DimHintType.AUTO:
                self._may_be_fixed.add(name)
        elif isinstance(spec, compat.DerivedDim):
            if spec.root.__name__ in self._sizes:
                return spec.fn(self._sizes[spec.root.__name__])
            name = f"{input_name}_{axis}"
        elif isinstance(spec, ExportDim):
            name = spec.__name__
        else:
            raise ExportError(
                f"dynamic_shapes gives {spec!r} for {where}. Pass a torch.export.Dim, or None."
            )
        may_be_empty = self._may_be_empty and self._may_be_empty(name)
        least = max(int(spec.min or 0), 0 if may_be_empty else 1)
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
            self.declared[name] = (least, greatest)
            self._sizes[name] = self._new_size(name, example, least, greatest)
        return self._sizes[name]

    def _new_size(self, name: str, example: int, least: int, greatest: int | None) -> Any:
        if name in self._fixed:
            return self._fixed[name]
        hint = self.hints.setdefault(name, max(example, 2))  # 1 would take the most shortcuts
        least, greatest = _widened(least, greatest)
        symbol, size = self.environment.new_size(
            f"{name}_{len(self._sizes)}", hint, least, greatest or _UNBOUNDED
        )
        self._ours[symbol] = dims.symbol(name, hint, may_be_zero=least == 0)
        return size

    def new_count(self, within: counts.Range) -> tuple[Count, torch.SymInt]:
        """A size that depends on values, as we and as torch have it."""
        signed = not counts.is_nonnegative(within.low)
        size = self.environment.new_count(signed=signed)
        theirs, example = compat.formula(size), _LARGE_COUNT + 2 * len(self._counts)
        if not signed and within.high is not None:
            # For what is unrolled to its greatest length.
            greatest = dims.upper_bound(within.high, self.declared)
            self.environment.constrain_symbol_range(theirs, 0, max(greatest or _UNBOUNDED, 2))
        self._counts[theirs] = counts.count(str(theirs), example, signed=signed)
        return self._counts[theirs], size

    def equate(self, *sides: Any) -> None:
        """Note that two of torch's formulas are equal, if one is a count."""
        for count in reversed(self._counts):
            if count in sides:
                (other,) = set(sides) - {count}
                # Values that have the count in their shape would not broadcast as a 1 does.
                if other not in (0, 1) and count not in other.free_symbols:
                    self.environment.equate(count, other)
                    return

    def translated(self, formula: Any) -> Any:
        """A formula in torch's symbols, in ours."""
        if formula not in self._translations:
            self._translations[formula] = from_torch(formula).xreplace(self._ours | self._counts)
        return self._translations[formula]

    @contextlib.contextmanager
    def keeping_len_dynamic(self, has_counts: bool) -> Iterator[None]:
        """Keep `len`, and the other functions that would make an int of a size, from fixing it."""
        is_needed = self._ours or has_counts
        with sized_calls.keeping_sizes(has_counts) if is_needed else contextlib.nullcontext():
            yield

    @property
    def eliminated(self) -> int:
        """How many symbols, and clamps of slices, the traced code has shown to be needless."""
        replaced = self.environment.replacements.keys() & self._ours.keys()
        return len(replaced) + self.environment.count_decided()

    def samples(self) -> dict[str, Array]:
        """Combinations of sizes from the declared ranges, as a column for each dimension."""
        sizes = self.environment.samples.sizes
        return {ours.name: sizes[str(theirs)] for theirs, ours in self._ours.items()}

    def formula(self, name: str) -> Extent:
        """A dimension in terms of those that are left."""
        return dims.to_extent(self.expression(self._sizes[name]))

    def extent(self, formula: Any) -> Extent:
        """A formula in torch's symbols, in the names of the dimensions that are left."""
        return dims.to_extent(from_torch(self.environment.replace(formula)).xreplace(self._ours))

    def expression(self, size: Any) -> Any:
        if not isinstance(size, torch.SymInt | torch.SymFloat):
            return size
        expression = compat.formula(size)
        if expression.free_symbols:
            expression = self.translated(expression)
        if expression.free_symbols:
            return expression
        return int(expression) if isinstance(size, torch.SymInt) else float(expression)

    def size(self, extent: Extent) -> Any:
        """A formula in the names of the dimensions, as a size of torch's."""
        if not isinstance(extent, tuple):
            return extents.resolve(extent, self._sizes)
        operation, left, right = extent
        return _ARITHMETIC[operation](self.size(left), self.size(right))

    def shape(self, sizes: Iterable[Any]) -> dims.Shape:
        return tuple(self.expression(size) for size in sizes)

    def depends_on_data(self, sizes: Iterable[Any]) -> bool:
        """Whether torch has made up a size for an operator that is not among the selections."""
        return any(
            not compat.formula(size).free_symbols <= self._ours.keys() | self._counts.keys()
            for size in sizes
            if isinstance(size, torch.SymInt)
        )

    def bounds(self) -> dict[str, tuple[int, int | None]]:
        """The range of each symbol that is left."""
        result: dict[str, tuple[int, int | None]] = {}
        for name, size in self._sizes.items():
            now = self.expression(size)
            if dims.is_static(now) and name not in self._may_be_fixed:
                raise ExportError(
                    f"the dimension {name!r} was declared dynamic, but the model's code works only "
                    f"when it is {now}{self._fixed_where(size)}. Take sizes from the tensors "
                    "(x.shape[0]) instead of writing numbers, or leave that dimension fixed."
                    + (" If it branches on a size of 1, pass a larger example." if now == 1 else "")
                )
            if isinstance(now, sympy.Symbol):
                least, greatest = self.declared[name]
                known_least, known_greatest = result.get(now.name, (0, None))
                limits = [x for x in (greatest, known_greatest) if x is not None]
                result[now.name] = (max(least, known_least), min(limits, default=None))
        return result

    def _fixed_where(self, size: torch.SymInt) -> str:
        place = self.environment.replaced_at.get(compat.first_formula(size))
        return f" (see {place.file}:{place.line})" if place and place.file else ""

    def conditions(self) -> tuple[Extent, ...]:
        """What the traced code assumed of the sizes, and every batch must therefore satisfy."""
        facts = [guard.expr for guard in self.environment.guards]
        # A dimension that turned out to be a formula of others still has its declared range.
        for theirs, ours in self._ours.items():
            if not self.environment.replace(theirs).is_Atom:
                least, greatest = self.declared[ours.name]
                facts += [theirs >= least, theirs <= (greatest or _UNBOUNDED)]
        found = []
        for fact in facts:
            try:
                found.append(self.extent(fact))
            except NotImplementedError as error:
                raise ExportError(
                    f"the model's code depends on its dynamic sizes in a way that cannot be "
                    f"checked at run time ({fact.xreplace(self._ours)}). Leave those dimensions "
                    "fixed."
                ) from error
        return tuple(dict.fromkeys(x for x in found + self.limits if not isinstance(x, int)))


def _widened(least: int, greatest: int | None) -> tuple[int, int | None]:
    """A range that has room for the hint."""
    return least, greatest and max(greatest, 2)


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
