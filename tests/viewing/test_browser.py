"""The page in headless Chromium, driven by a script that is added to its end.

It runs in the frame that a notebook gets, which has the exact size of a projector or a phone.
"""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from tape import Graph, Tensor
from tests.viewing.recurrences import written
from tests.viewing.samples import HOSTILE, lstm, named, square_plus, vanishing

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")

PROJECTOR, PHONE = (1280, 720), (390, 844)
LISTENER = "<script nonce=test>const errors = []; onerror = (text) => errors.push(text);</script>"
DRIVER = """
<script nonce=test>
const press = (key) =>
  document.activeElement.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
const all = (selector) => [...document.querySelectorAll(selector)];
const texts = (selector) => all(selector).map((node) => node.textContent);
const click = (selector, text) => all(selector).find((x) => x.textContent.includes(text)).click();
const place = (node) => node.getBoundingClientRect();
const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
const find = (text) => {
  press("/");
  document.activeElement.value = text;
  document.activeElement.dispatchEvent(new Event("input"));
  press("Enter");
};
const pick = (menu, test) => {
  menu.focus();
  menu.selectedIndex = [...menu.options].findIndex((option) => test(option.text));
  menu.dispatchEvent(new Event("change"));
};
const drawn = () =>
  all(".bars").map((row) => [...row.children].map((bar) => Number(bar.title.split(": ").at(-1))));
onload = () => {
  let found;
  try { found = (() => { BODY })(); } catch (error) { errors.push(error.stack); }
  parent.postMessage(JSON.stringify({ errors, found }), "*");
};
</script>
"""
HOST = """<!doctype html><output></output>
<script>onmessage = ({ data }) => (document.querySelector("output").textContent = data);</script>
<iframe style="border:0" width="%d" height="%d" %s></iframe>
"""


@pytest.fixture
def browse(tmp_path):
    def run(g, script, size=PROJECTOR, link="", inline=False, **options):
        page = g.to_html(**options).replace("<body>", "<body>" + LISTENER)
        page = page.replace("script-src ", "script-src 'nonce-test' ", 1)
        page += DRIVER.replace("BODY", script)
        (tmp_path / "page.html").write_text(page, encoding="utf-8")
        sandboxed = f'sandbox="allow-scripts" srcdoc="{html.escape(page)}"'
        host = tmp_path / "host.html"
        host.write_text(
            HOST % (*size, sandboxed if inline else f'src="page.html{link}"'), "utf-8-sig"
        )
        command = [
            CHROMIUM, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run",
            "--disable-background-networking", "--disable-component-update", "--disable-sync",
            f"--user-data-dir={tmp_path / 'profile'}", "--window-size=1400,1000", "--dump-dom",
            "--virtual-time-budget=5000", "--disable-features=IsolateSandboxedIframes",
            *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
            host.as_uri(),
        ]  # fmt: skip
        dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
        report = json.loads(html.unescape(re.search(r"<output>(.*?)</output>", dom)[1]))
        assert report["errors"] == []
        return report["found"]

    return run


def test_keys_and_buttons_step_through_values_and_partial_sums(browse):
    script = """
        const look = () => [texts(".phase")[0], ...texts(".box .number"), location.hash];
        const linked = texts("#counter")[0], seen = [];
        press("Home"); press("ArrowLeft");
        for (let i = 0; i < 7; i++) { seen.push(look()); press("ArrowRight"); }
        const rule = texts("#panel p")[0], last = texts(".card:last-child figure");
        press("ArrowLeft");
        const before = texts(".card:last-child figure");
        const clicked = ["first", "next", "turn", "previous"].map(
          (id) => (document.getElementById(id).click(), texts("#counter")[0]));
        return { linked, seen, rule, last, before, clicked };
    """
    found = browse(square_plus()[0], script, link="#2")
    assert found["seen"] == [
        ["whole", "3∇7", "9∇1", "12∇1", "#0"],
        ["forward", "3", "9", "", "#1"],
        ["forward", "3", "9", "12", "#2"],
        ["backward", "3", "9", "12∇1", "#3"],
        ["backward", "3∇1…", "9∇1", "12∇1", "#4"],
        ["backward", "3∇7", "9∇1", "12∇1", "#5"],
        ["backward", "3∇7", "9∇1", "12∇1", "#5"],
    ]
    assert "da = b ⊙ dy" in found["rule"] and found["linked"] == "2 / 5"
    assert found["before"] == ["value3", "share added1", "sum so far1"]
    assert found["last"] == ["value3", "share added6", "gradient, complete7"]
    assert found["clicked"] == [f"{step} / 5" for step in (0, 1, 3, 2)]


def test_the_end_of_a_tape_does_not_pass_a_partial_sum_off_as_finished(browse):
    script = """
        press("End");
        const stepped = texts(".card:last-child figure");
        find("x");
        return [stepped, texts("figure"), texts(".share h2")];
    """
    stepped, chosen, sources = browse(square_plus()[0], script, start=-1)
    assert stepped[-1] == "sum so far1" and chosen[1] == "finished gradient7"
    assert "earlier entries" in sources[1]


@pytest.mark.parametrize(("modules", "size"), [(0, PROJECTOR), (1, PROJECTOR), (1, PHONE)])
def test_a_reader_can_follow_an_lstms_gradient_back_to_the_first_h(browse, modules, size):
    script = """
        const panel = all("#panel")[0], window = all("#view")[0], faults = [];
        const least = innerWidth > 700 ? 17 : 15;
        const check = (what) => {
          const boxes = all(".box:not(.open)").map(place), page = document.documentElement;
          const focus = all(".box.current:not(.open), .row.chosen")[0];
          const wrong = {
            overlap: boxes.some((a) => boxes.some((b) => a !== b && meet(a, b))),
            hidden: focus && !meet(place(focus), place(window)),
            small: all(".numbers").some((x) => parseFloat(getComputedStyle(x).fontSize) < least),
            page: page.scrollWidth > innerWidth || page.scrollHeight > innerHeight,
            wide: panel.scrollWidth > panel.clientWidth,
            tall: innerWidth > 700 && panel.scrollHeight > panel.clientHeight,
          };
          for (const fault in wrong) if (wrong[fault]) faults.push([what, fault]);
        };
        const folded = texts(".group:not(.open) > .title"), bars = all(".bar").map((x) => x.title);
        for (let i = 0; i < 90; i++) { check(i); press("ArrowRight"); }
        press("Home");
        find("h0");
        const gradient = texts(".changed .numbers span"), faint = texts(".box.faint .name");
        const way = [];
        while (all(".share .chip").length) {
          way.push(all(".share .chip")[0].textContent);
          all(".share .chip")[0].click();
          check(way.at(-1));
        }
        press("Escape");
        click(".title", "step 2");
        const opened = texts(".name"), focused = document.activeElement.textContent;
        document.activeElement.click();
        const shut = texts(".name");
        return { faults, folded, bars, gradient, faint, way, opened, focused, shut };
    """
    g, leaves, loss = lstm(modules)
    found = browse(g, script, size)
    g.backward(loss)
    assert found["faults"] == []
    assert [title[:8] for title in found["folded"][:3]] == ["▸ step 1", "▸ step 2", "▸ step 3"]
    assert list(map(float, found["gradient"])) == pytest.approx(leaves["h0"].grad, rel=1e-3)
    assert "c0" in found["faint"] and "h@1" not in found["faint"]
    assert [x for x in found["way"] if x[:2] in ("h@", "lo")][-2:] == ["h@3", "loss"]
    assert len(found["bars"]) == 8 and found["bars"][0].startswith("h0: ")
    size_of_first = float(found["bars"][0].split()[-1])
    assert size_of_first == pytest.approx((leaves["h0"].grad ** 2).sum() ** 0.5, rel=1e-3)
    assert "tanh1@2" in found["opened"] and "tanh1@2" not in found["shut"]
    assert found["focused"].startswith("▾ step 2")


def test_a_long_tape_draws_folded_zooms_and_lists_a_weights_shares(browse):
    script = """
        const boxes = all(".box").length, width = () => place(all("#frame")[0]).width;
        const near = width();
        press("0");
        const fitted = width() <= all("#view")[0].clientWidth;
        find("U");
        const shares = all(".share .heat").length;
        press("f");
        return [boxes, near > 10000, fitted, shares, all(".box.op").length];
    """
    g = lstm(steps=143, size=32)[0]
    assert browse(g, script) == [148, True, True, 143, len(g)]


def test_names_and_rules_stay_text_in_a_notebook(browse):
    g, names = named(HOSTILE[1]), [*HOSTILE, "👩\u200d🔬"]
    for name in names:
        g.neg(Tensor(1.0, name=name))
    script = """
        const words = [];
        for (let i = 0; i < 30; i++) { press("ArrowRight"); words.push(...texts("#panel p")); }
        find("<img");
        return [document.title, all("img").length, texts(".name"), words];
    """
    title, images, shown, words = browse(g, script, inline=True)
    assert title != "broken" and images == 0
    assert set(names) <= set(shown) and HOSTILE[1] in words


def test_a_call_its_formula_and_the_key_are_shown_and_boxes_take_the_focus(browse):
    g, table = Graph(), Tensor(np.ones((50, 3)), name="E")
    g.sum(g.relu(g.lookup(table, [40])))
    script = """
        const key = texts(".legend")[0];
        press("End");
        const [heading, rule] = texts("h1, #panel p"), map = all(".changed .heat")[0];
        const pixels = map.getContext("2d").getImageData(0, 0, map.width, map.height).data;
        const marked = [...pixels].filter((opacity, at) => at % 4 === 3 && opacity).length;
        press("ArrowLeft");
        const sources = all("pre").length, box = all(".box .row")[0];
        box.focus();
        document.activeElement.click();
        return { key, heading, rule, marked, sources, stop: box.tabIndex, link: location.hash };
    """
    found = browse(g, script)
    assert "? is not known" in found["key"] and "lookup(E)" in found["heading"]
    assert "its closure keeps rows=[40]" in found["heading"]
    assert found["rule"] and found["marked"] == 3 and found["sources"] == 0
    assert found["stop"] == 0 and found["link"] == "#6/0"


def test_an_empty_tape_says_so(browse):
    assert "The tape is empty" in browse(Graph(), 'press("End"); return texts("h1")[0];')


def test_the_curve_is_the_states_and_the_reader_can_pick_another_by_keyboard(browse):
    script = """
        const first = drawn(), about = texts(".curve h3"), menu = all("#follow")[0];
        const heights = all(".bar span").map((bar) => place(bar).height);
        pick(menu, (text) => text.startsWith("add"));
        press("ArrowRight");
        const picked = drawn(), kept = [document.activeElement.id, texts("#counter")[0][0]];
        pick(menu, (text) => text.startsWith("Follow"));
        all(".bar")[0].focus();
        press("ArrowUp"); press("ArrowUp");
        const walked = texts("h1 .chip")[0];
        find("matmul1@7");
        click("button", "Plot it");
        return { first, about, heights, picked, kept, walked, last: texts(".curve h3") };
    """
    g, _, hs, loss = vanishing()
    found = browse(g, script)
    g.backward(loss)
    states = [np.linalg.norm(h.grad) for h in hs]
    sums = [np.linalg.norm(entry.outputs[0].grad) for entry in g if entry.name == "add"]
    assert found["first"] == [pytest.approx(states, rel=1e-3)]
    assert np.corrcoef(found["heights"], np.log(states))[0, 1] > 0.999
    assert found["picked"] == [pytest.approx(x, rel=1e-3) for x in (sums, states)]
    assert "result of tanh" in found["about"][0] and "matmul with W" in found["last"][0]
    assert found["kept"] == ["follow", "0"] and found["walked"] == "tanh@3"


@pytest.mark.parametrize("seed", range(1000, 1006))
def test_the_bars_of_a_random_recurrence_are_pythons_gradients(browse, seed):
    made = written(seed)
    opened, doubts = browse(made.g, 'return [drawn(), texts(".doubt").join()];')
    made.g.backward(made.loss)
    if "does not know" in doubts:
        assert not made.is_regular
        return
    assert len(opened) == len(made.states)
    for state in made.states:
        expected = pytest.approx([np.linalg.norm(x.grad) for x in state], rel=1e-3)
        assert expected in [bars[-len(state) :] for bars in opened]


@pytest.mark.parametrize("size", [PROJECTOR, PHONE])
def test_one_entry_of_a_weight_is_followed_through_every_share_to_its_sum(browse, size):
    script = """
        find("W");
        pick(all("#entry")[0], (text) => text === "[3, 5]");
        const rows = all(".sum tbody tr").map((row) => [...row.children].map((x) => x.textContent));
        const total = texts(".entry h2 b")[0], map = all(".share .heat")[0], box = place(map);
        const at = { clientX: box.left + box.width * 0.9, clientY: box.top + box.height * 0.1 };
        map.dispatchEvent(new MouseEvent("click", at));
        const { scrollWidth, clientWidth } = all("#panel")[0];
        return { rows, total, clicked: all("#entry")[0].value, fits: scrollWidth <= clientWidth };
    """
    g, W, _, loss = vanishing()
    found = browse(g, script, size)
    sums = [float(W.grad[3, 5]) for entry in g.backward_steps(loss) if entry.inputs[0] is W]
    sources, shares, totals = zip(*found["rows"], strict=True)
    assert sources == tuple(f"matmul1@{t}" for t in range(30, 1, -1))
    assert list(map(float, shares)) == pytest.approx(np.diff([0, *sums]), rel=1e-3, abs=1e-12)
    assert list(map(float, totals)) == pytest.approx(sums, rel=1e-3)
    assert found["total"] == f"= {totals[-1]}" and found["clicked"] == "[1, 14]" and found["fits"]


@pytest.mark.parametrize("parts", [8, 20])
def test_every_result_of_a_split_can_be_reached(browse, parts):
    g = Graph()
    g.sum(g.split(Tensor(np.ones(parts)), parts)[-1])
    script = """
        const listed = (selector) => texts(selector).filter((x) => x.startsWith("split.")).length;
        const before = listed(".row .name"), offer = texts(".more")[0];
        click(".more", "more");
        const after = listed(".row .name"), focused = document.activeElement.textContent;
        press("ArrowRight");
        all("h1 .chip").find((chip) => chip.textContent.includes("more"))?.click();
        return [before, offer, after, focused, listed("h1 .chip")];
    """
    assert browse(g, script) == [5, f"▾ {parts - 5} more", parts, "▴ fewer", parts]


def test_a_gradient_of_one_entry_keeps_its_sign(browse):
    with Graph() as g:
        h, w = Tensor([[-1.0]], name="h0"), Tensor([[-2.0]], name="w")
        for _ in range(5):
            h = h @ w
    numbers, bars = browse(g, 'return [texts(".box .number"), drawn()];')
    assert numbers[0] == "-1∇-32" and bars == [[-32, 16, -8, 4, -2, 1]]


def test_a_states_name_stays_text_in_the_curves_the_menus_and_the_sum(browse):
    g, W, _, _ = vanishing(5, name=HOSTILE[2])
    W.name = HOSTILE[1][:50]
    script = """
        find("</script");
        return [document.title, all("img").length, texts(".curve b, #follow, .entry h2").join()];
    """
    title, images, words = browse(g, script, inline=True)
    assert title != "broken" and images == 0
    assert words.count(HOSTILE[2]) == 2 and words.count(W.name) == 2
