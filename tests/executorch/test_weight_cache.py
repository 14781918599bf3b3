"""Several files in a process with XNNPACK's weight cache on, as on phones. This needs no torch.

Each fixture gives mean(y ** 2) and y = ((conv(x, kernel) * scale) @ matrix.T + bias) @ matrix,
where only `scale` trains. Their frozen weights differ, and have numbers for names.
"""

import subprocess
import sys

import numpy as np
import pytest

import trainmod
from tests.conformance.checks import run_python
from tests.conformance.recordings import Recordings
from tests.support import ROOT
from trainmod.backends.executorch import runtime
from trainmod.backends.executorch.format import container, ours

FIXTURES = ROOT / "tests" / "fixtures"
NUMBERED = {
    1: FIXTURES / "executorch_numbered_whole.pte",
    2: FIXTURES / "executorch_numbered_split.pte",
}
CHILD = ("-m", "tests.executorch.children.weight_cache")


def wave(frequency, *shape):
    return np.sin(frequency * np.arange(1, np.prod(shape) + 1)).reshape(shape) / 2


@pytest.fixture(scope="module")
def has_switch():
    if not hasattr(runtime.bindings(), "_set_option"):
        pytest.skip("only ExecuTorch 1.6 can turn the cache on; .ci/executorch runs this there")


@pytest.fixture(scope="module")
def exported(request, tmp_path_factory):
    """Two new exports of one model, on other frozen weights."""
    folder = request.config.getoption("recordings") or tmp_path_factory.mktemp("recordings")
    recordings = Recordings(folder.resolve())
    return [recordings.case(name, "executorch").path for name in ("classifier", "other_base")]


@pytest.fixture(scope="module")
def mended(tmp_path_factory):
    """What `save` and `export_inference` make of each fixture."""
    folder, paths = tmp_path_factory.mktemp("mended"), []
    for key, path in NUMBERED.items():
        with trainmod.load(path) as module:
            paths.append(module.save(folder / f"saved{key}.pte"))
            paths.append(module.export_inference(folder / f"deployed{key}.pte"))
    return paths


@pytest.mark.parametrize("key", NUMBERED)
def test_a_file_with_numbered_weights_still_trains(key, tmp_path):
    x = wave(7, 5, 2, 4, 4)
    kernel, matrix = wave(key + 0.1, 3, 2, 3, 3), wave(key + 0.2, 12, 12)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
    hidden = np.einsum("nchwij,ocij->nohw", windows, kernel).reshape(5, 12)
    y = (hidden @ matrix.T + wave(key + 0.3, 12)) @ matrix
    gradient = (hidden * (2 * y / y.size @ matrix.T @ matrix)).sum(0)
    with (
        trainmod.load(NUMBERED[key]) as module,
        trainmod.load(module.save(tmp_path / "a.pte")) as saved,
    ):
        for loaded in (module, saved):
            loaded.execute_forward_backward("forward", (x,))
            np.testing.assert_allclose(loaded.named_gradients()["scale"], gradient, 1e-3, 1e-5)
            np.testing.assert_allclose(loaded.predict("forward", (x,))[0], y, 1e-3, 1e-5)


def test_a_name_stands_for_one_weight_packed_one_way(exported, mended):
    contents = {}
    for path in (*exported, *mended):
        named = container.read(path.read_bytes(), path.name).named
        weights = {name: bytes(named[name]) for name in named if name not in ours.METADATA}
        assert weights
        for name, block in weights.items():
            assert contents.setdefault(name, block) == block
    matrix = wave(1.2, 12, 12).astype(np.float32).tobytes()
    # With its bias, transposed without, and plain without for the gradient.
    assert list(contents.values()).count(matrix) == 3
    assert mended[0].read_bytes().count(matrix) == 1


def test_the_cache_mixes_up_numbered_weights(has_switch):
    command = [sys.executable, *CHILD, "stock", *NUMBERED.values()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode < 0 or int(done.stdout) > 0, done.stderr


def test_files_keep_their_own_weights_on_the_stock_runtime(has_switch, exported, mended):
    assert int(run_python(*CHILD, "stock", *exported, *mended, *mended)) == 0


def test_modules_keep_their_own_weights(has_switch, exported):
    assert int(run_python(*CHILD, "trainmod", *NUMBERED.values(), *exported, NUMBERED[1])) == 0
