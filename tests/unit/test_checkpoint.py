"""The checkpoint file: what it holds, what it takes, and what it refuses."""

import json

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import trainmod
from tests.support import ROOT
from tests.unit.small_model import Small, X, Y, snapshot, start
from trainmod import ArtifactError, InputError, load_checkpoint, optim, save_checkpoint
from trainmod.io import checkpoint_file


@pytest.fixture
def saved(tmp_path):
    module, optimizer = start()
    trainmod.Trainer(module, optimizer).fit((X, Y), batch_size=8)
    return save_checkpoint(tmp_path / "run.safetensors", module, optimizer), module, optimizer


def assert_refused(path, message, pair=None):
    module, optimizer = pair or start()
    before = snapshot(module, optimizer)
    with pytest.raises(ArtifactError, match=message):
        load_checkpoint(path, module, optimizer)
    np.testing.assert_equal(snapshot(module, optimizer), before)


def test_loading_fills_the_existing_arrays_and_saves_the_same_bytes(saved, tmp_path):
    path, *trained = saved
    module, optimizer = start(seed=2)
    weights = module.named_parameters()
    load_checkpoint(path, module, optimizer)
    np.testing.assert_equal(weights, trained[0].named_parameters())
    np.testing.assert_equal(snapshot(module, optimizer), snapshot(*trained))
    assert save_checkpoint(tmp_path / "again", module, optimizer).read_bytes() == path.read_bytes()


def test_its_weights_load_into_pytorch(saved):
    path, module, _ = saved
    model = Small().eval()
    result = model.load_state_dict(safetensors.torch.load_file(path), strict=False)
    assert result.missing_keys == ["shift"]
    expected = model(torch.tensor(X), torch.tensor(Y)).item()
    assert module.evaluate("forward", (X, Y))[0] == pytest.approx(expected, rel=1e-5)


def test_the_first_format_still_resumes():
    module, optimizer = start()
    path = ROOT / "tests" / "fixtures" / "checkpoint-v1.safetensors"
    trainer = trainmod.Trainer(module, optimizer)
    history = trainer.fit((X, Y), epochs=0, batch_size=8, checkpoint=path, resume=True)
    stored, state = safetensors.numpy.load_file(path), optimizer.state_dict()
    assert (len(history["loss"]), state["step"]) == (2, 6)
    np.testing.assert_equal(module.named_parameters()["last.bias"], stored["last.bias"])
    np.testing.assert_equal(
        state["state"]["last.bias"]["exp_avg"], stored["__trainmod_optimizer__/exp_avg/last.bias"]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_a_plain_file_of_the_trained_weights_loads(tmp_path, dtype):
    module, optimizer = start()
    weights = {n: torch.randn(w.shape).to(dtype) for n, w in module.named_parameters().items()}
    safetensors.torch.save_file(weights, tmp_path / "plain")
    assert_refused(tmp_path / "plain", "no optimizer state", (module, optimizer))
    load_checkpoint(tmp_path / "plain", module)
    for name, weight in module.named_parameters().items():
        np.testing.assert_array_equal(weight, weights[name].float())


def test_a_whole_state_dict_loads_and_names_what_is_frozen(tmp_path):
    model, (module, _) = Small(), start()
    model(torch.tensor(X), torch.tensor(Y))
    safetensors.torch.save_file(model.state_dict(), tmp_path / "plain")
    with pytest.warns(UserWarning, match="'shift'"):
        load_checkpoint(tmp_path / "plain", module)
    np.testing.assert_array_equal(
        module.named_buffers()["noise.0.running_mean"], model.noise[0].running_mean
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop("last.bias"), "lacks: 'last.bias'"),
        (lambda w: w.update({"last.bias": np.zeros(1, np.float32)}), r"shape \(1,\)"),
        (lambda w: w.update({"last.bias": np.zeros(2, np.int32)}), "int32"),
    ],
)
def test_a_plain_file_that_does_not_fit_is_refused(saved, change, message):
    path, module, _ = saved
    weights = module.named_parameters()
    change(weights)
    safetensors.numpy.save_file(weights, path)
    assert_refused(path, message)


def test_another_model_or_optimizer_is_refused(saved):
    path, (module, _) = saved[0], start()
    weights = module.named_parameters()
    assert_refused(path, "another model", start(noisy=False))
    assert_refused(path, "other frozen weights", start(frozen_value=0.25))
    assert_refused(path, "that of AdamW", (module, optim.SGD(weights)))
    assert_refused(path, "max_exp_avg_sq", (module, optim.AdamW(weights, amsgrad=True)))
    with pytest.raises(InputError, match="not this module's"):
        load_checkpoint(path, module, saved[2])


def test_any_changed_byte_and_any_cut_is_refused(saved):
    path, (module, _) = saved[0], start()
    whole = path.read_bytes()
    with open(path, "r+b", buffering=0) as file:
        for at, byte in enumerate(whole):
            for changed in (ord("\t") if byte == ord(" ") else byte ^ 1, byte ^ 0x20):
                file.seek(at)
                file.write(bytes([changed]))
                with pytest.raises(ArtifactError):
                    load_checkpoint(path, module)
            file.seek(at)
            file.write(bytes([byte]))
        load_checkpoint(path, module)
        for size in range(len(whole) - 1, -1, -7):
            file.truncate(size)
            with pytest.raises(ArtifactError, match=r"truncated|damaged|empty"):
                load_checkpoint(path, module)


def with_header(text):
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: b"", "empty"),
        (lambda: b"PK\x03\x04" + bytes(20), "torch.save"),
        (lambda: b"text, not tensors", "not a safetensors"),
        (lambda: (1 << 60).to_bytes(8, "little") + b"{}", "claims"),
        (lambda: with_header(b"{" + b" " * checkpoint_file.MAX_HEADER + b"}"), "limit"),
        (lambda: with_header(b'{"a":' * 100_000), "damaged"),
        (lambda: with_header(b'{"__metadata__":{"trainmod.version":"3"}}'), "version 3"),
    ],
)
def test_a_bad_file_is_named_for_what_it_is(tmp_path, content, message):
    (tmp_path / "bad").write_bytes(content())
    assert_refused(tmp_path / "bad", message)


def test_a_folder_or_a_missing_file_is_refused(tmp_path):
    assert_refused(tmp_path, "folder")
    assert_refused(tmp_path / "absent", "No such file")


_KEYS = st.sampled_from(["__metadata__", "trainmod.version", "dtype", "shape", "data_offsets", "w"])
_JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["F32", "BF16", "F8_E4M3", "1", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner),
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.dictionaries(_KEYS, _JSON), st.binary(max_size=8))
def test_no_header_gets_another_kind_of_error(tmp_path_factory, header, data):
    path = tmp_path_factory.getbasetemp() / "header.safetensors"
    path.write_bytes(with_header(json.dumps(header).encode()) + data)
    with pytest.raises(ArtifactError):
        load_checkpoint(path, start()[0])
