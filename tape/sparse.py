"""A table whose gradient is kept as the few rows that a step touches."""

from tape.core.sparse import SparseTensor

__all__ = ["SparseTensor"]
