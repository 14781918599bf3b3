"""The folder format against ONNX Runtime's own training API, in both directions."""

import os
import shutil

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper, numpy_helper

import trainmod
from tests.onnxruntime import programs
from trainmod import ArtifactError, InputError, OrtArtifacts
from trainmod.backends.onnxruntime import runtime
from trainmod.backends.onnxruntime.foreign.artifacts import foreign_program
from trainmod.backends.onnxruntime.format import ort_checkpoint, training_folder
from trainmod.io.blob import Blob

VOCABULARY, WIDTH, CLASSES = 7, 4, 3


@pytest.fixture(scope="module")
def api():
    return programs.training_api()


class Upstream:
    def __init__(self, api, folder, infix="", evaluates=True):
        self.state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
        training, evaluation = (folder / f"{r}_model{infix}.onnx" for r in ("training", "eval"))
        self.module = api.Module(training, self.state, evaluation if evaluates else None)
        self.optimizer = api.Optimizer(folder / "optimizer_model.onnx", self.module)

    def step(self, batch):
        outputs = self.module(*batch)
        loss = float(outputs[0] if isinstance(outputs, tuple) else outputs)
        self.optimizer.step()
        self.module.lazy_reset_grad()
        return loss


def step(module, optimizer, batch, method="forward"):
    loss = module.execute_forward_backward(method, batch)[0]
    optimizer.step(module.named_gradients(method))
    return loss


def assert_same_state(module, upstream):
    for fqn, array in (module.named_parameters() | module.named_buffers()).items():
        assert_allclose(array, upstream.state.parameters[fqn].data, atol=2e-6, err_msg=fqn)


@pytest.fixture
def ours(api, tmp_path):
    training_folder.write(programs.build(output="y_grad"), tmp_path / "ours")
    return tmp_path / "ours"


def test_upstream_trains_evaluates_and_exports_our_folder(api, ours, tmp_path):
    upstream, module = Upstream(api, ours), trainmod.load(ours)
    optimizer = trainmod.optim.from_artifact(module)
    for seed in range(5):
        batch = programs.batch(size=seed + 1, seed=seed)
        assert_allclose(upstream.step(batch), step(module, optimizer, batch), rtol=1e-5)
    assert_same_state(module, upstream)
    loss, y = module.evaluate("forward", batch)
    assert_allclose(upstream.module.eval()(*batch)[0], loss, rtol=1e-5)
    upstream.module.export_model_for_inferencing(tmp_path / "inference.onnx", ["y_grad_"])
    session = runtime.package().InferenceSession(tmp_path / "inference.onnx")
    assert_allclose(session.run(None, {"ids": batch[0]})[0], y, atol=1e-5)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "bool", "float16", "float64"])
def test_upstream_copies_every_parameter_to_a_buffer_and_back(api, tmp_path, dtype):
    program, batch = programs.build(), programs.batch()
    program.constants["table"] = program.constants["table"].astype(dtype)
    training_folder.write(program, tmp_path / "exported")
    folder = trainmod.load(tmp_path / "exported").save(tmp_path / "saved")
    upstream = Upstream(api, folder)
    flat = upstream.module.get_contiguous_parameters(trainable_only=False)
    state = np.concatenate([array.ravel() for array in program.state.values()])
    assert_array_equal(np.sort(flat.numpy()), np.sort(state))
    upstream.module.copy_buffer_to_parameters(flat, trainable_only=False)
    loss = programs.expected(program, program.state, *batch)[0]
    assert_allclose(upstream.step(batch), loss, rtol=1e-3)
    assert_allclose(trainmod.load(folder).execute_forward_backward("forward", batch)[0], loss, 1e-3)


def test_upstream_trains_a_second_method(api, ours):
    upstream = Upstream(api, ours, ".method-1")
    losses = [upstream.step(programs.batch()) for _ in range(2)]
    first = trainmod.load(ours).execute_forward_backward("bias_only", programs.batch())[0]
    assert_allclose(losses[0], first, rtol=1e-6)
    assert losses[1] < losses[0]


@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
def test_a_run_passes_to_upstream_and_back_with_its_optimizer(api, ours, kind):
    batch = programs.batch()
    module = trainmod.load(ours)
    optimizer = getattr(trainmod.optim, kind)(module.named_parameters(), lr=0.05)
    for _ in range(3):
        step(module, optimizer, batch)
    module.save(ours, optimizer=optimizer)
    upstream = Upstream(api, ours)
    upstream.optimizer.set_learning_rate(0.05)  # upstream never takes it from a checkpoint
    for _ in range(3):
        assert_allclose(upstream.step(batch), step(module, optimizer, batch), rtol=1e-5)
    upstream.state.properties["epoch"] = 3
    api.CheckpointState.save_checkpoint(upstream.state, ours / "checkpoint", True)
    resumed = trainmod.load(ours)
    step(resumed, trainmod.optim.from_artifact(resumed, lr=0.05), batch)
    upstream.step(batch)
    assert_same_state(resumed, upstream)
    resumed.save(ours)
    assert api.CheckpointState.load_checkpoint(ours / "checkpoint").properties["epoch"] == 3


def test_upstream_reads_a_checkpoint_with_external_data(api, tmp_path, monkeypatch):
    monkeypatch.setattr(ort_checkpoint, "INLINE_LIMIT", 0)
    program, batch = programs.build(rows=1000), programs.batch(rows=1000)
    program.constants["table"] = program.constants["table"].astype(np.float32)
    training_folder.write(program, tmp_path / "ours")
    assert (tmp_path / "ours" / "checkpoint.data").exists()
    loss = programs.expected(program, program.state, *batch)[0]
    assert_allclose(Upstream(api, tmp_path / "ours").step(batch), loss, rtol=1e-5)


@pytest.fixture(scope="module")
def foreign(api, tmp_path_factory):
    """What generate_artifacts makes of two embeddings, a BatchNorm and a linear layer."""
    from onnxruntime.training import artifacts

    random = np.random.default_rng(0)
    shapes = {"words": (VOCABULARY, WIDTH), "places": (VOCABULARY, WIDTH), "gamma": (WIDTH,)}
    shapes |= {"beta": (WIDTH,), "head": (WIDTH, CLASSES), "mean": (WIDTH,), "var": (WIDTH,)}
    weights = {name: random.random(shape, np.float32) for name, shape in shapes.items()}
    nodes = [
        helper.make_node("Gather", ["words", "ids"], ["word"]),
        helper.make_node("Cast", ["place"], ["place_id"], to=TensorProto.INT64),
        helper.make_node("Gather", ["places", "place_id"], ["position"]),
        helper.make_node("Add", ["word", "position"], ["sum"]),
        helper.make_node(
            "BatchNormalization",
            ["sum", "gamma", "beta", "mean", "var"],
            ["normal", "new_mean", "new_var"],
            training_mode=1,
        ),
        helper.make_node("MatMul", ["normal", "head"], ["logits"]),
    ]
    graph = helper.make_graph(
        nodes,
        "model",
        [
            helper.make_tensor_value_info("ids", TensorProto.INT64, ["n"]),
            helper.make_tensor_value_info("place", TensorProto.INT32, ["n"]),
        ],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["n", CLASSES])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    folder = tmp_path_factory.mktemp("foreign")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("scratch"))  # it leaves a temporary model there
        artifacts.generate_artifacts(
            helper.make_model(graph, opset_imports=[helper.make_opsetid("", 15)], ir_version=8),
            requires_grad=["words", "gamma", "beta", "head"],
            frozen_params=["places", "mean", "var"],
            loss=artifacts.LossType.CrossEntropyLoss,
            optimizer=artifacts.OptimType.AdamW,
            artifact_directory=folder,
            nominal_checkpoint=True,
        )
    return folder


def foreign_batch(size=6):
    random = np.random.default_rng(size)
    ids, places = random.integers(VOCABULARY, size=(2, size))
    return [ids, places.astype(np.int32), random.integers(CLASSES, size=size)]


def test_foreign_artifacts_train_as_they_do_upstream(api, foreign, tmp_path):
    module = trainmod.load(foreign)
    upstream = Upstream(api, module.save(tmp_path / "saved"), evaluates=False)
    optimizer = trainmod.optim.from_artifact(module)
    assert list(module.named_buffers()) == ["mean", "var"]
    for size in (6, 3, 9):
        batch = foreign_batch(size)
        assert_allclose(step(module, optimizer, batch), upstream.step(batch), rtol=1e-5)
    assert_same_state(module, upstream)


@pytest.mark.parametrize("wrong", [-1, VOCABULARY, 2**30, -(2**30)])
@pytest.mark.parametrize("position", range(3))
def test_a_foreign_graph_refuses_an_index_out_of_range(foreign, position, wrong):
    module = trainmod.load(foreign)
    before = {fqn: array.copy() for fqn, array in module.named_buffers().items()}
    batch = foreign_batch()
    batch[position][2] = wrong
    for call in (module.execute_forward_backward, module.evaluate):
        with pytest.raises(InputError, match=f" {wrong}, which is out of range"):
            call("forward", batch)
    for fqn, array in module.named_buffers().items():
        assert_array_equal(array, before[fqn])
    assert np.isfinite(module.execute_forward_backward("forward", foreign_batch())[0])


def edited(foreign, tmp_path, edit, **save_options):
    folder = shutil.copytree(foreign, tmp_path / "edited")
    model = onnx.load(folder / "training_model.onnx")
    edit(model)
    onnx.save(model, folder / "training_model.onnx", **save_options)
    return folder


def test_a_foreign_ignore_index_is_let_through(foreign, tmp_path):
    def ignore(model):
        for node in model.graph.node:
            if node.op_type.startswith("SoftmaxCrossEntropyLoss"):
                node.attribute.append(helper.make_attribute("ignore_index", -100))

    module = trainmod.load(edited(foreign, tmp_path, ignore))
    ids, places, labels = foreign_batch()
    halves = [np.where(np.arange(6) % 2 == half, labels, -100) for half in range(2)]
    losses = [module.execute_forward_backward("forward", (ids, places, y))[0] for y in halves]
    whole = module.execute_forward_backward("forward", (ids, places, labels))[0]
    assert_allclose(np.mean(losses), whole, rtol=1e-5)


@pytest.mark.parametrize(
    ("location", "message"),
    [("absent.bin", "missing"), ("../outside.bin", "outside"), ("link.bin", "outside")],
)
def test_foreign_external_data_must_be_in_its_folder(foreign, tmp_path, location, message):
    def point(model):
        tensor = model.graph.initializer[0]
        tensor.ClearField("raw_data")
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=location)

    folder = edited(foreign, tmp_path, point)
    (tmp_path / "outside.bin").write_bytes(bytes(4))
    os.symlink(tmp_path / "outside.bin", folder / "link.bin")
    with pytest.raises(ArtifactError, match=message):
        trainmod.load(folder)


def test_files_in_the_wrong_role_are_named(foreign, ours):
    def load(checkpoint="checkpoint", training="training_model.onnx", **others):
        files = {role: foreign / name for role, name in others.items()}
        given = (foreign / checkpoint).read_bytes()
        trainmod.load(OrtArtifacts(checkpoint=given, training_model=foreign / training, **files))

    for arguments, message in [
        ({"training": "eval_model.onnx"}, "no gradients"),
        ({"training": "checkpoint"}, "ONNX model"),
        ({"checkpoint": "eval_model.onnx"}, "not an ONNX Runtime training checkpoint"),
        ({"checkpoint": "nominal_checkpoint"}, "nominal"),
        ({"checkpoint": ours / "checkpoint"}, "checkpoint of another model"),
        ({"eval_model": "training_model.onnx"}, "is a training model"),
        ({"eval_model": ours / "eval_model.onnx"}, "not the eval model"),
        ({"eval_model": "."}, "is a folder"),
    ]:
        with pytest.raises(ArtifactError, match=message):
            load(**arguments)


def test_every_truncation_of_a_foreign_checkpoint_is_refused(foreign):
    data = (foreign / "checkpoint").read_bytes()
    for size in range(len(data) - 8):  # the last bytes may be padding
        with pytest.raises(ArtifactError):
            ort_checkpoint.read(Blob(data[:size], "checkpoint"))


@pytest.mark.parametrize("name", ["checkpoint", "training_model.onnx", "eval_model.onnx"])
def test_damage_to_a_foreign_file_never_escapes_our_readers(foreign, name):
    files = {file.name: file.read_bytes() for file in foreign.iterdir()}

    @settings(max_examples=200, derandomize=True, deadline=None, database=None)
    @given(st.randoms(use_true_random=True), st.binary(min_size=1, max_size=4))
    def check(random, new):
        data, start = files[name], random.randrange(len(files[name]))
        try:
            training_folder.read(
                files | {name: data[:start] + new + data[start + len(new) :]},
                read_foreign=foreign_program,
            )
        except ArtifactError as error:
            assert "the " in str(error)

    check()


@pytest.mark.parametrize("name", ["training_model.onnx", "eval_model.onnx"])
def test_a_damaged_foreign_file_gives_an_error_or_a_result(foreign, tmp_path, name):
    folder = shutil.copytree(foreign, tmp_path / "damaged")
    data, random, refused = (foreign / name).read_bytes(), np.random.default_rng(0), 0
    for at, flip in random.integers((0, 1), (len(data), 256), (20, 2)):
        (folder / name).write_bytes(data[:at] + bytes([data[at] ^ flip]) + data[at + 1 :])
        try:
            module = trainmod.load(folder, threads=1)
            module.execute_forward_backward("forward", foreign_batch())
            module.evaluate("forward", foreign_batch())
        except trainmod.TrainmodError:
            refused += 1
    assert refused


@pytest.mark.parametrize("given", ["folder", "files"])
def test_a_foreign_graph_that_crashes_the_runtime_is_refused(foreign, tmp_path, given):
    def divide_by_zero(model):
        """The runtime's integer division is the processor's, which traps."""
        next(node for node in model.graph.node if "place_id" in node.output).output[0] = "whole"
        model.graph.node.append(helper.make_node("Sub", ["whole", "whole"], ["zero"]))
        model.graph.node.append(helper.make_node("Div", ["whole", "zero"], ["place_id"]))

    source = folder = edited(foreign, tmp_path, divide_by_zero)
    if given == "files":
        source = OrtArtifacts(
            checkpoint=folder / "checkpoint", training_model=folder / "training_model.onnx"
        )
    module = trainmod.load(source)
    shutil.rmtree(folder)
    with pytest.raises(ArtifactError, match="crashed the runtime"):
        module.execute_forward_backward("forward", foreign_batch())


def test_a_foreign_graph_that_is_newer_than_the_runtime_says_so(foreign, tmp_path):
    def renumber(model):
        next(entry for entry in model.opset_import if not entry.domain).version = 99

    with pytest.raises(ArtifactError, match=r"ONNX Runtime [\d.]+\S* is too old"):
        trainmod.load(edited(foreign, tmp_path, renumber))


def test_seizureguard_trains_and_gives_its_logits(api, shared, tmp_path):
    folder = shared / "data" / "seizureguard"
    module, upstream = trainmod.load(folder), Upstream(api, folder)
    optimizer = trainmod.optim.from_artifact(module)
    x = np.random.default_rng(0).normal(size=(3, 18, 1024)).astype(np.float32)
    for _ in range(2):
        batch = (x, np.array([0, 1, 1]))
        assert_allclose(step(module, optimizer, batch), upstream.step(batch), rtol=1e-4)
    with pytest.raises(InputError, match="one is 1000000000000"):
        module.execute_forward_backward("forward", (x, [0, 1, 10**12]))
    with pytest.raises(InputError, match="'output'"):
        module.predict("forward", (x,), outputs=["logits"])
    path = module.export_inference(tmp_path / "deployed.onnx", ["output"])
    onnx.checker.check_model(path)
    logits = runtime.package().InferenceSession(path).run(None, {"input": x[:2]})
    assert_allclose(logits, module.predict("forward", (x[:2],), outputs=["output"]), rtol=1e-4)


def test_the_seed_drives_a_foreign_graphs_dropout(foreign, tmp_path):
    def drop(model):
        graph = model.graph
        graph.initializer.append(numpy_helper.from_array(np.array(0.5, np.float32), "ratio"))
        graph.initializer.append(numpy_helper.from_array(np.array(True), "dropping"))
        next(node for node in graph.node if "word" in node.output).output[0] = "whole"
        graph.node.append(helper.make_node("Dropout", ["whole", "ratio", "dropping"], ["word"]))

    def losses(seed):
        module = trainmod.load(folder, seed=seed)
        return [module.execute_forward_backward("forward", foreign_batch())[0] for _ in range(2)]

    folder = edited(foreign, tmp_path, drop)
    assert losses(1) == losses(1)
    assert len({float(loss) for loss in losses(1) + losses(2)}) == 4
