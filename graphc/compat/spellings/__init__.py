"""What Python and the usual libraries have removed since Theano's day, put back for one process."""

from __future__ import annotations

from graphc.compat import hooks
from graphc.compat.spellings import keras_kernels, libraries, numpy_names, standard


def restore() -> None:
    """Nothing is imported for this: a module is mended when the program imports it."""
    hooks.mend({**standard.MENDERS, **libraries.MENDERS, **keras_kernels.MENDERS, "numpy": numpy_names.mend})
    hooks.stand_in({**standard.STAND_INS, "pkg_resources": "graphc.compat.spellings.pkg_resources"})
