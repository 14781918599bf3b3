"""The trainmod command."""

import json
import subprocess
import sys

import pytest

import trainmod
from tests.support import BACKENDS
from tests.unit.small_model import artifact
from trainmod.cli import main


@pytest.fixture
def path(tmp_path):
    (tmp_path / "small.onnx").write_bytes(artifact())
    return str(tmp_path / "small.onnx")


def test_backends_lists_each_with_its_state():
    command = [sys.executable, "-m", "trainmod", "backends"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    states = dict(line.split()[:2] for line in lines)
    available = trainmod.available_backends()
    assert states == {name: "available:" if name in available else "missing:" for name in BACKENDS}


def test_inspect_as_json(path, capsys):
    assert main(["inspect", path, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["methods"]["forward"]["inputs"] == [
        {"name": "x", "shape": [None, 3], "dtype": "float32"},
        {"name": "y", "shape": [None], "dtype": "int64"},
    ]
    assert report["trained"] == {"tensors": 5, "values": 30, "bytes": 120}
    assert report["frozen"] == {"tensors": 1, "values": 4, "bytes": 16}


def test_inspect_as_text(path, capsys):
    assert main(["inspect", path]) == 0
    text = capsys.readouterr().out
    for part in ("method forward", "x  float32 [?, 3]", "30 values", "noise.0.running_mean"):
        assert part in text


def test_a_bad_artifact_gets_one_line_and_status_1(tmp_path, capsys):
    assert main(["inspect", str(tmp_path / "absent.pte")]) == 1
    output = capsys.readouterr()
    assert not output.out
    assert output.err.count("\n") == 1
    assert "absent.pte" in output.err
