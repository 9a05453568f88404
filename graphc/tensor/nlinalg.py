"""Linear algebra with NumPy's names. The factorisations run on the host, and a plan shows them there."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

from graphc.graph.errors import GraphTypeError
from graphc.graph.types import upcast
from graphc.graph.variable import Variable
from graphc.ops import linalg as ops
from graphc.ops.elemwise import cast
from graphc.ops.scalar import neq, sqr, sqrt, switch
from graphc.ops.shape import alloc, dimshuffle, reshape, size_of, sizes_of
from graphc.tensor import diagonals
from graphc.tensor.arguments import axes_of, fixed_int, of_rank, op_class
from graphc.tensor.math import as_float, mul
from graphc.tensor.products import dot
from graphc.tensor.reductions import root_of_sum
from graphc.tensor.variables import as_tensor_variable

__all__ = [
    "SVD", "AllocDiag", "Det", "Eig", "Eigh", "ExtractDiag", "MatrixInverse", "MatrixPinv", "QRFull",
    "QRIncomplete", "TensorInv", "TensorSolve", "alloc_diag", "det", "diag", "eig", "eigh", "extract_diag",
    "lstsq", "matrix_dot", "matrix_inverse", "matrix_power", "norm", "pinv", "qr", "svd", "tensorinv",
    "tensorsolve", "trace",
]  # fmt: skip


def float_matrix(x: Any, what: str) -> Variable:
    return as_float(of_rank(x, 2, f"the argument of {what}"))


def symmetric(x: Variable, lower: bool) -> Variable:
    """The symmetric matrix that has one triangle of `x`. So the whole gradient goes to that triangle."""
    below = diagonals.tri(size_of(x, 0), dtype="bool")
    full = switch(below if lower else below.T, x, x.T)
    return alloc(full, sizes_of(x)) if any(x.broadcastable) else full


def linear_system(a: Any, b: Any, what: str) -> tuple[Variable, Variable]:
    """A matrix and a right-hand side, in one float dtype."""
    matrix, side = float_matrix(a, what), as_tensor_variable(b)
    if side.ndim not in (1, 2):
        raise GraphTypeError(f"{what} needs a vector or a matrix, but `{side}` has {side.ndim} dimensions")
    dtype = upcast(matrix.dtype, side.dtype)
    return cast(matrix, dtype), cast(side, dtype)


def _results(op: ops.SVD | ops.QR | ops.Eig, x: Variable) -> Any:
    outputs = op.apply(x).outputs
    return list(outputs) if len(outputs) > 1 else outputs[0]


def matrix_inverse(x: Any) -> Variable:
    return ops.MatrixInverse()(float_matrix(x, "matrix_inverse"))


def pinv(x: Any) -> Variable:
    return ops.MatrixPinv()(float_matrix(x, "pinv"))


def det(x: Any) -> Variable:
    return ops.Det()(float_matrix(x, "det"))


def eig(x: Any) -> Any:
    """Eigenvalues and eigenvectors, without their imaginary parts. There is no gradient."""
    return _results(ops.Eig(), float_matrix(x, "eig"))


def eigh(a: Any, UPLO: str = "L") -> Any:
    """Ascending eigenvalues, and eigenvectors, of the symmetric matrix with one triangle of `a`."""
    if UPLO not in ("L", "U"):
        raise ValueError(f"eigh: UPLO must be L or U, got {UPLO!r}")
    return _results(ops.Eigh(), symmetric(float_matrix(a, "eigh"), UPLO == "L"))


def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """Only the singular values have a gradient."""
    return _results(ops.SVD(bool(full_matrices), bool(compute_uv)), float_matrix(a, "svd"))


def qr(a: Any, mode: str = "reduced") -> Any:
    """There is no gradient."""
    return _results(ops.QR(mode), float_matrix(a, "qr"))


def _least_squares(x: Any, y: Any, rcond: Any) -> list[Variable]:
    cutoff = of_rank(rcond, 0, "lstsq: rcond")
    return list(ops.LeastSquares().apply(*linear_system(x, y, "lstsq"), cutoff).outputs)


def alloc_diag(x: Any, offset: int = 0) -> Variable:
    """The square matrix with the vector `x` on diagonal `offset`, and zeros elsewhere."""
    return diagonals.diag(of_rank(x, 1, "the argument of alloc_diag"), offset)


def extract_diag(x: Any) -> Variable:
    """The main diagonal of a matrix."""
    return diagonals.diagonal(x)


def diag(x: Any) -> Variable:
    return extract_diag(x) if as_tensor_variable(x).ndim == 2 else alloc_diag(x)


def trace(X: Any) -> Variable:
    return extract_diag(X).sum()


def matrix_dot(*args: Any) -> Variable:
    """The product of any number of matrices, from left to right."""
    return reduce(dot, map(as_tensor_variable, args))


def matrix_power(M: Any, n: int) -> Variable:
    """By repeated squaring. A negative power is one of the inverse."""
    x, power = of_rank(M, 2, "the argument of matrix_power"), fixed_int(n, "matrix_power: n")
    if power <= 0:
        return matrix_power(matrix_inverse(x), -power) if power else diagonals.identity_like(x)
    if power == 1:
        return x
    even = matrix_power(dot(x, x), power // 2)
    return dot(even, x) if power % 2 else even


def norm(x: Any, ord: Any = None) -> Variable:
    """As NumPy's, of a vector or a matrix. The infinite orders may be given as "inf" and "-inf"."""
    size = abs(as_float(x))
    if size.ndim not in (1, 2):
        raise (NotImplementedError if size.ndim else ValueError)("norm needs a vector or a matrix")
    if ord is None or (ord == "fro" and size.ndim == 2):
        return root_of_sum(sqr(as_float(x)).sum(), sqrt)
    order = float(ord) if ord in ("inf", "-inf") else ord
    if size.ndim == 1 and not isinstance(order, str):
        return size.norm(order) if order else neq(size, 0).sum()
    if size.ndim == 2 and order == "nuc":
        return _singular_values(x).sum()
    if isinstance(order, str) or abs(order) not in (1, 2, float("inf")):
        raise ValueError(f"there is no norm of order {ord!r} for {size.ndim} dimensions")
    parts = _singular_values(x) if abs(order) == 2 else size.sum(0 if abs(order) == 1 else 1)
    return parts.max() if order > 0 else parts.min()


def _singular_values(x: Any) -> Variable:
    return ops.SVD(compute_uv=False)(as_float(x))


def _as_square(x: Variable, rows: int) -> Variable:
    sizes = sizes_of(x)
    if not 0 < rows < x.ndim:
        raise ValueError(f"cannot take {rows} of the {x.ndim} axes of `{x}` as a matrix's rows")
    return reshape(x, [mul(*sizes[:rows]), mul(*sizes[rows:])])


def tensorinv(a: Any, ind: int = 2) -> Variable:
    """The inverse under `tensordot(..., a, ind)`."""
    x = as_tensor_variable(a)
    return reshape(matrix_inverse(_as_square(x, ind)), sizes_of(x)[ind:] + sizes_of(x)[:ind])


def tensorsolve(a: Any, b: Any, axes: Sequence[int] | None = None) -> Variable:
    """The x with `tensordot(a, x, x.ndim) = b`, after `axes` of `a` are moved to its end."""
    x, y = as_tensor_variable(a), as_tensor_variable(b)
    moved = [axes_of(axis, x.ndim)[0] for axis in axes or ()]
    x = dimshuffle(x, [axis for axis in range(x.ndim) if axis not in moved] + moved)
    solution = ops.Solve()(*linear_system(_as_square(x, y.ndim), y.flatten(), "tensorsolve"))
    return reshape(solution, sizes_of(x)[y.ndim :])


MatrixInverse, MatrixPinv, Det = op_class(matrix_inverse), op_class(pinv), op_class(det)
Eig, Eigh, SVD = op_class(eig), op_class(eigh, "UPLO"), op_class(svd, "full_matrices", "compute_uv")
QRFull = QRIncomplete = op_class(qr, "mode")
TensorInv, TensorSolve = op_class(tensorinv, "ind"), op_class(tensorsolve, "axes")
AllocDiag = op_class(alloc_diag, "offset")
ExtractDiag = op_class(diagonals.diagonal, "offset", "axis1", "axis2")
lstsq = op_class(_least_squares)  # Theano has no function for it
lstsq.__doc__ = "`lstsq()(a, b, rcond)` gives the solution, the residuals, the rank and the singular values."
