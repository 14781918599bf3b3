"""What is said about each way that ONNX Runtime can be installed, and what importing it brings."""

import importlib.util
import subprocess
import sys

import pytest

import trainmod
from tests.onnxruntime.programs import required
from tests.support import ROOT
from trainmod.backends.onnxruntime import runtime

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lay out what pip leaves for these distributions, ahead of the real ones."""

    def install(*builds, code=""):
        (tmp_path / "onnxruntime").mkdir()
        (tmp_path / "onnxruntime" / "__init__.py").write_text(code)
        for build in builds:
            (tmp_path / f"{build}.dist-info").mkdir()
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setitem(sys.modules, "onnxruntime", None)  # so that undoing drops this one
        monkeypatch.delitem(sys.modules, "onnxruntime")

    return install


@pytest.mark.parametrize("name", ["onnx_v1", "onnx_v1.onnx"])
def test_two_builds_over_each_other_are_explained(install, name):
    install("onnxruntime-1.32.0", "onnxruntime_training_cpu-1.19.2")
    assert set(trainmod.available_backends()) <= {"executorch"}
    remedy = "over each other.*pip uninstall -y onnxruntime onnxruntime-training-cpu"
    with pytest.raises(trainmod.BackendUnavailableError, match=remedy):
        trainmod.load(FIXTURES / name)


def test_the_stock_build_has_both_backends(install):
    install("onnxruntime-1.32.0", "onnxruntime_extensions-0.14.0")
    assert {"onnxruntime", "onnxruntime-training"} <= set(trainmod.available_backends())


@pytest.mark.parametrize("builds", [["onnxruntime-1.17.3"], []], ids=["by pip", "by hand"])
@pytest.mark.parametrize("name", ["onnx_v1", "onnx_v1.onnx"])
def test_a_runtime_that_is_too_old_is_named(install, name, builds):
    install(*builds, code="__version__ = '1.17.3'")
    with pytest.raises(trainmod.BackendUnavailableError, match=r"1\.17\.3 is too old.*1\.18"):
        trainmod.load(FIXTURES / name)


def test_a_build_that_does_not_import_is_explained(install):
    install("onnxruntime-1.32.0", code="raise OSError('wrong ELF class')")
    with pytest.raises(trainmod.BackendUnavailableError, match="wrong ELF class"):
        trainmod.load(FIXTURES / "onnx_v1.onnx")


def test_training_imports_neither_torch_nor_onnx_and_leaves_both_importable():
    required("onnxruntime")
    script = (
        "import os, sys, trainmod\n"
        "os.environ.pop('ORT_DISABLE_TELEMETRY', None)\n"
        "module = trainmod.load(sys.argv[1])\n"
        "module.execute_forward_backward('forward', ([1], [[0, 0, 0]]))\n"
        "assert not {'torch', 'onnx'} & set(sys.modules)\n"
        "assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'\n"
        "import onnx\n"
        "assert onnx.ModelProto is trainmod.backends.onnxruntime.format.proto.ModelProto\n"
    )
    if runtime.problem(training=True) is None and importlib.util.find_spec("torch"):
        script += "from onnxruntime.training import api, artifacts\n"
    subprocess.run([sys.executable, "-c", script, FIXTURES / "onnx_v1.onnx"], check=True, cwd=ROOT)
