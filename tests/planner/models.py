"""Models whose activations are several times the size of their weights."""

import torch
import torch.nn.functional as F
from torch import nn


class Classifier(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.net = nn.Sequential(*layers)

    def forward(self, x, label):
        logits = self.net(x)
        return F.cross_entropy(logits, label), logits


class MeanOverTime(nn.Module):
    def forward(self, x):
        steps = x[0] if isinstance(x, tuple) else x
        return steps.mean(1)


def transformer(rows=8, length=256):
    layers = [nn.TransformerEncoderLayer(64, 4, 256, 0.1, batch_first=True) for _ in range(4)]
    model = Classifier(nn.Embedding(100, 64), *layers, MeanOverTime(), nn.Linear(64, 10))
    return model, (torch.randint(100, (rows, length)), torch.randint(10, (rows,)))


def cnn(rows=32, length=32):
    def block(channels):
        return nn.Conv2d(channels, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()

    layers = [layer for channels in (3, 16, 16, 16, 16, 16) for layer in block(channels)]
    model = Classifier(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
    return model, (torch.randn(rows, 3, length, length), torch.randint(10, (rows,)))


def lstm(rows=1024, length=24):
    model = Classifier(nn.LSTM(8, 64, batch_first=True), MeanOverTime(), nn.Linear(64, 10))
    return model, (torch.randn(rows, length, 8), torch.randint(10, (rows,)))
