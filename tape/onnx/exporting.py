"""`export`: record a function on its examples, and write the program down."""

from __future__ import annotations

import contextlib
import inspect
import os
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tape import files, trees
from tape.core import Tensor
from tape.graph import Graph
from tape.onnx import nodes
from tape.onnx.recording import Exporter, users_line
from tape.tracing import Traced, Untraceable
from tape.tracing.program import Node
from tape.transforms.freshness import is_module
from tape.transforms.recording import DRAW, TENSOR_VALUE, NotCompilable, OpWatcher

_NAME = "tape.onnx.export"
_VALUES = Tensor, Traced, np.ndarray, np.generic, int, float
_MOST_BYTES = (1 << 31) - 1  # of a protocol buffer


def export(
    fn: Callable[..., Any],
    *examples: Any,
    path: files.FilePath | None = None,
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
    if path is None and examples and isinstance(examples[-1], str | os.PathLike):
        examples, path = examples[:-1], examples[-1]
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{_NAME}: say where to write the model, as in path='model.onnx'")
    if isinstance(fn, type) or not callable(fn):
        raise TypeError(f"{_NAME}: takes a module or a function fn(g, *inputs), not {fn!r}")
    metadata = {} if metadata is None else metadata
    if not isinstance(metadata, Mapping) or not _are_strings([*metadata, *metadata.values()]):
        raise TypeError(f"{_NAME}: metadata must map strings to strings")
    try:
        import onnx
    except ImportError as error:
        message = f"{_NAME} needs the package onnx: pip install onnx"
        raise ImportError(message, name="onnx") from error

    g = Exporter()
    inputs, outputs = _record(g, fn, examples)
    taken: set[str] = set()
    given = [_checked("input", input_names, inputs, taken)]
    given += [_checked("output", output_names, outputs, taken)]
    inputs, outputs = (
        list(zip(names, [node for _, node in side], strict=True)) if names else _unique(side, taken)
        for names, side in zip(given, (inputs, outputs), strict=True)
    )
    known = {x: name for module in reversed(g.modules.values()) for name, x in _named(module[0])}
    names = _unique([(known.get(x) or x.name or "parameter", x) for x in g.closed_over], taken)
    weights = {g.data_of(x).value: (name, np.asarray(x.data)) for name, x in names}
    g.finish()

    program = nodes.needed(g.program.nodes, [node for _, node in outputs])
    for node in program:
        if node in g.program.refusals:
            raise ValueError(f"{_NAME}: {g.program.refusals[node]}")
    if sum(weights[node][1].nbytes for node in program if node in weights) > _MOST_BYTES:
        raise ValueError(f"{_NAME}: the parameters take more than the 2 GB that the format holds")
    model = nodes.model(onnx, program, inputs, outputs, weights, taken)
    model.graph.name = str(getattr(fn, "__name__", type(fn).__name__))
    model.producer_name = "tape"
    onnx.helper.set_model_props(model, dict(metadata))
    with files.atomic_write(path) as file:
        file.write(model.SerializeToString())


def _record(g: Exporter, fn: Any, examples: tuple[Any, ...]) -> tuple[nodes.Named, nodes.Named]:
    """Run the function on stand-ins. Its modules are left as they were."""
    inner = inspect.unwrap(fn)  # of a compiled function
    if is_module(owner := getattr(inner, "__self__", inner)):
        g.modules[id(owner)] = owner, dict(vars(owner))
    leaves, structure = trees.flatten(examples, _is_array)
    arguments = _argument_names(inner.forward if is_module(inner) else inner, len(examples))
    stand_ins = [_stand_in(g, x) for x in leaves]
    names = [_joined(arguments[first], rest) for (_, first), *rest in trees.paths(structure)]
    inputs = [
        (name, g.data_of(x).value)
        for name, x in zip(names, stand_ins, strict=True)
        if isinstance(x, Tensor | Traced)
    ]
    try:
        with _restoring(g), g.guarding_data():
            with g:
                results, form = trees.flatten(fn(g, *trees.rebuild(structure, iter(stand_ins))))
            pairs = zip(trees.paths(form), results, strict=True)
            outputs = [(_joined("output", p), _node(g, y)) for p, y in pairs if y is not None]
    except (Untraceable, NotCompilable) as stop:
        frames = [*reversed([*traceback.walk_tb(stop.__traceback__)]), *traceback.walk_stack(None)]
        message = f"{_NAME}: {users_line(frames)}, {_explained(g, stop, fn, examples)}"
        raise ValueError(message).with_traceback(stop.__traceback__) from None
    if not outputs:
        raise ValueError(f"{_NAME}: the function returns no tensor")
    return inputs, outputs


@contextlib.contextmanager
def _restoring(g: Exporter) -> Any:
    try:
        yield
    finally:
        for module, attributes in g.modules.values():
            vars(module).clear()
            vars(module).update(attributes)


def _is_array(x: Any) -> bool:
    """Whether it is a list of numbers, or of such lists."""
    numbers = int | float | np.generic
    return type(x) is list and bool(x) and all(isinstance(y, numbers) or _is_array(y) for y in x)


def _stand_in(g: Exporter, x: Any) -> Any:
    if x is None or isinstance(x, bool | str):
        return x
    if isinstance(x, Tensor):
        return g.stand_in(x, False)
    if not isinstance(x, (list, *_VALUES)) or (array := np.asarray(x)).dtype.kind not in "biuf":
        raise TypeError(
            f"{_NAME}: examples are real arrays, numbers, tensors, strings, None, or tuples, lists "
            f"and dicts of those, not {getattr(x, 'dtype', type(x).__name__)}"
        )
    traced = g.program.input(array.shape, array.dtype)
    traced.weak, traced.writable = type(x) in (int, float), False
    return traced


def _node(g: Exporter, y: Any) -> Node:
    if not isinstance(y, _VALUES):
        raise TypeError(
            f"{_NAME}: cannot return a {type(y).__name__}; return tensors, arrays and numbers, in "
            "tuples, lists or dicts"
        )
    return g.program.node(g.data_of(y))


def _explained(g: Exporter, stop: BaseException, fn: Any, examples: tuple[Any, ...]) -> str:
    what = stop.args[0]
    if isinstance(stop, NotCompilable):
        return str(what)
    subject = g.ops.subject
    if what == DRAW:
        return f"{subject} draws random numbers. Draw them outside, and pass them as an input"
    if what == TENSOR_VALUE:  # an unmarked op reads values too, before it gives its name
        plain = Graph(record=False)
        plain.watcher = watcher = OpWatcher()
        with _restoring(g), plain, contextlib.suppress(Exception):
            fn(plain, *examples)
        if watcher.obstacle:
            return f"{watcher.obstacle}. Mark it, if its results depend on its arguments alone"
    return (
        f"{subject} uses {what} in Python, which the model cannot repeat. Compute with the graph's "
        "ops (g.where chooses), or close over a size or a switch in place of passing it"
    )


def _argument_names(fn: Any, count: int) -> list[str]:
    """Those of the parameters after `g`, as far as they have any."""
    names = []
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(fn).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][1:]
    return names + [f"input_{i}" for i in range(len(names), count)]


def _joined(name: str, path: Iterable[tuple[type, Any]]) -> str:
    return "_".join([name, *[str(key) for _, key in path]])


def _named(module: Any) -> Iterable[tuple[str, Tensor]]:
    return module.named_parameters().items() if is_module(module) else ()


def _are_strings(values: Iterable[Any]) -> bool:
    return all(isinstance(x, str) for x in values)


def _checked(kind: str, names: Any, found: nodes.Named, taken: set[str]) -> list[str]:
    """The names that the user has chosen, which are then taken."""
    if names is None:
        return []
    if not isinstance(names, list | tuple) or not _are_strings(names):
        raise TypeError(f"{_NAME}: {kind}_names must be a list of strings, not {names!r}")
    if len(names) != len(found):
        own = [name for name, _ in found]
        raise ValueError(f"{_NAME}: {len(names)} {kind}_names for the {len(own)} {kind}s {own}")
    for name in names:
        if not name or name in taken:
            raise ValueError(f"{_NAME}: the name {name!r} is empty or is given twice")
        taken.add(name)
    return list(names)


def _unique(pairs: list[tuple[str, Any]], taken: set[str]) -> list[tuple[str, Any]]:
    return [(nodes.fresh(name, taken), x) for name, x in pairs]
