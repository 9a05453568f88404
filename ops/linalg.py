"""Factorisations and solvers, which LAPACK computes on the host.

Each op takes float tensors of one dtype. One that is meant for symmetric or triangular matrices is given
exactly such a matrix, so its gradient need not know which triangle the user filled.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

import numpy as np

from graphc.graph.errors import LinAlgError, UndefinedGradientError
from graphc.graph.op import Gradients, Op
from graphc.graph.types import Array, TensorType
from graphc.graph.variable import Apply, Variable
from graphc.ops.cofactors import cofactors, cofactors_along
from graphc.ops.constants import constant
from graphc.ops.scalar import eq, switch
from graphc.ops.shape import Arange, Join, filled_like, restore_axes, size_of

_SMALLEST_SPLIT = 64


def _of_ranks(x: TensorType, *ranks: int) -> list[TensorType]:
    return [x.clone(broadcastable=[False] * rank) for rank in ranks]


def _gaps(v: Variable) -> Variable:
    """`v[j] - v[i]` at (i, j)."""
    return v - restore_axes(v, [1])


def _offsets(square: Variable) -> Variable:
    return _gaps(Arange("int64")(constant(0), size_of(square, 0), constant(1)))


class _Lapack(Op):
    on_host = True

    def infer(self, x: TensorType, *others: TensorType) -> TensorType | list[TensorType]:
        return x

    def compute(self, *inputs: Any, **_: Any) -> Any:
        raise NotImplementedError

    def reference(self, *inputs: Array) -> Any:
        try:
            result = self.compute(*inputs)
        except (np.linalg.LinAlgError, ValueError) as error:
            raise LinAlgError(f"{error}".rstrip(".")) from None
        return list(result) if isinstance(result, tuple) else result


class MatrixInverse(_Lapack):
    def compute(self, x: Array) -> Any:
        return np.linalg.inv(x)

    def grad(self, node: Apply, g: Variable) -> Gradients:
        return [-(node.out.T @ g @ node.out.T)]


class MatrixPinv(_Lapack):
    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        return x.clone(broadcastable=x.broadcastable[::-1])

    def compute(self, x: Array) -> Any:
        return np.linalg.pinv(x)

    def grad(self, node: Apply, g: Variable) -> Gradients:
        """For changes that keep the rank."""
        x, z = node.inputs[0], node.out
        left, right = z @ z.T @ g, g @ z.T @ z
        return [(left - left @ x @ z + right - z @ x @ right - z @ g.T @ z).T]


class Det(_Lapack):
    def infer(self, x: TensorType, *others: TensorType) -> list[TensorType]:
        return _of_ranks(x, 0)

    def compute(self, x: Array) -> Any:
        return np.linalg.det(x)

    def grad(self, node: Apply, g: Variable) -> Gradients:
        return [g * Cofactors()(node.inputs[0])]


class Cofactors(_Lapack):
    """The gradient of the determinant, which a singular matrix has too."""

    def compute(self, x: Array) -> Any:
        return cofactors(x)

    def grad(self, node: Apply, g: Variable) -> Gradients:
        return [CofactorsAlong()(node.inputs[0], g)]  # a Hessian is its own transpose


class CofactorsAlong(_Lapack):
    """(x, a direction) -> the determinant's Hessian at x, times that direction."""

    def compute(self, x: Array, direction: Array) -> Any:
        return cofactors_along(x, direction)

    def grad(self, node: Apply, g: Variable) -> Gradients:
        """The third derivative goes through the inverse, so it needs a regular matrix."""
        x, h = node.inputs
        inverse = MatrixInverse()(x).T
        a, b = inverse @ h.T, inverse @ g.T
        trace_a, trace_b = (inverse * h).sum(), (inverse * g).sum()
        mixed = a @ b + b @ a - trace_b * a - trace_a * b
        by_x = Det()(x) * ((trace_a * trace_b - (a * b.T).sum()) * inverse + mixed @ inverse)
        return [by_x, self(x, g)]


def _substitute(lower: Array, b: Array) -> Array:
    """Forward substitution by halves, since NumPy has no triangular solver."""
    if len(lower) < _SMALLEST_SPLIT or lower.shape != (len(b), len(b)):
        return np.linalg.solve(lower[::-1, ::-1], b[::-1])[::-1]  # an upper triangle is never pivoted
    half = len(lower) // 2
    top = _substitute(lower[:half, :half], b[:half])
    return np.concatenate([top, _substitute(lower[half:, half:], b[half:] - lower[half:, :half] @ top)])


class Solve(_Lapack):
    """(a, b) -> the x with `a @ x = b`. `lower` says which way `a` is triangular, if it is."""

    lower: bool | None = None

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        return others[0]

    def compute(self, a: Array, b: Array) -> Any:
        if self.lower is None:
            return np.linalg.solve(a, b)
        return _substitute(a, b) if self.lower else _substitute(a[::-1, ::-1], b[::-1])[::-1]

    def grad(self, node: Apply, g: Variable) -> Gradients:
        x, back = node.out, Solve(None if self.lower is None else not self.lower)(node.inputs[0].T, g)
        return [-(back @ x.T if x.ndim == 2 else restore_axes(back, [1]) * x), back]


class Cholesky(_Lapack):
    """The lower factor. With `lenient`, a matrix that has none gives NaN instead of an error."""

    lenient: bool = False

    def compute(self, x: Array) -> Any:
        try:
            return np.linalg.cholesky(x)
        except np.linalg.LinAlgError:
            if not self.lenient:
                raise
            return np.full_like(x, np.nan)

    def grad(self, node: Apply, g: Variable) -> Gradients:
        """Murray, "Differentiation of the Cholesky decomposition", 2016."""
        upper, offsets, solve = node.out.T, _offsets(g), Solve(lower=False)
        inner = upper @ g
        return [solve(upper, solve(upper, switch(offsets < 0, inner, eq(offsets, 0) * inner / 2)).T)]


class Eig(_Lapack):
    """Eigenvalues, and eigenvectors as columns. Imaginary parts are dropped, with NumPy's warning."""

    def infer(self, x: TensorType, *others: TensorType) -> list[TensorType]:
        return _of_ranks(x, 1, 2)

    def compute(self, x: Array) -> Any:
        values, vectors = np.linalg.eig(x)  # from NumPy 2.5 on, complex even if all are real
        return (values, vectors) if values.imag.any() else (values.real, vectors.real)


class Eigh(Eig):
    """Of a symmetric matrix, in ascending order."""

    def compute(self, x: Array) -> Any:
        return np.linalg.eigh(x)

    def grad(self, node: Apply, by_values: Variable | None, by_vectors: Variable | None) -> Gradients:
        w, v = node.outputs
        inner = filled_like(v, 0) if by_values is None else eq(_offsets(v), 0) * by_values
        if by_vectors is not None:
            same = eq(_offsets(v), 0)
            inner += switch(same, 0, v.T @ by_vectors / switch(same, 1, _gaps(w)))
        return [v @ inner @ v.T]


class SVD(_Lapack):
    """u, s and the transposed v; or only s."""

    full_matrices: bool = True
    compute_uv: bool = True

    def infer(self, x: TensorType, *others: TensorType) -> list[TensorType]:
        return _of_ranks(x, 2, 1, 2) if self.compute_uv else _of_ranks(x, 1)

    def compute(self, x: Array) -> Any:
        return np.linalg.svd(x, self.full_matrices) if self.compute_uv else np.linalg.svd(x, compute_uv=False)

    def grad(self, node: Apply, *grads: Variable | None) -> Gradients:
        by_u, by_s, by_vt = grads if self.compute_uv else (None, grads[0], None)
        if by_u is not None or by_vt is not None:
            raise UndefinedGradientError(
                "SVD has a gradient for the singular values, but not for the vectors"
            )
        u, _, vt = SVD(full_matrices=False).apply(*node.inputs).outputs
        return [(u * by_s) @ vt]


class QR(_Lapack):
    mode: Any = "reduced"

    def infer(self, x: TensorType, *others: TensorType) -> list[TensorType]:
        ranks = {"reduced": (2, 2), "complete": (2, 2), "r": (2,), "raw": (2, 1)}
        if self.mode not in ranks:
            raise ValueError(f"qr: mode must be one of {', '.join(ranks)}, got {self.mode!r}")
        return _of_ranks(x, *ranks[self.mode])

    def compute(self, x: Array) -> Any:
        return np.linalg.qr(x, self.mode)


class LeastSquares(_Lapack):
    """(a, b, rcond) -> the solution, the residuals, the rank and the singular values."""

    def infer(self, x: TensorType, *others: TensorType) -> list[TensorType]:
        vector = TensorType("float64", [False])
        return [*_of_ranks(x, others[0].ndim), vector, TensorType("int64", ()), vector]

    def compute(self, a: Array, b: Array, rcond: Array) -> Any:
        return np.linalg.lstsq(a, b, float(rcond))


class Expm(_Lapack):
    """The matrix exponential. It is the one op that needs SciPy."""

    def compute(self, x: Array) -> Any:
        return import_module("scipy.linalg").expm(x)

    def grad(self, node: Apply, g: Variable) -> Gradients:
        """The exponential of a block matrix has the derivative in its corner, also at equal eigenvalues."""
        a, side = node.inputs[0].T.astype(g.dtype), size_of(g, 0)
        blocks = Join(0)(Join(1)(a, g), Join(1)(filled_like(g, 0), a))
        return [self(blocks)[:side, side:]]
