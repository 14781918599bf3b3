"""Exporting with the tiling pass at a chosen limit, and models that it should tile."""

import contextlib
import dataclasses
import math
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F

import trainmod
from tests.exporter import agreement
from trainmod import compiler
from trainmod.ir import dims
from trainmod.passes.expose_rows import note_row_gradients
from trainmod.passes.tiling import tile


@contextlib.contextmanager
def load_tiled(model, batch, folder, backend, limit, **options):
    """Yield the loaded module, and the bytes of the largest value before and after tiling."""
    compile_program, largest = compiler.compile_program, []

    def compile_and_tile(*args, **kwargs):
        program = compile_program(*args, **kwargs)
        method, bounds = program.methods["forward"], program.manifest.methods["forward"].symbols
        before = method.training, method.evaluation
        after = [tile(graph, limit, bounds) for graph in before]
        largest.extend(largest_value(graphs, bounds) for graphs in (before, after))
        method = dataclasses.replace(method, training=after[0], evaluation=after[1])
        return note_row_gradients(dataclasses.replace(program, methods={"forward": method}))

    with mock.patch.object(compiler, "compile_program", compile_and_tile):
        path = agreement.export(model, batch, folder, backend, verify=False, **options)
    with trainmod.load(path, threads=1, seed=3) as module:
        yield module, *largest


def largest_value(graphs, bounds):
    """The bytes of the largest value that is computed, and is neither a result nor its source."""
    sizes = {name: greatest for name, (_, greatest) in bounds.items()}
    return max(
        math.prod(dims.substitute(size, sizes) for size in x.shape) * x.dtype.itemsize
        for graph in graphs
        for x in graph
        if x.inputs and not any(dims.numel(x.shape) == dims.numel(y.shape) for y in graph.results)
    )


class Attention(nn.Module):
    """`attend(self, q, k, v, keep)` on four query heads and two key heads of width 2."""

    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.project = nn.Linear(4, 16)
        self.table = nn.Parameter(torch.randn(9, 4))
        self.heads = nn.MultiheadAttention(8, 4, batch_first=True)
        self.register_buffer("causal", torch.ones(48, 48, dtype=torch.bool).tril())

    def forward(self, x, keep):
        heads = self.project(x).unflatten(-1, (8, 2)).transpose(1, 2)
        return (self.attend(self, *heads.split([4, 2, 2], 1), keep).sin() * 3).mean()


def attention_batch(rows=2, length=45):
    keep = torch.rand(rows, length) < 0.8
    keep[0, :3] = False  # with a causal mask, these queries see nothing
    keep[:, -1] = True
    return torch.randn(rows, length, 4), keep


def _sdpa(q, k, v, mask=None, **options):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options)


def _scores(q, k):
    return q @ k.repeat_interleave(2, 1).mT


def _mix(weights, v):
    return weights @ v.repeat_interleave(2, 1)


def _causal(keep):
    places = torch.arange(keep.shape[1])
    return (places <= places[:, None]) & keep[:, None, None]


def _relative_bias(m, length):
    places = torch.arange(length)
    return m.table[(places[:, None] - places).clamp(-4, 4) + 4].permute(2, 0, 1)


def _by_hand(scores):
    weights = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return weights / weights.sum(-1, keepdim=True)


def _multihead(m, q, keep, need_weights):
    x = q.transpose(1, 2).flatten(2)
    return m.heads(x, x, x, key_padding_mask=~keep, need_weights=need_weights)[0]


ATTENTIONS = {
    "causal": lambda m, q, k, v, keep: _sdpa(q, k, v, is_causal=True),
    "rows that see nothing": lambda m, q, k, v, keep: _sdpa(q, k, v, _causal(keep)),
    "causal with a trained bias": lambda m, q, k, v, keep: _sdpa(
        q, k, v, _relative_bias(m, q.shape[2]).where(_causal(keep), -math.inf)
    ),
    "causal with a soft cap": lambda m, q, k, v, keep: _mix(
        _scores(q, k).tanh().masked_fill(~m.causal[:45, :45], -math.inf).softmax(-1), v
    ),
    "later keys only": lambda m, q, k, v, keep: _sdpa(q, k, v, m.causal[:45, :45].T),
    "trained bias": lambda m, q, k, v, keep: _sdpa(q, k, v, _relative_bias(m, q.shape[2])),
    "soft cap": lambda m, q, k, v, keep: _mix(
        ((_scores(q, k) / 2).tanh() * 2).masked_fill(~_causal(keep), -1e9).softmax(-1), v
    ),
    "mask in a buffer": lambda m, q, k, v, keep: _mix(
        _scores(q, k).where(m.causal[: q.shape[2], : q.shape[2]], -math.inf).softmax(-1), v
    ),
    "softmax by hand": lambda m, q, k, v, keep: _mix(_by_hand(_scores(q, k)), v),
    "einsum": lambda m, q, k, v, keep: torch.einsum(
        "bhij,bhjd->bihd", torch.einsum("bhid,bhjd->bhij", q[:, :2], k).softmax(-1), v
    ),
    "multihead": lambda m, q, k, v, keep: _multihead(m, q, keep, need_weights=False),
    "multihead with weights": lambda m, q, k, v, keep: _multihead(m, q, keep, need_weights=True),
}


def with_dropout(m, q, k, v, keep):
    return _sdpa(q, k, v, dropout_p=0.3 * m.training, is_causal=True)


CLASSES = 301


class Head(nn.Module):
    """`loss(logits, labels)` on a head that is frozen, trained, tied or adapted."""

    def __init__(self, loss, kind="frozen"):
        super().__init__()
        self.loss, self.kind = loss, kind
        self.embed = nn.Embedding(CLASSES, 6).requires_grad_(kind == "tied")
        self.body = nn.Linear(6, 6)
        self.head = nn.Linear(6, CLASSES).requires_grad_(kind == "trained")
        if kind == "tied":
            self.head.weight = self.embed.weight
        if kind == "adapted":
            self.down, self.up = nn.Linear(6, 2, bias=False), nn.Linear(2, CLASSES, bias=False)

    def forward(self, ids, labels):
        x = self.body(self.embed(ids))
        logits = self.head(x)
        if self.kind == "adapted":
            logits = logits + self.up(self.down(x)) * 2
        return self.loss(logits, labels)


def head_batch(rows=2, length=20):
    ids, labels = torch.randint(100, CLASSES, (2, rows, length))
    labels[0, 1::3] = -100
    return ids, labels


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def _picked(logits, labels):
    return logits.gather(-1, labels.clamp(min=0)[..., None])[..., 0]


def _with_accuracy(logits, labels):
    return cross_entropy(logits, labels), logits.argmax(-1)


LOSSES = {
    "mean": cross_entropy,
    "shifted": lambda z, y: cross_entropy(z[:, :-1].contiguous(), y[:, 1:]),
    "sum": lambda z, y: cross_entropy(z / 0.7, y, reduction="sum"),
    "none": lambda z, y: cross_entropy(z, y, reduction="none").square().mean(),
    "class weights": lambda z, y: cross_entropy(
        z, y, weight=torch.linspace(1, 2, CLASSES, dtype=z.dtype)
    ),
    "label smoothing": lambda z, y: cross_entropy(z, y, label_smoothing=0.1),
    "soft cap": lambda z, y: cross_entropy((z / 2).tanh() * 2, y),
    "classes second": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "banned classes": lambda z, y: cross_entropy(
        z.masked_fill(torch.arange(CLASSES) < 100, -math.inf), y
    ),
    "padded classes": lambda z, y: cross_entropy(z[..., :-1], y.clamp(max=CLASSES - 2)),
    "gather": lambda z, y: -(_picked(z.log_softmax(-1), y) * (y >= 0)).mean(),
    "logsumexp": lambda z, y: (z.logsumexp(-1) - _picked(z, y)).mean(),
    "entropy": lambda z, y: (z.softmax(-1) * z.log_softmax(-1)).sum(-1).mean(),
    "with predictions": _with_accuracy,
}


class Stack(nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()
