"""The printer: scalar expressions as statements of any dialect, inside the loops that a template writes.

A template opens a `Scope` for each of its loops, marks with `{{ scope }}` where that scope's statements
go, and asks for values and stores. Each value is computed once, in the outermost scope that has all the
loop variables it depends on.
"""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from itertools import count

from graphc.backends.spelling import Helpers, Spelling, storage_name, type_name
from graphc.graph.sizes import Size, Varying, equal, never_negative
from graphc.graph.traversal import postorder
from graphc.plan.expr import (
    Buffer,
    Call,
    Expr,
    Fold,
    IndexValue,
    Literal,
    Load,
    Named,
    NotNegative,
    Store,
    Tally,
    parts,
)
from graphc.plan.index import Axis, Computed, Index, Term

LARGEST_NARROW = 2**30  # sizes below this fit a 32-bit index, with room for a tile's overhang
_MARK = re.compile(r"^( *)\x00(\d+)\x00\n", re.MULTILINE)

PrintFold = Callable[[Fold, str, "Scope"], str]  # the loop that leaves a fold's result in the named variable


class Printer:
    """Prints one kernel, and collects its parameters."""

    def __init__(self, print_fold: PrintFold, spelling: Spelling, unsigned_ranges: bool) -> None:
        self.print_fold, self.spelling, self.unsigned_ranges = print_fold, spelling, unsigned_ranges
        self.pointers: dict[Buffer, str] = {}
        self.written: set[Buffer] = set()
        self.sizes: dict[Varying, str] = {}
        self.helpers: Helpers = set()
        self.scopes: list[Scope] = []
        self.top = Scope(self, None, {})
        self._numbers = count()

    def fresh(self, prefix: str = "v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def pointer(self, buffer: Buffer, write: bool = False) -> str:
        if write:
            self.written.add(buffer)
        return self.pointers.setdefault(buffer, f"p{len(self.pointers)}")

    def size(self, size: Size) -> str:
        if isinstance(size, Varying):
            return self.sizes.setdefault(size, f"s{len(self.sizes)}")
        return str(size)

    def combine(self, function: str, dtype: str, *arguments: str) -> str:
        return self.spelling.call(function, arguments, [dtype] * len(arguments), dtype, self.helpers)

    def parameters(self, rereads: bool) -> list[tuple[str, str]]:
        """The type and name of each parameter: pointers, then sizes."""

        def pointer_to(buffer: Buffer) -> str:
            ctype, is_written = storage_name(buffer.dtype), buffer in self.written
            return f"{'const ' * (not is_written)}{ctype}*{' __restrict__' * (not (is_written and rereads))}"

        pointers = [(pointer_to(buffer), name) for buffer, name in self.pointers.items()]
        sizes = [
            ("idx" if -LARGEST_NARROW < s < LARGEST_NARROW else "i64", name) for s, name in self.sizes.items()
        ]
        return pointers + sizes

    def finish(self, text: str) -> str:
        """`text` with each scope's statements in the place of its mark."""

        def statements(mark: re.Match[str]) -> str:
            return textwrap.indent("".join(line + "\n" for line in self.scopes[int(mark[2])].lines), mark[1])

        while _MARK.search(text):
            text = _MARK.sub(statements, text)
        return text


class Scope:
    def __init__(self, printer: Printer, parent: Scope | None, names: dict[Axis, str]) -> None:
        self.printer, self.parent = printer, parent
        self.names: dict[Axis, str] = {**(parent.names if parent else {}), **names}
        self.lines: list[str] = []
        self._own = frozenset(names)
        self._values: dict[Expr, str] = {}
        self._by_text: dict[tuple[str, str], str] = {}
        self._has_masks = True
        self._addresses: dict[Load | Store, str] = {}
        self._number = len(printer.scopes)
        printer.scopes.append(self)

    def __str__(self) -> str:
        return f"\x00{self._number}\x00"

    def at(self, *bindings: tuple[Axis | Named, str]) -> Scope:
        """An inner scope, in which each axis or named value is the given variable of the template."""
        return Scope(
            self.printer, self, {(k.axis if isinstance(k, Named) else k): name for k, name in bindings}
        )

    def split(self, axes: Sequence[Axis], flat: str) -> Scope:
        """An inner scope, in which the variable `flat` counts through `axes` in row-major order."""
        inner = Scope(self.printer, self, dict.fromkeys(axes, "0"))
        moving = [axis for axis in axes if axis.extent != 1]
        for axis in moving[:0:-1]:
            extent = self.printer.size(1 if equal(axis.extent, 0) else axis.extent)
            inner.names[axis] = inner._define("idx", f"REM({flat}, {extent})", axis.name)
            flat = inner._define("idx", f"QUOT({flat}, {extent})", "q")
        inner.names.update(dict.fromkeys(moving[:1], flat))
        return inner

    def without_masks(self, addresses: dict[Load | Store, str]) -> Scope:
        """Here a load is made even if its guard is false: from its buffer's first element, which must exist.

        The template has worked out `addresses` itself, and knows them to be in range.
        """
        self._has_masks, self._addresses = False, addresses
        return self

    def value(self, expr: Expr) -> str:
        """A variable or literal that holds `expr`."""

        def pending(item: Expr) -> Iterable[Expr]:
            return () if isinstance(item, Fold) or item in self._home(item.axes)._values else parts(item)

        for item in postorder([expr], pending):
            home = self._home(item.axes)
            if item not in home._values:
                home._values[item] = home._compute(item)
        return self._home(expr.axes)._values[expr]

    def values(self, exprs: Iterable[Expr]) -> str:
        """As the arguments of a call."""
        return ", ".join(map(self.value, exprs))

    def provide(self, expr: Expr, variable: str, form: str) -> str:
        """The template holds `expr` itself, as `form` of `variable`."""
        self._values[expr] = form.format(variable)
        return variable

    def store(self, stores: Sequence[Store]) -> Scope:
        """All values come first, so a store may replace what another's value is made from."""
        lines = []
        for store in stores:
            home = self._home(store.when.axes | store.value.axes | store.address.axes) if store.when else self
            target = f"{self.printer.pointer(store.buffer, write=True)}[{self._address(store)}]"
            condition = f"if ({self.value(store.when)}) " if store.when else ""
            value = self.value(store.value)
            statement = f"{target} {'+=' if isinstance(store, Tally) else '='} {value};"
            statement = f"atomicAdd(&{target}, {value});" if store.adds else statement
            lines.append((home, condition + statement))
        for home, line in lines:
            home.lines.append(line)
        return self

    def index(self, index: Index, widen: str = "") -> str:
        size = self.printer.size
        terms = [widen + self._term(t) + ("" if k == 1 else f" * {size(k)}") for t, k in index.terms.items()]
        if index.offset != 0 or not terms:
            terms.append(size(index.offset))
        return " + ".join(terms).replace("+ -", "- ")

    def _home(self, axes: frozenset[Axis]) -> Scope:
        scope = self
        while scope.parent and scope._own.isdisjoint(axes):
            scope = scope.parent
        return scope

    def _define(self, ctype: str, text: str, prefix: str = "v") -> str:
        if (ctype, text) not in self._by_text:
            self._by_text[ctype, text] = name = self.printer.fresh(prefix)
            self.lines.append(f"const {ctype} {name} = {text};")
        return self._by_text[ctype, text]

    def _term(self, term: Term) -> str:
        if isinstance(term, Axis):
            return self.names[term]
        home = self._home(term.axes)
        if isinstance(term, Computed):
            return home._define("idx", f"(idx){home.value(term.value)}", "q")
        operation = "REM" if term.remainder else "QUOT"
        return home._define("idx", f"{operation}({home.index(term.of)}, {self.printer.size(term.by)})", "q")

    def _address(self, access: Load | Store) -> str:
        return self._addresses.get(access) or self.index(access.address)

    def _load(self, load: Load) -> str:
        pointer, address = self.printer.pointer(load.buffer), self._address(load)
        if not load.guard:
            return f"{pointer}[{address}]"
        guard = self.value(load.guard)
        if self._has_masks:
            return f"{guard} ? {pointer}[{address}] : 0"
        address = address if load in self._addresses else f"({address}) * {guard}"
        return f"{guard} ? {self._define(type_name(load.dtype), f'{pointer}[{address}]')} : 0"

    def _compute(self, expr: Expr) -> str:
        spelling = self.printer.spelling
        match expr:
            case Literal():
                return spelling.literal(expr.value, expr.dtype)
            case Named():
                return self.names[expr.axis]
            case Fold():
                name = self.printer.fresh()
                self.lines.append(self.printer.print_fold(expr, name, self).rstrip())
                return name
            case NotNegative():
                text = f"{self.index(expr.index)} >= 0"
            case IndexValue():
                text = self.index(expr.index, widen="(i64)")
            case Load():
                text = self._load(expr)
            case Call(function="cast", arguments=[x]):
                text = spelling.cast(self.value(x), x.dtype, expr.dtype)
            case Call(function="and", arguments=[NotNegative(index=low), NotNegative(index=high)]) if (
                self.printer.unsigned_ranges
                and not (last := low + high).terms
                and never_negative(last.offset)
            ):
                text = f"WITHIN({self.index(low)}, {self.index(last)})"
            case Call():
                arguments, dtypes = [*map(self.value, expr.arguments)], [x.dtype for x in expr.arguments]
                text = spelling.call(expr.function, arguments, dtypes, expr.dtype, self.printer.helpers)
        return self._define(type_name(expr.dtype), text)
