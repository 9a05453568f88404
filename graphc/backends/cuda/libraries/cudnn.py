"""Convolutions by cuDNN's graph API: choosing an engine and its knobs, and running the plan for them."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from ctypes import c_void_p
from functools import cached_property, partial
from typing import NamedTuple

from graphc.backends.cuda.libraries import cudnn_api as api
from graphc.backends.cuda.libraries.binding import Descriptor
from graphc.backends.cuda.libraries.cudnn_api import CUDNN
from graphc.backends.cuda.libraries.cudnn_backend import (
    Unsupported,
    count,
    descriptors,
    finalised,
    number,
    numbers,
)
from graphc.backends.cuda.libraries.cudnn_graphs import (
    BIAS,
    LEFT,
    RESULT,
    RIGHT,
    expressible,
    operation_graph,
)
from graphc.backends.cuda.libraries.descriptors import ConvDescriptor, Routine
from graphc.backends.cuda.libraries.routine import LibraryRoutine
from graphc.graph.errors import DeviceError

_MOST_KNOBS = 32
_MOST_COMPILED = 2  # of the configurations in one list, since each takes about a second to build


class _Config(NamedTuple):
    engine: int
    knobs: tuple[tuple[int, int], ...]  # the type and the value of each

    @property
    def name(self) -> str:
        """As in cuDNN's own logs."""
        return f"{CUDNN.title} eng{self.engine}" + "".join(f"_k{knob}={value}" for knob, value in self.knobs)

    @classmethod
    def named(cls, name: str) -> _Config:
        engine, *rest = map(int, re.findall(r"-?\d+", name))
        return cls(engine, tuple(zip(rest[::2], rest[1::2], strict=True)))


def _keeps_the_rules(engine: Descriptor, conv: ConvDescriptor) -> bool:
    """Any other note means atomics, a transform that spreads a NaN, or rounding that was not asked for."""
    allowed = {api.CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP}
    if conv.tf32 or conv.dtype != "float32":
        allowed.add(api.CUDNN_NUMERICAL_NOTE_TENSOR_CORE)
    return allowed.issuperset(numbers(engine, api.CUDNN_ATTR_ENGINE_NUMERICAL_NOTE))


def _suggested(graph: Descriptor, conv: ConvDescriptor, mode: int) -> Iterator[_Config]:
    heuristic = finalised(
        api.CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
        {api.CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH: graph, api.CUDNN_ATTR_ENGINEHEUR_MODE: mode},
    )
    results = api.CUDNN_ATTR_ENGINEHEUR_RESULTS
    may_compile = 0 if conv.varies else _MOST_COMPILED  # it would be compiled again for each new size
    for config in descriptors(
        heuristic, results, api.CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, count(heuristic, results)
    ):
        (engine,) = descriptors(
            config, api.CUDNN_ATTR_ENGINECFG_ENGINE, api.CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1
        )
        compiles = api.CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION in numbers(
            engine, api.CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE
        )
        if _keeps_the_rules(engine, conv) and (may_compile or not compiles):
            may_compile -= compiles
            yield _Config(number(engine, api.CUDNN_ATTR_ENGINE_GLOBAL_INDEX), tuple(sorted(_knobs(config))))


def _knobs(config: Descriptor) -> Iterator[tuple[int, int]]:
    kind = api.CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR
    for choice in descriptors(config, api.CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, kind, _MOST_KNOBS):
        yield (
            number(choice, api.CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE),
            number(choice, api.CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE),
        )


def _plan(handle: c_void_p, graph: Descriptor, conv: ConvDescriptor, config: _Config) -> Descriptor | None:
    engine = finalised(
        api.CUDNN_BACKEND_ENGINE_DESCRIPTOR,
        {api.CUDNN_ATTR_ENGINE_OPERATION_GRAPH: graph, api.CUDNN_ATTR_ENGINE_GLOBAL_INDEX: config.engine},
    )
    if not _keeps_the_rules(engine, conv):
        return None
    choices = [
        finalised(
            api.CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR,
            {api.CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE: knob, api.CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE: value},
        )
        for knob, value in config.knobs
    ]
    configured = finalised(
        api.CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
        {api.CUDNN_ATTR_ENGINECFG_ENGINE: engine, api.CUDNN_ATTR_ENGINECFG_KNOB_CHOICES: choices},
    )
    return finalised(
        api.CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
        {
            api.CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG: configured,
            api.CUDNN_ATTR_EXECUTION_PLAN_HANDLE: handle,
        },
    )


class Cudnn:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # a handle has one stream, and serves one thread at a time

    @cached_property
    def _handle(self) -> c_void_p:
        return CUDNN.handle("cudnnCreate")

    def named(self, conv: ConvDescriptor, name: str) -> Routine | None:
        graph = self._graph(conv)
        return self._routine(graph, conv, _Config.named(name)) if graph else None

    def ranked(self, conv: ConvDescriptor) -> Iterator[Routine]:
        """Each is built when it is reached, which for some engines means compiling a kernel."""
        if not (graph := self._graph(conv)):
            return
        for mode in api.CUDNN_HEUR_MODE_A, api.CUDNN_HEUR_MODE_FALLBACK:
            with suppress(Unsupported):
                for config in _suggested(graph, conv, mode):
                    if routine := self._routine(graph, conv, config):
                        yield routine

    def _graph(self, conv: ConvDescriptor) -> Descriptor | None:
        with suppress(Unsupported):
            if expressible(conv) and CUDNN.library:
                return operation_graph(conv, self._handle)
        return None

    def _routine(self, graph: Descriptor, conv: ConvDescriptor, config: _Config) -> Routine | None:
        # An engine may also refuse by calling a knob's value bad at this size, or by failing to compile.
        with self._lock, suppress(DeviceError):
            if plan := _plan(self._handle, graph, conv, config):
                size = number(plan, api.CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)
                return LibraryRoutine(config.name, size, partial(self._launch, plan, conv.bias))
        return None

    def _launch(
        self,
        plan: Descriptor,
        has_bias: bool,
        stream: int,
        left: int,
        right: int,
        result: int,
        bias: int,
        work: int,
    ) -> None:
        addresses = {LEFT: left, RIGHT: right, RESULT: result} | ({BIAS: bias} if has_bias else {})
        pack = finalised(
            api.CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
            {
                api.CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS: list(addresses),
                api.CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS: list(addresses.values()),
                api.CUDNN_ATTR_VARIANT_PACK_WORKSPACE: work,
            },
        )
        with self._lock:
            CUDNN.call("cudnnSetStream", self._handle, stream)
            CUDNN.call("cudnnBackendExecute", self._handle, plan, pack)
