"""The callable that `tape.compile` returns: it finds or makes the plan for each call."""

from __future__ import annotations

import copy
import functools
import inspect
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any, overload

import numpy as np

from tape import rules
from tape.compiler import arguments, signatures
from tape.compiler.arguments import CompileError, NotLowered, Unrecordable
from tape.compiler.plan import Plan
from tape.compiler.runners import FINISHED, OneEntry, WholeStep
from tape.compiler.tracing import Probe, Tracer
from tape.core import Tensor, _wrap
from tape.graph import G, Graph

MOST_PLANS = 32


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

    `fn` itself runs only when the arguments' shapes or dtypes are new. Arguments and tensors are
    read at every call; other numbers and arrays that `fn` closes over are frozen.

    >>> w = Tensor([1.0, 2.0])
    >>> step = tape.compile(lambda g, x: g.vdot(w, x))
    >>> step(np.float32([3, 4])).item(), step(np.float32([1, 0])).item(), w.grad.tolist()
    (11.0, 1.0, [4.0, 4.0])
    """
    if fn is None:
        return functools.partial(compile, rng=rng, training=training, backward=backward)
    if not callable(fn):
        raise TypeError(f"tape.compile: takes a function fn(g, *args), not {type(fn).__name__}")
    return Compiled(fn, Graph(record=backward, training=training, rng=rng))


class Compiled:
    """A compiled function. Print it to see its plans. Calls from several threads take turns."""

    def __init__(self, fn: Callable[..., Any], like: Graph) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._like = fn, like  # a graph that holds the settings, and stays empty
        self._backward = like.recording
        self._plans: dict[Any, Any] = {}  # most recently used last; a string says why there is none
        self._warned = False
        self._attribute = self._name
        self._lock = threading.RLock()

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        graph = args[0] if args and isinstance(args[0], Graph) else None
        if graph is not None:
            args = args[1:]
            if type(graph) is not Graph or graph._observer:  # a tool, which wants to see each op
                return self._inline(graph, args, named)
        like = self._like if graph is None else graph
        flat: list[Any] = []
        signature = signatures.describe((*args, *named.values()), flat, like._pass)
        mode = None if graph is None else (graph.recording, graph.training)
        key = signature, tuple(named), mode
        with self._lock:
            plan = self._plans.pop(key, None)
            if plan is None or not (type(plan) is str or plan.bind(flat)):
                plan = self._try_recording(key, flat, graph)
                if isinstance(plan, BaseException):
                    return self._after_stop(plan, key, graph, args, named)
            self._keep(key, plan)
            if type(plan) is not str:
                return plan.run(flat, like)
        if graph is not None:
            return self._inline(graph, args, named)
        graph = self._new(Graph)
        return self._finish(graph, self._inline(graph, args, named))

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = name

    def __get__(self, instance: Any, owner: type | None = None) -> Compiled:
        """As a method: each instance gets plans of its own, for its own tensors."""
        if instance is None or not inspect.isfunction(self._fn):
            return self
        bound = Compiled(types.MethodType(self._fn, instance), self._like)
        return vars(instance).setdefault(self._attribute, bound)  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy records anew, as a plan holds the addresses of the original's tensors."""
        like = self._like
        settings = {"rng": like.rng, "training": like.training, "backward": like.recording}
        return functools.partial(compile, **settings), (self._fn,)

    def _try_recording(self, key: Any, flat: list[Any], graph: Graph | None) -> Any:
        """A plan, or the exception that stopped its recording."""
        try:
            return self._record(key, flat, graph)
        except CompileError:
            raise
        except (NotLowered, Unrecordable, Exception) as stop:
            return stop

    def _record(self, key: Any, flat: list[Any], graph: Graph | None) -> Plan:
        like = self._like if graph is None else graph
        tracer = Tracer(like.recording, like.training)
        stand_ins = [tracer.sources.stand_in(i, x, graph) for i, x in enumerate(flat)]
        values = signatures.rebuild(key[0], iter(stand_ins))
        count = len(values) - len(key[1])
        named = dict(zip(key[1], values[count:], strict=True))
        result = tracer.trace(self._fn, values[:count], named)
        plan: Plan
        if graph is None:
            if (loss := self._loss(result)) is not None:
                rules.starting_point(tracer, loss, None)
            plan = WholeStep(tracer.sources, tracer.dtype(), result, loss)
        else:
            plan = OneEntry(tracer.sources, tracer.dtype(), result, self._name)
        tracer._pass.finished = True  # a result that the function kept is a constant
        plan.bind(flat)
        return plan

    def _after_stop(
        self, stop: BaseException, key: Any, graph: Graph | None, args: Any, named: Any
    ) -> Any:
        """A recording stopped. Run on the plain tape, which raises any ordinary error.

        A user's op reads values before it records, so only now can we tell it from a mistake.
        """
        if graph is not None:
            result = self._inline(graph, args, named)
            self._give_up(key, str(stop).removeprefix("tape.compile: "))
            return result
        probe = self._new(Probe)
        result = self._inline(probe, args, named)
        obstacle = probe.obstacle or (str(stop) if isinstance(stop, NotLowered) else None)
        if obstacle is None and isinstance(stop, Unrecordable):
            raise CompileError(str(stop)).with_traceback(stop.__traceback__)
        if obstacle is None:
            raise stop
        self._give_up(key, obstacle)
        return self._finish(probe, result)

    def _give_up(self, key: Any, obstacle: str) -> None:
        self._keep(key, obstacle)
        if not self._warned:
            self._warned = True
            message = f"tape.compile: {self._name} runs on the plain tape, because {obstacle}"
            warnings.warn(message, stacklevel=4)

    def _keep(self, key: Any, plan: Plan | str) -> None:
        self._plans[key] = plan
        if len(self._plans) > MOST_PLANS:
            del self._plans[next(iter(self._plans))]

    def _new(self, kind: type[G]) -> G:
        return kind(record=self._backward, training=self._like.training, rng=self._like.rng)

    def _inline(self, graph: Graph, args: Any, named: dict[str, Any]) -> Any:
        with graph:
            return self._fn(graph, *args, **named)

    def _finish(self, graph: Graph, result: Any) -> Any:
        if self._backward:
            graph.backward(self._loss(result))
        return arguments.mapped(_copied, result)

    def _loss(self, result: Any) -> Tensor | None:
        if not self._backward:
            return None
        loss = result[0] if type(result) is not arguments.Argument and _is_group(result) else result
        if not isinstance(loss, Tensor) or loss.size != 1:
            found = f"shape {loss.shape}" if isinstance(loss, Tensor) else type(loss).__name__
            raise CompileError(
                f"tape.compile: {self._name} must return a scalar loss, or a tuple that starts "
                f"with one, not {found}. For inference, pass backward=False"
            )
        return loss

    @property
    def _name(self) -> str:
        return str(getattr(self._fn, "__name__", type(self._fn).__name__))

    def __repr__(self) -> str:
        return f"<compiled {self._name}, {len(self._plans)} of at most {MOST_PLANS} plans>"

    def __str__(self) -> str:
        lines = [repr(self)] if self._plans else [f"<compiled {self._name}, not called yet>"]
        for (key, _, mode), plan in list(self._plans.items()):
            text = f"on the plain tape, because {plan}" if isinstance(plan, str) else plan
            lines.append(
                f"{self._name}{signatures.spell(key)}{' on a graph' if mode else ''}: {text}"
            )
        return "\n".join(lines)


def _is_group(x: Any) -> bool:
    return isinstance(x, tuple | list) and len(x) > 0


def _copied(x: Any) -> Any:
    return _wrap(x.data.copy(), False, FINISHED) if isinstance(x, Tensor) else copy.copy(x)
