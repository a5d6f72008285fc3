"""`tape.compile`, and the callable that it returns, which finds or makes the plan for each call."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, overload

import numpy as np
from numpy import ndarray

from tape import trees
from tape.compiler import purity, scanning
from tape.compiler.guard import Guard
from tape.compiler.recorder import Form, Recorder
from tape.compiler.recording import Failure, Recording, Use, loss_in, name_of
from tape.compiler.refusal import CompileError, Refusal
from tape.compiler.runner import FINISHED, Runner
from tape.compiler.variants import Variants
from tape.core import Tensor, lending, locks, validation
from tape.core.fields import Pass
from tape.core.watching import is_inspected
from tape.graph import Graph
from tape.ops.indexing import padding_row
from tape.state.rebinding import rebound

__all__ = ["CompileError", "Compiled", "compile"]

MOST_PLANS = 32
_WORD = 1 << 63
_STEPS = (
    Pass(False),
    Pass(True),
)  # a step takes arguments as a new graph would
_CHEAP, _PER_NODE = 1000, 0.2  # microseconds: of any guard, and of Python for a node of a program


@overload
def compile(
    fn: Callable[..., Any], *, rng: np.random.Generator | None = None,
    training: bool | None = None, backward: bool = True, strict: bool = False,
) -> Compiled: ...  # fmt: skip
@overload
def compile(
    *, rng: np.random.Generator | None = None, training: bool | None = None, backward: bool = True,
    strict: bool = False,
) -> Callable[[Callable[..., Any]], Compiled]: ...  # fmt: skip
def compile(
    fn: Callable[..., Any] | None = None,
    *,
    rng: np.random.Generator | None = None,
    training: bool | None = None,
    backward: bool = True,
    strict: bool = False,
) -> Any:
    """Turn `fn(g, *args)` into a function of `args` that runs forward and backward in one kernel.

    `fn` returns a scalar loss, or a tuple that starts with one. A call adds to the parameters'
    gradients and returns copies of what `fn` returns. With `backward=False` it only runs forward,
    and may return anything. `training` (by default as `backward`) and `rng` are as for `Graph`.

    Called with a graph first, as `fn` is, it is one op of that graph, and may return any tensors.

    It always does what `fn` does. The Python is skipped where it would do the same again; where it
    has an effect or looks at a value, it runs on a lazy graph, with a warning that says why. With
    `strict` that is a `CompileError`. `fn` may call `g.backward` itself, and then clip and step.

    >>> w = Tensor([1.0, 2.0])
    >>> step = tape.compile(lambda g, x: g.vdot(w, x))
    >>> step(np.float32([3, 4])).item(), step(np.float32([1, 0])).item(), w.grad.tolist()
    (11.0, 1.0, [4.0, 4.0])
    """
    if fn is None:
        return functools.partial(
            compile, rng=rng, training=training, backward=backward, strict=strict
        )
    if not callable(fn):
        raise TypeError(f"tape.compile: takes a function fn(g, *args), not {type(fn).__name__}")
    like = Graph(record=False, training=backward if training is None else training, rng=rng)
    return Compiled(fn, like, bool(backward), bool(strict))


class _Call(NamedTuple):
    """What a plan depends on in a call. `kinds` has one for each leaf of the arguments."""

    structure: trees.Structure
    kinds: tuple[Any, ...]
    keywords: tuple[str, ...]
    mode: tuple[bool, bool] | None  # of the caller's graph, if there is one
    step: Callable[..., Any] | None  # of a loop over time


class _Plan(NamedTuple):
    runner: Any
    guard: Guard
    positions: list[int]  # among the leaves, of those that each run reads anew
    fixed: dict[int, Any]  # the others that the function could tell from their like
    names: list[Any] | None  # of the tensors, if it reads any name

    def fits(self, leaves: list[Any]) -> bool:
        """A function that can reach one of its arguments may ask whether it `is` that one."""
        reached = self.guard.reached
        if self.fixed or not reached.keys().isdisjoint(map(id, leaves)):
            own = {i: id(x) for i, x in enumerate(leaves) if id(x) in reached}
            if own != {i: id(x) for i, x in self.fixed.items()}:
                return False
        return self.names is None or self.names == _names(leaves)


class _Methods:
    """An instance's compiled methods. A copy of the instance starts without any."""

    def __init__(self, owner: Any = None) -> None:
        self.owner = owner
        self.bound: dict[Compiled, Compiled] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Methods, ()


class Compiled:
    """A compiled function. Print it to see its plans. Calls from several threads take turns."""

    def __init__(self, fn: Callable[..., Any], like: Graph, backward: bool, strict: bool) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._backward, self._strict = fn, backward, strict
        self._like = like  # an empty graph that holds `training` and `rng`
        self._name, self._warned = name_of(fn), False
        self._plans: dict[Any, Variants[_Plan]] = {}  # by `_Call`, last used last
        self._last: Any = None, None
        self._lock = locks.new_lock()

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        g = args[0] if args and isinstance(args[0], Graph) else None
        if g is None:
            if (recorder := lending.recorder.get()) is not None:
                recorder.refuse(
                    f"calls the compiled {self._name} without a graph", "Pass `g` first"
                )
            user, mode = _STEPS[self._backward], None
        elif type(g) is Graph and g.watcher is None:
            user, mode, args = validation.pass_of(g), (g.recording, g.training), args[1:]
        else:  # a tool, a transform or a lazy graph, which takes each op by itself
            with g:
                return self._fn(*args, **named)
        leaves, structure = trees.flatten((*args, *named.values()) if named else args)
        key = structure, _kinds(leaves, structure, user), tuple(named), mode, None
        with self._lock:
            last, variants = self._last
            plan = (key == last and variants.current(_Plan.fits, leaves)) or self._plan(key, leaves)
            if type(plan) is _Plan:
                if len(plan.positions) < len(leaves):
                    leaves = [leaves[i] for i in plan.positions]
                return plan.runner.run(leaves, g or self._like)
        return self._run_python(g, args, named, plan)

    def run_over_time(
        self, g: Graph, step: Callable[..., Any], x: Tensor, state: Any, valid: Any, order: Any
    ) -> tuple[Tensor, Any] | None:
        """For `nn.Recurrent`: `step(cell, g, x[t], valid[t], state)` at each t, as one entry of g.

        None means that the caller must loop by itself.
        """

        def steps_for(*args: Any) -> scanning.Steps | None:
            leaves, structure = trees.flatten(args)
            key = structure, _kinds(leaves, structure, own), (), (g.recording, g.training), step
            plan = self._plan(key, leaves)
            return plan.runner if type(plan) is _Plan else None

        if type(g) is not Graph or is_inspected(g):
            return None
        own = validation.pass_of(g)
        with self._lock:
            return scanning.scan(g, steps_for, x, state, valid, order)

    def _plan(self, key: Any, leaves: list[Any]) -> _Plan | Variants[_Plan]:
        """The plan for this call, or else what holds the reason for none."""
        variants = self._plans[key] = self._plans.pop(key) if key in self._plans else Variants()
        self._last = key, variants
        if len(self._plans) > MOST_PLANS:
            del self._plans[next(iter(self._plans))]
        if plan := variants.current(_Plan.fits, leaves):
            return plan  # type: ignore[no-any-return]
        insists = self._strict and key[-1] is None
        return variants.renew(lambda: self._record(_Call(*key), leaves), insists) or variants

    def _record(self, call: _Call, leaves: list[Any], fixed: Any = ()) -> tuple[Guard, _Plan]:
        g = Recorder(*call.mode or (self._backward, self._like.training))
        values, positions = leaves.copy(), []
        for i, (x, kind) in enumerate(zip(leaves, call.kinds, strict=True)):
            if type(kind) is int:  # it came before
                values[i] = values[kind]
            elif type(kind) is tuple and i not in fixed:
                positions.append(i)
                values[i] = _stand_in(g, x, kind)
        given, args = [values[i] for i in positions], trees.rebuild(call.structure, iter(values))
        count = len(args) - len(call.keywords)
        named = dict(zip(call.keywords, args[count:], strict=True))
        fn = functools.partial(call.step, self._fn) if call.step else self._fn
        use = Use.CELL if call.step else Use.ENTRY if call.mode else Use.STEP
        found = Recording(g, fn, args[:count], named, given, use, name=self._name)
        guard = found.guard
        own = {i: x for i, x in enumerate(leaves) if id(x) in guard.reached}
        if not own.keys().isdisjoint(positions):
            return self._record(call, leaves, {*own, *fixed})
        if not self._strict and guard.early.cost() > _CHEAP + found.size * _PER_NODE:
            cure = "Pass that as an argument, or hold it in a Tensor with requires_grad=False"
            raise Refusal("closes over more data than is worth comparing at each call", cure)
        runner: Any = (
            scanning.Steps(found, args)
            if call.step
            else Runner(found, [i for i, x in enumerate(given) if isinstance(x, Tensor)])
        )
        names = _names(leaves) if "name" in guard.names else None
        return guard, _Plan(runner, guard, positions, own, names)

    def _run_python(self, caller: Graph | None, args: Any, named: Any, why: Any) -> Any:
        """After a `Failure`, only this run can tell a plain mistake, which it then raises."""
        refusal, like = why.refusal, self._like
        if type(refusal) is not Failure:
            self._report(refusal)
        g = caller or Graph(record=self._backward, training=like.training, rng=like.rng, lazy=True)
        try:
            with g:
                result = self._fn(g, *args, **named)
            if caller is None and not g.finished:
                g.backward(loss_in(result, self._name))
        except Exception:
            if type(refusal) is Failure:  # which says nothing about the next call
                why.forgive()
            raise
        if type(refusal) is Failure:
            self._report(refusal)
        return result if caller else trees.mapped(_copied, result)

    def _report(self, refusal: Refusal) -> None:
        if self._strict:
            raise CompileError(f"tape.compile: {self._name} must run its Python, because {refusal}")
        if not self._warned:
            self._warned = True
            message = f"tape.compile: {self._name} runs its Python at each call, because {refusal}"
            warnings.warn(message, stacklevel=4)

    def __get__(self, instance: Any, owner: type | None = None) -> Compiled:
        """As a method: each instance gets plans of its own, for its own tensors."""
        if instance is None or not inspect.isfunction(self._fn):
            return self
        methods = vars(instance).get("_compiled_methods")
        if methods is None or methods.owner is not instance:
            methods = vars(instance)["_compiled_methods"] = _Methods(instance)
        if self not in methods.bound:
            method = types.MethodType(self._fn, instance)
            methods.bound[self] = Compiled(method, self._like, self._backward, self._strict)
        return methods.bound[self]  # type: ignore[no-any-return]

    def __deepcopy__(self, memo: dict[int, Any]) -> Compiled:
        """A copy records anew. A function that closes over a copied module gets that copy."""
        fn = copy.deepcopy(self._fn, memo)
        fn = rebound(fn, memo) if fn is self._fn else fn
        rng = copy.deepcopy(self._like.rng, memo)
        like = Graph(record=False, training=self._like.training, rng=rng)
        return Compiled(fn, like, self._backward, self._strict)

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        home: Any = sys.modules.get(self.__module__)
        if functools.reduce(lambda x, part: getattr(x, part, None), name.split("."), home) is self:
            return name
        settings = {"rng": self._like.rng, "training": self._like.training, "strict": self._strict}
        return functools.partial(compile, backward=self._backward, **settings), (self._fn,)

    def __repr__(self) -> str:
        return f"<compiled {self._name}, {len(self._plans)} of at most {MOST_PLANS} plans>"

    def __str__(self) -> str:
        lines = [repr(self)] if self._plans else [f"<compiled {self._name}, not called yet>"]
        for (structure, kinds, _, mode, step), variants in list(self._plans.items()):
            plans = [plan.runner for _, plan in variants.kept]
            text = plans[0] if plans else f"runs its Python, because {variants.refusal}"
            arguments = repr(trees.rebuild(structure, map(_spelled, kinds))).replace("'", "")
            how = " over time" if step else " on a graph" if mode else ""
            lines.append(f"{self._name}{arguments}{how}: {text}")
        return "\n".join(lines)


def _kinds(leaves: list[Any], structure: Any, user: Pass) -> tuple[Any, ...]:
    """What a plan depends on in each argument.

    That is a tuple for what each run reads anew, or the position at which the same came before. It
    is the very value of a switch or a name, so that a function may branch on those. A list of
    booleans is data. Of any other object it is the type, and the guard looks inside.
    """
    kinds: list[Any] = []
    firsts: dict[int, int] = {}
    paths = None
    for at, x in enumerate(leaves):
        kind = type(x)
        if kind is Tensor or issubclass(kind, Tensor):
            if (first := firsts.setdefault(id(x), at)) < at:
                kinds.append(first)
            elif x.is_leaf:
                kinds.append((kind, x.shape, x.dtype, x.requires_grad, padding_row(x)))
            else:
                array, wanted = x.array, x.requires_grad and not validation.is_foreign(x, user)
                kinds.append((kind, array.shape, array.dtype, wanted))
        elif kind is float or (kind is int and -_WORD <= x < _WORD):
            kinds.append((kind,))
        elif (kind is ndarray or kind is np.memmap) and x.dtype.kind in "fiub":
            first = firsts.setdefault(id(x), at)
            kinds.append(first if first < at else (ndarray, x.shape, x.dtype))
        elif issubclass(kind, (np.number, np.bool_)):
            kinds.append((kind, (), x.dtype))
        elif kind is bool and (paths := paths or trees.paths(structure))[at][-1][0] is list:
            kinds.append((kind,))
        elif x is None or kind is str:
            kinds.append(x)
        else:
            kinds.append(repr(x).encode() if purity.is_constant(kind) else kind)
    return tuple(kinds)


def _stand_in(g: Recorder, x: Any, kind: Any) -> Any:
    if not isinstance(x, Tensor):
        return g.data(x)
    y = g.tensor(Form.of(x, wanted := kind[3] and g.recording), in_place=wanted and x.is_leaf)
    y.name = x.name
    return y


def _names(leaves: list[Any]) -> list[Any]:
    return [x.name for x in leaves if isinstance(x, Tensor)]


def _spelled(kind: Any) -> str:
    if type(kind) is tuple:
        return f"{kind[2]}{list(kind[1])}" if kind[1:] else kind[0].__name__
    if type(kind) is int:
        return f"argument {kind} again"
    return kind.decode() if type(kind) is bytes else getattr(kind, "__name__", repr(kind))


def _copied(x: Any) -> Any:
    """A result of a whole step is a constant, which shares nothing."""
    if isinstance(x, Tensor):
        return FINISHED.wrap(x.array.copy())
    return np.array(x) if isinstance(x, ndarray) else x
