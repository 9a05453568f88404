"""What all generators share: templates in, one module and a list of launches out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import replace
from functools import cache
from itertools import filterfalse
from pathlib import Path
from typing import Any, ClassVar

from graphc.backends.hoisting import hoisted, is_prepared_from
from graphc.backends.printer import Printer, Scope
from graphc.backends.script import Item, Launch, Repeat
from graphc.backends.spelling import Helpers, Spelling, storage_name, type_name
from graphc.graph.sizes import Size, derived, hint, minimum, wrapped
from graphc.plan.clock import Tick
from graphc.plan.expr import Bisect, Buffer, Fold, neutral
from graphc.plan.kernels import Custom, Kernel, LoopKernel, Prepared, is_empty
from graphc.plan.loops import Parallelism
from graphc.plan.problems import Method, Problem
from graphc.plan.target import Target
from graphc.runtime.program import TICK

Parameters = Sequence[tuple[str, str]]  # the type and name of each: pointers, then sizes

# Marks for what is known only once a kernel has been printed.
NAME, _PARAMETERS, _NAMES, _ARGUMENTS = (f"\x01{mark}\x01" for mark in range(4))


@cache
def _environment(folder: Path, dialect: str, spelling: Spelling) -> Any:
    import jinja2  # only when a plan is made, so that importing graphc stays quick

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([folder, Path(__file__).with_name("templates")]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.filters.update(ctype=type_name, storage=storage_name)
    environment.globals.update(
        neutral=lambda combine, dtype: spelling.literal(neutral(combine, dtype).value, dtype),
        cast=spelling.cast,
        dialect=dialect,
        zip=zip,
        verbatim=lambda name: (folder / name).read_text(),
    )
    return environment


def _as_int64(size: Size) -> Size:
    """A stride can overflow where no index reaches it, as in a slice with a huge step."""
    return size if abs(hint(size)) < 2**63 else derived(wrapped, size)


class Generator:
    """Writes the source of one plan. Kernels that come out alike, as in repeated layers, are kept once.

    It may go on to more plans. Its source then has all their kernels, and serves those of its `index_bits`.
    """

    templates: ClassVar[Path]
    suffix: ClassVar[str]
    parallelism: Parallelism
    spelling = Spelling()
    index_bits = 64  # in the latest `source`
    stops_at_checks: ClassVar[bool] = (
        False  # the device ends a run at a failed step, so updates can be in place
    )
    reads_strides: ClassVar[bool] = (
        False  # its arguments stay where they are, so they can be read as they lie
    )
    arena_in_pieces: ClassVar[bool] = False  # one allocation cannot take all of the device's memory
    unsigned_ranges: ClassVar[bool] = False  # both ends of a range are tested by one comparison

    def __init__(self, target: Target) -> None:
        self.target = target
        self.functions: dict[str, str] = {}  # by name
        self._names: dict[str, str] = {}  # by text
        self._helpers: Helpers = set()

    def methods(self, problem: Problem) -> Iterable[Method]:
        raise NotImplementedError

    def launches(self, kernel: Kernel, unchanging: Set[Buffer]) -> Iterator[Launch]:
        """What is packed from `unchanging` buffers will be packed only once."""
        raise NotImplementedError

    def script(self, kernels: Sequence[Kernel], unchanging: set[Buffer] | None = None) -> list[Item]:
        """What is prepared from `unchanging` buffers is added to them."""
        script: list[Item] = []
        unchanging = set() if unchanging is None else unchanging
        for k in self.joined(list(filterfalse(is_empty, kernels))):
            if isinstance(k, LoopKernel):
                script += self._loop(k, unchanging)
            elif isinstance(k, Tick):
                sizes = [("i64", k.step), ("i64", k.steps)]
                script.append(Launch(TICK, [k.totals], sizes, 1, written=frozenset([k.totals])))
            elif isinstance(k, Prepared):
                for launch in self.launches(k.kernel, unchanging):
                    script.append(launch := replace(launch, prepares=True))
                    unchanging |= launch.written if is_prepared_from(launch, unchanging) else set()
            else:
                script += self.launches(k, unchanging)
        return script

    def _loop(self, k: LoopKernel, outer: Set[Buffer]) -> list[Item]:
        """Nothing is kept between calls for a body that seldom runs."""
        outer = frozenset() if k.is_rare else outer
        always, body = hoisted(self.script(k.body, {*outer, *k.unchanging}), outer, across_calls=True)
        before, body = hoisted(body, {*k.unchanging, *(b for launch in always for b in launch.written)})
        loop = Repeat(k.step.extent, k.cursors, body, k.stop)
        return [
            *always,
            *([Repeat(minimum(1, loop.count), k.cursors, before, k.stop)] if before else []),
            loop,
        ]

    def joined(self, kernels: Sequence[Kernel]) -> Sequence[Kernel]:
        """Those of a step, or of a loop's body, with the neighbours that the device can run as one."""
        return kernels

    def arranged(self, script: Sequence[Item]) -> Sequence[Item]:
        """The whole plan's script, with whatever the device gains by joining launches."""
        return script

    def source(self, counts: Sequence[Size]) -> str:
        """`counts` holds the elements of every tensor, for the width of an index."""
        raise NotImplementedError

    def _module(self, file: str, **context: Any) -> str:
        return self._fill(
            file, context | {"helpers": sorted(self._helpers), "functions": self.functions.values()}
        )

    def _render(self, template: str, **context: Any) -> str:
        return self._fill(f"{template}{self.suffix}.j2", context)

    def _fill(self, file: str, context: dict[str, Any]) -> str:
        environment = _environment(self.templates, self.target.dialect, self.spelling)
        text: str = environment.get_template(file).render(context)
        return text

    def emit(
        self,
        template: str,
        kernel: Kernel,
        tasks: Size,
        block: tuple[Size, Size] = (1, 1),
        rereads: bool = False,
        **context: Any,
    ) -> Launch:
        """`rereads` says that a thread may load what another has stored."""

        def print_fold(fold: Fold, result: str, scope: Scope) -> str:
            plain = "bisect.j2" if isinstance(fold, Bisect) else "fold.j2"
            name = plain if fold.row is None else f"row_fold{self.suffix}.j2"
            return self._fill(name, context | {"fold": fold, "result": result, "scope": scope})

        printer = Printer(print_fold, self.spelling, self.unsigned_ranges)
        context.update(k=kernel, top=printer.top)
        context.update(size=printer.size, pointer=printer.pointer, combine=printer.combine)
        context.update(name=NAME, names=_NAMES, parameters=_PARAMETERS, arguments=_ARGUMENTS)
        text = printer.finish(self._render(template, **context))
        parameters = printer.parameters(rereads)
        self._helpers |= printer.helpers
        types = [ctype for ctype, _ in parameters[len(printer.pointers) :]]
        sizes = list(zip(types, map(_as_int64, printer.sizes), strict=True))
        launch = Launch(
            template, list(printer.pointers), sizes, tasks, block, written=frozenset(printer.written)
        )
        return self._defined(launch, text, parameters)

    def _defined(self, launch: Launch, text: str, parameters: Parameters) -> Launch:
        """`launch` names a template. It comes to name `text`, with the parameters in their places."""
        unpacked = (
            f"({ctype.removesuffix(' __restrict__')})arg[{i}]" for i, (ctype, _) in enumerate(parameters)
        )
        text = text.replace(_PARAMETERS, ", ".join(f"{ctype} {name}" for ctype, name in parameters))
        text = text.replace(_ARGUMENTS, ", ".join(unpacked))
        text = text.replace(_NAMES, ", ".join(name for _, name in parameters))
        return replace(launch, function=self._named(launch.function, text))

    def custom(self, k: Custom, tasks: Size, block: tuple[Size, Size] = (1, 1), **context: Any) -> Launch:
        def body(pointer: Callable[[Buffer, bool], str], size: Callable[[Size], str]) -> str:
            return k.body(self.target.dialect, pointer, storage_name, size)

        launch = self.emit("custom", k, tasks, block, body=body, **context)
        return replace(launch, method=k.method(self.target.dialect))

    def _named(self, template: str, text: str) -> str:
        name = self._names.setdefault(text, f"{template}_{len(self._names)}")
        self.functions[name] = text.replace(NAME, name)
        return name
