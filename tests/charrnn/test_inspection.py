"""`tape inspect` as a command and a method. test_inspection_page.py holds what its page shows."""

import base64
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from tape import charrnn
from tape.charrnn.inspection import packing


def facts(path):
    return json.loads(re.search(r'json">(.*?)</script>', Path(path).read_text("utf-8"))[1])


def symbols(path):
    found = facts(path)
    return [found["symbols"][str(i)] for i in np.frombuffer(base64.b64decode(found["ids"]), "<u4")]


def test_the_command_writes_the_page_that_the_method_does(run, trained, folder):
    assert run("inspect", trained, folder / "words.txt", "--out=a.html", "--reach=5") == (
        0,
        b"",
        "",
    )
    model = charrnn.load(trained)
    before = model.network.state_dict()
    model.inspect(Path("words.txt"), "b.html", reach=5)
    page = Path("a.html").read_text("utf-8")
    assert page == Path("b.html").read_text("utf-8") and "default-src 'none'" in page
    assert not any(mark in page for mark in ("unsafe-", "://", " src=", " href=", str(folder)))
    for name, weight in model.network.named_parameters().items():
        assert (
            weight.requires_grad and not weight.grad.any() and (weight.data == before[name]).all()
        )


def test_only_force_overwrites_and_never_the_model_or_the_text(run, refused, trained, folder):
    shutil.copy(trained, "model.html")
    Path("pages").mkdir()
    Path("pages/text.html").write_text("hello\n")
    os.link("pages/text.html", "link.html")
    Path("old.html").write_text("mine")
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    assert "--force" in refused("inspect model.html words.txt --out old.html")
    assert "model file" in refused("inspect model.html words.txt --out ./model.html --force")
    for text in ("pages/text.html", "pages", "words.txt link.html"):
        assert "holds the text" in refused(f"inspect model.html {text} --out link.html --force")
    assert "must end in .html" in refused("inspect model.html pages --out words.txt --force")
    assert "no folder" in refused("inspect model.html words.txt --out none/page.html")
    assert before == {path: path.read_bytes() for path in folder.rglob("*.*")}
    assert run("inspect model.html pages --out old.html --force").status == 0
    assert "".join(symbols("old.html")[1:]) == "hello\n"


def test_bad_input_is_named_and_leaves_no_page(refused, trained, folder):
    Path("empty.txt").touch()
    Path("odd.txt").write_text("ZZ")
    assert "empty" in refused("inspect --out a.html", trained, "empty.txt")
    assert "--unknown skip" in refused("inspect --out a.html", trained, "odd.txt")
    assert "--reach" in refused("inspect --out a.html --reach 0", trained, "words.txt")
    assert "no label" in refused("inspect --out a.html --label x", trained, "words.txt")
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="knows no character"):
        charrnn.load(trained).inspect("ZZ", "a.html", unknown="skip")
    with pytest.raises(ValueError, match="read_text"):
        charrnn.load(trained).inspect("words.txt", "a.html")
    assert not Path("a.html").exists()


def test_an_overflow_is_an_error(words, folder):
    model = charrnn.train(words, cell="indrnn", hidden=4, steps=1, quiet=True)
    weights = model.network.state_dict()
    weights["layers.0.weight_hh"][:], weights["layers.0.bias"][:] = 50, 10
    model.network.load_state_dict(weights)
    with pytest.raises(FloatingPointError, match="overflows"):
        model.inspect(words, "a.html")


def test_a_long_text_is_cut_between_words_and_what_follows_may_be_unknown(words, folder):
    model = charrnn.train(words, words=8, hidden=4, steps=1, quiet=True)
    model.inspect("hello " * 400 + "Z", "a.html", reach=2)
    assert symbols("a.html")[1:] == ["hello", " "] * 333


def test_a_long_list_is_cut_between_items(trained, folder):
    charrnn.load(trained).inspect("hello\n" * 400 + "Z\n", "a.html", lines=True)
    assert symbols("a.html") == [charrnn.load(trained).start, *"hello\n"] * 333
    assert facts("a.html")["reach"] == 6


def test_an_item_that_is_longer_than_a_page_is_cut(trained, folder):
    charrnn.load(trained).inspect("hello" * 500 + "\ntape\n", "a.html", lines=True, reach=2)
    assert symbols("a.html")[1:] == [*"hello"] * 400


def test_a_folder_is_read_as_by_score(run, trained, folder):
    Path("a.md").write_text("tape\n")
    Path("b.md").write_bytes(b"\x89PNG\0\xff")
    assert "skipped" in run("inspect --out a.html --include *.md", trained, ".").err
    assert symbols("a.html")[1:] == [*"tape\n"]


def test_a_large_models_page_stays_under_10_mb(words, folder):
    model = charrnn.train(words, layers=8, hidden=200, steps=1, batch_size=1, quiet=True)
    model.inspect(words * 2, "a.html", reach=1)
    assert 9_800_000 < Path("a.html").stat().st_size < 10_000_000
    assert facts("a.html")["squeezed"] and facts("a.html")["units"]["bits"] == 4


def test_the_sizes_that_the_docs_give():
    assert packing.plan(9_890_000, 2001, units=2 * 5 * 512, reach=100, expected=6) == (2001, 5)
    assert 1750 < packing.plan(9_890_000, 2001, units=3 * 5 * 512, reach=100, expected=6)[0] < 1850


def test_a_model_too_large_for_any_page_is_refused():
    with pytest.raises(ValueError, match="cannot hold"):
        packing.plan(9_900_000, 2001, units=1_000_000, reach=100, expected=6)
