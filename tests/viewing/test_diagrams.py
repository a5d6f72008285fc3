import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

from tape import Graph, Tensor
from tests.viewing.samples import HOSTILE, chain, named, square_plus

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
QUOTED = r'"((?:[\w .,=()+-]|#\d+;|<br>)*)"'
MERMAID_LINE = re.compile(
    rf"n\d+\({QUOTED}\)(:::\w+)?|n\d+ -->(\|{QUOTED}\|)? n\d+|note\[{QUOTED}\]|classDef \w+ \S+"
)


def dot(g, kind, **options):
    text = g.to_dot(**options).encode()
    done = subprocess.run(["dot", f"-T{kind}"], input=text, capture_output=True, check=True)
    assert not done.stderr
    return done.stdout


@needs_dot
def test_graphviz_reads_the_graph_that_was_recorded():
    g, _, y = square_plus()
    g.backward(y)
    drawn = json.loads(dot(g, "json0"))
    labels = [node["label"] for node in drawn["objects"]]
    assert labels == [r"x = 3\ngrad 7", r"mul\nv0 = 9\ngrad 1", r"add\nv1 = 12\ngrad 1"]
    arrows = sorted((edge["tail"], edge["head"]) for edge in drawn["edges"])
    assert arrows == [(0, 1), (0, 1), (0, 2), (1, 2)]


@needs_dot
@pytest.mark.parametrize("name", HOSTILE)
def test_graphviz_draws_names_as_they_are(name):
    svg = ElementTree.fromstring(dot(named(name), "svg"))
    assert sum(node.get("class") == "node" for node in svg.iter()) == 3
    texts = {node.text for node in svg.iter() if node.tag.endswith("}text")}
    assert {name, f"{name} = 1", f"{name}!"} <= texts


@needs_dot
def test_graphviz_accepts_an_empty_graph_a_part_and_control_characters():
    assert b"<svg" in dot(Graph(), "svg")
    assert b"Only entries 0 to 1 of 3" in dot(chain(3)[0], "svg", limit=2)
    assert rb"a\x00\nb" in dot(named("a\0\nb"), "svg")


@pytest.mark.parametrize("name", HOSTILE)
def test_mermaid_gets_names_only_as_harmless_characters(name):
    first, *lines = named(name).to_mermaid().splitlines()
    assert first == "flowchart LR"
    assert all(MERMAID_LINE.fullmatch(line.strip()) for line in lines)
    assert f'"{name} = 1"' in re.sub(r"#(\d+);", lambda code: chr(int(code[1])), lines[0])


def test_mermaid_gets_no_more_arrows_than_it_accepts():
    g, x = Graph(), Tensor(1.0)
    for _ in range(60):
        g.stack([x] * 10)
    text = g.to_mermaid()
    assert text.count("-->") == 500 and "Only entries 0 to 49 of 60" in text


def test_mermaid_draws_all_that_fits_before_a_wide_entry():
    g, x, _ = chain(240)
    g.stack([x] * 30)
    assert "Only entries 0 to 239 of 241" in g.to_mermaid(limit=1000)


@pytest.mark.parametrize("character", ["_", "𝑥", "🙂", "\0"])
@pytest.mark.parametrize("width", [2, 32])
def test_mermaid_gets_no_more_characters_than_it_accepts(character, width):
    g = Graph()
    for _ in range(200):
        g.stack([Tensor([1.0], name=character * 60) for _ in range(width)])
    text = g.to_mermaid(limit=200)
    assert 25_000 < len(text.encode("utf-16-le")) // 2 <= 50_000 and "Only entries 0 to" in text


@pytest.mark.parametrize("draw", [Graph.to_dot, Graph.to_mermaid])
class TestParts:
    def test_a_long_tape_is_drawn_in_part_and_says_so(self, draw):
        g, _, _ = chain(1000)
        assert "Only entries 0 to 99 of 1000" in draw(g)
        assert "v99" in draw(g) and "v100" not in draw(g)
        assert "Only entries 990 to 992 of 1000" in draw(g, start=-10, limit=3)
        assert "Only entries" not in draw(chain(100)[0])

    def test_a_wide_entry_is_drawn_in_part_and_says_so(self, draw):
        g = Graph()
        g.stack(g.split(Tensor([1.0] * 500), 500))
        assert "first 32 inputs" in draw(g) and "v0.32" not in draw(g)


@pytest.mark.parametrize("draw", [Graph.to_dot, Graph.to_mermaid, Graph.to_html])
def test_what_cannot_be_drawn_is_refused(draw):
    with pytest.raises(RuntimeError, match="record=False"):
        draw(Graph(record=False))
    with pytest.raises(ValueError, match="only 3 entries"):
        draw(chain(3)[0], start=3)
    with pytest.raises(ValueError, match="limit"):
        draw(chain(3)[0], limit=0)
