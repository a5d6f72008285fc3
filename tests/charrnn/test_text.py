import codecs
import io
import sys
import tracemalloc
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from tape.charrnn import read_text
from tape.charrnn.data import reading
from tape.charrnn.data.text import as_text

CLEAN = "año 日本 🙂\nViệt 한국어\nfin\n"
SAVED = {
    "plain": CLEAN.encode(),
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "utf-16-le mark": codecs.BOM_UTF16_LE + CLEAN.encode("utf-16-le"),
    "utf-16-be mark": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-32 mark": CLEAN.encode("utf-32"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "decomposed": unicodedata.normalize("NFD", CLEAN).encode(),
    "no last newline": CLEAN[:-1].encode(),
    "marked files joined": CLEAN.replace("\nfin", "\n\ufefffin").encode("utf-8-sig"),
}


def test_each_code_point_is_one_symbol():
    text = as_text("año 日本 🙂")
    assert (len(text), text.vocabulary, str(text)) == (8, " aoñ日本🙂", "año 日本 🙂")


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_like_the_clean_one(folder, monkeypatch, form):
    Path("a.txt").write_bytes(SAVED[form])
    for piece in (4, 5, 6, 7, 1000):  # so that a piece ends inside every sequence
        monkeypatch.setattr(reading, "PIECE", piece)
        text = read_text("a.txt")
        assert str(text) == CLEAN
        assert (text.vocabulary, text.digest) == (as_text(CLEAN).vocabulary, as_text(CLEAN).digest)


@pytest.mark.parametrize(
    ("data", "place"),
    [
        (b"a\x92b", "0x92 at offset 1"),
        (b"ab\x00\x01\x02", "0x00 at offset 2"),
        ("ab".encode("utf-16-le"), "0x00 at offset 1"),
        (b"\xef\xbb\xbfa\x92", "0x92 at offset 4"),
        (b"a" * 65535 + b"\xe6\x97x", "0xe6 at offset 65535"),
        (b"ab\xe6\x97", "0xe6 at offset 2"),
    ],
    ids=["cp1252", "binary", "unmarked utf-16", "after a mark", "between pieces", "cut off"],
)
def test_another_encoding_names_the_file_the_offset_and_the_cure(refused, data, place):
    Path("odd.txt").write_bytes(data)
    line = refused("train odd.txt --out m")
    assert "odd.txt" in line and place in line and "--encoding" in line


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("año\n".encode() * 20_000 + b"a\0b\n", "NUL on line 20001"),
        ("año\n".encode() + b"\xff", "mend that place"),
        ("año\n".encode() + b"a" * 70_000 + b"\xc3", "mend that place"),
        ("ab".encode("utf-16") + b"c", "mend that place"),
    ],
    ids=["NUL", "stray byte", "cut off", "marked"],
)
def test_a_flaw_in_unicode_text_is_not_blamed_on_its_encoding(refused, data, cause):
    Path("odd.txt").write_bytes(data)
    line = refused("train odd.txt --out m")
    assert cause in line and "cp1252" not in line


@pytest.mark.parametrize("end", ["\n", "\r", "\r\n"])
def test_another_encoding_is_not_guessed_and_its_line_is_shown(refused, monkeypatch, end):
    Path("mac.txt").write_bytes(f"one{end}two{end}a café noir{end}four".encode("mac-roman"))
    line = refused("train mac.txt --out m")
    assert r"line 3 reads 'a caf\x8e noir'" in line and "--encoding" in line and "1252" not in line
    assert "café" in str(read_text("mac.txt", encoding="mac-roman"))
    monkeypatch.setattr(reading, "PIECE", 4)  # so that a piece ends inside a line's end
    assert "line 3 reads" in refused("train mac.txt --out m")


def test_an_encoding_can_be_given_and_a_mark_overrules_it(folder):
    Path("a").write_bytes(b"a\x92b\n")
    Path("b").write_bytes("日\n".encode("utf-16"))
    assert str(read_text("a", "b", encoding="cp1252")) == "a’b\n日\n"
    for name in ("klingon", "base64"):
        with pytest.raises(ValueError, match=f"no text encoding called '{name}'"):
            read_text("a", encoding=name)


def test_raw_bytes_are_left_as_they_are(folder):
    data = b"\xef\xbb\xbf\x00\r\n\xff"
    Path("a").write_bytes(data)
    assert str(read_text("a", raw=True)).encode("latin-1") == data


def test_a_folder_is_read_in_order_without_hidden_files_models_or_outputs(folder):
    Path("books/more").mkdir(parents=True)
    names = ["b.txt", "a.txt", "more/c.md", ".DS_Store", "Thumbs.db", "m.safetensors", "log"]
    for name in names:
        Path("books", name).write_text(name)
    assert str(read_text("books", exclude=["books/log"])) == "a.txt\nb.txt\nmore/c.md\n"
    Path("empty").mkdir()
    with pytest.raises(ValueError, match="empty holds no text"):
        read_text("empty")


def test_a_dash_is_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(SAVED["utf-16-le mark"])))
    assert str(read_text("-")) == CLEAN


def test_the_built_in_text_repeats_no_paragraph():
    paragraphs = str(read_text()).split("\n\n")
    assert len(paragraphs) == len(set(paragraphs)) > 1000


@pytest.mark.parametrize(("symbols", "size"), [(256, 1), (257, 2), (70_000, 4)])
def test_ids_are_as_small_as_the_vocabulary_allows(symbols, size):
    string = "".join(chr(0xF0000 + i) for i in np.random.default_rng(0).permutation(symbols))
    text = as_text(string)
    assert text.ids.itemsize == size and str(text) == string


def test_reading_takes_about_two_bytes_for_each_character(folder):
    Path("big").write_bytes("🙂".encode() + b"all work and no play\n" * 500_000)
    tracemalloc.start()
    text = read_text("big")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5 * len(text)
