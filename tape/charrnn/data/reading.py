"""From files as people save them to clean text, a piece at a time."""

import codecs
import contextlib
import io
import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatch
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
_CONTROL = re.compile(rb"(?s)[\x00-\x08\x0e-\x19\x1c-\x1f]|\x1a.")  # bytes that no text has
_SHOWN = 40  # bytes of a line on either side of one that cannot be decoded
_FOREIGN = "name the encoding that it was saved in with --encoding, or use --bytes"
_DAMAGED = "what comes before it is {}, so no --encoding will do: mend that place, or use --bytes"
_NUL = (
    "remove it, or keep it with --encoding utf-8. "
    "For UTF-16 give --encoding utf-16-le, and for what is not text, --bytes"
)


def files_below(folder: str, include: Sequence[str]) -> tuple[list[str], int]:
    """A folder's files in order of name, and how many hidden files and folders are left out."""
    globs = [form for glob in include for form in (glob, glob.replace("**/", ""))]
    files, hidden = list[str](), 0
    for entry in _walk(folder):
        names = entry.name, os.path.relpath(entry.path, folder), os.path.normpath(entry.path)
        if _is_hidden(entry.name):
            hidden += 1
        elif not globs or any(fnmatch(name, glob) for name in names for glob in globs):
            is_ours = Path(entry.name).suffix == ".safetensors" or is_log(entry.path)
            files += [] if is_ours else [entry.path]
    return files, hidden


def is_text(path: str, given: str | None) -> bool:
    """Whether a file starts as text does. One in the wrong encoding does, and fails later."""
    with open(path, "rb") as file:
        block = file.read(PIECE)
    try:
        return "\0" not in codecs.getincrementaldecoder(_encoding(block, given))().decode(block)
    except UnicodeError:
        return not _CONTROL.search(block)


def is_log(path: FilePath) -> bool:
    """Whether a file starts as those from `--log` do."""
    with open(path, "rb") as file:
        line = file.readline(1000)
    return line.startswith(b'{"step": ') and b'"chars_per_second"' in line


def _walk(folder: str) -> Iterator[os.DirEntry[str]]:
    """The files, and the hidden folders, which it does not enter."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if _is_hidden(entry.name) or entry.is_file():
            yield entry
        elif entry.is_dir(follow_symlinks=False):
            yield from _walk(entry.path)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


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


def _marked(start: bytes) -> str | None:
    return next((encoding for mark, encoding in _MARKS if start.startswith(mark)), None)


def _encoding(start: bytes, given: str | None) -> str:
    try:
        "a".encode(given or "utf-8")
    except LookupError:
        raise ValueError(f"--encoding: there is no text encoding called {given!r}") from None
    return _marked(start) or given or "utf-8"


def _decode(file: BinaryIO, name: str, given: str | None) -> Iterator[str]:
    block, end = file.read(PIECE), 0
    marked, encoding = _marked(block), _encoding(block, given)
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    lines, plain = 1, True  # `plain` is ASCII so far, which says nothing about the encoding

    def line_after(more: bytes) -> int:
        return lines + newlines.decode(more.decode(encoding, "replace"), final=True).count("\n")

    while True:
        if not (marked or given) and (zero := block.find(0)) >= 0:
            where = f"line {line_after(block[:zero])} (byte 0x00 at offset {end + zero})"
            raise ValueError(f"{name} has a NUL on {where}; {_NUL}")
        end += len(block)
        try:
            yield (text := decoder.decode(block, final=not block))
        except UnicodeDecodeError as error:
            before, rest = error.object[: error.start], error.object[error.start :]
            left = re.split("[\r\n]", before.decode(encoding, "replace"))[-1][-_SHOWN:]
            right = re.split("[\r\n]", rest[:_SHOWN].decode(encoding, "backslashreplace"))[0]
            sure = marked or not (given or (plain and before.isascii()))
            raise ValueError(
                f"{name} is not {encoding} text: line {line_after(before)} reads '{left}{right}' "
                f"(byte {rest[0]:#04x} at offset {end - len(rest)}); "
                + (_DAMAGED.format(encoding) if sure else _FOREIGN)
            ) from None
        except UnicodeError as error:
            raise ValueError(f"{name} is not {encoding} text: {error}; {_FOREIGN}") from None
        lines, plain = lines + newlines.decode(text).count("\n"), plain and text.isascii()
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
