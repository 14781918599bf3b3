"""A standalone folder, used as an app uses it: through the runtime's own API, with no trainmod."""

import importlib
import importlib.util
import json

import numpy as np


class App:
    def __init__(self, folder):
        self.folder = folder
        self.listing = json.loads((folder / "trainmod.json").read_text())
        self.state = np.fromfile(folder / "state.bin", "<f4")
        self.is_onnx = self.listing["models"]["train"]["file"].endswith(".onnx")
        self._models = {}

    def run(self, title, *inputs):
        """One model's outputs by name, for its inputs in order."""
        model = self.listing["models"][title]
        if title not in self._models:
            weights = self.listing["weights"] and str(self.folder / self.listing["weights"])
            path = str(self.folder / model["file"])
            self._models[title] = (
                _onnxruntime(path, model) if self.is_onnx else _executorch(path, weights)
            )
        results = self._models[title]([np.array(x, order="C") for x in inputs])
        return dict(zip((port["name"] for port in model["outputs"]), results, strict=True))

    def train(self, batch, lr):
        """Make a step, keep the next state, and return the other outputs."""
        outputs = self.run("train", *batch, self.state, np.float32([lr]))
        self.state = outputs.pop("trainmod_next_state")
        return outputs

    def tensors(self, names):
        """These weights or buffers, of which an integer one must be small, from the state."""
        found = {}
        for name in names:
            place = self.listing["state"]["tensors"][name]
            entries = self.state[place["offset"] :][: int(np.prod(place["shape"]))]
            found[name] = entries.reshape(place["shape"]).astype(place["dtype"])
        return found


def _onnxruntime(path, model):
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [port["name"] for port in model["inputs"]]
    assert [port.name for port in session.get_inputs()] == names
    assert [port.name for port in session.get_outputs()] == [x["name"] for x in model["outputs"]]
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def _executorch(path, weights):
    if importlib.util.find_spec("torch") is None:
        bindings, as_input = importlib.import_module("executorch.extension.pybindings._C"), np.array
    else:
        import torch

        bindings = importlib.import_module("executorch.extension.pybindings._portable_lib")

        def as_input(x):
            return torch.from_numpy(x) if x.size else torch.from_numpy(x).new_empty(x.shape)

    module = bindings._load_for_executorch(path, weights)
    return lambda inputs: [np.asarray(x).copy() for x in module.forward([*map(as_input, inputs)])]
