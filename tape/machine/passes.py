"""Passes over a list of nodes, in which each comes after its inputs."""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Container, Iterable

import numpy as np

from tape.kernels import Array, Shape
from tape.kernels.matmul import WORTH_PACKING
from tape.machine import scheduler
from tape.tracing import foreign, primitives
from tape.tracing.program import CONSTANT, RESULT, Node


def ancestors(nodes: list[Node], ends: Iterable[Node], stops: Container[Node] = ()) -> set[Node]:
    """The ends and all that they need, going no further back than the stops."""
    found = set(ends)
    for node in reversed(nodes):
        if node in found and node not in stops:
            found.update(node.inputs)
    return found


def needed(nodes: list[Node], outputs: Iterable[Node]) -> set[Node]:
    """The nodes that lead to an output or to an effect."""
    return ancestors(nodes, [*outputs, *[x for x in nodes if x.primitive.effect]])


def is_product(node: Node) -> bool:
    """Whether it multiplies two matrices, and not stacks of them."""
    return node.primitive is primitives.matmul and len(node.shape) == 2


def is_draw(node: Node) -> bool:
    """Whether it is a draw, or other Python that may not give the same value each time."""
    return node.primitive is foreign.python and node.params["form"] is not None


def function_of(node: Node) -> Callable[..., Array]:
    """What computes its value from those of its inputs."""
    if node.primitive is CONSTANT:
        return functools.partial(np.asarray, node.params["array"])
    if node.primitive is RESULT:
        return operator.itemgetter(node.params["position"])
    return functools.partial(node.primitive.function, **node.params)


def cloned(node: Node, twins: dict[Node, Node], shape: Shape | None = None) -> Node:
    """The same call, on the twins of its inputs."""
    inputs = tuple(twins[x] for x in node.inputs)
    return Node(node.primitive, inputs, node.params, shape or node.shape, node.dtype)


def merge_products(nodes: list[Node]) -> list[Node]:
    """Reorder the nodes so that a matrix's small products run as one, where none needs another.

    A cell's input projections and its read-outs are the usual cases.
    """
    # A product with more rows already runs at full speed.
    small = [node for node in nodes if is_product(node) and node.shape[0] < WORTH_PACKING]
    counts = Counter(node.inputs[1] for node in small)
    matrices = [matrix for matrix, count in counts.items() if count >= WORTH_PACKING]
    if not matrices:
        return nodes
    place = {node: i for i, node in enumerate(nodes)}
    group = {matrix: i for i, matrix in enumerate(matrices, 1)}
    calls = np.zeros(len(nodes), scheduler.CALL)
    calls["group"][[place[x] for x in small]] = [group.get(x.inputs[1], 0) for x in small]
    pairs = [(x, node) for node in nodes for x in node.inputs if x in place]
    pairs += itertools.pairwise(node for node in nodes if node.primitive is foreign.python)
    edges = np.array(sorted((place[user], place[x], 0) for x, user in pairs), np.int64)
    groups = np.zeros(len(matrices) + 1, scheduler.GROUP)
    order, ends = (x.tolist() for x in scheduler.schedule(calls, edges.reshape(-1, 3), groups))
    ordered: list[Node] = []
    for start, end in itertools.pairwise(ends):
        run = [nodes[i] for i in sorted(order[start:end])]
        ordered += _merged(run) + run if len(run) >= WORTH_PACKING else run
    return ordered


def _merged(members: list[Node]) -> list[Node]:
    """The nodes of one product for all the members, each of which becomes a slice of it."""
    matrix = members[0].inputs[1]
    ends = list(itertools.accumulate(member.shape[0] for member in members))
    lefts = tuple(member.inputs[0] for member in members)
    m, (k, n) = ends[-1], matrix.shape
    rows = Node(primitives.concatenate, lefts, {"axis": 0}, (m, k), matrix.dtype)
    product = Node(primitives.matmul, (rows, matrix), {}, (m, n), matrix.dtype)
    for member, end in zip(members, ends, strict=True):
        member.primitive, member.inputs = primitives.index, (product,)
        member.params = {"key": ((end - member.shape[0], end, None),)}
    return [rows, product]
