"""Running a function on stand-ins for its examples, and saying why that has failed."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from tape import trees
from tape.callers import positional_names, users_line
from tape.core import Tensor
from tape.nn import Module
from tape.onnx import conditions
from tape.onnx.building import Named, Places
from tape.onnx.lowering import Exporter
from tape.onnx.sizes import NeedsNumber
from tape.recorder.refusal import Failure, Refusal
from tape.recorder.symbolic_graph import TensorSpec
from tape.recorder.traced_function import Purpose, TracedFunction
from tape.tracing import Traced
from tape.tracing.program import Node
from tape.tracing.trace import Shape

_NAME = "tape.onnx.export"
_VALUES = list, Traced, np.ndarray, np.generic, int, float
_FOLLOW = (
    "A dynamic size can go into arithmetic, slices and the ops' shapes. Read it as x.shape[0], "
    "not len(x); make arrays by np.arange(T, like=ids) and np.full(shape, 0.0, like=ids); and loop "
    "over time with nn.Recurrent"
)


class Recording(NamedTuple):
    g: Exporter
    inputs: list[Node]
    outputs: Named
    paths: dict[Tensor, str]  # of the parameters, in their modules


class Call:
    """A function and its examples. The inputs among those have `names` and `shapes`."""

    def __init__(self, fn: Callable[..., object], examples: tuple[object, ...]) -> None:
        self._fn, inner = fn, inspect.unwrap(fn)  # of a compiled function
        leaves, self._structure = trees.flatten(examples, _is_array)
        self._leaves = [*map(_checked, leaves)]
        arguments = positional_names(inner.forward if isinstance(inner, Module) else inner)[1:]
        arguments += [f"input_{i}" for i in range(len(arguments), len(examples))]
        paths = trees.paths(self._structure)
        names = [_joined(arguments[first], rest) for (_, first), *rest in paths]
        self._inputs = [i for i, x in enumerate(leaves) if not _is_setting(x)]
        self.names = [names[i] for i in self._inputs]
        self.shapes: list[Shape] = [np.shape(self._leaves[i]) for i in self._inputs]

    def record(self, names: list[str], places: Places) -> Recording:
        """The program for all sizes of the dynamic axes, or else a `ValueError`."""
        labels = {(names.index(x), at): axis for axis, all in places.items() for x, at in all}
        examples = {axis: self.shapes[i][at] for (i, at), axis in labels.items()}
        may_be_empty = {axis for axis, n in examples.items() if not n}

        def works_at(sizes: conditions.Axes) -> bool:
            try:
                self._trace(Exporter(sizes, may_be_empty), labels)
            except Refusal as refusal:
                return not _is_mistake(refusal)
            return True

        g = Exporter(examples, may_be_empty)
        try:
            found = self._trace(g, labels)
        except Refusal as refusal:
            if _is_mistake(refusal):
                raise refusal.__cause__ from None  # type: ignore[misc]
            raise ValueError(f"{_NAME}: {_explained(refusal)}") from None
        if g.sizes.spelled_at is not None:
            raise ValueError(
                f"{_NAME}: {g.sizes.spelled_at or 'in the model'}, makes text of a dynamic size, "
                "which would stay as it is for the examples. Do that only to raise an error"
            )
        if objection := conditions.objection(g.sizes, works_at):
            raise ValueError(f"{_NAME}: {objection}")
        inputs = [found.inputs[i].value for i in range(len(names))]
        reached = [*found.guard.reached.values(), *g.reached]
        modules = [x for x in reversed(reached) if isinstance(x, Module)]
        paths = {x: path for one in modules for path, x in one.named_parameters().items()}
        return Recording(g, inputs, _outputs(g, found), paths)

    def _trace(self, g: Exporter, labels: dict[tuple[int, int], str]) -> TracedFunction:
        """`labels` has the name of each dynamic axis, by its input and position."""
        leaves = self._leaves.copy()
        for i, leaf in enumerate(self._inputs):
            sizes = enumerate(self.shapes[i])
            shape = tuple(
                g.sizes.axis(labels[i, at]) if (i, at) in labels else n for at, n in sizes
            )
            leaves[leaf] = _stand_in(g, leaves[leaf], shape)
        args = trees.rebuild(self._structure, iter(leaves))
        return TracedFunction(
            g, self._fn, args, {}, [leaves[i] for i in self._inputs], Purpose.EXPORT
        )


def _need(error: BaseException | None) -> NeedsNumber | None:
    """The request for a size that an error goes back to, if any."""
    if error is None or isinstance(error, NeedsNumber):
        return error
    return _need(error.__cause__ or error.__context__)


def _is_mistake(refusal: Refusal) -> bool:
    """Whether the function has raised, as it would on the plain tape."""
    return type(refusal) is Failure and not _need(refusal)


def _explained(refusal: Refusal) -> str:
    place = refusal.place or users_line()
    if need := _need(refusal):
        how = need.args[0].partition(" (")[0]
        return f"{place}, needs the value of `{need.size}` in Python, through {how}. {_FOLLOW}"
    return f"{place}, {refusal.did}, which the model cannot repeat. {refusal.cure}"


def _outputs(g: Exporter, found: TracedFunction) -> Named:
    count = len(found.wanted)
    results, form = trees.flatten(found.rebuilt(found.outputs, found.outputs[count:], as_is=True))
    if any(isinstance(y, str) for y in results):
        raise TypeError(f"{_NAME}: cannot return a str; return tensors, arrays and numbers")
    outputs = [
        (_joined("output", path), y if type(y) is Node else g.program.node(y))
        for path, y in zip(trees.paths(form), results, strict=True)
        if y is not None
    ]
    if not outputs:
        raise ValueError(f"{_NAME}: the function returns no tensor")
    return outputs


def _is_array(x: object) -> bool:
    """Whether it is a list of numbers, or of such lists."""
    numbers = int | float | np.generic
    return type(x) is list and bool(x) and all(isinstance(y, numbers) or _is_array(y) for y in x)


def _is_setting(x: object) -> bool:
    return x is None or isinstance(x, bool | str)


def _checked(x: Any) -> Any:
    if _is_setting(x) or isinstance(x, Tensor):
        return x
    if not isinstance(x, _VALUES) or (array := np.asarray(x)).dtype.kind not in "biuf":
        raise TypeError(
            f"{_NAME}: examples are real arrays, numbers, tensors, strings, None, or tuples, lists "
            f"and dicts of those, not {getattr(x, 'dtype', type(x).__name__)}"
        )
    return array if type(x) is list else x


def _stand_in(g: Exporter, x: Any, shape: Shape) -> object:
    if isinstance(x, Tensor):
        spec = TensorSpec.of(x, False)
        spec.shape = shape
        return g.tensor(spec, in_place=False)
    if not shape:
        return g.data(x)
    array = g.program.input(shape, np.asarray(x).dtype)
    array.writable = False
    return array


def _joined(name: str, path: Iterable[tuple[type, object]]) -> str:
    return "_".join([name, *[str(key) for _, key in path]])
