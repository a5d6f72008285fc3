"""Passes over a list of nodes, in which each comes after its inputs."""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Container, Iterable

from tape.kernels.matmul import WORTH_PACKING
from tape.tracing import fused, primitives
from tape.tracing.program import Node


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


def merge_products(nodes: list[Node]) -> list[Node]:
    """Reorder the nodes so that a matrix's small products run as one, where none needs another.

    A cell's input projections and its read-outs are the usual cases: a mat-vec at each step reads
    the whole matrix each time. Such a product waits as long as anything else can run. Then goes a
    matrix whose products are all waiting, or else the one that most other products wait for.
    """
    # A product with more rows already runs at full speed.
    small = [node for node in nodes if is_product(node) and node.shape[0] < WORTH_PACKING]
    left = Counter(node.inputs[1] for node in small)  # by matrix
    candidates = {node for node in small if left[node.inputs[1]] >= WORTH_PACKING}
    if not candidates:
        return nodes
    place = {node: i for i, node in enumerate(nodes)}
    users: dict[Node, list[Node]] = {node: [] for node in nodes}
    edges = [(x, node) for node in nodes for x in node.inputs if x in place]
    edges += itertools.pairwise(node for node in nodes if node.primitive is fused.python)
    for x, user in edges:
        users[x].append(user)
    missing = Counter(user for _, user in edges)
    height: dict[Node, int] = {}  # the most candidates on a way from a node to the end
    for node in reversed(nodes):
        height[node] = max([height[user] for user in users[node]], default=0) + (node in candidates)

    ordered: list[Node] = []
    ready = [i for i, node in enumerate(nodes) if not missing[node]]
    waiting: defaultdict[Node, list[Node]] = defaultdict(list)
    urgency: Counter[Node] = Counter()
    while ready or waiting:
        if not ready:
            matrix = max(waiting, key=lambda w: (len(waiting[w]) == left[w], urgency[w]))
            done = sorted(waiting.pop(matrix), key=place.__getitem__)
            left[matrix], urgency[matrix] = left[matrix] - len(done), 0
            ordered += _merged(done, matrix) if len(done) >= WORTH_PACKING else []
        elif (node := nodes[heapq.heappop(ready)]) in candidates:
            waiting[matrix := node.inputs[1]].append(node)
            urgency[matrix] = max(urgency[matrix], height[node])
            continue
        else:
            done = [node]
        ordered += done
        for user in (user for node in done for user in users[node]):
            missing[user] -= 1
            if not missing[user]:
                heapq.heappush(ready, place[user])
    return ordered


def _merged(members: list[Node], matrix: Node) -> list[Node]:
    """The nodes of one product for all the members, each of which becomes a slice of it."""
    ends = list(itertools.accumulate(member.shape[0] for member in members))
    lefts = tuple(member.inputs[0] for member in members)
    m, (k, n) = ends[-1], matrix.shape
    rows = Node(primitives.concatenate, lefts, {"axis": 0}, (m, k), matrix.dtype)
    product = Node(primitives.matmul, (rows, matrix), {}, (m, n), matrix.dtype)
    for member, end in zip(members, ends, strict=True):
        member.primitive, member.inputs = primitives.index, (product,)
        member.params = {"key": ((end - member.shape[0], end, None),)}
    return [rows, product]
