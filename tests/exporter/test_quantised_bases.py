"""A base that came quantised, or in 16 bits, stays small and gives PyTorch's gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trainmod
from tests.exporter.agreement import export
from trainmod.backends.table import backend_named
from trainmod.compiler import compile_program
from trainmod.frontends.torch.front_end import TorchFrontEnd
from trainmod.ir import primitives as prims

WIDTH = 256
LEVELS = torch.linspace(-1, 1, 16) ** 3


class ByHand(nn.Module):
    """A linear layer whose weight is `formula(self)`."""

    def __init__(self, formula):
        super().__init__()
        self.formula = formula
        tensors = {
            "bytes": torch.randint(-128, 128, (WIDTH, WIDTH), dtype=torch.int8),
            "unsigned": torch.randint(256, (WIDTH, WIDTH), dtype=torch.uint8),
            "pairs": torch.randint(256, (WIDTH, WIDTH // 2), dtype=torch.uint8),
            "words": torch.randint(2**31, (WIDTH // 8, WIDTH), dtype=torch.int32),
            "rows": torch.rand(WIDTH, 1) / 1000,
            "groups": torch.rand(WIDTH, WIDTH // 32, 1) / 100,
            "zeros": torch.randint(16, (WIDTH, WIDTH // 32, 1), dtype=torch.uint8),
            "levels": LEVELS,
        }
        for name, x in tensors.items():
            self.register_buffer(name, x)

    def nibbles(self):
        return torch.stack([self.pairs & 15, self.pairs >> 4], -1).view(WIDTH, -1, 32)

    def forward(self, x):
        return F.linear(x, self.formula(self))


def gptq(m):
    codes = (m.words[:, None] >> torch.arange(0, 32, 4, dtype=torch.int32)[:, None]) & 15
    group = torch.arange(WIDTH) // 32
    return ((codes.reshape(WIDTH, WIDTH) - m.zeros[..., 0].T[group]) * m.groups[..., 0].T[group]).T


def halves(m):
    return (torch.cat([m.pairs // 16, m.pairs % 16], 1).to(torch.int8) - 8) * m.rows * 8


# A formula, and the bits that an entry may take with its scales.
BY_HAND = {
    "a scale a row": (lambda m: m.bytes * m.rows, 8.2),
    "a scale a column": (lambda m: m.bytes.float() * m.rows.T, 8.2),
    "one scale": (lambda m: m.bytes.to(torch.float32) / 2000, 8.2),
    "unsigned": (lambda m: m.rows * (m.unsigned.float() - 128), 8.2),
    "zero points": (lambda m: (m.unsigned.float() - m.zeros[:, 0]) * m.rows, 8.3),
    "bytes in groups": (lambda m: (m.bytes.view(WIDTH, -1, 32) * m.groups / 9).flatten(1), 9),
    "nibbles": (lambda m: ((m.nibbles().float() - 8) * m.groups).flatten(1), 6),
    "signed nibbles": (lambda m: ((m.nibbles().to(torch.int8) - 8) * m.groups).flatten(1), 5),
    "nibbles in halves": (halves, 4.2),
    "a table of levels": (lambda m: (m.levels[m.nibbles().long()] * m.groups).flatten(1), 5),
    "words": (gptq, 6),
}


def torchao(kind, dtype=torch.float32):
    q = pytest.importorskip("torchao.quantization")
    layer = nn.Linear(WIDTH, WIDTH, bias=False, dtype=dtype).requires_grad_(False)
    groups = q.granularity.PerGroup(32)
    if kind == "nf4":
        layer.weight = nn.Parameter(q.to_nf4(layer.weight.data), requires_grad=False)
    elif kind == "packed int4":
        from torchao.prototype.quantization.int4.int4_opaque_tensor import Int4OpaqueTensor

        weight = Int4OpaqueTensor.from_hp(layer.weight.data, [1, 32])
        layer.weight = nn.Parameter(weight, requires_grad=False)
    else:
        configurations = {
            "int8": q.Int8WeightOnlyConfig(),
            "int4": q.IntxWeightOnlyConfig(torch.int4, groups, q.MappingType.ASYMMETRIC),
            "dynamic": q.Int8DynamicActivationInt8WeightConfig(),
        }
        q.quantize_(layer, configurations[kind])
    return layer


class Adapted(nn.Module):
    def __init__(self, bases, dtype=torch.float32):
        super().__init__()
        self.bases = nn.ModuleList(bases)
        self.shift = nn.Parameter(torch.zeros(WIDTH, dtype=dtype))

    def forward(self, x):
        x = x.to(self.shift.dtype) + self.shift
        return sum(base(x).float().square().mean() for base in self.bases)


def example():
    return (torch.randn(12, WIDTH),)


def bits_held(model):
    """The bits that each entry of a base takes, as the compiler hands it to a lowering."""
    traced = TorchFrontEnd(model, example_inputs=example()).trace()
    graphs = compile_program(traced, backend_named("onnxruntime")).methods["forward"]
    values = [*graphs.training, *graphs.evaluation]
    assert all(x["array"].size < 1000 for x in values if x.op is prims.CONSTANT)
    (matrix,) = {x["matrix"] for x in values if x.op is prims.STORED}
    return 8 * matrix.nbytes / WIDTH**2


@pytest.mark.parametrize("name", BY_HAND)
def test_a_formula_becomes_one_stored_matrix(name):
    formula, bits = BY_HAND[name]
    assert bits_held(Adapted([ByHand(formula)])) <= bits


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_stay_16_bits(dtype, tmp_path):
    layer = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
    layer.weight[:2] *= torch.tensor([[1e-6], [0]])
    model = Adapted([layer.to(dtype)], dtype)
    assert bits_held(model) < 16.2
    export(model, example(), tmp_path)


@pytest.mark.thorough
def test_formulas_are_verified(backend, tmp_path):
    model = Adapted([ByHand(formula) for formula, _ in BY_HAND.values()])
    export(model, example(), tmp_path, backend)


@pytest.mark.thorough
def test_torchao_weights_stay_small_and_in_the_model(backend, tmp_path):
    dtype = torch.bfloat16 if backend == "onnxruntime-training" else torch.float32
    bits = {"int8": 8.2, "int4": 6, "packed int4": 6, "nf4": 4.5}
    layers = {kind: torchao(kind, dtype) for kind in bits}
    weights = [layer.weight for layer in layers.values()]
    for kind, layer in layers.items():
        assert bits_held(Adapted([layer], dtype)) <= bits[kind], kind
    model, batch = Adapted(layers.values(), dtype), example()
    with trainmod.load(export(model, batch, tmp_path, backend)) as module:
        (loss,) = module.execute_forward_backward("forward", batch)
    assert all(layer.weight is x for layer, x in zip(layers.values(), weights, strict=True))
    with torch.no_grad():
        assert loss == pytest.approx(
            float(model(*batch)), rel=1e-5 if dtype == torch.float32 else 1e-2
        )


@pytest.mark.thorough
def test_torchao_with_rounded_activations_is_refused(tmp_path):
    with pytest.raises(trainmod.ExportError, match=r"'bases.0.weight'.*weight-only"):
        export(Adapted([torchao("dynamic")]), example(), tmp_path)
