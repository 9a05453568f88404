"""A plan as users see it: its steps, what each fuses, and the generated source."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from graphc.graph.report import counted


@dataclass(frozen=True)
class Step:
    """`ops` names the nodes that are computed together. `source` holds the step's kernels.

    `body` holds the steps inside a loop or a branch. `method` names the algorithm, where there is a choice.
    `reasons` say why it is not fused with the steps before it, or why it runs on the host.
    """

    number: str  # such as "3", or "3.1" in a body
    ops: tuple[str, ...]
    title: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    built_at: str
    kernels: int = 0
    source: str = ""
    body: tuple[Step, ...] = ()
    method: str = ""
    reasons: tuple[str, ...] = ()
    module: str = ""  # such as "layer4.1.conv2": that of its costliest op

    def walk(self) -> Iterator[Step]:
        """Itself, then all the steps inside it."""
        yield self
        for step in self.body:
            yield from step.walk()

    def _lines(self, reasons: bool) -> Iterator[str]:
        indent = "    " * self.number.count(".")
        title = f"{self.title}, by {self.method}" if self.method else self.title
        where = ", ".join(filter(None, [self.module, self.built_at]))
        yield f"{indent}{self.number:>4}  {title}" + f"    [{where}]" * bool(where)
        if self.writes:
            yield f"{indent}        {', '.join(self.reads) or 'nothing'} -> {', '.join(self.writes)}"
        yield from (f"{indent}        - {reason}" for reason in self.reasons if reasons)


def _bytes(count: int) -> str:
    unit, name = next((pair for pair in ((1e9, "GB"), (1e6, "MB")) if count >= pair[0]), (1e3, "kB"))
    return f"{count / unit:.1f} {name}"


@dataclass(frozen=True)
class Plan:
    """What a call with given shapes runs. `source` has a module for cc or nvcc per native segment.

    `arena_bytes` is the memory of its intermediates, with those that pass from one segment to another.
    `launches` counts those of one call, with loops written out. `traffic` is the bytes that they read and
    write, each buffer once per launch. `advice` says how a setting could make it quicker.
    """

    target: str
    inputs: tuple[str, ...]
    steps: tuple[Step, ...]
    source: str
    arena_bytes: int
    note: str = ""
    launches: int = 0
    traffic: int = 0
    advice: str = ""

    def walk(self) -> Iterator[Step]:
        """Every step, with those inside loops and branches."""
        return (inner for step in self.steps for inner in step.walk())

    def __str__(self) -> str:
        return self.text()

    def text(self, reasons: bool = False) -> str:
        size = counted(len(self.steps), "step")
        remarks = [f"({text})" for text in (self.note, self.advice) if text]
        if self.target != "numpy":
            kernels = sum(step.kernels for step in self.steps)
            size += f", {counted(kernels, 'kernel')}, {self.arena_bytes / 2**20:.2f} MiB of intermediates"
            launches = f"{self.launches:,} launch{'es' * (self.launches != 1)}"
            remarks.append(f"A call: {launches}, {_bytes(self.traffic)} read and written")
        lines = [f"Plan for {self.target}: {size}", *(f"  {remark}" for remark in remarks)]
        lines += [f"  in  {text}" for text in self.inputs]
        lines += [line for step in self.walk() for line in step._lines(reasons)]
        if any("*" in text for text in self.inputs):
            lines.append("  A size marked * has been seen to vary, and is an argument of the kernels.")
        return "\n".join(lines)
