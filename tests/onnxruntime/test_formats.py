"""Both ONNX formats, on a program built by hand. Nothing here needs torch."""

import dataclasses
import os
import shutil

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import trainmod
from tests.onnxruntime import programs
from tests.support import ROOT, SUFFIXES, sealed
from trainmod import ArtifactError, InputError
from trainmod.backends.onnxruntime import opening, runtime
from trainmod.backends.onnxruntime.foreign.artifacts import foreign_program
from trainmod.backends.onnxruntime.format import ort_checkpoint, single_file, training_folder, wire
from trainmod.io import atomic, blob, checksum
from trainmod.module.manifest import encode

WRITERS = {"onnxruntime": single_file.write, "onnxruntime-training": training_folder.write}
BATCH = programs.batch()
BIG = 20_000  # rows that make the table too large to copy


@pytest.fixture(params=WRITERS)
def onnx_backend(request):
    return programs.required(request.param)


@pytest.fixture
def write(onnx_backend, tmp_path):
    def write(program, name="model"):
        path = tmp_path / (name + SUFFIXES[onnx_backend])
        with atomic.staged(path) as staged:
            WRITERS[onnx_backend](program, staged)
        return path

    return write


def files_of(path):
    return sorted(path.iterdir()) if path.is_dir() else sorted(path.parent.glob(path.name + "*"))


def weights_file(path):
    return path / "checkpoint" if path.is_dir() else path


def assert_steps_rightly(module, program, method="forward", batch=BATCH):
    loss, y, gradients = programs.expected(program, module.named_parameters(), *batch)
    outputs = module.execute_forward_backward(method, batch)
    assert_allclose(outputs[0], loss, rtol=1e-5)
    assert_allclose(outputs[1], y, atol=1e-5)
    for fqn, gradient in module.named_gradients(method).items():
        assert_allclose(gradient, gradients[fqn], atol=1e-5)


@pytest.fixture
def mapped(monkeypatch):
    monkeypatch.setattr(blob, "MAP_ABOVE", 0)
    monkeypatch.setattr(opening, "_PACK_UP_TO", 0)


@pytest.fixture
def small_limits(mapped, monkeypatch):
    monkeypatch.setattr(wire, "INLINE_LIMIT", 50_000)
    monkeypatch.setattr(ort_checkpoint, "INLINE_LIMIT", 50_000)


def test_the_first_version_still_loads(onnx_backend):
    module = trainmod.load(ROOT / "tests" / "fixtures" / f"onnx_v1{SUFFIXES[onnx_backend]}")
    assert module.method_names == ("forward", "bias_only")
    assert_steps_rightly(module, programs.build())


def test_methods_share_weights_and_keep_their_own_gradients(write):
    program = programs.build()
    module = trainmod.load(write(program))
    assert module.named_parameters("bias_only")["fc.bias"] is module.named_parameters()["fc.bias"]
    assert_steps_rightly(module, program)
    first = module.named_gradients()["fc.bias"].copy()
    module.named_parameters()["fc.weight"] += 1
    assert_steps_rightly(module, program, "bias_only", programs.batch(size=2))
    assert_array_equal(module.named_gradients()["fc.bias"], first)


def test_an_integer_buffer_is_saved_exactly(write):
    path = write(programs.build())
    module = trainmod.load(path)
    module.named_buffers()["steps"][...] = 2**40
    module.execute_forward_backward("forward", BATCH)
    module.save(path)
    steps = trainmod.load(path).named_buffers()["steps"]
    assert (steps.dtype, steps) == (np.int64, 2**40 + 1)


def test_a_frozen_integer_weight_is_stored_once_as_it_is(write):
    program = programs.build(rows=BIG)
    files = [file.read_bytes() for file in files_of(write(program))]
    assert sum(data.count(program.constants["table"].tobytes()) for data in files) == 1
    assert sum(map(len, files)) < 1.2 * program.constants["table"].nbytes


def test_an_index_that_only_the_run_can_catch_changes_nothing(write):
    program = programs.build()
    unchecked = dataclasses.replace(program.manifest.methods["forward"], index_ranges=())
    program.manifest.methods["forward"] = unchecked
    module = trainmod.load(write(program))
    with pytest.raises(InputError, match=r"out of range.*idx=10"):
        module.execute_forward_backward("forward", (np.full(5, 10), BATCH[1]))
    assert module.named_buffers()["steps"] == 0
    with pytest.raises(trainmod.StateError, match="failed"):
        module.named_gradients()
    assert_steps_rightly(module, program)


@pytest.mark.parametrize(
    ("name", "exported"),
    [("ids", "ids_out"), ("y_grad", "y_grad"), ("table", "table"), ("t1", "t1"), ("é /", "é /")],
)
def test_an_output_may_have_any_name(write, tmp_path, name, exported):
    program = programs.build(output=name)
    module = trainmod.load(write(program))
    assert_steps_rightly(module, program)
    path = module.export_inference(tmp_path / "inference.onnx")
    onnx.checker.check_model(path, full_check=True)
    (y,) = runtime.package().InferenceSession(path).run([exported], {"ids": BATCH[0]})
    assert_allclose(y, module.predict("forward", BATCH[:1])[name], atol=1e-6)


def test_large_weights_go_to_external_data(write, small_limits, tmp_path):
    program = programs.build(rows=BIG)
    write(programs.build(rows=BIG, seed=5))
    path = write(program)
    (data,) = [file for file in files_of(path) if file.suffix == ".data"]
    module = trainmod.load(path)
    module.named_parameters()["fc.bias"][:] = 7
    module.save(path)
    assert_steps_rightly(module, program)
    assert_array_equal(trainmod.load(path).named_parameters()["fc.bias"], 7)
    inference = runtime.package().InferenceSession(
        module.export_inference(tmp_path / "inference.onnx")
    )
    expected = module.predict("forward", BATCH[:1])
    assert_allclose(inference.run(None, {"ids": BATCH[0]}), expected, atol=1e-5)
    del module

    data.write_bytes(b"\1" + data.read_bytes()[1:])
    with pytest.raises(ArtifactError, match="checksum"):
        trainmod.load(path)
    data.rename(tmp_path / "moved")
    with pytest.raises(ArtifactError, match=r"external data.*missing"):
        trainmod.load(path)


def test_mapped_weights_outlive_their_files_name(write, mapped):
    program = programs.build(rows=BIG)
    path = write(program)
    module = trainmod.load(path)
    os.utime(weights_file(path), (0, 0))
    assert_steps_rightly(module, program)
    write(programs.build(rows=BIG, seed=5))
    assert_steps_rightly(module, program, "bias_only")


def test_a_mapped_file_that_is_cut_short_raises_instead_of_crashing(write, mapped, tmp_path):
    path = write(programs.build(rows=BIG))
    module = trainmod.load(path)
    module.execute_forward_backward("forward", BATCH)
    os.truncate(weights_file(path), 10)
    for call in (
        lambda: module.execute_forward_backward("forward", (np.full(5, BIG - 1), BATCH[1])),
        lambda: module.evaluate("forward", BATCH),
        lambda: module.save(path),
        lambda: module.export_inference(tmp_path / "inference.onnx"),
    ):
        with pytest.raises(ArtifactError, match="overwritten"):
            call()
    trainmod.save_checkpoint(tmp_path / "rescued.safetensors", module)


def test_a_small_model_does_not_depend_on_its_file(write):
    program = programs.build(rows=BIG)
    path = write(program)
    module = trainmod.load(path)
    os.truncate(weights_file(path), 10)
    assert_steps_rightly(module, program)


def test_a_newer_version_says_to_upgrade(write, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(wire, "VERSION", 2)
        path = write(programs.build())
    with pytest.raises(ArtifactError, match=r"version 2, newer.*Upgrade"):
        trainmod.load(path)


def test_tables_that_disagree_with_the_graph_are_refused(write, monkeypatch):
    program = programs.build()
    methods = program.manifest.methods
    fewer = {"forward": dataclasses.replace(methods["forward"], parameters=("fc.bias",))}
    wrong = dataclasses.replace(program.manifest, methods=methods | fewer)
    for writer in (single_file, training_folder):
        monkeypatch.setattr(writer, "encode", lambda _: encode(wrong))
    with pytest.raises(ArtifactError, match=r"tables.*disagree"):
        trainmod.load(write(program))


def test_providers_are_checked_and_used(write):
    program = programs.build()
    path = write(program)
    assert_steps_rightly(trainmod.load(path, providers=[("CPUExecutionProvider", {})]), program)
    with pytest.raises(trainmod.BackendUnavailableError, match="CPUExecutionProvider"):
        trainmod.load(path, providers=["AbacusExecutionProvider"])


def test_the_readers_refuse_or_survive_damage_behind_a_good_checksum(write, tmp_path):
    path = write(programs.build())
    originals = {file: file.read_bytes()[: -checksum.SEAL_SIZE] for file in files_of(path)}

    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(
        st.sampled_from(list(originals)), st.randoms(use_true_random=True), st.binary(max_size=6)
    )
    def check(file, random, new):
        data = originals[file]
        start = random.randrange(len(data))
        end = start + random.choice([len(new), len(new), 1, len(data)])
        file.write_bytes(sealed(data[:start] + new + data[end:]))
        try:
            trainmod.load(path).close()
        except ArtifactError as error:
            assert path.name in str(error)
        finally:
            file.write_bytes(sealed(data))

    check()


def test_the_file_is_plain_onnx_that_any_session_runs(tmp_path):
    program = programs.build(rows=BIG)
    single_file.write(program, tmp_path / "model.onnx")
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    feeds = dict(zip(("ids", "target"), BATCH, strict=True))
    feeds |= {f"bias_only/{name}": array for name, array in feeds.items()}
    feeds["fc.bias"] = np.ones(programs.OUT, np.float32)
    stock = runtime.package().InferenceSession(tmp_path / "model.onnx")
    _, _, gradients = programs.expected(program, program.state | feeds, *BATCH)
    assert_allclose(stock.run(["fc.weight_grad"], feeds)[0], gradients["fc.weight"], atol=1e-5)


@pytest.mark.parametrize("name", ["checkpoint", "eval_model.onnx"])
@pytest.mark.parametrize("other", [{"rows": 11}, {"seed": 1}], ids=str)
def test_a_folder_with_a_file_of_another_model_is_refused(tmp_path, name, other):
    training_folder.write(programs.build(), tmp_path / "one")
    training_folder.write(programs.build(**other), tmp_path / "other")
    shutil.copy(tmp_path / "other" / name, tmp_path / "one")
    with pytest.raises(ArtifactError, match="another model"):
        training_folder.read(tmp_path / "one", read_foreign=foreign_program)


def test_one_file_of_a_folder_says_to_pass_the_folder(tmp_path):
    training_folder.write(programs.build(), tmp_path / "model")
    with pytest.raises(ArtifactError, match="Pass their folder"):
        single_file.read(tmp_path / "model" / "training_model.onnx")


def test_a_folder_needs_every_method_unless_it_came_from_separate_files(tmp_path):
    programs.required("onnxruntime-training")
    folder = tmp_path / "model"
    training_folder.write(programs.build(), folder)
    (folder / "training_model.method-1.onnx").unlink()
    with pytest.raises(ArtifactError, match="method-1"):
        trainmod.load(folder)
    files = {"checkpoint": folder / "checkpoint", "training_model": folder / "training_model.onnx"}
    trainmod.load(trainmod.OrtArtifacts(**files)).save(folder)
    assert trainmod.load(folder).method_names == ("forward",)


@pytest.mark.parametrize(("rows", "threads"), [(5, 1), (500_000, 2), ("n", 2)])
def test_only_a_graph_of_small_operators_gives_up_its_threads(write, rows, threads):
    module = trainmod.load(write(programs.build(batch_size=rows)), threads=2)
    bound = module._step_for("forward", has_plain_labels=False).session
    assert bound.session.get_session_options().intra_op_num_threads == threads
