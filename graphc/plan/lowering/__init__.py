"""How each op is computed, in terms that suit every device: as a pointwise op, or as a template op."""

from graphc.plan.lowering import (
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
from graphc.plan.lowering.registry import Access, PointwiseLowering, Site, TemplateLowering, lowering_of

__all__ = [
    "Access",
    "PointwiseLowering",
    "Site",
    "TemplateLowering",
    "contraction",
    "ctc",
    "indexing",
    "lowering_of",
    "normalisation",
    "ordering",
    "pointwise",
    "pool",
    "reduction",
    "softmax",
    "templated",
]
