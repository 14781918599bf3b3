"""The ai.onnx.ml operators of linear models, networks and their preprocessing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from trainmod.frontends.onnx.graph import UnsupportedError
from trainmod.frontends.onnx.operators.registry import operator

_TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda scores: scores,
    "LOGISTIC": torch.sigmoid,
    "SOFTMAX": lambda scores: scores.softmax(-1),
}
_NORMS = {"L1": 1, "L2": 2}


def _floats(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.float()


def _transformed(scores: Tensor, post_transform: str) -> Tensor:
    if post_transform not in _TRANSFORMS:
        raise UnsupportedError(f"it has the post_transform {post_transform}")
    return _TRANSFORMS[post_transform](scores)


def _scores(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(torch.atleast_2d(x).to(weight.dtype), weight, bias)


@operator("ai.onnx.ml.LinearRegressor", weights=["weight", "bias"])
def linear_regressor(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    targets: int = 1,
    post_transform: str = "NONE",
) -> Tensor:
    return _transformed(_scores(x, weight, bias), post_transform)


@operator("ai.onnx.ml.LinearClassifier", weights=["weight", "bias"])
def linear_classifier(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    """A label that is a string is given as its position among the labels."""
    scores = _scores(x, weight, bias)
    if weight.shape[0] == 1:
        scores = torch.cat([-scores, scores], 1)
    label = scores.argmax(1)
    if classlabels_ints:
        label = torch.tensor(classlabels_ints)[label]
    return label, _transformed(scores, post_transform)


@operator("ai.onnx.ml.ZipMap")
def zip_map(
    scores: Tensor,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
) -> Tensor:
    """The scores stay a tensor, whose columns are in the order of the labels."""
    return scores


@operator("ai.onnx.ml.Scaler")
def scaler(
    x: Tensor, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)
) -> Tensor:
    x = _floats(x)
    return (x - x.new_tensor(offset)) * x.new_tensor(scale)


@operator("ai.onnx.ml.Normalizer")
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    x = _floats(x)
    if norm == "MAX":
        size = x.amax(-1, keepdim=True)
    else:
        size = torch.linalg.vector_norm(x, _NORMS[norm], -1, keepdim=True)
    return x / torch.where(size == 0, 1.0, size)


@operator("ai.onnx.ml.Binarizer")
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return (x > threshold).to(x.dtype)


@operator("ai.onnx.ml.Imputer")
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    missing = replaced_value_float if imputed_value_floats else replaced_value_int64
    is_missing = x.isnan() if math.isnan(missing) else x == missing
    return torch.where(is_missing, x.new_tensor(imputed_value_floats or imputed_value_int64s), x)


@operator("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(x: Tensor, *, cats_int64s: Sequence[int], zeros: int = 1) -> Tensor:
    return (x.long()[..., None] == torch.tensor(cats_int64s)).float()


@operator("ai.onnx.ml.ArrayFeatureExtractor", fixed=["x"])
def features(x: Tensor, indices: Tensor) -> Tensor:
    return torch.atleast_2d(x).index_select(-1, indices.flatten().long())


@operator("ai.onnx.ml.FeatureVectorizer")
def feature_vectorizer(*xs: Tensor, inputdimensions: Sequence[int]) -> Tensor:
    rows = [_floats(torch.atleast_2d(x)).flatten(1) for x in xs]
    fitted = [F.pad(x, [0, n - x.shape[1]]) for x, n in zip(rows, inputdimensions, strict=True)]
    return torch.cat(fitted, 1)
