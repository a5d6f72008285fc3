"""The page in headless Chromium, driven by a script that is added to its end."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from tape import Graph, Tensor, nn
from tests.viewing.samples import HOSTILE, named, square_plus

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")

DRIVER = """
<script>
const press = (key) => dispatchEvent(new KeyboardEvent("keydown", { key }));
const all = (selector) => [...document.querySelectorAll(selector)];
const texts = (selector) => all(selector).map((node) => node.textContent);
const report = document.createElement("output");
const found = (() => { BODY })();
report.textContent = JSON.stringify({ errors, found });
document.body.append(report);
</script>
"""
LISTENER = "<script>const errors = []; onerror = (message) => errors.push(message);</script>"


@pytest.fixture
def browse(tmp_path):
    def run(g, script, link=""):
        page = g.to_html().replace("<body>", "<body>" + LISTENER)
        file = tmp_path / "page.html"
        file.write_text(page + DRIVER.replace("BODY", script), encoding="utf-8")
        command = [
            CHROMIUM, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run",
            "--disable-background-networking", "--disable-component-update", "--disable-sync",
            f"--user-data-dir={tmp_path / 'profile'}", "--window-size=1280,720", "--dump-dom",
            *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
            file.as_uri() + link,
        ]  # fmt: skip
        dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
        report = json.loads(html.unescape(re.search(r"<output>(.*)</output>", dom)[1]))
        assert report["errors"] == []
        return report["found"]

    return run


def test_keys_and_buttons_step_through_values_and_partial_sums(browse):
    script = """
        const look = () => [
          texts("#phase")[0], texts(".box .value :last-child"), texts(".box .grad :last-child")];
        const linked = texts("#counter")[0], seen = [];
        press("Home"); press("ArrowLeft");
        for (let i = 0; i < 7; i++) { seen.push(look()); press("ArrowRight"); }
        const rule = texts("#words")[0], cells = texts(".card:last-child td");
        press("ArrowLeft");
        const back = look();
        const clicked = ["first", "next", "last", "previous"].map(
          (id) => (document.getElementById(id).click(), texts("#counter")[0]));
        all(".box")[0].click();
        return { linked, seen, rule, cells, back, clicked, picked: texts(".card td") };
    """
    found = browse(square_plus()[0], script, link="#2")
    values = ["3", "9", "12"]
    assert found["seen"] == [
        ["start", ["3", "", ""], ["", "", ""]],
        ["forward", ["3", "9", ""], ["", "", ""]],
        ["forward", values, ["", "", ""]],
        ["backward", values, ["", "", "1"]],
        ["backward", values, ["1", "1", "1"]],
        ["backward", values, ["7", "1", "1"]],
        ["backward", values, ["7", "1", "1"]],
    ]
    assert found["back"] == found["seen"][4]
    assert "da = b ⊙ dy" in found["rule"] and found["cells"] == ["3", "6", "7"]
    assert found["clicked"] == [f"step {step} of 5" for step in (0, 1, 5, 4)]
    assert found["linked"] == "step 2 of 5" and found["picked"] == ["3", "1", "1"]


def test_names_and_rules_stay_text(browse):
    g = named(HOSTILE[1])
    for name in HOSTILE:
        g.neg(Tensor(1.0, name=name))
    script = """
        const words = [];
        for (let i = 0; i < 30; i++) { press("ArrowRight"); words.push(...texts("#words")); }
        return [document.title, all("img").length, texts(".title :first-child"), words];
    """
    title, images, names, words = browse(g, script)
    assert title != "broken" and images == 0
    assert set(HOSTILE) <= set(names) and HOSTILE[1] in words


def test_a_real_network_has_no_box_on_another_and_the_current_one_in_view(browse):
    g, cell, state = Graph(), nn.LSTMCell(3, 4, rng=0), None
    for _ in range(10):
        h, state = cell(g, np.ones((2, 3)), state)
    g.sum(h)
    script = """
        const meet = (a, b) =>
          a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
        const place = (node) => node.getBoundingClientRect(), places = all(".box").map(place);
        const overlaps = places.filter((a) => places.some((b) => a !== b && meet(a, b))).length;
        let hidden = 0;
        for (let i = 0; i < 6; i++) {
          go(1 + 37 * i);
          hidden += !meet(place(all(".box.current")[0]), place(all("#view")[0]));
        }
        return [all(".box.op").length, overlaps, hidden, texts("#notes p")];
    """
    boxes, overlaps, hidden, notes = browse(g, script)
    assert (boxes, overlaps, hidden) == (100, 0, 0)
    assert "Only entries 0 to 99" in notes[0]


def test_an_empty_tape_says_so(browse):
    assert browse(Graph(), 'press("End"); return texts("#heading");') == ["The tape is empty"]
