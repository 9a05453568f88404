"""A linked script as a Program: the records of runtime/c/script.h, and the code that binds their sizes."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Sequence
from itertools import chain

from graphc.backends.linking import Linked
from graphc.backends.script import Banded, Item, Launch, Repeat, StatusCheck
from graphc.graph.sizes import Family, Size, atomic, minimum
from graphc.graph.tape import Tape, encoded
from graphc.plan.expr import Buffer
from graphc.runtime.program import (
    BANDED,
    CHECK,
    END,
    EXTERNAL,
    LAUNCH,
    NUMBER,
    REPEAT,
    TICK,
    KernelEntry,
    Output,
    Program,
)

_COUNTLESS = 2**30  # launches


def encode(
    linked: Linked,
    family: Family,
    stops_at_checks: bool = False,
    inputs: Sequence[int] | None = None,
    largest_bytes: Size = 0,
    checked_steps: Sequence[int] = (),
    in_place: dict[int, int] | None = None,
    strided: Sequence[int] = (),
    carried: dict[int, int] | None = None,
) -> Program:
    """`inputs` holds the position, among a call's values, of each of the script's inputs."""
    inputs = range(len(linked.inputs)) if inputs is None else inputs
    launches = _count(linked.script)  # before the guards are read, as it may add some
    writer = _Writer(linked, family, stops_at_checks)
    register = writer.tape.register
    # Updates in place follow the last check, so up to there a run may be left with nothing changed.
    checks = [number for number, item in enumerate(linked.script) if isinstance(item, StatusCheck)]
    safe = max(checks, default=0) if in_place else len(linked.script)
    script = writer.words(linked.script[:safe], True)[:-1] + writer.words(linked.script[safe:], False)
    prologue = writer.words(linked.prologue, False)
    outputs = [Output([*map(register, shape)], buffer.dtype) for buffer, shape in linked.outputs]
    totals = [*map(register, (launches, linked.arena_bytes, largest_bytes))]
    read = {buffer for launch in linked.prologue for buffer in launch.buffers}
    places = [(register(linked.addresses[b][1]), register(linked.lengths[b])) for b in writer.own_bases]
    words = encoded(instructions := writer.tape.instructions)
    return Program(
        source=linked.source,
        kernels={
            name: KernelEntry(text, list(writer.grids[name]), writer.shared_bytes[name])
            for name, text in linked.functions.items()
        },
        externals=list(writer.externals),
        pattern=family.pattern,
        code=instructions if words is None else array("q", words),
        script=array("q", script),
        prologue=array("q", prologue),
        bases=linked.bases + len(places),
        inputs=list(inputs),
        outputs=outputs,
        launches=totals[0],
        arena_bytes=totals[1],
        largest_bytes=totals[2],
        prepared_bytes=linked.prepared_bytes,
        prepared_from=[n for n, buffer in zip(inputs, linked.inputs, strict=False) if buffer in read],
        checked_steps=checked_steps,
        in_place=in_place or {},
        carried={inputs[number]: output for number, output in (carried or {}).items()},
        strided=strided,
        is_timed=bool(writer.grids[TICK]),
        intermediates=places,
    )


def _count(script: Sequence[Item]) -> Size:
    total: Size = len(script)
    for loop in script:
        if isinstance(loop, Repeat):
            total += _COUNTLESS if loop.stop else minimum(loop.count, _COUNTLESS) * _count(loop.body)
    return minimum(atomic(total), _COUNTLESS)


class _Writer:
    def __init__(self, linked: Linked, family: Family, stops_at_checks: bool) -> None:
        self._linked, self._stops_at_checks = linked, stops_at_checks
        names = [*linked.functions, TICK]
        self._kernels = {name: number for number, name in enumerate(names)}
        self.grids: dict[str, dict[int, None]] = {name: {} for name in names}
        self.shared_bytes = dict.fromkeys(names, 0)
        self.externals: dict[tuple[Hashable, tuple[int, ...]], int] = {}
        apart = linked.lengths if linked.arena_in_pieces else ()
        self.own_bases = {buffer: base for base, buffer in enumerate(apart, linked.bases)}
        self.tape = Tape(family)
        self.tape.check_pattern()
        self.tape.check_guards()

    def words(self, script: Sequence[Item], may_be_left: bool) -> list[int]:
        register, words = self.tape.register, list[int]()
        for item in script:
            match item:
                case Launch():
                    words += self._launch(item)
                case StatusCheck() if self._stops_at_checks:
                    words += [CHECK, self._linked.status.index(item.failed), *self._address(item.failed)]
                case Banded():
                    body = self.words(item.body, may_be_left)
                    words += [BANDED, register(item.tasks), len(body), *body]
                case Repeat():
                    body = self.words(item.body, may_be_left)
                    stop = self._address(item.stop) if item.stop else (NUMBER, 0)
                    words += [REPEAT, register(item.count), len(item.cursors), len(body), may_be_left, *stop]
                    for cursor in item.cursors:
                        view, _ = self._linked.addresses[cursor.view]
                        words += [view, *self._address(cursor.buffer), *map(register, cursor.in_bytes())]
                    words += body
        return [*words, END]

    def _launch(self, launch: Launch) -> list[int]:
        register, name = self.tape.register, launch.function
        if launch.external:
            external = launch.external, tuple(register(n) for _, n in launch.sizes)
            head = [EXTERNAL, self.externals.setdefault(external, len(self.externals))]
        else:
            head = [LAUNCH, self._kernels[name]]
            self.grids[name][register(launch.tasks)] = None
            if isinstance(launch.shared_bytes, int):
                self.shared_bytes[name] = max(self.shared_bytes[name], launch.shared_bytes)
        arguments = [*map(self._address, launch.buffers), *((NUMBER, register(n)) for _, n in launch.sizes)]
        shape = map(register, (launch.tasks, *launch.block, launch.shared_bytes))
        return [*head, *shape, len(arguments), *chain(*arguments)]

    def _address(self, buffer: Buffer) -> tuple[int, int]:
        base, offset = (
            (self.own_bases[buffer], 0) if buffer in self.own_bases else self._linked.addresses[buffer]
        )
        return base, self.tape.register(offset)
