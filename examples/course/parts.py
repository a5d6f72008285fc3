"""`my`, the engine that you build from notebook to notebook.

When a part passes its check, it is saved in the folder `my_engine`. From then on `my.tanh` is your
own `tanh`, in any notebook. Until then it is a stand-in from `borrowed.py`.
"""

import ast
import inspect
import linecache
import textwrap
from pathlib import Path

import borrowed

FOLDER = Path("my_engine").absolute()  # in the folder where the notebooks run
NAMES = [
    "tanh", "unbroadcast", "add", "mul", "matmul", "lookup", "sigmoid", "rnn_step", "clip",
    "lstm_cell", "cross_entropy", "probabilities", "Dual", "checkpoint", "run_in_stretches",
]  # fmt: skip
IMPORTS = """\
import numpy as np
from mini import Value, columns, mean, run_backward, split
from parts import my
"""


class Engine:
    def __getattr__(self, name):
        if name not in NAMES:
            raise AttributeError(f"my.{name} is not a part. The parts are {', '.join(NAMES)}.")
        if is_built(name):
            part = load(name, file_of(name).read_text(encoding="utf-8"))
        else:
            part = getattr(borrowed, name)
        setattr(self, name, part)
        return part

    def __repr__(self):
        built = ", ".join(name for name in NAMES if is_built(name))
        rest = ", ".join(name for name in NAMES if not is_built(name))
        lines = f"Built by you: {built or 'nothing yet'}.", f"Borrowed: {rest or 'nothing'}."
        return "\n".join(map(textwrap.fill, lines))


my = Engine()


def file_of(name):
    return FOLDER / f"{name}.py"


def is_built(name):
    return file_of(name).exists()


def functions_of(answer):
    """A function itself, or the methods of a class."""
    members = vars(answer).values() if inspect.isclass(answer) else [answer]
    return [member for member in members if inspect.isfunction(member)]


def cell_of(answer):
    """The text of the cell that defined a function or a class."""
    return "".join(linecache.getlines(functions_of(answer)[0].__code__.co_filename))


def as_module(cell):
    """A cell's definitions, imports and constants, without the lines that only try them out."""
    kept = [IMPORTS]
    for node in ast.parse(cell).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom) or (
            isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant | ast.Lambda)
        ):
            first = min(one.lineno for one in [node, *getattr(node, "decorator_list", [])])
            kept.append("\n".join(cell.split("\n")[first - 1 : node.end_lineno]) + "\n")
    return "\n\n".join(kept)


def load(name, module):
    names = {"__name__": f"my_engine.{name}"}
    exec(compile(module, file_of(name), "exec"), names)
    if name not in names:
        raise NameError(f"name {name!r} is not defined")
    return names[name]


def keep(name, module):
    FOLDER.mkdir(exist_ok=True)
    file_of(name).write_text(module, encoding="utf-8")
    vars(my).pop(name, None)
