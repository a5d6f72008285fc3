"""The tagger learns, and reads CoNLL files as they are saved."""

import numpy as np
import pytest

from examples import tagger
from tape import Graph

TEXT = "Zoë NNP B-PER\nsings VBZ O\n\n# SYM O\n1\u00a0000 CD O\n"
SENTENCES = [[("Zoë", "B-PER"), ("sings", "O")], [("#", "O"), ("1\u00a0000", "O")]]


def saved(tmp_path, text, name="train.txt", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return tmp_path / name


def test_new_names_are_tagged_by_their_spelling():
    assert tagger.main(["--epochs", "3", "--hidden", "24"]) > 0.97


def test_a_sentence_scores_the_same_in_any_batch():
    model = tagger.Tagger(SENTENCES, 4, np.random.default_rng(0))
    alone, _ = model(Graph(record=False), SENTENCES[:1])
    both, _ = model(Graph(record=False), [SENTENCES[0], [("unheard-of", "O")] * 5])
    np.testing.assert_allclose(both.data[:2, :1], alone.data, atol=1e-6)


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        TEXT.rstrip(),
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace(" ", "   ").replace("\n", " \n "),
        TEXT.replace(" ", "\t").replace("\n", "\t\n"),
        "-DOCSTART- -X- O\n\n" + TEXT.replace("\n\n", "\n\n\n"),
    ],
)
def test_a_file_reads_the_same_however_it_is_saved(tmp_path, text):
    assert tagger.read(saved(tmp_path, text)) == SENTENCES


def test_the_tags_may_come_from_another_column(tmp_path):
    assert tagger.read(saved(tmp_path, TEXT), 2)[0] == [("Zoë", "NNP"), ("sings", "VBZ")]


def test_conllu_gives_its_plain_words_and_their_parts_of_speech(tmp_path):
    rows = "1-2|du|_|_", "1|de|de|ADP", "2|le|le|DET", "2.1|est|être|AUX", "3|1 000|1 000|NUM"
    text = "# text = du 1 000\n" + "".join(row.replace("|", "\t") + "\t_\n" for row in rows)
    expected = [[("de", "ADP"), ("le", "DET"), ("1 000", "NUM")]]
    assert tagger.read(saved(tmp_path, text, "fr.conllu")) == expected


def test_it_trains_on_files_and_a_tag_it_never_saw_counts_as_wrong(tmp_path):
    train = saved(tmp_path, (TEXT + "\n") * 100, encoding="latin-1")
    dev = saved(tmp_path, TEXT.replace("CD O", "CD NEW"), "dev.txt", "latin-1")
    assert tagger.main([str(train), str(dev), "--encoding", "latin-1"]) == 0.75


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        (TEXT.replace(" VBZ", ""), "utf-8", "line 2 must have 3 columns"),
        ("a\tO\n\tO\n", "utf-8", "line 2 must have 2 columns"),
        ("a,O\n", "utf-8", "line 1 must have 2 columns"),
        ("1\ta\tDET\n2\tb\tX\n\n1\tc\tX\n", "utf-8", "numbers the words"),
        ("\n", "utf-8", "holds no sentences"),
        ("a O\nb O\n", "utf-8", "holds one sentence"),
        (TEXT, "utf-16", "--encoding"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, text, encoding, message):
    with pytest.raises(SystemExit, match=f"train.txt.*{message}"):
        tagger.main([str(saved(tmp_path, text, encoding=encoding))])
