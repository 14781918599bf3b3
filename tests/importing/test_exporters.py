"""Models as PyTorch's, scikit-learn's and ONNX Runtime's own tools write them."""

import io

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trainmod
from tests.importing.support import as_tuple, assert_close, export_with_loss, reference

pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore")]

ROWS = {0: torch.export.Dim("rows", max=4)}


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.gru = nn.GRU(8, 3, batch_first=True)
        self.temperature = nn.Parameter(torch.tensor(1.5))

    def forward(self, tokens):
        states = self.block(self.embed(tokens), src_key_padding_mask=tokens == 0)
        return self.gru(states)[0][:, -1] * self.temperature


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(2, 4, 3, padding=1), nn.ReLU6(), nn.MaxPool2d(2), nn.GroupNorm(2, 4)
        )
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        wide = F.interpolate(self.features(x), size=x.shape[2:])
        return self.head(wide.view(x.size(0), 4, -1).mean(2))


def written(net, x, opset):
    file, axes = io.BytesIO(), {"x": {0: "rows"}}
    torch.onnx.export(
        net.eval(),
        (x,),
        file,
        dynamo=False,
        opset_version=opset,
        input_names=["x"],
        dynamic_axes=axes,
    )
    return onnx.load_from_string(file.getvalue())


def assert_exports(module, x, folder, backend):
    with trainmod.load(export_with_loss(module, [x[:2]], folder, backend, [ROWS])) as loaded:
        _, *outputs = loaded.execute_forward_backward("forward", [x])
    assert_close(tuple(outputs), as_tuple(module(x)))


@pytest.mark.parametrize(("kind", "opset"), [(Text, 14), (Images, 9), (Images, 11)])
def test_a_pytorch_model_comes_back_with_its_weights(kind, opset, tmp_path):
    torch.manual_seed(0)
    net, x = kind(), torch.randint(1, 11, (3, 3)) if kind is Text else torch.randn(3, 2, 4, 6)
    module = trainmod.from_onnx(written(net, x[:2], opset).SerializeToString())
    assert_close(module(x), [net(x)])
    ours, theirs = dict(module.named_parameters()), dict(net.named_parameters())
    assert sum(w.numel() for w in ours.values()) == sum(w.numel() for w in theirs.values())
    assert all("gru" in name or "in_proj" in name for name in theirs.keys() - ours.keys())
    assert_exports(module, x, tmp_path, "onnxruntime")


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_a_quantised_model_keeps_narrow_weights(form, tmp_path):
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        def __init__(self):
            self.batches = iter([{"x": x.numpy()}])

        def get_next(self):
            return next(self.batches, None)

    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Conv1d(2, 3, 3), nn.ReLU(), nn.Linear(32, 16), nn.Flatten(), nn.Linear(48, 4)
    )
    x, plain, path = torch.randn(3, 2, 34), tmp_path / "plain.onnx", tmp_path / "narrow.onnx"
    onnx.save(written(net, x, 17), plain)
    if form == "dynamic":
        quantization.quantize_dynamic(
            plain, path, ["MatMul", "Gemm"], per_channel=True, reduce_range=True
        )
    else:
        options = {"quant_format": quantization.QuantFormat[form], "reduce_range": True}
        quantization.quantize_static(plain, path, Calibration(), per_channel=True, **options)
    module = trainmod.from_onnx(path)
    assert_close(module(x), reference(onnx.load(path), x))
    assert any(b.dtype.itemsize == 1 and b.numel() >= 256 for b in module.buffers())
    assert all(name.endswith("bias") or name == "0.weight" for name, _ in module.named_parameters())
    adapted = nn.Sequential(nn.Conv1d(2, 2, 1), module)
    adapted(x).sum().backward()
    assert adapted[0].weight.grad.abs().min() > 0
    assert_exports(adapted, x, tmp_path, "onnxruntime")


@pytest.mark.parametrize("name", ["logistic", "binary", "network", "ridge"])
def test_a_scikit_learn_model(name, tmp_path):
    from skl2onnx import to_onnx
    from sklearn import impute, linear_model, neural_network, pipeline, preprocessing

    x = np.random.default_rng(0).normal(size=(30, 3)).astype(np.float32)
    estimator, target = {
        "logistic": (linear_model.LogisticRegression(), np.array(["a", "b", "c"])[x.argmax(1)]),
        "binary": (linear_model.LogisticRegression(), (x[:, 0] > 0) * 5),
        "network": (neural_network.MLPClassifier(4, max_iter=5, random_state=0), x.argmax(1)),
        "ridge": (linear_model.Ridge(), x.sum(1)),
    }[name]
    steps = impute.SimpleImputer(), preprocessing.StandardScaler(), estimator
    fitted = pipeline.make_pipeline(*steps).fit(x, target)
    module, rows = trainmod.from_onnx(to_onnx(fitted, x).SerializeToString()), torch.tensor(x[:3])
    expected = fitted.predict(x[:3])[:, None] if name == "ridge" else fitted.predict_proba(x[:3])
    assert_close(as_tuple(module(rows))[-1], [expected])
    assert_exports(module, rows, tmp_path, "executorch")
