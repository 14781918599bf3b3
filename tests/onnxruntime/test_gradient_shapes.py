"""Graphs of generate_artifacts whose declared shapes mislead its gradients, against PyTorch."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnx import helper, numpy_helper

import trainmod
from tests.onnxruntime import programs

torch = pytest.importorskip("torch")

# Each takes `x` of shape [batch, tokens, 4] and `p`, whose first two sizes are declared as symbols.
COMBINATIONS = {
    "Add": lambda x, p: x + p,
    "Sub": lambda x, p: x - p,
    "Mul": lambda x, p: x * p,
    "Div": lambda x, p: x / p,
    "Where": lambda x, p: torch.where(x > 1, x, p),
    "MatMul": lambda x, p: x @ p.transpose(1, 2),
}
RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "words": RANDOM.uniform(0.5, 1.5, (9, 4)).astype(np.float32),
    "places": RANDOM.uniform(0.5, 1.5, (6, 4)).astype(np.float32),
}


def generate(folder, operators, *, opset=14, named=True, declared=None, scalar_loss=True):
    """Artifacts whose loss sums the squares of each operator's result."""
    nodes = []

    def op(kind, *inputs, output=None, **attributes):
        output = output or f"t{len(nodes)}"
        name = f"/node{len(nodes)}" if named else None
        nodes.append(helper.make_node(kind, inputs, [output], name, **attributes))
        return output

    x = op("Gather", "words", "ids")
    p = op("Tanh", op("Gather", "places", "positions", output="rows"), output="p")
    loss = None
    for kind in operators:
        if kind == "Where":
            y = op(kind, op("Greater", x, "one"), x, p)
        else:
            y = op(kind, x, op("Transpose", p, perm=[0, 2, 1]) if kind == "MatMul" else p)
        squares = op("Mul", y, y)
        term = op("ReduceMean", squares, keepdims=0) if scalar_loss else op("Relu", squares)
        loss = op("Add", loss, term) if loss else term
    info = helper.make_tensor_value_info
    graph = helper.make_graph(
        nodes,
        "model",
        [info("ids", 7, ["batch", "tokens"]), info("positions", 7, ["rows", "columns"])],
        [info(loss, 1, [] if scalar_loss else ["batch", "tokens", 4])],
        [numpy_helper.from_array(a, n) for n, a in (WEIGHTS | {"one": np.float32(1)}).items()],
        value_info=[info(name, 1, shape) for name, shape in (declared or {}).items()],
    )
    return write_artifacts(folder, graph, list(WEIGHTS), opset)


def write_artifacts(folder, graph, trained, opset=14):
    programs.training_api()
    from onnxruntime.training import artifacts

    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)  # it leaves a temporary model there
        artifacts.generate_artifacts(model, requires_grad=trained, artifact_directory=folder)
    return folder


def batch(ids_shape, positions_shape):
    random = np.random.default_rng(1)
    return random.integers(9, size=ids_shape), random.integers(6, size=positions_shape)


def assert_true_gradients(module, operators, inputs, scale=1):
    weights = {name: torch.tensor(array, requires_grad=True) for name, array in WEIGHTS.items()}
    x, p = weights["words"][inputs[0]], weights["places"][inputs[1]].tanh()
    (scale * sum(COMBINATIONS[kind](x, p).square().mean() for kind in operators)).backward()
    module.execute_forward_backward("forward", inputs)
    for name, gradient in module.named_gradients().items():
        assert_allclose(gradient, weights[name].grad, rtol=1e-4, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"named": False},
        {"opset": 12},
        {"declared": {"rows": [1, "columns", 4], "p": [1, "columns", 4]}},
    ],
    ids=str,
)
def test_a_broadcast_that_the_declared_shapes_hide_gets_its_true_gradient(tmp_path, options):
    operators = ["Add", "Mul", "MatMul"] if "declared" in options else COMBINATIONS
    module = trainmod.load(generate(tmp_path, operators, **options), threads=1)
    for shapes in [((3, 5), (1, 5)), ((3, 5), (3, 5)), ((3, 5), (3, 1)), ((1, 5), (3, 1))]:
        assert_true_gradients(module, operators, batch(*shapes))
    saved = trainmod.load(module.save(tmp_path / "saved"), threads=1)
    assert_true_gradients(saved, operators, batch((3, 5), (1, 5)))


def test_a_loss_of_several_values_gives_the_gradient_of_their_sum(tmp_path):
    module = trainmod.load(generate(tmp_path, ["Add"], scalar_loss=False), threads=1)
    assert_true_gradients(module, ["Add"], batch((3, 5), (3, 5)), scale=3 * 5 * 4)


@pytest.mark.parametrize("renamed", ["nodes", "nodes and tensors"])
def test_a_gradient_that_cannot_be_mended_is_refused(tmp_path, renamed):
    file = generate(tmp_path, ["Add"]) / "training_model.onnx"
    model = onnx.load(file)
    for node in model.graph.node:
        node.name = ""
        for names in (node.input, node.output) if "tensors" in renamed else ():
            names[:] = [{"p_grad": "a", "rows_grad": "b"}.get(name, name) for name in names]
    onnx.save(model, file)
    module = trainmod.load(tmp_path, threads=1)
    assert_true_gradients(module, ["Add"], batch((3, 5), (3, 5)))
    with pytest.raises(trainmod.ArtifactError, match="does not have the shape"):
        module.execute_forward_backward("forward", batch((3, 5), (1, 5)))


F = torch.nn.functional
POOLS = [
    ("MaxPool", {}, lambda x: F.max_pool2d(x, 3, 2)),
    ("MaxPool", {"pads": [1] * 4}, lambda x: F.max_pool2d(x, 3, 2, 1)),
    ("AveragePool", {}, lambda x: F.avg_pool2d(x, 3, 2)),
    ("AveragePool", {"ceil_mode": 1}, lambda x: F.avg_pool2d(x, 3, 2, ceil_mode=True)),
    ("AveragePool", {"pads": [1] * 4}, lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)),
    ("AveragePool", {"pads": [1] * 4, "count_include_pad": 1}, lambda x: F.avg_pool2d(x, 3, 2, 1)),
    (
        "AveragePool",
        {"auto_pad": "SAME_UPPER", "count_include_pad": 1},
        lambda x: F.avg_pool2d(F.pad(x, (x.shape[3] % 2, 1, x.shape[2] % 2, 1)), 3, 2),
    ),
]


@pytest.mark.parametrize("declared", [["batch", 2, "height", "width"], [1, 2, 6, 7]], ids=str)
def test_pooling_gets_its_true_gradient_at_any_size(tmp_path, declared):
    node, info = helper.make_node, helper.make_tensor_value_info
    pools = list(POOLS)
    if "height" not in declared:  # generate_artifacts refuses this one otherwise
        pools.append(("GlobalAveragePool", {}, lambda x: x.mean((2, 3))))
    nodes, scales = [], {}
    for n, (kind, attributes, _) in enumerate(pools):
        window = {} if "Global" in kind else {"kernel_shape": [3, 3], "strides": [2, 2]}
        scales[f"w{n}"] = RANDOM.uniform(0.5, 1.5, (2, 1, 1)).astype(np.float32)
        nodes += [
            node("Mul", ["x", f"w{n}"], [f"x{n}"]),
            node(kind, [f"x{n}"], [f"y{n}"], **window, **attributes),
            node("Mul", [f"y{n}", f"y{n}"], [f"square{n}"]),
            node("ReduceMean", [f"square{n}"], [f"mean{n}"], keepdims=0),
            node("Add", [f"mean{n}", f"sum{n - 1}" if n else "zero"], [f"sum{n}"]),
        ]
    graph = helper.make_graph(
        nodes,
        "model",
        [info("x", 1, ["batch", 2, "height", "width"])],
        [info(nodes[-1].output[0], 1, [])],
        [numpy_helper.from_array(a, n) for n, a in (scales | {"zero": np.float32(0)}).items()],
        value_info=[info(f"x{n}", 1, declared) for n in range(len(pools))],
    )
    module = trainmod.load(write_artifacts(tmp_path, graph, list(scales)), threads=1)
    for shape in [(1, 2, 6, 7), (3, 2, 9, 8)]:
        x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        module.execute_forward_backward("forward", (x,))
        for n, (*_, pool) in enumerate(pools):
            scale = torch.tensor(scales[f"w{n}"], requires_grad=True)
            pool(torch.tensor(x) * scale).square().mean().backward()
            gradient = module.named_gradients()[f"w{n}"]
            assert_allclose(gradient, scale.grad, rtol=1e-4, err_msg=str(pools[n][:2]))
