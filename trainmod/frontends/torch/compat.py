"""Every private interface of torch that the front end uses, each under a plain name.

No other module may touch one (tests/unit/test_private_torch.py), so when a release of torch moves
one, this is the file to mend. It only forwards to torch, so verification may use it too.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import BuiltinMethodType, FrameType
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, nn
from torch._C import DispatchKey, FunctionSchema
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._functorch import utils as functorch_utils
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload
from torch._prims_common import make_contiguous_strides_for
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributions import Distribution
from torch.export.dynamic_shapes import _DerivedDim as DerivedDim
from torch.export.dynamic_shapes import _DimHint as DimHint
from torch.export.dynamic_shapes import _DimHintType as DimHintType
from torch.export.dynamic_shapes import _StaticDim as StaticDim
from torch.fx.experimental import sym_node, symbolic_shapes
from torch.fx.experimental.symbolic_shapes import optimization_hint, statically_known_true
from torch.jit._script import RecursiveScriptModule
from torch.nn.modules import batchnorm, linear_cross_entropy, transformer
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

# What is passed on as it is.
__all__ = [
    "DerivedDim",
    "DimHint",
    "DimHintType",
    "FakeTensor",
    "OpOverload",
    "RecursiveScriptModule",
    "StaticDim",
    "TorchDispatchMode",
    "make_contiguous_strides_for",
    "optimization_hint",
    "statically_known_true",
    "tree_leaves",
    "tree_map_only",
]

Function = Callable[..., Any]
Context = contextlib.AbstractContextManager[Any]


# Operators


def schema(op: OpOverload) -> FunctionSchema:
    return op._schema


def find_overload(name: str, namespace: str = "aten") -> OpOverload | None:
    """The overload with a name such as `add.Tensor`, or None if this torch does not have it."""
    operator, _, overload = name.partition(".")
    packet = getattr(getattr(torch.ops, namespace), operator, None)
    found = getattr(packet, overload or "default", None)
    return found if isinstance(found, OpOverload) else None


def by_overload(table: Mapping[str, Function]) -> dict[OpOverload, Function]:
    """`table` with ATen's overloads in place of their names, less those that this torch lacks."""
    return {op: function for name, function in table.items() if (op := find_overload(name))}


def composite_kernel(op: OpOverload) -> Function | None:
    """The function that defines `op` by other operators, if it has no kernel of its own."""
    return op.decompose if op._can_decompose() else None


def decomposition(op: OpOverload) -> Function | None:
    """Torch's Python form of `op`, or the function under a `torch.library.custom_op`."""
    if op in decomposition_table:
        return decomposition_table[op]
    if op.namespace == "prims" and hasattr(op, "impl_aten"):
        return op.impl_aten
    custom = OPDEFS.get(op._schema.name)
    return None if custom is None else custom._init_fn


@contextlib.contextmanager
def kernel_replaced(op: OpOverload, kernel: Function, *, below_autograd: bool) -> Iterator[None]:
    """Call `kernel` where autograd would get `op`, and if asked, where `op` is decomposed too.

    Only calls under `fake_tensors` see it.
    """
    saved = dict(op.py_kernels)
    try:
        op.py_kernels[DispatchKey.AutogradCPU] = kernel
        if below_autograd:
            op.py_kernels[DispatchKey.CompositeImplicitAutograd] = kernel
        op._dispatch_cache.clear()
        yield
    finally:
        op.py_kernels.clear()
        op.py_kernels.update(saved)
        op._dispatch_cache.clear()


def call_original_kernel(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Call the kernel that `kernel_replaced` has hidden."""
    return op._op_dk(DispatchKey.Autograd, *args, **kwargs)


# Modes and fake tensors

DATA_DEPENDENT_ERRORS = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    symbolic_shapes.GuardOnDataDependentSymNode,
)
UNSUPPORTED_FAKE_ERRORS = (
    fake_tensor.UnsupportedFakeTensorException,
    fake_tensor.UnsupportedOperatorException,
)


@contextlib.contextmanager
def fake_tensors(symbols: SymbolTable) -> Iterator[None]:
    """Make operators work out shapes only, and heed the kernels that are written in Python."""
    with enable_python_dispatcher(), FakeTensorMode(shape_env=symbols, allow_non_fake_inputs=True):
        yield


def no_fake_cache() -> Context:
    return torch._dynamo.config.patch(fake_tensor_cache_enabled=False)


def dispatch_modes() -> list[Any]:
    return _get_current_dispatch_mode_stack()


def no_dispatch_modes() -> Context:
    return _disable_current_modes()


def no_function_modes() -> Context:
    return torch._C.DisableTorchFunction()


# Tensors and modules

# The attributes in which a module keeps its members, and a tensor its hooks.
MODULE_TABLES = ("_modules", "_parameters", "_buffers")
TENSOR_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def is_module_call(frame: FrameType) -> bool:
    """Whether `frame` is the call of a module, which is then its local `self`."""
    return frame.f_code.co_name == "_call_impl"


def check_input_rank(batch_norm: Any, x: Tensor) -> None:
    batch_norm._check_input_dim(x)


def view_base(x: Tensor) -> Tensor | None:
    """The tensor that `x` is a view of."""
    return x._base


def has_storage(x: Tensor) -> bool:
    return torch._C._has_storage(x)


def storage_id(x: Tensor) -> int:
    return x.untyped_storage()._cdata


def is_functorch_wrapper(x: Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(x)


# Autograd


def write_count(x: Tensor) -> int:
    """The version counter, by which autograd notices that a saved tensor was overwritten."""
    return x._version


def set_write_counts(tensors: Sequence[Tensor], counts: Sequence[int]) -> None:
    torch._C._autograd._unsafe_set_version_counter(tuple(tensors), tuple(counts))


def gradient_hooks(x: Tensor) -> list[Function]:
    return list((x._backward_hooks or {}).values())


def post_accumulate_hooks(x: Tensor) -> list[Function]:
    return list((x._post_accumulate_grad_hooks or {}).values())


def is_accumulator(node: Any) -> bool:
    """Whether `node` is one that fills a leaf's `.grad`."""
    return isinstance(node, torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]


def newest_node_number() -> int:
    """The number of the last node that the forward pass has added to autograd's graph."""
    return torch._C._autograd._get_sequence_nr() - 1


def running_node_number() -> int | None:
    """The number of the node that the backward pass is in, or None outside that pass."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def views_replayed() -> Context:
    """Make autograd differentiate a write to a view by the view's operators, not by strides."""
    return torch.autograd.grad_mode._force_original_view_tracking(True)


# Custom Functions, whose arguments pass no mode. From torch 2.14 on, `apply` is written in C++.

_APPLY = vars(torch.autograd.Function)["apply"]


@contextlib.contextmanager
def function_arguments_converted(convert: Function) -> Iterator[None]:
    """In this thread, pass the arguments of every custom Function through `convert`."""
    thread: int | None = threading.get_ident()
    unwrap = functorch_utils.unwrap_dead_wrappers

    def converted(arguments: Any) -> Any:
        return convert(arguments) if threading.get_ident() == thread else arguments

    def unwrap_converted(args: Any) -> Any:
        return unwrap(converted(args))

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        return _APPLY.__get__(None, cls)(*converted(args), **converted(kwargs))

    patch: Any
    if isinstance(_APPLY, classmethod):
        # It calls this, also where it was bound to another name before the trace.
        place, patch = Attribute(functorch_utils, "unwrap_dead_wrappers"), unwrap_converted
    else:
        place, patch = Attribute(torch.autograd.Function, "apply"), classmethod(apply)
    original = vars(place.owner)[place.name]
    try:
        setattr(*place, patch)
        yield
    finally:
        thread = None
        setattr(*place, original)


def rebound_apply(x: Any) -> Function | None:
    """If `x` is the C++ `apply` of a Function, one that `function_arguments_converted` reaches."""
    if type(x) is not BuiltinMethodType or x.__name__ != "apply":
        return None
    function: Any = x.__self__
    if not (isinstance(function, type) and issubclass(function, torch.autograd.Function)):
        return None
    return lambda *args, **kwargs: function.apply(*args, **kwargs)


# Dynamic sizes. A `size` here is a SymInt, a SymFloat or a SymBool.

# Each raises unless its first argument holds, and makes that a condition on the sizes.
check = torch._check
check_index = torch._check_index
# This one takes a tensor, and is checked when the graph runs.
check_tensor = torch._assert_async

# Where a question about sizes passes on its way to the table of symbols, and which of the
# functions there are checks.
SYM_NODE_FILE = sym_node.__file__
QUESTION_FILES = (SYM_NODE_FILE, symbolic_shapes.__file__, torch.__file__, __file__)
CHECK_FUNCTIONS = ("expect_true", "_check_with")


def asks_about_strides(frame: FrameType, question: Any) -> bool:
    """Whether `frame` is a method of a size, called by C++ that is working out strides."""
    file = str(frame.f_locals.get("file"))
    # In 2.16. It also broadcasts, but asks for that only whether sizes are equal.
    if file.endswith("ElementwiseRefMeta.cpp"):
        return isinstance(question, sympy.StrictLessThan)
    return file.endswith(
        ("Contiguity.h", "TensorUtils.cpp", "SymbolicShapeMeta.cpp", "MemoryFormat.h")
    )


def has_dynamic_layout(x: Tensor) -> bool:
    return x._has_symbolic_sizes_strides


def formula(size: Any) -> Any:
    """`size` as a SymPy expression, in the symbols that have not been eliminated."""
    return size.node.expr


def first_formula(size: Any) -> Any:
    """`size` as it was made, before any symbol was eliminated."""
    return size.node._expr


def hint(size: Any) -> Any:
    """The value of `size` at the traced sizes, or None if it depends on data."""
    return _hint(size.node)


def _hint(node: Any) -> Any:
    if node.hint is not None or reads_data(node.expr):
        return node.hint
    # It was made from a count, which has since turned out to equal a size of the inputs.
    return node.pytype(node.shape_env._maybe_evaluate_static(node.expr, compute_hint=True))


def reads_data(formula: Any) -> bool:
    """Whether there is a count in `formula`: a number that was read from a tensor."""
    return bool(symbolic_shapes.free_unbacked_symbols(formula))


def is_decomposition(frame: FrameType) -> bool:
    """Whether `frame` is in torch's Python form of an operator."""
    module = str(frame.f_globals.get("__name__"))
    return module.startswith(("torch._refs", "torch._decomp", "torch._prims"))


def check_message(frame: FrameType) -> Function | None:
    """If `frame` is that of `torch._check` or its kin, what gives the message of its error."""
    return frame.f_locals["message"] if frame.f_code is torch._check_with.__code__ else None


def symbol_table(size: Any) -> Any:
    return size.node.shape_env


def upper_bound(size: Any) -> Any:
    """The most that `size` can be, as a SymPy number, which may be infinite."""
    return size.node.shape_env.bound_sympy(size.node.expr).upper


def fix(size: Any) -> None:
    """Make it a condition that `size` has its traced value."""
    size.node.evaluate()


class SymbolTable(symbolic_shapes.ShapeEnv):
    """Torch's table of symbols, with the hooks `answer`, `answer_on_data` and `on_elimination`.

    Of what it inherits, we use `guards`, `replacements`, `replace` and `suppress_guards`.
    """

    def __init__(self) -> None:
        super().__init__(specialize_zero_one=False, duck_shape=False)

    def answer(self, question: Any, traced: Any, default: bool | None) -> bool | None:
        """Answer a question about sizes, or return None to make its `traced` value a condition."""
        raise NotImplementedError

    def answer_on_data(self, question: Any, default: bool | None) -> int:
        """Answer a question that has a count in it, with a bool or a size."""
        raise NotImplementedError

    def on_elimination(self, symbol: sympy.Symbol) -> None:
        """Called when `symbol` turns out to be a number, or a formula of the others."""
        raise NotImplementedError

    def new_size(self, name: str, traced: int, least: int, greatest: int) -> tuple[Any, Any]:
        """A new symbol, and the SymInt that stands for it."""
        dynamic = symbolic_shapes.DimDynamic.DYNAMIC
        positive = True if least else None  # None allows 0
        symbol = self.create_symbol(traced, ConstantSource(name), dynamic, positive=positive)
        size = self.create_symintnode(symbol, hint=traced)
        self.constrain_symbol_range(symbol, least, greatest)
        return symbol, size

    def new_count(self, *, signed: bool) -> torch.SymInt:
        """A size that has no traced value."""
        with self.ignore_fresh_unbacked_symbols():
            size: torch.SymInt = self.create_unbacked_symint()
        if not signed:
            self._constrain_range_for_size(size.node.expr)
        return size

    def equate(self, count: sympy.Symbol, formula: Any) -> None:
        """Write `formula` for `count` from now on."""
        super()._set_replacement(count, formula, "equated")

    def assume(self, question: torch.SymBool) -> bool:
        """The traced value of `question`, which becomes a condition. `answer` is not asked."""
        return bool(super().evaluate_sym_node(question.node))

    def proves(self, fact: Any, least: int) -> bool:
        """Whether torch can prove `fact` for all sizes from `least` up."""
        ranges = tuple((symbol, ValueRanges(least, int_oo)) for symbol in fact.free_symbols)
        return self._maybe_evaluate_static(fact, var_to_range=ranges) is sympy.true

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        question, traced = sym_node.expr, _hint(sym_node)
        if traced is None:
            return sympy.sympify(self.answer_on_data(question, kwargs.get("fallback_value")))
        if question.free_symbols and not self._suppress_guards_tls():
            # The other parameters differ between releases, but this one is always passed by name.
            answer = self.answer(question, traced, kwargs.get("fallback_value"))
            if answer is not None:
                return sympy.true if answer else sympy.false
        return super().evaluate_sym_node(sym_node, *args, **kwargs)

    def guard_or_defer_runtime_assert(  # type: ignore[override]
        self, orig_expr: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if reads_data(orig_expr):
            return bool(self.answer_on_data(orig_expr, None))
        return super().guard_or_defer_runtime_assert(orig_expr, *args, **kwargs)

    def is_probing(self) -> bool:
        """Whether an answer now only picks a kernel or strides, as `suppress_guards` says."""
        return bool(self._suppress_guards_tls())

    def _set_replacement(self, a: Any, tgt: Any, msg: str) -> None:
        self.on_elimination(a)
        super()._set_replacement(a, tgt, msg)


# What a trace replaces for a while, with `process.replaced_here(*ATTRIBUTE, replacement)`


class Attribute(NamedTuple):
    owner: Any
    name: str

    def get(self) -> Any:
        return getattr(self.owner, self.name)


BATCH_NORM_FORWARD = Attribute(batchnorm._BatchNorm, "forward")
DETECT_CAUSAL_MASK = Attribute(transformer, "_detect_is_causal_mask")
CHUNKED_LOSS = Attribute(linear_cross_entropy, "_linear_cross_entropy_batch_chunked")
CHUNKED_LOSS_UNREDUCED = Attribute(linear_cross_entropy, f"{CHUNKED_LOSS.name}_no_reduction")
VALIDATE_SAMPLE = Attribute(Distribution, "_validate_sample")
ATTENTION_FAST_PATH = Attribute(torch.backends.mha, "_is_fastpath_enabled")


def observer_parameters(module: Any) -> Attribute:
    """The method by which the observers of `module` choose a scale and a zero point."""
    return Attribute(module.UniformQuantizationObserverBase, "_calculate_qparams")


@contextlib.contextmanager
def compiling(replaced_here: Callable[[Any, str, bool], Context]) -> Iterator[None]:
    """Make `torch.compiler.is_compiling` and `is_exporting` true in this thread alone."""
    compiler: Any = torch.compiler
    with contextlib.ExitStack() as stack:
        if hasattr(compiler, "_session_flags"):
            flags = compiler._IS_COMPILING, compiler._IS_EXPORTING
            stack.enter_context(compiler._session_flags(*flags))
        else:
            # Before 2.16 they return globals, which `replaced_here` makes objects that know the
            # thread. Libraries import the functions by name and need real bools, so each keeps its
            # identity and its globals, and gets code that converts its flag.
            for name, answer in (("is_compiling", _is_compiling), ("is_exporting", _is_exporting)):
                function = getattr(compiler, name)
                stack.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = answer.__code__
                stack.enter_context(replaced_here(compiler, f"_{name}_flag", True))
        yield


def _is_compiling() -> bool:
    return bool(globals()["_is_compiling_flag"])


def _is_exporting() -> bool:
    return bool(globals()["_is_exporting_flag"])
