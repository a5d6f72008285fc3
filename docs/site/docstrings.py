"""The reference, which is made from the docstrings. A page asks for its part in a comment:

    <!-- reference: tape.nn -->                     all that `tape.nn` exports
    <!-- reference: tape.nn in tape.nn.cells -->    those that are defined in these modules
    <!-- docstring: tape.nn.cells -->               the module's own docstring

Docstrings are plain text with `code`, lists, indented blocks and doctests. Each is turned into
Markdown in which nothing else has a meaning, so that |x| and *args stay as they are.
"""

import importlib
import inspect
import re
import textwrap
from functools import cached_property
from pathlib import Path

import tape

ROOT = Path(__file__).resolve().parents[2]
REQUEST = re.compile(r"^<!-- (reference|docstring): (\S+)(?: in (.+))? -->$", re.MULTILINE)


def prose(text):
    """Markdown that shows `text` as it is, but for its `code`."""
    parts = re.split(r"(`[^`]+`)", " ".join(text.split()))
    parts[::2] = [re.sub(r"[\\*_<>\[\]|$#&~{]", r"\\\g<0>", part) for part in parts[::2]]
    return "".join(parts)


def markdown(docstring):
    text, example, rest = re.match(r"(.*?)(^>>> |\Z)(.*)", docstring, re.S | re.M).groups()
    blocks = [paragraph(block) for block in re.split(r"\n\n+", text.strip("\n")) if block]
    if example:
        first, _, after = rest.partition("\n\n")
        blocks += [f"```pycon\n{example}{first}\n```", markdown(after)]
    return "\n\n".join(blocks).strip()


def paragraph(block):
    if block.startswith("    "):
        return f"```text\n{textwrap.dedent(block)}\n```"
    if block.startswith("- "):
        return "\n".join(f"- {prose(item)}" for item in re.split(r"(?m)^- ", block)[1:])
    return prose(block)


class Spelled(str):
    __repr__ = str.__str__


def signature(thing, is_method=False):
    """The parameters and their defaults. Annotations would bury them."""
    if inspect.isclass(thing) and not inspect.isfunction(thing.__init__):
        return f"({', '.join(thing._fields)})" if hasattr(thing, "_fields") else ""
    shown = []
    for one in list(inspect.signature(thing).parameters.values())[is_method:]:
        if inspect.isclass(one.default) and one.default is not one.empty:
            name = f"{one.default.__module__}.{one.default.__name__}"
            one = one.replace(default=Spelled(name.replace("numpy.", "np.")))
        shown.append(one.replace(annotation=one.empty))
    return str(inspect.Signature(shown))


def source(thing):
    thing = inspect.unwrap(thing)
    path = Path(inspect.getsourcefile(thing)).resolve().relative_to(ROOT).as_posix()
    return f"```{{source}} {path} {inspect.getsourcelines(thing)[1]}\n```"


def public_base(kind, module):
    """The nearest base class that has an entry of its own, and its name there."""
    for base in kind.__mro__[1:]:
        for home in (module, tape):
            if base.__name__ in home.__all__ and getattr(home, base.__name__) is base:
                return base, f"{home.__name__}.{base.__name__}"
    return object, None


def members(kind, base):
    """The methods and properties that `kind` adds to `base`. Ops have their own page."""
    for name in dir(kind):
        found = inspect.getattr_static(kind, name)
        if name.startswith("_") or hasattr(found, "is_op"):
            continue
        if found is not inspect.getattr_static(base, name, None):
            if isinstance(found, property | cached_property):
                yield directive("property", name, markdown(inspect.getdoc(found) or ""))
            elif inspect.isfunction(found):
                text = markdown(inspect.getdoc(getattr(kind, name)) or "")
                yield directive("method", name + signature(found, is_method=True), text)


def directive(kind, title, *body):
    text = "\n\n".join(body)
    fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
    unlisted = ":no-contents-entry:\n" if kind in ("method", "property") else ""
    return f"{fence}{{py:{kind}}} {title}\n{unlisted}\n{text}\n{fence}"


def entry(module, name):
    """What `tape` itself also exports goes by that shorter name."""
    thing = getattr(module, name)
    home = tape if name in tape.__all__ and getattr(tape, name) is thing else module
    title = f"{home.__name__}.{name}{signature(thing)}"
    body = [source(thing), markdown(inspect.getdoc(thing))]
    if not inspect.isclass(thing):
        return directive("function", title, *body)
    base, base_name = public_base(thing, module)
    if base_name:
        body.append(f"It has all the methods of `{base_name}`.")
    kind = "exception" if issubclass(thing, Exception) else "class"
    return directive(kind, title, *body, *members(thing, base))


def answer(request):
    kind, name, homes = request.groups()
    module = importlib.import_module(name)
    if kind == "docstring":
        return markdown(inspect.getdoc(module))
    homes = tuple(f"{home}." for home in (homes or "tape").split())
    things = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    chosen = [
        name
        for name, thing in things.items()
        if callable(thing) and f"{thing.__module__}.".startswith(homes)
    ]
    if not chosen:
        raise ValueError(f"nothing answers to {request[0]}")
    return "\n\n".join(entry(module, name) for name in chosen)


def filled(page):
    """The text of a page, with the answers in place of its requests."""
    return REQUEST.sub(answer, page)


def setup(app):
    def fill(app, name, source):
        source[0] = filled(source[0])

    app.connect("source-read", fill)
