"""Keras flips the kernels of weights trained on TensorFlow with `array[list_of_slices]`.

NumPy no longer allows that, and its arrays cannot be mended, so the function that does it is.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from graphc.compat.hooks import Mender


def _flipped(kernel: Any, channels_first: bool) -> Any:
    if not 3 <= (rank := np.ndim(kernel)) <= 5:
        raise ValueError(f"a kernel has 3 to 5 dimensions, got the shape {np.shape(kernel)}")
    return np.flip(kernel, tuple(range(2, rank) if channels_first else range(rank - 2))).copy()


def _keras_1(module: Any) -> None:
    def convert_kernel(kernel: Any, dim_ordering: str | None = None) -> Any:
        if (order := dim_ordering or module.K.image_dim_ordering()) not in ("th", "tf"):
            raise ValueError(f"dim_ordering must be th or tf, got {order!r}")
        return _flipped(kernel, order == "th")

    if hasattr(module, "convert_kernel"):  # Keras 2 has this module too, but keeps the function elsewhere
        module.convert_kernel = convert_kernel


def _keras_2(module: Any) -> None:
    module.convert_kernel = lambda kernel: _flipped(kernel, False)


MENDERS: dict[str, Mender] = {"keras.utils.conv_utils": _keras_2, "keras.utils.np_utils": _keras_1}
