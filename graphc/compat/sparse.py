"""`theano.sparse`: only the classes that libraries test their arguments against. Nothing is an instance."""

from __future__ import annotations

from typing import Any, NoReturn


class _Unsupported:
    def __new__(cls, *args: Any, **options: Any) -> NoReturn:
        raise NotImplementedError(f"theano.sparse.{cls.__name__} is not supported by graphc")


class SparseType(_Unsupported):
    pass


class SparseVariable(_Unsupported):
    pass


class SparseConstant(_Unsupported):
    pass
