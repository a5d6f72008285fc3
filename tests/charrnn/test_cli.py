import json
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from tape import charrnn


def test_with_no_text_it_trains_on_the_python_reference_and_ends_with_a_sample(run):
    status, out, err = run("train --out m --steps 2 --hidden 8")
    assert status == 0 and "Python language reference" in err and len(out.decode()) >= 500


def test_a_terminal_gets_a_bar(run, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    err = run("train words.txt --out m --steps 5 --hidden 8").err
    assert "\r" in err and "100%" in err and "chars/s" in err


def test_quiet_prints_nothing(run):
    assert run("train words.txt --out m --steps 2 --quiet") == (0, b"", "")


def test_sample_prints_the_text_alone(run, trained):
    status, out, err = run("sample --prime hello --length 3 --threads 1", trained)
    assert (status, err, len(out.decode())) == (0, "", 8) and out.startswith(b"hello")


def test_an_unknown_character_in_the_prime_is_named(run, refused):
    Path("ab").write_text("ab\nba\n")
    run("train ab --out m")
    assert set(run("sample m").out) == set("ab\n")
    assert "does not know: 'Z'" in refused("sample m --prime aZ")


def test_count_and_stop_give_one_sample_to_a_line(run, trained):
    lines = run(r"sample --count 5 --stop \n --seed 0", trained).out.splitlines()
    assert len(lines) == 5 and len(set(lines)) > 1 and all(lines)
    assert run("sample --count 2 --prime 日 --length 1 --top-k 1", trained).out == "日本\n\n日本\n"


def test_a_prime_file_is_cleaned_and_gains_no_newline(run, trained):
    Path("prime").write_bytes("an\u0303o\r\n日".encode("utf-16"))
    assert run("sample --prime-file prime --length 1 --top-p 0.1", trained).out == "año\n日本"


@pytest.mark.parametrize(
    "option",
    ["--temperature -1", "--temperature nan", "--top-k 0", "--top-p 0", "--top-p 1.5",
     "--length -1", "--count 0", "--seed -1", "--stop Z", "--stop=", "--threads 0"],
)  # fmt: skip
def test_an_impossible_sampling_option_is_named(refused, trained, option):
    assert option.split()[0].strip("=") in refused(f"sample --prime hello {option}", trained)


def test_sample_streams_utf_8_in_any_locale_and_ends_quietly_on_a_closed_pipe(launch, trained):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    process = launch(f"sample --prime 日 --top-k 1 --length {10**12}", trained, **ascii_only)
    assert process.stdout.read(6).decode() == "日本"
    process.stdout.close()
    assert process.wait(120) == 0
    assert [line for line in process.stderr if b"compiling" not in line] == []


def test_score_prints_four_figures(run, refused, trained, words):
    expected = asdict(charrnn.load(trained).score(words))
    assert list(expected) == ["loss", "bits_per_char", "perplexity", "characters"]
    assert json.loads(run("score", trained, "words.txt", "--json").out) == expected
    table = dict(line.split() for line in run("score", trained, "words.txt").out.splitlines())
    assert {k: float(v) for k, v in table.items()} == pytest.approx(expected, rel=1e-4)
    Path("empty").touch()
    assert "empty is empty" in refused("score", trained, "empty")


def test_info_describes_the_file_and_spells_out_control_characters(run):
    Path("odd").write_text("a\x1b[2J\n" * 20)
    run("train odd --out m --steps 3 --cell gru --hidden 8 --quiet")
    out = run("info m").out
    assert "gru" in out and r"'\x1b'" in out and "\x1b" not in out
    info = json.loads(run("info m --json").out)
    assert (info["step"], info["hidden"], info["vocabulary"]) == (3, 8, "\n\x1b2J[a")


def test_a_missing_file_or_command_gets_one_line(refused):
    assert r"no\nsuch: No such file" in refused("train --out m", "no\nsuch")
    assert "--out" in refused("train words.txt")
    assert "tape --help" in refused("")


def test_options_may_stand_between_files(run):
    status, _, err = run("train words.txt --out m words.txt --steps 2 --hidden 8")
    assert status == 0 and "2 files" in err


def test_resuming_adds_to_no_file_but_a_log(run, refused):
    run("train words.txt --out m --steps 2 --hidden 8 --log log")
    Path("notes").write_text("mine\n")
    assert "not a training log" in refused("train words.txt --out m --resume --steps 4 --log notes")
    assert Path("notes").read_text() == "mine\n"
    assert run("train words.txt --out m --resume --steps 4 --log log").status == 0


def test_a_log_in_the_text_folder_is_not_text(run, words):
    Path("texts").mkdir()
    Path("texts/words").write_bytes(words.encode())
    run("train texts --out m --steps 2 --hidden 8 --log texts/run")
    assert json.loads(run("score m texts --json").out)["characters"] == len(words)


def test_a_path_is_not_taken_for_the_text(folder, trained):
    with pytest.raises(ValueError, match="read_text"):
        charrnn.load(trained).score("words.txt")
    with pytest.raises(ValueError, match="read_text"):
        charrnn.train(str(folder))


def test_holding_everything_out_is_refused(refused):
    assert "--val-fraction" in refused("train words.txt --out m --val-fraction 0.9999")


def test_closed_streams_give_no_traceback(run, trained, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", None)
        assert run("info", trained).status == 0
        sys.stdout.close()
