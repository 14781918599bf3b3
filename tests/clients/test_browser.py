"""The page of examples/browser, used in headless Chromium as a person would use it."""

import re
import subprocess
import sys

import numpy as np
import pytest

import trainmod
from tests.support import ROOT

pytestmark = pytest.mark.clients

# Each is a list of strokes, as x and y in turn on a pad of 100 by 100.
DIGITS = {
    0: ["50 15 35 22 28 45 31 72 48 86 65 76 72 48 66 23 50 15"],
    1: ["52 15 49 85"],
    2: ["30 28 42 15 60 16 67 32 58 54 30 84 74 84"],
    3: ["30 20 50 13 66 23 62 39 46 48 66 56 70 72 54 86 30 81"],
    4: ["48 14 26 60 76 60", "62 36 58 88"],
    5: ["70 15 34 16 31 46 54 44 68 58 65 77 50 86 30 81"],
    6: ["56 13 39 28 31 54 35 78 52 86 68 76 67 59 50 54 33 63"],
    7: ["28 16 70 16 44 86", "36 52 74 52"],
    8: ["50 14 34 23 37 38 65 62 66 78 50 87 34 78 36 62 64 37 65 22 50 14"],
    9: ["66 22 50 13 33 22 32 39 48 47 66 38 66 22 69 62 62 82 38 86"],
}
# Signs that the model has never seen.
ZIGZAG = ["28 60 40 20 50 85 60 20 72 60"]
CROSS = ["28 15 70 85", "70 15 28 85"]

# The worker draws its batches with Math.random.
SEED = """() => {
  let seed = 1;
  Math.random = () => (seed = (seed * 48271) % 2147483647) / 2147483647;
}"""
RECORD_STEPS = """async () => {
  const { prototype } = (await import("./ort.wasm.bundle.min.mjs")).InferenceSession;
  const run = prototype.run;
  self.steps = [];
  prototype.run = async function (feeds) {
    const outputs = await run.call(this, feeds);
    const listed = [feeds.image, feeds.label, feeds.trainmod_lr, outputs.loss];
    if (outputs.loss) steps.push(listed.map((tensor) => Array.from(tensor.data, Number)));
    return outputs;
  };
}"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The example's folder, and the address at which it serves that."""
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, ROOT / "examples/browser.py", folder, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"http://127\.0\.0\.1:\d+/", line) for line in server.stdout)
            yield folder, next(filter(None, found))[0]
        finally:
            server.terminate()


@pytest.fixture
def page(chromium, site):
    """The page, once it is ready. It must raise no error, and ask no other host for anything."""
    requests, errors = [], []
    with chromium.new_context(has_touch=True) as context:
        context.on("request", lambda request: requests.append(request.url))
        context.on("weberror", lambda error: errors.append(error.error))
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.goto(site[1])
        wait_for_status(page, "Drawings learnt: 0")
        yield page
    assert not errors
    assert any(url.endswith(".wasm") for url in requests), "the worker's requests were not seen"
    assert [url for url in requests if not url.startswith(site[1])] == []


def wait_for_status(page, text):
    page.locator("#status", has_text=text).wait_for()


def paths(page, strokes, scale=1.0, slant=0.0):
    box = page.locator("#pad").bounding_box()
    for stroke in strokes:
        points = np.array(stroke.split(), float).reshape(-1, 2)
        points[:, 0] += slant * (50 - points[:, 1])
        yield (points * scale * box["width"] / 100 + (box["x"], box["y"])).tolist()


def guess(page):
    """The guess for the whole drawing, once the worker has answered all that it was asked."""
    page.wait_for_selector("#guess[aria-busy=false]")
    return int(page.locator("#guess").inner_text())


def draw(page, strokes, **hand):
    page.click("#clear")
    for first, *rest in paths(page, strokes, **hand):
        page.mouse.move(*first)
        page.mouse.down()
        for point in rest:
            page.mouse.move(*point)
        page.mouse.up()
    return guess(page)


def teach(page, label):
    page.workers[0].evaluate(SEED)
    page.get_by_role("button", name=str(label)).click()
    wait_for_status(page, "Drawings learnt")
    return guess(page)


def stored(page):
    return page.evaluate("""async () => {
      const { state, ...rest } = await (await import("./storage.js")).read();
      return { state: Array.from(state), ...rest };
    }""")


def plotted(page):
    return page.locator("#plot").get_attribute("points").split()


def test_it_reads_digits_of_any_size_before_it_is_taught(page):
    for scale in (1, 0.4):
        guesses = {digit: draw(page, strokes, scale=scale) for digit, strokes in DIGITS.items()}
        assert sum(digit == found for digit, found in guesses.items()) >= 9, guesses


def test_it_takes_a_finger_and_a_dot(page):
    touch = page.context.new_cdp_session(page)
    ((first, *rest),) = paths(page, DIGITS[3])
    for kind, (x, y) in [("touchStart", first), *(("touchMove", point) for point in rest)]:
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y}]})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    assert guess(page) == 3
    assert draw(page, ["50 50"]) in range(10)


def test_it_learns_a_hand_and_forgets_neither_that_nor_the_usual_digits(page):
    known = [digit for digit, strokes in DIGITS.items() if draw(page, strokes) == digit]
    hand = {2: ZIGZAG, 5: CROSS}
    for label, strokes in hand.items():
        assert draw(page, strokes) != label
        assert teach(page, label) == label
    for label, strokes in hand.items():
        assert draw(page, strokes, scale=0.7, slant=0.1) == label
    assert sum(draw(page, DIGITS[digit]) != digit for digit in known) <= 1


def test_a_wrong_press_is_taken_back(page):
    draw(page, CROSS)
    assert [teach(page, 4), teach(page, 5)] == [4, 5]
    assert [drawing["label"] for drawing in stored(page)["drawings"]] == [5]


def test_the_workers_losses_are_the_python_loops_across_a_reload(page, site, tmp_path, monkeypatch):
    steps = []
    for label, strokes in ((2, ZIGZAG), (5, CROSS)):
        page.workers[0].evaluate(RECORD_STEPS)
        draw(page, strokes)
        teach(page, label)
        steps += page.workers[0].evaluate("steps")
        plot = plotted(page)
        page.reload()
        wait_for_status(page, "Drawings learnt")
        assert plotted(page) == plot
        assert draw(page, strokes) == label
    assert len(plot) == len(steps) == 60

    monkeypatch.syspath_prepend(ROOT / "examples")
    import digits

    model, checkpoint = site[0] / "model", tmp_path / "first.safetensors"
    trainmod.state_to_checkpoint(model, model / "state.bin", checkpoint)
    digits.export(digits.DigitsNet(), tmp_path / "model.onnx", digits.split_digits()[0])
    expected = []
    with trainmod.load(tmp_path / "model.onnx") as module:
        trainmod.load_checkpoint(checkpoint, module)
        optimizer = trainmod.optim.AdamW(module.named_parameters(), lr=steps[0][2][0])
        for image, label, *_ in steps:
            batch = np.float32(image).reshape(-1, 1, 8, 8), np.int64(label)
            expected.append(float(module.execute_forward_backward("forward", batch)[0]))
            optimizer.step(module.named_gradients())
    np.testing.assert_allclose(stored(page)["losses"], expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("change", ["state.slice(1)", "state.fill(1)"])
def test_with_another_models_state_it_learns_the_drawings_again(page, change):
    draw(page, CROSS)
    teach(page, 5)
    page.evaluate(f"""async () => {{
      const storage = await import("./storage.js");
      const {{ state, ...rest }} = await storage.read();
      await storage.write({{ state: {change}, ...rest }});
    }}""")
    page.reload()
    wait_for_status(page, "The model has changed")
    assert draw(page, CROSS) == 5


def test_reset_forgets_for_good(page):
    first = draw(page, CROSS)
    assert teach(page, 5) == 5 != first
    page.once("dialog", lambda dialog: dialog.accept())
    page.click("#reset")
    wait_for_status(page, "Drawings learnt: 0")
    assert not plotted(page)
    page.reload()
    wait_for_status(page, "Drawings learnt: 0")
    assert draw(page, CROSS) == first


def test_a_missing_file_is_named(page):
    page.context.route("**/state.bin", lambda route: route.fulfill(status=404))
    page.reload()
    wait_for_status(page, "model/state.bin did not load")
