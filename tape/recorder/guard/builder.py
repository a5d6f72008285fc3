"""Showing that a function's Python would do the same again.

While the function is recorded, we follow it line by line, as a debugger does. Before a line runs,
we note all that it names: its globals, the variables that it closes over, the attributes that it
reads of those, and what is in their containers and arrays. That is the guard. If a line names
anything that is not on the list in `purity`, we stop before it has had an effect. If the recording
has changed any of what was noted, the function has a side effect, and we put it all back.
"""

from __future__ import annotations

import dataclasses
import gc
import os
import signal
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain, takewhile
from types import CodeType, FrameType, SimpleNamespace
from typing import Any, NoReturn

from tape import trees
from tape.callers import is_users, stack, users_line
from tape.core import Tape, Tensor
from tape.core.stand_ins import StandIn
from tape.recorder.guard import purity
from tape.recorder.guard.bytecode import Line, Mention, lines_of
from tape.recorder.guard.dependencies import Dependencies, attributes_of
from tape.recorder.refusal import MOVE_IT_OUT, Refusal
from tape.state.places import MISSING, Attribute, Item, Label, Place
from tape.state.snapshot import Snapshot
from tape.tracing import Traced, Untraceable

_Hook = Callable[[FrameType, str, Any], "_Hook | None"]  # as `sys.settrace` takes
_PLUMBING = "llvmlite", "threadpoolctl", "namedtuple_"  # that we call, and that are no user's code
_pausing: dict[GuardBuilder, bool] = {}  # those at work, and whether each found the collector on
if hasattr(os, "register_at_fork"):  # a forked child would never see them end
    os.register_at_fork(after_in_child=lambda: gc.enable() if any(_pausing.values()) else None)


class Guard:
    """All outside a function that its recording depends on.

    `late` is the part that its ops' closures read, which they do when backward runs.
    """

    def __init__(self) -> None:
        self.early, self.late = Snapshot(), Snapshot()
        self.reached: dict[int, object] = {}  # every object that it can name, by id
        self.reads_names = self.tests_identity = False
        self.pinned: dict[int, int] = {}  # by position, the id of each argument that it can name
        self._names: list[str | None] | None = None  # of the tensors among the arguments

    def pin(self, args: Sequence[object]) -> None:
        """A function that can name one of its arguments may ask whether it `is` that one."""
        self.pinned = self._reached_among(args)
        self._names = _names(args) if self.reads_names else None

    def _reached_among(self, args: Sequence[object]) -> dict[int, int]:
        return {i: id(x) for i, x in enumerate(args) if id(x) in self.reached}

    def holds(self, args: Sequence[object]) -> bool:
        if not self.early.holds() or (self.late.places and not self.late.holds()):
            return False
        is_any_reached = self.pinned or not self.reached.keys().isdisjoint(map(id, args))
        if is_any_reached and self._reached_among(args) != self.pinned:
            return False
        return self._names is None or self._names == _names(args)

    def change(self) -> Label:
        """Something that has changed, if anything has."""
        return next((x.label for x in chain(self.early.changes(), self.late.changes())), Label())

    def require_late(self, name: str) -> None:
        for place in self.late.changes() if self.late.places and not self.late.holds() else ():
            raise RuntimeError(
                f"backward: `{place.label.path}` has changed since {name} ran forward, and its "
                f"backward reads that at {place.label.line}. Change it after backward, or read it "
                "in the forward pass"
            )


def _names(args: Sequence[object]) -> list[str | None]:
    return [x.name for x in args if isinstance(x, Tensor)]


class GuardBuilder:
    """Makes the `guard` of whatever runs inside `follow`, and finds its ops in `graph_type`.

    A function that `runs_once` may do what no later result could tell: fill a cache, or set what it
    has not read.
    """

    def __init__(self, graph_type: type[Tape], runs_once: bool) -> None:
        self.guard = Guard()
        self.found = Dependencies(self.guard.early, self._refuse, graph_type, runs_once)
        self.guard.reached = self.found.things
        self.first_line = ""
        self._outer: dict[int, CodeType] = {}  # by a code's id, the code in which it is defined
        self._assigned: dict[str, str] = {}  # the names that it assigns to, each with its line
        self._set_first: set[Place] = set()  # those that it assigned to before any read
        self._only_read: dict[int, bool] = {}  # by a container's id, whether it was just indexed
        self._frame: FrameType | None = None
        self._stop: BaseException | None = None
        self._hook: _Hook | None = self._on_call

    def follow(self, roots: Iterable[object], run: Callable[[], None]) -> None:
        """Call `run`, which uses nothing but the roots. Whatever happens, it has no effect."""
        late, early = self.guard.late, self.guard.early
        try:
            for root in roots:
                self.found.add(root, getattr(root, "__name__", "self"))
            sys.call_tracing(self._traced, (run,))  # even from a debugger's prompt
            for place in [*late.changes(), *early.changes()]:
                if not self._may_be_ours(place):  # the recording then serves this one call
                    early.note(Place, None, "", place.label)
                elif not (self.found.runs_once and self._is_unread_or_filled(place)):
                    line = self._assigned.get(place.name, place.label.line)
                    cure = "Return the new value instead"
                    raise Refusal(f"changes `{place.label.path}`", cure, line)
        finally:
            for state in late, early:
                state.restore(self._may_be_ours)
                state.seal()
            self._frame = self._stop = self._hook = None
            del self.found.refuse  # which leaves no cycle

    def _traced(self, run: Callable[[], None]) -> None:
        before, collects = sys.gettrace(), gc.isenabled()
        try:
            _pausing[self] = collects
            gc.disable()  # or it would run others' code in our midst
            sys.settrace(self._hook)
            run()
            if self._stop or sys.gettrace() is not self._hook:  # it may have caught our refusal
                raise self._stop or Refusal("is being debugged")
        finally:
            sys.settrace(before)
            if collects:
                gc.enable()
            _pausing.pop(self, None)

    def turn_to_closures(self, tensors: Iterable[Tensor]) -> None:
        """The forward pass is over. It has used these tensors, which it may have made itself."""
        for x in tensors:
            self.found.add(x, x.name or "a tensor")
        self.found.start_again(self.guard.late)

    # Whose a change is

    def _may_be_ours(self, place: Place) -> bool:
        """Another thread or a signal's handler may make changes meanwhile, which must stay."""
        if not place.name:
            return not self._only_read.get(id(place.owner), False)
        cached = [x.attrname for x in self.found.things.values() if type(x) is cached_property]
        return place.name in self._assigned or place.name in cached or self.found.reflects

    def _is_unread_or_filled(self, place: Place) -> bool:
        is_plain = not any(isinstance(x, Traced | StandIn) for x in trees.flatten(place.read())[0])
        return place in self._set_first or (is_plain and place.was_empty())

    # The hooks that Python calls

    def _on_call(self, frame: FrameType, event: str, _: object) -> _Hook | None:
        code, found = frame.f_code, self.found
        if _module_of(frame).startswith(purity.READING_ATTRIBUTES):
            return self._on_our_line
        if code is purity.ENTROPY:
            self._stop_later("makes a generator without a seed", frame)
        if id(code) not in found.functions:
            is_ours = frame.f_back and _module_of(frame.f_back).startswith("tape.")
            if is_ours and is_users(frame) and not _is_bystander(frame):
                self._stop_later(f"runs {code.co_name}, which it does not name", frame)
            return None
        self._enter(frame)
        for inner in code.co_consts:
            if type(inner) is CodeType:
                found.functions.setdefault(id(inner), {})
                self._outer[id(inner)] = code
        for function, member in list(found.functions[id(code)].items()):
            for name in "__code__", "__defaults__", "__kwdefaults__":
                if getattr(function, name):
                    value = found.note(Attribute, function, name, code.co_name)
                    found.add(value, f"a default of {code.co_name}")
            if member:
                found.attribute(*member, member[0].__name__)
        lines = lines_of(code)
        has_handler = code.co_name == "__exit__" or any(x.has_handler for x in lines.values())
        found.catches |= has_handler and is_users(frame)
        self._read(frame, lines.get(None, Line()), {})
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, raised: Any) -> _Hook:
        if event == "exception" and issubclass(raised[0], Refusal | Untraceable):
            self._stop = self._stop or raised[1]  # in case of a bare `except`
        elif event == "line":
            self._enter(frame)
            self._read(frame, _line_of(frame), frame.f_locals)
        return self._on_line

    def _on_our_line(self, frame: FrameType, event: str, _: object) -> _Hook:
        """Our layers are pure, and their globals are fixed. But they read their attributes."""
        found, self._frame = self.found, frame
        mentions = _line_of(frame).mentions if event == "line" else []
        reads_all = any(one.variable in ("getattr", "vars") for one in mentions)
        for one in (one for one in mentions if one.scope == "local"):
            self._cells(frame.f_code, one.variable)
            owner = frame.f_locals.get(one.variable)
            path = found.paths.get(id(owner), one.variable)
            if reads_all and not one.attributes and id(owner) in found.paths:
                found.all_attributes(owner, path, _module_of(frame) in purity.SEARCHING)
            found.chain(owner, one.attributes, path, is_ours=True)
            if one.assigns and one.attributes:
                self._assigned[one.attributes[-1]] = found.line
        return self._on_our_line

    def _enter(self, frame: FrameType) -> None:
        self._frame, self.found.line = frame, users_line(frame)
        self.first_line = self.first_line or self.found.line

    # Noting what a line names

    def _read(self, frame: FrameType, line: Line, variables: Mapping[str, object]) -> None:
        self.guard.tests_identity |= line.tests_identity
        for at in range(len(line.mentions)):
            if mention := _what_counts(line.mentions[at:], variables):
                value = self._note(frame, mention, variables)
                if type(value) is SimpleNamespace and (line.takes_wholes or mention.ends_call):
                    self.found.all_attributes(value, mention.variable)

    def _note(self, frame: FrameType, mention: Mention, variables: Mapping[str, object]) -> object:
        found, name, attributes = self.found, mention.variable, mention.attributes
        self.guard.reads_names |= "name" in attributes
        root = self._variable(frame, mention, variables)
        if id(root) in found.paths:  # this is the name that a reader of this line knows
            found.paths[id(root)] = name
        count = len(found.state.places)
        owner = _inside(root, attributes[:-1]) if attributes else None
        value = found.chain(root, attributes, name)
        if mention.assigns and attributes:
            self._assigned[attributes[-1]] = found.line
            self._set_first.update([*found.state.places.values()][count:][-1:])
        elif mention.assigns and (mention.scope == "global" or name in frame.f_code.co_freevars):
            self._assigned[name] = found.line
        for one, only_reads in (owner, attributes[-1:] == ["get"]), (value, mention.is_indexed):
            if id(one) in found.things:
                only_reads = only_reads and not hasattr(type(one), "__missing__")
                self._only_read[id(one)] = self._only_read.get(id(one), True) and only_reads
        return value

    def _variable(self, frame: FrameType, one: Mention, variables: Mapping[str, object]) -> object:
        """Note the variable with which a mention starts. Returns its value, if that is known."""
        found, name, escapes = self.found, one.variable, not one.attributes
        if one.scope == "local":
            self._cells(frame.f_code, name, escapes)
            return variables.get(name, MISSING)
        if one.scope == "global":
            found.add(found.note(Item, frame.f_globals, name, name), name, escapes=escapes)
            if (value := frame.f_globals.get(name, MISSING)) is MISSING:
                found.add(value := frame.f_builtins.get(name, MISSING), name)
            return value
        if one.scope == "import":
            for module in name, name.partition(".")[0]:
                found.add(sys.modules.get(module, __import__), module)
        return MISSING

    def _cells(self, code: CodeType, name: str, escapes: bool = True) -> None:
        if name in code.co_freevars:
            for function in list(self.found.functions.get(id(code), ())):
                cell = (function.__closure__ or ())[code.co_freevars.index(name)]
                self.found.add(self.found.note(Attribute, cell, name, name), name, escapes=escapes)
            if outer := self._outer.get(id(code)):
                self._cells(outer, name, escapes)

    # Stopping

    def _stop_later(self, did: str, frame: FrameType) -> None:
        self._stop = self._stop or Refusal(did, MOVE_IT_OUT, users_line(frame))

    def _refuse(self, did: str, cure: str) -> NoReturn:
        if (frame := self._frame) is None:
            raise Refusal(did, cure)
        frames = [one for one, _ in stack(frame)]
        inner = next((frames[:at] for at, one in enumerate(frames) if is_users(one)), [])
        if inner and not purity.is_pure_module(_module_of(frame)):
            # A library's own words would mean nothing to the user.
            name = getattr(inner[-1].f_code, "co_qualname", inner[-1].f_code.co_name)
            did = f"calls {name}, which has an effect or depends on more than its arguments"
        self._stop = self._stop or Refusal(did, cure, users_line(frame))
        # Python now drops the frame's hook and ours, and a `finally` would run unseen.
        frame.f_trace = lambda *_: None
        weakref.finalize(frame.f_trace, self._resume, frame)
        raise self._stop

    def _resume(self, frame: FrameType) -> None:
        if self._hook:
            is_ours = _module_of(frame).startswith(purity.READING_ATTRIBUTES)
            frame.f_trace = self._on_our_line if is_ours else self._on_line
            sys.settrace(self._hook)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _line_of(frame: FrameType) -> Line:
    return lines_of(frame.f_code).get(frame.f_lineno) or Line()


def _is_bystander(frame: FrameType) -> bool:
    """Whether it runs for reasons that are not the function's."""
    # Another thread may have turned the collector on again.
    handlers, code = [*map(signal.getsignal, signal.valid_signals()), *gc.callbacks], frame.f_code
    is_handler = any(getattr(one, "__code__", None) is code for one in handlers)
    return _module_of(frame).startswith(_PLUMBING) or code.co_name == "__del__" or is_handler


def _what_counts(mentions: list[Mention], variables: Mapping[str, object]) -> Mention | None:
    """The first mention, unless it is of a builtin that is harmless on the argument after it."""
    first, *rest = mentions
    if first.scope != "global" or first.attributes or not rest or rest[0].scope != "local":
        return first
    builtin, argument = first.variable, rest[0]
    x = _inside(variables.get(argument.variable, MISSING), argument.attributes)
    is_plain = x is not MISSING and not issubclass(type(x), Traced | StandIn | Tape)
    if builtin == "getattr" and issubclass(type(x), Tape):  # it picks an op
        return None
    if builtin == "type" and argument.ends_call and (is_plain or _are_containers(rest[1:])):
        return None
    if builtin in ("getattr", "hasattr") and is_plain and (name := argument.constant_after):
        return dataclasses.replace(argument, attributes=[*argument.attributes, name])
    return first


def _inside(x: object, attributes: list[str]) -> object:
    """`x.a.b`, if that is plain to see."""
    for name in attributes:
        x = attributes_of(x).get(name, MISSING)
    return x


def _are_containers(mentions: list[Mention]) -> bool:
    """As after `type(x) in`, where a stand-in's type gives the same answer."""
    names = {one.variable for one in takewhile(lambda one: one.scope == "global", mentions)}
    return bool(names) and names <= {"tuple", "list", "dict", "str"}
