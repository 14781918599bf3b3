"""Running hand-made graphs on the real runtime."""

import numpy as np

import trainmod
from trainmod.exporter import executorch
from trainmod.exporter.ir import dims
from trainmod.exporter.ir.evaluate import evaluate
from trainmod.exporter.ir.program import Method, Program
from trainmod.exporter.ir.value import FLOAT, Value, walk
from trainmod.formats.manifest import Manifest, MethodManifest, Port


class Graph:
    """Collects inputs with their values. A symbol in a shape has the size in `sizes`."""

    def __init__(self, sizes=None):
        self.sizes = sizes or {}
        self.inputs = []
        self.feeds = {}
        self.random = np.random.default_rng(0)

    def given(self, array, shape=None):
        array = np.asarray(array)
        name = f"x{len(self.inputs)}"
        self.inputs.append(Value("input", (), shape or array.shape, array.dtype, name=name))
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
        needs = {
            name: tuple(x["name"] for x in self.inputs if x in walk([result]))
            for name, result in zip(names, results, strict=True)
        }
        outputs, weight = ports(results, names), Value("state", (), (1,), FLOAT, name="w")
        symbols = {name: (1, size + 3) for name, size in self.sizes.items()}
        inputs = ports(self.inputs, self.feeds)
        described = MethodManifest(inputs, outputs, outputs, (), needs, ("w",), (), symbols, (), ())
        method = Method(tuple(self.inputs), tuple(results), (weight,), (), tuple(results))
        manifest = Manifest({"forward": described}, (Port("w", (1,), "float32"),), "", 0, 0, 0)
        return Program(manifest, {"forward": method}, {"w": np.zeros(1, FLOAT)})

    def load(self, results, folder):
        executorch.write(self.program(results), folder / "graph.pte")
        return trainmod.load(folder / "graph.pte")

    def check(self, results, folder, rtol=2e-5, atol=2e-5):
        """`results`, a dict by name, are what the reference evaluator gives, on a second run."""
        expected = evaluate(list(results.values()), self.feeds, self.sizes)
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
