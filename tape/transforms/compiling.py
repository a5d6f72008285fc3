"""`tape.compile`, and the callable that it returns, which finds or makes the plan for each call."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, overload

import numpy as np
from numpy import ndarray

from tape import trees
from tape.core import Tape, Tensor, validation
from tape.core.watching import is_inspected
from tape.graph import Graph
from tape.ops.selection import padding_row
from tape.tracing import Untraceable
from tape.transforms import recording, scanning
from tape.transforms.closures import rebound
from tape.transforms.compiled import FINISHED, Runner
from tape.transforms.freshness import Snapshot, is_module
from tape.transforms.recorded import Recorded, Use, loss_in
from tape.transforms.recording import CompileError, NotCompilable, OpWatcher, Recorder
from tape.transforms.stand_ins import users_line

__all__ = ["CompileError", "Compiled", "compile"]

MOST_PLANS = 32
_MOST_CHANGES = 10  # calls in a row that record anew for a changed module, before a warning
_RECORDING = Tape()  # a whole step takes its arguments as any graph that records would


@overload
def compile(
    fn: Callable[..., Any], *, rng: np.random.Generator | None = None,
    training: bool | None = None, backward: bool = True,
) -> Compiled: ...  # fmt: skip
@overload
def compile(
    *, rng: np.random.Generator | None = None, training: bool | None = None, backward: bool = True
) -> Callable[[Callable[..., Any]], Compiled]: ...
def compile(
    fn: Callable[..., Any] | None = None,
    *,
    rng: np.random.Generator | None = None,
    training: bool | None = None,
    backward: bool = True,
) -> Any:
    """Turn `fn(g, *args)` into a function of `args` that runs forward and backward in one kernel.

    `fn` returns a scalar loss, or a tuple that starts with one. A call adds to the parameters'
    gradients and returns copies of what `fn` returns. With `backward=False` it only runs forward,
    and may return anything. `training` (by default as `backward`) and `rng` are as for `Graph`.

    Called with a graph first, as `fn` is, it is one op of that graph, and may return any tensors.

    `fn` itself runs only when the arguments' shapes or dtypes are new, or a module that it calls
    has changed. Arguments and tensors are read at every call; other numbers and arrays that `fn`
    closes over are frozen.

    >>> w = Tensor([1.0, 2.0])
    >>> step = tape.compile(lambda g, x: g.vdot(w, x))
    >>> step(np.float32([3, 4])).item(), step(np.float32([1, 0])).item(), w.grad.tolist()
    (11.0, 1.0, [4.0, 4.0])
    """
    if fn is None:
        return functools.partial(compile, rng=rng, training=training, backward=backward)
    if not callable(fn):
        raise TypeError(f"tape.compile: takes a function fn(g, *args), not {type(fn).__name__}")
    training = backward if training is None else training
    return Compiled(fn, Graph(record=False, training=training, rng=rng), bool(backward))


class _Plan(NamedTuple):
    runner: Any
    modules: Snapshot


class _Methods:
    """An instance's compiled methods. A copy of the instance starts without any."""

    def __init__(self, owner: Any = None) -> None:
        self.owner = owner
        self.bound: dict[Compiled, Compiled] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Methods, ()


class Compiled:
    """A compiled function. Print it to see its plans. Calls from several threads take turns."""

    def __init__(self, fn: Callable[..., Any], like: Graph, backward: bool) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._backward = fn, backward
        self._like = like  # an empty graph that holds `training` and `rng`
        self._name = str(getattr(fn, "__name__", type(fn).__name__))
        self._plans: dict[Any, _Plan | str] = {}  # last used last; a string says why there is none
        self._warned, self._changes = False, 0
        self._lock = threading.RLock()

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        g = args[0] if args and isinstance(args[0], Graph) else None
        if g is None:
            user, mode = _RECORDING if self._backward else FINISHED, None
        elif type(g) is Graph and g.watcher is None:
            user, mode, args = g, (g.recording, g.training), args[1:]
        else:  # a tool, a transform or a lazy graph, which takes each op by itself
            return self._inline(g, args[1:], named)
        leaves, structure = trees.flatten((*args, *named.values()) if named else args)
        inputs, kinds = _described(leaves, structure, user)
        key = structure, kinds, tuple(named), mode, None
        with self._lock:
            plan = self._plan(key, inputs, user)
            if type(plan) is _Plan:
                return plan.runner.run(inputs, g or self._like)
        return self._run_plain(g, args, named, key, None if type(plan) is str else plan)

    def run_over_time(
        self, g: Graph, step: Callable[..., Any], x: Tensor, state: Any, valid: Any, order: Any
    ) -> tuple[Tensor, Any] | None:
        """For `nn.Recurrent`: `step(cell, g, x[t], valid[t], state)` at each t, as one entry of g.

        None means that the caller must loop by itself.
        """

        def steps_for(*args: Any) -> scanning.Steps | None:
            leaves, structure = trees.flatten(args)
            inputs, kinds = _described(leaves, structure, g)
            key = structure, kinds, (), (g.recording, g.training), step
            plan = self._plan(key, inputs, g)
            if isinstance(plan, BaseException):
                self._keep(key, str(plan))
            return plan.runner if type(plan) is _Plan else None

        if type(g) is not Graph or is_inspected(g):
            return None
        with self._lock:
            return scanning.scan(g, steps_for, x, state, valid, order)

    def _plan(self, key: Any, inputs: list[Any], user: Tape) -> Any:
        """A plan bound to these inputs; or the reason for none; or what stopped a recording."""
        plan: Any = self._plans.pop(key, None)
        if type(plan) is str or (plan and plan.modules.is_current() and plan.runner.bind(inputs)):
            self._plans[key], self._changes = plan, 0
            return plan
        self._note_change(plan is not None)
        try:
            plan = self._record(key, inputs, user)
        except CompileError:
            raise
        except (NotCompilable, Untraceable, Exception) as stop:
            return stop
        self._keep(key, plan)
        return plan

    def _record(self, key: Any, inputs: list[Any], user: Tape) -> _Plan:
        structure, kinds, names, mode, step = key
        fn = functools.partial(step, self._fn) if step else self._fn

        def call(g: Graph, stand_ins: list[Any]) -> Any:
            rest = iter(stand_ins)
            leaves = (next(rest) if isinstance(kind, tuple | type) else kind for kind in kinds)
            values = trees.rebuild(structure, leaves)
            count = len(values) - len(names)
            return fn(g, *values[:count], **dict(zip(names, values[count:], strict=True)))

        g = Recorder(*mode or (self._backward, self._like.training))
        if is_module(owner := getattr(self._fn, "__self__", None)):
            g.modules[id(owner)] = owner, dict(vars(owner))
        use = Use.CELL if step else Use.ENTRY if mode else Use.STEP
        try:
            found = Recorded(g, call, self._name, inputs, user, use)
            nones = [i for i, kind in enumerate(kinds[2:]) if kind is None]  # in a cell's state
            runner: Any = (
                scanning.Steps(found, inputs, structure[2][-1], nones)
                if step
                else Runner(found, inputs)
            )
        except BaseException:  # the function will run again, and must not find our stand-ins
            g.finish()
            for module, attributes in g.modules.values():
                vars(module).clear()
                vars(module).update(attributes)
            raise
        runner.bind(inputs)
        return _Plan(runner, Snapshot(module for module, _ in g.modules.values()))

    def _run_plain(
        self, caller: Graph | None, args: Any, named: Any, key: Any, stop: BaseException | None
    ) -> Any:
        """Run on the plain tape, which raises any ordinary error. `stop` has ended a recording.

        A user's op reads values before it records, so only now can we tell it from a mistake.
        """
        like = self._like
        g = caller or Graph(record=self._backward, training=like.training, rng=like.rng)
        watcher = g.watcher = None if stop is None else OpWatcher()
        try:
            result = self._inline(g, args, named)
        finally:
            g.watcher = None
        if watcher and isinstance(stop, Untraceable) and caller is None and not watcher.obstacle:
            raise CompileError(f"tape.compile: {_explained(stop)}").with_traceback(
                stop.__traceback__
            )
        if caller is None and self._backward:
            g.backward(loss_in(result, self._name))
        if watcher:
            reason = _explained(stop) if isinstance(stop, Untraceable) else str(stop)
            with self._lock:
                self._keep(key, watcher.obstacle or reason)
            self._warn(f"runs on the plain tape, because {watcher.obstacle or reason}")
        return result if caller else trees.mapped(_copied, result)

    def _inline(self, g: Graph, args: Any, named: dict[str, Any]) -> Any:
        with g:
            return self._fn(g, *args, **named)

    def _keep(self, key: Any, plan: _Plan | str) -> None:
        self._plans[key] = plan
        if len(self._plans) > MOST_PLANS:
            del self._plans[next(iter(self._plans))]

    def _note_change(self, has_changed: bool) -> None:
        self._changes += has_changed
        if self._changes == _MOST_CHANGES:
            self._warn(
                "is recorded again at every call, which is slow, because an attribute of a module "
                "that it calls keeps changing. Pass that value as an argument, or keep it elsewhere"
            )

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(f"tape.compile: {self._name} {message}", stacklevel=4)

    def __get__(self, instance: Any, owner: type | None = None) -> Compiled:
        """As a method: each instance gets plans of its own, for its own tensors."""
        if instance is None or not inspect.isfunction(self._fn):
            return self
        methods = vars(instance).get("_compiled_methods")
        if methods is None or methods.owner is not instance:
            methods = vars(instance)["_compiled_methods"] = _Methods(instance)
        if self not in methods.bound:
            method = types.MethodType(self._fn, instance)
            methods.bound[self] = Compiled(method, self._like, self._backward)
        return methods.bound[self]  # type: ignore[no-any-return]

    def __deepcopy__(self, memo: dict[int, Any]) -> Compiled:
        """A copy records anew. A function that closes over a copied module gets that copy."""
        fn = copy.deepcopy(self._fn, memo)
        fn = rebound(fn, memo) if fn is self._fn else fn
        rng = copy.deepcopy(self._like.rng, memo)
        return compile(fn, rng=rng, training=self._like.training, backward=self._backward)

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        home: Any = sys.modules.get(self.__module__)
        if functools.reduce(lambda x, part: getattr(x, part, None), name.split("."), home) is self:
            return name
        settings = {"rng": self._like.rng, "training": self._like.training}
        return functools.partial(compile, backward=self._backward, **settings), (self._fn,)

    def __repr__(self) -> str:
        return f"<compiled {self._name}, {len(self._plans)} of at most {MOST_PLANS} plans>"

    def __str__(self) -> str:
        lines = [repr(self)] if self._plans else [f"<compiled {self._name}, not called yet>"]
        for (structure, kinds, _, mode, step), plan in list(self._plans.items()):
            text = f"on the plain tape, because {plan}" if type(plan) is str else plan[0]
            arguments = repr(trees.rebuild(structure, map(_spelled, kinds))).replace("'", "")
            how = " over time" if step else " on a graph" if mode else ""
            lines.append(f"{self._name}{arguments}{how}: {text}")
        return "\n".join(lines)


def _described(leaves: list[Any], structure: Any, user: Tape) -> tuple[list[Any], tuple[Any, ...]]:
    """The arguments that each run reads anew, and what a plan depends on in every argument.

    It depends on the very value of a switch or a name, so that a function may branch on those. A
    list of booleans is data.
    """
    inputs, paths = [], None
    kinds: list[Any] = []
    for x in leaves:
        kind = type(x)
        if kind is Tensor or issubclass(kind, Tensor):
            data, wanted = x.data, x.requires_grad and validation.wants_gradient(user, x)
            kinds.append(
                (Tensor, data.shape, data.dtype, wanted, wanted and x.is_leaf, padding_row(x))
            )
        elif kind is int or kind is float:
            kinds.append(kind)
        elif kind is ndarray or issubclass(kind, (np.generic, np.memmap)):
            kinds.append((kind, x.shape, x.dtype))
        elif kind is bool and (paths := paths or trees.paths(structure))[len(kinds)][-1][0] is list:
            kinds.append(kind)
        elif x is None or kind is bool or kind is str:
            kinds.append(x)
            continue
        else:
            raise TypeError(
                "tape.compile: arguments are arrays, numbers, tensors, strings, None, or tuples, "
                f"lists and dicts of those, not {kind.__name__}. Close over anything else; and "
                "inside a compiled function, call another with `g` first"
            )
        inputs.append(x)
    return inputs, tuple(kinds)


def _spelled(kind: Any) -> str:
    if isinstance(kind, tuple):
        return f"{kind[2]}{list(kind[1])}"
    return kind.__name__ if isinstance(kind, type) else repr(kind)


def _copied(x: Any) -> Any:
    return FINISHED.wrap(x.data.copy()) if isinstance(x, Tensor) else copy.copy(x)


def _explained(refusal: Untraceable) -> str:
    what, *op = refusal.args
    if op:
        did = f"in the op {op[0]!r}, uses {what}"
        cure = (
            "Rewrite that line, or take the op's mark off, and the function runs on the plain tape"
        )
    elif what == recording.DRAW:
        did = "draws straight from g.rng"
        cure = "Use g.random_normal, g.random_uniform or g.dropout, or pass the result of a draw in"
    elif what == recording.TENSOR_VALUE:
        did = "uses the value of a tensor in Python"
        cure = (
            "Compute with the graph's ops (g.where chooses, and g.stop_gradient makes a constant), "
            "or return the tensor and look at it after the call"
        )
    else:
        did = f"uses the value of an argument in Python, through {what}"
        cure = (
            "Choose with g.where, compute with the graph's ops, or work the value out before the "
            "call and pass it in. For a size or a switch, close over it in place of passing it"
        )
    return f"{users_line(refusal)[0]}, {did}, which later calls would not repeat. {cure}"
