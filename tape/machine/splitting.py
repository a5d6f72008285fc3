"""Whether the rows of a batch never meet, so that a program can run on each part of them alone."""

import enum
from collections.abc import Iterable

import numpy as np

from tape.machine.memory import WHOLE
from tape.tracing import foreign, moving, primitives
from tape.tracing.primitives import ARRAY, Key
from tape.tracing.program import CONSTANT, Node

_ADD = primitives.of_ufunc(np.add)


class Kind(enum.Enum):
    ROWS = "its first axis is the batch's, and each row depends on that row of the inputs alone"
    SHARED = "it depends on no row"
    TOTAL = "it is a sum over the rows, so the parts' values add up to the whole's"


def kinds(nodes: Iterable[Node], inputs: dict[Node, Kind], count: int) -> dict[Node, Kind] | None:
    """The kind of each node, for a batch of `count` rows, or None if one is of no kind."""
    found = dict(inputs)
    for node in nodes:
        if (kind := _kind(node, [found[x] for x in node.inputs], count)) is None:
            return None
        found[node] = kind
    fits = all(x.shape[:1] == (count,) for x, kind in found.items() if kind is Kind.ROWS)
    return found if fits else None


def _kind(node: Node, given: list[Kind], count: int) -> Kind | None:
    primitive, params = node.primitive, node.params
    if primitive in (foreign.python, foreign.kernel):
        return None
    if set(given) <= {Kind.SHARED}:  # what merely repeats along the batch can follow its size
        source = node.inputs[0] if primitive is primitives.broadcast else None
        repeats = source is not None and not _spans(source, node)
        repeats |= primitive is CONSTANT and not any(params["array"].strides)
        return Kind.ROWS if repeats and node.shape[:1] == (count,) else Kind.SHARED
    if Kind.TOTAL in given:
        is_linear = primitive in (_ADD, primitives.reshape, primitives.cast, primitives.sum)
        if is_linear and set(given) == {Kind.TOTAL}:
            return Kind.TOTAL
        is_by_rows = primitive is primitives.add_at and params["key"] == (ARRAY,)
        return Kind.TOTAL if is_by_rows and given == [Kind.TOTAL, Kind.ROWS, Kind.ROWS] else None
    if primitive is primitives.sum and 0 in params["axes"]:
        return Kind.TOTAL
    return Kind.ROWS if _keeps_rows(node, [kind is Kind.ROWS for kind in given]) else None


def _spans(x: Node, y: Node) -> bool:
    """Whether x, broadcast to y, differs along the first axis."""
    return len(x.shape) == len(y.shape) > 0 and x.shape[0] > 1


def _keeps_rows(node: Node, has_rows: list[bool]) -> bool:
    primitive, params = node.primitive, node.params
    if primitive.formula is not None or primitive is primitives.broadcast:
        return [_spans(x, node) for x in node.inputs] == has_rows
    if primitive is primitives.matmul:
        return has_rows == [True, False] and len(node.shape) == 2
    if primitive is primitives.index and params["key"] == (ARRAY,):
        return has_rows == [False, True]
    if not all(has_rows):
        return False
    if "key" in params:
        return _leaves_first_axis(params["key"], node.inputs[0])
    if primitive is primitives.transpose:
        return not params["axes"][0]
    if primitive in (primitives.sum, primitives.max):
        return 0 not in params["axes"]
    if primitive in (primitives.concatenate, primitives.argmax):
        return bool(params["axis"])
    return primitive in (primitives.reshape, primitives.cast, moving.in_range)


def _leaves_first_axis(key: Key, x: Node) -> bool:
    if ARRAY in key or key[:1] not in ((), (Ellipsis,), (WHOLE,)):
        return False
    return key[:1] != (Ellipsis,) or sum(part is not None for part in key) <= len(x.shape)
