"""The Tree-LSTM example learns, and reads tree files as people save them."""

import unicodedata

import numpy as np
import pytest

from examples import tree_lstm
from examples.tree_lstm import Tree
from tape import Graph

TEXT = "(3 (2 Not) (1 cliché))\n(2 8\u00a01/2)\n"
TREES = [Tree(3, children=(Tree(2, "not"), Tree(1, "cliché"))), Tree(2, "8 1/2")]


def test_it_learns_the_made_up_phrases():
    assert tree_lstm.main(["--epochs", "2", "--hidden", "64"]) > 0.8


def test_it_trains_on_a_folder_and_scores_its_dev_file(tmp_path):
    (tmp_path / "train.txt").write_text("(1 (2 not) (3 good))\n(3 (2 not) (1 bad))\n" * 50)
    (tmp_path / "dev.txt").write_text("(1 (2 not) (3 good))\n(3 (2 not) (1 bad))\n(0 unseen)\n")
    assert tree_lstm.main([str(tmp_path), "--hidden", "16"]) == 2 / 3


def test_logits_come_in_the_order_of_the_nodes():
    tree = tree_lstm.parse("(0 (1 (2 a) (3 b)) (4 c))")
    model = tree_lstm.TreeLSTM(["a", "b", "c"], 8, np.random.default_rng(0))
    g = Graph(record=False)
    alone = [model(g, node).data[-1] for node in tree.nodes()]
    np.testing.assert_allclose(model(g, tree).data, alone, atol=1e-6)


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        ("\ufeff" + TEXT).encode("utf-16-be"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", " \n\n").replace(" ", " \t").encode(),
        TEXT.rstrip().encode(),
        unicodedata.normalize("NFD", TEXT).encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "trees").write_bytes(saved)
    assert tree_lstm.read_trees(tmp_path / "trees") == TREES


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"(2 a)\r\n\r\n(5 b)", "line 3: expected a label from 0 to 4, but found '5'"),
        (b"(12 b)", "a label from 0 to 4, but found '12'"),
        (b"(NP b)", "a label from 0 to 4, but found 'NP'"),
        (b"(2 (2 a) (2 b)", r"expected '\)'.* found the end of the line"),
        (b"(2 (2 a) (2 b) (2 c))", r"'\)' after a word or two phrases"),
        (b"(2 (2 a))", r"expected '\(' to open a phrase, but found '\)'"),
        (b"(2 a) (2 b)", "one tree on the line"),
        (b"plain text", "found 'plain'"),
        (b"(2 " * 5000, "more than 200 levels"),
        (b"(2 clich\xe9)", "byte 8: .* UTF-8"),
        (b"\n \n", "holds no trees"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_dev_file_is_named_before_training_starts(tmp_path, capsys, saved, message):
    (tmp_path / "train.txt").write_text("(2 a)")
    (tmp_path / "dev.txt").write_bytes(saved)
    with pytest.raises(SystemExit, match=rf"dev\.txt.*{message}"):
        tree_lstm.main([str(tmp_path)])
    assert not capsys.readouterr().out


def test_the_deepest_tree_allowed_trains():
    depth = tree_lstm.MAX_DEPTH - 1
    tree = tree_lstm.parse("(4 (2 a) " * depth + "(4 b)" + ")" * depth)
    model = tree_lstm.fit([tree], epochs=5, H=8, rng=np.random.default_rng(0))
    assert tree_lstm.root_accuracy(model, [tree]) == 1


def test_a_missing_folder_says_what_to_pass(tmp_path):
    with pytest.raises(SystemExit, match=r"train\.txt: No such file.* Pass a folder"):
        tree_lstm.main([str(tmp_path / "nowhere")])
