import errno
import json
import os
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest

import tape
from tape import charrnn
from tape.charrnn.settings import OPTIMIZERS
from tape.charrnn.training.trainer import Trainer

SMALL = "--hidden 16 --seq-length 8 --batch-size 4 --dropout 0.2"
TRAIN = f"train words.txt {SMALL} --steps 30 --val-every 4 --save-every 5"


def arrays(path, group):
    return {k: v for k, v in tape.load(path).items() if k.startswith(f"{group}.")}


def log_of(path):
    entries = map(json.loads, Path(path).read_text().splitlines())
    return [{k: v for k, v in entry.items() if "second" not in k} for entry in entries]


@pytest.mark.parametrize("lines", [False, True])
def test_a_short_run_starts_from_how_common_each_symbol_is(lines, monkeypatch):
    monkeypatch.setattr("tape.charrnn.data.batches.PIECE", 7)
    still = {"lr": 1e-9, "val_fraction": 0, "batch_size": 2, "quiet": True}
    model = charrnn.train("aaab to\n" * 9, lines=lines, words=2, epochs=1, **still)
    assert model.symbols == [*"\n abot", "aaab", "to"]
    odds = np.exp(model.network.read_out.bias.data)
    np.testing.assert_allclose(odds / odds[2], [10, 10, 1, 1, 1, 1, 10, 10], rtol=1e-5)
    longer = charrnn.train("aaab to\n" * 9, lines=lines, words=2, epochs=7, **still)
    assert np.ptp(longer.network.read_out.bias.data) < 1


@pytest.fixture
def before_step(monkeypatch):
    """Arrange for `action(trainer)` to happen once, when `step` steps are done."""
    real, planned = Trainer.step, {}

    def step(trainer, *args):
        planned.pop(trainer.progress.step, lambda _: None)(trainer)
        return real(trainer, *args)

    monkeypatch.setattr(Trainer, "step", step)
    return planned.__setitem__


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_learns_at_its_default_rate(optimizer, words):
    model = charrnn.train(words, optimizer=optimizer, hidden=32, steps=100, quiet=True)
    assert model.info()["val_loss"] < 1.2  # the characters' frequencies alone give 2.6


@pytest.mark.parametrize("text", ["", "a"])
def test_too_short_a_text_is_refused_with_the_least_length(refused, text):
    Path("tiny").write_text(text)
    assert "at least 2 characters" in refused("train tiny --out m")


@pytest.mark.parametrize(
    "text", ["aa", "ab", "ab\nba\n", "forty characters, and not one beyond it."]
)
def test_a_tiny_text_gets_sizes_to_fit_and_is_told_them(run, text):
    Path("tiny").write_text(text)
    status, out, err = run("train tiny --out m")
    assert status == 0 and set(out.decode()) <= {*text, "\n"}
    length = charrnn.load("m").settings.seq_length
    assert length < len(text) and f"--batch-size 1 --seq-length {length} " in err


def test_looking_changes_nothing(run):
    run(f"{TRAIN} --out often --val-every 2 --save-every 2 --sample-every 2")
    run(f"{TRAIN} --out never --val-every 99 --save-every 99")
    np.testing.assert_equal(arrays("often", "latest"), arrays("never", "latest"))
    run(f"{TRAIN} --out other --seed 1")
    assert Path("other").read_bytes() != Path("never").read_bytes()


def test_the_best_weights_are_kept_beside_the_latest(folder):
    noise = "".join(np.random.default_rng(0).choice(list("abcdefgh"), 300))
    returned = charrnn.train(noise, "m", steps=100, val_every=5, dropout=0, quiet=True)
    losses = [entry["val_loss"] for entry in returned.history if "val_loss" in entry]
    assert losses[-1] > min(losses) + 0.1
    assert returned.score(noise[270:]).loss == min(losses)
    assert charrnn.load("m").score(noise[270:]).loss == min(losses)


@pytest.mark.parametrize(
    ("number", "options"),
    [
        (signal.SIGINT, "--layers 2 --optimizer adamw"),
        (signal.SIGINT, "--cell gru --optimizer soap --steps 70"),
        (signal.SIGTERM, "--cell mlstm --optimizer rmsprop"),
        (signal.SIGINT, "--cell gru --optimizer sgd --val-fraction 0 --bytes"),
    ],
)
def test_a_signal_saves_and_resuming_ends_in_the_same_bytes(run, before_step, number, options):
    run(f"{TRAIN} {options} --out whole --log whole.log")
    handler = signal.getsignal(number)
    before_step(11, lambda _: signal.raise_signal(number))
    status, _, err = run(f"{TRAIN} {options} --out m --log m.log")
    assert status == 128 + number and "--resume" in err
    assert signal.getsignal(number) is handler
    assert charrnn.load("m").info()["step"] == 12
    assert run("train words.txt --out m --resume --log m.log").status == 0
    assert Path("m").read_bytes() == Path("whole").read_bytes()
    assert log_of("m.log") == log_of("whole.log")


def test_a_killed_run_resumes_to_the_same_bytes(run, launch, wait_for_file):
    line = f"train words.txt {SMALL} --steps 600 --save-every 70 --threads 1"
    process = launch(f"{line} --out m --log m.log")
    wait_for_file("m", process)
    process.kill()
    process.wait()
    assert charrnn.load("m").info()["step"] < 600
    with open("m.log", "a") as log:
        log.write('{"step": 599, "loss": 1}\n{"step": 15')
    run("train words.txt --out m --resume --log m.log")
    run(f"{line} --out whole --log whole.log")
    assert Path("m").read_bytes() == Path("whole").read_bytes()
    assert log_of("m.log") == log_of("whole.log")


def test_resuming_keeps_the_text_and_the_settings_but_can_lengthen_the_run(run, refused, words):
    assert "no m to resume" in refused("train words.txt --out m --resume")
    run(f"{TRAIN} --out m")
    ended = Path("m").read_bytes()
    Path("other").write_bytes(words[::-1].encode())
    assert "--init-from" in refused("train other --out m --resume")
    assert "--hidden 16, not 17" in refused("train words.txt --out m --resume --hidden 17")
    assert "already at step 30" in refused("train words.txt --out m --resume --steps 20")
    assert "already ended" in run(f"{TRAIN} --out m --resume").err
    assert Path("m").read_bytes() == ended
    run("train words.txt --out m --resume --steps 40")
    assert charrnn.load("m").info()["step"] == 40


def test_resuming_remembers_the_encoding_and_skips_its_own_files_in_a_folder(run):
    Path("books").mkdir()
    Path("books/a").write_bytes("l’été\n".encode("cp1252") * 20)
    outputs = "--out books/m --log books/log"
    run(f"train books {outputs} --encoding cp1252 --steps 5")
    assert run(f"train books {outputs} --resume --steps 6").status == 0


def test_other_text_keeps_the_saved_ids_or_extends_them(run, refused):
    for name in ("abc", "abd", "bc"):
        Path(name).write_text(name * 100)
    run("train abc --out m --hidden 8")
    for options in ("--out n --init-from m", "--out m --resume"):
        assert "does not know: 'd'" in refused(f"train abd {options}")
    assert "does not know: 'd'" in refused("score m abd")
    assert "--hidden 8, not 9" in refused("train bc --out n --init-from m --hidden 9")

    run("train bc --out same --init-from m --lr 0.05")
    assert charrnn.load("same").vocabulary == "abc"
    assert charrnn.load("same").sample("bcb", 4, temperature=0) == "bcbcbcb"

    Path("new").write_text("Abd" * 100)
    run("train new --out more --init-from m --extend-vocab --steps 1 --lr 1e-30")
    assert charrnn.load("more").vocabulary == "abcAd"
    for name, old in arrays("m", "best").items():
        np.testing.assert_array_equal(arrays("more", "best")[name][: len(old)], old)


def test_divergence_gives_advice_and_keeps_the_last_good_file(run, before_step):
    before_step(12, lambda trainer: trainer.network.read_out.bias.data.fill(np.nan))
    status, _, err = run(f"{TRAIN} --out m")
    assert status == 1 and "loss is nan" in err and "step 10" in err and "lower --lr" in err
    assert charrnn.load("m").info()["step"] == 10
    kept = Path("m").read_bytes()
    status, _, err = run(f"{TRAIN} --out m --force --lr 1e30")
    assert status == 1 and "diverged" in err and Path("m").read_bytes() == kept


def test_a_full_disk_leaves_the_last_save_whole(run, before_step, monkeypatch, folder):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before_step(7, lambda _: monkeypatch.setattr(os, "fsync", full))
    status, _, err = run(f"{TRAIN} --out m")
    assert status == 1 and err.endswith(f"m: {os.strerror(errno.ENOSPC)}\n")
    assert charrnn.load("m").info()["step"] == 5
    assert sorted(os.listdir(folder)) == ["m", "words.txt"]


def test_a_place_that_cannot_be_written_is_refused_before_training(refused, monkeypatch):
    for options in ("--out none/m", "--out m --log none/log", "--out m --plot none/plot.png"):
        assert "cannot write none/" in refused(f"{TRAIN} {options}")
    assert "is a folder" in refused(f"{TRAIN} --out . --force")

    def denied(**_):  # permissions would not stop root
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(tempfile, "TemporaryFile", denied)
    assert "Permission denied" in refused(f"{TRAIN} --out m")


def test_nothing_is_overwritten_unasked_and_the_text_never(run, refused):
    Path("mine").write_text("precious")
    assert "--force" in refused(f"{TRAIN} --out mine")
    assert "--force" in refused(f"{TRAIN} --out m --log mine")
    assert "not a safetensors file" in refused(f"{TRAIN} --out mine --resume")
    assert Path("mine").read_text() == "precious"
    assert "overwrite the text" in refused(f"{TRAIN} --out words.txt --force")
    assert "overwrite --out" in refused(f"{TRAIN} --out m --log ./m")
    assert run(f"{TRAIN} --out mine --force").status == 0


def test_the_log_the_plot_and_the_plain_lines_agree(run):
    pytest.importorskip("matplotlib")
    err = run(f"{TRAIN} --out m --log log --plot plot.svg").err
    entries = log_of("log")
    assert [entry["step"] for entry in entries] == list(range(1, 31))
    assert [entry["step"] for entry in entries if "val_loss" in entry] == [*range(4, 30, 4), 30]
    assert f"validation {entries[-1]['val_loss']:.4f}" in err and "chars/s" in err
    assert "\r" not in err and "validation" in Path("plot.svg").read_text()


def test_threads_are_set_for_the_run_alone(run, before_step, words):
    seen, before = [], tape.get_num_threads()
    before_step(0, lambda _: seen.append(tape.get_num_threads()))
    charrnn.train(words, steps=1, threads=before + 1, quiet=True)
    assert seen == [before + 1] and tape.get_num_threads() == before


def test_python_callers_are_told_of_likely_slips(folder):
    with pytest.raises(ValueError, match="read_text"):
        charrnn.train("words.txt")
    with pytest.raises(TypeError, match="no setting 'hiden'"):
        charrnn.train(Path("words.txt"), hiden=8)
    with pytest.raises(TypeError, match="whole number"):
        charrnn.train(Path("words.txt"), hidden=8.5)


def test_a_model_file_that_is_busy_for_a_while_does_not_end_the_run(folder, words, monkeypatch):
    def busy(path, *arguments):
        monkeypatch.setattr(tape, "save", save)
        raise PermissionError(13, "Access is denied", path)

    save = tape.save
    monkeypatch.setattr(tape, "save", busy)
    with pytest.warns(UserWarning, match="denied: 'm'; the run goes on"):
        charrnn.train(words, "m", hidden=8, steps=4, save_every=2, quiet=True)
    assert charrnn.load("m").info()["step"] == 4
    monkeypatch.setattr(tape, "save", busy)
    with pytest.raises(PermissionError):
        charrnn.train(words, "m", resume=True, steps=5, quiet=True)


@pytest.mark.parametrize("step", [0, 7], ids=["before a save", "after one"])
def test_a_second_run_on_the_same_files_is_refused(run, before_step, words, folder, step):
    def others(_):
        for more in {}, {"force": True}, {"resume": bool(step)}:
            with pytest.raises(FileExistsError, match="another run is writing --out"):
                charrnn.train(words, folder / "m", **more)
        with pytest.raises(FileExistsError, match="another run is writing --log"):
            charrnn.train(words, "other", log="log", force=True)
        tried.append(step)

    tried = []
    before_step(step, others)
    assert run(f"{TRAIN} --out m --log log").status == 0 and tried
    assert sorted(os.listdir()) == ["log", "m", "words.txt"]


def test_a_run_in_another_process_holds_its_file_until_it_dies(launch, wait_for_file, run, refused):
    first = launch(f"{TRAIN} --out m --steps 1000000 --quiet")
    wait_for_file("m", first)
    assert "another run is writing --out m" in refused("train words.txt --out m --resume")
    first.kill()
    first.wait()
    assert run(f"{TRAIN} --out m --force").status == 0
    assert sorted(os.listdir()) == ["m", "words.txt"]


@pytest.mark.parametrize("step", [2, 7])
def test_without_locks_a_run_does_not_overwrite_another(run, before_step, words, monkeypatch, step):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", unsupported)
    before_step(step, lambda _: charrnn.train(words, "m", force=True, hidden=8, steps=2))
    status, _, err = run(f"{TRAIN} --out m")
    assert status == 1 and "another run has written --out m" in err
    assert charrnn.load("m").settings.hidden == 8


@pytest.mark.parametrize("given", [{}, {"dropout": 0, "weight_decay": 0, "lr": 1}])
def test_whole_numbers_among_the_settings_resume_to_the_same_bytes(
    before_step, words, folder, given
):
    options = {"hidden": 8, "steps": 4, "quiet": True} | given
    assert repr(charrnn.train(words, "whole", **options).settings.dropout) == "0.0"
    before_step(1, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        charrnn.train(words, "parts", **options)
    charrnn.train(words, "parts", resume=True, quiet=True)
    assert Path("parts").read_bytes() == Path("whole").read_bytes()
