"""Seeded random models with a dynamic batch and length, and a check of each against eager PyTorch.

A model is a few lines of source. Each line takes `h`, of shape [B, L, D], to another such tensor,
perhaps of another length. `<a|b>` in a line is a choice. No line branches on a size.
"""

import copy
import itertools
import math
import random
import re
import warnings
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import trainmod
from tests.support import SUFFIXES

SLICES = """
h = h[:, :<1|2|3|8|-1|-2|L // 2 + 1|(L + 1) // 2|L - 1|L - 3>]
h = h[:, <-1|-3|-8|1|2|L // 2|L // 3|L - 2|-(L // 2)>:]
h = h[:, <|1|-5>:<|7|-1>:<2|3>]
h = h + h[:, <0|-1|1|L // 2|L - 1|L - 2|-L>].unsqueeze(1)
h = h * h[:, <:1|-1:|1:2|L // 2 : L // 2 + 1>]
h = h + h[<:1|-1:|B // 2|0>]
h = h + h[:, <1:|2:|8:|:-1|3:6|1::2>].sum(1, keepdim=True)
h = h + h[<1:|:2|::2>].sum(0)
h = torch.cat([h[:, :1], h[:, 1:] - h[:, :-1]], 1)
h = h + torch.cat([h[:, ::2], h[:, 1::2]], 1)
k = <2|5|L // 2>; h = h * torch.cat([h[:, k:], h[:, :k].tanh()], 1)
h = torch.cat([h, self.linear(h[:, <1:|4:|:-2>]).<tanh|sigmoid|exp>()], 1)
h = h.narrow(1, <0|L // 2>, (L + 1) // 2)
h = h[:, : min(L, <3|6>)] * max(B, 2)
h = h + self.table[:L]
h = h[:, : L // 2 * 2].reshape(B, L // 2, 2, D).sum(2)
"""
SHAPES = """
h = h + h.reshape(B, -1, L).mT.tanh()
h = h.transpose(0, 1).reshape(<h.shape|B, L, -1|-1, L, D|B, -1, D>)
h = h.<mT|permute(2, 0, 1)|permute(1, 2, 0)>.<flatten()|flatten(1)|contiguous()>.view(B, L, D)
h = self.linear(h.reshape(-1, D)).view(B, -1, D)
h = h.view_as(h).unflatten(2, (2, -1)).transpose(1, 2).reshape(B, L, D)
h = h.reshape(B, L * 2, D // 2).repeat(1, 1, 2)
a, b = h.chunk(2, <-1|2>); h = torch.cat([a * b.sigmoid(), b], -1)
h = torch.cat(h.<chunk(2, 1)|chunk(3, 1)|chunk(2, 1)|split(8, 1)>[::-1], 1)
h = h.<chunk(2, 1)|split(4, 1)|tensor_split(2, 1)>[0]
a, b = h.split([L // 2, L - L // 2], 1); h = torch.cat([b, a * 2], 1)
h = F.pad(h, (0, 0, 2, 0)).unfold(1, 3, <1|2>).<mean|amax|sum>(-1)
h = h.unfold(1, <2|3>, <1|2>).sum(-1)
h = h + h.roll(<1|-1|3|-7|L // 2>, <0|1|1>)
h = h - 0.5 * h.flip(<0|1|0, 1>)
h = F.pad(h, (0, 0, <1, 0|0, 2|1, -1|0, L % 3|0, -L % 4|0, 8 - L>))
h = F.pad(h.mT, (<1, 1|2, 0>), mode="<reflect|replicate|circular>").mT
h = torch.cat([<h.tanh()|self.table[:2].expand(B, -1, -1)|h.mean(1, True)>, h], 1)
h = h.<repeat(1, 2, 1)|repeat_interleave(2, 1)|tile(2, 1)>
h = torch.stack([h, h.cos()], <1|2>).flatten(1, 2)
h = h + h.mean(<1|-1|0>, keepdim=True).squeeze(-1).sum() / (B * L)
h = h * h.mean(-1, keepdim=True).squeeze().reshape(B, L, 1)
h = h + h[:, :1].squeeze(1)[:, None]
h = torch.diff(h, dim=1<|, prepend=h[:, :1] * 0|, n=2>)
"""
SIZES = """
h = h + torch.linspace(<0, 1|-1, 2|0, L>, L)[:, None] / 4
h = h * torch.<linspace(1, 2, B)|logspace(-1, 0, B)>.view(B, 1, 1)
h = h + (torch.arange(<L|1, L + 1|L - 1, -1, -1|0, 2 * L, 2|0.0, L>) / L).view(1, -1, 1).sin()
h = h * torch.hann_window(L, periodic=<True|False>).add(0.5)[:, None]
h = torch.ones(L, L).<tril()|triu()|tril(-1)|triu(1)|tril(L // 2)> @ h / L + h
h = (torch.eye(L) + 0.1) @ h
h = h + torch.einsum("ab,bld->ald", 1 - torch.eye(B), h) / B
h = h <* L ** -0.5|/ math.sqrt(L)|* (L / (L + B))|/ len(h)|+ L % 2|* h.numel() / 100>
h = h + (h @ h.mT).diagonal(<0|0|1>, 1, 2).sum(1)[:, None, None] / L
h = h + (h @ h.mT).<tril()|triu(1)> @ h / (L * D)
h = h * (torch.arange(L)[None] <= ids[:, :1] % L)[..., None]
h = h + F.one_hot(ids[:, 0] % L, L)[..., None]
"""
INDEXING = """
h = h.<cumsum(1)|cumsum(0)|cummax(1).values|logcumsumexp(1)|sigmoid().cumprod(1)> / 2
h = h.sort(<0|1|1>, descending=<True|False>).values
h = h.topk(<1|2|min(3, L)|(L + 1) // 2|L>, 1).values
h = h - h.<median(1, True).values|amax(1, True)|max(1, True).values|logsumexp(1, True)> / 2
h = h.gather(1, (ids % L)[..., None].expand(-1, -1, D))
h = h[torch.arange(B), ids[:, 0] % L][:, None] + h
h = h.index_select(1, ids[0] % L)
h = h[:, torch.arange(L - 1, -1, -1)]
h = h[:, [0, -1]]
h = h.scatter_add(1, (ids % L)[:, :1, None].expand(B, 1, D), h[:, :1])
h = h.index_add(1, ids[0, :1] % L, h[:, -1:])
h = h + self.embedding(ids).mean(1, keepdim=True)
h = h.clone(); h[:, <0|-1|:2|1:|::2|L // 2|L // 2 :|-3:>] = <0|0.5>
g = h.clone(); g[:, 1:] <=|+=|*=> h[:, :-1]; h = g
g = h.new_zeros(B, L + 2, D); g[:, 1:-1] = h; h = g[:, 2:] + h
h = h * 1; h[<..., :2|0|:, :3, 1>] *= 2
h = torch.where(h > 0, h, h.mean(<0|1>, keepdim=True))
"""
LAYERS = """
h = self.<conv|conv|strided|depthwise|valid|transposed>(h.mT).mT
h = F.<max|avg>_pool1d(h.mT, <2|3, 1, 1|3, 2, 1|2, ceil_mode=True|L>).mT
h = F.adaptive_<avg|max>_pool1d(h.mT, <1|3|4>).mT
h = F.interpolate(h.mT, <5|None, 2|L + 1|None, 1.5>, mode=<"nearest"|"linear">).mT
h = h + F.interpolate(F.adaptive_avg_pool1d(h.mT, 3), size=L, mode="linear", align_corners=True).mT
h = self.<norm|rms>(h)
h = self.<batch_norm|group_norm>(h.mT).mT + h
h = F.<instance_norm(h.mT, eps=0.1).mT|layer_norm(h, h.shape[1:])|normalize(h + 3, dim=1)>
h = (h - h.mean(1, True)) / (h.var(1, keepdim=True, unbiased=False) + 0.1).sqrt()
h = h + h.<std|var>(<0|1|(0, 1)|(1, 2)>, keepdim=True)
h = h * h.<softmax|log_softmax>(<0|1|2>)
h = h + attend(h, h, h, is_causal=<True|False>)
q = h.reshape(B, L, 2, -1).transpose(1, 2); h = attend(q, q, q).transpose(1, 2).reshape(B, L, D)
h = self.attention(h, <h, h|h[:, :4], h[:, :4]>, need_weights=<True|False>)[0] + h
h = (h @ h.mT).masked_fill(torch.ones(L, L, dtype=torch.bool).triu(1), -math.inf).softmax(-1) @ h
h = torch.einsum("bld,bmd,bme->ble", h, h.tanh(), h.sin()) / L
h = torch.einsum("bld,de->ble", h, self.linear.weight)
h = F.<gelu|silu|elu|softplus>(self.linear(h))
h = (h[:, :, None] * h[:, None]).mean(<1|2>)
"""
LOSSES = """
h.square().mean()
h.tanh().sum() / h.shape[0]
F.<mse_loss|smooth_l1_loss>(h.mean(1), x[:, 0])
F.cross_entropy(h[:, -1], ids[:, 0] % D<|, label_smoothing=0.1>)
F.cross_entropy(h.mT, ids[:, :1].expand(-1, h.shape[1]) % D<|, ignore_index=0, reduction="sum">)
F.cross_entropy(h.reshape(-1, D), ids[:, :1].repeat(1, h.shape[1]).flatten() % D)
F.binary_cross_entropy_with_logits(h.sum(1), x.mean(1).sigmoid())
F.cross_entropy(h.sum(1) @ x.mean(1).T, torch.arange(len(h)))
"""
FAMILIES = [text.strip().splitlines() for text in (SLICES, SHAPES, SIZES, INDEXING, LAYERS)]
_CHOICE = re.compile(r"<((?!= )[^<>]*\|[^<>]*)>")


class Model(nn.Module):
    def __init__(self, lines, loss, width):
        super().__init__()
        self.lines, self.loss = lines, loss
        self.first, self.linear = nn.Linear(width, width), nn.Linear(width, width)
        layers = {
            "table": nn.Parameter(torch.randn(512, width)),
            "embedding": nn.Embedding(11, width),
            "conv": nn.Conv1d(width, width, 3, padding=1),
            "strided": nn.Conv1d(width, width, 3, stride=2, padding=1),
            "depthwise": nn.Conv1d(width, width, 3, padding=2, dilation=2, groups=width),
            "valid": nn.Conv1d(width, width, 2),
            "transposed": nn.ConvTranspose1d(width, width, 2, stride=2),
            "norm": nn.LayerNorm(width, eps=0.01),
            "rms": nn.RMSNorm(width, eps=0.01),
            "batch_norm": nn.BatchNorm1d(width, eps=0.01),
            "group_norm": nn.GroupNorm(2, width, eps=0.01),
            "attention": nn.MultiheadAttention(width, 2, batch_first=True),
        }
        for name, layer in layers.items():
            if any(f"self.{name}" in line for line in lines):
                setattr(self, name, layer)

    def forward(self, x, ids):
        names = {"torch": torch, "F": F, "math": math, "self": self, "x": x, "ids": ids}
        names |= {"attend": F.scaled_dot_product_attention, "h": self.first(x)}
        for line in self.lines:
            names["B"], names["L"], names["D"] = names["h"].shape
            exec(line, names)
        return eval(self.loss, names), names["h"]


@dataclass
class Program:
    lines: list
    loss: str = "h.sin().sum()"
    width: int = 4
    example: tuple = (3, 5)
    greatest: tuple = (6, 20)
    # Whether the Dims are declared without a max, where the backend needs none.
    is_open: bool = False

    def model(self):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return Model(self.lines, self.loss, self.width)

    def batch(self, rows, length):
        generator = torch.Generator().manual_seed(rows * 1000 + length)
        x = torch.randn(rows, length, self.width, generator=generator)
        return x, torch.randint(11, (rows, length), generator=generator)

    def sizes(self):
        rows, longest = self.greatest
        lengths = sorted({*range(1, 10), 12, longest - 1, longest})
        corners = itertools.product((1, rows), (1, 2, longest))
        others = zip(itertools.cycle((2, 3, 1, 4, rows)), lengths)
        return list(dict.fromkeys([self.example, *corners, *others, (self.width, self.width)]))

    def export(self, folder, backend, verify=False):
        is_open = self.is_open and backend != "executorch"
        rows, longest = (None, None) if is_open else self.greatest
        axes = {0: Dim("rows", max=rows), 1: Dim("length", max=longest)}
        path = folder / f"model{SUFFIXES[backend]}"
        example = self.batch(*self.example)
        return trainmod.export(
            self.model(), example, path, dynamic_shapes=(axes, axes), verify=verify
        )


def generate(seed):
    """A program that eager PyTorch can run on its example."""
    generator = random.Random(seed)

    def pick(lines):
        line = generator.choice(lines)
        return _CHOICE.sub(lambda found: generator.choice(found[1].split("|")), line)

    while True:
        width = generator.choice((4, 6, 8))
        examples = [(3, 5), (2, 9), (5, 12), (3, 3), (2, 2), (width, width), (3, width)]
        program = Program(
            [pick(generator.choice(FAMILIES)) for _ in range(generator.randint(2, 5))],
            pick(LOSSES.strip().splitlines()),
            width,
            generator.choice([*examples, (1, 7), (4, 1), (1, 1)]),
            (generator.choice((8, 9)), generator.choice((16, 20, 33))),
            is_open=generator.random() < 0.25,
        )
        if eager(program.model(), program.batch(*program.example), torch.float64) is not None:
            return program


def eager(model, batch, dtype):
    """The outputs and gradients by name, or None if PyTorch fails or they are not finite."""
    model, default = copy.deepcopy(model).to(dtype), torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with warnings.catch_warnings(action="ignore"):
            loss, h = model(batch[0].to(dtype), batch[1])
        weights = dict(model.named_parameters())
        gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    except (RuntimeError, IndexError, ValueError, ZeroDivisionError, AssertionError):
        return None
    finally:
        torch.set_default_dtype(default)
    results = {"loss": loss, "h": h} | dict(zip(weights, gradients, strict=True))
    results = {name: x.detach().numpy() for name, x in results.items()}
    return results if all(np.isfinite(x).all() for x in results.values()) else None


def _differences(ours, model, batch, exact):
    def near(theirs):
        floor = 1e-5 * max(1, *(np.abs(x).max(initial=0) for x in theirs.values()))
        return [
            name
            for name, x in theirs.items()
            if ours[name].shape != x.shape
            or not np.allclose(ours[name], x, 0, 1e-3 * np.abs(x).max(initial=0) + floor)
        ]

    # Rounding can tip a maximum or an index, and then PyTorch's own float32 differs too.
    return near(exact) and near(eager(model, batch, torch.float32) or exact)


def judge(program, folder, backend):
    """A verdict and its reason: "right", "refuses sizes", "not exported", "broken" or "wrong"."""
    try:
        path = program.export(folder, backend)
    except trainmod.ExportError as error:
        return "not exported", str(error)
    model, refused = program.model(), {}
    with trainmod.load(path, threads=1) as module:
        for sizes in program.sizes():
            batch = program.batch(*sizes)
            exact = eager(model, batch, torch.float64)
            try:
                loss, h = module.execute_forward_backward("forward", batch)
            except trainmod.TrainmodError as error:
                if exact is not None and not isinstance(error, trainmod.InputError):
                    return "broken", f"at {sizes}: {error}"
                refused |= {} if exact is None else {sizes: str(error)}
                continue
            ours = {"loss": loss, "h": h} | module.named_gradients()
            if exact is not None and (names := _differences(ours, model, batch, exact)):
                return "wrong", f"at {sizes}: {names}"
    if refused:
        return "refuses sizes", f"{list(refused)}: {next(iter(refused.values()))}"
    return "right", ""
