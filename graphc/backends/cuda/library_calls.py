"""A product as a call of cuBLAS or cuDNN, with copies in front and the store hook behind where need be."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from graphc.backends.cuda.kernels import LibraryCall
from graphc.backends.cuda.libraries import Convolution, Gemm, Routine
from graphc.backends.cuda.products import Product, matrix_order, result_order
from graphc.backends.cuda.rearranging import rearranging
from graphc.backends.cuda.staging import Copies, Stager, is_dense, mirror
from graphc.backends.cuda.vectors import bare_load
from graphc.graph.sizes import concrete, product
from graphc.ops.conv import Conv, ConvGradInput, ConvGradWeights, ConvOp
from graphc.plan.expr import Buffer, Call, Expr, Load, Named, flat_axis
from graphc.plan.index import Position, flatten, probed
from graphc.plan.kernels import Kernel
from graphc.plan.lowering import Operand, Site


@dataclass(frozen=True)
class Epilogue:
    """A store hook that a library can do itself."""

    result: Buffer
    bias: Buffer | None


def _is_flipped(site: Site) -> bool:
    return isinstance(site.node.op, ConvGradWeights) and site.node.op.geometry.flip


def epilogue_of(site: Site) -> Epilogue | None:
    order, (_, at), total = result_order(site), probed(site.shape), Named(site.dtype)
    store, *others = site.store(at, total)
    if others or _is_flipped(site) or not is_dense(store, at, site.shape, order):
        return None
    value, bias = store.value, None
    if not isinstance(site.node.op, ConvGradInput | ConvGradWeights):
        match value:
            case Call(function="add", arguments=[Load() as load, x] | [x, Load() as load]):
                if is_dense(load, (at[order[-1]],), (site.shape[order[-1]],), None):
                    value, bias = x, load.buffer
    return Epilogue(store.buffer, bias) if value is total else None


def library_forms(product: Product, copies: Copies) -> Iterator[LibraryForm]:
    """With the bias in the call; and also without, since cuDNN then has more algorithms."""
    yield LibraryForm(product, copies, fuse=True)
    if (fused := epilogue_of(product.site)) and fused.bias:
        yield LibraryForm(product, copies, fuse=False)


class LibraryForm:
    """`problem` is None if no library could take the product."""

    def __init__(self, of: Product, copies: Copies, fuse: bool) -> None:
        self._site, self._precision, self._stager = of.site, of.precision, Stager(copies)
        self._epilogue = epilogue_of(of.site) if fuse else None
        self._operands: list[Buffer] = []
        self._bias = bool(self._epilogue and self._epilogue.bias)
        op = of.site.node.op
        self.problem: Convolution | Gemm | None = None
        # A routine is checked at one size, and at another it may be a different algorithm, or refuse.
        if all(isinstance(n, int) for x in of.site.inputs[:2] for n in (*x.shape, *of.site.shape)):
            self.problem = self._convolution(op) if isinstance(op, ConvOp) else self._gemm()

    def name(self, routine: Routine) -> str:
        return f"{routine.name} with its bias" if self._bias else routine.name

    def kernels(self, routine: Routine, remark: str = "") -> list[Kernel]:
        site, order = self._site, result_order(self._site)
        fused = self._epilogue or Epilogue(Buffer(site.dtype, product(site.shape)), None)
        left, right = self._operands
        call = LibraryCall(routine, left, right, fused.result, fused.bias, self.name(routine) + remark)

        def read(at: Position) -> Expr:
            at = mirror(at, site.shape) if _is_flipped(site) else at
            return Load(site.dtype, fused.result, flatten(at, site.shape, order))

        hook = [] if self._epilogue else [rearranging(site.shape, read, site.store)]
        return [*self._stager.commit(), call, *hook]

    def _gemm(self) -> Gemm | None:
        a, b = self._site.inputs
        left, right = self._strides(a), self._strides(b)
        if not (left and right):
            return None
        batch, rows, columns, depth = concrete((product(a.shape[:-2]), *self._site.shape[-2:], a.shape[-1]))
        dtype = "bfloat16" if self._precision == "bfloat16" else "float32"
        return Gemm(batch, rows, columns, depth, left, right, dtype, self._precision == "tf32", self._bias)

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

    def _convolution(self, op: ConvOp) -> Convolution | None:
        """Under bfloat16 it runs in TF32, since cuDNN would round its results to bfloat16 as well."""
        site, geometry = self._site, op.geometry
        (a, b), result = (concrete(x.shape) for x in site.inputs[:2]), concrete(site.shape)
        kind: Literal["forward", "images", "weights"]
        if isinstance(op, Conv):
            kind, images, filters, maps = "forward", a, b, result
        elif isinstance(op, ConvGradInput):
            kind, images, filters, maps = "images", result, a, b
        else:
            kind, images, filters, maps = "weights", a, result, b
        pads = geometry.pads(filters[2:])
        if any(low != high for low, high in pads):
            return None
        is_filters = (isinstance(op, ConvGradInput), isinstance(op, Conv))
        self._operands = [
            self._stager.dense(x, result_order(site), flip=geometry.flip and flips)
            for x, flips in zip(site.inputs, is_filters, strict=False)
        ]
        return Convolution(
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
