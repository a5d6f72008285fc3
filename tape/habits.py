"""What PyTorch's users will try, and an error for each that gives our spelling."""

import inspect
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, NoReturn

_KEYWORDS = {"dim": "axis", "keepdim": "keepdims"}


def explain_keywords(function: Callable[..., object], given: Collection[str]) -> None:
    """After a call has failed: raise if it had one of PyTorch's keywords in place of ours."""
    known = inspect.signature(function).parameters
    for theirs, ours in _KEYWORDS.items():
        if theirs in given and theirs not in known and ours in known:
            raise TypeError(f"{function.__name__}: write {ours}= for {theirs}=")


class Habit:
    """An attribute that we lack. Unlike `__getattr__`, it costs the other attributes nothing."""

    def __init__(self, advice: str) -> None:
        self._advice = advice

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(f"{owner.__name__} has no `.{self._name}`: {self._advice}")


def without_habits(owner: object, names: Iterable[str]) -> list[str]:
    """What `dir` should list."""
    return [name for name in names if type(inspect.getattr_static(owner, name, 0)) is not Habit]


class _HidesHabits(type):
    def __dir__(cls) -> list[str]:
        return without_habits(cls, super().__dir__())


class TensorHabits(metaclass=_HidesHabits):
    __slots__ = ()

    def __dir__(self) -> list[str]:
        return without_habits(self, super().__dir__())

    if not TYPE_CHECKING:
        backward = Habit("the graph runs backward, so write `g.backward(loss)`")
        detach = Habit("write `g.stop_gradient(t)`, or `t.data` for the array")
        numpy = Habit("`t.data` is the NumPy array")
        tolist = Habit("write `t.data.tolist()`")
        argmax = Habit("write `t.data.argmax(axis)`")
        clone = Habit("`Tensor(t.data)` is a new leaf; an op's result is always a copy")
        requires_grad_ = Habit("write `t.requires_grad = True`, as a new Tensor already has it")
        retain_grad = Habit("every tensor keeps its `.grad`")
        grad_fn = Habit("the graph holds the ops, so `print(g)` lists them")
        view = Habit("write `t.reshape(shape)` or `g.reshape(t, shape)`")
        flatten = Habit("write `t.reshape(-1)`")
        permute = Habit("write `t.transpose(axes)` or `g.transpose(t, axes)`")
        unsqueeze = Habit("write `g.expand_dims(t, axis)`")
        squeeze = Habit("write `g.squeeze(t, axis)`")
        exp = Habit("ops are methods of the graph, so write `g.exp(t)`")
        log = Habit("ops are methods of the graph, so write `g.log(t)`")
        sqrt = Habit("ops are methods of the graph, so write `g.sqrt(t)`")
        tanh = Habit("ops are methods of the graph, so write `g.tanh(t)`")
        sigmoid = Habit("ops are methods of the graph, so write `g.sigmoid(t)`")
        relu = Habit("ops are methods of the graph, so write `g.relu(t)`")
        softmax = Habit("ops are methods of the graph, so write `g.softmax(t, axis)`")
        pow = Habit("write `t ** p` or `g.power(t, p)`")
        clamp = Habit("write `g.clip(t, low, high)`")
        contiguous = Habit("leave it out, as no result is a view")
        dim = Habit("write `t.ndim`")
        numel = Habit("write `t.size`")
        to = Habit("all runs on the CPU; for another dtype, write `Tensor(t.data, dtype=...)`")
        cpu = Habit("all runs on the CPU, and `t.data` is the NumPy array")
        cuda = Habit("all runs on the CPU")
        float = Habit("write `Tensor(t.data, dtype=np.float32)`")
        double = Habit("write `Tensor(t.data, dtype=np.float64)`")
