"""How each op is computed, in terms that suit every device: as a formula, or as kernels."""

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
from graphc.plan.lowering.registry import Access, Anchor, Formula, Site, lowering_of

__all__ = [
    "Access",
    "Anchor",
    "Formula",
    "Site",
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
