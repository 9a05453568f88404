"""A user's op that has kernels of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from numbers import Integral

from graphc.graph.errors import CompileError, ShapeError
from graphc.graph.op import Known
from graphc.graph.sizes import Shape, Size, derived, hint, is_concrete
from graphc.graph.types import Array
from graphc.ops.python import Performed

LANGUAGES = {"c": "C", "cuda": "CUDA", "opencl": "OpenCL"}


@dataclass(frozen=True)
class Tensor:
    """What a template is told of an input or output. Each field is C, and so is the tensor: its pointer."""

    pointer: str
    ctype: str
    shape: Sequence[str]
    size: str

    def __str__(self) -> str:
        return self.pointer


class Templated(Performed):
    """Without templates for both C and CUDA, it is a step of the host, which knows the device."""

    templates: tuple[tuple[str, str], ...]  # by language
    native: bool

    @property
    def on_host(self) -> bool:  # type: ignore[override]
        return not self.native

    def serves(self, language: str | None) -> bool:
        return language in dict(self.templates)

    def language_for(self, dialect: str) -> str:
        """An op with templates for C and CUDA is a kernel everywhere. Plain CUDA is OpenCL too."""
        return dialect if self.serves(dialect) else "cuda"

    def as_native(self) -> Templated:
        return replace(self, native=True)

    def render(self, language: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> str:
        import jinja2

        try:
            template = jinja2.Template(
                dict(self.templates)[language],
                undefined=jinja2.StrictUndefined,
                trim_blocks=True,
                lstrip_blocks=True,
            )
            return str(template.render(op=self.op, inputs=inputs, outputs=outputs))
        except jinja2.TemplateError as error:
            line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise CompileError(f"the {LANGUAGES[language]} template of {self}{line}: {error}") from None

    def shape(self, *inputs: Known) -> list[Shape]:
        sizes = [size for x in inputs for size in x.shape]
        if not all(map(is_concrete, sizes)):
            return self.output_shapes([x.shape for x in inputs])
        self.checked_shapes([tuple(map(hint, x.shape)) for x in inputs])
        return [
            tuple(
                1 if one else derived(_Asked(self, (n, axis)), *sizes)
                for axis, one in enumerate(t.broadcastable)
            )
            for n, t in enumerate(self.output_types)
        ]

    def items(self, shapes: Sequence[Shape]) -> Size:
        """How many times the template runs."""
        return derived(_Asked(self, None), *(size for shape in shapes for size in shape))

    def output_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        if not hasattr(self.op, "infer_shape"):
            return list(shapes[:1]) * len(self.output_types)
        try:
            return [tuple(shape) for shape in self.op.infer_shape(self.stand_in(), list(shapes))]
        except (ValueError, TypeError, AssertionError) as error:
            raise ShapeError(str(error) or "infer_shape refuses these shapes") from error

    def checked_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        found = self.output_shapes(shapes)
        if list(map(len, found)) != [t.ndim for t in self.output_types] or not all(
            isinstance(size, Integral) and (size == 1 if one else int(size) >= 0)
            for shape, t in zip(found, self.output_types, strict=True)
            for size, one in zip(shape, t.broadcastable, strict=True)
        ):
            types = ", ".join(map(str, self.output_types))
            raise ShapeError(
                f"its outputs ({types}) cannot have the shapes {found}", "infer_shape gives those."
            )
        return found

    def reference(self, *inputs: Array) -> list[Array]:
        declared, results = (
            self.checked_shapes([x.shape for x in inputs]),
            super().reference(*(x.copy() for x in inputs)),
        )
        if (made := [x.shape for x in results]) != declared:
            raise ShapeError(f"perform gives the shapes {made}, but infer_shape {declared}")
        return results


@dataclass(frozen=True)
class _Asked:
    """A size as a function of the inputs' sizes, so that a user's code sees plain integers."""

    op: Templated
    axis: tuple[int, int] | None  # of an output; None for the count of items

    def __call__(self, *sizes: int) -> int:
        rest, own = iter(sizes), self.op.op
        shapes = [tuple(islice(rest, t.ndim)) for t in self.op.input_types]
        outputs = self.op.checked_shapes(shapes)
        if self.axis:
            return int(outputs[self.axis[0]][self.axis[1]])
        if hasattr(own, "work_items"):
            return max(0, int(own.work_items(self.op.stand_in(), shapes)))
        return math.prod(map(int, outputs[0]))
