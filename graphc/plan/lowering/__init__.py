"""How each op is computed, in terms that suit every device: as a pointwise op, or as a template op."""

from graphc.plan.lowering import (
    attention,
    contraction,
    ctc,
    indexing,
    normalisation,
    ordering,
    pointwise,
    pool,
    reduction,
    softmax,
    templated,
)
from graphc.plan.lowering.registry import (
    Access,
    FoldRule,
    PointwiseLowering,
    Site,
    TemplateLowering,
    fold_of,
    is_pointwise,
    lowering_of,
)

__all__ = [
    "Access",
    "FoldRule",
    "PointwiseLowering",
    "Site",
    "TemplateLowering",
    "attention",
    "contraction",
    "ctc",
    "fold_of",
    "indexing",
    "is_pointwise",
    "lowering_of",
    "normalisation",
    "ordering",
    "pointwise",
    "pool",
    "reduction",
    "softmax",
    "templated",
]
