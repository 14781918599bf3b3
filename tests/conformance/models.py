"""Small models, each built to show a few parts of the contract.

Their activations are smooth, so rounding cannot tip a gradient and one draw is enough.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim


@dataclass
class Method:
    model: nn.Module
    batch: Callable[[int], tuple]  # the step's number -> its inputs
    output_names: tuple[str, ...]
    options: dict = field(default_factory=dict)  # for `export`
    feedback: dict = field(default_factory=dict)  # an input's position -> the output fed into it


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        # Both get one and the same gradient tensor from autograd.
        self.left = nn.Parameter(torch.randn(4))
        self.right = nn.Parameter(torch.randn(4))
        self.unused = nn.Parameter(torch.randn(3))
        self.frozen = nn.Linear(6, 12).requires_grad_(False)
        # Same shapes, used out of their declared order, so that mislabelled weights show.
        self.second = nn.Linear(12, 12)
        self.first = nn.Linear(12, 12)
        self.head = nn.Linear(12, 4)
        # Equal initial tensors may share one slot in a file.
        nn.init.zeros_(self.first.bias)
        nn.init.zeros_(self.second.bias)

    def forward(self, x, label):
        hidden = self.second(self.first(self.frozen(x).tanh()).tanh()).tanh()
        logits = self.head(hidden) + (self.left + self.right)
        return F.cross_entropy(logits, label), logits


def classifier():
    def batch(_):
        return torch.randn(8, 6), torch.randint(4, (8,))

    return {"forward": Method(Classifier(), batch, ("loss", "logits"), {"capture": ("first",)})}


def other_base():
    """`classifier` with the same trained weights on other frozen ones."""
    methods = classifier()
    methods["forward"].model.frozen.weight[0, 0] += 1
    return methods


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 5, batch_first=True)
        self.head = nn.Linear(5, 1)

    def forward(self, x, target, h, c):
        features, state = self.lstm(x, (h, c))
        return F.mse_loss(self.head(features), target), state


def recurrent():
    def batch(_):
        return tuple(map(torch.randn, [(2, 3, 3), (2, 3, 1), (1, 2, 5), (1, 2, 5)]))

    names = ("loss", "next_h", "next_c")
    return {"forward": Method(Recurrent(), batch, names, feedback={2: "next_h", 3: "next_c"})}


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.fixed_norm = nn.BatchNorm2d(3).requires_grad_(False).eval()
        self.fixed_norm.running_mean.normal_()
        self.conv = nn.Conv2d(3, 4, 3, bias=False)
        self.norm = nn.BatchNorm2d(4)
        self.head = nn.Linear(4 * 4 * 3, 3)

    def forward(self, image, label):
        logits = self.head(self.norm(self.conv(self.fixed_norm(image))).tanh().flatten(1))
        return F.cross_entropy(logits, label), logits


def batchnorm():
    def batch(_):
        return torch.randn(4, 3, 6, 5) + 1, torch.randint(3, (4,))

    return {"forward": Method(Convolutional(), batch, ("loss", "logits"))}


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, 64, bias=False)
        self.norm = nn.BatchNorm1d(64)
        self.dropout = nn.Dropout(0.25)
        self.head = nn.Linear(64, 2)

    def forward(self, x, target):
        before = self.norm(self.first(x))
        after = self.dropout(before)
        prediction = self.head(after)
        return F.mse_loss(prediction, target), prediction, before, after


def dropout():
    def batch(_):
        return torch.randn(8, 6), torch.randn(8, 2)

    names = ("loss", "prediction", "before", "after")
    options = {"dynamic_shapes": [{0: Dim("batch", min=2, max=32)}] * 2}
    return {"forward": Method(Dropping(), batch, names, options)}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 6)
        self.encoder = nn.Sequential(nn.Linear(6, 6), nn.Tanh())
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, mask, labels):
        embedded = self.embedding(tokens) * mask.unsqueeze(-1)
        logits = self.head(self.encoder(embedded + embedded.mean(1, keepdim=True)))
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


def tagger():
    shapes = [(4, 5), (3, 7), (1, 4), (8, 16), (2, 1), (4, 5), (6, 6)]

    def batch(step):
        shape = shapes[step % len(shapes)]
        labels = torch.randint(11, shape)
        labels[0, 0] = -100
        return torch.randint(11, shape), torch.rand(shape) < 0.8, labels

    sizes = {0: Dim("batch", max=8), 1: Dim("length", max=16)}
    options = {"capture": ("encoder",), "dynamic_shapes": [sizes] * 3}
    return {"forward": Method(Tagger(), batch, ("loss", "logits"), options)}


class Reader(nn.Module):
    """A loop of any length, a table that gets a few rows, and a head worth skipping tokens in."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(2048, 8)
        self.lstm = nn.LSTM(8, 8, batch_first=True)
        self.widen = nn.Linear(8, 256)
        self.head = nn.Linear(256, 2048).requires_grad_(False)

    def forward(self, tokens, labels):
        features = self.widen(self.lstm(self.embedding(tokens))[0]).tanh()
        return F.cross_entropy(self.head(features).flatten(0, 1), labels.flatten())


def reader():
    def batch(step):
        tokens, labels = torch.randint(2048, (2, 4, (48, 7, 1)[step % 3]))
        is_ignored = torch.rand(labels.shape) < (0.8, 0.5, 0)[step % 3]
        return tokens, labels.masked_fill(is_ignored, -100)

    options = {"dynamic_shapes": [{1: Dim("length", max=64)}] * 2}
    return {"forward": Method(Reader(), batch, ("loss",), options)}


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(3))
        self.first = nn.Linear(3, 5)
        self.head = nn.Linear(5, 1)

    def forward(self, x, target):
        error = (self.head(self.first(x).tanh()) - target).square().mean()
        # On a row of zeros this is finite and its gradient is not.
        return error + 0.1 * (self.scale * x).square().sum(1).sqrt().mean()


def regressor():
    def batch(step):
        x = torch.randn(8 - step % 3 * 2, 3)
        return x, x.sum(1, keepdim=True)

    options = {"dynamic_shapes": [{0: Dim("batch", max=32)}] * 2}
    return {"forward": Method(Regressor(), batch, ("loss",), options)}


class Echo(nn.Module):
    """Its outputs are not all new float tensors, so a runtime may be tempted to alias them."""

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(1.5))
        self.head = nn.Linear(3, 4)

    def forward(self, x, strength, ignored):
        scores = self.head(x) / self.temperature
        loss = strength * (scores - 1).square().mean()
        return loss, scores, scores, scores.argmax(1), scores > 0, x, self.head.bias, torch.ones(2)


def echo():
    def batch(_):
        return torch.randn(5, 3), torch.rand(()), torch.randint(9, (2,))

    names = ("loss", "scores", "again", "choice", "positive", "same_x", "bias", "constant")
    options = {"inference_outputs": ("choice", "bias")}
    return {"forward": Method(Echo(), batch, names, options)}


class Classify(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder
        self.head = nn.Linear(4, 3)

    def forward(self, x, label):
        logits = self.head(self.encoder(x).tanh())
        return F.cross_entropy(logits, label), logits


class Reconstruct(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.decoder = nn.Linear(4, 6)
        self.encoder = encoder

    def forward(self, x):
        copy = self.decoder(self.encoder(x).tanh())
        return F.mse_loss(copy, x), copy


def two_methods():
    def labelled(_):
        return torch.randn(5, 6), torch.randint(3, (5,))

    def unlabelled(_):
        return (torch.randn(7, 6),)

    encoder = nn.Linear(6, 4)
    return {
        "classify": Method(Classify(encoder), labelled, ("loss", "logits")),
        "reconstruct": Method(Reconstruct(encoder), unlabelled, ("loss", "copy")),
    }


def build(name):
    torch.manual_seed(0)
    return globals()[name]()
