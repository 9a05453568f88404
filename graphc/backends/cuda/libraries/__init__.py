"""Routines of cuBLAS and cuDNN, which compete with the generated kernels where they are installed."""

from graphc.backends.cuda.libraries.catalogue import Libraries
from graphc.backends.cuda.libraries.problems import Convolution, Gemm, Routine, RoutineKey

__all__ = ["Convolution", "Gemm", "Libraries", "Routine", "RoutineKey"]
