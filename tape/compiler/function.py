"""The callable that `tape.compile` returns: it finds or makes the plan for each call."""

from __future__ import annotations

import copy
import functools
import inspect
import threading
import warnings
from collections.abc import Callable
from typing import Any, overload

import numpy as np

from tape import rules
from tape.compiler import arguments
from tape.compiler.arguments import CompileError, Unrecordable
from tape.compiler.plan import Plan
from tape.compiler.runners import FINISHED, OneEntry, WholeStep
from tape.compiler.tracing import NotLowered, Probe, Tracer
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
        self._lock = threading.RLock()

    def __call__(self, *args: Any, **named: Any) -> Any:
        graph = args[0] if args and isinstance(args[0], Graph) else None
        if graph is not None:
            if type(graph) is not Graph or graph._observer:  # a tool, which wants to see each op
                return self._inline(graph, args[1:], named)
            args = args[1:]
        if named:
            args = self._positional(args, named)
        flat: list[Any] = []
        mode = None if graph is None else (graph.recording, graph.training)
        key = mode, self._describe(args, flat, graph)
        with self._lock:
            plan = self._plans.pop(key, None)
            if plan is None or not (type(plan) is str or plan.bind(flat)):
                plan = self._try_recording(key[1], flat, graph)
                if isinstance(plan, BaseException):
                    return self._after_stop(plan, key, args, graph)
            self._keep(key, plan)
            if type(plan) is not str:
                return plan.run(flat, self._like if graph is None else graph)
        if graph is not None:
            return self._inline(graph, args, {})
        graph = self._new(Graph)
        return self._finish(graph, self._inline(graph, args, {}))

    def _positional(self, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        bound = inspect.signature(self._fn).bind(None, *args, **named)
        bound.apply_defaults()
        if bound.kwargs:
            raise TypeError(f"tape.compile: {next(iter(bound.kwargs))} must be positional")
        return bound.args[1:]

    def _describe(self, args: Any, flat: list[Any], graph: Graph | None) -> tuple[Any, ...]:
        """Flatten the arguments, and return all about them that a plan depends on."""
        key: list[Any] = [type(args)]
        user = graph._pass if graph is not None else self._like._pass
        for x in args:
            kind = type(x)
            if issubclass(kind, Tensor):
                origin, data = x._origin, x.data
                wanted = x.requires_grad and (origin is user or not rules.is_foreign(x, user))
                key.append((Tensor, data.shape, data.dtype, wanted, wanted and origin is None))
            elif x is None or kind in (int, float, bool):
                key.append(kind)
            elif kind is np.ndarray or issubclass(kind, (np.generic, np.memmap)):
                key.append((kind, x.shape, x.dtype))
            elif kind is list and x and all(type(item) is int for item in x):  # ids
                x = np.array(x)
                key.append((np.ndarray, x.shape, x.dtype))
            elif issubclass(kind, (tuple, list)):
                key.append(self._describe(x, flat, graph))
                continue
            else:
                raise TypeError(
                    "tape.compile: arguments are arrays, numbers, tensors, None or tuples of "
                    f"those, not {kind.__name__}. Close over anything else; and inside a compiled "
                    "function, call another with `g` first"
                )
            flat.append(x)
        return tuple(key)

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
        result = tracer.trace(self._fn, _rebuild(key, iter(stand_ins)))
        plan: Plan
        if graph is None:
            if (loss := self._loss(result)) is not None:
                rules.starting_point(tracer, loss, None)
            plan = WholeStep(tracer.sources, tracer.dtype(), result, loss)
        else:
            plan = OneEntry(tracer.sources, tracer.dtype(), result, self._name)
        plan.bind(flat)
        return plan

    def _after_stop(self, stop: BaseException, key: Any, args: Any, graph: Graph | None) -> Any:
        """A recording stopped. Run on the plain tape, which raises any ordinary error.

        A user's op reads values before it records, so only now can we tell it from a mistake.
        """
        if graph is not None:
            result = self._inline(graph, args, {})
            self._give_up(key, str(stop).removeprefix("tape.compile: "))
            return result
        probe = self._new(Probe)
        result = self._inline(probe, args, {})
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
        for (mode, key), plan in list(self._plans.items()):
            text = f"on the plain tape, because {plan}" if isinstance(plan, str) else plan
            lines.append(f"{self._name}{_spell(key)}{' on a graph' if mode else ''}: {text}")
        return "\n".join(lines)


def _is_group(x: Any) -> bool:
    return isinstance(x, tuple | list) and len(x) > 0


def _is_nested(key: Any) -> bool:
    return isinstance(key, tuple) and issubclass(key[0], tuple | list)


def _rebuild(key: Any, leaves: Any) -> Any:
    """The nested arguments that `key` describes, around these leaves."""
    if not _is_nested(key):
        return next(leaves)
    items = [_rebuild(part, leaves) for part in key[1:]]
    return key[0](*items) if hasattr(key[0], "_fields") else key[0](items)


def _spell(key: Any) -> str:
    if _is_nested(key):
        return f"({', '.join(map(_spell, key[1:]))})"
    return f"{key[2]}{list(key[1])}" if isinstance(key, tuple) else str(key.__name__)


def _copied(x: Any) -> Any:
    return _wrap(x.data.copy(), False, FINISHED) if isinstance(x, Tensor) else copy.copy(x)
