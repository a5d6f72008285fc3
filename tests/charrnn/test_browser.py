"""The exported page in headless Chromium, against the model in Python."""

import json
import os

import numpy as np
import pytest

from tape import Graph, charrnn
from tests.charrnn.chromium import CHROMIUM, Browser

pytestmark = pytest.mark.skipif(not CHROMIUM or os.name != "posix", reason="needs Chromium")

LABELS = ["</script><b>x</b>", "<!--<script>", "שלום 🙂", "$js &amp;"]
ITEMS = ["the theme", "then\nthere", "the año", "שלום 🙂", "</script><!--", "constructor thé"]


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("chromium"))
    yield browser
    browser.close()


@pytest.fixture
def visit(chromium, tmp_path):
    """Open a model's page. It must raise nothing, break no policy, and ask for no other file."""

    def visit(model, *size):
        model.export(path := tmp_path / "page.html", force=True)
        chromium.open(path.read_text("utf-8"), *size)
        chromium.wait("!jobs.length")
        return chromium

    yield visit
    assert chromium.reported("Runtime.exceptionThrown", "Log.entryAdded") == []
    assert len(chromium.reported("Network.requestWillBeSent")) == 1


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    def train(text, **settings):
        path = tmp_path_factory.mktemp("model") / "model.safetensors"
        settings = {"hidden": 24, "steps": 120, "val_fraction": 0, "quiet": True} | settings
        return charrnn.train(text, path, **settings)

    return train


@pytest.fixture(scope="module")
def plain(trained):
    return charrnn.load(trained)


@pytest.fixture(scope="module")
def labelled(train, tmp_path_factory):
    """A list model with labels and words."""
    table = tmp_path_factory.mktemp("table") / "table.jsonl"
    rows = [{"text": item, "kind": LABELS[i % 4]} for i, item in enumerate(ITEMS)] * 10
    table.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return train(table, column="text", label_column="kind", words=20)


def fill(tab, **values):
    for name, value in values.items():
        tab.value(f"""
            byId("{name}").value = {json.dumps(value)};
            for (const kind of ["input", "change"]) byId("{name}").dispatchEvent(new Event(kind));
        """)
    tab.wait("!jobs.length")


def written(tab):
    return "\n".join(tab.texts(".line"))


def pasted(tab):
    """What the clipboard holds, by way of a text box."""
    tab.value("document.body.appendChild(element('textarea', 'pasted')).focus()")
    tab.call("Input.dispatchKeyEvent", type="keyDown", commands=["paste"])
    return tab.value(
        "(({ value }) => (document.activeElement.remove(), value))(document.activeElement)"
    )


def write_until(tab, condition):
    tab.click("#start")
    tab.wait(condition)
    tab.click("#start")
    tab.wait("!jobs.length")


def assert_odds(tab, model, prime, **how):
    found = dict(tab.value("probabilities(shownOptions)"))
    if model.raw:
        found = {text.encode("latin-1"): p for text, p in found.items()}
    expected = {text: p for text, p in model.probabilities(prime, **how).items() if p}
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-9)
    shares = [float(share.strip("<%")) for share in tab.texts("li:not([hidden]) .share")]
    assert shares == pytest.approx([100 * p for p in sorted(expected.values())[:-13:-1]], abs=0.11)


@pytest.mark.parametrize(("cell", "layers"), [("lstm", 2), ("gru", 3), ("rnn", 1), ("rnn", 2)])
def test_the_logits_are_those_of_python(visit, train, words, cell, layers):
    model = train(words, cell=cell, layers=layers, embedding=7)
    ids = np.array([[model.vocabulary.index(one)] for one in model.start + words[:100]])
    expected, _ = model.network(Graph(record=False), ids, model.network.zero_state(1))
    found = visit(model).value(f"""
        const finish = (job) => {{ for (let s; ; ) if ((s = job.next()).done) return s.value; }};
        let at = finish(begin(null));
        [at, ...{ids[1:].tolist()}.map((ids) => (at = finish(feed(at, ids))))]
          .map((one) => [...logits(one)]);
    """)
    assert np.ptp(expected.data) > 1
    np.testing.assert_allclose(found, expected.data[:, 0], rtol=0, atol=1e-4)


def test_the_odds_follow_the_prime_and_unknown_characters_are_passed_over(visit, plain):
    tab = visit(plain)
    for prime in ["", "hello w", "an\u0303", "日本 🙂\n"]:
        fill(tab, prime=prime)
        assert_odds(tab, plain, prime)
        assert tab.texts("#note") == [""]
    fill(tab, prime="he🎈l\tZZ")
    assert_odds(tab, plain, "hel")
    assert written(tab) == "hel"
    assert tab.texts("#note") == ["Passed over 4 characters that the model does not know: 🎈 tab Z"]


def test_the_odds_with_labels_and_a_prime_that_ends_inside_a_word(visit, labelled):
    tab = visit(labelled)
    assert {"the", "then", "constructor"} < set(labelled.symbols)
    for label in [None, *labelled.labels[::3]]:
        fill(tab, label="" if label is None else str(labelled.labels.index(label)))
        for prime in ["", "t", "th", "the", "the ", "the the", "tht", "then\nth", "של", "the\n"]:
            fill(tab, prime=prime)
            assert_odds(tab, labelled, prime, label=label)


def test_at_temperature_0_it_writes_what_python_does(visit, plain):
    tab = visit(plain)
    fill(tab, prime="hello ", temperature=0)
    write_until(tab, "length > 30")
    write_until(tab, "length > 60")
    text = written(tab)
    assert text == plain.sample("hello ", len(text) - 6, temperature=0)
    assert_odds(tab, plain, text)
    tab.click("#clear")
    tab.wait("!jobs.length")
    assert written(tab) == "hello "


def test_draws_follow_the_odds_at_a_temperature(visit, plain):
    tab = visit(plain)
    fill(tab, seed="1")
    drawn = tab.value("Array.from({ length: 20000 }, () => draw(options, 0.5, random).text)")
    squares = {text: p**2 for text, p in plain.probabilities().items()}
    for text, square in squares.items():
        assert drawn.count(text) / 20000 == pytest.approx(square / sum(squares.values()), abs=0.02)


def test_each_item_starts_afresh_from_the_label_and_the_prime(visit, labelled):
    tab = visit(labelled)
    fill(tab, prime="th", label=str(labelled.labels.index(LABELS[1])), temperature=0)
    write_until(tab, "byId('text').children.length > 3")
    item = labelled.sample("th", label=LABELS[1], temperature=0)
    assert tab.texts(".line")[:3] == [item] * 3 and "\n" in item


def test_an_item_ends_at_its_limit(visit, labelled):
    tab = visit(labelled)
    fill(tab, prime="🙂" * 1998 + "c")
    tab.value("schedule(pick('onstructor'))")
    tab.wait("!jobs.length")
    assert tab.texts(".line") == ["🙂" * 1998 + "co", "🙂" * 1998 + "c"]


def test_a_model_of_longer_items_may_write_one_as_long(visit, train):
    tab = visit(train("ab" * 1100 + "\n", lines=True, steps=1))
    fill(tab, prime="a" * 2300)
    assert tab.texts(".line") == ["a" * 2200]


def test_bytes_are_encoded_going_in_and_decoded_coming_out(visit, train):
    model = train("año 日本 🙂 tape\n".encode() * 200, steps=200)
    tab = visit(model)
    for prime in ["año 日本 🙂 ta", "año 日"]:
        fill(tab, prime=prime, temperature=0)
        assert_odds(tab, model, prime)
    assert tab.texts(".symbol")[0] == "0xE6"
    write_until(tab, "length > 50")
    assert written(tab).startswith("año 日本 🙂 tape\naño 日本 🙂")


def test_it_works_by_keyboard_alone(visit, plain):
    tab = visit(plain)
    tab.press("Tab")
    tab.call("Input.insertText", text="hel")
    tab.press("Tab", "Home", *["Tab"] * 6, "ArrowDown", "ArrowDown", "ArrowUp")
    tab.wait("!jobs.length")
    assert tab.texts("#degrees") == ["0.00"]
    text = "hel"
    for key in ("Enter", " "):  # the focus stays on the second bar
        odds = plain.probabilities(text)
        text += sorted(odds, key=odds.get)[-2]
        tab.press(key)
        tab.wait("!jobs.length")
        assert written(tab) == text
    assert_odds(tab, plain, text)
    tab.value("byId('prime').focus()")
    tab.press("Enter")
    tab.wait("length > 10")
    assert tab.texts("#start") == ["Stop"]
    tab.press("Escape")
    tab.wait("!jobs.length")
    assert tab.texts("#start") == ["Start"] and written(tab).startswith(text)


def test_a_click_on_a_bar_adds_its_text(visit, labelled):
    tab = visit(labelled)
    fill(tab, prime="con")
    odds = labelled.probabilities("con")
    tab.click("#odds button")
    tab.wait("!jobs.length")
    assert written(tab) == "con" + max(odds, key=odds.get)
    assert_odds(tab, labelled, written(tab))


def test_a_long_prime_leaves_the_tab_alive_and_can_be_replaced(visit, plain):
    tab = visit(plain)
    tab.value("byId('prime').value = 'hello world\\n'.repeat(10000); restart()")
    tab.wait("true")
    assert tab.value("jobs.length") == 1
    fill(tab, prime="tape")
    assert written(tab) == "tape"


def test_symbols_and_labels_stay_text(visit, labelled):
    tab = visit(labelled)
    assert tab.texts("option") == ["(none)", *labelled.labels]
    assert sorted(labelled.labels) == sorted(LABELS)
    fill(tab, prime="שלום </script><!-- 🙂")
    assert written(tab) == "שלום </script><!-- 🙂"
    assert tab.value("getComputedStyle(byId('text').firstChild).direction") == "rtl"
    assert tab.value("document.querySelectorAll('script, b').length") == 2


def test_what_has_no_shape_is_named(visit, train):
    names = {
        " ": "space", "\n": "new line", "\t": "tab", "\x1b": "U+001B", "\xa0": "U+00A0",
        "\u202e": "U+202E", "\u200d": "U+200D", "\ufe0f": "U+FE0F", "\u0301": "◌\u0301",
        "<": "<", "🙂": "🙂",
    }  # fmt: skip
    tab = visit(train("".join(names) * 50, steps=1))
    assert sorted(tab.texts("li:not([hidden]) .symbol")) == sorted(names.values())


@pytest.mark.parametrize("size", [(1280, 720), (390, 844)])
def test_it_fits_the_screen_and_every_control_has_a_name(visit, labelled, size):
    tab = visit(labelled, *size)
    fill(tab, prime="the" * 400)
    root = "document.documentElement"
    assert tab.value(f"{root}.scrollWidth") <= size[0]
    fill(tab, prime="the")
    assert tab.value(f"{root}.scrollHeight") <= size[1]
    roles = {"button", "textbox", "slider", "combobox", "log"}
    nodes = tab.call("Accessibility.getFullAXTree")["nodes"]
    names = [node["name"]["value"] for node in nodes if node["role"]["value"] in roles]
    assert len(names) == 20 and all(names)


def test_copying_keeps_blank_lines(visit, plain):
    tab = visit(plain)
    tab.click("#copy")
    assert tab.texts("#status") == ["Nothing to copy yet"]
    fill(tab, prime=(text := "\nhello\n\n\n  tape \n\nreel\n"))
    tab.click("#copy")
    assert tab.texts("#status") == ["Copied"] and pasted(tab) == text
    tab.value("""
        const [first, , last] = [...box.querySelectorAll("span")].map((span) => span.firstChild);
        getSelection().setBaseAndExtent(last, 2, first, 3);
    """)
    tab.call("Input.dispatchKeyEvent", type="keyDown", commands=["copy"])
    assert pasted(tab) == "lo\n\n\n  tape \n\nre"


def test_items_are_counted_and_each_is_copied_as_one_line(visit, labelled):
    tab = visit(labelled)
    assert tab.texts("#text-name") == ["0 items"]
    fill(tab, prime="th", label=str(labelled.labels.index(LABELS[1])), temperature=0)
    write_until(tab, "itemCount() > 2")
    item, count = labelled.sample("th", label=LABELS[1], temperature=0), len(tab.texts(".line")) - 1
    tab.click("#copy")
    assert "\n" in item and pasted(tab).split("\n") == [item.replace("\n", r"\n")] * count
    assert tab.texts("#text-name") == [f"{count} items"]


@pytest.mark.parametrize("action", ["byId('start').click()", "byId('prime').oninput()"])
def test_stopping_in_the_middle_of_an_item_finishes_it(visit, labelled, action):
    tab = visit(labelled)
    fill(tab, prime="th", temperature=0)
    tab.value(f"""
        schedule((function* () {{
          yield* addDrawn();
          window.half = box.textContent;
          byId("start").click();
          {action};
        }})())
    """)
    tab.wait("!jobs.length")
    item = labelled.sample("th", temperature=0)
    assert len("th") < len(tab.value("half")) < len(item)
    assert tab.texts(".line") == [item, "th"]
    assert_odds(tab, labelled, "th")


def test_with_words_the_odds_after_stop_are_those_of_the_text_shown(visit, train, words):
    model = train(words, words=4, steps=30)
    tab = visit(model)
    fill(tab, seed="1", temperature=1.5)
    differed = 0
    for _ in range(8):
        write_until(tab, f"length > {len(written(tab)) + 3}")
        assert_odds(tab, model, written(tab))
        differed += tab.value("options !== shownOptions")
    assert differed
    tab.click("#odds button")
    tab.wait("!jobs.length")
    assert_odds(tab, model, written(tab))


def test_editing_the_prime_keeps_what_was_written_and_only_clear_erases_it(visit, plain):
    tab = visit(plain)
    write_until(tab, "length > 20")
    first = written(tab)
    for prime in ("t", "ta\n", "tap"):
        fill(tab, prime=prime)
    assert written(tab) == first + "\ntap"
    assert_odds(tab, plain, "tap")
    tab.click("#copy")
    assert pasted(tab) == first + "\n\ntap"
    tab.click("#clear")
    tab.wait("!jobs.length")
    assert written(tab) == "tap"


def test_a_seed_repeats_a_sample_wherever_it_is_stopped(visit, train, words):
    tab = visit(train(words, words=4, steps=30))

    def sample(seed, *stops):
        fill(tab, seed=seed, temperature=1.5)
        tab.click("#clear")
        tab.wait("!jobs.length")
        for length in (*stops, 60):
            write_until(tab, f"length > {length}")
        return written(tab)[:60]

    first = sample("")
    (seed,) = tab.texts("#chosen-seed")
    assert sample(seed, 5, 20) == first
    assert sample("7") != sample("8")
