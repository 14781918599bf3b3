"""Keras 3 models on the torch backend, each with a loss and an example batch."""

import os

import torch
from torch import nn

os.environ["KERAS_BACKEND"] = "torch"
import keras
from keras import layers


class WithLoss(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, label):
        probabilities = self.net(x, training=self.training)
        return keras.losses.sparse_categorical_crossentropy(label, probabilities).mean()


def images():
    x = inputs = keras.Input((8, 8, 2))
    x = layers.Rescaling(0.5)(x)
    x = layers.Conv2D(4, 3, strides=2, padding="same", trainable=False)(x)
    x = layers.BatchNormalization()(x)
    x = layers.Add()([x, layers.SeparableConv2D(4, 3, padding="same", activation="relu")(x)])
    x = layers.SpatialDropout2D(0.2)(x)
    pools = layers.MaxPooling2D()(x), layers.AveragePooling2D(3, 2, "same")(x)
    x = layers.Flatten()(layers.Concatenate()(pools))
    x = layers.GaussianNoise(0.1)(layers.Dropout(0.3, seed=1)(layers.Dropout(0.1)(x)))
    return inputs, x, torch.randn(4, 8, 8, 2)


def recurrent():
    inputs = keras.Input((3,), dtype="int32")
    x = layers.Embedding(9, 4)(inputs)
    x = layers.Bidirectional(layers.LSTM(3, return_sequences=True, dropout=0.1))(x)
    x = layers.SimpleRNN(3, return_sequences=True)(x)
    return inputs, layers.GRU(3)(x), torch.randint(9, (4, 3))


def masked():
    inputs = keras.Input((3,), dtype="int32")
    x = layers.Embedding(9, 4, mask_zero=True)(inputs)
    x = layers.Bidirectional(layers.LSTM(2, return_sequences=True))(x)
    tokens = torch.tensor([[1, 2, 3], [4, 0, 0], [5, 6, 0], [7, 8, 1]])
    return inputs, layers.GRU(3)(x), tokens


def attention():
    inputs = keras.Input((5, 4))
    x = layers.Conv1D(4, 2, padding="causal")(inputs)
    x = x + layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 3, dropout=0.1)(x, x))
    x = layers.Reshape((10, 2))(layers.Dense(4, activation="gelu")(x))
    return inputs, layers.GlobalAveragePooling1D()(x), torch.randn(4, 5, 4)


BODIES = {body.__name__: body for body in (images, recurrent, masked, attention)}


def build(name):
    keras.utils.set_random_seed(0)
    inputs, features, x = BODIES[name]()
    net = keras.Model(inputs, layers.Dense(3, activation="softmax")(features))
    return WithLoss(net), (x, torch.tensor([0, 1, 2, 1]))
