"""A product as a call of cuBLAS or cuDNN, with copies in front and the epilogue behind where need be."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from graphc.backends.cuda.kernels import LibraryCall
from graphc.backends.cuda.libraries import (
    ConvDescriptor,
    GemmDescriptor,
    Libraries,
    ProblemDescriptor,
    Routine,
    RoutineKey,
)
from graphc.backends.cuda.libraries.routine import MAX_WORKSPACE_BYTES, USUAL_WORKSPACE_BYTES
from graphc.backends.cuda.product import CudaProduct
from graphc.backends.gpu.rearranging import rearranging
from graphc.backends.gpu.staging import Stager, matrix_order, mirror
from graphc.backends.gpu.vectors import bare_load, operand_dtype
from graphc.graph.sizes import Shape, Size, ceil_div, hint, minimum, product
from graphc.graph.types import HALVES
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


def library_forms(product: CudaProduct) -> Iterator[LibraryForm]:
    """With the bias in the call; and also without, since the libraries then have more algorithms."""
    precisions, simple = [product.precision], library_epilogue(product.problem)
    is_permission = product.precision in HALVES and product.precision == product.target.flags.precision
    if is_permission and isinstance(product.problem, ConvProblem):
        precisions.append("tf32")  # few of cuDNN's engines write float32 from halves
    for precision in precisions:
        fused = simple if simple and simple.result.dtype in ("float32", precision) else None
        yield LibraryForm(product, precision, fused)
        if fused and fused.bias:
            yield LibraryForm(product, precision, None)


def by_name(libraries: Libraries, product: CudaProduct, method: str, remark: str) -> list[Kernel] | None:
    """The kernels of the method that a form gave this name, if it is still to be had."""
    forms = [form for form in library_forms(product) if method.endswith(form.suffix)]
    form = max(forms, key=lambda form: len(form.suffix))
    if not form.descriptor:
        return None
    name = method.removesuffix(form.suffix)
    routine = libraries.routine(RoutineKey(form.descriptor, name))
    return form.kernels(routine, remark, preferred=name) if routine else None


def _hints(sizes: Iterable[Size]) -> tuple[int, ...]:
    return tuple(map(hint, sizes))


class LibraryForm:
    """`descriptor` has the sizes of the call being planned. It is None if no library could take the product.

    With no `epilogue`, the library writes float32, and a kernel follows.
    """

    def __init__(self, of: CudaProduct, precision: str, epilogue: BiasEpilogue | None) -> None:
        self._problem = problem = of.problem
        self._precision, self._epilogue, self._stager = precision, epilogue, Stager(problem.copies)
        self._result = epilogue.result if epilogue else Buffer(problem.dtype, product(problem.shape))
        self._bias = epilogue.bias if epilogue else None
        self._operands: list[Buffer] = []
        self._sizes: Shape = ()
        self.suffix = " in TF32" * (precision != of.precision) + " with its bias" * bool(self._bias)
        self.descriptor: ProblemDescriptor | None = (
            self._convolution(problem) if isinstance(problem, ConvProblem) else self._gemm()
        )

    def name(self, routine: Routine) -> str:
        return routine.name + self.suffix

    def kernels(self, routine: Routine, remark: str = "", preferred: str = "") -> list[Kernel]:
        """`preferred` names the tuned routine, if this one only takes its place at the planned sizes."""
        problem, shape, name = self._problem, self._problem.shape, preferred or routine.name
        assert self.descriptor
        key, (left, right) = RoutineKey(self.descriptor, name), self._operands
        workspace, method = self._reserved(routine.workspace_bytes), name + self.suffix + remark
        call = LibraryCall(key, self._sizes, workspace, left, right, self._result, self._bias, method)

        def read(at: Position) -> Expr:
            at = mirror(at, shape) if _is_flipped(problem) else at
            return Load(problem.dtype, self._result, flatten(at, shape, problem.result_order))

        after = [] if self._epilogue else [rearranging(shape, read, problem.epilogue.stores)]
        return [*self._stager.commit(), call, *after]

    @property
    def _varies(self) -> bool:
        return not all(isinstance(size, int) for size in self._sizes)

    def _reserved(self, needed: int) -> Size:
        """Where sizes vary, the workspace grows with the tensors, and has room for another routine's."""
        if not self._varies:
            return needed
        elements: Size = sum(buffer.count for buffer in (*self._operands, self._result))
        return minimum(
            USUAL_WORKSPACE_BYTES + needed * ceil_div(elements, hint(elements)), MAX_WORKSPACE_BYTES
        )

    def _settings(self) -> tuple[str, str, bool, bool, bool]:
        """The last fields of both descriptors."""
        dtype, tf32 = operand_dtype(self._precision), self._precision == "tf32"
        return dtype, self._result.dtype, tf32, bool(self._bias), self._varies

    def _gemm(self) -> GemmDescriptor | None:
        a, b = self._problem.left, self._problem.right
        left, right = self._strides(a), self._strides(b)
        if not (left and right):
            return None
        extents = product(a.shape[:-2]), *self._problem.shape[-2:], a.shape[-1]
        self._sizes = *extents, *left, *right
        batch, rows, columns, depth = _hints(extents)
        return GemmDescriptor(batch, rows, columns, depth, _hints(left), _hints(right), *self._settings())

    def _strides(self, x: Operand) -> Shape | None:
        """The library says whether it can follow them."""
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
        return tuple(load.address.terms.get(axis, 0) for axis in (batch, *axes))

    def _convolution(self, problem: ConvProblem) -> ConvDescriptor:
        kind, geometry, operands = problem.kind, problem.geometry, (problem.left, problem.right)
        (a, b), result = (x.shape for x in operands), problem.shape
        roles = {"forward": (a, b, result), "images": (result, a, b), "weights": (a, result, b)}
        pre, post = zip(*geometry.pads(problem.kernel), strict=True)
        parts, dtype = (*roles[kind], pre, post), operand_dtype(self._precision)
        self._sizes = tuple(size for part in parts for size in part)
        self._operands = [
            self._stager.dense(x, problem.result_order, dtype, flip=geometry.flip and is_filters)
            for x, is_filters in zip(operands, (kind == "images", kind == "forward"), strict=True)
        ]
        images, filters, maps, before, after = map(_hints, parts)
        stride, dilation, groups = geometry.stride, geometry.dilation, geometry.groups
        return ConvDescriptor(
            kind, images, filters, maps, before, after, stride, dilation, groups, *self._settings()
        )
