"""Merging a weight's small products into one, where none of them waits for another.

A cell's input projections and its read-outs are the usual cases. One mat-vec per step reads the
whole matrix each time; one product over all steps reads it once.
"""

from tape.compiler.assembly import Assembler, Buffer, Value
from tape.compiler.program import Node, Program
from tape.kernels.machine import Op

_FEW_ROWS = 6  # a product with more already runs at full speed
_MANY_PRODUCTS = 6  # fewer would not repay packing the matrix


def merge_products(program: Program, outputs: list[Value]) -> None:
    """Rewrite a program whose backward pass, if it has one, starts from `outputs`."""
    needed = {y.buffer for y in outputs}
    groups: dict[tuple[Value, bool], list[Node]] = {}
    for node in reversed(program.nodes):
        if reached := node.output.wanted and node.output.buffer in needed:
            needed.update(x.buffer for x in node.inputs if x.wanted)
        # One that gets no gradient stays out: a dy of 0 would turn its NaN into the weight's.
        if node.transposed is not None and (reached or not outputs):
            rows, weight = node.inputs
            if rows.shape[0] < _FEW_ROWS:
                groups.setdefault((weight, node.transposed), []).append(node)
    for (weight, transposed), members in groups.items():
        if len(members) >= _MANY_PRODUCTS and _independent(program.nodes, members):
            _merge(program, members[::-1], weight, transposed)


def _independent(nodes: list[Node], members: list[Node]) -> bool:
    results = {member.output.buffer for member in members}
    later = set(results)
    for node in nodes:
        if any(x.buffer in later for x in node.inputs):
            if node.output.buffer in results:
                return False
            later.add(node.output.buffer)
    return True


def _merge(program: Program, members: list[Node], weight: Value, transposed: bool) -> None:
    merged = program.product(program.join([m.inputs[0] for m in members], 0), weight, transposed)
    makers = {node.output.buffer: node for node in program.nodes}
    start = 0
    for member in members:
        makers[member.output.buffer] = _copy(merged.part(start, member.output.shape), member.output)
        start += member.output.size
    program.nodes = _in_order(makers)


def _copy(x: Value, y: Value) -> Node:
    def backward(a: Assembler, dy: Value) -> None:
        a.give(x, dy)

    return Node((x,), y, lambda a: a.emit(Op.COPY, x, y), backward)


def _in_order(makers: dict[Buffer, Node]) -> list[Node]:
    """The nodes in their present order, but that each comes after those that it needs."""
    ordered, stack = [], list(reversed(makers))
    while stack:
        if (node := makers.get(stack[-1])) is None:
            stack.pop()
        elif needs := [x.buffer for x in reversed(node.inputs) if x.buffer in makers]:
            stack += needs
        else:
            ordered.append(makers.pop(stack.pop()))
    return ordered
