"""Showing that a function's Python would do the same again.

While the function is recorded, we follow it line by line, as a debugger does. Before a line runs,
we note all that it names: its globals, the variables that it closes over, the attributes that it
reads of those, and what is in their containers and arrays. That is the guard. If a line names
anything that is not on the list in `purity`, we stop before it has had an effect. If the recording
has changed any of what was noted, the function has a side effect, and we put it all back.
"""

import dataclasses
import gc
import os
import signal
import sys
import weakref
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import takewhile
from types import CodeType, FrameType, SimpleNamespace
from typing import Any, NoReturn

from tape import trees
from tape.callers import is_users, stack, users_line
from tape.compiler import purity
from tape.compiler.lines import Line, Mention, lines_of
from tape.compiler.reach import MOVE, Reach, attributes_of
from tape.compiler.refusal import Refusal
from tape.core import Tape, Tensor
from tape.core.stand_ins import StandIn
from tape.state.snapshot import MISSING, Snapshot
from tape.tracing import Traced, Untraceable

_PLUMBING = "llvmlite", "threadpoolctl", "namedtuple_"  # that we call, and that are no user's code
_pausing: dict[Any, bool] = {}  # the walks under way, and whether each found the collector on
if hasattr(os, "register_at_fork"):  # a forked child would never see them end
    os.register_at_fork(after_in_child=lambda: gc.enable() if any(_pausing.values()) else None)


class Guard:
    """All outside a function that its recording depends on.

    `late` is the part that its ops' closures read, which they do when backward runs.
    """

    def __init__(self) -> None:
        self.early, self.late = Snapshot(), Snapshot()
        self.reached: dict[int, Any] = {}  # every object that it can name, by id
        self.names: set[str] = set()  # of the attributes that it reads of anything
        self.tests_identity = False

    def change(self) -> tuple[str, str] | None:
        """Something that has changed: how the function spells it, and the line that does."""
        for state in self.early, self.late:
            if (key := state.change()) is not None:
                return state.labels[key]  # type: ignore[no-any-return]
        return None

    def require_late(self, name: str) -> None:
        if self.late.labels and (key := self.late.change()) is not None:
            path, place = self.late.labels[key]
            raise RuntimeError(
                f"backward: `{path}` has changed since {name} ran forward, and its backward reads "
                f"that at {place}. Change it after backward, or read it in the forward pass"
            )


class Walk:
    """Makes the `guard` of whatever runs inside `follow`."""

    def __init__(self) -> None:
        self.guard = Guard()
        self.reach = Reach(self.guard.early, self._refuse)
        self.guard.reached = self.reach.things
        self._outer: dict[int, CodeType] = {}  # by a code's id, the code in which it is defined
        self._assigned: dict[str, str] = {}  # the names that it assigns to, each with its line
        self._set_first: set[Any] = set()  # the places that it assigned to before any read
        self._only_read: dict[int, bool] = {}  # by a container's id, whether it was just indexed
        self._frame: FrameType | None = None
        self._stop: BaseException | None = None
        self._hook: Any = self._on_call
        self.first_line = ""

    def follow(self, roots: Iterable[Any], run: Callable[[], None], runs_once: bool) -> None:
        """Call `run`, which uses nothing but the roots. Whatever happens, it has no effect.

        A function that `runs_once` may do what no later result could tell: fill a cache, or set
        what it has not read.
        """
        self.reach.runs_once, states = runs_once, (self.guard.late, self.guard.early)
        try:
            for root in roots:
                self.reach.add(root, getattr(root, "__name__", "self"))
            sys.call_tracing(self._traced, (run,))  # even from a debugger's prompt
            for state, key in [(one, key) for one in states for key in one.changes()]:
                if not self._may_be_ours(state, key):  # the recording serves this one call
                    self.guard.early.spoil(state.labels[key])
                elif not (runs_once and self._is_unread_or_filled(state, key)):
                    path, place = state.labels[key]
                    place = self._assigned.get(state.name(key), place)
                    raise Refusal(f"changes `{path}`", "Return the new value instead", place)
        finally:
            for state in states:
                state.restore(lambda key, state=state: self._may_be_ours(state, key))  # type: ignore[misc]
                state.seal()
            vars(self).update(_frame=None, _stop=None, _hook=None)
            del self.reach.refuse  # which leaves no cycle

    def _may_be_ours(self, state: Snapshot, key: Any) -> bool:
        """Another thread or a signal's handler may make changes meanwhile, which must stay."""
        if name := state.name(key):
            things = self.reach.things.values()
            is_cached = name in [x.attrname for x in things if type(x) is cached_property]
            return name in self._assigned or self.reach.reflects or is_cached
        return not self._only_read.get(key[0], False)

    def _is_unread_or_filled(self, state: Snapshot, key: Any) -> bool:
        before, now = state.before_and_now(key)
        is_plain = not any(isinstance(x, Traced | StandIn) for x in trees.flatten(now)[0])
        return key in self._set_first or (is_plain and (before is None or before is MISSING))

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
            self.reach.add(x, x.name or "a tensor")
        self.reach.start_again(self.guard.late)

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        code, reach, home = frame.f_code, self.reach, str(frame.f_globals.get("__name__"))
        if home.startswith(purity.READING_ATTRIBUTES):
            return self._on_our_line
        if code is purity.ENTROPY:
            self._stop_later("makes a generator without a seed", frame)
        if id(code) not in reach.functions:
            caller = str(frame.f_back and frame.f_back.f_globals.get("__name__"))
            if caller.startswith("tape.") and is_users(frame) and not _is_bystander(code, home):
                self._stop_later(f"runs {code.co_name}, which it does not name", frame)
            return None
        self._enter(frame)
        for inner in code.co_consts:
            if type(inner) is CodeType:
                reach.functions.setdefault(id(inner), {})
                self._outer[id(inner)] = code
        for function, member in list(reach.functions[id(code)].items()):
            for name in "__code__", "__defaults__", "__kwdefaults__":
                if getattr(function, name):
                    found = reach.state.attribute(function, name, reach.label(code.co_name))
                    reach.add(found, f"a default of {code.co_name}")
            if member:
                reach.attribute(member[0], member[1], member[0].__name__)
        lines = lines_of(code, id(code))
        has_handler = code.co_name == "__exit__" or any(x.has_handler for x in lines.values())
        reach.catches |= has_handler and is_users(frame)
        self._read(frame, lines.get(None), {})
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, raised: Any) -> Any:
        if event == "exception" and issubclass(raised[0], Refusal | Untraceable):
            self._stop = self._stop or raised[1]  # in case of a bare `except`
        elif event == "line":
            self._enter(frame)
            line = lines_of(frame.f_code, id(frame.f_code)).get(frame.f_lineno)
            self._read(frame, line, frame.f_locals)
        return self._on_line

    def _on_our_line(self, frame: FrameType, event: str, _: Any) -> Any:
        """Our layers are pure, and their globals are fixed. But they read their attributes."""
        line = event == "line" and lines_of(frame.f_code, id(frame.f_code)).get(frame.f_lineno)
        mentions, reach, self._frame = line.mentions if line else [], self.reach, frame
        reads_all = any(one.variable in ("getattr", "vars") for one in mentions)
        for one in (one for one in mentions if one.scope == "local"):
            self._cells(frame.f_code, one.variable)
            owner = frame.f_locals.get(one.variable)
            path = reach.objects.get(id(owner), (None, one.variable))[1]
            if reads_all and not one.attributes and id(owner) in reach.objects:
                only_tensors = frame.f_globals["__name__"] in ("tape.nn.module", "tape.nn.members")
                reach.all_attributes(owner, path, only_tensors)
            reach.chain(owner, one.attributes, path, is_ours=True)
            self._assigned |= dict.fromkeys(one.attributes[-1:] * one.assigns, reach.place)
        return self._on_our_line

    def _enter(self, frame: FrameType) -> None:
        self._frame, self.reach.place = frame, users_line(frame)
        self.first_line = self.first_line or self.reach.place

    def _read(self, frame: FrameType, line: Line | None, variables: Any) -> None:
        if line is None:
            return
        self.guard.tests_identity |= line.tests_identity
        for at, mention in enumerate(line.mentions):
            builtin = mention.scope == "global" and not mention.attributes and mention.variable
            argument, *rest = line.mentions[at + 1 :] or [mention]
            if builtin and argument.scope == "local":  # some builtins are harmless on this argument
                x = _inside(variables.get(argument.variable, MISSING), argument.attributes)
                is_plain = x is not MISSING and not issubclass(type(x), Traced | StandIn | Tape)
                if builtin == "getattr" and issubclass(type(x), Tape):  # it picks an op
                    continue
                if builtin == "type" and argument.ends_call and (is_plain or _are_containers(rest)):
                    continue
                if builtin in ("getattr", "hasattr") and is_plain and argument.constant_after:
                    names = [*argument.attributes, argument.constant_after]
                    mention = dataclasses.replace(argument, attributes=names)
            value = self._mention(frame, mention, variables)
            if type(value) is SimpleNamespace and (line.takes_wholes or mention.ends_call):
                self.reach.all_attributes(value, mention.variable)

    def _mention(self, frame: FrameType, mention: Mention, variables: Any) -> Any:
        reach, name, attributes = self.reach, mention.variable, mention.attributes
        value = variables.get(name, MISSING) if mention.scope == "local" else MISSING
        self.guard.names.update(attributes)
        if mention.scope == "import":
            for module in name, name.partition(".")[0]:
                reach.add(sys.modules.get(module, __import__), module)
        elif mention.scope == "global":
            reach.item(frame.f_globals, name, name, escapes=not attributes)
            if (value := frame.f_globals.get(name, MISSING)) is MISSING:
                reach.add(value := frame.f_builtins.get(name, MISSING), name)
        elif mention.scope == "local":
            self._cells(frame.f_code, name, escapes=not attributes)
        if id(value) in reach.objects:  # this is the name that a reader of this line knows
            reach.objects[id(value)] = value, name
        count = len(reach.state.labels)
        owner = _inside(value, attributes[:-1]) if attributes else None
        value = reach.chain(value, attributes, name)
        is_shared = mention.scope == "global" or name in frame.f_code.co_freevars
        if mention.assigns and (attributes or is_shared):
            self._assigned[attributes[-1] if attributes else name] = reach.place
            self._set_first.update([*reach.state.labels][count:][-1:] * bool(attributes))
        for one, only_reads in (owner, attributes[-1:] == ["get"]), (value, mention.is_indexed):
            if id(one) in reach.things:
                only_reads = only_reads and not hasattr(type(one), "__missing__")
                self._only_read[id(one)] = self._only_read.get(id(one), True) and only_reads
        return value

    def _cells(self, code: CodeType, name: str, escapes: bool = True) -> None:
        if name in code.co_freevars:
            for function in list(self.reach.functions.get(id(code), ())):
                cell = function.__closure__[code.co_freevars.index(name)]
                found = self.reach.state.cell(cell, name, self.reach.label(name))
                self.reach.add(found, name, escapes=escapes)
            if outer := self._outer.get(id(code)):
                self._cells(outer, name, escapes)

    def _stop_later(self, did: str, frame: FrameType) -> None:
        self._stop = self._stop or Refusal(did, MOVE, users_line(frame))

    def _refuse(self, did: str, cure: str) -> NoReturn:
        if (frame := self._frame) is None:
            raise Refusal(did, cure)
        frames = [one for one, _ in stack(frame)]
        inner = next((frames[:at] for at, one in enumerate(frames) if is_users(one)), [])
        if inner and not purity.is_pure_module(frame.f_globals.get("__name__")):
            # A library's own words would mean nothing to the user.
            name = getattr(inner[-1].f_code, "co_qualname", inner[-1].f_code.co_name)
            did = f"calls {name}, which has an effect or depends on more than its arguments"
        refusal = Refusal(did, cure, users_line(frame))
        self._stop = self._stop or refusal
        # Python now drops the frame's hook and ours, and a `finally` would run unseen.
        frame.f_trace = lambda *_: None
        weakref.finalize(frame.f_trace, self._resume, frame)
        raise self._stop

    def _resume(self, frame: FrameType) -> None:
        if self._hook:
            is_ours = str(frame.f_globals.get("__name__")).startswith(purity.READING_ATTRIBUTES)
            frame.f_trace = self._on_our_line if is_ours else self._on_line
            sys.settrace(self._hook)


def _is_bystander(code: CodeType, home: str) -> bool:
    """Whether it runs for reasons that are not the function's."""
    handlers = map(signal.getsignal, signal.valid_signals())
    is_handler = any(getattr(one, "__code__", None) is code for one in handlers)
    return home.startswith(_PLUMBING) or code.co_name == "__del__" or is_handler


def _inside(x: Any, attributes: list[str]) -> Any:
    """`x.a.b`, if that is plain to see."""
    for name in attributes:
        x = attributes_of(x).get(name, MISSING)
    return x


def _are_containers(mentions: list[Mention]) -> bool:
    """As after `type(x) in`, where a stand-in's type gives the same answer."""
    names = {one.variable for one in takewhile(lambda one: one.scope == "global", mentions)}
    return bool(names) and names <= {"tuple", "list", "dict", "str"}
