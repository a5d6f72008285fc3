"""Compiling a function for the types that it is called with, and no more of it than is needed.

A kernel has a *body*, which other kernels call, and a *wrapper*, which unpacks Python's arguments.
A wrapper takes as long to compile as a small body, so it is made only when Python calls.
"""

import contextlib
import gc
import inspect
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from numba import types
from numba.core import compiler, sigutils, typing
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.environment import Environment
from numba.core.registry import CPUDispatcher

from tape.kernels.jit import cache
from tape.kernels.jit.linking import Helper, Library

Types = tuple[types.Type, ...]

_OPTIONS = {
    "nopython": True,
    "error_model": "numpy",
    "fastmath": False,  # it would delete the checks for NaN and infinity
    "_nrt": False,  # kernels never allocate, so they need not count references to arrays
    "no_cfunc_wrapper": True,
    "no_cpython_wrapper": True,
}
# Numba's passes for what no kernel has, such as `with` and arithmetic on whole arrays.
_NEEDLESS = {"with_lifting", "nopython_rewrites", "annotate_types"}
_FOR_CLOSURES = {"inline_closure_likes"}
_PATIENCE, _PAUSE = 1.0, 30.0  # seconds of compiling before we say so, and between two such waits


class _Wait:
    """The time that goes to compiling. When there has been enough of it, the user is told why."""

    def __init__(self) -> None:
        self._seconds, self._last, self._depth = 0.0, time.monotonic(), 0

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Python's collector waits too: it would walk all of Numba's objects again and again."""
        self._count(1)
        collects = gc.isenabled()
        try:
            gc.disable()
            yield
        finally:
            if collects:
                gc.enable()
            self._count(-1)

    def _count(self, change: int) -> None:
        before, passed = self._seconds, time.monotonic() - self._last
        self._seconds = before + passed if self._depth else 0.0 if passed > _PAUSE else before
        self._last, self._depth = self._last + passed, self._depth + change
        if before < _PATIENCE <= self._seconds:
            message = "tape: compiling kernels for this CPU; later runs reuse them"
            logging.getLogger("tape").warning(message)


_wait = _Wait()


class _Typing:
    """Numba's context for typing, with a memory: it tries dozens of rules on each `+` it meets."""

    _known: ClassVar[dict[tuple[types.Function, Types], tuple[typing.Signature, object]]] = {}

    def __init__(self, context: typing.Context) -> None:
        self._context = context

    def __getattr__(self, name: str) -> object:
        return getattr(self._context, name)

    def resolve_function_type(self, function: object, args: Types, kws: object) -> Any:
        resolve = self._context.resolve_function_type
        if kws or not isinstance(function, types.Function):
            return resolve(function, args, kws)
        signature, code = self._known.get(key := (function, tuple(args)), (None, None))
        # Numba takes the code that it chose last, which may since be one with a user's `fastmath`.
        if signature and function.get_impl_key(signature) is code:
            return signature
        if signature := resolve(function, args, kws):
            self._known[key] = signature, function.get_impl_key(signature)
        return signature


class _Compiler(compiler.Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Callable[..., object]) -> compiler.CompileResult:
        self.state.flags.no_compile = True  # Numba is to make no Python function of it
        kind = Helper if self.state.flags.forceinline else Library
        self.state.library = kind(self.state.targetctx.codegen(), function.__name__)
        self.state.typingctx = _Typing(self.state.typingctx)
        return super().compile_extra(function)

    def define_pipelines(self) -> list[PassManager]:
        (pipeline,) = super().define_pipelines()
        constants = self.state.func_id.code.co_consts
        needless = _NEEDLESS if any(map(inspect.iscode, constants)) else _NEEDLESS | _FOR_CLOSURES
        pipeline.passes = [one for one in pipeline.passes if one[0].name() not in needless]
        pipeline.finalize()
        return [pipeline]


class Inlined(CPUDispatcher):  # type: ignore[misc]
    """A function that only compiled code can call."""

    _options: ClassVar = _OPTIONS | {"forceinline": True}

    def __init__(self, py_func: Callable[..., object], *_: object) -> None:
        super().__init__(py_func, {}, dict(self._options), pipeline_class=_Compiler)

    def get_call_template(self, args: Types, kws: dict[str, types.Type]) -> tuple[object, ...]:
        """Numba asks this at each call in a kernel. It would compile anew for each constant."""
        parameters, args = self.fold_argument_types(args, kws)
        found = [self._body(tuple(map(types.unliteral, args))).signature]
        name = self.py_func.__name__
        return typing.make_concrete_template(name, name, found), parameters, args, {}

    def compile(self, signature: object) -> Callable[..., object]:
        """Numba asks this when Python calls with new types."""
        raise TypeError(f"{self.py_func.__name__} can be called only inside a kernel")

    def _body(self, args: Types) -> compiler.CompileResult:
        with global_compiler_lock:
            if args not in self.overloads:
                body = self._make_body(args)
                self.targetctx.insert_user_function(body.library, body.fndesc, [body.library])
                self.overloads[args] = body._replace(entry_point=body.library)  # a key, to Numba
            return self.overloads[args]

    def _make_body(self, args: Types) -> compiler.CompileResult:
        with _wait.compiling(), self._compiling_counter:
            body = self._compiler.compile(args, None)
            body.library.finalize()
        body.fndesc.typemap = body.fndesc.calltypes = None  # large, and of no more use
        return compiler.compile_result(
            library=body.library, fndesc=body.fndesc, signature=body.signature
        )


class Kernel(Inlined):
    """A function with machine code of its own, which is kept on disk."""

    _options: ClassVar = _OPTIONS

    def __init__(self, py_func: Callable[..., object], *_: object) -> None:
        super().__init__(py_func)
        self._wrappers: dict[Types, Callable[..., object]] = {}

    def compile(self, signature: object) -> Callable[..., object]:
        args = tuple(sigutils.normalize_signature(signature)[0])
        with global_compiler_lock:
            if args not in self._wrappers:
                wrapper = self._wrappers[args] = self._make_wrapper(self._body(args))
                self._insert([kind._code for kind in args], wrapper, False)  # which only borrows it
            return self._wrappers[args]

    def _make_body(self, args: Types) -> compiler.CompileResult:
        key = cache.key_of(self.py_func, args, self.targetctx.codegen().magic_tuple())
        if saved := self._load(key):
            self._cache_hits[args] += 1
            library, fndesc, signature = saved
            return compiler.compile_result(library=library, fndesc=fndesc, signature=signature)
        self._cache_misses[args] += 1
        self.py_func.__qualname__ = key  # its symbol starts with this
        body = super()._make_body(args)
        self._save(key, body.library, body.fndesc, body.signature)
        return body

    def _make_wrapper(self, body: compiler.CompileResult) -> Any:
        key = cache.key_of(self.py_func, "wrapper", body.fndesc.mangled_name)
        if saved := self._load(key):
            library, environment = saved
        else:
            with _wait.compiling():
                self.targetctx.refresh()
                library = Library(self.targetctx.codegen(), key)
                environment = Environment.from_fndesc(body.fndesc)
                target = self.targetctx.subtarget(
                    enable_nrt=False, environment=environment, fndesc=body.fndesc
                )
                with target.push_code_library(library):
                    target.create_cpython_wrapper(library, body.fndesc, environment, None, True)
                library.add_linking_library(body.library)
                library.finalize()
            self._save(key, library, environment)
        return self.targetctx.get_executable(library, body.fndesc, environment)

    def _load(self, key: str) -> tuple[Any, ...] | None:
        if not (saved := cache.load(key)):
            return None
        codes, *rest = saved
        if any(b"NRT_" in code.machine for code in codes.values()):
            self.targetctx.refresh()  # Numba's runtime is slow to start, and few kernels call it
        library = Library(self.targetctx.codegen(), key)
        library.load(codes)
        return library, *rest

    def _save(self, key: str, library: Helper, *rest: object) -> None:
        """A kernel that a helper was first to call is a helper too, and has no code to keep."""
        if isinstance(library, Library) and all(x.is_portable for x in library.codes.values()):
            cache.save(key, (library.codes, *rest))
