"""The course's notebooks run in Jupyter's kernel, and their checks tell right from wrong."""

import json
import math
import re
import runpy
import textwrap
from itertools import pairwise
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

ROOT = Path(__file__).parents[2]
COURSE = ROOT / "examples" / "course"
NOTEBOOKS = sorted(COURSE.glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)

refresh = runpy.run_path(str(COURSE / "refresh.py"))
execute, code_cells = refresh["execute"], refresh["code_cells"]

UNSOLVED = re.compile(r"Not yet\. Put your \w+ in the place of `\.\.\.`[\w, ]*\.\n")
NUMBER = re.compile(r"(-?\d+\.?\d*(?:e[-+]\d+)?)")

# Plausible wrong answers, by the name of the check: a piece of the solution, what a student has
# instead, and sometimes a piece of what the check must then say.
SLIPS = {
    "on_paper": [("6 + 6", "6", "How many times"), (" + 1", "", "paths"), ("2 * du", "2")],
    "tanh": [
        ("y.data**2", "x.data**2", "not with x"),
        (" * dy", "", "if dy were 1"),
        ("+=", "=", "from another op"),
        ("    notes.append((y, backward))\n", "", "No note"),
        ("return y", "return y.data", "should be a Value"),
        ("np.tanh(x.data)", "np.tanh(x)", "this line: y = Value(np.tanh(x))"),
    ],
    "div": [
        ("b.data**2", "(2 * b.data)"),
        ("b.grad += -a.data / b.data**2 * dy", "b.grad = 0", "No share has reached b"),
        ("a.grad +=", "a.grad ="),
        ("b.grad +=", "b.grad ="),
        ("-a.data", "a.data", "sign"),
        (" * dy", ""),
    ],
    "descend": [
        ("at - rate", "at + rate", "downhill"),
        ("rate * x", "0.1 * x"),
        ("x.grad", "(2 * at + 1)"),
        ("at - rate * x.grad", "Value(at - rate * x.grad)", "plain numbers"),
    ],
    "unbroadcast": [
        (", keepdims=True", ""),
        ("axis=stretched", "axis=stretched[:1]"),
        ("dx.sum", "dx.mean"),
        ("tuple(range(dy.ndim - len(shape)))", "0 if dy.ndim > len(shape) else ()"),
    ],
    "add": [("my.unbroadcast(dy, a.data.shape)", "dy"), ("b.grad +=", "b.grad =")],
    "mul": [
        ("my.unbroadcast(b.data * dy,", "b.data * my.unbroadcast(dy,"),
        ("(a.data * dy", "(b.data * dy"),
    ],
    "matmul": [
        ("W.data.T", "W.data", "transpose"),
        ("X.data.T @ dY", "dY.T @ X.data"),
        ("X.data @ W.data", "X.data * W.data", "forward pass"),
    ],
    "lookup": [
        ("+= share", "= share"),
        ("table.grad[row] += share", "pass\n        table.grad[ids] += dy", "id twice"),
    ],
    "looks_right": [
        ("rng.normal(size=y.data.shape)", "np.ones(y.data.shape)", "leaves out dy"),
        ("enumerate(values)", "enumerate(values[:1])", "second input"),
        ("1 + slopes", "slopes", "a right op"),
        (" 1", " 0", "= in place of +="),
        ("arrays[k]))", "arrays[k]), rtol=0.1)", "1%"),
    ],
    "sigmoid": [("(1 - y.data)", "(1 - x.data)"), ("-x.data", "x.data")],
    "hypot": [("b.data / y", "a.data / y"), ("a.data / y", "abs(a.data) / y"), (" * dy", "")],
    "running_total": [("dy[::-1]", "dy"), ("])[::-1]", "])"), ("np.cumsum(dy[::-1])[::-1]", "dy")],
    "softmax": [("np.sum(y * dy)", "np.mean(dy)"), ("dy - np", "dy + np"), ("(dy - ", "(1 - ")],
    "rnn_step": [("my.matmul(notes, h, W)", "Value(h.data @ W.data)"), ("my.tanh", "my.sigmoid")],
    "through_time": [("W.T", "W"), ("dW +=", "dW ="), ("hs[t - 1].T @ dz", "dz.T @ hs[t - 1]")],
    "half_life": [("np.log(keep)", "(keep - 1)"), ("np.log(0.5) / np.log(keep)", "-np.log2(keep)")],
    "clip": [
        (", limit)\n", ", limit) if abs(gradient).max() > limit else gradient\n"),
        (", limit)\n", ", limit) if np.linalg.norm(gradient) > 1 else gradient\n"),
        ("gradient), limit)", "gradient), 1e-9)"),
        ("np.linalg.norm(gradient)", "abs(gradient).sum()"),
        ("return ", "return np.clip(gradient, -limit, limit)  # "),
    ],
    "gates": [("= 1, 0", "= 1, 1"), ("= 0, 1", "= 1, 0")],
    "lstm_cell": [
        ("return h, c", "return c, h", "h and then c"),
        ("my.tanh(notes, u)", "my.sigmoid(notes, u)"),
        ("my.tanh(notes, c)", "c"),
        ("my.tanh(notes, c)", "Value(np.tanh(c.data))"),
    ],
    "cross_entropy": [
        (" / len(targets)", "", "mean"),
        (" * dy", ""),
        (".mean()", ".sum()"),
        ("scores.data.max(axis=1, keepdims=True)", "scores.data.max()", "large scores"),
    ],
    "probabilities": [
        (" - scores.max()", ""),
        ("scores.max()", "scores.mean()"),
        ("scores.max()", "max(scores.max(), 0)"),
        ("/ temperature", "* temperature"),
    ],
    "next_letter": [
        ("letters[all_scores[-1].data[0].argmax()]", "text[4:5]"),
        ("letters[all_scores[-1].data[0].argmax()]", "all_scores[-1].data[0].argmax()"),
        ("encode(text)", "encode(text[-3:])"),
        ("[-1]", "[0]"),
        ("argmax", "argmin"),
    ],
    "Dual": [
        ("self.tangent - other", "self.tangent + other"),
        ("- y * other.tangent", "+ y * other.tangent"),
        (" * self.tangent)", ")", "tangent that came in"),
        ("Dual(y, (1 - y**2) * self.tangent)", "y", "should be a Dual"),
    ],
    "jacobian_forward": [(".T", "", "shape"), ("k == j", "k <= j"), ("y.tangent", "y.data")],
    "jacobian_reverse": [
        ("array(rows)", "array(rows).T"),
        ("x), dy)", "x))"),
        ("notes, x = [], Value(at)", "notes, x = [], x if rows else Value(at)", "left over"),
    ],
    "passes": [("100 * 50 + 50, 1", "1, 100 * 50 + 50"), ("200 * 2", "200")],
    "curvature": [("grad.tangent", "grad.data"), ("Dual(x, v)", "Dual(x, 1.0)")],
    "newton_step": [("x - slope", "x + slope"), ("tape.grad(slope)(x)", "2"), ("x - sl", "-sl")],
    "hessian_times": [(" * v", ""), ("* v", "* v * v"), ("(g, p) * v", "(g, p) * p")],
    "checkpoint": [
        ("f([], x)", "f(notes, x)", "outer tape"),
        ("y = Value(f([], x).data)", "y = f([], x)\n    y.kept = []\n    f(y.kept, x)", "alive"),
        ("x), dy)", "x))", "if dy were 1"),
        ("f(again, x)", "f(again, Value(x.data))", "No share has reached x"),
    ],
    "run_in_stretches": [
        (", start=start", "", "the loop has ended"),
        ("len(xs), length", "len(xs) - length + 1, length"),
        ("my.checkpoint(notes, stretch, h)", "stretch(notes, h)", "notes"),
    ],
    "noisy_stretch": [("g.rng", "rng"), ("size=h.shape", ""), ("range(3)", "range(1)")],
    "Tracer": [
        ('"sub", other, self', '"sub", self, other', "order"),
        ("arg.name if", "arg if", "the name"),
        ('f"v{len(self.program)}"', '"v"', "two values"),
        ("Tracer(name, self.program)", "Tracer(name, [])", "shared"),
        ("Tracer(name, self", 'Tracer(f"v{len(self.program)}", self', "before you append"),
    ],
    "run": [("rules[op]", "RULES[op]", "passed in"), ("return values", "return values[name]")],
    "prune": [("kept[::-1]", "kept"), ("reversed(program)", "program"), ("in args", "in args[:1]")],
    "compile_slope": [
        ("    run_backward(notes, f(notes, x))", "    x.grad = f(notes, x).data"),
        ("        return run(", "        f([], Value(at))\n        return run(", "once"),
    ],
    "choosing": [
        ("g.sum(g.where(x > 0, w * x, 0))", "g.relu(g.sum(w * x))"),
        ("g.where(x > 0, w * x, 0)", "g.relu(w * x)"),
        ("g.where(x > 0, w * x, 0)", "w * x if x > 0 else w * 0"),
        ("x > 0", "x > 1"),
    ],
    "batch_rules": [("axis=1", "axis=0"), (", keepdims=True", ""), ("xs @ W.T", "W @ xs")],
    "blend": [("(old.data - new.data)", "old.data"), ("(1 - z.data) * dy", "z.data * dy")],
    "gated_step": [
        ("z, h, u)", "z, u, h)"),
        ('"Uu", "bu"', '"Uz", "bu"'),
        ("Value(x)", "x", "wrapped"),
    ],
    "predict": [
        ("gated_step(inner", "gated_step(notes"),
        ("np.zeros", "np.ones"),
        ("h = my.run_in", "for x in xs:\n        h = step(notes, h, x)  # ", "Use stretches"),
    ],
    "train_step": [
        ("weight.grad = my.clip", "my.clip", "clipped"),
        ("    adam.step()\n", "", "0 times"),
        ("-targets", "targets"),
        ("loss.data", "loss", ".data"),
    ],
    "train": [("range(300)", "range(3)", "pass mark")],
    "accumulate": [
        ("dx.copy()", "dx", "one array"),
        ("+= dx", "= dx"),
        ("dx.shape != x.data.shape", "dx.size != x.data.size", "ValueError"),
        ("not x.requires_grad", "False", "constant"),
    ],
    "backward": [
        ("reversed(entries)", "entries"),
        ("any(", "all(", "two results"),
        ("y.has_grad", "True", "Pass over"),
    ],
}

# What a notebook's prose says of its own results, as a last cell.
CLAIMS = {
    "05_lstm": """
assert np.mean(losses[-20:]) < (perfect + forgetful) / 2, losses[-20:]
assert heights[0] > 1 > heights[sentence.rindex("fox")], heights""",
    "06_forward": "assert (costs[1:, 2] < 4.5 * costs[1:, 0]).all() and costs[-1, 1] > 500_000",
    "08_checkpoints": """
assert len(notes) == 10 and set(steps_run) == {800}
assert lengths[np.argmin(most_alive)] == 20 and min(most_alive) < 45""",
    "10_project": "assert np.mean(losses[-20:]) < 0.01",
}


def read(path):
    return path.read_text(encoding="utf-8")


def stored(path):
    return nbformat.read(path, as_version=4)


def prose(path):
    return "\n".join(cell.source for cell in stored(path).cells if cell.cell_type == "markdown")


def tags(cell):
    return cell.metadata.get("tags", [])


def said(cell):
    return "".join(out.get("text") or out.data["text/plain"] for out in cell.outputs)


def solutions(path):
    """The solution of each exercise, by the name of its check."""
    checks = [cell.source for cell in stored(path).cells if "check" in tags(cell)]
    blocks = re.findall(
        r"```python\n(.*?)```", read(COURSE / "solutions" / f"{path.stem}.md"), re.S
    )
    return dict(zip([re.match(r"checks\.(\w+)", one)[1] for one in checks], blocks, strict=True))


def run_cells(folder, *sources):
    """What each of these cells prints, in a new kernel."""
    start = "import checks, numpy as np; from mini import *; from parts import my, NAMES"
    notebook = new_notebook(cells=[new_code_cell(source) for source in [start, *sources]])
    return [said(cell) for cell in execute(notebook, folder).cells[1:]]


def with_answers(path):
    """The notebook as a student works it who has built all the earlier parts, and makes slips."""
    notebook, answers = stored(path), solutions(path)
    earlier = [pair for one in NOTEBOOKS if one < path for pair in solutions(one).items()]
    cells = [
        new_code_cell(
            f"import parts\nfor name, cell in {earlier!r}:\n"
            "    if name in parts.NAMES: parts.keep(name, parts.as_module(cell))\n"
            "del parts, name, cell"
            if earlier
            else ""
        )
    ]
    for cell in notebook.cells:
        if "check" in tags(cell):
            name = re.match(r"checks\.(\w+)", cell.source)[1]
            for old, new, *hint in SLIPS[name]:
                assert old in answers[name], (name, old)
                source = f"{answers[name].replace(old, new)}\n{cell.source}"
                cells.append(new_code_cell(source, metadata={"hint": "".join(hint)}))
            cells.append(new_code_cell(answers[name]))
        cells.append(cell)
    notebook.cells = [*cells, new_code_cell(CLAIMS.get(path.stem, ""))]
    return notebook


@each_notebook
def test_a_notebook_runs_and_its_checks_pass_only_the_solutions(path, tmp_path):
    for cell in code_cells(execute(with_answers(path), tmp_path)):
        assert all(out.get("name") != "stderr" for out in cell.outputs), said(cell)
        verdict = "".join(out.get("text", "") for out in cell.outputs)
        if "hint" in cell.metadata:
            assert verdict.startswith("Not yet.") and not UNSOLVED.match(verdict), cell.source
            assert cell.metadata.hint in verdict, cell.source
        if "check" in tags(cell):
            assert verdict.startswith("That is right.") and "cannot be saved" not in verdict
    assert {one.name for one in tmp_path.iterdir()} <= {"my_engine"}


def agree(old, new, varies=False):
    """Whether two outputs have the same words, and the same numbers but for their last digits."""
    if varies:
        old, new = (re.sub(r"(['\"]).*\1$", "", text, flags=re.M) for text in (old, new))  # samples
    old, new = (NUMBER.split(text) for text in (old, new))
    if ["".join(words.split()) for words in old[::2]] != ["".join(w.split()) for w in new[::2]]:
        return False
    return varies or all(map(near, old[1::2], new[1::2]))


def near(old, new):
    if "." not in old + new:
        return old == new
    digits, _, power = old.partition("e")
    last_place = 10.0 ** (int(power or 0) - len(digits.partition(".")[2]))
    slack = 1.5 * last_place if digits[-1] != "." and len(digits) > 3 else 0  # it may round up
    return math.isclose(float(old), float(new), rel_tol=1e-4, abs_tol=slack + 1e-9)


@each_notebook
def test_a_notebook_runs_unsolved_and_gives_its_stored_outputs(path):
    pairs = zip(code_cells(stored(path)), code_cells(refresh["refreshed"](path)), strict=True)
    for old, new in pairs:
        message = f"run examples/course/refresh.py:\n{said(old)}\nis now\n{said(new)}"
        assert agree(said(old), said(new), "varies" in tags(old)), message


def test_outputs_may_differ_in_their_last_digits_and_in_no_more():
    assert agree("slope 7.000000001866624 [0.25  1.5]", "slope 6.9999999 [0.26 1.5]")
    assert agree("loss 0.31  'cat saw'", "loss 0.52  'owl met'", varies=True)
    for new in ["3 notes of 0.28", "4 notes of 0.25", "3 entries of 0.25", "3 notes of", ""]:
        assert not agree("3 notes of 0.25", new)
    assert not agree("1.0", "1.1") and not agree("array([1.])", "array([2.])")
    assert not agree("loss 0.31", "error 0.31", varies=True)


def test_a_notebook_runs_on_the_parts_that_passed_in_an_earlier_one(tmp_path):
    right = solutions(NOTEBOOKS[0])["tanh"]
    with_helper = right.replace("(1 - y.data**2)", "slope(y.data)")
    helper = "ONE = 1\ndef slope(y):\n    return ONE - y * y\n"
    _, elsewhere, unchanged, saved, wrong = run_cells(
        tmp_path,
        helper,
        f"{with_helper}\nchecks.tanh(tanh)",
        "print(my.tanh.__module__)",
        f"{helper}{with_helper}\nchecks.tanh(tanh)\nprint(my.tanh.__module__)",
        f"{right.replace('+=', '-=')}\nchecks.tanh(tanh)",
    )
    assert "cannot be saved" in elsewhere and "'slope'" in elsewhere and unchanged == "borrowed\n"
    assert saved.endswith("my_engine.tanh\n") and wrong.startswith("Not yet.")

    later, listed = run_cells(
        tmp_path,
        "notes, x = [], Value(0.0); run_backward(notes, my.tanh(notes, x))\n"
        "print(my.tanh.__module__, my.add.__module__, x.grad)",
        "my",
    )
    assert later == "my_engine.tanh borrowed 1.0\n" and listed.startswith("Built by you: tanh.")


def test_a_notebook_runs_on_stand_ins_that_pass_the_checks(tmp_path):
    (verdicts,) = run_cells(
        tmp_path,
        "partial = ['Dual', 'checkpoint', 'run_in_stretches']\n"
        "for name in NAMES:\n"
        "    if name not in partial:\n"
        "        getattr(checks, name).__wrapped__(getattr(my, name))\n"
        "        print(name)",
    )
    assert len(verdicts.split()) == 12


def test_a_notebook_runs_checks_that_do_not_show_numbers_worked_on_paper(tmp_path):
    answers = ["on_paper(0, 0, 0)", "on_paper(12, 0, 0)", "on_paper(12, 37, 0)"]
    answers += ["passes(0, 0, 0, 0)", "passes(5050, 1, 0, 0)"]
    for verdict in run_cells(tmp_path, *[f"checks.{answer}" for answer in answers]):
        assert verdict.startswith("Not yet.") and not re.search("[1-9]", verdict)


@each_notebook
def test_a_notebook_is_stored_with_clean_outputs_of_its_own_code(path):
    nbformat.validate(json.loads(read(path)))
    notebook = stored(path)
    assert notebook.metadata.outputs_of == refresh["digest"](notebook), "run refresh.py"
    cells = code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    exercises = [tag for cell in cells for tag in tags(cell) if tag != "varies"]
    assert exercises == ["exercise", "check"] * len(solutions(path)) and len(exercises) >= 4
    for cell in cells:
        for out in cell.outputs:
            assert out.output_type != "error" and out.get("name") != "stderr"
            assert set(out.get("data", {})) <= {"text/plain", "image/png"}
        assert not re.search(r"/\w+/|\w:\\|0x[0-9a-f]{6}", said(cell)), "a path or an address"
        assert "check" not in tags(cell) or UNSOLVED.fullmatch(said(cell))
    assert "image/png" in read(path) or path == NOTEBOOKS[-1]
    assert path.stat().st_size < 200_000


@each_notebook
def test_headings_skip_no_level_and_the_solutions_have_the_same_exercises(path):
    text = re.sub(r"```.*?```", "", prose(path), flags=re.S)
    levels = [len(marks) for marks in re.findall(r"^(#+) ", text, re.M)]
    assert levels[0] == 1 and levels.count(1) == 1
    assert all(after <= before + 1 for before, after in pairwise(levels))
    titles = re.compile(r"^#+ (Exercise .*)", re.M)
    assert titles.findall(text) == titles.findall(read(COURSE / "solutions" / f"{path.stem}.md"))


def test_links_lead_somewhere():
    for path in [*NOTEBOOKS, COURSE / "README.md", *COURSE.glob("solutions/*.md")]:
        links = re.findall(r"\]\((\S+?)\)", prose(path) if path in NOTEBOOKS else read(path))
        assert links
        assert [link for link in links if not (path.parent / link).exists()] == []


def test_the_contents_list_every_notebook():
    listed = re.findall(r"\]\((\S+\.ipynb)\)", read(COURSE / "README.md"))
    assert listed == [path.name for path in NOTEBOOKS]


def test_each_excerpt_is_the_source_of_the_file_last_linked_before_it():
    quoted = set()
    for path in NOTEBOOKS:
        text = prose(path)
        for block in re.finditer(r"```py\n(.*?)```", text, re.DOTALL):
            file = COURSE / re.findall(r"\]\((\S+\.py)\)", text[: block.start()])[-1]
            indented = ["\n" + textwrap.indent(block[1], "    " * depth) for depth in range(5)]
            assert any(excerpt in "\n" + read(file) for excerpt in indented), f"update {path.name}"
            quoted.add(file.name)
    assert quoted == {"engine.py", "activations.py", "mini.py"}


def test_the_last_notebook_quotes_every_line_of_the_engine_in_order():
    quoted = "".join(re.findall(r"```py\n(.*?)```", prose(NOTEBOOKS[-1]), re.DOTALL))
    assert quoted.split() == read(ROOT / "tape" / "core" / "engine.py").split()
