"""Where Theano's programs rely on behaviour that graphc does not share, or on methods that it lacks."""

from __future__ import annotations

from graphc.compat.quirks import attributes, indexing, leniency, loops, shapes  # noqa: F401  # which list themselves
from graphc.compat.quirks.patching import apply, remove

__all__ = ["apply", "remove"]
