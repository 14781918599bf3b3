"""What an artifact of ours says about itself. It is the same on every backend.

Version 2 added inference methods and the fields that have defaults. A field at its default is not
written, and a manifest that needs nothing of version 2 is written as version 1.
"""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from trainmod import extents
from trainmod.errors import ArtifactError
from trainmod.extents import Extent

T = TypeVar("T")

VERSION = 2
SIZE_LIMIT = 16 << 20
DTYPES = frozenset(
    {"bool", "float16", "float32", "float64"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)

# Dropout's hidden buffer: float32[4], holding the seed's low and high 24 bits and then the step
# count's. It is float because ONNX Runtime's own Module can update no other type.
RANDOM_STATE = "__trainmod_random_state__"


@dataclass(frozen=True)
class Port:
    """A named tensor. `dtype` is NumPy's name for it."""

    name: str
    shape: tuple[Extent, ...]
    dtype: str


@dataclass(frozen=True)
class IndexRange:
    """An input whose entries are used as indices in [0, size), unless they equal `ignored`.

    With `whole`, every entry is so used and can be checked before a run. Without, only some are,
    and the range serves to explain a run that failed.
    """

    input: str
    size: int
    ignored: int | None
    whole: bool


@dataclass(frozen=True)
class MethodManifest:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    eval_outputs: tuple[Port, ...]
    # The eval outputs that predict and export_inference give by default.
    inference_outputs: tuple[str, ...]
    # Eval output -> the inputs that it is computed from, in the order of `inputs`.
    needs: dict[str, tuple[str, ...]]
    # FQNs of the trained weights, in the gradients' order, and of the buffers that a step updates.
    parameters: tuple[str, ...]
    buffers: tuple[str, ...]
    # Symbol -> its least and greatest size. Each is, by itself, a dimension of some input.
    symbols: dict[str, tuple[int, int | None]]
    # Relations between the symbols that the traced code relied on.
    conditions: tuple[Extent, ...]
    index_ranges: tuple[IndexRange, ...]
    # The messages of the checks that the graphs make of a batch's values.
    checks: tuple[str, ...] = ()
    # FQNs of the tables whose gradients the file also gives as rows to add to zeros.
    row_gradients: tuple[str, ...] = ()

    @property
    def trims_outputs(self) -> bool:
        """Whether an output has a size that depends on values: a symbol that no input has."""
        sizes = (size for port in self.outputs + self.eval_outputs for size in port.shape)
        return any(isinstance(size, str) and size not in self.symbols for size in sizes)

    @property
    def trains(self) -> bool:
        """False for an inference method, which has only an eval graph."""
        return bool(self.parameters)

    def inputs_for(self, eval_outputs: Iterable[str]) -> tuple[str, ...]:
        """The inputs that these eval outputs are computed from, in the order of `inputs`."""
        needed = {name for output in eval_outputs for name in self.needs[output]}
        return tuple(port.name for port in self.inputs if port.name in needed)


@dataclass(frozen=True)
class Manifest:
    methods: dict[str, MethodManifest]
    # Every trained weight and updated buffer of every method.
    state: tuple[Port, ...]
    # Of the model's frozen weights as PyTorch held them, so the same on every backend.
    frozen_hash: str
    frozen_tensors: int
    frozen_values: int
    frozen_bytes: int
    # Bytes of private memory that the planner expects loading, steps and AdamW to take.
    planned_peak: int | None = None
    # The budget that it was exported for. Loading then spends no memory to gain speed.
    max_memory: int | None = None
    # Under a budget, how much of the planned peak is taken only while a graph runs.
    working_memory: int | None = None
    # Whether a runtime must keep each graph's order, and compute twice what is there twice.
    in_order: bool = False


def encode(manifest: Manifest) -> bytes:
    """`manifest` as ASCII JSON."""
    document = {"version": _version(manifest)} | _written(manifest)
    text = json.dumps(document, separators=(",", ":"), default=_plain).encode()
    check_size(len(text), "this artifact")
    return text


def _version(manifest: Manifest) -> int:
    """The oldest version that can hold `manifest`."""
    methods = manifest.methods.values()
    has_new_fields = any(_written(x).keys() & _optional(x) for x in (manifest, *methods))
    has_new_methods = any(method.trims_outputs or not method.trains for method in methods)
    return 2 if has_new_fields or has_new_methods else 1


def _optional(record: Any) -> set[str]:
    return {f.name for f in dataclasses.fields(record) if f.default is not dataclasses.MISSING}


def _written(record: Any) -> dict[str, Any]:
    values = {field: getattr(record, field.name) for field in dataclasses.fields(record)}
    return {field.name: value for field, value in values.items() if value != field.default}


def _plain(value: Any) -> Any:
    return _written(value) if dataclasses.is_dataclass(value) else int(value)


def check_size(size: int, name: str) -> None:
    if size > SIZE_LIMIT:
        raise ArtifactError(
            f"the metadata of {name} takes {size} bytes, past the limit of {SIZE_LIMIT >> 20} MiB. "
            "If the file is not damaged, export fewer methods to it."
        )


def check_version(version: object, known: int, name: str) -> None:
    if type(version) is not int or version < 1:
        raise ArtifactError(f"{name} is damaged: it has no format version. Export it again.")
    if version > known:
        raise ArtifactError(
            f"{name} has format version {version}, newer than the version {known} that this "
            "trainmod reads. Upgrade trainmod, or export the model again with this one."
        )


def decode(text: bytes | str, name: str) -> Manifest:
    """The manifest that `encode` wrote into the file `name`, checked in full."""
    check_size(len(text), name)
    try:
        document = _typed(json.loads(text), dict)
        version = document.pop("version", None)
        check_version(version, VERSION, name)
        manifest = _record(
            Manifest,
            document,
            methods=_table(_method),
            state=_list(_port),
            frozen_hash=_text,
            frozen_tensors=_count,
            frozen_values=_count,
            frozen_bytes=_count,
            planned_peak=_count,
            max_memory=_count,
            working_memory=_count,
            in_order=lambda entry: _typed(entry, bool),
        )
        _require(version == _version(manifest), "it has the wrong version")
        _check_references(manifest)
    except (ValueError, RecursionError) as error:
        raise ArtifactError(
            f"{name} is damaged: its metadata is not valid ({error}). Export the model again."
        ) from error
    return manifest


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _typed(value: object, kind: type[T]) -> T:
    if type(value) is not kind:
        raise ValueError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def _text(value: object) -> str:
    _typed(value, str).encode()  # JSON can spell a lone surrogate
    return _typed(value, str)


def _integer(value: object) -> int:
    _require(-(2**63) <= _typed(value, int) < 2**63, "a number is too large")
    return _typed(value, int)


def _count(value: object) -> int:
    _require(_integer(value) >= 0, "a size is negative")
    return _integer(value)


def _list(item: Callable[[Any], T]) -> Callable[[Any], tuple[T, ...]]:
    return lambda value: tuple(item(entry) for entry in _typed(value, list))


def _table(item: Callable[[Any], T]) -> Callable[[Any], dict[str, T]]:
    return lambda value: {_text(key): item(entry) for key, entry in _typed(value, dict).items()}


def _record(kind: Callable[..., T], value: object, **fields: Callable[[Any], Any]) -> T:
    found = _typed(value, dict)
    is_whole = fields.keys() - _optional(kind) <= found.keys() <= fields.keys()
    _require(is_whole, f"expected the fields {', '.join(fields)}")
    return kind(**{key: fields[key](entry) for key, entry in found.items()})


def _extent(value: Any, depth: int = 0) -> Extent:
    if not isinstance(value, list):
        return _text(value) if isinstance(value, str) else _integer(value)
    _require(depth < 100, "a formula is nested too deeply")
    _require(len(value) == 3 and _text(value[0]) in extents.OPERATIONS, "unknown formula")
    return value[0], _extent(value[1], depth + 1), _extent(value[2], depth + 1)


def _port(value: object) -> Port:
    port = _record(Port, value, name=_text, shape=_list(_extent), dtype=_text)
    _require(port.dtype in DTYPES, f"unknown dtype {port.dtype[:40]!r}")
    fixed = [extent for extent in port.shape if isinstance(extent, int)]
    _require(
        len(port.shape) <= 32
        and min(fixed, default=0) >= 0
        and math.prod(size or 1 for size in fixed) < 2**48,
        f"{port.name!r} has an impossible shape",
    )
    return port


def _bounds(value: object) -> tuple[int, int | None]:
    low, high = _typed(value, list)
    return _count(low), None if high is None else _count(high)


def _index_range(value: object) -> IndexRange:
    return _record(
        IndexRange,
        value,
        input=_text,
        size=_count,
        ignored=lambda entry: None if entry is None else _integer(entry),
        whole=lambda entry: _typed(entry, bool),
    )


def _method(value: object) -> MethodManifest:
    return _record(
        MethodManifest,
        value,
        inputs=_list(_port),
        outputs=_list(_port),
        eval_outputs=_list(_port),
        inference_outputs=_list(_text),
        needs=_table(_list(_text)),
        parameters=_list(_text),
        buffers=_list(_text),
        symbols=_table(_bounds),
        conditions=_list(_extent),
        index_ranges=_list(_index_range),
        checks=_list(_text),
        row_gradients=_list(_text),
    )


def _distinct(ports: tuple[Port, ...]) -> set[str]:
    names = {port.name for port in ports}
    _require(len(names) == len(ports), "two tensors have one name")
    return names


def _check_references(manifest: Manifest) -> None:
    state = _distinct(manifest.state)
    for port in manifest.state:
        _require(all(isinstance(size, int) for size in port.shape), "a weight has no fixed shape")
        if port.name == RANDOM_STATE:
            _require((port.shape, port.dtype) == ((4,), "float32"), "bad dropout counter")
    _require(any(method.trains for method in manifest.methods.values()), "no method trains")
    for method in manifest.methods.values():
        inputs, evaluated = _distinct(method.inputs), _distinct(method.eval_outputs)
        own = method.parameters + method.buffers
        _require(bool(_distinct(method.outputs)) == method.trains, "a step trains nothing")
        _require(method.trains or not method.buffers, "an inference method updates a buffer")
        _require(len(set(own)) == len(own) and state.issuperset(own), "unknown or repeated weight")
        _require(set(method.row_gradients) <= set(method.parameters), "unknown table")
        _require(
            method.needs.keys() == evaluated and evaluated.issuperset(method.inference_outputs),
            "unknown output",
        )
        used = [name for names in method.needs.values() for name in names]
        used += [limit.input for limit in method.index_ranges]
        _require(inputs.issuperset(used), "unknown input")
