"""Ops made of functions that were written for PyTorch or JAX, with that library's gradient.

A library is imported only when an op is made for it.
"""

import contextlib
import functools
import importlib
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tape import trees
from tape.callers import name_of
from tape.checking.foreign import Function, Gradients, Source, problem_of, require_functions
from tape.checking.problem import Problem
from tape.core import Tensor
from tape.derivatives.inner import InnerGraph
from tape.graph import Graph
from tape.kernels import Array
from tape.tracing import Untraceable


def torch_op(fn: Function, *, name: str | None = None) -> Function:
    """An op of a PyTorch module, or of a function such as `MyFunction.apply`, with its gradient.

    `fn` returns a tensor, or tuples of them, which are flattened. Arrays and lists reach it as
    PyTorch's tensors, and other arguments as they are. `name` is the op's name in a report.

    Of a module, `gradcheck` also checks each weight that requires a gradient, under its name. It
    works on float64 copies of the weights and buffers, and leaves the module as it was. (The
    weights of a TorchScript module cannot be replaced, and are not checked.) During a check
    PyTorch draws the same random numbers in each run, so dropout may be on.
    """
    require_functions("torch_op", fn)
    library = _Torch()
    return _library_op(library, fn, library.source(fn, name))


def jax_op(fn: Function, *, name: str | None = None) -> Function:
    """An op of a function of JAX's arrays, such as a `jax.custom_vjp`, with its gradient.

    `fn` returns an array, or tuples of them, which are flattened. Arrays and lists reach it as
    JAX's arrays, also in a dict of weights, and other arguments as they are. JAX is switched to
    float64 only while the op runs. `name` is the op's name in a report.
    """
    require_functions("jax_op", fn)
    library = _Jax()
    return _library_op(library, fn, library.source(fn, name))


class _Torch:
    title = "PyTorch"

    def __init__(self) -> None:
        self.torch = importlib.import_module("torch")

    def source(self, fn: Function, name: str | None) -> Source:
        base = self.torch.autograd.Function
        rule = _rule_in(fn, lambda x: isinstance(x, type) and issubclass(x, base))
        forward = fn.forward if isinstance(fn, self.torch.nn.Module) else fn
        if rule and fn == rule.apply:
            takes_context = rule.setup_context is base.setup_context
            forward = functools.partial(rule.forward, None) if takes_context else rule.forward
        return Source(name or name_of(rule or fn), forward, rule and rule.backward)

    def checked(self, fn: Any, problem: Problem) -> tuple[Function, dict[str, Tensor]]:
        """fn as a function of its weights too, which leaves no trace; and those weights."""
        torch = self.torch
        is_module = isinstance(fn, torch.nn.Module) and not isinstance(fn, torch.jit.ScriptModule)
        own = dict([*fn.named_parameters(), *fn.named_buffers()]) if is_module else {}
        weights = {k: problem.weight(k, x, self.ours(x)) for k, x in own.items() if x.requires_grad}

        def function(weights: dict[str, Any], *args: object, **settings: object) -> object:
            with self._undone(fn.modules() if is_module else ()):
                torch.default_generator.manual_seed(problem.seed)
                if not is_module:
                    return fn(*args, **settings)
                given = filter(torch.is_tensor, trees.flatten((weights, args))[0])
                dtype = next((x.dtype for x in given if x.is_floating_point()), None)
                rest = {
                    k: x.to(dtype if x.is_floating_point() else None, copy=True)
                    for k, x in own.items() if k not in weights
                }  # fmt: skip
                return torch.func.functional_call(fn, weights | rest, args, settings)

        return function, weights

    @contextlib.contextmanager
    def _undone(self, modules: Any) -> Iterator[None]:
        """Afterwards the generator, and the attributes of these modules, are as they were."""
        state, saved = self.torch.get_rng_state(), [(vars(m), dict(vars(m))) for m in modules]
        try:
            yield
        finally:
            self.torch.set_rng_state(state)
            for attributes, before in saved:
                attributes.clear()
                attributes.update(before)

    def precision(self, is_double: bool) -> Any:
        """A block in which the library can differentiate in this precision."""
        return self.torch.enable_grad()

    def theirs(self, x: Array) -> object:
        x = np.require(x, requirements=["C", "W"])  # mostly no copy, so that a write to it is seen
        return self.torch.from_numpy(x)

    def ours(self, x: Any) -> Array:
        if not self.torch.is_tensor(x):
            raise TypeError(f"torch_op: fn must return tensors, not {type(x).__name__}")
        return np.array(x.detach().cpu().numpy())

    def vjp(self, fn: Function, xs: Sequence[Any], again: bool = False) -> tuple[object, Function]:
        """fn(*xs), and a function from its dys to the gradients. Those may be None, for zeros."""
        xs = [x if x.requires_grad else x.detach().requires_grad_() for x in xs]
        result = fn(*xs)

        def pull(dys: Sequence[object]) -> list[object]:
            ys = _several(result)
            kept = [i for i, y in enumerate(ys) if y.requires_grad]
            dxs = self.torch.autograd.grad(
                [ys[i] for i in kept], xs, [dys[i] for i in kept],
                retain_graph=True, create_graph=again, allow_unused=True,
            ) if kept else [None] * len(xs)  # fmt: skip
            pairs = zip(xs, dxs, strict=True)
            return [x.new_zeros(x.shape) if again and dx is None else dx for x, dx in pairs]

        return result, pull


class _Jax:
    title = "JAX"

    def __init__(self) -> None:
        self.jax = importlib.import_module("jax")

    def source(self, fn: Function, name: str | None) -> Source:
        rule = _rule_in(fn, lambda x: isinstance(x, self.jax.custom_vjp))
        return Source(name or name_of(rule or fn), fn, rule and rule.bwd)

    def checked(self, fn: Function, problem: Problem) -> tuple[Function, dict[str, Tensor]]:
        return lambda _, *args, **settings: fn(*args, **settings), {}

    def precision(self, is_double: bool) -> Any:
        home = self.jax if hasattr(self.jax, "enable_x64") else self.jax.experimental  # by version
        return home.enable_x64(True) if is_double else contextlib.nullcontext()

    def theirs(self, x: Array) -> object:
        return self.jax.numpy.array(x)

    def ours(self, x: object) -> Array:
        return np.array(x)

    def _is_zero(self, x: Any) -> bool:
        return x.ndim == 0 and bool(x == 0)

    def vjp(self, fn: Function, xs: Sequence[Any], again: bool = False) -> tuple[object, Function]:
        def floats(*xs: object) -> list[object]:
            return [1.0 * y for y in _several(fn(*xs))]

        def pull(dys: Sequence[Any]) -> object:  # not sooner, as JAX is slow to trace
            ys, back = self.jax.vjp(floats, *xs)
            dxs = back([dy.astype(y.dtype) for y, dy in zip(ys, dys, strict=True)])
            # JAX turns a rule's None into 0, and only None marks a number as a setting.
            return [None if not again and self._is_zero(dx) else dx for dx in dxs]

        if any(np.ndim(x) == 0 for x in xs):  # but a setting that cannot be traced must raise now
            self.jax.vjp(floats, *xs)
        return fn(*xs), pull


def _library_op(library: _Torch | _Jax, fn: Function, source: Source) -> Function:
    """On an inner graph, the op's backward pass is a second such op, on the outer graph."""

    def op(g: Graph, *args: object, **settings: object) -> Tensor | tuple[Tensor, ...]:
        problem = problem_of(g)
        function, weights = library.checked(fn, problem) if problem else (fn, None)
        call = source.arguments(g, args, weights)
        tensors = call.tensors
        varying = [k for k, x in tensors.items() if x.requires_grad]
        is_double = any(x.dtype == np.float64 for x in tensors.values())
        trace, outer = None, None
        if isinstance(g, InnerGraph):
            trace, outer = g.trace, weakref.proxy(g.outer)
            if trace.depth > 1:
                raise Untraceable(f"{library.title} inside two transforms", source.name)

        def plain(x: Array, dtype: type | None = None) -> Array:
            return np.asarray(x if trace is None else trace.array(x), dtype)

        def forward(dtype: type | None) -> tuple[Function, list[object], object, Function]:
            given = {k: library.theirs(plain(x.data, dtype)) for k, x in tensors.items()}

            def bound(*xs: object) -> object:
                values = given | dict(zip(varying, xs, strict=True))
                y = function(*call.filled(values, library.theirs), **settings)
                return tuple(trees.flatten(y)[0]) if isinstance(y, tuple | list) else y

            xs = [given[k] for k in varying]
            return bound, xs, *library.vjp(bound, xs)

        with library.precision(is_double):
            bound, xs, result, pull = source.run(call, forward)
            ys = tuple(library.ours(y) for y in _several(result))

        def gradients(*dys: Array) -> Gradients:
            with library.precision(is_double):
                if trace is not None and trace.is_recording:
                    second = _backward_op(library, source, bound, xs, ys)
                    values = map(trace.outer_value, [*[tensors[i].data for i in varying], *dys])
                    return zip(varying, map(trace.traced, second(outer, *values)), strict=True)
                dxs = zip(varying, pull([library.theirs(plain(dy)) for dy in dys]), strict=True)
                return [(i, library.ours(dx)) for i, dx in dxs if dx is not None]

        return source.record(g, ys if isinstance(result, tuple) else ys[0], call, gradients, {})

    return source.named(op)


def _backward_op(
    library: _Torch | _Jax, source: Source, fn: Function, xs: list[object], ys: tuple[Array, ...]
) -> Function:
    """The backward pass as an op of `(*xs, *dys)`, once a trial has shown that it serves."""

    def gradient(*values: object) -> tuple[object, ...]:
        return tuple(library.vjp(fn, values[: len(xs)], again=True)[1](values[len(xs) :]))

    lack = f"{source.name} has no second derivative"
    refusal = f"{lack}: {library.title} cannot differentiate its backward"
    pairs = zip(ys, _several(fn(*xs)), strict=True)
    if not all(np.allclose(y, library.ours(again), equal_nan=True) for y, again in pairs):
        raise TypeError(f"{lack}: it gives another result in each call")
    ramps = [np.arange(1, y.size + 1, dtype=np.result_type(y, "f")).reshape(y.shape) for y in ys]
    try:
        dxs, pull = library.vjp(gradient, [*xs, *map(library.theirs, ramps)])
        by_dy = pull(dxs)[len(xs) :]
    except Exception as error:
        raise TypeError(f"{refusal}. {type(error).__name__}: {error}") from error
    if all(one is None for one in by_dy) and any(library.ours(dx).any() for dx in _several(dxs)):
        raise TypeError(f"{refusal}, which is `once_differentiable`, or leaves it for NumPy")
    second = Source(f"{source.name}.backward", gradient, source.backward)
    return _library_op(library, gradient, second)


def _rule_in(fn: Function, is_rule: Callable[[object], bool]) -> Any:
    """The `autograd.Function` or `custom_vjp` that `fn` is, or the one that a lambda calls."""
    found = [fn.__self__ if inspect.ismethod(fn) else fn]
    if inspect.isfunction(fn) and fn.__name__ == "<lambda>":
        variables = inspect.getclosurevars(fn)
        found = [*variables.nonlocals.values(), *variables.globals.values()]
    rules = list(filter(is_rule, found))
    return rules[0] if len(rules) == 1 else None


def _several(x: object) -> tuple[Any, ...]:
    return tuple(x) if isinstance(x, tuple | list) else (x,)
