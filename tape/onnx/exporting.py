"""`export`: record a function on its examples, and write the program down."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from tape import trees
from tape.callers import name_of, positional_names, users_line
from tape.core import Tensor
from tape.files import FilePath, atomic_write
from tape.machine import passes
from tape.nn import Module
from tape.onnx import nodes
from tape.onnx.lowering import Exporter
from tape.onnx.nodes import Named
from tape.recorder.refusal import Failure, Refusal
from tape.recorder.symbolic_graph import TensorSpec
from tape.recorder.traced_function import Purpose, TracedFunction
from tape.tracing import Traced
from tape.tracing.program import Node

_NAME = "tape.onnx.export"
_VALUES = Tensor, Traced, np.ndarray, np.generic, int, float
_MOST_BYTES = (1 << 31) - 1  # of a protocol buffer


def export(
    fn: Callable[..., object],
    *examples: object,
    path: FilePath | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write the forward pass of `fn(g, *examples)`, or of a module, with training off.

    The model takes inputs of the examples' shapes and dtypes. Inputs and outputs are in the order
    of the arguments and results, with tuples, lists and dicts flattened. None, strings and booleans
    are settings, and no inputs. `path` may also be the last positional argument.

    What cannot be exported raises a `ValueError`. The file is replaced whole or not at all.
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

    g = Exporter()
    inputs, outputs, paths = _record(g, fn, examples)
    inputs = _named("input", input_names, inputs, taken)
    outputs = _named("output", output_names, outputs, taken)
    weights = {}
    for x in g.closed_over:
        name = nodes.fresh(paths.get(x) or x.name or "parameter", taken)
        weights[g.data_of(x).value] = name, np.asarray(x.array)
    program = _needed(g, [y for _, y in outputs])
    weights = {x: weights[x] for x in program if x in weights}
    _require_room(nodes.stored_bytes(program) + sum(x.nbytes for _, x in weights.values()))
    data = nodes.Writer(onnx, taken).model(name_of(fn), program, inputs, outputs, weights, metadata)
    _require_room(len(data))
    with atomic_write(path) as file:
        file.write(data)


def _needed(g: Exporter, outputs: list[Node]) -> list[Node]:
    """The nodes that the outputs depend on. That leaves out the checks of values."""
    found = passes.ancestors(g.program.nodes, outputs)
    for node, refusal in g.program.refusals.items():
        if node in found:
            raise ValueError(f"{_NAME}: {refusal}")
    return [node for node in g.program.nodes if node in found]


def _require_room(size: int) -> None:
    if size > _MOST_BYTES:
        raise ValueError(
            f"{_NAME}: the model takes {size:,} bytes with its parameters and the arrays that it "
            "closes over, and the format holds 2 GB. Pass the largest as inputs"
        )


def _record(
    g: Exporter, fn: Callable[..., object], examples: tuple[object, ...]
) -> tuple[Named, Named, dict[Tensor, str]]:
    """Run the function on stand-ins: its inputs, its outputs, and its parameters' paths."""
    inner = inspect.unwrap(fn)  # of a compiled function
    leaves, structure = trees.flatten(examples, _is_array)
    arguments = positional_names(inner.forward if isinstance(inner, Module) else inner)[1:]
    arguments += [f"input_{i}" for i in range(len(arguments), len(examples))]
    stand_ins = [_stand_in(g, x) for x in leaves]
    names = [_joined(arguments[first], rest) for (_, first), *rest in trees.paths(structure)]
    pairs = zip(names, stand_ins, strict=True)
    given = {name: x for name, x in pairs if isinstance(x, Tensor | Traced)}
    args = trees.rebuild(structure, iter(stand_ins))
    try:
        found = TracedFunction(g, fn, args, {}, list(given.values()), Purpose.EXPORT)
    except Failure as failure:
        raise failure.__cause__ from None  # type: ignore[misc]
    except Refusal as refusal:
        place = refusal.place or users_line()
        raise ValueError(
            f"{_NAME}: {place}, {refusal.did}, which the model cannot repeat. {refusal.cure}"
        ) from None
    count = len(found.wanted)
    results, form = trees.flatten(found.rebuilt(found.outputs, found.outputs[count:], as_is=True))
    outputs = [
        (_joined("output", path), _node(g, y))
        for path, y in zip(trees.paths(form), results, strict=True)
        if y is not None
    ]
    if not outputs:
        raise ValueError(f"{_NAME}: the function returns no tensor")
    inputs = [(name, x.value) for name, x in zip(given, found.inputs.values(), strict=False)]
    modules = [x for x in reversed(found.guard.reached.values()) if isinstance(x, Module)]
    paths = {x: path for one in modules for path, x in one.named_parameters().items()}
    return inputs, outputs, paths


def _is_array(x: object) -> bool:
    """Whether it is a list of numbers, or of such lists."""
    numbers = int | float | np.generic
    return type(x) is list and bool(x) and all(isinstance(y, numbers) or _is_array(y) for y in x)


def _stand_in(g: Exporter, x: object) -> object:
    if x is None or isinstance(x, bool | str):
        return x
    if isinstance(x, Tensor):
        return g.tensor(TensorSpec.of(x, False), in_place=False)
    if not isinstance(x, (list, *_VALUES)) or (array := np.asarray(x)).dtype.kind not in "biuf":
        raise TypeError(
            f"{_NAME}: examples are real arrays, numbers, tensors, strings, None, or tuples, lists "
            f"and dicts of those, not {getattr(x, 'dtype', type(x).__name__)}"
        )
    return g.data(array if type(x) is list else x)


def _node(g: Exporter, y: object) -> Node:
    if isinstance(y, str):
        raise TypeError(f"{_NAME}: cannot return a str; return tensors, arrays and numbers")
    return y if type(y) is Node else g.program.node(y)


def _joined(name: str, path: Iterable[tuple[type, object]]) -> str:
    return "_".join([name, *[str(key) for _, key in path]])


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


def _named(kind: str, chosen: Sequence[str] | None, found: Named, taken: set[str]) -> Named:
    """The inputs or the outputs, under the names that they will have in the file."""
    if chosen is None:
        return [(nodes.fresh(name, taken), x) for name, x in found]
    if len(chosen) != len(found):
        own = [name for name, _ in found]
        raise ValueError(f"{_NAME}: {len(chosen)} {kind}_names for the {len(own)} {kind}s {own}")
    return [(name, x) for name, (_, x) in zip(chosen, found, strict=True)]
