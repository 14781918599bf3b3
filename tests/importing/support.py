"""Small ONNX models, a loss around what `from_onnx` makes of them, and ONNX's own answers."""

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from torch import nn

from tests.exporter.agreement import export


def parse(text, opset=21, *, producer="", **weights):
    """A model in ONNX's text form. A weight is an array, or the shape of a random one."""
    domains = f'"": {opset}, "com.microsoft": 1, "ai.onnx.ml": 3, "local": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{domains}]>\n{text}")
    model.producer_name = producer
    rng = np.random.default_rng(0)
    for name, given in weights.items():
        array = np.float32(rng.normal(0, 0.5, given)) if isinstance(given, tuple) else given
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def reference(model, *inputs):
    feeds = {info.name: x.numpy() for info, x in zip(model.graph.input, inputs, strict=True)}
    if model.opset_import[0].version > 21:  # the training build of ONNX Runtime stops there
        return ReferenceEvaluator(model).run(None, feeds)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def assert_close(result, expected, tolerance=1e-4):
    for ours, theirs in zip(as_tuple(result), expected, strict=True):
        ours, theirs = (x.detach().numpy() if torch.is_tensor(x) else x for x in (ours, theirs))
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


class WithLoss(nn.Module):
    """Every float output of each body goes into the loss, and is returned after it."""

    def __init__(self, *bodies):
        super().__init__()
        self.bodies = nn.ModuleList(bodies)

    def forward(self, *inputs):
        outputs = [x for body in self.bodies for x in as_tuple(body(*inputs))]
        return sum((x + 0.3).sin().mean() for x in outputs if x.is_floating_point()), *outputs


def export_with_loss(body, inputs, folder, backend, axes=None):
    """`axes` gives each input's dynamic axes. The export is verified."""
    shapes = None if axes is None else tuple(axes)
    return export(WithLoss(body), tuple(inputs), folder, backend, dynamic_shapes=shapes)
