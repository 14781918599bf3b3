"""usage: weight_cache MODE FILE...

Run each file's method `forward` on the stock runtime, first alone and then all at once with
XNNPACK's weight cache on, and print how many then give other outputs. With the MODE `trainmod`,
load them with trainmod instead, and compare their gradients and eval outputs too.
"""

import sys
from pathlib import Path

import numpy as np

import trainmod
from trainmod.backends.executorch import runtime


def batch(shapes_and_dtypes):
    random = np.random.default_rng(0)
    return [(random.random(shape) * 2).astype(dtype) for shape, dtype in shapes_and_dtypes]


class Stock:
    def __init__(self, path):
        data = Path(path).with_suffix(".ptd")
        load = runtime.bindings()._load_for_executorch
        self.module = load(path, str(data) if data.exists() else None)
        meta = self.module.method_meta("forward")
        ports = map(meta.input_tensor_meta, range(meta.num_inputs()))
        self.inputs = batch(
            (port.sizes(), {4: "int64", 6: "float32"}[port.dtype()]) for port in ports
        )

    def results(self):
        outputs = self.module.forward([*map(runtime.as_tensor, self.inputs)])
        return [runtime.as_array(output).copy() for output in outputs]


class Ours:
    def __init__(self, path):
        self.module = trainmod.load(path)
        self.inputs = batch((spec.shape, spec.dtype) for spec in self.module.signature().inputs)

    def results(self):
        outputs = self.module.execute_forward_backward("forward", self.inputs)
        gradients = [array.copy() for array in self.module.named_gradients().values()]
        return [*outputs, *gradients, *self.module.evaluate("forward", self.inputs)]


def main(mode, *paths):
    load = Ours if mode == "trainmod" else Stock
    alone = [load(path).results() for path in paths]
    runtime.bindings()._set_option("XnnpackBackend", {"weight_cache_enabled": True})
    loaded = [load(path) for path in paths]
    together = [module.results() for module in loaded]
    del loaded[0]  # the others must outlive what they shared with it
    together += [module.results() for module in loaded]
    pairs = zip(together, alone + alone[1:], strict=True)
    print(sum(not all(map(np.array_equal, found, expected)) for found, expected in pairs))


if __name__ == "__main__":
    main(*sys.argv[1:])
