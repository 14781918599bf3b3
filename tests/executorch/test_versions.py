"""What is said of an ExecuTorch outside the tested range. This needs no torch."""

import pytest

import trainmod
from tests.conformance.checks import refused
from tests.executorch.test_trials import OURS, load, loss
from trainmod.backends.executorch import runtime


@pytest.fixture
def claim_version(tmp_path, monkeypatch):
    """Put the metadata of another release ahead of the installed one's."""

    def claim(version):
        runtime.bindings()
        (folder := tmp_path / f"executorch-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: executorch\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return claim


@pytest.mark.parametrize("version", ["0.7.0", "1.2.0+cpu"])
def test_an_old_release_is_named(claim_version, version):
    claim_version(version)
    assert "executorch" not in trainmod.available_backends()
    with refused(trainmod.BackendUnavailableError, f"{version[:5]} is too old", r"\.\[executorch"):
        trainmod.load(OURS)


def test_a_newer_release_is_tried_and_named_if_it_fails(claim_version):
    load().close()  # the child that tries files must know the true version
    claim_version("1.10.0a0+abc")
    with trainmod.load(OURS) as module:
        assert loss(module) == 5

    def rename_delegate(plan):
        plan["delegates"][0]["id"] = "UnheardOf"

    with refused(trainmod.ArtifactError, "1.10.0 is too new"):
        load(rename_delegate)
