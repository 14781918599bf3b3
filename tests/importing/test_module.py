"""The module that `from_onnx` returns: its inputs, outputs, weights and modes."""

import copy
import inspect
import pickle

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import trainmod
from tests.importing.support import WithLoss, assert_close, export_with_loss, parse, reference

TWO_LAYERS = """g (float[n, 3] x, float[n, 2] target) => (float[] loss, float[] y) {
    hidden = Gemm<transB = 1>(x, "fc.weight", "fc.bias")
    active = Relu(hidden)
    ["/head/head.0/MatMul"] y = MatMul(active, "onnx::MatMul_7")
    error = Sub(y, target)
    squares = Pow(error, two)
    loss = ReduceMean<keepdims = 0>(squares)
}"""


def two_layers():
    shapes = {"fc.weight": (4, 3), "fc.bias": (4,), "onnx::MatMul_7": (4, 2)}
    return parse(TWO_LAYERS, two=np.float32([2]), **shapes)


def read(model, **options):
    return trainmod.from_onnx(model.SerializeToString(), **options)


@pytest.fixture
def batch():
    torch.manual_seed(0)
    return torch.randn(5, 3), torch.randn(5, 2)


def test_inputs_go_by_position_or_by_name(batch):
    module, (x, target) = read(two_layers()), batch
    expected = reference(two_layers(), x, target)
    assert list(inspect.signature(module.forward).parameters) == ["x", "target"]
    assert_close(module(x, target), expected)
    assert_close(module(target=target, x=x), expected)
    assert_close(module(x.double().numpy(), target=target.tolist()), expected)


def test_a_name_that_is_no_identifier_works_in_both_forms():
    model = parse('g (float[n, 3] "input.1") => (float[] y) { y = MatMul("input.1", w) }', w=(3, 2))
    module, x = read(model), torch.randn(2, 3)
    assert_close(module(**{"input.1": x}), reference(model, x))
    assert_close(module(input_1=x), reference(model, x))


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda m, x, t: m(x), "'target' is missing"),
        (lambda m, x, t: m(x, t, t), "too many"),
        (lambda m, x, t: m(x, label=t), "no input 'label'"),
        (lambda m, x, t: m(x, t, x=x), "twice"),
        (lambda m, x, t: m(x[0], t), "must have 2 axes"),
        (lambda m, x, t: m("x", t), "must be a tensor"),
        (lambda m, x, t: m(t, t), "node 'hidden' fails"),
    ],
)
def test_a_wrong_call_is_explained(call, text, batch):
    with pytest.raises(trainmod.InputError, match=text):
        call(read(two_layers()), *batch)


def test_outputs_may_be_inner_tensors(batch):
    module = read(two_layers(), outputs=["active"])
    assert list(dict(module.named_parameters())) == ["fc.weight", "fc.bias"]
    assert_close(module(batch[0]), [module.fc(batch[0]).relu()])
    assert_close(module(*batch), [module.fc(batch[0]).relu()])
    with pytest.raises(trainmod.InputError, match="Did you mean 'active'"):
        read(two_layers(), outputs=["activ"])


def test_weights_are_named_parameters_in_linear_layers():
    module = read(two_layers())
    shapes = {name: tuple(x.shape) for name, x in module.named_parameters()}
    assert shapes == {"fc.weight": (4, 3), "fc.bias": (4,), "head.0.weight": (2, 4)}
    assert type(module.fc) is type(module.get_submodule("head.0")) is nn.Linear


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a", "a.b"], ["a", "a_1.b"]),
        (["training", "forward.weight"], ["training_", "forward_.weight"]),
        (["net/dense/BiasAdd/ReadVariableOp:0", "w 1"], ["w_1", "net.dense.bias"]),
    ],
)
def test_awkward_names_are_made_fit(names, expected):
    text = 'g (float[2] x) => (float[] y) {{ h = Add(x, "{}") y = Mul(h, "{}") }}'.format(*names)
    module = read(parse(text, **dict.fromkeys(names, (2,))))
    assert sorted(dict(module.named_parameters())) == sorted(expected)


def test_constants_that_are_not_weights_are_not_trained():
    text = """g (float[1, 1, 2, 2] x) => (float[] y) {
        big = Resize(x, , scales)
        shifted = Add(big, epsilon)
        clipped = Clip(shifted, low)
        masked = Add(clipped, mask)
        y = Mul(masked, gain)
    }"""
    constants = {"scales": np.float32([1, 1, 2, 1]), "mask": np.float32([0, -np.inf])}
    model = parse(text, epsilon=np.float32(1e-5), low=np.float32(0), gain=(2,), **constants)
    assert list(dict(read(model).named_parameters())) == ["gain"]


def test_equal_weights_that_pytorch_stored_once_are_separate_again():
    text = """g (float[2] x) => (float[] y) {
        "second.weight" = Identity("first.weight")
        y = Sum(x, "first.weight", "second.weight")
    }"""
    module = read(parse(text, producer="pytorch", **{"first.weight": (2,)}))
    assert module.first.weight.data_ptr() != module.second.weight.data_ptr()


def test_what_pytorch_noted_as_a_buffer_is_not_trained():
    text = "g (float[2] x) => (float[] y) { y = Sum(x, mean, shift) }"
    model = parse(text, producer="pytorch", mean=(2,), shift=(2,))
    model.graph.metadata_props.add(
        key="pkg.torch.export.ExportedProgram.graph_signature",
        value="p_shift: PARAMETER target='shift'\nb_mean: BUFFER target='mean' persistent=True",
    )
    assert list(dict(read(model).named_parameters())) == ["shift"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_weights_of_its_own(duplicate, batch):
    module = read(two_layers())
    twin = duplicate(module)
    nn.init.zeros_(module.fc.weight)
    assert_close(twin(*batch), reference(two_layers(), *batch))
    assert twin.double()(*batch)[0].dtype == torch.float64


def test_a_replaced_layer_is_the_one_that_runs(batch):
    module = read(two_layers(), outputs="hidden")
    module.fc = nn.Sequential(module.fc, nn.Tanh())
    assert_close(module(batch[0]), [module.fc(batch[0])])


@pytest.mark.slow
def test_peft_adds_adapters(batch, tmp_path):
    import peft

    module = read(two_layers())
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["fc"]), module)
    with trainmod.load(trainmod.export(module, batch, tmp_path / "model.onnx")) as loaded:
        assert all("lora_" in name for name in loaded.named_parameters())
        assert [spec.name for spec in loaded.signature().inputs] == ["x", "target"]


def test_half_precision_weights_are_widened():
    text = """g (float[n, 3] x) => (float[] y) {
        narrow = Cast<to = 10>(x)
        product = MatMul(narrow, w)
        y = Cast<to = 1>(product)
    }"""
    module, x = read(parse(text, w=np.float16([[1], [2], [3]]))), torch.randn(2, 3)
    assert module.w.dtype == torch.float32
    assert_close(module(x), [x @ module.w], tolerance=1e-6)


def regularised(is_training):
    text = f"""g (float[n, 2] x) => (float[] normal, float[] dropped) {{
        normal{", m, v" * is_training} = BatchNormalization<training_mode = {is_training:d}>(
            x, gain, bias, mean, variance)
        dropped = Dropout(x, ratio, switch)
    }}"""
    constants = {"ratio": np.float32(0.5), "switch": np.array(is_training)}
    return parse(text, gain=(2,), bias=(2,), mean=(2,), variance=np.float32([1, 2]), **constants)


def test_an_inference_model_is_the_same_in_both_modes():
    module, x = read(regularised(False)), torch.randn(50, 2)
    for is_training in (True, False):
        assert_close(module.train(is_training)(x), reference(regularised(False), x))


def test_a_training_model_drops_and_keeps_statistics_only_in_training_mode():
    module, x = read(regularised(True)), torch.randn(50, 2)
    assert_close(module.eval()(x), reference(regularised(False), x))
    before = module.mean.clone()
    normal, dropped = module.train()(x)
    assert_close(normal, reference(regularised(True), x)[:1])
    assert_close(module.mean, [0.9 * before + 0.1 * x.mean(0)])
    assert set((dropped / x).flatten().tolist()) == {0, 2}


def test_statistics_are_exported_as_buffers(tmp_path):
    module = read(regularised(True))
    before = module.mean.clone()
    path = export_with_loss(module, [torch.randn(6, 2)], tmp_path, "onnxruntime")
    with trainmod.load(path) as loaded:
        assert set(loaded.named_buffers()) == {"bodies.0.mean", "bodies.0.variance"}
    assert torch.equal(module.mean, before)


def test_a_gradient_passes_through_a_quantised_product():
    text = """g (float[n, 4] x) => (float[] y) {
        shifted = Add(x, bias)
        q, scale, zero = DynamicQuantizeLinear(shifted)
        sums = MatMulInteger(q, levels)
        wide = Cast<to = 1>(sums)
        both = Mul(scale, step)
        y = Mul(wide, both)
    }"""
    levels = np.arange(-6, 6, dtype=np.int8).reshape(4, 3)
    module = read(parse(text, bias=(4,), levels=levels, step=np.float32(0.1)))
    torch.manual_seed(0)
    module(torch.randn(5, 4)).sum().backward()
    assert module.levels.dtype == torch.int8
    assert_close(module.bias.grad, [5 * 0.1 * levels.sum(1)])


def test_the_branch_that_is_not_taken_gives_no_nan(tmp_path):
    text = """g (float[1] x) => (float[] y) {
        h = Mul(x, w)
        positive = Greater(h, zero)
        y = If(positive) <
            then_branch = a () => (float[] root) { root = Sqrt(h) },
            else_branch = b () => (float[] same) { same = Identity(h) }>
    }"""
    module = read(parse(text, w=np.float32([2]), zero=np.float32(0)))
    with trainmod.load(
        export_with_loss(module, [torch.ones(1)], tmp_path, "onnxruntime")
    ) as loaded:
        loaded.execute_forward_backward("forward", [-torch.ones(1)])
        WithLoss(module)(-torch.ones(1))[0].backward()
        assert_close(loaded.named_gradients()["bodies.0.w"], [module.w.grad])


@pytest.mark.parametrize("by_links", [False, True])
def test_external_data_is_read(by_links, batch, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(two_layers(), path, save_as_external_data=True, location="data", size_threshold=0)
    if by_links:  # as in the Hugging Face cache
        (tmp_path / "blobs").mkdir()
        for number, file in enumerate([path, tmp_path / "data"]):
            file.symlink_to(file.rename(tmp_path / "blobs" / str(number)))
    assert_close(trainmod.from_onnx(path)(*batch), reference(two_layers(), *batch))
    with pytest.raises(trainmod.ArtifactError, match="Load it from its path"):
        trainmod.from_onnx(path.read_bytes())
    (tmp_path / "data").unlink()
    with pytest.raises(trainmod.ArtifactError, match="missing"):
        trainmod.from_onnx(path)
