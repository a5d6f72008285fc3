"""A folder as a text: which files are read, and what is held out."""

import json
import shutil
import signal
from pathlib import Path

import pytest

import tape
from tape import charrnn
from tape.charrnn import read_text
from tape.charrnn.data.batches import split, stretches_for
from tape.charrnn.training.trainer import Trainer

PICTURE = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
SMALL = "--hidden 8 --steps 12 --val-every 3"


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.fixture
def code(folder):
    write({"src/a.py": "a = 1\n" * 50, "src/lib/b.py": "b = 2\n" * 50, "src/c.md": "# c\n" * 50})
    write({"src/logo.png": PICTURE, "src/.git/config": "secret", "src/.env": "secret"})


def test_files_that_are_not_text_are_skipped_and_counted(run, code):
    write({"src/sheet.xlsx": b"PK\3\4\0\xff", "src/wide.txt": "a\n".encode("utf-16")})
    assert str(read_text("src")) == "a = 1\n" * 50 + "# c\n" * 50 + "b = 2\n" * 50 + "a\n"
    for result in run(f"train src --out m {SMALL}"), run("score m src"):
        assert result.status == 0 and "logo.png" in result.err and "2 hidden" in result.err
        assert "skipped 2 files that are not text" in result.err
    assert len(read_text("src", encoding="latin-1").files) == 4
    assert len(read_text("src", raw=True).files) == 6
    write({"src/no-nul.bin": b"\xff\1\2"})
    assert len(read_text("src").files) == 4


def test_text_in_another_encoding_is_not_skipped_nor_a_file_that_is_named(refused, code):
    assert "logo.png has a NUL" in refused("train src src/logo.png --out m")
    write({"src/old.txt": "café\n".encode("cp1252"), "pictures/a.png": PICTURE})
    assert "old.txt is not utf-8 text" in refused("train src --out m")
    assert "no text files; skipped 1 file that is not text" in refused("train pictures --out m")


@pytest.mark.parametrize(
    ("include", "names"),
    [
        ("*.py", "a.py b.py"),
        ("**/*.py", "a.py b.py"),
        ("b.py", "b.py"),
        ("lib/*", "b.py"),
        ("src/lib/*.py", "b.py"),
        (["*.md", "a.*"], "a.py c.md"),
        ("*", "a.py c.md b.py"),
    ],
)
def test_include_chooses_by_name_or_by_path(code, include, names):
    assert [Path(file).name for file in read_text("src", include=include).files] == names.split()


def test_include_is_a_flag_and_a_keyword_and_is_remembered(run, refused, code):
    run(f"train src --out m {SMALL} --include a.py --include *.md")
    assert charrnn.load("m").info()["characters"] == 500
    assert run("train src --out m --resume --steps 13").status == 0
    assert charrnn.train(Path("src"), "m", resume=True, steps=14, quiet=True).info()["step"] == 14
    assert json.loads(run("score m src --include *.md --json").out)["characters"] == 200
    model = charrnn.train(Path("src"), include="*.py", hidden=8, steps=1, quiet=True)
    assert model.info()["characters"] == model.score(Path("src"), include="*.py").characters == 600
    assert "no text files that match --include *.c" in refused("train src --out n --include *.c")
    assert "no folder is named" in refused("train src/a.py --out n --include *.py")
    with pytest.raises(ValueError, match="pass it to read_text"):
        charrnn.train(read_text("src"), include="*.py")


def test_what_is_held_out_comes_from_all_over_a_folder(run):
    write({f"books/{letter}": letter * 9999 + "\n" for letter in "abcde"})
    text = read_text("books")
    kept, held = map(str, split(text, 0.1, 0, stretches_for(text, 0.1)))
    assert len(held) == 5000 and sorted(kept + held) == sorted(str(text))
    assert all(800 < held.count(letter) < 1200 for letter in "abcde")
    assert "5,000, from 18 places, are held out" in run(f"train books --out m {SMALL}").err
    model = charrnn.load("m")
    assert model.info()["val_loss"] == pytest.approx(model.score(held).loss, rel=1e-6)
    assert "the last 2,000 are held out" in run(f"train books/b books/a --out n {SMALL}").err


def test_a_run_on_a_folder_resumes_to_the_same_bytes(run, code, monkeypatch):
    def step(trainer, signals):
        if trainer.progress.step == 4:
            signal.raise_signal(signal.SIGINT)
        return real(trainer, signals)

    real = Trainer.step
    run(f"train src --out whole {SMALL}")
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", step)
        assert run(f"train src --out parts {SMALL}").status == 130
    run("train src/a.py src/c.md src/lib/b.py --out parts --resume")
    assert Path("whole").read_bytes() == Path("parts").read_bytes()


def test_a_version_2_run_on_a_folder_keeps_its_files_and_its_split(run):
    """0.1 read `b.bin` as Latin-1, and was stopped at step 10. Unstopped, it ended as below."""
    write({"books/a.txt": "tic tac toe\n" * 20, "books/b.bin": b"t\0c\n"})
    write({"books/c.txt": "cat tact\n" * 10})
    shutil.copy(Path(__file__).with_name("version-2-folder.safetensors"), "m")
    assert "the last 34 are held out" in run("train books --out m --resume").err
    expected = {"step": 20, "loss": 2.0834134, "val_loss": 2.1188268}
    assert charrnn.load("m").history[-1] == pytest.approx(expected, rel=1e-4)
    assert tape.load_metadata("m")["format_version"] == "3"
    assert "the last 34 are held out" in run("train books --out m --resume --steps 21").err
