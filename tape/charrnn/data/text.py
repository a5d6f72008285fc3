"""`Text`: a corpus held as one small integer per character."""

import copy
import hashlib
import itertools
import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tape.charrnn.data import reading
from tape.charrnn.data.reading import PIECE
from tape.charrnn.options import Option
from tape.files import FilePath

Ids = NDArray[np.integer]
_SHEETS = ".xlsx", ".xls", ".ods", ".numbers"

Include = Annotated[
    str | Sequence[str] | None,
    Option("in a folder, read only such files; may be repeated", metavar="GLOB", repeats=True),
]


class Folders(NamedTuple):
    """How the folders among a text's paths were read."""

    include: list[str]
    found: list[str]  # all the files, with those that are not text
    skipped: list[str]  # those that are not
    hidden: int  # files and folders

    def note(self) -> str:
        """What was skipped, if anything was."""
        count, names = len(self.skipped), ", ".join(self.skipped[:3])
        kind = "file that is" if count == 1 else "files that are"
        parts = [f"{count:,} {kind} not text ({names}{', ...' * (count > 3)})"] if count else []
        if self.hidden:
            kind = "file or folder" if self.hidden == 1 else "files or folders"
            parts.append(f"{self.hidden:,} hidden {kind}")
        return "skipped " + " and ".join(parts) if parts else ""


class Text:
    """Clean text, from `read_text`. `len` counts its characters, and `str` spells it out.

    `vocabulary` holds the distinct characters in order, and `ids` index it. In a `raw` text the
    characters U+0000 to U+00FF stand for bytes.
    """

    def __init__(
        self, pieces: Iterable[str], name: str, raw: bool = False, encoding: str | None = None
    ) -> None:
        self.name, self.raw, self.encoding = name, raw, encoding
        self.files: list[str] = []
        self.folders: Folders | None = None
        self._ends: list[int] = []  # of each file
        # Until the vocabulary is known the text waits as UTF-8: a `str` with one emoji in it
        # would take four bytes for every character.
        waiting: deque[bytes] = deque()
        seen, length = np.zeros(sys.maxunicode + 1, bool), 0
        for piece in pieces:
            waiting.append(piece.encode())
            seen[_code_points(piece)] = True
            length += len(piece)
        points = np.flatnonzero(seen)
        self.vocabulary = "".join(map(chr, points))
        id_of: Ids = np.zeros(len(seen), id_type(len(points)))
        id_of[points] = np.arange(len(points))
        self.ids: Ids = np.empty(length, id_of.dtype)
        while waiting:
            ids = id_of[_code_points(waiting.pop().decode())]
            self.ids[length - len(ids) : length] = ids
            length -= len(ids)

    def __len__(self) -> int:
        return len(self.ids)

    def __str__(self) -> str:
        return "".join(self.pieces())

    def pieces(self) -> Iterator[str]:
        """The text, spelled out a little at a time."""
        points = _code_points(self.vocabulary)
        for start in range(0, len(self), PIECE):
            yield points[self.ids[start : start + PIECE]].tobytes().decode("utf-32-le")

    @property
    def digest(self) -> str:
        """The SHA-256 of its UTF-8."""
        digest = hashlib.sha256()
        for piece in self.pieces():
            digest.update(piece.encode())
        return digest.hexdigest()

    def passages(self, spans: Sequence[tuple[int, int]]) -> "Text":
        """The characters from each start to its end, joined, with the same vocabulary."""
        joined, parts = copy.copy(self), [self.ids[start:end] for start, end in spans]
        joined.ids, joined._ends = np.concatenate(parts) if len(parts) > 1 else parts[0], []
        return joined

    def parts(self) -> Iterator[tuple[str, str]]:
        """The name and the text of each file."""
        whole, names = str(self), map(reading.name_of, self.files)
        for start, end in itertools.pairwise([0, *(self._ends or [len(self)])]):
            yield next(names) if self._ends else self.name, whole[start:end]

    def __repr__(self) -> str:
        return f"<Text: {self.name}, {len(self):,} {'bytes' if self.raw else 'characters'}>"


Source = Text | str | bytes | os.PathLike[str]


def read_text(
    *paths: FilePath,
    encoding: str | None = None,
    raw: bool = False,
    exclude: Iterable[FilePath] = (),
    include: Include = None,
) -> Text:
    """Read files, folders and "-", which is standard input, as one text.

    Files are UTF-8 unless a byte-order mark or `encoding` says otherwise. Line ends and accents
    are made uniform, and a missing last newline is added. `raw` takes the bytes as they are.
    With no path, this is the language reference that comes with Python.

    A folder is read without what is hidden, models, training logs, the files in `exclude` and,
    unless `raw`, files that are not text. `include` is a pattern such as "*.py", or several: a file
    in a folder is then read only if its name or its path there matches one.
    """
    globs = [include] if isinstance(include, str) else list(include or ())
    if globs and not any(map(os.path.isdir, paths)):
        raise ValueError("--include chooses among the files of a folder, and no folder is named")
    if raw and encoding:
        raise ValueError("--bytes decodes nothing, so it cannot go with --encoding")
    if not paths:
        reference = _python_reference()
        name = "the Python language reference"
        return as_text(reference.encode() if raw else reference, raw, name)
    files, folders = _find(paths, globs, exclude, encoding, raw)
    if not raw and (sheet := next((one for one in files if one.lower().endswith(_SHEETS)), None)):
        raise ValueError(f"{sheet} is a spreadsheet's own file; save it as CSV")
    name = reading.name_of(files[0]) if len(files) == 1 else f"the text of {len(files)} files"
    ends: list[int] = []
    text = Text(_joined(files, encoding, raw, ends), name, raw, encoding)
    text.files, text.folders, text._ends = files, folders, ends
    return text


def _find(
    paths: Iterable[FilePath], globs: list[str], exclude: Iterable[FilePath], encoding: str | None,
    raw: bool,
) -> tuple[list[str], Folders | None]:  # fmt: skip
    """The paths, with each folder replaced by the text files below it."""
    unwanted = {os.path.realpath(path) for path in exclude}
    files, found, skipped, hidden = list[str](), list[str](), list[str](), list[int]()
    for path in [os.fspath(path) for path in paths]:
        below = texts = [path]
        if path != "-" and os.path.isdir(path):
            below, count = reading.files_below(path, globs)
            below = [file for file in below if os.path.realpath(file) not in unwanted]
            texts = [file for file in below if raw or reading.is_text(file, encoding)]
            others = sorted(set(below) - set(texts))
            if not texts:
                matching = f" that match --include {' or '.join(globs)}" if globs else ""
                note = Folders(globs, below, others, count).note()
                raise ValueError(
                    f"the folder {path} holds no text files{matching}" + f"; {note}" * bool(note)
                )
            skipped += others
            hidden.append(count)
        files += texts
        found += below
    return files, Folders(globs, found, skipped, sum(hidden)) if hidden else None


def _joined(files: list[str], encoding: str | None, raw: bool, ends: list[int]) -> Iterator[str]:
    length = 0
    for file in files:
        last, has_lines = "\n", len(files) > 1
        for piece in filter(None, reading.read_pieces(file, encoding, raw)):
            last, has_lines = piece[-1], has_lines or "\n" in piece
            length += len(piece)
            yield piece
        if has_lines and last != "\n" and not raw:
            length += 1
            yield "\n"
        ends.append(length)


def _python_reference() -> str:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ValueError("this Python comes without its language reference: name a text") from None
    paragraphs = re.split(r"\n\s*\n", "\n\n".join(topics.values()))
    return "\n\n".join(dict.fromkeys(part.strip("\n") for part in paragraphs)) + "\n"


def refuse_path(caller: str, source: Source) -> None:
    """A string is the text itself, so one that looks like a path and is one must be a mistake."""
    if not isinstance(source, str) or len(source) > 4096 or not source.strip("./"):
        return
    if os.path.exists(source) and (caller == "train" or "." in source or "/" in source):
        raise ValueError(f"{caller} takes the text itself; to read it, pass read_text({source!r})")


def as_text(
    source: Source, raw: bool | None = None, name: str = "the text", include: Include = None
) -> Text:
    """`source` for a model of bytes (`raw`), of characters, or of whichever it holds (None)."""
    if isinstance(source, os.PathLike):
        return read_text(source, raw=bool(raw), include=include)
    if include:
        raise ValueError("include needs the Path of a folder; or else pass it to read_text")
    if isinstance(source, str) and raw:
        source = source.encode()
    if isinstance(source, str):
        text = Text(reading.clean(_cut(source)), name)
    elif isinstance(source, bytes):
        text = Text(_cut(source.decode("latin-1")), name, raw=True)
    elif isinstance(source, Text):
        text = source
    else:
        raise TypeError(f"{name} must be a str, bytes, Path or Text, not {type(source).__name__}")
    if raw is not None and text.raw != raw:
        wanted, given = ("bytes", "characters") if raw else ("characters", "bytes")
        raise ValueError(f"the model reads {wanted}, but {text.name} was read as {given}")
    return text


def _cut(text: str) -> Iterator[str]:
    return (text[start : start + PIECE] for start in range(0, len(text), PIECE))


def require_known(text: Text, vocabulary: str, cure: str = "") -> None:
    if new := sorted(set(text.vocabulary) - set(vocabulary)):
        kind = ("byte" if text.raw else "character") + "s" * (len(new) > 1)
        raise ValueError(
            f"{text.name} has {len(new)} {kind} that the model does not know: "
            f"{quoted(new, text.raw)}{cure}"
        )


def quoted(symbols: Sequence[str], raw: bool, most: int = 100) -> str:
    """Characters for a message: quoted, with control characters spelled out."""
    shown = [f"{ord(one):#04x}" if raw else repr(one) for one in symbols[:most]]
    rest = len(symbols) - len(shown)
    return " ".join(shown) + (f" and {rest:,} more" if rest else "")


def id_type(count: int) -> np.dtype[np.integer]:
    """The smallest type that has so many ids."""
    return np.min_scalar_type(max(count - 1, 0))


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
