"""Standalone models on onnxruntime-web in Chromium, against the Python loop's losses."""

import numpy as np
import pytest
import torch
from torch import nn

import trainmod
from tests.support import ROOT

pytestmark = pytest.mark.clients

RUNTIME = ROOT / "examples/browser/node_modules/onnxruntime-web/dist"
ROWS, RATE = 16, 3e-3
# As docs/apps.md gives them.
MEMORY_OPTIONS = {
    "graphOptimizationLevel": "disabled",
    "enableMemPattern": False,
    "extra": {"session": {"disable_prepacking": "1"}},
}
# Returns each step's loss, or its error.
TRAIN = """async ({ folder, batches, rate, options }) => {
  const { InferenceSession, Tensor } = await import("/ort.wasm.bundle.min.mjs");
  const externalData = [{ path: "weights.data", data: `${folder}/weights.data` }];
  const train = await InferenceSession.create(`${folder}/train.onnx`, { externalData, ...options });
  const bytes = await (await fetch(`${folder}/state.bin`)).arrayBuffer();
  let state = new Tensor(new Float32Array(bytes));
  const results = [];
  for (const [image, label] of batches) {
    try {
      const outputs = await train.run({
        image: new Tensor("float32", image, [label.length, 1, 8, 8]),
        label: new Tensor("int64", label),
        trainmod_state: state,
        trainmod_lr: new Tensor("float32", [rate]),
      });
      state = outputs.trainmod_next_state;
      results.push(outputs.loss.data[0]);
    } catch (error) {
      results.push(String(error));
    }
  }
  await train.release();
  return results;
}"""


class Net(nn.Module):
    """A frozen matrix large enough to be quantized, between trained layers."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1, bias=False),
            nn.BatchNorm2d(8),
            nn.Tanh(),
            nn.Flatten(),
            nn.Linear(8 * 8 * 8, 256).requires_grad_(False),
            nn.Dropout(0.2),
            nn.Linear(256, 10),
        )

    def forward(self, image, label):
        return {"loss": nn.functional.cross_entropy(self.layers(image), label)}


@pytest.fixture(scope="module")
def site(chromium, tmp_path_factory):
    """A folder, and a page that gets its files, and the runtime's, with no server."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "index.html").write_text("<!doctype html>")

    def answer(route):
        name = route.request.url.removeprefix("http://127.0.0.1/")
        route.fulfill(path=(RUNTIME if name.startswith("ort") else folder) / name)

    with chromium.new_context() as context:
        context.route("**", answer)
        page = context.new_page()
        page.goto("http://127.0.0.1/index.html")
        yield folder, page


@pytest.mark.parametrize(
    ("quantize", "tolerance"),
    [(None, 1e-4), ("int8", 1e-4), ("int4", 1e-4), ("int8-dynamic", 1e-2)],
)
def test_it_follows_the_python_loop_and_refuses_a_bad_label(site, tmp_path, quantize, tolerance):
    folder, page = site[0] / str(quantize), site[1]
    generator = np.random.default_rng(0)
    labels = generator.integers(10, size=(20, ROWS))
    images = generator.random((20, ROWS, 64)) + 3 * np.eye(64)[labels * 6]
    batches = list(zip(np.float32(images).reshape(20, ROWS, 1, 8, 8), labels, strict=True))
    example = tuple(map(torch.from_numpy, batches[0]))
    trainmod.export_standalone(Net(), example, folder, quantize=quantize, verify=False)
    is_rounded = (folder / "weights.data").stat().st_size < 512 * 256 * 4
    assert is_rounded == bool(quantize)

    expected = []
    path = trainmod.export(Net(), example, tmp_path / "model.onnx", quantize=quantize, verify=False)
    with trainmod.load(path, seed=0) as module:
        optimizer = trainmod.optim.AdamW(module.named_parameters(), lr=RATE)
        for batch in batches:
            expected.append(float(module.execute_forward_backward("forward", batch)[0]))
            optimizer.step(module.named_gradients())

    listed = [[image.ravel().tolist(), label.tolist()] for image, label in batches]
    listed[5:5] = [[listed[0][0], [0] * (ROWS - 1) + [bad]] for bad in (10, -1)]
    for options in ({}, MEMORY_OPTIONS):
        given = {"folder": f"/{folder.name}", "batches": listed, "rate": RATE, "options": options}
        results = page.evaluate(TRAIN, given)
        for error in results[5:7]:
            assert "an index in label is out of range" in str(error)
        np.testing.assert_allclose(results[:5] + results[7:], expected, rtol=tolerance)
