import errno
import io
import sys

import pytest

from tape.charrnn.training import outputs


class ClosedPipe(io.FileIO):
    """As on Windows."""

    def write(self, _):
        raise OSError(errno.EINVAL, "Invalid argument")


@pytest.fixture
def closed(tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "_WINDOWS", True)
    with ClosedPipe(tmp_path / "pipe", "w") as file:
        yield io.TextIOWrapper(file, "utf-8", write_through=True)


@pytest.mark.parametrize("line", ["sample", "info", "info --json"])
def test_a_closed_pipe_on_windows_ends_a_command_quietly(run, trained, closed, monkeypatch, line):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed)
        assert run(line, trained) == (0, b"", "")
        patch.setattr(outputs, "_WINDOWS", False)
        assert run(line, trained).status == 1


def test_a_log_whose_reader_has_gone_does_not_end_the_run(run, closed, monkeypatch):
    monkeypatch.setattr(outputs, "_open_log", lambda *_: closed)
    assert "done in" in run("train words.txt --out m --hidden 8 --steps 2 --log log").err
