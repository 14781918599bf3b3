"""Determinants, inverses and factorisations of small matrices, unrolled a column at a time.

Each is written in differentiable steps. A singular matrix gives NaN or infinity, not an error.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trainmod.frontends.torch import compat

_LARGEST = 256
# A matrix is scaled down by up to so many halvings for its exponential's series.
_MOST_SQUARINGS = 24


def _steps(size: Any) -> range:
    if size > _LARGEST:
        raise NotImplementedError(f"linear algebra is unrolled, for up to {_LARGEST} columns")
    return range(size)


def _eye(a: Tensor) -> Tensor:
    return torch.eye(a.shape[-2], dtype=a.dtype).expand(*a.shape[:-1], a.shape[-2])


def _no_error(a: Tensor) -> Tensor:
    return torch.zeros(a.shape[:-2], dtype=torch.int32)


def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if not left:
        return solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    b = b.expand(*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:])
    scales = 1.0 if unitriangular else a.diagonal(0, -2, -1)[..., None]
    others, b = (a.triu(1) if upper else a.tril(-1)) / scales, b / scales
    columns = _steps(a.shape[-1])
    for k in reversed(columns) if upper else columns:
        b = b - others[..., k : k + 1] * b[..., k : k + 1, :]
    return b


def _lu_factor(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """L and U in one matrix, the order of rows that they are for, and that order's sign."""
    a, sign, place = a.detach(), a.new_ones(a.shape[:-2]), torch.arange(a.shape[-1])
    order = place.expand(a.shape[:-1])
    for k in _steps(a.shape[-1])[:-1]:
        pivot = a[..., k:, k].abs().argmax(-1, keepdim=True) + k
        swap = torch.where(place == k, pivot, torch.where(place == pivot, k, place))
        a, order = a.gather(-2, swap[..., None].expand(a.shape)), order.gather(-1, swap)
        sign, top = torch.where(pivot[..., 0] == k, sign, -sign), a[..., k : k + 1, k : k + 1]
        factors = a[..., k : k + 1] / torch.where(top == 0, 1.0, top)
        reduced = torch.where(place == k, factors, a - factors * a[..., k : k + 1, :])
        a = torch.where((place[:, None] > k) & (place >= k), reduced, a)
    return a, order, sign


def _inverse_of(packed: Tensor, order: Tensor) -> Tensor:
    permutation = (order[..., None] == torch.arange(order.shape[-1])).to(packed.dtype)
    half = solve_triangular(packed, permutation, upper=False, unitriangular=True)
    return solve_triangular(packed, half, upper=True)


class _Inverse(torch.autograd.Function):
    """The inverse, the logarithm of the determinant's size, and its sign."""

    @staticmethod
    def forward(ctx: Any, a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        packed, order, sign = _lu_factor(a)
        inverse, pivots = _inverse_of(packed, order), packed.diagonal(0, -2, -1)
        sign = sign * pivots.sign().prod(-1)
        ctx.save_for_backward(inverse)
        ctx.mark_non_differentiable(sign)
        ctx.set_materialize_grads(False)
        return inverse, pivots.abs().log().sum(-1), sign

    @staticmethod
    def backward(ctx: Any, of_inverse: Tensor | None, of_log: Tensor | None, _: Any) -> Tensor:
        inverse_t: Tensor = ctx.saved_tensors[0].mT
        total = (
            torch.zeros_like(inverse_t)
            if of_inverse is None
            else -inverse_t @ of_inverse @ inverse_t
        )
        return total if of_log is None else total + of_log[..., None, None] * inverse_t


def inv(a: Tensor) -> Tensor:
    inverse: Tensor = _Inverse.apply(a)[0]
    return inverse


def slogdet(a: Tensor) -> tuple[Tensor, Tensor]:
    _, size, sign = _Inverse.apply(a)
    return sign, size


def det(a: Tensor) -> Tensor:
    """Up to 3 by 3, by cofactors, whose gradient holds for a singular matrix too."""
    if a.shape[-1] > 3 or a.shape[-1] == 0:
        sign, size = slogdet(a)
        return sign * size.exp()
    if a.shape[-1] == 3:
        return (a[..., 0] * torch.linalg.cross(a[..., 1], a[..., 2])).sum(-1)
    if a.shape[-1] == 2:
        return a[..., 0, 0] * a[..., 1, 1] - a[..., 0, 1] * a[..., 1, 0]
    return a[..., 0, 0].clone()


def solve(a: Tensor, b: Tensor, *, left: bool = True) -> Tensor:
    if not left:
        return solve(a.mT, b.mT).mT
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        return solve(a, b[..., None].expand(*a.shape[:-1], 1))[..., 0]
    inverse = inv(a)
    x = inverse @ b
    # One round of refinement takes back what multiplying by an inverse loses.
    return x + (inverse @ (b - a @ x)).detach()


def cholesky(a: Tensor, upper: bool = False) -> Tensor:
    if upper:
        return cholesky(a.mT).mT
    # The values come from the lower triangle, but PyTorch's gradient is symmetric.
    both = (a + a.mT) / 2
    rest, columns = (a.tril() + a.tril(-1).mT).detach() + (both - both.detach()), []
    for k in _steps(a.shape[-1]):
        column = rest[..., :1] / rest[..., :1, :1].sqrt()
        columns.append(torch.constant_pad_nd(column, (0, 0, k, 0)))
        rest = (rest - column * column.mT)[..., 1:, 1:]
    return torch.cat(columns, -1) if columns else a.clone()


def matrix_exp(a: Tensor) -> Tensor:
    if a.shape[-1] == 0:
        return a.clone()
    size = a.detach().abs().sum(-2, keepdim=True).amax(-1, keepdim=True)
    halvings = size.log2().ceil().clamp_min(0)
    small = torch.where(halvings > _MOST_SQUARINGS, torch.nan, a * (-halvings).exp2())
    result = _eye(a)
    for k in range(11, 0, -1):
        result = _eye(a) + small @ result / k
    for k in range(_MOST_SQUARINGS):
        result = result @ torch.where(k < halvings, result, _eye(a))
    return result


def householder_product(a: Tensor, tau: Tensor) -> Tensor:
    result = torch.eye(*a.shape[-2:], dtype=a.dtype).expand(a.shape)
    vectors = a.tril(-1) + result
    for k in _steps(tau.shape[-1])[::-1]:
        v = vectors[..., k : k + 1]
        result = result - (tau[..., k, None, None] * v) * (v.mT @ result)
    return result + 0 * vectors


def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    x = solve_triangular(
        a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular
    )
    return x, a.expand(*x.shape[:-2], *a.shape[-2:]).clone()


SUBSTITUTES = compat.by_overload(
    {
        "linalg_solve_triangular.default": solve_triangular,
        "triangular_solve.default": _triangular_solve,
        "linalg_inv.default": inv,
        "linalg_inv_ex.default": lambda a, **_: (inv(a), _no_error(a)),
        "linalg_slogdet.default": slogdet,
        "linalg_det.default": det,
        "linalg_solve.default": solve,
        "linalg_solve_ex.default": lambda a, b, left=True, **_: (
            solve(a, b, left=left),
            _no_error(a),
        ),
        "cholesky.default": cholesky,
        "linalg_cholesky.default": cholesky,
        "linalg_cholesky_ex.default": lambda a, upper=False, **_: (
            cholesky(a, upper),
            _no_error(a),
        ),
        "linalg_matrix_exp.default": matrix_exp,
        "linalg_householder_product.default": householder_product,
    }
)
