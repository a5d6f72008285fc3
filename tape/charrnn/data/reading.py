"""From files as people save them to clean text, a piece at a time."""

import codecs
import contextlib
import io
import os
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from tape.files import FilePath

PIECE = 1 << 16  # bytes or characters handled at once, so that memory stays flat

_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's, and so comes first
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_CLUTTER = {"Thumbs.db", "desktop.ini", "__MACOSX", "__pycache__"}
_FOREIGN = "give its encoding with --encoding (cp1252 or utf-16-le, say), or use --bytes"
_DAMAGED = "what comes before it is {}, so no --encoding will do: mend that place, or use --bytes"
_NUL = (
    "remove it, or keep it with --encoding utf-8. "
    "For UTF-16 give --encoding utf-16-le, and for what is not text, --bytes"
)


def find_files(paths: Iterable[FilePath], exclude: Iterable[FilePath] = ()) -> list[str]:
    """The paths, with each folder replaced by the files below it, in order of name."""
    unwanted = {os.path.realpath(path) for path in exclude}
    files = []
    for path in [os.fspath(path) for path in paths]:
        if path == "-" or not os.path.isdir(path):
            files.append(path)
        elif found := [file for file in _walk(path) if os.path.realpath(file) not in unwanted]:
            files += found
        else:
            raise ValueError(f"the folder {path} holds no text files")
    return files


def is_log(path: FilePath) -> bool:
    """Whether a file starts as those from `--log` do."""
    with open(path, "rb") as file:
        line = file.readline(1000)
    return line.startswith(b'{"step": ') and b'"chars_per_second"' in line


def _walk(folder: str) -> Iterator[str]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name in _CLUTTER:
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from _walk(entry.path)
        elif (
            entry.is_file() and Path(entry.name).suffix != ".safetensors" and not is_log(entry.path)
        ):
            yield entry.path


def read_pieces(path: str, encoding: str | None = None, raw: bool = False) -> Iterator[str]:
    """A file's clean text; "-" is standard input. If `raw`, each byte is one character."""
    with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
        if raw:
            while block := file.read(PIECE):
                yield block.decode("latin-1")
        else:
            yield from clean(_decode(file, name_of(path), encoding))


def name_of(path: str) -> str:
    return "standard input" if path == "-" else path


def _decode(file: BinaryIO, name: str, given: str | None) -> Iterator[str]:
    try:
        "a".encode(given or "utf-8")
    except LookupError:
        raise ValueError(f"--encoding: there is no text encoding called {given!r}") from None
    block, end = file.read(PIECE), 0
    marked = next((encoding for mark, encoding in _MARKS if block.startswith(mark)), None)
    encoding = marked or given or "utf-8"
    decoder = codecs.getincrementaldecoder(encoding)()
    lines, plain = 1, True  # `plain` is ASCII so far, which says nothing about the encoding
    while True:
        if not (marked or given) and (zero := block.find(0)) >= 0:
            line = lines + block.count(b"\n", 0, zero)
            raise ValueError(
                f"{name} has a NUL on line {line} (byte 0x00 at offset {end + zero}); {_NUL}"
            )
        end += len(block)
        try:
            yield (text := decoder.decode(block, final=not block))
        except UnicodeDecodeError as error:
            offset = end - len(error.object) + error.start
            where = f"byte {error.object[error.start]:#04x} at offset {offset}"
            sure = marked or not (given or (plain and error.object[: error.start].isascii()))
            cure = _DAMAGED.format(encoding) if sure else _FOREIGN
            raise ValueError(f"{name} is not {encoding} text: {where}; {cure}") from None
        except UnicodeError as error:
            raise ValueError(f"{name} is not {encoding} text: {error}; {_FOREIGN}") from None
        lines, plain = lines + text.count("\n"), plain and text.isascii()
        if not block:
            return
        block = file.read(PIECE)


def clean(pieces: Iterable[str]) -> Iterator[str]:
    r"""The same text with no byte-order marks, "\n" for every line end, and composed accents.

    >>> "".join(clean(["\ufeffan", "\u0303o\r", "\n"]))
    'año\n'
    """
    newlines, held = io.IncrementalNewlineDecoder(None, translate=True), ""
    for piece in pieces:
        text = held + newlines.decode(piece.replace("\ufeff", ""))
        cut = _last_letter(text)  # held back, because its accents may come in the next piece
        held = text[cut:]
        yield unicodedata.normalize("NFC", text[:cut])
    yield unicodedata.normalize("NFC", held + newlines.decode("", final=True))


def _last_letter(text: str) -> int:
    """The last place at which a character does not combine with the one before it."""
    for place in reversed(range(max(0, len(text) - 64), len(text))):
        hangul_tail = "\u1160" <= text[place] <= "\u11ff"
        if not hangul_tail and not unicodedata.category(text[place]).startswith("M"):
            return place
    return max(0, len(text) - 64)
