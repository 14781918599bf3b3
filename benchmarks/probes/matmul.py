"""The best that a library does on a large float32 matrix product."""

from __future__ import annotations

import functools
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import numpy as np

from benchmarks import THREADS
from benchmarks.contenders import forbid_torch
from benchmarks.timing import median_seconds

SIZE = 1024
_PRODUCTS_A_TURN = 4


def export_xnnpack(path: str) -> None:
    import torch
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    layer = torch.nn.Linear(SIZE, SIZE, bias=False).eval()
    program = torch.export.export(layer, (torch.randn(SIZE, SIZE),))
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    Path(path).write_bytes(edge.to_executorch().buffer)


def _torch(matrix: np.ndarray) -> tuple[str, Callable[[], object]]:
    import torch

    torch.set_num_threads(THREADS)
    left, right, out = (torch.from_numpy(matrix).clone() for _ in range(3))
    return torch.__version__, functools.partial(torch.mm, left, right, out=out)


def _xnnpack(matrix: np.ndarray, path: str) -> tuple[str, Callable[[], object]]:
    import torch

    # isort: split
    from executorch.extension.pybindings import _portable_lib as runtime

    runtime._unsafe_reset_threadpool(THREADS)
    module, inputs = runtime._load_for_executorch(path), (torch.from_numpy(matrix),)
    run = functools.partial(module.run_method, "forward", inputs, clone_outputs=False)
    return metadata.version("executorch"), run


def _onnxruntime(matrix: np.ndarray) -> tuple[str, Callable[[], object]]:
    forbid_torch()
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, matrix.shape) for name in "xy")
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    graph = helper.make_graph([node], "matmul", [x], [y], [numpy_helper.from_array(matrix, "w")])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return onnxruntime.__version__, functools.partial(session.run, None, {"x": matrix})


class Product:
    def __init__(self, library: str, path: str) -> None:
        matrix = np.random.default_rng(0).standard_normal((SIZE, SIZE), np.float32)
        if library == "torch":
            self._version, self._multiply = _torch(matrix)
        elif library == "xnnpack":
            self._version, self._multiply = _xnnpack(matrix, path)
        else:
            self._version, self._multiply = _onnxruntime(matrix)

    def version(self) -> str:
        return self._version

    def gflops(self) -> float:
        """The best of a few products."""
        best = min(median_seconds(self._multiply, 0) for _ in range(_PRODUCTS_A_TURN))
        return 2 * SIZE**3 / best / 1e9
