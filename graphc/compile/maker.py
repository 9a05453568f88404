"""What compiling a function made, and the views of it. Of a function's `maker`, only `fgraph` is public."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from graphc.backends.codegen import Generator
from graphc.backends.device import Device
from graphc.backends.devices import Choice, choose, current_flags, for_lack_of_compiler, generator_for
from graphc.compile.definition import Definition
from graphc.compile.fgraph import FunctionGraph
from graphc.compile.signature import Signature
from graphc.execute.mode import Setup
from graphc.execute.planner import Planned
from graphc.execute.region import Region
from graphc.execute.segment import Segment
from graphc.execute.values import Values
from graphc.graph.errors import DeviceError
from graphc.graph.shared import SharedVariable
from graphc.graph.variable import Variable
from graphc.plan.target import Flags
from graphc.reports.description import Audience, Description, SizesOf, Written
from graphc.reports.modules import FORWARD, Modules
from graphc.reports.promotions import promotions
from graphc.runtime.foreign import foreign


class Maker:
    def __init__(
        self, definition: Definition, signature: Signature, returned: int, device: str, setup: Setup
    ) -> None:
        self.definition, self._signature, self.device_name, self.setup = definition, signature, device, setup
        arguments = [spec.variable for spec in definition.inputs]
        self.region = Region(definition.results, setup, returned, definition.updated, arguments)
        self.inputs = definition.inputs

    @cached_property
    def flags(self) -> Flags:
        """They are read at the first call or plan, and later changes of the settings do not reach them."""
        return current_flags(self.setup.precision)

    @cached_property
    def choice(self) -> Choice:
        """With "opencl", it is the device that the first call's arrays are on, if they are on one."""
        name = self._signature.opencl_device if self.device_name == "opencl" else self.device_name
        if (choice := choose(name, self.flags)).device and not choice.device.target.has_float64:
            self._check_dtypes(choice.device)
        return choice

    def _check_dtypes(self, device: Device) -> None:
        definition = self.definition
        for spec in self.inputs:
            device.check_dtype(f"the argument `{spec.variable}`", spec.variable.dtype)
        for number, (role, x) in enumerate(zip(self.roles, definition.results, strict=True)):
            if number < definition.output_count or x.ndim:  # an optimiser's scalars need no more than it has
                device.check_dtype(f"the result `{role}`", x.dtype)

    @property
    def latest_choice(self) -> Choice:
        return for_lack_of_compiler() if self.setup.fallback.taken else self.choice

    @cached_property
    def roles(self) -> list[str]:
        """A name for each output and update."""
        definition = self.definition
        outputs = [v.name or f"out{i}" for i, v in enumerate(definition.results[: definition.output_count])]
        states = [*(spec.variable for spec in self.inputs if spec.update is not None), *definition.updated]
        return outputs + [f"new {v.name or f'state{i}'}" for i, v in enumerate(states)]

    @cached_property
    def _written(self) -> Written:
        results, updated, count = (
            self.definition.results,
            self.definition.updated,
            self.definition.output_count,
        )
        first = len(results) - len(updated)
        modules = Modules(results[:first], dict(zip(updated, results[first:], strict=True)))
        # An optimiser widens on purpose, as for the norm that it clips by.
        promoting = {origin for origin in promotions(results) if modules.of(origin).phase == FORWARD}
        return Written(self.roles, count, modules, promoting)

    @cached_property
    def fgraph(self) -> FunctionGraph:
        inputs = [*(spec.variable for spec in self.inputs), *self.region.leaves]
        return FunctionGraph(list(dict.fromkeys(inputs)), self.region, self._target(None).language)

    def describe(self, args: Sequence[Any], kwargs: dict[str, Any], target: str | None) -> Description:
        """For a call with these arguments, of which a tuple stands for a shape."""
        values: Values = {x: x.storage for x in self.region.leaves if isinstance(x, SharedVariable)}
        shapes: dict[Variable, tuple[int, ...]] = {}
        for position, (spec, arg) in enumerate(
            zip(self.inputs, self._signature.match(args, kwargs), strict=True)
        ):
            if isinstance(arg, tuple):
                shapes[spec.variable] = self._signature.shape(position, arg)
            elif on_gpu := foreign(arg):
                shapes[spec.variable] = self._signature.shape(position, on_gpu.shape)
            else:
                values[spec.variable] = self._signature.convert(position, arg)
        shapes |= {variable: value.shape for variable, value in values.items()}
        known: dict[Segment, tuple[Segment, tuple[int, ...] | None]] = {}
        native, is_cautious = (target or self.device_name) != "numpy", False
        for stage in self.region.segments:
            segment, sizes = stage.cautious if is_cautious else stage, None
            if all(leaf in shapes for leaf in segment.leaves):  # a later one's shapes come from running
                segment = segment.suited(values, shapes)
                sizes = segment.checked_sizes(shapes, values, native)
            known[stage], is_cautious = (segment, sizes), segment is not stage
        return self._described(lambda stage: known.get(stage, (stage, None)), target)

    @property
    def was_called(self) -> bool:
        return self.region.segments[-1].latest is not None

    def latest(self, target: str | None = None) -> Description:
        """For the shapes of the last call. Before any, it has no shapes and no source."""
        return self._described(lambda stage: stage.latest[:2] if stage.latest else (stage, None), target)

    def _described(self, sizes: SizesOf, target: str | None) -> Description:
        return Description(self.region, sizes, self._written, self._target(target))

    def _target(self, name: str | None) -> Audience:
        if name is None:
            with suppress(DeviceError):  # the plan for a GPU needs none
                if not (device := self.latest_choice.device):
                    return Audience("numpy", None, None, self.latest_choice.reason)
                make = partial(_as_it_would_run, device)
                return Audience(device.name, device.target.dialect, make, self.choice.reason, device.model)
            name = "cuda:0" if self.device_name == "cuda" else self.device_name
        if not (generator := generator_for(name, self.flags)):
            return Audience(name, None, None)
        return Audience(name, generator.target.dialect, partial(_untuned, name, self.flags))


def _as_it_would_run(device: Device, build: Callable[[Generator], Planned]) -> Planned:
    return device.plan(build, tune=False)[0]


def _untuned(target: str, flags: Flags, build: Callable[[Generator], Planned]) -> Planned:
    generator = generator_for(target, flags)
    assert generator
    return build(generator)
