"""Which of a test's cases `make test` runs. Each costs a run of a compiler, so `make sweep` gets the rest.

A case's *family* is its test, with those of its parameters that name something: a string such as "lstm",
or a function. A name "file::case" stands for its file. Sizes, flags, dtypes, paths and other values are
variations within a family. The sample has the first case of every family, and then every nth.
"""

from collections import defaultdict

from graphc.graph.types import DTYPES

EVERY = {"cpu": 3, "cuda": 12, "opencl": 12}
ALL_ON_THE_CPU = 5  # a test with no more cases than this runs them all there


def back_end(parameters):
    """The one that the case generates code for, if it takes that as a parameter."""
    return next((name for name in EVERY if name in map(parameters.get, ("device", "native"))), None)


def family(parameters):
    def name(value):
        if isinstance(value, str):
            return None if value in DTYPES else value.partition("::")[0]
        return id(value) if callable(value) else None

    return tuple(map(name, parameters.values()))


def parameters_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def left_out(items):
    """Those that go to the sweep, besides the ones that are marked for it."""
    tests = defaultdict(list)
    for item in items:
        if (device := back_end(parameters_of(item))) and not item.get_closest_marker("sweep"):
            tests[item.function, device].append(item)
    for (_, device), cases in tests.items():
        if device == "cpu" and len(cases) <= ALL_ON_THE_CPU:
            continue
        families = defaultdict(list)
        for item in cases:
            families[family(parameters_of(item))].append(item)
        for own in families.values():
            yield from (item for number, item in enumerate(own) if number % EVERY[device])
