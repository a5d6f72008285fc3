"""Reading the argument `dynamic_axes`."""

from collections.abc import Mapping, Sequence

from tape.onnx.building import Places
from tape.ops import checks
from tape.tracing.trace import Shape

_NAME = "tape.onnx.export"


def places(given: object, shapes: Mapping[str, Shape], outputs: Sequence[str] | None) -> Places:
    """Where each dynamic axis is, among inputs of these names and shapes."""
    if not isinstance(given := {} if given is None else given, Mapping):
        raise TypeError(
            f"{_NAME}: dynamic_axes must be a dict such as {{'x': {{0: 'time'}}}}, not {given!r}"
        )
    found: dict[str, list[tuple[str, int]]] = {}
    for name, axes in given.items():
        if name in shapes:
            for axis, label in _labels(name, axes, len(shapes[name])).items():
                found.setdefault(label, []).append((name, axis))
        elif name not in (outputs or ()):
            raise ValueError(
                f"{_NAME}: dynamic_axes has {name!r}, which is none of the inputs {[*shapes]}"
            )
    for label, where in found.items():
        if len({shapes[name][axis] for name, axis in where}) > 1:
            sizes = ", ".join(f"{shapes[name][axis]} in {name}" for name, axis in where)
            raise ValueError(f"{_NAME}: the axis {label!r} must have one size, but has {sizes}")
    return found


def _labels(name: str, axes: object, ndim: int) -> dict[int, str]:
    """The name of each dynamic axis of one input, by its position from the front."""
    problem = f"{_NAME}: in dynamic_axes[{name!r}]"
    if not isinstance(axes, Mapping | list | tuple):
        raise TypeError(f"{problem}: give a dict of axes and their names, or a list, not {axes!r}")
    checks.distinct_axes(problem, axes, ndim)
    if not isinstance(axes, Mapping):
        return {axis % ndim: f"{name}_{axis % ndim}" for axis in map(int, axes)}
    for label in axes.values():
        if not (isinstance(label, str) and label.isidentifier()):  # a formula may name an output's
            raise ValueError(f"{problem}: an axis needs a name such as 'batch_size', not {label!r}")
    return {int(axis) % ndim: label for axis, label in axes.items()}
