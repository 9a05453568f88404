"""From steps to one script, with its source and a place for every buffer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from graphc.backends.codegen import Generator
from graphc.backends.hoisting import hoisted, worth_keeping
from graphc.backends.script import Item, Launch, Repeat, StatusCheck, launches_in, touched
from graphc.graph.shapes import Shapes
from graphc.graph.sizes import Shape, Size, hint, minimum
from graphc.graph.variable import Variable
from graphc.plan.edits import all_clear
from graphc.plan.expr import Buffer
from graphc.plan.groups import Group
from graphc.plan.inplace import Overwrites
from graphc.plan.memory import arena_offsets
from graphc.plan.steps import LoweredStep, StepBuilder
from graphc.runtime.executable import ALIGNMENT
from graphc.runtime.program import ARENA, FIRST_INPUT, PREPARED, STATUS, STATUS_BYTES, TICK


@dataclass(frozen=True)
class Linked:
    source: str
    functions: dict[str, str]
    prologue: Sequence[Launch]
    script: Sequence[Item]
    inputs: Sequence[Buffer]
    outputs: Sequence[tuple[Buffer, Shape]]
    status: Sequence[Buffer]
    addresses: dict[Buffer, tuple[int, Size]]  # a base and an offset
    lengths: dict[Buffer, Size]  # the bytes of those in the arena; 0 at sizes that do not need one
    bases: int
    arena_bytes: Size
    prepared_bytes: int
    arena_in_pieces: bool


@dataclass(frozen=True)
class Assembly:
    """A segment's script, and what ties it to the graph."""

    linked: Linked
    scripts: Sequence[Sequence[Item]]  # by group, before launches were hoisted or joined
    inputs: Sequence[Variable]  # the arguments, shared variables and constants that kernels read
    buffers: Mapping[Variable, Buffer]  # of all that are stored
    shapes: Shapes
    checked_steps: Sequence[int]  # for each status word, the step that may set it
    in_place: dict[int, int]  # for each output that is written over an input, that input
    strided: Sequence[Variable]  # the inputs whose strides follow all inputs
    carried: dict[
        int, int
    ]  # for each input whose copies a call leaves up to date, the output that replaces it

    def steps(self, idle: bool = True) -> list[list[Launch]]:
        return [list(launches_in(script, idle)) for script in self.scripts]

    def in_arena(self, buffer: Buffer) -> bool:
        return self.linked.addresses.get(buffer, (None,))[0] == ARENA


def link(
    generator: Generator,
    script: Sequence[Item],
    inputs: Sequence[Buffer],
    outputs: Sequence[tuple[Buffer, Shape]],
    counts: Sequence[Size],
    status: Sequence[Buffer] = (),
    prologue: Sequence[Launch] = (),
) -> Linked:
    """`counts` holds the elements of every tensor, stored or not."""
    views: list[Buffer] = []
    needed: dict[Buffer, Size] = {}
    used = list(_uses(script, views, needed))
    given = [*inputs, *(buffer for buffer, _ in outputs), *views]
    addresses: dict[Buffer, tuple[int, Size]] = {b: (FIRST_INPUT + i, 0) for i, b in enumerate(given)}
    addresses |= {buffer: (STATUS, STATUS_BYTES * i) for i, buffer in enumerate(status)}
    in_calls = set(chain(*used))
    prepared = [buffer for launch in prologue for buffer in launch.written if buffer in in_calls]
    offsets, prepared_bytes = arena_offsets([prepared], {}, ALIGNMENT)
    addresses |= {buffer: (PREPARED, offset) for buffer, offset in offsets.items()}
    lifetimes = [
        [buffer for buffer in buffers if buffer not in addresses]
        for buffers in (*(launch.buffers for launch in prologue), *used)
    ]
    offsets, arena_bytes = arena_offsets(lifetimes, needed, ALIGNMENT)
    addresses |= {buffer: (ARENA, offset) for buffer, offset in offsets.items()}
    source = generator.source([*counts, *(buffer.count for buffer in addresses)])
    bases = FIRST_INPUT + len(given)
    return Linked(
        source,
        generator.functions,
        prologue,
        script,
        inputs,
        outputs,
        status,
        addresses,
        {buffer: buffer.nbytes * needed.get(buffer, 1) for buffer in offsets},
        bases,
        arena_bytes,
        hint(prepared_bytes),
        generator.arena_in_pieces,
    )


def assemble(
    groups: Sequence[Group],
    outputs: Sequence[Variable],
    builder: StepBuilder,
    generator: Generator,
    overwrites: Overwrites,
    shown: Sequence[Buffer] = (),
) -> Assembly:
    """`shown` are outputs too, and come first."""
    overwritten, leaves = overwrites.replaced, set(builder.unchanging)
    builder.buffers |= {new: builder.buffer(old) for new, old in overwritten.items()}
    if overwritten and not generator.stops_at_checks:
        builder.overwritten, builder.allowed = {*map(builder.buffer, overwritten)}, Buffer("int32", 1)
    steps = [builder.build(group) for group in groups]
    weights = worth_keeping(buffer for x, buffer in builder.buffers.items() if x in leaves)
    known = set(weights)
    scripts = [generator.script(step.kernels, known) for step in steps]
    # Not sooner: a left operand is read as it is printed.
    inputs = [x for x in builder.buffers if not x.owner]
    results: list[tuple[Buffer, Shape]] = [(buffer, (buffer.count,)) for buffer in shown]
    results += [(builder.buffer(x), builder.shapes.of[x]) for x in outputs]
    strided = [x for x in inputs if x in builder.strides]
    checked = {step.failed: number for number, step in enumerate(steps) if step.failed}
    items = _in_order(steps, scripts, overwrites.early_checks)
    if builder.allowed:
        verdict = max((n + 1 for n, item in enumerate(items) if isinstance(item, StatusCheck)), default=0)
        items[verdict:verdict] = generator.script(all_clear([*checked], builder.allowed))
    prologue, items = hoisted(items, weights, across_calls=True, results={buffer for buffer, _ in results})
    carried = {copy.buffer for copies in builder.carried.values() for copy in copies}
    prologue += (first := [x for x in items if isinstance(x, Launch) and x.prepares and x.written <= carried])
    items = [item for item in items if not any(item is launch for launch in first)]
    whole = generator.arranged(_untimed(items))
    if builder.clock:  # joined steps could not be timed apart; their kernels only keep the module the same
        whole = generator.script([builder.clock.start()]) + items
    numbers, status = {x: n for n, x in enumerate(inputs)}, [*checked, *filter(None, [builder.allowed])]
    return Assembly(
        link(
            generator,
            whole,
            [*map(builder.buffer, inputs), *map(builder.strides.__getitem__, strided)],
            results,
            builder.counts(),
            status,
            prologue,
        ),
        scripts,
        inputs,
        {x: buffer for x, buffer in builder.buffers.items() if x in builder.shapes.of},
        builder.shapes,
        list(checked.values()),
        {n: numbers[overwritten[x]] for n, x in enumerate(outputs, len(shown)) if x in overwritten},
        strided,
        {
            numbers[builder.replaced[x]]: n
            for n, x in enumerate(outputs, len(shown))
            if builder.carried.get(x)
        },
    )


def _untimed(script: Sequence[Item]) -> list[Item]:
    return [
        replace(item, body=_untimed(item.body)) if isinstance(item, Repeat) else item
        for item in script
        if not (isinstance(item, Launch) and item.function == TICK)
    ]


def _in_order(
    steps: Sequence[LoweredStep], scripts: Sequence[Sequence[Item]], early: Mapping[Group, int]
) -> list[Item]:
    """Each step with its check. Those in `early` are checked after that many steps, and act in their turn."""
    turns: list[list[Item]] = [[] for _ in range(2 * len(steps))]
    for number, (step, script) in enumerate(zip(steps, scripts, strict=True)):
        check = [StatusCheck(step.failed)] if step.failed else []
        if step.group in early:
            turns[2 * early[step.group]] += [*script[: len(step.checks)], *check]
            script, check = script[len(step.checks) :], []
        turns[2 * number + 1] += [*script, *check]
    return list(chain(*turns))


def _uses(
    script: Sequence[Item], views: list[Buffer], needed: dict[Buffer, Size]
) -> Iterator[Sequence[Buffer]]:
    """The buffers in use at each moment.

    On the way it collects the cursors' views, and a condition for each buffer that only some sizes need.
    """
    users = Counter(buffer for item in script for buffer in touched(item))
    for item in script:
        if not isinstance(item, Repeat):
            yield list(touched(item))
            continue
        views += [cursor.view for cursor in item.cursors]
        if not item.cursors:
            for buffer in touched(item):
                needed.setdefault(buffer, minimum(1, item.count) if users[buffer] == 1 else 1)
        # What the body shares with its surroundings has to last through all of its steps.
        held = [buffer for buffer in touched(item) if users[buffer] > 1]
        held = list(dict.fromkeys([*held, *(c.buffer for c in item.cursors), *filter(None, [item.stop])]))
        needed.update({buffer: needed.get(buffer, 1) for buffer in held})
        yield from (held, *_uses(item.body, views, needed), held)
