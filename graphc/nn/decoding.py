"""From the logits of a network trained with CTC to labels. This is NumPy on the host, not a graph."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from graphc.graph.errors import DomainError, GraphTypeError, LabelError, ShapeError
from graphc.graph.types import Array, kind_of
from graphc.graph.variable import Variable
from graphc.nn.arguments import count
from graphc.ops.softmax import log_softmax
from graphc.tensor.arguments import fixed_int


class Hypothesis(NamedTuple):
    label: list[int]
    log_probability: float


def ctc_greedy_decode(logits: Any, input_lengths: Any = None, blank: int = 0) -> list[list[int]]:
    """Each example's likeliest path, with repeats merged and then blanks dropped.

    `logits` are (frames, batch, symbols). `input_lengths` says how many frames of each example count.
    """
    paths = (frames.argmax(1) for frames in _examples(logits, input_lengths, blank))
    return [path[(np.diff(path, prepend=blank) != 0) & (path != blank)].tolist() for path in paths]


def ctc_beam_search(
    logits: Any, input_lengths: Any = None, blank: int = 0, *, beam_width: int = 16, n_best: int = 1
) -> list[list[Hypothesis]]:
    """Each example's `n_best` likeliest labels, best first, by prefix beam search.

    A log-probability adds up the label's paths that stayed in the beam. So it is at most minus the label's
    `ctc_loss`, and equal to that if the beam is wide enough. Impossible labels are never returned.
    """
    if count(n_best, "n_best") > count(beam_width, "beam_width"):
        raise ValueError(f"n_best is {n_best}, but a beam of width {beam_width} holds no more than that")
    results = []
    for frames in _examples(logits, input_lengths, blank):
        beam = _Beam(beam_width, blank)
        for frame in frames:
            beam.advance(log_softmax(frame.astype("float64")))
        results.append(beam.best(n_best))
    return results


def _examples(logits: Any, input_lengths: Any, blank: int) -> Iterator[Array]:
    """The (frames, symbols) logits that count, of each example."""
    if isinstance(logits, Variable) or isinstance(input_lengths, Variable):
        raise GraphTypeError("decoding takes arrays, not symbolic variables: compute the logits first")
    if kind_of(x := np.asarray(logits)) not in "fiu":
        raise GraphTypeError(f"logits must be real numbers, got {x.dtype}")
    if x.ndim != 3:
        raise ShapeError(f"logits must be (frames, batch, symbols), but have shape {x.shape}")
    frames, batch, symbols = x.shape
    if not 0 <= fixed_int(blank, "blank") < symbols:
        raise LabelError(f"the blank is symbol {blank}, but the logits have {symbols} symbols")
    lengths = np.full(batch, frames) if input_lengths is None else np.asarray(input_lengths)
    if lengths.shape != (batch,):
        raise ShapeError(f"the logits have a batch of {batch}, but input_lengths has shape {lengths.shape}")
    if batch and lengths.dtype.kind not in "iu":
        raise GraphTypeError(f"input_lengths must be integers, got {lengths.dtype}")
    for example, length in enumerate(lengths):
        if not 0 <= length <= frames:
            raise LabelError(f"example {example} has input length {length}, but there are {frames} frames")
        tops = x[:length, example].max(1)
        for frame in np.flatnonzero(~np.isfinite(tops)):
            raise DomainError(f"the largest logit of example {example} in frame {frame} is {tops[frame]}")
        yield x[:length, example]


class _Beam:
    """The likeliest prefixes so far, best first. A prefix is its number in a tree, where 0 is empty."""

    def __init__(self, width: int, blank: int) -> None:
        self.width, self.blank = width, blank
        self.links = [(-1, blank)]  # each prefix's parent and last symbol
        self.numbers: dict[tuple[int, int], int] = {}  # the way back, so that a prefix has only one
        self.prefixes = [0]
        # The log-probabilities of each prefix's paths that end in a blank, and in its last symbol.
        self.closed, self.open = np.zeros(1), np.full(1, -np.inf)

    def advance(self, log_p: Array) -> None:
        parents, last = np.array([self.links[prefix] for prefix in self.prefixes]).T
        total, kept = np.logaddexp(self.closed, self.open), len(last)

        def grown(rows: Array, symbols: Array) -> Any:
            """A repeat of the last symbol is a new one only after a blank."""
            return np.where(last[rows] == symbols, self.closed[rows], total[rows]) + log_p[symbols]

        symbols = self._contenders(log_p)
        longer = grown(np.arange(kept)[:, None], symbols)
        same = self.open + log_p[last]

        # A prefix that grows into another of the beam adds to that one, and is no candidate of its own.
        row_of = {prefix: row for row, prefix in enumerate(self.prefixes)}
        sources = np.array([row_of.get(parent, -1) for parent in parents.tolist()])
        children = np.flatnonzero(sources >= 0)
        same[children] = np.logaddexp(same[children], grown(sources[children], last[children]))
        child, column = np.nonzero(last[children, None] == symbols)
        longer[sources[children[child]], column] = -np.inf

        closed = np.concatenate([total + log_p[self.blank], np.full(longer.size, -np.inf)])
        opened = np.concatenate([same, longer.ravel()])
        chosen = _largest(np.concatenate([np.logaddexp(closed[:kept], same), opened[kept:]]), self.width)
        self.closed, self.open = closed[chosen], opened[chosen]
        self.prefixes = [
            self.prefixes[i] if i < kept else self._grow(i - kept, symbols) for i in chosen.tolist()
        ]

    def _contenders(self, log_p: Array) -> Array:
        """The only symbols that can start a new prefix in the beam, however many there are.

        A prefix grown by any other loses to `width` of its siblings, even without its own last symbol.
        """
        symbols = _largest(log_p, self.width + 2)
        others: Array = symbols[symbols != self.blank]
        return others

    def _grow(self, candidate: int, symbols: Array) -> int:
        row, column = divmod(candidate, len(symbols))
        link = self.prefixes[row], int(symbols[column])
        if link not in self.numbers:
            self.numbers[link] = len(self.links)
            self.links.append(link)
        return self.numbers[link]

    def best(self, n: int) -> list[Hypothesis]:
        scores = np.logaddexp(self.closed, self.open).tolist()
        return list(map(Hypothesis, map(self._spell, self.prefixes[:n]), scores))

    def _spell(self, prefix: int) -> list[int]:
        label = []
        while prefix:
            prefix, symbol = self.links[prefix]
            label.append(symbol)
        return label[::-1]


def _largest(scores: Array, n: int) -> Array:
    """The places of at most `n` scores above -inf, largest first. Of equal ones, the earlier wins."""
    least = np.partition(scores, -n)[-n] if n < len(scores) else -np.inf
    places = np.flatnonzero((scores >= least) & (scores > -np.inf))
    return places[np.argsort(-scores[places], kind="stable")[:n]]
