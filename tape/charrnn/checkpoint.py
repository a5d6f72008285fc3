"""The model file, as docs/model-file.md describes it. Nothing in one is trusted unchecked."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, get_type_hints

import numpy as np
from numpy.typing import NDArray

import tape
from tape.charrnn import settings as options
from tape.charrnn.network import Network
from tape.charrnn.reading import PathLike
from tape.charrnn.settings import Settings

FORMAT, VERSION = "tape.charrnn", 1

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Corpus:
    """The text that a run trains on: how to read it again, and to know it."""

    characters: int
    sha256: str
    bytes: bool
    encoding: str | None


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

    vocabulary: str
    start: str  # the character that the network is shown before any text
    settings: Settings
    text: Corpus
    progress: Progress


def write(path: PathLike, header: Header, groups: Mapping[str, Arrays]) -> None:
    metadata = {name: json.dumps(value, allow_nan=False) for name, value in asdict(header).items()}
    arrays = {f"{group}.{name}": a for group, part in groups.items() for name, a in part.items()}
    tape.save(path, arrays, {"format": FORMAT, "format_version": str(VERSION), **metadata})


def read_header(path: PathLike) -> Header:
    metadata, name = tape.load_metadata(path), os.fspath(path)
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{name} is a safetensors file, but not a model from `tape train`")
    version = metadata.get("format_version", "")
    if version.isdecimal() and version.lstrip("0") not in ("", str(VERSION)):
        raise ValueError(
            f"{name} has the newer format version {version[:20]}, and this tape reads version "
            f"{VERSION}: install a newer tape"
        )
    try:
        _require(version == str(VERSION), "format_version")
        return _parsed({one.name: json.loads(metadata[one.name]) for one in fields(Header)})
    except KeyError as error:
        raise damaged(path, f"its header lacks {error}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise damaged(path, error) from None


def read(path: PathLike) -> tuple[Header, Network, dict[str, Arrays]]:
    """The header, a network with the best weights, and the arrays by group."""
    header, arrays = read_header(path), tape.load(path)
    groups: dict[str, Arrays] = {"best": {}, "latest": {}, "optimizer": {}, "carried": {}}
    for key, array in arrays.items():
        group, _, name = key.partition(".")
        groups.setdefault(group, {})[name] = array
    shape = header.settings.shape(len(header.vocabulary))
    asked, held = shape.weight_count(), sum(array.size for array in groups["best"].values())
    if asked != held:
        raise damaged(path, f"its header asks for {asked:,} weights, and it holds {held:,}")
    if not all(np.isfinite(array).all() for array in groups["best"].values()):
        raise damaged(path, "some of its weights are NaN or infinite")
    network = Network(shape, np.random.default_rng(0))
    try:
        network.load_state_dict(groups["best"])
    except (ValueError, TypeError) as error:
        raise damaged(path, error) from None
    return header, network, groups


def damaged(path: PathLike, cause: object) -> ValueError:
    return ValueError(f"{os.fspath(path)} is damaged: {str(cause)[:300]}")


def _parsed(parts: dict[str, Any]) -> Header:
    vocabulary, start = parts["vocabulary"], parts["start"]
    text, progress = _record(Corpus, "text", parts), _record(Progress, "progress", parts)
    _require(isinstance(parts["settings"], dict), "settings")
    given = options.checked(parts["settings"])
    settings = Settings(**{one.name: given[one.name] for one in fields(Settings)})
    _require(isinstance(vocabulary, str) and len(set(vocabulary)) == len(vocabulary), "vocabulary")
    vocabulary.encode("latin-1" if text.bytes else "utf-8")
    _require(isinstance(start, str) and len(start) == 1 and start in vocabulary, "start")
    _require(2 <= text.characters < 2**62, "text")
    _require(0 <= progress.best_step <= progress.step <= settings.steps, "progress")
    for entry in progress.history:
        _require(isinstance(entry, dict) and entry.keys() >= {"step", "loss"}, "history")
        _require(all(isinstance(value, int | float) for value in entry.values()), "history")
    _require(np.isfinite([progress.loss_sum, progress.best_loss or 0]).all(), "progress")
    return Header(vocabulary, start, settings, text, progress)


def _record(kind: type, name: str, parts: dict[str, Any]) -> Any:
    """A dataclass from JSON whose values have the types that it declares."""
    _require(isinstance(parts[name], dict), name)
    types = get_type_hints(kind)
    for key, expected in types.items():
        _require(isinstance(parts[name][key], list if key == "history" else expected), key)
    return kind(**{key: parts[name][key] for key in types})


def _require(holds: object, name: str) -> None:
    if not holds:
        raise ValueError(f"the {name} in its header cannot be right")
