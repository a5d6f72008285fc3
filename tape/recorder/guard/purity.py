"""The closed list of what a function may use unwatched: it has no effect, and keeps no state.

Any other Python code is followed line by line. Any other compiled code means that Python must run.
"""

import collections
import copy
import dataclasses
import datetime
import decimal
import functools
import operator
import pathlib
import random
import re
import types
from typing import Any

import numpy as np
from numba.core.dispatcher import Dispatcher
from numba.np.ufunc.dufunc import DUFunc

_LIBRARIES = {"builtins", "math", "cmath", "operator", "_operator", "itertools", "_functools"}
_LIBRARIES |= {"abc", "contextlib", "copy", "dataclasses", "numbers", "types", "typing", "numpy"}
_OURS = {"compiler", "core", "graph", "kernels", "losses", "nn", "ops", "sparse", "state"}
_OURS |= {"callers", "derivatives", "habits", "plain_graph", "recorder", "tracing", "trees"}
_IMPURE_MODULES = (
    "numpy.ctypeslib", "numpy.random", "numpy.testing", "tape.kernels.jit.threads", "tape.nn.init",
)  # fmt: skip
_IMPURE: list[object] = [__import__, breakpoint, compile, dir, eval, exec, globals, input, locals]
_IMPURE += [open, print, type, np.datetime64, np.info, np.show_config]
_IMPURE += [np.load, np.loadtxt, np.genfromtxt, np.fromfile, np.fromregex, np.memmap]
_IMPURE += [np.save, np.savez, np.savez_compressed, np.savetxt]
_IMPURE += [np.seterr, np.seterrcall, np.geterr, np.set_printoptions, np.setbufsize]

# A generator that a function makes gives the same at each call, unless it asks for `ENTROPY`.
_SEEDED: list[object] = [np.random.default_rng, np.random.Generator, np.random.RandomState]
_SEEDED += [np.random.SeedSequence, np.random.PCG64, np.random.Philox, np.random.MT19937]
GENERATORS = np.random.Generator, np.random.RandomState, random.Random  # harmless, unless used
ENTROPY = random.SystemRandom.getrandbits.__code__
IMPURE_METHODS = {"tofile", "dump", "today"}  # of an array, and of a date

# These read attributes that the code does not name.
_REFLECTING: list[object] = [getattr, hasattr, setattr, delattr, vars, copy.copy, copy.deepcopy]
_REFLECTING += [operator.attrgetter, operator.methodcaller]
_REFLECTING += [dataclasses.asdict, dataclasses.astuple, dataclasses.replace]

# Ours that read the attributes of users' objects, which are followed for that.
READING_ATTRIBUTES = (
    "tape.derivatives.functions", "tape.derivatives.mapping", "tape.nn.", "tape.plain_graph",
    "tape.state.rebinding", "tape.state.references", "tape.state.members",
)  # fmt: skip
SEARCHING = "tape.nn.module", "tape.state.members"  # where `vars` only looks for the tensors

_CONSTANTS = {bool, int, float, complex, str, bytes, range, object, type(None), type(...)}
_CONSTANTS |= {type(NotImplemented), re.Pattern, np.finfo, np.iinfo, types.CodeType}
_CONSTANTS |= {types.UnionType, types.GenericAlias, types.GetSetDescriptorType}
_CONSTANTS |= {types.MemberDescriptorType, type(vars(collections.namedtuple("Pair", "a"))["a"])}
_CONSTANTS |= {datetime.date, datetime.timedelta, decimal.Decimal}
_METHODS = types.WrapperDescriptorType, types.MethodDescriptorType, types.ClassMethodDescriptorType
_KNOWN_BASES = {object, tuple, list, dict, set, frozenset, int, float, str, functools.partial}
_KNOWN_BASES |= {types.SimpleNamespace, types.MappingProxyType, collections.deque}
_KNOWN_BASES |= {collections.OrderedDict, collections.defaultdict}
_CONTAINER_MODULES = {"collections", "functools"}  # whose compiled classes are pure


def is_constant(kind: type) -> bool:
    """Whether a value of this type can never change, and refers to nothing that can."""
    is_numpy = issubclass(kind, np.generic | np.dtype) and kind is not np.void
    return kind in _CONSTANTS or is_numpy


def is_pure_module(name: object) -> bool:
    package, _, rest = str(name).partition(".")
    is_ours = package == "tape" and rest.partition(".")[0] in {"", *_OURS}
    return (is_ours or package in _LIBRARIES) and not str(name).startswith(_IMPURE_MODULES)


def is_impure(thing: Any) -> bool:
    """Whether it is one of the exceptions in a pure module, or a method of a generator."""
    is_method = type(thing) in (types.MethodType, types.BuiltinFunctionType)
    is_draw = is_method and issubclass(type(thing.__self__), GENERATORS)
    return is_draw or any(thing is one for one in _IMPURE)


def reflects(thing: object) -> bool:
    return any(thing is one for one in _REFLECTING)


def is_compiled(kind: type) -> bool:
    """Whether a class is written in C, so that its instances may hold what we cannot see."""
    return any(
        (isinstance(x, _METHODS) and x.__objclass__ is kind)
        or (type(x) is types.BuiltinFunctionType and x.__self__ is kind)
        for x in vars(kind).values()
    )


def is_fixed(kind: type) -> bool:
    """Whether a class is a library's. One that `exec` has made may say that it is a builtin."""
    return is_compiled(kind) or (is_pure_module(kind.__module__) and kind.__module__ != "builtins")


def is_machinery(kind: type) -> bool:
    """Whether it is a class of ours that is no layer, and whose state is its own affair."""
    home = str(kind.__module__)
    return home.startswith("tape.") and is_pure_module(home) and not home.startswith("tape.nn.")


def is_sealed(thing: object) -> bool:
    """Whether looking any of its attributes up by name can do no harm."""
    if type(thing) is types.ModuleType:
        return is_pure_module(thing.__name__)
    return is_machinery(type(thing)) or issubclass(type(thing), (pathlib.PurePath, *GENERATORS))


def is_pure_class(kind: type) -> bool:
    """Whether calling it runs nothing but Python and pure code."""
    return all(
        is_pure_module(base.__module__)
        or base.__module__ in _CONTAINER_MODULES
        or not is_compiled(base)
        for base in kind.__mro__
    )


def is_transparent(kind: type) -> bool:
    """Whether its instances keep all their state in attributes and items."""
    return all(
        base in _KNOWN_BASES or base.__module__ == "typing" or not is_compiled(base)
        for base in kind.__mro__
    )


def compiled_parts(thing: Any, with_caches: bool) -> list[object] | None:
    """What a compiled function or descriptor refers to, if it is pure. None is for all else."""
    kind = type(thing)
    if any(thing is one for one in _SEEDED) or issubclass(kind, DUFunc):
        return []
    if issubclass(kind, Dispatcher):  # a `@kernel` is pure, and other Numba code may draw
        return [] if thing.targetoptions.get("_nrt") is False else None
    if kind is types.MethodType:
        return [thing.__func__, thing.__self__]
    if kind is functools.cached_property:
        return [thing.func]
    if with_caches and kind is type(functools.cache(len)):
        return [thing.__wrapped__]
    if kind is types.BuiltinFunctionType or kind is types.MethodWrapperType:
        if isinstance(thing.__self__, types.ModuleType | None):
            return [] if is_pure_module(thing.__module__ or "builtins") else None
        return [thing.__self__]
    if kind in _METHODS:
        return [thing.__objclass__]
    if kind is np.ufunc:  # `frompyfunc` hides a Python function
        return None if all("O" in loop for loop in thing.types) else []
    if kind is type(np.concatenate):
        return []
    if issubclass(kind, property):
        return [thing.fget, thing.fset, thing.fdel]
    if issubclass(kind, staticmethod | classmethod):
        return [thing.__func__]
    if kind is slice:
        return [thing.start, thing.stop, thing.step]
    return None
