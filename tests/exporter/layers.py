"""The torch.nn layers that are tested on every backend. docs/operators.md's table is made from it.

    python -m tests.exporter.layers    rewrites that table

A row is the text that builds a layer, and what it is called on. Sizes given as letters are the ones
that vary in the row's dynamic export.
"""

import math
import re
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

from tests.support import ROOT

PAGE = ROOT / "docs" / "operators.md"


@dataclass(frozen=True)
class Floats:
    """An input that gets a gradient. `then` maps it into the layer's domain."""

    shape: tuple
    then: object = None

    def draw(self, shape):
        return torch.randn(shape)


@dataclass(frozen=True)
class Data:
    """An input that gets none."""

    shape: tuple
    draw: object


def x(*shape, then=None):
    return Floats(shape, then)


def ids(count, *shape):
    return Data(shape, lambda sizes: torch.randint(count, sizes))


def some_ignored(count, *shape):
    def draw(sizes):
        labels = torch.randint(count, sizes)
        labels.view(-1)[1::3] = -100
        return labels

    return Data(shape, draw)


def probabilities(*shape):
    return Data(shape, lambda sizes: torch.randn(sizes).softmax(1))


def signs(*shape):
    return Data(shape, lambda sizes: torch.randn(sizes).sign())


def mask(*shape):
    """True where attention is barred, which is never at the first key."""
    return Data(shape, lambda sizes: (torch.rand(sizes) < 0.4) & (torch.arange(sizes[-1]) > 0))


def log_probabilities(*shape):
    return x(*shape, then=lambda scores: scores.log_softmax(-1))


class Row:
    def __init__(self, layer, *args, **keywords):
        self.layer, self.args, self.keywords = layer, args, keywords

    @property
    def inputs(self):
        given = (*self.args, *self.keywords.values())
        return [spec for spec in given if isinstance(spec, Floats | Data)]

    def build(self):
        return eval(self.layer, NAMES)


class Unpooled(nn.Module):
    def __init__(self, pool, unpool):
        super().__init__()
        self.pool, self.unpool = pool, unpool

    def forward(self, image):
        return self.unpool(*self.pool(image), output_size=image.shape)


class WithState(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, steps, *state):
        return self.layer(steps, state if len(state) > 1 else state[0])


def frozen(layer):
    return layer.requires_grad_(False)


def weights(count):
    return torch.linspace(0.5, 2, count)


NAMES = {
    **vars(nn),
    **{f.__name__: f for f in (Unpooled, WithState, frozen, weights)},
    **{n: getattr(parametrizations, n) for n in ("weight_norm", "spectral_norm")},
    **{n: getattr(F, n) for n in ("interpolate", "grid_sample", "scaled_dot_product_attention")},
    **{"gumbel_softmax": F.gumbel_softmax, "normalize": F.normalize, "inf": math.inf},
}

B, L, H, W = "batch", "length", "height", "width"
VECTORS, SEQUENCE, TOKENS = x(B, 4), x(B, 4, L), x(B, L, 4)
IMAGE, VOLUME = x(B, 4, H, W), x(B, 2, 4, 5, 6)
FIXED_IMAGE, STEPS = x(B, 4, 6, 8), x(3, B, 4)
WIDE = x(B, 6, then=lambda values: 3 * values)
LENGTHS = Data((B,), lambda sizes: torch.randint(5, 7, sizes))
LABEL_COUNTS = Data((B,), lambda sizes: torch.randint(4, sizes))
LABELS = Data((B, 3), lambda sizes: torch.randint(1, 4, sizes))
OFFSETS = Data((B,), lambda sizes: torch.arange(sizes[0]) * 3 // 4 * 2)
SETS = Data((B, 4), lambda sizes: torch.rand(sizes).argsort(1) - 1)

FAMILIES = {
    "Linear": [
        Row("Linear(4, 3)", VECTORS),
        Row("Linear(4, 3, bias=False)", TOKENS),
        Row("Bilinear(4, 6, 3)", VECTORS, WIDE),
        Row("weight_norm(Linear(4, 3))", VECTORS),
        Row("spectral_norm(Linear(4, 3))", VECTORS),
        Row("Flatten()", IMAGE),
        Row("Unflatten(1, (2, 2))", SEQUENCE),
    ],
    "Convolution": [
        Row("Conv1d(4, 3, 3)", SEQUENCE),
        Row("Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2)", SEQUENCE),
        Row("Conv1d(4, 3, 4, padding='same')", SEQUENCE),
        Row("Conv2d(4, 3, 1, bias=False)", IMAGE),
        Row("Conv2d(4, 3, 3, padding=1)", IMAGE),
        Row("Conv2d(4, 3, (3, 2), stride=(2, 3), padding=(1, 0))", IMAGE),
        Row("Conv2d(4, 6, 3, dilation=2, padding='same', groups=2)", IMAGE),
        Row("Conv2d(4, 8, 3, stride=2, padding=1, groups=4)", IMAGE),
        Row("frozen(Conv2d(4, 3, 3, stride=2, padding=1))", IMAGE),
        Row("frozen(Conv2d(4, 4, 3, padding=1, groups=4))", IMAGE),
        Row("Conv3d(2, 4, (2, 3, 3), stride=(1, 2, 1), padding=1, groups=2)", VOLUME),
    ],
    "Padded convolution": [
        Row("Conv1d(4, 3, 3, padding=2, padding_mode='circular')", SEQUENCE),
        Row("Conv2d(4, 3, 3, padding=1, padding_mode='reflect')", IMAGE),
        Row("Conv2d(4, 3, 3, padding=1, padding_mode='replicate')", IMAGE),
    ],
    "Transposed convolution": [
        Row("ConvTranspose1d(4, 3, 4, stride=2, padding=1)", SEQUENCE),
        Row("ConvTranspose2d(4, 3, 2, stride=2)", IMAGE),
        Row("ConvTranspose2d(4, 3, 3, stride=2, padding=1, output_padding=1)", IMAGE),
        Row("ConvTranspose2d(4, 6, 3, dilation=2, groups=2, bias=False)", IMAGE),
        Row("frozen(ConvTranspose2d(4, 3, 3, stride=2))", IMAGE),
        Row("ConvTranspose3d(2, 3, 2, stride=2)", VOLUME),
    ],
    "Max pooling": [
        Row("MaxPool1d(3, stride=2, padding=1)", SEQUENCE),
        Row("MaxPool2d(2)", IMAGE),
        Row("MaxPool2d(3, stride=2, padding=1, ceil_mode=True)", FIXED_IMAGE),
        Row("MaxPool2d(2, stride=1, dilation=2, return_indices=True)", IMAGE),
        Row("MaxPool2d(5, stride=1, padding=2)", IMAGE),
        Row("MaxPool3d(2, ceil_mode=True)", VOLUME),
        Row("Unpooled(MaxPool1d(2, return_indices=True), MaxUnpool1d(2))", x(B, 4, 7)),
        Row("Unpooled(MaxPool2d(2, return_indices=True), MaxUnpool2d(2))", FIXED_IMAGE),
        Row("FractionalMaxPool2d(2, output_size=(3, 5))", FIXED_IMAGE),
    ],
    "Average pooling": [
        Row("AvgPool1d(3, stride=2, padding=1)", SEQUENCE),
        Row("AvgPool2d(2)", IMAGE),
        Row("AvgPool2d(3, stride=2, padding=1, count_include_pad=False)", IMAGE),
        Row("AvgPool2d(3, stride=2, padding=1, ceil_mode=True)", FIXED_IMAGE),
        Row("AvgPool2d(2, divisor_override=3)", IMAGE),
        Row("AvgPool3d(2, stride=1)", VOLUME),
        Row("LPPool1d(2, 3, stride=2)", SEQUENCE),
        Row("LPPool2d(4, 2)", IMAGE),
    ],
    "Adaptive pooling": [
        Row("AdaptiveAvgPool1d(3)", SEQUENCE),
        Row("AdaptiveAvgPool2d(1)", IMAGE),
        Row("AdaptiveAvgPool2d((4, 3))", IMAGE),
        Row("AdaptiveAvgPool3d((2, 3, None))", VOLUME),
        Row("AdaptiveMaxPool1d(1)", SEQUENCE),
        Row("AdaptiveMaxPool2d((4, 3), return_indices=True)", IMAGE),
        Row("AdaptiveMaxPool3d(2)", VOLUME),
    ],
    "Normalisation": [
        Row("BatchNorm1d(4)", VECTORS),
        Row("BatchNorm1d(4, affine=False, track_running_stats=False)", SEQUENCE),
        Row("BatchNorm2d(4)", IMAGE),
        Row("BatchNorm2d(4, momentum=None)", IMAGE),
        Row("BatchNorm2d(4).eval()", IMAGE),
        Row("BatchNorm3d(2, momentum=0.3)", VOLUME),
        Row("InstanceNorm1d(4)", SEQUENCE),
        Row("InstanceNorm2d(4, affine=True, track_running_stats=True)", IMAGE),
        Row("InstanceNorm3d(2, affine=True)", VOLUME),
        Row("GroupNorm(2, 4)", IMAGE),
        Row("GroupNorm(1, 4, affine=False)", VECTORS),
        Row("LayerNorm(4)", TOKENS),
        Row("LayerNorm((6, 8), bias=False)", FIXED_IMAGE),
        Row("LayerNorm(4, elementwise_affine=False)", TOKENS),
        Row("RMSNorm(4)", TOKENS),
        Row("LocalResponseNorm(3, alpha=0.5)", IMAGE),
        Row("normalize", VECTORS),
    ],
    "Upsampling": [
        Row("Upsample(scale_factor=2)", IMAGE),
        Row("Upsample(scale_factor=3)", SEQUENCE),
        Row("Upsample(size=(9, 5))", IMAGE),
        Row("Upsample(size=(9, 5), mode='nearest-exact')", IMAGE),
        Row("Upsample(scale_factor=2, mode='linear')", SEQUENCE),
        Row("Upsample(size=900, mode='linear', align_corners=True)", x(B, 1, 400)),
        Row("Upsample(scale_factor=2, mode='bilinear')", IMAGE),
        Row("Upsample(scale_factor=1.5, mode='bilinear', align_corners=True)", IMAGE),
        Row("Upsample(size=(9, 5), mode='bicubic')", IMAGE),
        Row("Upsample(scale_factor=2, mode='bicubic', align_corners=True)", IMAGE),
        Row("Upsample(scale_factor=2, mode='trilinear')", VOLUME),
        Row("interpolate", IMAGE, size=(3, 4), mode="bilinear", antialias=True),
        Row("interpolate", IMAGE, size=(3, 4), mode="area"),
    ],
    "Rearranging": [
        Row("PixelShuffle(2)", IMAGE),
        Row("PixelUnshuffle(2)", FIXED_IMAGE),
        Row("ChannelShuffle(2)", IMAGE),
        Row("Unfold(3, stride=2, padding=1)", IMAGE),
        Row("Fold((4, 5), 2, dilation=(1, 2))", x(B, 8, 9)),
        Row("grid_sample", IMAGE, x(B, 3, 2, 2), align_corners=False),
        Row("grid_sample", IMAGE, x(B, 3, 2, 2), padding_mode="border", align_corners=True),
    ],
    "Padding": [
        Row("ZeroPad2d((1, 2, 0, -1))", IMAGE),
        Row("ConstantPad1d(2, 0.5)", SEQUENCE),
        Row("ReflectionPad1d((2, 1))", SEQUENCE),
        Row("ReflectionPad2d((1, 2, 3, 0))", IMAGE),
        Row("ReplicationPad2d((2, 0, 1, 3))", IMAGE),
        Row("ReplicationPad3d(1)", VOLUME),
        Row("CircularPad2d(2)", IMAGE),
    ],
    "Embedding": [
        Row("Embedding(6, 4)", ids(6, B, L)),
        Row("Embedding(6, 4, padding_idx=1)", ids(6, B, L)),
        Row("Embedding(6, 4, scale_grad_by_freq=True)", ids(6, B, L)),
        Row("Embedding(6, 4, sparse=True)", ids(6, B, L)),
        Row("EmbeddingBag(6, 4, padding_idx=1)", ids(6, B, L)),
        Row("EmbeddingBag(6, 4, mode='max')", ids(6, 9), OFFSETS),
        Row("EmbeddingBag(6, 4, mode='sum')", ids(6, 9), OFFSETS, per_sample_weights=x(9)),
    ],
    "Activation": [
        Row(layer, WIDE)
        for layer in (
            *("ReLU()", "ReLU(inplace=True)", "ReLU6()", "LeakyReLU(0.2)", "PReLU()", "PReLU(6)"),
            *("RReLU()", "ELU(0.5)", "CELU(2.0)", "SELU()", "GELU()", "GELU(approximate='tanh')"),
            *("SiLU()", "Mish()", "GLU()", "Sigmoid()", "LogSigmoid()", "Tanh()", "Hardtanh()"),
            *("Hardsigmoid()", "Hardswish()", "Hardshrink()", "Softshrink()", "Tanhshrink()"),
            *("Softplus(beta=2, threshold=5)", "Softsign()", "Threshold(0.5, -1.0)"),
            *("Softmax(dim=0)", "Softmin(dim=1)", "LogSoftmax(dim=-1)"),
        )
    ]
    + [Row("Softmax2d()", IMAGE)],
    "Dropout": [
        Row("Dropout(0.3)", TOKENS),
        Row("Dropout(0.3, inplace=True)", TOKENS),
        Row("Dropout1d()", SEQUENCE),
        Row("Dropout2d()", IMAGE),
        Row("Dropout3d()", VOLUME),
        Row("AlphaDropout(0.2)", TOKENS),
        Row("FeatureAlphaDropout(0.2)", IMAGE),
        Row("gumbel_softmax", WIDE, hard=True),
    ],
    "Recurrent": [
        Row("RNN(4, 3, num_layers=2, nonlinearity='relu')", STEPS),
        Row("RNN(4, 3, bias=False, bidirectional=True)", STEPS),
        Row("WithState(GRU(4, 3))", STEPS, x(1, B, 3)),
        Row("GRU(4, 3, num_layers=2, bidirectional=True)", STEPS),
        Row("LSTM(4, 3, batch_first=True)", TOKENS),
        Row("LSTM(4, 3, num_layers=2, dropout=0.2, bidirectional=True)", STEPS),
        Row("WithState(LSTM(4, 3, proj_size=2))", STEPS, x(1, B, 2), x(1, B, 3)),
        Row("RNNCell(4, 3)", VECTORS),
        Row("GRUCell(4, 6)", VECTORS, WIDE),
        Row("WithState(LSTMCell(4, 6))", VECTORS, WIDE, WIDE),
    ],
    "Attention": [
        Row("MultiheadAttention(4, 2)", STEPS, STEPS, STEPS, attn_mask=mask(3, 3)),
        Row(
            "MultiheadAttention(4, 2, dropout=0.1, batch_first=True)",
            *(TOKENS, TOKENS, TOKENS),
            key_padding_mask=mask(B, L),
            need_weights=False,
        ),
        Row(
            "MultiheadAttention(4, 2, add_bias_kv=True, add_zero_attn=True, kdim=2, vdim=3)",
            *(STEPS, x(5, B, 2), x(5, B, 3)),
        ),
        Row("scaled_dot_product_attention", *[x(B, 2, L, 4)] * 3, is_causal=True),
        Row("scaled_dot_product_attention", *[x(B, 2, L, 4)] * 3, attn_mask=x(L, L), scale=0.3),
        Row("scaled_dot_product_attention", x(B, 4, L, 3), *[x(B, 2, L, 3)] * 2, enable_gqa=True),
    ],
    "Transformer": [
        Row(
            "TransformerEncoder(TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)",
            TOKENS,
            src_key_padding_mask=mask(B, L),
        ),
        Row(
            "TransformerEncoderLayer(4, 2, 8, activation='gelu', norm_first=True)",
            STEPS,
            src_mask=mask(3, 3),
        ),
        Row(
            "Transformer(4, 2, 1, 1, 8, dropout=0.0, batch_first=True)",
            *(x(B, 3, 4), TOKENS),
            tgt_mask=mask(L, L),
            memory_key_padding_mask=mask(B, 3),
        ),
    ],
    "Classification loss": [
        Row("CrossEntropyLoss()", VECTORS, ids(4, B)),
        Row("CrossEntropyLoss(weights(4), label_smoothing=0.1)", VECTORS, some_ignored(4, B)),
        Row("CrossEntropyLoss(ignore_index=2, reduction='none')", SEQUENCE, ids(4, B, L)),
        Row("CrossEntropyLoss(weights(4), reduction='sum')", IMAGE, some_ignored(4, B, H, W)),
        Row("CrossEntropyLoss(weights(4), label_smoothing=0.2)", VECTORS, probabilities(B, 4)),
        Row("NLLLoss(weights(4))", log_probabilities(B, 4), some_ignored(4, B)),
        Row("BCELoss(weights(4))", x(B, 4, then=torch.sigmoid), probabilities(B, 4)),
        Row("BCEWithLogitsLoss(pos_weight=weights(6))", WIDE, probabilities(B, 6)),
        Row("KLDivLoss(reduction='batchmean')", log_probabilities(B, 4), probabilities(B, 4)),
        Row("KLDivLoss(reduction='sum', log_target=True)", *[log_probabilities(B, 4)] * 2),
        Row("SoftMarginLoss()", VECTORS, signs(B, 4)),
        Row("MultiMarginLoss(p=2, weight=weights(4))", VECTORS, ids(4, B)),
        Row("MultiLabelMarginLoss()", VECTORS, SETS),
        Row("MultiLabelSoftMarginLoss()", VECTORS, probabilities(B, 4)),
        Row(
            "CTCLoss(zero_infinity=True)", log_probabilities(6, B, 4), LABELS, LENGTHS, LABEL_COUNTS
        ),
    ],
    "Regression loss": [
        Row("MSELoss()", TOKENS, TOKENS),
        Row("L1Loss(reduction='sum')", VECTORS, VECTORS),
        Row("SmoothL1Loss(beta=0.5)", VECTORS, VECTORS),
        Row("HuberLoss(reduction='none', delta=0.7)", VECTORS, VECTORS),
        Row(
            "PoissonNLLLoss(full=True)", VECTORS, Data((B, 4), lambda sizes: 4 * torch.rand(sizes))
        ),
        Row("GaussianNLLLoss(full=True)", VECTORS, VECTORS, x(B, 4, then=torch.exp)),
    ],
    "Distance and ranking": [
        Row("CosineSimilarity()", VECTORS, VECTORS),
        Row("PairwiseDistance(p=3)", VECTORS, VECTORS),
        Row("CosineEmbeddingLoss(margin=-0.5)", VECTORS, VECTORS, signs(B)),
        Row("HingeEmbeddingLoss()", VECTORS, signs(B, 4)),
        Row("MarginRankingLoss(margin=0.5)", x(B), x(B), signs(B)),
        Row("TripletMarginLoss(swap=True)", VECTORS, VECTORS, VECTORS),
        Row("TripletMarginWithDistanceLoss()", VECTORS, VECTORS, VECTORS),
    ],
}


def _describe(rows):
    """Each layer, with every option that some row gives it."""
    options = {}
    for row in rows:
        names = re.findall(r"\b[A-Z]\w+(?=\()|^\w+$|\w+_norm(?=\()", row.layer)
        names = [name for name in names if name not in ("Unpooled", "WithState", "True")]
        given = re.findall(r"(\w+=(?:'[\w-]+')?)", row.layer)
        given += [f"{k}={v!r}" if isinstance(v, str) else k for k, v in row.keywords.items()]
        given += ["weight"] * bool(re.search(r"\(weights", row.layer))
        for name in names:
            options.setdefault(name, {}).update(dict.fromkeys(o.removesuffix("=") for o in given))
    every = dict.fromkeys(option for given in options.values() for option in given)
    return [", ".join(f"`{name}`" for name in names) for names in (options, every)]


def table():
    lines = ["| family | layers | options tested | dynamic sizes |", "|---|---|---|---|"]
    for family, rows in FAMILIES.items():
        sizes = {size for row in rows for spec in row.inputs for size in spec.shape}
        dynamic = ", ".join(size for size in (B, L, H, W) if size in sizes)
        lines.append(f"| {' | '.join((family, *_describe(rows), dynamic))} |")
    return "\n".join(lines) + "\n"


def page_with_table():
    text = PAGE.read_text(encoding="utf-8")
    return re.sub(r"^\| family .*\n(\|.*\n)*", lambda _: table(), text, count=1, flags=re.MULTILINE)


if __name__ == "__main__":
    PAGE.write_text(page_with_table(), encoding="utf-8")
