"""`export`: record a function on its examples, and write the program down."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from tape.callers import name_of
from tape.files import FilePath, atomic_write
from tape.machine import passes
from tape.onnx import axes, nodes
from tape.onnx.building import fresh
from tape.onnx.loops import SCAN
from tape.onnx.lowering import Exporter
from tape.onnx.recording import Call
from tape.tracing.program import Node

_NAME = "tape.onnx.export"
_MOST_BYTES = (1 << 31) - 1  # of a protocol buffer


def export(
    fn: Callable[..., object],
    *examples: object,
    path: FilePath | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write the forward pass of `fn(g, *examples)`, or of a module, with training off.

    The model takes inputs of the examples' shapes and dtypes. Inputs and outputs are in the order
    of the arguments and results, with tuples, lists and dicts flattened. None, strings and booleans
    are settings, and no inputs. `path` may also be the last positional argument.

    `input_names` and `output_names` give a name to each. By default an input has its argument's,
    as in `ids` or `state_0`, and the outputs are `output`, or `output_0` and so on. `metadata`
    becomes the model's `metadata_props`.

    `dynamic_axes` says which axes of the inputs may have any size from 1 on, as in
    `{"ids": {0: "time", 1: "batch"}, "lengths": {0: "batch"}}`. Axes of one name have one size.
    A list of axes, as in `{"ids": [0, 1]}`, gives each a name of its own. An axis whose example is
    empty may also have the size 0. The outputs' sizes follow from the inputs', so entries for
    `output_names` are not needed, and have no effect.

    What cannot be exported raises a `ValueError` that names the line. That includes Python which
    needs a dynamic size as a number, or branches on one. The file is replaced whole or not at all.
    """
    if path is None and examples and isinstance(last := examples[-1], str | os.PathLike):
        examples, path = examples[:-1], last
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{_NAME}: say where to write the model, as in path='model.onnx'")
    if isinstance(fn, type) or not callable(fn):
        raise TypeError(f"{_NAME}: takes a module or a function fn(g, *inputs), not {fn!r}")
    metadata = {} if metadata is None else metadata
    if not isinstance(metadata, Mapping) or not _are_strings([*metadata, *metadata.values()]):
        raise TypeError(f"{_NAME}: metadata must map strings to strings")
    taken = _chosen(input_names=input_names, output_names=output_names)
    try:
        import onnx
    except ImportError as error:
        message = f"{_NAME} needs the package onnx: pip install onnx"
        raise ImportError(message, name="onnx") from error

    call = Call(fn, examples)
    names = _named("input", input_names, call.names, taken)
    places = axes.places(dynamic_axes, dict(zip(names, call.shapes, strict=True)), output_names)
    found = call.record(names, places)
    g, inputs = found.g, list(zip(names, found.inputs, strict=True))
    names = _named("output", output_names, [name for name, _ in found.outputs], taken)
    outputs = [(name, y) for name, (_, y) in zip(names, found.outputs, strict=True)]
    weights = {}
    for x in g.closed_over:
        name = fresh(found.paths.get(x) or x.name or "parameter", taken)
        weights[g.data_of(x).value] = name, np.asarray(x.array)
    program = _needed(g, [y for _, y in outputs])
    weights = {x: weights[x] for x in program if x in weights}
    _require_room(nodes.stored_bytes(program) + sum(x.nbytes for _, x in weights.values()))
    writer = nodes.Writer(onnx, taken, g.sizes, places)
    data = writer.model(name_of(fn), program, inputs, outputs, weights, metadata)
    _require_room(len(data))
    with atomic_write(path) as file:
        file.write(data)


def _needed(g: Exporter, outputs: list[Node]) -> list[Node]:
    """The nodes that the outputs depend on. That leaves out the checks of values."""
    found = passes.ancestors(g.program.nodes, outputs)
    used = set(found)
    for node in reversed(g.program.nodes):
        if node.primitive is SCAN and node in used:
            used.update(node.params["body"].nodes)
    for node, refusal in g.program.refusals.items():
        if node in used:
            raise ValueError(f"{_NAME}: {refusal}")
    return [node for node in g.program.nodes if node in found]


def _require_room(size: int) -> None:
    if size > _MOST_BYTES:
        raise ValueError(
            f"{_NAME}: the model takes {size:,} bytes with its parameters and the arrays that it "
            "closes over, and the format holds 2 GB. Pass the largest as inputs"
        )


def _are_strings(values: Iterable[object]) -> bool:
    return all(isinstance(x, str) for x in values)


def _chosen(**given: Sequence[str] | None) -> set[str]:
    """All the names that the user has chosen."""
    taken: set[str] = set()
    for keyword, names in given.items():
        if names is not None and not (isinstance(names, list | tuple) and _are_strings(names)):
            raise TypeError(f"{_NAME}: {keyword} must be a list of strings, not {names!r}")
        for name in names or ():
            if not name or name in taken:
                raise ValueError(f"{_NAME}: the name {name!r} is empty or is given twice")
            taken.add(name)
    return taken


def _named(kind: str, chosen: Sequence[str] | None, own: list[str], taken: set[str]) -> list[str]:
    """The names that the inputs or the outputs will have in the file."""
    if chosen is None:
        return [fresh(name, taken) for name in own]
    if len(chosen) != len(own):
        raise ValueError(f"{_NAME}: {len(chosen)} {kind}_names for the {len(own)} {kind}s {own}")
    return list(chosen)
