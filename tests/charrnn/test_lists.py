"""Lists, tables and labels: what is read, how it is batched, and what the model then writes."""

import csv
import json
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tape import Graph, charrnn
from tape.charrnn.data import batches, items, tables
from tape.charrnn.data.items import Layout
from tape.charrnn.data.symbols import Symbols
from tape.charrnn.data.text import as_text
from tape.charrnn.network import CELLS
from tape.charrnn.training.trainer import Trainer

LETTERS = {"soft": "aeiñ", "hard": "ktxz"}
ROWS = [
    (label, "".join(rng.choice(list(letters), rng.integers(2, 6))))
    for rng in [np.random.default_rng(0)]
    for _ in range(150)
    for label, letters in LETTERS.items()
]
NAMES = [name for _, name in ROWS]
TABLE = "kind,name\n" + "".join(f"{label},{name}\n" for label, name in ROWS)
SMALL = "--hidden 16 --steps 24 --save-every 8 --dropout 0.2 --quiet"


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    path = tmp_path_factory.mktemp("labelled") / "m.safetensors"
    charrnn.train(TABLE, path, column="name", label_column="kind", hidden=32, steps=150, quiet=True)
    return path


@pytest.fixture
def files(folder):
    Path("names.txt").write_text("\n".join(NAMES), "utf-8")
    Path("names.csv").write_text(TABLE, "utf-8")


def as_items(text, column=None, label_column=None, no_header=False):
    return items.as_items(text, Layout(True, column, label_column, no_header))


def by_hand(model, item, label=None):
    """Each symbol's log-odds, from a plain run of the network on that item alone."""
    ids = [model.symbols.index(one) for one in item + "\n"]
    first = ids[-1] if label is None else len(model.symbols) + model.labels.index(label)
    g = Graph(record=False)
    logits, _ = model.network(g, np.array([first, *ids[:-1]])[:, None], model.network.zero_state(1))
    return g.log_softmax(logits).data[np.arange(len(ids)), 0, ids]


CLEAN = [("a, b", "x"), ('say "ñ"', "y"), ("two\u2028lines", "x"), ("007", "")]


@pytest.mark.parametrize(
    "content",
    [
        'text,tag\n"a, b",x\n"say ""ñ""",y\n"two\nlines",x\n007,\n',
        '\ufeffMy list;;\r\n\r\n Text ;n;TAG\r\na, b;1,5;x\r\n;;\r\n"say ""ñ""";2;y\r\n;3;z\r\n'
        '"two\r\nlines";4;x\r\n007',
        'sep=,\ntag, text\nx, "a, b"\ntag, text\ny, "say ""n\u0303"""\nx, "two\nlines"\n, 007,,\n',
        'text\ttag\na, b\tx\nsay "ñ"\ty\n"two\nlines"\tx\n007\n'.encode("utf-16"),
        '{"Text": "a, b", "tag": "x"}\n\n{"text": "say \\"n\\u0303\\"", "tag": "y"}\n{"tag": "z"}\n'
        '{"text": "two\\r\\nlines", "tag": "x"}\n{"text": "007", "tag": null}',
    ],
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(content, tmp_path):
    path = tmp_path / "table.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    found = as_items(charrnn.read_text(path), "text", "tag")
    assert list(zip(found.texts, found.labels, strict=True)) == CLEAN


def test_one_column_with_commas_and_tabs_with_stray_quotes():
    assert as_items(as_text("name\nLee, Ann\nBo\n"), "name").texts == ["Lee, Ann", "Bo"]
    assert as_items(as_text('n\tname\n1\t"Al" Jr\n2\t"Bo\n'), "name").texts == [
        '"Al" Jr',
        '"Bo',
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (",word\n0,the\n1,word\n2,of\n", "the|word|of"),
        (",word\n0,Word\n1,of\n", "Word|of"),
        (";;word\n0;a;the\n1;b;word\n", "the|word"),
        ("word,\nthe,1\nword,2\nof,3\n", "the|word|of"),
        ("word,\nthe,\nword,a note\nof,\nto,\n", "the|word|of|to"),
        ("id,word,\n1,the,\n2,word,a note\n", "the|word"),
        ("word,\nthe,\nword,x\nof,y\n", "the|word|of"),
        ("word,\nword,x\nof,y\n", "word|of"),
        ("word,\nthe\nword\na,b,c\n", "the|word|a,b,c"),
        ("word,\nhello, world\nof,\nto\nin\non\n", "hello, world|of|to|in|on"),
        ('"word",""\n"the","x"\n"of","y"\n', "the|of"),
        ("word\t\n1\tx\n2\ty\n", "1|2"),
        ("word\tn\n1\t2\t\n3\t4\t\n", "1|3"),
        ("word\nthe\nword\nof\n", "the|word|of"),
        ("word\nthe\nmy, word\nof\nto\n", "the|my, word|of|to"),
        ("Word\nword;n\nthe;2\n", "the"),
        ("Word,a list\nDate,today\n\nid,word,n\n1,the,2\n", "the"),
        ("My list\n\nword\nthe\n", "the"),
        ('"Best" words\nword,n\n"a, b",1\n', "a, b"),
        ('"Best words\nword,n\n"a, b",1\n', "a, b"),
        ('"Best" words\nword\tn\n"a ""b"""\t1\n', 'a "b"'),
        ('"Two\nlines",word\n1,the\n', "the"),
        ('word\n"Quoted" start\nplain, too\n', '"Quoted" start|plain, too'),
    ],
)
def test_the_header_is_told_from_titles_and_from_items(content, expected):
    assert as_items(as_text(content), "word").texts == expected.split("|")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("id,text\n1,the\n2,word\n3,of\n", "line 3 names.*line 1 above.*--no-header"),
        ("the\nword\nof\n", "line 2 names.*--no-header"),
        ("1,the,\n2,word,x\n3,of,y\n", "line 2 names.*--no-header"),
        ("1,the\n\n2,word\n\n3,of\n", "line 3 names.*--no-header"),
        ("1,the\n2,of\n\n3,word\n4,to\n", "line 4 names.*--no-header"),
        ("the\nof\n\nword\nto\n", "line 4 names.*--no-header"),
        ("the\nword, my\nto\n", "line 2 names.*--no-header"),
        ("Word,,\nid,word,n\n1,the,2\n", "lines 1 and 2 both name the column"),
        ("Word,,\n,,\nid,word,n\n1,the,2\n2,word,3\n", "lines 1 and 3 both name the column"),
        ("word,\n\nthe,\nword,x\n", "lines 1 and 4 both name the column"),
        ("the\n\nword\n\nof\n", "line 3 names.*--no-header"),
        ("id,word\n1,Lee, Ann\n2,Li, Bo\n", "line 2: there are more cells"),
        ("word\tn\nann\t3\tx\nbo\t4\ty\n", "line 2: there are more cells.*row names"),
        ("1,the\n2,of\n", "no column 'word'.*--no-header"),
        ('word\tn\n"Hello\t1\nmiddle\t2\nis 5"\t3\n', "line 2: quotes join several lines"),
        ('word\tn\tm\n"Hello\t1\nis 5"\t3\n', "line 2: quotes join several lines"),
        ('word\t"n\nthe\t5"\nof\t3\n', "line 1: quotes join several lines"),
        ('word\nthe\n"Hello\nis 5"\n', "line 3: quotes join several lines"),
    ],
)
def test_a_table_that_might_lose_rows_is_refused(content, words):
    with pytest.raises(ValueError, match=words):
        as_items(as_text(content), "word")


@pytest.mark.parametrize(
    "content",
    [
        '"a, b",x\n"say ""ñ""",y\n"two\nlines",x\n007,\n',
        '\r\na, b;x\r\n;\r\n"say ""ñ""";y\r\n"two\r\nlines";x\r\n007',
        'a, b\tx\nsay "ñ"\ty\n"two\nlines"\tx\n007\n',
    ],
)
def test_a_table_with_no_header_keeps_every_row(content):
    found = as_items(as_text(content), 1, "2", no_header=True)
    assert list(zip(found.texts, found.labels, strict=True)) == CLEAN


def test_a_number_is_a_place_with_no_header_and_else_a_name_that_is_no_place():
    def read(content, column, no_header):
        return as_items(as_text(content), column, no_header=no_header).texts

    assert read("1\nLee, Ann\n1\n", 1, True) == ["1", "Lee, Ann", "1"]
    assert read("1,a\n1,a\n", 2, True) == ["a", "a"]
    assert read("0,2024\na,b\n", 0, False) + read("0,2024\na,b\n", 2024, False) == ["a", "b"]


@pytest.mark.parametrize("delimiter", ",\t")
def test_a_cell_may_be_of_any_length(delimiter):
    limit = csv.field_size_limit()
    text = as_text(f'name,body\n"a""n","{"x" * 200_000}"\nbo,y\n'.replace(",", delimiter))
    assert as_items(text, "name").texts == ['a"n', "bo"]
    assert as_items(text, "body").texts == ["x" * 200_000, "y"]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("delimiter", " \t,;")
def test_the_header_of_rs_write_table_is_one_cell_short(delimiter):
    content = '"text"|"tag"|"n"\n"1"|"a, b"|"x"|3\n"two"|"say \\"ñ\\""|"y"|NA\n'
    found = as_items(as_text(content.replace("|", delimiter)), "text", "tag")
    assert list(zip(found.texts, found.labels, strict=True)) == CLEAN[:2]
    vector = as_text(f'"x"\n"1"{delimiter}"a b"\n"2"{delimiter}"c"\n')
    assert as_items(vector, "x").texts == ["a b", "c"]


def test_rs_rows_may_be_numbered_without_quotes_among_tabs():
    assert as_items(as_text("name\tn\n1\tann\t3\n2\tbo\t4\n"), "name").texts == ["ann", "bo"]


def test_the_long_names_in_an_error_can_be_pasted(run, refused):
    question = "What is the name that you gave your first pet,\n and\u00a0why did you choose it?"
    Path("t.csv").write_text(f'id,"{question}"\n1,rex\n2,tom\n', "utf-8")
    name = refused("train t.csv --out m --column pet").split("'")[-2]
    assert "2 items" in run("train t.csv --out m --steps 1 --hidden 4 --column", name).err
    assert tables.listed(["x" * 501]).endswith("x'...")


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        ("\n```\nann\nbo\n```\n", "--lines", "line 2: ``` is a code fence"),
        ("Here they are:\n```text\nann\n```", "--lines", "line 4: ``` is a code fence"),
        ('```json\n{"a": "x"}\n```\n', "--column a", "line 1: ```json is a code fence"),
        ("```csv\na,b\nx,y\n```\n", "--column a", "line 1: ```csv is a code fence"),
        ('# a note\n{"a": "x"}\n', "--column a", "line 1: this is not one JSON object"),
    ],
)
def test_what_is_pasted_around_the_data_is_named_by_its_line(refused, content, options, words):
    Path("t.txt").write_text(content)
    assert words in refused(f"train t.txt --out m {options}")


def test_a_fence_within_a_cell_is_text():
    assert as_items(as_text('a,b\n"see\n```\nx\n```",1\n'), "a").texts[0].count("```") == 2


def test_thousands_of_labels_train_and_can_be_asked_for():
    table = "name,who\n" + "".join(f"ab,Author {i}\n" for i in range(20_000))
    model = charrnn.train(table, column="name", label_column="who", hidden=4, steps=2, quiet=True)
    assert len(model.labels) == 20_000
    odds = np.exp(by_hand(model, "b", "Author 19999")[0] - by_hand(model, "a", "Author 19999")[0])
    chances = model.probabilities(label="author 19999")
    assert chances["b"] / chances["a"] == pytest.approx(odds, rel=1e-4)


def test_each_file_has_its_own_header(tmp_path):
    (tmp_path / "a.csv").write_text("name,n\nann,1")
    (tmp_path / "b.csv").write_text("n;name\n2;bo\n")
    assert as_items(charrnn.read_text(tmp_path), "name").texts == ["ann", "bo"]


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        (
            "A title\nname;age\nann;3\n",
            "--column nom",
            "no column 'nom'; its columns are 'name', 'age'",
        ),
        ("a,b\n1,2\n", "--column a --label-column c", "no column 'c'; its columns are 'a', 'b'"),
        ('{"a": "x", "b": 1}', "--column c", "no column 'c'; its columns are 'a', 'b'"),
        ("a,A ,a\n1,2,3\n", "--column a", "2 columns called 'a'"),
        ('a,b\n1,2\n"3,4\n5,6\n', "--column a", "line 3: a quote is left open"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "--column a", "line 3: there are more cells"),
        ('{"a": "x"}\n[1]\n', "--column a", "line 2: this is not one JSON object"),
        ("a,b\n,2\n", "--column a", "no items in the column 'a'"),
        ("a,b\nx," + "y" * 201, "--column a --label-column b", "up to 200 characters"),
        (
            "a,b\n" + "".join(f"x,{i}\n" for i in range(100_001)),
            "--column a --label-column b",
            "line 100002: there may be 100,000",
        ),
        ("a\nb\n", "--label-column a", "needs --column"),
        ("a\nb\n", "--lines --seq-length 5", "--seq-length cannot go with a list"),
        (",name\n0,ann\n", "--column nme", "its columns are 'name'"),
        ("Report\nid,name,\n1,ann,x\n", "--column nme", "its columns are 'id', 'name'"),
        ('a\n"b, c"\n"d\ne\n', "--column a", "line 3: a quote is left open"),
        ('[\n {"a": "x"}\n]', "--column a", "save it as JSON Lines"),
        ("", "--column a", "no header row"),
        ("1,ann\n2,bo\n", "--column 1", "--no-header"),
        ("ann,3\nbo,1\ncy,2\n", "--column 1", "--no-header"),
        ("ann,3\nbo,4\n", "--column 1", "--no-header"),
        ("ann,3\n", "--no-header", "needs --column"),
        ("ann,3\n", "--no-header --column 0", "numbered from 1 to 2"),
        ("ann,3\n", "--no-header --column 1 --label-column age", "numbered from 1 to 2"),
        ("a,1\nb,2\nc,d,3\n", "--no-header --column 1", "line 3: there are more cells"),
        ("ann;1,5\nbo;2,5\n", "--no-header --column 1", "commas or by semicolons"),
        ('{"a": "x"}\n', "--no-header --column 1", "drop --no-header"),
        ('"a\t1\nb"\t2\nc\t3\n', "--no-header --column 1", "line 1: quotes join"),
        ("a\nb\nc,x\n", "--no-header --column 1", "line 3: there are more cells"),
        ("", "--no-header --column 1", "no items"),
    ],
    ids=range(29),
)
def test_a_bad_table_is_refused_with_the_cause(refused, content, options, words):
    Path("t.csv").write_text(content)
    assert words in refused(f"train t.csv --out m {options}")
    assert not Path("m").exists()


def test_each_epoch_takes_each_item_once_and_none_that_is_held_out():
    texts = [*NAMES, "a" * 300]
    listed = as_items(as_text("\n".join(texts)))
    symbols = Symbols(listed.vocabulary, (), (), "\n")
    kept, held_out = batches.split(listed, 0.2, 3)
    training, held = kept.texts, held_out.texts
    assert not set(training) & set(held) and len(set(held)) == round(0.2 * len(set(texts)))
    data, seen, cells = batches.Listed(kept, symbols), [], 0
    for step in range(len(training)):
        for part in data.training(step, 7, 0, 3, np.random.default_rng(0), slice(7)):
            assert (part.inputs[0] == 0).all() and (part.inputs[1:] == part.targets[:-1]).all()
            columns = zip(part.targets.T, part.lengths, strict=True)
            seen += ["".join(symbols.texts[i] for i in ids[: n - 1]) for ids, n in columns]
            cells += part.inputs.size
    assert Counter(seen) == Counter(training * 7) and seen[:7] != training[:7]
    assert cells < 1.4 * sum(len(one) + 1 for one in seen)


@pytest.mark.parametrize("cell", ["lstm", "mingru", "slstm"])
def test_the_validation_loss_and_each_score_are_those_of_items_read_alone(cell):
    texts = [*NAMES, "kaz" * 20]
    model = charrnn.train(
        "\n".join(texts),
        lines=True,
        cell=cell,
        layers=2,
        hidden=8,
        steps=9,
        dropout=0.1,
        quiet=True,
    )
    held = batches.split(as_items(as_text("\n".join(texts))), 0.1, 0)[1].texts
    expected = -np.concatenate([by_hand(model, one) for one in held]).mean()
    assert model.info()["val_loss"] == pytest.approx(expected, rel=1e-5)
    assert model.score("\n".join(held)).loss == pytest.approx(expected, rel=1e-5)
    for one in model.score("\n".join(texts[-9:]), each=True):
        assert one["loss"] == pytest.approx(-by_hand(model, one["text"]).mean(), rel=1e-5)


def test_a_run_on_a_list_says_what_share_is_new_and_a_text_gets_a_hint(run, files):
    result = run("train names.txt --lines --out m --hidden 16 --steps 60")
    assert "300 items" in result.err and "% of 1,000 samples are new" in result.err.splitlines()[-2]
    assert "hint" not in result.err and len(result.out.splitlines()) == 10
    Path("table.txt").write_text(TABLE, "utf-8")
    for name, flag in (
        ("names.txt", "--lines"),
        ("names.csv", "--column"),
        ("table.txt", "--column"),
    ):
        err = run(f"train {name} --out m --force --steps 1").err
        assert err.count(flag) == err.count("hint") == 1
    assert items.hint(charrnn.read_text()) is None


def test_a_label_sets_the_style_and_no_label_mixes_them(run, refused, labelled, files):
    def styles(*more):
        lines = run("sample --seed 0 --temperature 0.5", labelled, *more).out.splitlines()
        assert len(lines) == 20 and all(lines)
        return {label for label, letters in LETTERS.items() for one in lines if one[0] in letters}

    assert (styles("--label", "soft"), styles("--label", "HARD")) == ({"soft"}, {"hard"})
    assert styles() == set(LETTERS)
    assert "its labels are 'hard', 'soft'" in refused("sample --label sweet", labelled)
    plain, told = (
        json.loads(run(f"score {labelled} names.csv --json {more}").out)["loss"]
        for more in ("", "--label-column kind")
    )
    model = charrnn.load(labelled)
    expected = -np.concatenate([by_hand(model, name, label) for label, name in ROWS]).mean()
    assert told == pytest.approx(expected, rel=1e-5) and told < plain - 0.05


def test_score_each_ranks_items(run, labelled):
    Path("new.txt").write_text("kazi\n\naie\n")
    lines = run("score --each", labelled, "new.txt").out.splitlines()
    assert [line.split("\t")[1] for line in lines] == ["aie", "kazi"]
    records = map(json.loads, run("score --each --json", labelled, "new.txt").out.splitlines())
    assert [(one["text"], f"{one['loss']:.4f}") for one in records] == [
        tuple(line.split("\t")[::-1]) for line in lines[::-1]
    ]


@pytest.mark.parametrize("name", ["names.txt", "names.csv"])
def test_unlike_leaves_items_out_or_says_that_it_cannot(run, refused, labelled, files, name):
    usual, new = (
        set(run(f"sample {labelled} --count 60 --seed 1 --prime a {more}").out.split())
        for more in ("", f"--unlike {name}")
    )
    assert usual & set(NAMES) and not new & set(NAMES) and all(one[0] == "a" for one in new)
    Path("best.txt").write_bytes(run(f"sample {labelled} --temperature 0").data)
    assert "cannot find new" in refused(f"sample {labelled} --temperature 0 --unlike best.txt")


@pytest.mark.parametrize(
    "content",
    [
        TABLE.replace(",", "\t"),
        "Names\n" + TABLE,
        "Name\n" + "".join(f'"{name}"\n' for name in NAMES),
        "".join(json.dumps({"name": name}) + "\n" for name in NAMES),
    ],
    ids=["tabs", "title", "one column", "json"],
)
def test_the_models_column_is_used_whatever_the_suffix(run, labelled, files, content):
    Path("sheet.txt").write_text(content, "utf-8")
    for line in f"sample {labelled} --seed 1 --prime a --unlike", f"score {labelled}":
        assert run(line, "sheet.txt") == run(line, "names.txt")
    assert "300 items" in run(f"train sheet.txt --init-from {labelled} --out m --steps 1").err


def test_a_list_that_holds_the_columns_name_is_still_a_list():
    def read(content):
        return items.for_model(as_text(content), Layout(), learnt=Layout(True, "name")).texts

    for content in "ann\n\nname\nbo\n", "ann\nmy, name\nbo\ncy\n", "Lee, Ann\nLi, Bo\n":
        assert read(content) == [line for line in content.splitlines() if line]
    with pytest.raises(ValueError, match=r"has no items$"):
        read("")


@pytest.mark.parametrize("name", ["names.csv", "sheet.txt"])
def test_a_table_is_read_by_a_column_or_as_lines_only_when_asked(run, refused, files, name):
    Path("sheet.txt").write_text(TABLE.replace(",", "\t"), "utf-8")
    Path("bare.csv").write_text(TABLE.partition("\n")[2], "utf-8")
    assert "--column NAME" in run(f"train {name} --lines --out m --hidden 8 --steps 1").err
    tune = "train --init-from m --out new --force --steps 1 --quiet"
    for line in "sample m --length 1 --seed 0 --unlike", "score m", tune:
        assert f"{name} looks like a table: pass --column" in refused(line, name)
        assert run(line, name, "--lines").status == 0
        assert (expected := run(line, "names.txt")).status == 0
        assert run(line, name, "--column", "name") == expected
        assert run(line, "bare.csv", "--no-header", "--column", 2) == expected
    assert "--unlike" in refused("sample m --column name")


def test_unlike_leaves_out_the_cells_of_the_column_that_is_named(labelled):
    model = charrnn.load(labelled)
    best, second = model.sample(beam=20, count=2)
    assert model.sample(beam=20, unlike=f"n,taken\n1,{best}\n", column="taken") == second
    assert model.sample(beam=20, unlike=f"1,{best}\n", column=2, no_header=True) == second


def test_a_run_on_a_table_that_is_now_refused_still_resumes(folder, monkeypatch):
    table = "the\nword\nof\nto\n"
    with monkeypatch.context() as patch:
        patch.setattr(tables, "_require_header", lambda *_: None)
        charrnn.train(table, "m", column="word", hidden=8, steps=1, quiet=True)
    assert charrnn.train(table, "m", resume=True, steps=2, quiet=True).info()["step"] == 2


def test_a_run_that_took_a_later_row_for_the_header_still_resumes(folder):
    charrnn.train("id,word\n1,the\n2,of\n", "m", column="word", hidden=8, steps=1, quiet=True)
    table = "Word,\nid,word\n1,the\n2,of\n"
    assert charrnn.train(table, "m", resume=True, steps=2, quiet=True).info()["step"] == 2


def test_an_item_is_not_cut_unless_a_length_is_given():
    model = charrnn.train("aaaa\n" * 9, lines=True, hidden=8, steps=1, quiet=True)
    model.network.read_out.bias.data[model.vocabulary.index("\n")] = -100
    assert (len(model.sample()), len(model.sample(length=500))) == (items.LONG, 500)


def test_a_wide_beam_finds_the_likeliest_items(labelled):
    model = charrnn.load(labelled)
    every = [a + b + c for a in "aeiñ" for b in ["", *"aeiñ"] for c in ["", *"aeiñ"]]
    best = sorted(set(every), key=lambda one: -by_hand(model, one, "soft").sum())[:3]
    assert model.sample(beam=100, count=3, label="soft") == best
    assert model.sample(beam=100, label="soft", unlike=best[0]) == best[1]


def test_a_line_break_in_a_cell_comes_back(run):
    Path("t.csv").write_text("verse\n" + '"up\ndown"\n' * 30)
    run("train t.csv --column verse --out m --hidden 16 --steps 60 --quiet")
    assert charrnn.load("m").sample("up\nd", temperature=0) == "up\ndown"
    assert run("sample m --temperature 0 --count 2").out == "up\\ndown\n" * 2


@pytest.mark.parametrize(
    "source",
    [
        "names.txt --lines",
        "names.csv --column name --label-column kind --words 9",
        "names.csv --no-header --column 2 --label-column 1",
        "words.txt --words 5",
    ],
)
def test_resuming_ends_in_the_same_bytes(run, files, monkeypatch, source):
    run(f"train {source} --out whole {SMALL}")
    real = Trainer.step

    def step(trainer, signals):
        if trainer.progress.step == 11:
            signal.raise_signal(signal.SIGINT)
        return real(trainer, signals)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", step)
        assert run(f"train {source} --out parts {SMALL}").status == 130
    assert run(f"train {source.split()[0]} --out parts --resume --quiet").status == 0
    assert Path("whole").read_bytes() == Path("parts").read_bytes()


def test_fine_tuning_keeps_the_rows_of_old_characters_words_and_labels(run, files):
    run(f"train names.csv --column name --label-column kind --words 9 --out old {SMALL}")
    Path("more.csv").write_text("name,kind\n" + "Qa,odd\nka,soft\n" * 9)
    options = "--label-column kind --extend-vocab --steps 1 --lr 1e-9"
    assert run(f"train more.csv --init-from old --out new {options}").status == 0
    old, new = charrnn.load("old"), charrnn.load("new")
    assert (new.labels, new.lines) == (["hard", "soft", "odd"], True)
    before, after = (m.probabilities("ktxzk", label="soft") for m in (old, new))
    scale = 1 - after.pop("Q")
    assert {key: p / scale for key, p in after.items()} == pytest.approx(before, rel=1e-3)


@pytest.mark.parametrize("cell", CELLS)
def test_every_cell_learns_a_list(cell):
    model = charrnn.train(
        "abc\nxy\n" * 20,
        lines=True,
        cell=cell,
        hidden=12,
        steps=60,
        lr=0.03,
        val_fraction=0,
        quiet=True,
    )
    assert sorted(model.sample(beam=4, count=2)) == ["abc", "xy"]
