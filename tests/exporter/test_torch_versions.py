"""A torch that is too old is refused, and one that is newer than those tested gets a warning."""

import warnings

import pytest
import torch

import trainmod
from trainmod.frontends.torch import versions


@pytest.mark.parametrize("version", ["2.13.0+cpu", "2.14.1", "2.16.0a0+git1234"])
def test_a_tested_torch_passes_in_silence(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        versions.require()
    assert not caught


@pytest.mark.parametrize("version", ["2.12.1", "2.9.0", "1.13.1"])
def test_an_older_torch_is_refused(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(trainmod.ExportError, match=f"torch {version} is installed"):
        versions.require()


@pytest.mark.parametrize("version", ["2.17.0.dev20270101", "3.0.0"])
def test_a_newer_torch_exports_with_a_warning(version, monkeypatch, tmp_path):
    class Model(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).sum()

    monkeypatch.setattr(torch, "__version__", version)
    with pytest.warns(UserWarning, match="Keep verify=True") as caught:
        path = trainmod.export(Model(2, 2), (torch.ones(1, 2),), tmp_path / "m.onnx", verify=False)
    assert path.exists()
    assert caught[0].filename == __file__
