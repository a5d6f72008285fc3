"""`tape.compile`, and the callable that it returns, which finds or makes the plan for each call."""

from __future__ import annotations

import copy
import functools
import inspect
import types
from collections.abc import Callable, Collection
from typing import Any, Generic, NamedTuple, TypeVar, overload

import numpy as np

from tape import callers, trees
from tape.callers import name_of
from tape.compiler import scanning
from tape.compiler.signature import Signature, specs_of
from tape.core import Tensor, lending, locks, validation
from tape.core.fields import Pass
from tape.core.watching import is_inspected
from tape.graph import Graph, Recorder
from tape.kernels import Array, threads
from tape.recorder.executable import FINISHED, Executable
from tape.recorder.guard.builder import Guard
from tape.recorder.refusal import CompileError, Failure, Refusal
from tape.recorder.symbolic_graph import TensorSpec
from tape.recorder.traced_function import Purpose, TracedFunction, loss_in
from tape.recorder.variants import Variants
from tape.state.wrappers import copy_of, global_name

__all__ = ["CompileError", "Compiled", "compile"]

R = TypeVar("R")  # what the function returns
MOST_PLANS = 32
_CHEAP, _PER_NODE = 1000, 0.2  # microseconds: of any guard, and of Python for a node of a program


@overload
def compile(
    fn: Callable[..., R], *, rng: np.random.Generator | None = None,
    training: bool | None = None, backward: bool = True, strict: bool = False,
) -> Compiled[R]: ...  # fmt: skip
@overload
def compile(
    *, rng: np.random.Generator | None = None, training: bool | None = None, backward: bool = True,
    strict: bool = False,
) -> Callable[[Callable[..., R]], Compiled[R]]: ...  # fmt: skip
def compile(
    fn: Callable[..., R] | None = None, *, rng: np.random.Generator | None = None,
    training: bool | None = None, backward: bool = True, strict: bool = False,
) -> object:  # fmt: skip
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


class _Plan(NamedTuple):
    executable: Any  # an `Executable`, or over time a `scanning.Scan`
    guard: Guard
    positions: list[int]  # among the leaves of the arguments, of those that each run reads anew


class _Methods:
    """An instance's compiled methods. A copy of the instance starts without any."""

    def __init__(self, owner: object = None) -> None:
        self.owner = owner
        self.bound: dict[object, Compiled[Any]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return _Methods, ()


class Compiled(Generic[R]):
    """A compiled function. Print it to see its plans. Calls from several threads take turns."""

    def __init__(
        self, fn: Callable[..., R], like: Graph, backward: bool, strict: bool,
        recorder: Callable[[bool, bool], Recorder] = Recorder,
    ) -> None:  # fmt: skip
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._backward, self._strict = fn, backward, strict
        self._recorder = recorder  # makes the graph for a recording, from `record` and `training`
        self._like = like  # an empty graph that holds `training` and `rng`
        self._pass = Pass(backward)  # a whole step takes arguments as a new graph would
        self._name, self._warned = name_of(fn), False
        self._plans: dict[Signature, Variants[_Plan]] = {}  # last used last
        self._last: tuple[object, Variants[_Plan]] = None, Variants()
        self._lock = locks.new_lock()

    def __call__(self, /, *args: object, **named: object) -> R:
        g = args[0] if args and isinstance(args[0], Graph) else None
        if g is None:
            if (recorder := lending.recorder.get()) is not None:
                did = f"calls the compiled {self._name} without a graph"
                recorder.refuse(did, "Pass `g` first")
            user, mode = self._pass, None
        elif type(g) is Graph and g.watcher is None:
            user, mode, args = validation.pass_of(g), (g.recording, g.training), args[1:]
        else:  # a tool, a transform or a lazy graph, which takes each op by itself
            with g:
                return self._fn(*args, **named)
        leaves, structure = trees.flatten((*args, *named.values()) if named else args)
        key = structure, specs_of(leaves, structure, user), tuple(named), mode, None, threads.chosen
        with self._lock:
            last, variants = self._last
            if key != last or not (plan := variants.current(leaves)):
                plan, variants = self._plan(Signature(*key), leaves)
            if plan:
                executable, _, positions = plan
                if len(positions) < len(leaves):
                    leaves = [leaves[i] for i in positions]
                return executable.run(leaves, self._like if g is None else g)  # type: ignore[no-any-return]
        return self._run_python(g, args, named, variants)

    def run_over_time(
        self, g: Graph, step: Callable[..., object], x: Tensor | Array,
        given: tuple[object, object], valid: Array | None, order: scanning.Order,
    ) -> tuple[Tensor, Any] | None:  # fmt: skip
        """For `nn.Recurrent`: `step(cell, g, x[t], valid[t], *given)` at each t, as one entry.

        `given` is the first state and the context. None means that the caller must loop by itself.
        """

        def scan_for(*args: object) -> scanning.Scan | None:
            leaves, structure = trees.flatten(args)
            specs, mode = specs_of(leaves, structure, own), (g.recording, g.training)
            plan, _ = self._plan(Signature(structure, specs, (), mode, step, None), leaves)
            return plan.executable if plan else None

        if type(g) is not Graph or is_inspected(g):
            return None
        own = validation.pass_of(g)
        with self._lock:
            return scanning.scan(g, scan_for, x, given, valid, order)

    def _plan(self, call: Signature, leaves: list[Any]) -> tuple[_Plan | None, Variants[_Plan]]:
        """The plan for this call, and its variants, which hold the reason if there is none."""
        variants = self._plans[call] = self._plans.pop(call, Variants())
        self._last = tuple(call), variants
        if len(self._plans) > MOST_PLANS:
            del self._plans[next(iter(self._plans))]
        insists = self._strict and call.step is None
        record = functools.partial(self._record, call, leaves)
        return variants.current(leaves) or variants.renew(record, insists), variants

    def _record(self, call: Signature, leaves: list[Any], pinned: Collection[int] = ()) -> _Plan:
        """The arguments that are `pinned` count as closed over, and all others get stand-ins."""
        g = self._recorder(*call.mode or (self._backward, self._like.training))
        values, positions = leaves.copy(), []
        for i, (x, spec) in enumerate(zip(leaves, call.specs, strict=True)):
            if type(spec) is int:  # it came before
                values[i] = values[spec]
            elif type(spec) is tuple and i not in pinned:
                positions.append(i)
                values[i] = _stand_in(g, x, spec[3]) if isinstance(x, Tensor) else g.data(x)
        given, args = [values[i] for i in positions], trees.rebuild(call.structure, iter(values))
        count = len(args) - len(call.keywords)
        named = dict(zip(call.keywords, args[count:], strict=True))
        fn = functools.partial(call.step, self._fn) if call.step else self._fn
        purpose = Purpose.CELL if call.step else Purpose.ENTRY if call.mode else Purpose.STEP
        traced = TracedFunction(g, fn, args[:count], named, given, purpose, name=self._name)
        guard = traced.guard
        guard.pin(leaves)
        if not guard.pinned.keys().isdisjoint(positions):
            return self._record(call, leaves, {*guard.pinned, *pinned})
        self._require_worthwhile(g, guard)
        executable = scanning.Scan(traced, *args[1:]) if call.step else Executable(traced)
        return _Plan(executable, guard, positions)

    def _require_worthwhile(self, g: Recorder, guard: Guard) -> None:
        if not self._strict and guard.early.cost() > _CHEAP + len(g.program.nodes) * _PER_NODE:
            cure = "Pass that as an argument, or hold it in a Tensor with requires_grad=False"
            raise Refusal("closes over more data than is worth comparing at each call", cure)

    def _run_python(
        self, caller: Graph | None, args: tuple[object, ...], named: dict[str, object],
        variants: Variants[_Plan],
    ) -> R:  # fmt: skip
        """After a `Failure`, only this run can tell a plain mistake, which it then raises."""
        refusal, like = variants.refusal, self._like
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
                variants.forgive()
            raise
        if type(refusal) is Failure:
            self._report(refusal)
        return result if caller else trees.mapped(_copied, result)

    def _report(self, refusal: Refusal | None) -> None:
        subject = f"tape.compile: {self._name}"
        if self._strict:
            raise CompileError(f"{subject} must run its Python, because {refusal}")
        if not self._warned:
            self._warned = True
            callers.warn(f"{subject} runs its Python at each call, because {refusal}")

    def __get__(self, instance: object, owner: type | None = None) -> Compiled[R]:
        """As a method: each instance gets plans of its own, for its own tensors."""
        if instance is None or not inspect.isfunction(self._fn):
            return self
        methods: _Methods | None = vars(instance).get("_compiled_methods")
        if methods is None or methods.owner is not instance:
            methods = vars(instance)["_compiled_methods"] = _Methods(instance)
        if self not in methods.bound:
            method = types.MethodType(self._fn, instance)
            methods.bound[self] = Compiled(method, self._like, self._backward, self._strict)
        return methods.bound[self]

    def __deepcopy__(self, memo: dict[int, object]) -> Compiled[R]:
        """A copy records anew. A function that closes over a copied module gets that copy."""
        return self._compiler(copy.deepcopy(self._like.rng, memo))(copy_of(self._fn, memo))

    def __reduce__(self) -> str | tuple[object, ...]:
        return global_name(self) or (self._compiler(self._like.rng), (self._fn,))

    def _compiler(self, rng: np.random.Generator) -> Callable[[Callable[..., R]], Compiled[R]]:
        """The decorator with our settings."""
        training = self._like.training
        return compile(rng=rng, training=training, backward=self._backward, strict=self._strict)

    def __repr__(self) -> str:
        return f"<compiled {self._name}, {len(self._plans)} of at most {MOST_PLANS} plans>"

    def __str__(self) -> str:
        lines = [repr(self)] if self._plans else [f"<compiled {self._name}, not called yet>"]
        for call, one in list(self._plans.items()):
            text = one.kept[0].executable if one.kept else f"runs its Python, because {one.refusal}"
            lines.append(f"{self._name}{call}: {text}")
        return "\n".join(lines)


def _stand_in(g: Recorder, x: Tensor, wanted: bool) -> Tensor:
    wanted = wanted and g.recording
    y: Tensor = g.tensor(TensorSpec.of(x, wanted), in_place=wanted and x.is_leaf)
    y.name = x.name
    return y


def _copied(x: object) -> object:
    """A result of a whole step is a constant, which shares nothing."""
    if isinstance(x, Tensor):
        return FINISHED.wrap(x.array.copy())
    return np.array(x) if isinstance(x, np.ndarray) else x
