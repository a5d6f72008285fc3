"""The page of `tape inspect` in headless Chromium, against numbers from `reference.py`."""

import json
import os
import re

import numpy as np
import pytest

from tape import charrnn
from tape.charrnn import inspection
from tape.charrnn.network import CELLS
from tests.charrnn import reference
from tests.charrnn.chromium import CHROMIUM, Browser

pytestmark = pytest.mark.skipif(not CHROMIUM or os.name != "posix", reason="needs Chromium")

TEXT = "hello tape 日本\nreel 🙂 año\nspool"
MARKED = "say \"so on\" (a [b] c) it's 'x y' ok\n“hi” a.b\n"
HOSTILE = ["</script><b>x</b>", "<!--<script>", "שלום 🙂", "<img src=x>"]


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("chromium"))
    yield browser
    browser.close()


@pytest.fixture
def visit(chromium, tmp_path):
    """Open a page. It must raise nothing, break no policy, and ask for no other file."""

    def visit(model, text, size=(), **options):
        model.inspect(text, path := tmp_path / "page.html", force=True, **options)
        chromium.call("Input.dispatchMouseEvent", type="mouseMoved", x=0, y=0)
        chromium.open(path.read_text("utf-8"), *size)
        chromium.wait("true")
        return chromium

    yield visit
    assert chromium.reported("Runtime.exceptionThrown", "Log.entryAdded") == []
    assert len(chromium.reported("Network.requestWillBeSent")) == 1


def train(text, **settings):
    return charrnn.train(
        text, **{"hidden": 12, "steps": 40, "val_fraction": 0} | settings, quiet=True
    )


@pytest.fixture(scope="module")
def plain(trained):
    return charrnn.load(trained)


@pytest.fixture(scope="module")
def marked():
    return train(MARKED * 30, layers=2)


@pytest.fixture(scope="module")
def table():
    items = ["the theme", "then\nthere", *HOSTILE]
    rows = [{"text": item, "kind": HOSTILE[i % 4] if i else ""} for i, item in enumerate(items)]
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture(scope="module")
def labelled(table):
    return train(table * 10, column="text", label_column="kind", words=20)


def ids_of(model, symbols, label=None):
    first = len(model.symbols) + model.labels.index(label) if label else None
    return [first or model.symbols.index(model.start), *map(model.symbols.index, symbols)]


def place(line, index):
    return f".line:nth-child({line}) > :nth-child({index})"


def figures(tab, selector):
    return [float(re.sub("[^-.0-9]", "", x.replace("−", "-"))) for x in tab.texts(selector)]


def strengths(tab):
    """How opaque the colour behind each place is."""
    colours = tab.value("spans.map((span) => getComputedStyle(span).backgroundColor)")
    return np.array([float([*re.findall(r"[\d.]+", colour), 1][3]) for colour in colours])


def fill(tab, **values):
    for name, value in values.items():
        tab.value(f"""
            byId("{name}").value = {json.dumps(value)};
            for (const kind of ["input", "change"]) byId("{name}").dispatchEvent(new Event(kind));
        """)


def assert_prediction(tab, at, model, ids, reach=100):
    odds, shares = reference.prediction(model.network, ids, reach)
    assert tab.value(f"sharesAt({at})") == pytest.approx(shares, rel=3e-3, abs=1e-7)
    assert tab.value(f"chanceAt({at})") == pytest.approx(odds[ids[-1]], rel=1e-3)


def assert_units(tab, model, ids, levels=256):
    found = np.array(tab.value("Array.from({ length: UNITS }, (_, unit) => valuesOf(unit))"))
    kinds, layers = tab.texts("#kind option"), reference.units(model.network, ids)
    assert sorted(kinds) == sorted(layers[0])
    expected = np.concatenate([layer[kind].T for layer in layers for kind in kinds])
    half_step = np.ptp(expected, axis=1, keepdims=True) / (levels - 1) / 2
    assert (abs(found - expected) <= half_step + 1e-4 * (1 + abs(expected))).all()


@pytest.mark.parametrize("cell", CELLS)
def test_every_cells_gradients_states_and_gates_are_those_of_the_plain_tape(visit, words, cell):
    model = train(words, cell=cell, layers=2, hidden=6, embedding=5, steps=8, seq_length=8)
    tab, ids = visit(model, TEXT, reach=12), ids_of(model, TEXT)
    for at in (1, 5, 12, 13, len(TEXT)):
        assert_prediction(tab, at, model, ids[: at + 1], reach=12)
    assert_units(tab, model, ids)


def test_a_click_shows_what_was_expected_and_what_that_rests_on(visit, plain):
    tab, ids = visit(plain, TEXT, reach=15), ids_of(plain, TEXT)
    tab.click(place(2, 4))
    at = TEXT.index("reel") + 4
    odds, shares = reference.prediction(plain.network, ids[: at + 1], 15)
    assert tab.texts("#chosen mark") == ["l"] and tab.texts(".came .symbol") == ["l came"]
    assert figures(tab, "#expected .figure") == pytest.approx(-np.sort(-100 * odds)[:6], abs=0.11)
    order = np.argsort(-shares)[:5]
    assert figures(tab, "#sources small") == list(order + 1)
    assert figures(tab, "#sources .figure") == pytest.approx(100 * shares[order], abs=0.11)
    expected = np.zeros(len(ids))
    expected[at - 15 : at], expected[at] = np.sqrt(shares / shares.max())[::-1], 1
    assert strengths(tab) == pytest.approx(expected, abs=0.011)
    assert tab.texts("#horizon")[0].startswith("Followed 15 back")
    assert "followed back 15 characters at most" in tab.texts("details")[0]

    tab.point(place(1, 3))  # pointing only looks
    tab.wait("state.hovered === 2")
    assert tab.texts("#horizon") == ["The gradient is followed back to the start."]
    tab.point("h1")
    tab.wait("state.hovered === null")
    assert tab.texts("#chosen mark") == ["l"]


def test_a_prediction_that_is_certain_to_rounding_still_has_its_shares(visit, trained):
    model = charrnn.load(trained)
    model.network.read_out.weight.data *= 4
    ids = ids_of(model, "hello")
    assert 1e-13 < 1 - reference.prediction(model.network, ids)[0][ids[-1]] < 1e-7
    assert_prediction(visit(model, "hello"), 5, model, ids)


def test_surprise_is_that_of_score_and_a_rare_symbol_is_listed_with_the_expected(visit, plain):
    text = "hello wor🙂d\n"
    tab, ids = visit(plain, text), ids_of(plain, text)
    odds = [plain.probabilities(text[:i]) for i in range(len(text))]
    bits = -np.log2([one[character] for one, character in zip(odds, text, strict=True)])
    tab.click("[value=surprise]")
    assert strengths(tab) == pytest.approx([0, *np.minimum(bits / 8, 1)], abs=0.011)
    assert f"loss {plain.score(text).loss:.3f} nats" in tab.texts("#about")[0]
    tab.click("#surprises button")
    worst = int(bits.argmax())
    rank = sum(p > odds[worst][text[worst]] for p in odds[worst].values()) + 1
    assert rank > 6 and tab.texts(".came bdi") == [text[worst]]
    assert tab.texts("#verdict") == [f"Choice no. {rank} came. Surprise: {bits.max():.1f} bits."]
    assert_prediction(tab, worst + 1, plain, ids[: worst + 2])


@pytest.mark.parametrize(
    ("feature", "pattern", "expected"),
    [
        ("quotes", "", "00001111110000000000000000011110000011100000"),
        ("brackets", "", "00000000000011122111000000000000000000000000"),
        ("word", "", "123001201200010010010012010010100120012001010"),
        ("line", "", [*range(1, 36), 0, *range(1, 9), 0]),
        ("pattern", "a.", "0" * 41 + "110"),
        ("regular", r"^\w+", "111"),
    ],
)
def test_the_units_that_follow_a_feature_are_found(visit, marked, feature, pattern, expected):
    tab = visit(marked, MARKED * 2)
    tab.click("[value=units]")
    fill(tab, feature="pattern" if pattern else feature, pattern=pattern)
    if feature == "regular":
        tab.click("#regular")
    values = [*map(int, expected), *[0] * (len(MARKED) - len(expected))] * 2
    assert tab.value("state.feature.values") == [0, *values]
    correlations = {
        f"layer {depth}, {kind} {index}": np.corrcoef(unit[1:], values)[0, 1]
        for depth, layer in enumerate(
            reference.units(marked.network, ids_of(marked, MARKED * 2)), 1
        )
        for kind, units in layer.items()
        for index, unit in enumerate(units.T)
    }
    names = tab.value("[...byId('followers').children].map((x) => x.firstChild.firstChild.data)")
    listed = [correlations[name] for name in names]
    assert figures(tab, "#followers .figure") == pytest.approx(listed, abs=0.011)
    best = sorted(map(abs, correlations.values()))[:-6:-1]
    assert np.abs(listed) == pytest.approx(best, abs=0.005)
    assert names[0] in tab.texts("#caption")[0]


def test_any_unit_can_be_picked_and_bad_input_changes_nothing(visit, marked):
    tab = visit(marked, MARKED)
    tab.click("[value=units]")
    fill(tab, layer=1, kind=tab.texts("#kind option").index("forget gate"), index=7)
    expected = reference.units(marked.network, ids_of(marked, MARKED))[1]["forget gate"][:, 7]
    tab.click(place(1, 4))
    assert figures(tab, "#value b") == pytest.approx([expected[3]], abs=0.003)
    for index in (12, -1, 1.5, ""):
        fill(tab, index=index)
    fill(tab, feature="pattern", pattern="(zz")
    assert tab.texts("#remark") == ["The text has none."]
    tab.click("#regular")
    assert "Invalid regular expression" in tab.texts("#remark")[0]
    assert strengths(tab) == pytest.approx(expected, abs=0.011)


def test_items_start_afresh_from_their_labels_and_words_are_symbols(visit, labelled, table):
    tab = visit(labelled, table, label_column="kind")
    first = ids_of(labelled, ["the", " ", "theme", "\n"])
    second = ids_of(labelled, ["then", "\u2028", "there", "\n"], HOSTILE[1])
    assert tab.value("[...ids]")[:10] == first + second
    for at in range(1, 5):
        assert_prediction(tab, at, labelled, first[: at + 1])
        assert_prediction(tab, 5 + at, labelled, second[: at + 1])
    about, loss = tab.texts("#about")[0], labelled.score(table, label_column="kind").loss
    assert "6 items" in about and f"loss {loss:.3f} nats" in about
    tab.click(place(2, 2))
    assert tab.texts("#sources .keycap") == [HOSTILE[1]]
    assert figures(tab, "#sources .figure") == [100]


def test_a_label_can_be_given_for_plain_lines(visit, labelled):
    tab = visit(labelled, "the\nthen\n", lines=True, label=HOSTILE[2])
    assert_prediction(tab, 5, labelled, ids_of(labelled, ["then", "\n"], HOSTILE[2]))


def test_texts_labels_and_names_stay_text(visit, labelled, table, tmp_path):
    (path := tmp_path / "<b>&amp;.jsonl").write_text(table)
    tab = visit(labelled, path, label_column="kind")
    assert tab.texts(".line")[3:] == [f"{HOSTILE[(i + 2) % 4]}{HOSTILE[i]}∎" for i in range(4)]
    assert tab.texts("#about bdi") == [path.name]
    tab.value("places.forEach(choose)")
    assert tab.value("document.querySelectorAll('script, img, #text b, #about b').length") == 2
    assert tab.value("getComputedStyle(byId('text').children[5]).direction") == "rtl"


def test_bytes_are_shown_as_the_characters_that_they_spell(visit):
    data = "añ 日🙂\x1b".encode() + b"\xff\xe6z\n"
    model = train(data * 30)
    tab = visit(model, data)
    assert tab.texts(".line") == ["▸añ· 日··🙂···▯\ufffd\ufffdz↵"]
    assert_prediction(tab, 7, model, ids_of(model, data[:7].decode("latin-1")))
    tab.click(place(1, 4))
    assert tab.texts("#chosen mark") == ["0xB1"]
    assert tab.value("typed('ñ', false)")[:6] == [0, 0, 1, 1, 0, 0]


def test_the_page_says_what_was_cut_or_passed_over(visit, plain, words):
    assert visit(plain, TEXT).texts("#notes") == [""]
    with pytest.warns(UserWarning, match="skipped 2"):
        tab = visit(plain, "ZZ" + words * 2, reach=3, unknown="skip")
    assert tab.value("texts.join('')") == (words * 2)[:1998]
    assert tab.texts("#notes") == [
        f"The text is cut to 1,998 of its {2 * len(words) + 2:,} characters. "
        "Passed over 2 characters that the model does not know."
    ]


@pytest.mark.parametrize(("room", "levels", "is_cut"), [(21_000, 32, False), (12_000, 16, True)])
def test_a_model_that_is_too_large_is_rounded_and_then_cut(
    visit, marked, monkeypatch, room, levels, is_cut
):
    monkeypatch.setattr(inspection, "MOST_BYTES", room)
    tab = visit(marked, MARKED * 2, reach=4)
    shown = tab.value("texts.join('')")
    assert tab.value("byId('facts').textContent.length") < room + 500
    assert (shown != MARKED * 2) == ("so large a model" in tab.texts("#notes")[0]) == is_cut
    assert f"rounded to {levels} even levels" in tab.texts("details")[0]
    assert_units(tab, marked, ids_of(marked, shown), levels)
    assert_prediction(tab, len(shown), marked, ids_of(marked, shown), reach=4)


def test_a_text_of_one_character_and_a_model_of_one(visit):
    tab = visit(train("a" * 50, steps=1), "a")
    assert tab.texts("#horizon") == ["The gradient is zero."]
    tab.click("[value=units]")
    assert tab.texts("#followers li") == []


def test_it_works_by_keyboard_alone(visit, plain):
    tab = visit(plain, TEXT)
    tab.press("Tab", "Tab", "Home", "ArrowLeft", "ArrowRight", "ArrowRight", "ArrowDown")
    assert tab.value("state.chosen") == TEXT.index("reel") + 3
    tab.press("End", "ArrowDown", "ArrowLeft", "ArrowLeft", "ArrowLeft", "ArrowLeft", "ArrowUp")
    assert tab.texts("#chosen mark") == ["r"] and tab.texts("#spoken")[0].startswith("r Choice")
    tab.press("Tab", "Enter")
    assert tab.value("state.chosen === farReaching[0]")
    tab.value("document.querySelector('[name=view]').focus()")
    tab.press("ArrowRight", "ArrowRight", "Tab", "Tab", "End", "Tab")
    tab.call("Input.insertText", text="oo")
    tab.press("Tab", "Tab", "Tab", " ")
    assert tab.texts(".marked") == ["o", "o"]
    assert tab.texts("[aria-pressed=true]") == tab.texts("#followers button")[1:2]


@pytest.mark.parametrize("size", [(1280, 720), (390, 844), (320, 640)])
def test_it_fits_the_screen_and_every_control_has_a_name(visit, labelled, table, size):
    tab = visit(labelled, table * 30, size, label_column="kind")
    for view in ("gradient", "surprise", "units"):
        tab.click(f"[value={view}]")
        wide = "[...document.querySelectorAll('html, aside, .sheet, #text')]"
        assert not tab.value(f"{wide}.some((x) => x.scrollWidth > x.clientWidth)")
        assert tab.value("document.documentElement.scrollHeight") <= size[1]
        roles = {"button", "textbox", "radio", "combobox", "spinbutton", "application"}
        nodes = tab.call("Accessibility.getFullAXTree")["nodes"]
        names = [node["name"]["value"] for node in nodes if node["role"]["value"] in roles]
        assert len(names) > 8 and all(names)
