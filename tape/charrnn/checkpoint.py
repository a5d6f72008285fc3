"""The model file, as docs/model-file.md describes it. Nothing in one is trusted unchecked."""

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, TypeVar, get_origin, get_type_hints

import numpy as np
from numpy.typing import NDArray

import tape
from tape.charrnn.data.batches import training_length
from tape.charrnn.data.items import Layout
from tape.charrnn.data.symbols import Symbols
from tape.charrnn.network import Network, Shape
from tape.charrnn.settings import SETTINGS, Settings, checked
from tape.files import FilePath

FORMAT, VERSION = "tape.charrnn", 3

_VERSIONS = [str(version) for version in range(1, VERSION + 1)]
_PARTS, _SINCE_2 = ("vocabulary", "start", "settings", "text", "progress"), ("words", "labels")

Arrays = dict[str, NDArray[Any]]
Record = TypeVar("Record")


@dataclass(frozen=True, kw_only=True)
class Corpus(Layout):
    """The text that a run trains on: how to read it again, and to know it."""

    characters: int
    sha256: str
    bytes: bool
    encoding: str | None
    length: int  # the symbols that are trained on
    include: list[str] = field(default_factory=list)  # the patterns that chose a folder's files
    stretches: int = 1  # of a text, each of which has its end held out
    longest: int = 0  # the characters of a list's longest item


@dataclass
class Progress:
    """How far a run has come. `history` has a "step", a "loss" and at times a "val_loss"."""

    step: int = 0
    best_step: int = 0
    best_loss: float | None = None
    loss_sum: float = 0.0  # over the steps since the last entry of the history
    history: list[dict[str, float]] = field(default_factory=list)


@dataclass
class Header:
    """All of a model file but its arrays."""

    symbols: Symbols
    settings: Settings
    text: Corpus
    progress: Progress
    version: int = VERSION  # of the file that it came from

    @property
    def shape(self) -> Shape:
        return self.settings.shape(len(self.symbols), len(self.symbols.labels))

    def epochs(self, steps: int) -> float:
        return steps * self.settings.batch_size * self.settings.seq_length / (self.text.length - 1)


class Checkpoint(NamedTuple):
    """A whole model file. Its arrays are in the groups "best", "latest", "optimizer", "carried"."""

    path: FilePath
    header: Header
    groups: dict[str, Arrays]

    def network(self) -> Network:
        """With the best weights."""
        network = Network(self.header.shape, np.random.default_rng(0))
        with blaming(self.path):
            network.load_state_dict(self.groups["best"])
        return network


def write(path: FilePath, header: Header, **groups: Arrays) -> None:
    parts = asdict(header)
    parts |= parts.pop("symbols")
    parts["vocabulary"] = parts.pop("characters")
    metadata = {name: json.dumps(parts[name], allow_nan=False) for name in _PARTS + _SINCE_2}
    arrays = {f"{group}.{name}": a for group, part in groups.items() for name, a in part.items()}
    tape.save(path, arrays, {"format": FORMAT, "format_version": str(VERSION), **metadata})


def read_header(path: FilePath) -> Header:
    metadata, name = tape.load_metadata(path), os.fspath(path)
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{name} is a safetensors file, but not a model from `tape train`")
    version = metadata.get("format_version", "")
    if version.isdecimal() and version.lstrip("0") not in ("", *_VERSIONS):
        raise ValueError(
            f"{name} has the newer format version {version[:20]}, and this tape reads up to "
            f"version {VERSION}: install a newer tape"
        )
    with blaming(path):
        _require(version in _VERSIONS, "format_version")
        names = _PARTS + _SINCE_2 * (version != "1")
        parts = {name: json.loads(metadata[name]) for name in names}
        for name in "settings", "text", "progress":
            _require(isinstance(parts[name], dict), name)
        _upgrade(parts, int(version))
        return _parsed(parts, int(version))


def read(path: FilePath) -> Checkpoint:
    before, header = None, read_header(path)
    while header != before:  # a run may save between the readings, and so mix two of its steps
        before, arrays, header = header, tape.load(path), read_header(path)
    groups: dict[str, Arrays] = defaultdict(dict)
    for key, array in arrays.items():
        group, _, name = key.partition(".")
        groups[group][name] = array
    asked, held = header.shape.weight_count(), sum(one.size for one in groups["best"].values())
    with blaming(path):
        if asked != held:
            raise ValueError(f"its header asks for {asked:,} weights, and it holds {held:,}")
        if not all(np.isfinite(array).all() for array in groups["best"].values()):
            raise ValueError("some of its weights are NaN or infinite")
    return Checkpoint(path, header, groups)


@contextlib.contextmanager
def blaming(path: FilePath) -> Iterator[None]:
    """An error in making use of a file's contents means that the file is damaged."""
    try:
        yield
    except (KeyError, ValueError, TypeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise ValueError(f"{os.fspath(path)} is damaged: {cause[:300]}") from None


def _upgrade(parts: dict[str, Any], version: int) -> None:
    """Add what an older version did not store."""
    text, settings = parts["text"], parts["settings"]
    if version < 2:  # it knew only one long text of characters
        _require(isinstance(text["characters"], int) and 2 <= text["characters"] < 2**62, "text")
        text["length"] = training_length(text["characters"], checked(settings)["val_fraction"])
        text.update(lines=False, column=None, label_column=None)
        settings["words"] = 0
        parts.update(words=[], labels=[])
    if version < 3:  # each of its tables had a header
        text["no_header"] = False
    parts["text"] = {"include": [], "stretches": 1, "longest": 0} | text


def _parsed(parts: dict[str, Any], version: int) -> Header:
    vocabulary, start, given = parts["vocabulary"], parts["start"], checked(parts["settings"])
    settings = Settings(**{name: given[name] for name in SETTINGS})
    text, progress = _record(Corpus, parts["text"]), _record(Progress, parts["progress"])
    _require(isinstance(vocabulary, str) and len(set(vocabulary)) == len(vocabulary), "vocabulary")
    vocabulary.encode("latin-1" if text.bytes else "utf-8")
    _require(isinstance(start, str) and len(start) == 1 and start in vocabulary, "start")
    _require(2 <= text.characters < 2**62 and 2 <= text.length < 2**62, "text")
    _require(
        1 <= text.stretches <= text.characters and 0 <= text.longest <= text.characters, "text"
    )
    _require(all(isinstance(glob, str) for glob in text.include), "include")
    _require(not text.lines or start == "\n", "start")
    for name in _SINCE_2:
        _require(isinstance(parts[name], list), name)
        _require(all(isinstance(one, str) and one.encode() for one in parts[name]), name)
        _require(len(set(parts[name])) == len(parts[name]), name)
    known = set(vocabulary)
    _require(all(len(word) > 1 and known.issuperset(word) for word in parts["words"]), "words")
    _require(0 <= progress.best_step <= progress.step <= settings.steps, "progress")
    for entry in progress.history:
        _require(isinstance(entry, dict) and entry.keys() >= {"step", "loss"}, "history")
        _require(all(isinstance(value, int | float) for value in entry.values()), "history")
    _require(np.isfinite([progress.loss_sum, progress.best_loss or 0]).all(), "progress")
    symbols = Symbols(vocabulary, tuple(parts["words"]), tuple(parts["labels"]), start)
    return Header(symbols, settings, text, progress, version)


def _record(kind: type[Record], values: dict[str, object]) -> Record:
    """A dataclass from JSON whose values have the types that it declares."""
    types = get_type_hints(kind)
    for key, expected in types.items():
        _require(isinstance(values[key], list if get_origin(expected) is list else expected), key)
    return kind(**{key: values[key] for key in types})


def _require(holds: object, name: str) -> None:
    if not holds:
        raise ValueError(f"the {name} in its header cannot be right")
