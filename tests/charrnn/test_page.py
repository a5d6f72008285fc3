import pytest

from tape import charrnn


def test_the_page_is_one_file_that_may_load_nothing(trained, tmp_path):
    charrnn.load(trained).export(tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text("utf-8")
    assert text.startswith("<!doctype html>") and "default-src 'none'" in text
    assert not any(mark in text for mark in ("unsafe-", "://", " src=", " href="))


def test_another_cell_is_refused_with_the_names_of_the_three(words, tmp_path):
    path = tmp_path / "model.safetensors"
    model = charrnn.train(words, path, cell="indrnn", hidden=4, steps=1, quiet=True)
    with pytest.raises(ValueError, match=r"lstm, gru and rnn.+indrnn"):
        model.export(tmp_path / "page.html")
    assert list(tmp_path.iterdir()) == [path]
