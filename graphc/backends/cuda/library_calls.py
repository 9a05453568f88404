"""A product as a call of cuBLAS or cuDNN, with copies in front and the epilogue behind where need be."""

from __future__ import annotations

from collections.abc import Iterator

from graphc.backends.cuda.kernels import LibraryCall
from graphc.backends.cuda.libraries import ConvDescriptor, GemmDescriptor, Routine, RoutineKey
from graphc.backends.cuda.product import Product
from graphc.backends.cuda.rearranging import rearranging
from graphc.backends.cuda.staging import Stager, matrix_order, mirror
from graphc.backends.cuda.vectors import bare_load
from graphc.graph.sizes import concrete, product
from graphc.plan.expr import Buffer, Expr, Load, flat_axis
from graphc.plan.index import Position, flatten, probed
from graphc.plan.kernels import Kernel
from graphc.plan.operands import BiasEpilogue, Operand
from graphc.plan.problems import ConvProblem, ProductProblem


def _is_flipped(problem: ProductProblem) -> bool:
    return isinstance(problem, ConvProblem) and problem.kind == "weights" and problem.geometry.flip


def library_epilogue(problem: ProductProblem) -> BiasEpilogue | None:
    """The problem's epilogue, if a library can do it itself."""
    simple = None if _is_flipped(problem) else problem.epilogue.as_bias(problem.result_order)
    is_gradient = isinstance(problem, ConvProblem) and problem.kind != "forward"
    return None if simple and simple.bias and is_gradient else simple


def library_forms(product: Product) -> Iterator[LibraryForm]:
    """With the bias in the call; and also without, since cuDNN then has more algorithms."""
    yield LibraryForm(product, fuse=True)
    if (fused := library_epilogue(product.problem)) and fused.bias:
        yield LibraryForm(product, fuse=False)


class LibraryForm:
    """`descriptor` is None if no library could take the product."""

    def __init__(self, of: Product, fuse: bool) -> None:
        self._problem = problem = of.problem
        self._precision, self._stager = of.precision, Stager(problem.copies)
        self._epilogue = library_epilogue(problem) if fuse else None
        self._operands: list[Buffer] = []
        self._bias = bool(self._epilogue and self._epilogue.bias)
        self.descriptor: ConvDescriptor | GemmDescriptor | None = None
        # A routine is checked at one size, and at another it may be a different algorithm, or refuse.
        if all(isinstance(n, int) for n in (*problem.left.shape, *problem.right.shape, *problem.shape)):
            self.descriptor = self._convolution(problem) if isinstance(problem, ConvProblem) else self._gemm()

    def name(self, routine: Routine) -> str:
        return f"{routine.name} with its bias" if self._bias else routine.name

    def kernels(self, routine: Routine, remark: str = "") -> list[Kernel]:
        problem, shape = self._problem, self._problem.shape
        result, bias = self._epilogue or (Buffer(problem.dtype, product(shape)), None)
        assert self.descriptor
        key, (left, right) = RoutineKey(self.descriptor, routine.name), self._operands
        call = LibraryCall(
            key, routine.workspace_bytes, left, right, result, bias, self.name(routine) + remark
        )

        def read(at: Position) -> Expr:
            at = mirror(at, shape) if _is_flipped(problem) else at
            return Load(problem.dtype, result, flatten(at, shape, problem.result_order))

        after = [] if self._epilogue else [rearranging(shape, read, problem.epilogue.stores)]
        return [*self._stager.commit(), call, *after]

    def _gemm(self) -> GemmDescriptor | None:
        a, b = self._problem.left, self._problem.right
        left, right = self._strides(a), self._strides(b)
        if not (left and right):
            return None
        batch, rows, columns, depth = concrete(
            (product(a.shape[:-2]), *self._problem.shape[-2:], a.shape[-1])
        )
        dtype = "bfloat16" if self._precision == "bfloat16" else "float32"
        return GemmDescriptor(
            batch, rows, columns, depth, left, right, dtype, self._precision == "tf32", self._bias
        )

    def _strides(self, x: Operand) -> tuple[int, int, int] | None:
        (batch, which), (axes, at) = flat_axis("batch", x.shape[:-2]), probed(x.shape[-2:])
        load = bare_load(self._stager.in_vectors(x, matrix_order(x), self._precision).at((*which, *at)))
        if (
            not load
            or load.guard
            or load.address.offset != 0
            or not set(load.address.terms) <= {batch, *axes}
        ):
            return None
        self._operands.append(load.buffer)
        each, row, column = (int(load.address.terms.get(axis, 0)) for axis in (batch, *axes))
        rows, columns = concrete(x.shape[-2:])
        apart = (column == 1 and row >= columns) or (row == 1 and column >= rows)
        return (each, row, column) if apart and each >= 0 else None

    def _convolution(self, problem: ConvProblem) -> ConvDescriptor | None:
        """Under bfloat16 it runs in TF32, since cuDNN would round its results to bfloat16 as well."""
        kind, geometry, operands = problem.kind, problem.geometry, (problem.left, problem.right)
        (a, b), result = (concrete(x.shape) for x in operands), concrete(problem.shape)
        roles = {"forward": (a, b, result), "images": (result, a, b), "weights": (a, result, b)}
        images, filters, maps = roles[kind]
        pads = geometry.pads(filters[2:])
        if any(low != high for low, high in pads):
            return None
        self._operands = [
            self._stager.dense(x, problem.result_order, flip=geometry.flip and is_filters)
            for x, is_filters in zip(operands, (kind == "images", kind == "forward"), strict=True)
        ]
        return ConvDescriptor(
            kind,
            images,
            filters,
            maps,
            geometry.stride,
            geometry.dilation,
            concrete(low for low, _ in pads),
            geometry.groups,
            self._precision != "float32",
            self._bias,
        )
