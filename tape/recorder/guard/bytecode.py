"""What each line of a function names, read from its bytecode. No source is needed."""

import dis
import functools
import re
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType
from typing import Literal

_GLOBALS = "_GLOBAL", "_NAME", "_GLOBALS"
_LOADS = "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME"
_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"}
_FIELD = re.compile(r"\{\w*\.\w")  # as in "{0.size}".format(x)


@dataclass
class Mention:
    """A variable and the attributes that follow it, as in `self.cell.weight`.

    An attribute of anything else, as in `cells[0].weight`, has the scope "unknown" and no variable.
    """

    scope: Literal["global", "local", "import", "unknown"]
    variable: str
    attributes: list[str]
    following: list[dis.Instruction]  # the next two
    assigns: bool = False  # to the last of the attributes, or else to the variable

    @property
    def ends_call(self) -> bool:
        """Whether it is, as it stands, the only argument of a call."""
        return _is_call(self.following[0], 1)

    @property
    def constant_after(self) -> str | None:
        """The name in `getattr(x, "name")`, unless more is made of it."""
        constant, after = self.following
        is_whole = _is_call(after, 2) or after.opname.startswith(("LOAD_CONST", "LOAD_SMALL"))
        return constant.argval if is_whole and _is_text(constant) else None

    @property
    def is_indexed(self) -> bool:
        """Whether one item is read of it, and no more is done."""
        key, after = self.following
        is_subscript = after.opname == "BINARY_SUBSCR" or after.argrepr == "[]"
        return key.opname.startswith("LOAD_") and is_subscript


@dataclass
class Line:
    mentions: list[Mention] = field(default_factory=list)
    tests_identity: bool = False  # of two things that are no constants
    takes_wholes: bool = False  # it compares or formats, which compiled code may do unseen
    has_handler: bool = False


def lines_of(code: CodeType) -> dict[int | None, Line]:
    """By number, which some instructions do not have."""
    return _lines_of(code, id(code))  # two code objects can be equal in different files


@functools.lru_cache(4096)
def _lines_of(code: CodeType, _identity: int) -> dict[int | None, Line]:
    numbers = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    lines, assigned = defaultdict[int | None, Line](Line), set[tuple[int | None, str]]()
    everything = list(dis.get_instructions(code))
    joins = {one.offset for one in everything if one.is_jump_target}
    joins |= {one.offset + 2 for one in everything if one.offset in joins and _is_prefix(one)}
    steps = [one for one in everything if not _is_prefix(one)]
    last: Mention | None = None  # that which the instruction before has left on the stack
    for at, one in enumerate(steps):
        op, number, before = one.opname, numbers.get(one.offset), steps[at - 1]
        line, following = lines[number], [*steps[at + 1 : at + 3], one, one][:2]
        last = None if one.offset in joins else last
        if op in _ATTRIBUTES and last:
            last.attributes.append(one.argval)
            last.following = following
        elif op == "IMPORT_NAME":
            line.mentions.append(last := Mention("import", one.argval, [], following))
        elif one.opcode in dis.hasfree + dis.haslocal or op.endswith(_GLOBALS):
            for name in one.argval if type(one.argval) is tuple else [one.argval]:
                last = Mention("global" if op.endswith(_GLOBALS) else "local", name, [], following)
                line.mentions.append(last)
                assigned |= {(number, name)} if "STORE" in op else set()
        elif one.opcode in dis.hasname:
            line.mentions.append(last := Mention("unknown", "", [one.argval], following))
        else:
            last = None
            if op == "MATCH_CLASS" or (_is_text(one) and _FIELD.search(one.argval)):
                line.mentions.append(Mention("unknown", "", ["__dict__"], following))
            line.tests_identity |= op == "IS_OP" and before.opname != "LOAD_CONST"
            line.takes_wholes |= op.startswith(("COMPARE_OP", "FORMAT_", "CONVERT_VALUE"))
        is_except = before.opname == "PUSH_EXC_INFO" and op != "WITH_EXCEPT_START"
        line.has_handler |= op == "SETUP_FINALLY" or is_except
        if last and op.startswith(("STORE", "DELETE")):
            last.assigns, last = True, None
        elif last and not last.attributes:  # its value must be the one that the line began with
            is_known = op.startswith(_LOADS) and (number, last.variable) not in assigned
            last = last if is_known else None
    return lines


def _is_prefix(one: dis.Instruction) -> bool:
    return one.opname == "EXTENDED_ARG"


def _is_call(one: dis.Instruction, count: int) -> bool:
    return one.opname in ("PRECALL", "CALL", "CALL_FUNCTION") and one.arg == count


def _is_text(one: dis.Instruction) -> bool:
    return one.opname == "LOAD_CONST" and type(one.argval) is str
