"""Fixtures for every test. Nothing here imports torch, which one test environment lacks."""

import functools
import os
from pathlib import Path

import pytest

import trainmod
from tests.support import BACKENDS, ROOT

# Tests import onnxruntime themselves, and its stock build would report usage over the network.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# Verify the graph after each pass.
os.environ.setdefault("TRAINMOD_CHECK_PASSES", "1")


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=BACKENDS,
        help="test only this backend, and fail if it is missing (repeatable; default: all)",
    )
    parser.addoption(
        "--recordings",
        type=Path,
        help="keep the conformance suite's artifacts and PyTorch's answers in this folder, and "
        "reuse those that are there (default: a temporary folder)",
    )
    parser.addoption(
        "--providers",
        type=lambda names: names.split(","),
        help="ONNX Runtime's providers, with commas between, for every load that names none",
    )


@pytest.fixture(scope="session", autouse=True)
def default_providers(request):
    """Make `--providers` the default of `trainmod.load`. A provider that does not start raises."""
    providers = request.config.getoption("providers")
    if not providers:
        yield
        return
    load = trainmod.load

    @functools.wraps(load)
    def load_on_providers(source, **options):
        return load(source, **({"providers": providers} | options))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainmod, "load", load_on_providers)
        # While one session is open, WebGPU keeps the shaders that the others have compiled.
        with trainmod.load(ROOT / "tests" / "fixtures" / "onnx_v1.onnx") as module:
            module.execute_forward_backward("forward", ([1], [[0, 0, 0]]))
            yield


def pytest_generate_tests(metafunc):
    chosen_by_the_test = any(
        "backend" in (names.replace(" ", "").split(",") if isinstance(names, str) else names)
        for names in (mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    )
    if "backend" in metafunc.fixturenames and not chosen_by_the_test:
        names = metafunc.config.getoption("backend") or BACKENDS
        if metafunc.definition.get_closest_marker("once_a_lowering"):
            slow = pytest.param("onnxruntime-training", marks=pytest.mark.slow)
            names = [slow if name == "onnxruntime-training" else name for name in names]
        metafunc.parametrize("backend", names, indirect=True, scope="session")


@pytest.fixture(scope="session")
def backend(request):
    """Each backend's name in turn. A missing one fails in CI, or when it was asked for by name."""
    name = request.param
    if name not in trainmod.available_backends():
        reason = f"the {name} backend is not installed"
        if os.environ.get("CI") or request.config.getoption("backend"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
    return name


@pytest.fixture(scope="session")
def shared():
    """The folder of public data that may lie beside the checkout."""
    folder = ROOT.parent / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("needs the public data in ../shared")
    return folder
