"""Routines of cuBLAS and cuDNN, which compete with the generated kernels where they are installed."""

from graphc.backends.cuda.libraries.catalogue import Libraries
from graphc.backends.cuda.libraries.descriptors import (
    ConvDescriptor,
    GemmDescriptor,
    ProblemDescriptor,
    Routine,
    RoutineKey,
)

__all__ = ["ConvDescriptor", "GemmDescriptor", "Libraries", "ProblemDescriptor", "Routine", "RoutineKey"]
