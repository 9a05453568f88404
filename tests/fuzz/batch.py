"""Many random graphs as one function, and all that is checked of its calls."""

from collections import Counter

import numpy as np

import graphc
from graphc.graph.evaluate import run_node
from graphc.rewrite import GUESSES, Pipeline
from tests.fuzz import arrays, poison
from tests.fuzz.case import Case
from tests.fuzz.oracle import as_written, disagreement


class Batch:
    def __init__(self, seeds, device, mode=None):
        self.cases, self.faults, self.counts = [Case(seed) for seed in seeds], [], Counter(graphs=len(seeds))
        leaves = [x for case in self.cases for x in case.leaves]
        self.function = graphc.function(
            [x for x in leaves if not isinstance(x, graphc.SharedVariable)],
            [x for case in self.cases for x in case.outputs],
            updates={x: new for case in self.cases for x, new in case.updates.items()},
            on_unused_input="ignore",
            device=device,
            mode=mode,
        )
        self._earlier = []

    def check(self, resized):
        """The faults found. With `resized`, sizes come to vary, which costs a second compilation."""
        first = [case.first() for case in self.cases]
        self._call(first, poison.NAN)
        for case in self.cases:
            self._must_fail(first, case, case.spoiled())
        second = []
        for case, usual in zip(self.cases, first, strict=True):
            calls = [case.redrawn(resized) for _ in range(3)]
            second.append(next((call for call in calls if isinstance(call.expected, list)), usual))
            if resized:
                self._must_fail(first, case, calls[0])
        self._call(second, poison.HUGE)
        if any(result.tobytes() != bits for result, bits in self._earlier):
            self.faults.append((self.cases[0].seed, "a later call changed an earlier result"))
        return self.faults

    def _arguments(self, calls):
        arguments = []
        for case, call in zip(self.cases, calls, strict=True):
            for x, value in zip(case.leaves, call.values, strict=True):
                held = case.choice(list(arrays.HOLDERS.values()))(value)
                if x in case.updates:
                    x.set_value(held, borrow=case.chance(0.3))
                else:
                    arguments.append(held)
        return arguments

    def _call(self, calls, byte):
        arguments = self._arguments(calls)
        before = [x.tobytes() for x in arguments]
        try:
            with poison.poisoned(byte):
                results = iter(self.function(*arguments))
        except graphc.GraphError as error:
            self.faults.append((self.cases[0].seed, f"in this batch, NumPy does not give {error!r}"))
            return
        if before != [x.tobytes() for x in arguments]:
            self.faults.append((self.cases[0].seed, "a call changed an argument"))
        for case, call in zip(self.cases, calls, strict=True):
            got = [*(next(results) for _ in case.outputs), *(x.get_value(borrow=True) for x in case.updates)]
            self._earlier += [(x, x.tobytes()) for x in got]
            for number, (output, *pair) in enumerate(zip(case.results, call.expected, got, strict=True)):
                self.counts["results"] += 1
                if fault := self._judged(case, output, call.values, *pair):
                    self.faults.append((case.seed, f"result {number}: {fault}"))

    def _judged(self, case, output, values, expected, got):
        """Where the graph as written leaves the range of floats, a stability rule is meant to differ."""
        fault = disagreement(case.leaves, output, values, expected, got)
        if fault and _leaves_the_range(case.leaves, output, values):
            (stable,) = (pipeline := Pipeline(GUESSES)).optimise([output])
            if any(entry.stabilises for entry in pipeline.log):
                self.counts["stabilised"] += 1
                return disagreement(
                    case.leaves, stable, values, *as_written(case.leaves, [stable], values), got
                )
        return fault

    def _must_fail(self, usual, case, call):
        if not isinstance(call.expected, Exception):
            return
        self.counts["errors"] += 1
        calls = [call if own is case else other for own, other in zip(self.cases, usual, strict=True)]
        try:
            with poison.poisoned(poison.HUGE):
                self.function(*self._arguments(calls))
            self.faults.append((case.seed, f"no error, where NumPy gives {call.expected!r}"))
            return
        except graphc.GraphError as error:
            same = type(error) is type(call.expected) or type(error) in case.errors(call.values)
            if not same or "Apply node" not in str(error):
                self.faults.append((case.seed, f"{error!r}, where NumPy gives {call.expected!r}"))
        for own, (values, _) in zip(self.cases, calls, strict=True):
            for x, value in zip(own.leaves, values, strict=True):
                if x in own.updates and x.get_value().tobytes() != value.tobytes():
                    self.faults.append((case.seed, f"a failed call changed {x}"))


def _leaves_the_range(inputs, output, values):
    seen = []

    def watch(node, operands):
        results = run_node(node, operands)
        if node.op.name in ("exp", "log", "log1p", "sigmoid", "erfc", "Softmax", "LogSoftmax"):
            x = results[0]
            seen.append((~np.isfinite(x) | (abs(x) < np.finfo(x.dtype).tiny)).any())
        return results

    as_written(inputs, [output], values, watch)
    return any(seen)
