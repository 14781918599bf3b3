"""Running hand-made graphs on the real runtimes."""

import numpy as np

import trainmod
from tests.support import SUFFIXES
from trainmod.backends.table import backend_named
from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.evaluate import evaluate
from trainmod.ir.graph import Graph
from trainmod.ir.program import JointMethod, Program
from trainmod.ir.value import FLOAT, Value
from trainmod.module.manifest import Manifest, MethodManifest, Port

WEIGHT = Value(prims.STATE, name="w", shape=(1,), dtype=FLOAT)


class Case:
    """Collects inputs with their values. A symbol in a shape has the size in `sizes`."""

    def __init__(self, backend, sizes=None):
        self.backend = backend
        self.sizes = sizes or {}
        self.inputs = []
        self.feeds = {}
        self.random = np.random.default_rng(0)

    def given(self, array, shape=None):
        array = np.asarray(array)
        name = f"x{len(self.inputs)}"
        self.inputs.append(
            Value(prims.INPUT, name=name, shape=shape or array.shape, dtype=array.dtype)
        )
        self.feeds[name] = array
        return self.inputs[-1]

    def _sizes(self, shape):
        return [dims.substitute(size, self.sizes) for size in shape]

    def floats(self, *shape):
        return self.given(self.random.standard_normal(self._sizes(shape), FLOAT), shape)

    def integers(self, low, high, *shape, dtype=np.int64):
        return self.given(self.random.integers(low, high, self._sizes(shape)).astype(dtype), shape)

    def program(self, results):
        def ports(values, names):
            return tuple(
                Port(name, tuple(map(dims.to_extent, value.shape)), value.dtype.name)
                for name, value in zip(names, values, strict=True)
            )

        names = [f"y{i}" for i in range(len(results))]
        needs = dict.fromkeys(names, tuple(self.feeds))
        outputs = ports(results, names)
        symbols = {name: (1, size + 3) for name, size in self.sizes.items()}
        inputs = ports(self.inputs, self.feeds)
        described = MethodManifest(inputs, outputs, outputs, (), needs, ("w",), (), symbols, (), ())
        method = JointMethod(tuple(self.inputs), Graph.of([*results, WEIGHT]), Graph.of(results))
        manifest = Manifest({"forward": described}, (Port("w", (1,), "float32"),), "", 0, 0, 0)
        return Program(manifest, {"forward": method}, {"w": np.zeros(1, FLOAT)})

    def load(self, results, folder):
        program, path = self.program(results), folder / f"graph{SUFFIXES[self.backend]}"
        backend_named(self.backend).write(program, path)
        return trainmod.load(path, backend=self.backend, threads=1)

    def check(self, results, folder, rtol=2e-5, atol=2e-5):
        """`results`, a dict by name, are what the reference evaluator gives, on a second run."""
        expected = evaluate(
            list(results.values()), self.feeds | {"w": np.zeros(1, FLOAT)}, self.sizes
        )
        with self.load(list(results.values()), folder) as module:
            module.execute_forward_backward("forward", self.feeds)
            found = module.execute_forward_backward("forward", self.feeds)
        wrong = []
        for name, got, want in zip(results, found, expected, strict=True):
            assert (name, got.shape, got.dtype) == (name, want.shape, want.dtype)
            floats = want.dtype.kind == "f"
            off = ~np.isclose(got, want, rtol, atol, equal_nan=True) if floats else got != want
            if off.any():
                places = np.flatnonzero(off)[:5]
                wrong.append(f"{name} at {places}: {got.flat[places]}, not {want.flat[places]}")
        assert not wrong, "\n".join(wrong)
