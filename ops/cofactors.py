"""The first two derivatives of the determinant, in NumPy, for square matrices of any rank."""

from __future__ import annotations

import numpy as np

from graphc.graph.types import Array

_WORST_CONDITION = 1e4  # for each row


def cofactors(matrix: Array) -> Array:
    """`det(x) * inv(x).T` where that is accurate, since an SVD takes several times as long."""
    x = matrix.astype("float64")
    det = np.linalg.det(x)
    if np.finfo(x.dtype).tiny <= abs(det) < np.inf:
        inverse = np.linalg.inv(x).T
        # The determinant's own condition number, which no scaling of rows or columns changes.
        if abs(x * inverse).sum() <= _WORST_CONDITION * len(x):
            return np.asarray(det * inverse)
    u, s, vt, sign = _decomposed(x)
    return np.asarray(sign * (u * _products_of_others(s)) @ vt)


def cofactors_along(matrix: Array, direction: Array) -> Array:
    """The derivative of the cofactors in a direction. It is worked out where the matrix is diagonal."""
    u, s, vt, sign = _decomposed(matrix.astype("float64"))
    h, diagonal = u.T @ direction @ vt.T, np.eye(len(s), dtype=bool)
    minors = np.where(diagonal, 0, _products_of_others(np.where(diagonal, 1, s)))  # without s[i] and s[j]
    return np.asarray(sign * u @ (np.diag(minors @ h.diagonal()) - minors * h.T) @ vt)


def _decomposed(x: Array) -> tuple[Array, Array, Array, float]:
    """The SVD, and the determinant of its two rotations. LAPACK refuses what is not finite."""
    if not np.isfinite(x).all():
        return x, x[0], x, np.nan
    u, s, vt = np.linalg.svd(x)
    return u, s, vt, np.sign(np.linalg.det(u) * np.linalg.det(vt))


def _products_of_others(factors: Array) -> Array:
    """Along the last axis, and with no division."""
    before, after = np.ones_like(factors), np.ones_like(factors)
    before[..., 1:] = np.cumprod(factors[..., :-1], -1)
    after[..., :-1] = np.cumprod(factors[..., :0:-1], -1)[..., ::-1]
    return np.asarray(before * after)
