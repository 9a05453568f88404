"""The rewrite rules, and the pipeline that runs them.

No rule removes a NaN or an infinity that the exact mathematics would have, so there is no `x / x` or
`0 * x` rule. None needs to keep a shape error either: shapes are checked on the graph as written.
"""

from graphc.rewrite import algebra, cross_entropy, fold, moments, ordering, pooling, stability
from graphc.rewrite.clamps import DIFFERENTIATE
from graphc.rewrite.pipeline import GUESSES, Pipeline, optional_names
from graphc.rewrite.stages import STABILISE, STAGES

__all__ = [
    "DIFFERENTIATE",
    "GUESSES",
    "STABILISE",
    "STAGES",
    "Pipeline",
    "algebra",
    "cross_entropy",
    "fold",
    "moments",
    "optional_names",
    "ordering",
    "pooling",
    "stability",
]
