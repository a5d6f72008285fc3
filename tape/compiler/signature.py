"""What a plan depends on in the arguments of a call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from tape import trees
from tape.core import Tensor, validation
from tape.core.fields import Pass
from tape.core.views import View
from tape.ops.indexing import padding_row
from tape.recorder.guard import purity

_WORD = 1 << 63


class Signature(NamedTuple):
    """A call builds it as a plain tuple, which is quicker."""

    structure: trees.Structure
    specs: tuple[Any, ...]  # see `specs_of`
    keywords: tuple[str, ...]
    mode: tuple[bool, bool] | None  # of the caller's graph, if there is one
    step: Callable[..., object] | None  # of a loop over time
    threads: int | None  # as they were set

    def __str__(self) -> str:
        arguments = repr(trees.rebuild(self.structure, map(_spelled, self.specs))).replace("'", "")
        return arguments + (" over time" if self.step else " on a graph" if self.mode else "")


def specs_of(leaves: Sequence[Any], structure: trees.Structure, user: Pass) -> tuple[object, ...]:
    """What a plan depends on in each argument, for the forward pass `user`.

    That is a tuple for what each run reads anew, or the position at which the same came before. It
    is the very value of a switch or a name, so that a function may branch on those. A list of
    booleans is data. Of any other object it is the type, and the guard looks inside.
    """
    specs: list[object] = []
    firsts: dict[int, int] = {}
    paths = None
    for at, x in enumerate(leaves):
        kind = type(x)
        if kind is float or (kind is int and -_WORD <= x < _WORD):
            specs.append((kind,))
        elif (kind is ndarray or kind is np.memmap) and x.dtype.kind in "fiub":
            first = firsts.setdefault(id(x), at)
            specs.append(first if first < at else (ndarray, x.shape, x.dtype))
        elif kind is Tensor or issubclass(kind, Tensor):
            array = x.array
            if (first := firsts.setdefault(id(x), at)) < at:
                specs.append(first)
            elif x.is_leaf:
                specs.append((kind, array.shape, array.dtype, x.requires_grad, padding_row(x)))
            else:
                wanted = x.requires_grad and not validation.is_foreign(x, user)
                specs.append((Tensor if kind is View else kind, array.shape, array.dtype, wanted))
        elif x is None or kind is str:
            specs.append(x)
        elif issubclass(kind, (np.number, np.bool_)):
            specs.append((kind, (), x.dtype))
        elif kind is bool and (paths := paths or trees.paths(structure))[at][-1][0] is list:
            specs.append((kind,))
        else:
            specs.append(repr(x).encode() if purity.is_constant(kind) else kind)
    return tuple(specs)


def _spelled(spec: object) -> str:
    if type(spec) is tuple:
        return f"{spec[2]}{list(spec[1])}" if spec[1:] else str(spec[0].__name__)
    if type(spec) is int:
        return f"argument {spec} again"
    return spec.decode() if type(spec) is bytes else getattr(spec, "__name__", repr(spec))
