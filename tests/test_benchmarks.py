"""The benchmark harness, at tiny sizes. Nothing here asserts a speed."""

import json
import re
import shutil
import sys
from dataclasses import replace
from importlib.util import find_spec

import pytest

from benchmarks import __main__ as command
from benchmarks import problems, recipe, studies, trees
from benchmarks.contenders import ways, with_tape
from benchmarks.processes import ROOT, BenchmarkError, Process
from benchmarks.race import TOLERANCE, Lane, Settings, compare_losses, entrants, race
from benchmarks.worker import CHECKED
from benchmarks.workloads import GROUPS, WORKLOADS, flops

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the harness needs Linux")

TINY = {
    name: replace(
        w, B=min(w.B, 3), T=min(w.T, 4), H=8, V=7, E=8 if name in ("transformer", "scan") else 5
    )
    for name, w in WORKLOADS.items()
    if not name.startswith("wide")
}
BRIEF = ["--rounds", "2", "--seconds", "0.01", "--threads", "1"]


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setattr(command, "WORKLOADS", TINY)


def first_losses(library, w, way):
    problem = problems.make(w)
    step = library.build(w, problem.weights, way)
    return [step(problem.batches[index]) for index in CHECKED]


def test_tape_alone_gives_a_table_json_and_a_chart(tiny, tmp_path, capsys):
    chart = ["--chart", str(tmp_path / "chart.svg")] if find_spec("matplotlib") else []
    out = tmp_path / "results.json"
    assert command.main(["online", "--peers", "none", "--json", str(out), *chart, *BRIEF]) == 0
    assert "| `online` | tape (fused, table) | 1 |" in capsys.readouterr().out
    results = json.loads(out.read_text())
    lane, compiled = results["races"]["online"]
    assert (lane["way"], compiled["way"]) == ("fused, table", "fused, compiled")
    assert results["format"] == 1 and len(lane["times"]) == 2
    assert lane["losses"][-1] < lane["losses"][0]
    assert not chart or "<svg" in (tmp_path / "chart.svg").read_text()


def test_a_race_with_pytorch_reports_a_ratio(tiny, capsys):
    pytest.importorskip("torch")
    assert command.main(["char-rnn", "--peers", "torch", *BRIEF]) == 0
    assert "×) |" in capsys.readouterr().out


@pytest.mark.parametrize("name", [name for name, w in TINY.items() if "torch" in w.peers])
def test_pytorch_has_the_same_losses(name):
    torch = pytest.importorskip("torch")
    from benchmarks.contenders import with_torch

    w = TINY[name]
    with torch.enable_grad():  # restores the mode, which `sample` switches off
        expected = first_losses(with_torch, w, ways("torch", w)[0])
    assert first_losses(with_tape, w, ways("tape", w)[0]) == pytest.approx(expected, rel=TOLERANCE)


@pytest.fixture(scope="module")
def jax_worker():
    if not find_spec("jax"):
        pytest.skip("JAX is not installed")
    with Process("JAX", 1) as process:  # apart, since JAX's threads make later forks unsafe
        process.ask("load", "jax")
        yield process


@pytest.mark.parametrize("name", ["mlstm-32", "nested-1", "norm-32", "slstm-1"])
def test_jax_has_the_same_losses_on_each_cell(jax_worker, name):
    w = TINY[f"cells-{name}"]
    jax_worker.build(w, "scan, table")
    expected = jax_worker.ask("check")["losses"]
    assert first_losses(with_tape, w, "Recurrent") == pytest.approx(expected, rel=TOLERANCE)


def test_cells_names_eight_workloads(monkeypatch):
    asked = []
    monkeypatch.setattr(command, "_run", lambda args, results: asked.extend(args.workloads))
    assert command.main(["cells"]) == 0
    assert asked == GROUPS["cells"] and len(asked) == 8


def test_the_padded_batch_is_mostly_padding_and_is_credited_with_none():
    problem = problems.make(WORKLOADS["padded"])
    ids, _, lengths = problem.batches[0]
    assert 1 - lengths.sum() / ids.size == pytest.approx(0.88, abs=0.005)
    assert (lengths.max(), problem.words) == (len(ids), lengths.sum())


def test_ops_are_listed_slowest_first(capsys):
    pytest.importorskip("torch")
    assert command.main(["ops", "--ops", "mul,split,conv1d", "--peers", "torch", *BRIEF]) == 0
    ratios = [float(x) for x in re.findall(r"([\d.]+)× \|", capsys.readouterr().out)]
    assert len(ratios) == 4 and ratios == sorted(ratios)
    with pytest.raises(BenchmarkError, match="not doing the same work"):
        studies.compare_norms("mul", [1.0, 2.0], [1.0, 2.001])


def test_another_checkout_runs_its_own_code_and_sits_out_what_it_lacks(tmp_path):
    shutil.copytree(ROOT / "benchmarks", tmp_path / "benchmarks")
    (tmp_path / "tape").symlink_to(ROOT / "tape")
    for name, line in [
        ("workloads.py", "del WORKLOADS['online']"),
        ("contenders/with_tape.py", "VERSION = 'theirs'"),
    ]:
        with (tmp_path / "benchmarks" / name).open("a") as file:
            print(line, file=file)
    settings = Settings(rounds=1, seconds=0.01, threads=(1,), against=tmp_path)
    assert {lane.contender for lane in entrants(TINY["online"], settings)} == {"tape"}
    ours, theirs = race(entrants(TINY["compiled"], settings), settings)
    assert ours.version != theirs.version == "theirs" and theirs.peak_memory > 0


def test_another_checkout_runs_the_recipe_of_its_own_docs(tmp_path, monkeypatch):
    assert "--hidden" in recipe.options_of(ROOT)
    ours, theirs, text = tmp_path / "ours", tmp_path / "theirs", tmp_path / "text"
    text.write_text("tick tock\n" * 50)
    for root, length in (ours, "--steps 60"), (theirs, "--epochs 1"):
        with pytest.raises(BenchmarkError, match="gives no recipe"):
            recipe.options_of(root)
        (root / "docs").mkdir(parents=True)
        (root / "tape").symlink_to(ROOT / "tape")
        line = f"tape train tinyshakespeare.txt --out m --hidden 16 \\\n    {length}\n"
        (root / "docs/char-rnn.md").write_text(line)
    monkeypatch.setattr(recipe, "ROOT", ours)
    seconds, losses, ratio = recipe.run(Settings(threads=(1,), against=theirs), text, None)
    assert "other tape: `tape train TEXT --hidden 16 --epochs 1`" in seconds.what
    assert losses.values["tape"] < losses.values["other"]
    assert ratio.values["other"] == seconds.values["other"] / seconds.values["tape"]


def test_other_updates_fail_the_race():
    w = TINY["online"]
    lane = Lane(w, "tape", "fused, table", 1)
    race([lane], Settings(rounds=1, seconds=0.01))
    drifted = replace(lane, losses=[*lane.losses[:-1], lane.losses[-1] * 1.001])
    with pytest.raises(BenchmarkError, match=r"at step 4 .* not doing the same work"):
        compare_losses(lane, drifted)


def test_a_worker_that_dies_says_why():
    with Process("lost", 1) as process, pytest.raises(BenchmarkError, match="No module named"):
        process.ask("load", "nobody")


def test_projecting_the_table_is_credited_with_its_rows_alone():
    w = WORKLOADS["char-rnn"]
    per_token = 512 * 64 + 3 * 512 * 128 + 65 * 128
    assert flops(w, 2500, projects_table=False) == 6 * 2500 * per_token
    assert flops(w, 2500, projects_table=True) == 6 * (2500 * per_token - (2500 - 65) * 512 * 64)


def test_trees_are_numbered_leaves_first(tmp_path):
    line = "(3 (1 (2 a) (0 8\u00a01/2)) (4 a))"
    (tmp_path / "train.txt").write_bytes(f"\ufeff{line} \r\n\r\n".encode())
    forest, V = trees.load(replace(TINY["tree"], trees=str(tmp_path)))
    assert (forest[0], V) == (trees.Tree([0, 1, 0], [(0, 1), (3, 2)], [2, 0, 4, 1, 3]), 2)


@pytest.mark.parametrize(
    "line", ["text", "(2 (2 a))", "(2 (2 a) (2 b)", "(7 a)", "(2 a) (2 b)", "(2 (2 a) (2 b) (2 c))"]
)
def test_a_bad_tree_is_refused_by_line(tmp_path, line):
    (tmp_path / "train.txt").write_text(f"(2 fine)\n{line}\n")
    with pytest.raises(ValueError, match="line 2: expected a binary tree"):
        trees.load(replace(TINY["tree"], trees=str(tmp_path)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["onlin"], "no workload 'onlin'"),
        (["--peers", "theano"], "no peer 'theano'"),
        (["--rounds", "0"], "above 0"),
        (["--json", "no/such/folder.json"], "cannot write"),
        (["--trees", "no/such/folder"], "No such file"),
        (["ops", "--ops", "gleu"], "no op 'gleu'"),
        (["--ops", "gelu"], "is for the study ops"),
        (["ops", "--peers", "none"], "needs PyTorch"),
        (["--against", "no/such/folder"], "is no checkout"),
        (["recipe"], "needs --text"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments)
    assert message in capsys.readouterr().err
