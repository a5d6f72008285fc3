"""How a run starts: afresh, from another model's weights, or where it stopped.

Each way refuses what it must before a large array is made or a file is touched.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from tape.charrnn import checkpoint
from tape.charrnn.checkpoint import Checkpoint, Corpus, Header, Progress
from tape.charrnn.data.batches import dataset, split, stretches_for, symbol_counts
from tape.charrnn.data.items import Items, Layout, as_items, for_model
from tape.charrnn.data.symbols import Symbols, commonest_words
from tape.charrnn.data.text import Text, read_text, require_known
from tape.charrnn.network import Network
from tape.charrnn.options import flag
from tape.charrnn.settings import DEFAULTS, choose, steps_for
from tape.charrnn.training.memory import require_memory
from tape.charrnn.training.trainer import Ranks, Trainer

_ARCHITECTURE = ("cell", "layers", "hidden", "embedding", "words")
_FREE_ON_RESUME = ("steps", "val_every", "save_every", "threads")
_TRIALS = 8  # readings of a table that a resumed run tries
_FINE_TUNING = 0.3  # times the usual learning rate, which would wipe out what the weights know
_FEW_EPOCHS = 6  # runs of many more validate worse if they start from the symbols' counts


def new_run(
    text: Text, layout: Layout, given: dict[str, Any], ranks: Ranks,
    parent: Checkpoint | None, extend_vocab: bool,
) -> Trainer:  # fmt: skip
    """A run with a `parent` keeps that model's shape and words, and adds to its labels."""
    learnt = parent.header.text if parent else Layout()
    if layout.is_list or learnt.is_list:
        text = for_model(text, layout, learnt) if parent else as_items(text, layout)
    old = parent.header.symbols if parent else Symbols("", (), (), "")
    if parent:
        if not extend_vocab:
            require_known(text, old.characters, "; add them with --extend-vocab")
        shape = {name: asdict(parent.header.settings)[name] for name in _ARCHITECTURE}
        _require_unchanged(parent, given, shape, "--init-from keeps the network's shape")
        given = given | shape
    if len(text) < 2:
        found = "has one character" if len(text) else "is empty"
        raise ValueError(f"{text.name} {found}; training needs at least 2 characters")

    given = {**DEFAULTS, **given}
    stretches = stretches_for(text, given["val_fraction"])
    training, held_out = split(text, given["val_fraction"], given["seed"], stretches)
    if given["words"] and not parent:
        if text.raw:
            raise ValueError("bytes make no words, so --words cannot go with --bytes")
        old = replace(old, words=commonest_words(training, given["words"]))
    symbols = _extended(old, text)
    data = dataset(training, symbols)
    if data.length < 2:
        raise ValueError(f"{text.name} is one word; training needs at least 2 symbols")

    s = choose(given, len(text), ranks.size, data.length, data.mean_item)
    if parent and "lr" not in given:
        s = replace(s, lr=float(f"{s.lr * _FINE_TUNING:.2g}"))
    corpus = Corpus(
        characters=len(text), sha256=text.digest, bytes=text.raw, encoding=text.encoding,
        length=data.length, include=text.folders.include if text.folders else [],
        stretches=stretches, longest=max(map(len, text.texts)) if isinstance(text, Items) else 0,
        **asdict(text.layout if isinstance(text, Items) else Layout()),
    )  # fmt: skip
    header = Header(symbols, s, corpus, Progress())
    if ranks.share(corpus.sha256) != corpus.sha256:
        raise ValueError(f"rank {ranks.rank} has read another text than rank 0")
    require_memory(s, len(symbols), len(symbols.labels), ranks.size)
    network = Network(header.shape, np.random.default_rng(s.seed))
    if parent:
        rows = [symbols.id_of[one] for one in old.texts] + [*map(symbols.first_id, old.labels)]
        network.inherit(parent.network(), rows)
    elif header.epochs(s.steps) <= _FEW_EPOCHS:  # too few for a bias to learn what is common
        network.expect(symbol_counts(data))
    network.load_state_dict(ranks.share(network.state_dict()))  # unlike CPUs may round differently
    return Trainer(header, network, text, data, held_out, ranks)


def resumed_run(
    text: Text, layout: Layout, given: dict[str, Any], ranks: Ranks, saved: Checkpoint
) -> Trainer:
    path, header, groups = saved
    network, text = saved.network(), _as_before(text, layout, header.text)
    cure = "; to train further on other text, use --init-from"
    if not groups["latest"]:
        raise ValueError(f"{path} holds the best weights alone; to train further, use --init-from")
    require_known(text, header.symbols.characters, cure)
    if not _is_known(text, header.text):
        raise ValueError(f"{text.name} is not the text that {path} was started on{cure}")
    s, changes = header.settings, dict(given)
    if epochs := changes.pop("epochs", None):
        changes["steps"] = steps_for(epochs, header.text.length, s.batch_size, s.seq_length)
    fixed = {name: one for name, one in asdict(s).items() if name not in _FREE_ON_RESUME}
    _require_unchanged(saved, changes, fixed, "to change it, start a new run with --init-from")
    header.settings = s = replace(s, **changes)
    header.version = checkpoint.VERSION
    if s.steps < header.progress.step:
        raise ValueError(
            f"{path} is already at step {header.progress.step:,}, "
            f"so the run cannot end at step {s.steps:,}"
        )
    require_memory(s, len(header.symbols), len(header.symbols.labels), ranks.size)
    training, held_out = split(text, s.val_fraction, s.seed, header.text.stretches)
    data = dataset(training, header.symbols)
    trainer = Trainer(header, network, text, data, held_out, ranks)
    with checkpoint.blaming(path):
        trainer.load_state(groups)
    return trainer


def _as_before(text: Text, layout: Layout, before: Corpus) -> Text:
    """The text or the items of a resumed run. What is not said again is as it was.

    The run has the digest of the right reading. So it may be one that a new run would refuse, or
    one of all of a folder's files, which an `--encoding` can decode even if they are not text.
    """
    if layout.is_list and not before.is_list:
        raise ValueError("this run learns one long text; to make it a list, use --init-from")
    if layout.column is None or str(layout.column) == before.column:
        layout = replace(layout, column=before.column, no_header=before.no_header)
    if layout.label_column is None:
        layout = replace(layout, label_column=before.label_column)

    def read(text: Text, trial: int) -> Text:
        return as_items(text, layout, trial) if before.is_list else text

    def sources() -> Iterator[Text]:
        yield text
        if text.encoding and text.folders and text.folders.skipped:
            with contextlib.suppress(ValueError):
                yield read_text(*text.folders.found, encoding=text.encoding)

    for source in sources():
        for trial in range(_TRIALS if layout.column else 2):
            with contextlib.suppress(ValueError):
                if _is_known(found := read(source, trial), before):
                    return found
    return read(text, 0)  # which raises if it cannot be read; the caller says that it differs


def _is_known(text: Text, before: Corpus) -> bool:
    return (text.digest, len(text)) == (before.sha256, before.characters)


def _extended(old: Symbols, text: Text) -> Symbols:
    """With the text's new characters and labels after the old ones, and with its start."""
    characters = "".join(dict.fromkeys(old.characters + text.vocabulary))
    labels = sorted(set(text.labels) - {"", *old.labels}) if isinstance(text, Items) else []
    start = next((one for one in "\n " if one in text.vocabulary), text.vocabulary[text.ids[-1]])
    return Symbols(characters, old.words, (*old.labels, *labels), start)


def _require_unchanged(
    saved: Checkpoint, given: Mapping[str, object], fixed: Mapping[str, object], cure: str
) -> None:
    for name, value in fixed.items():
        if given.get(name, value) != value:
            raise ValueError(f"{saved.path} has {flag(name)} {value}, not {given[name]}; {cure}")
