"""`Model`: a trained network with its symbols, which writes text and scores it."""

import itertools
import json
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal, overload

import numpy as np

import tape
from tape import files
from tape.charrnn import checkpoint, inspection, page
from tape.charrnn.data import items
from tape.charrnn.data.batches import dataset
from tape.charrnn.data.items import BREAK, END, Column, Items, LabelColumn, Layout, Lines, NoHeader
from tape.charrnn.data.text import Include, Source, Text, as_text, refuse_path, require_known
from tape.charrnn.inference.adapting import RATE, evaluate_adapting
from tape.charrnn.inference.scoring import Score, evaluate
from tape.charrnn.inference.writing import Picker, Writer
from tape.charrnn.network import Network
from tape.charrnn.options import Option, checks_options
from tape.charrnn.settings import Settings
from tape.files import FilePath

USUAL_LENGTH = 500  # characters of a sample that is no item
_MOST_MISSES = 1000  # items in a row that `unlike` rules out

Seed = int | np.random.Generator | None
Unknown = Annotated[
    str, Option("what to do with unknown characters (default: error)", choices=("error", "skip"))
]


class Model:
    """The best weights of a run, from `train` or `load`.

    `symbols` are what the network's outputs stand for: the characters, and then any words. The ids
    of the `labels` follow theirs. `start` is the character that it is shown first, if no label is,
    and `lines` says whether it learnt a list of items, and not one long text.

    A model that was trained on raw bytes writes `bytes`; any other writes `str`.
    """

    def __init__(self, header: checkpoint.Header, network: Network) -> None:
        self._header, self.network, self._symbols = header, network, header.symbols
        self.symbols, self.labels = list(header.symbols.texts), list(header.symbols.labels)
        self.start, self.lines = header.symbols.start, header.text.lines

    @property
    def vocabulary(self) -> str:
        """The characters that it knows, in the order of their ids."""
        return self._symbols.characters

    @property
    def raw(self) -> bool:
        """Whether its characters stand for bytes."""
        return self._header.text.bytes

    @property
    def settings(self) -> Settings:
        return self._header.settings

    @property
    def history(self) -> list[dict[str, float]]:
        """The loss curves: each entry has a "step", a "loss" and at times a "val_loss"."""
        return [dict(entry) for entry in self._header.progress.history]

    def __repr__(self) -> str:
        s = self.settings
        return f"<Model: {s.cell} {s.layers}x{s.hidden}, {len(self._symbols)} symbols>"

    def info(self) -> dict[str, Any]:
        """What `tape info` prints."""
        text, progress = self._header.text, self._header.progress
        return {
            "format_version": self._header.version,
            "parameters": self.network.shape.weight_count(),
            "step": progress.step,
            "epochs": round(self._header.epochs(progress.step), 2),
            "best_step": progress.best_step,
            "val_loss": progress.best_loss,
            **asdict(self.settings),
            "characters": text.characters,
            "bytes": text.bytes,
            "lines": text.lines,
            "labels": list(self.labels),
            "vocabulary_size": len(self.vocabulary),
            "vocabulary": self.vocabulary,
        }

    def sample(
        self, prime: Source = "", length: int | None = None, *, temperature: float = 0.8,
        top_k: int | None = None, top_p: float | None = None, stop: Source | None = None,
        seed: Seed = None, label: str | None = None, unlike: Source | None = None,
        beam: int | None = None, unknown: str = "error", count: int | None = None,
        column: str | int | None = None, no_header: bool = False, lines: bool = False,
    ) -> Any:  # fmt: skip
        """`prime` and `length` new characters, or fewer if `stop` comes or the item ends.

        By default that is 500 characters, or a whole item. With a `count` it is a list of so many.
        `streams` describes the other keywords.
        """
        if length is None and not self.lines:
            length = USUAL_LENGTH
        streams = self.streams(
            prime, length, count=1 if count is None else count, temperature=temperature,
            top_k=top_k, top_p=top_p, stop=stop, seed=seed, label=label, unlike=unlike, beam=beam,
            unknown=unknown, column=column, no_header=no_header, lines=lines,
        )  # fmt: skip
        samples = [(b"" if self.raw else "").join(stream) for stream in streams]
        return samples[0] if count is None else samples

    def stream(
        self, prime: Source = "", length: int | None = None, *, temperature: float = 0.8,
        top_k: int | None = None, top_p: float | None = None, stop: Source | None = None,
        seed: Seed = None, **more: Any,
    ) -> Iterator[Any]:  # fmt: skip
        """As `sample`, but one character at a time; without a `length` it need never end."""
        more |= {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        return next(self.streams(prime, length, stop=stop, **more))

    @checks_options
    def streams(
        self,
        prime: Source = "",
        length: Annotated[
            int | None, Option("new characters (default: 500, or a whole item)", 0)
        ] = None,
        *,
        count: Annotated[int, Option("how many samples (default: 1, or 20 items)")] = 1,
        temperature: Annotated[
            float, Option("0 takes the likeliest, 1 the true odds (default: 0.8)", 0, math.inf)
        ] = 0.8,
        top_k: Annotated[int | None, Option("draw among the N likeliest characters")] = None,
        top_p: Annotated[
            float | None, Option("draw among the likeliest with this share of the odds", 0, 1, "(]")
        ] = None,
        stop: Annotated[Source | None, Option(r"end after this text; \n is a newline")] = None,
        seed: Annotated[Seed, Option("the same seed gives the same text", 0, math.inf)] = None,
        label: Annotated[str | None, Option("write in this label's style")] = None,
        beam: Annotated[
            int | None, Option("draw nothing, and search this wide for the best", 1, 1000, "[]")
        ] = None,
        unknown: Unknown = "error",
        unlike: Annotated[
            Source | None, Option("leave out the items that this file holds", metavar="FILE")
        ] = None,
        lines: Lines = False,
        column: Column = None,
        no_header: NoHeader = False,
    ) -> Iterator[Iterator[Any]]:
        """`count` samples, each a character at a time.

        A `temperature` of 1 draws from the model's own odds, and 0 always takes the likeliest.
        `top_k` draws among that many likeliest symbols, and `top_p` among the fewest that hold that
        share of the probability. `beam` draws nothing, and searches for the likeliest texts. `stop`
        ends a text. The items of `unlike` are left out; `column`, `no_header` and `lines` say how
        to read them, as in `train`.
        """
        opening, ending = self._prime(prime, unknown), self._ending(stop)
        unwanted = self._unwanted(unlike, Layout(lines, column, None, no_header), opening)
        if self.lines and length is None:
            length = max(max(items.LONG, self._header.text.longest) - len(opening), 0)
        start, rng = self._writer.choices(opening, label), np.random.default_rng(seed)
        picker = partial(Picker, len(self._symbols), rng, temperature, top_k, top_p)
        shared = picker()  # by items, which are too short to use up a store of noise

        def cut(characters: Iterable[str]) -> Iterator[str]:
            """Up to the length, the end of an item, or the end of `ending`."""
            recent = ""
            for character in itertools.islice(characters, length):
                if self.lines and character == END:
                    return
                yield character
                if ending and (recent := (recent + character)[-len(ending) :]) == ending:
                    return

        def draw() -> Iterator[str]:
            return cut(self._writer.walk(start, shared if self.lines else picker()))

        def ended(text: str, new: int) -> str | None:
            is_over = len(text) >= (length or 0) or (self.lines and text.endswith(END))
            is_stopped = ending and ending in text[-new - len(ending) :]
            return "".join(cut(text)) if is_over or is_stopped else None

        texts: Iterable[Iterable[str]]
        if beam is None:
            texts = (_new(draw, unwanted) if unwanted else draw() for _ in range(count))
        elif length is None:
            raise ValueError("beam search needs a length")
        else:
            texts = self._writer.search(start, beam, count, ended, unwanted)
        return (map(self._spelled, itertools.chain(opening, text)) for text in texts)

    @checks_options
    def probabilities(
        self, prime: Source = "", *, label: str | None = None, unknown: Unknown = "error"
    ) -> dict[Any, float]:
        """Each symbol's chance to come next. After part of a word, the rest of one is a symbol too.

        For a list model "\\n" is the item's end, and U+2028 a line break within it.
        """
        choices = self._writer.choices(self._prime(prime, unknown), label)
        odds: dict[str | bytes, float] = {}
        for text, chance in zip(choices.texts, np.exp(choices.log_odds).tolist(), strict=True):
            key = text.encode("latin-1") if self.raw else text
            odds[key] = odds.get(key, 0.0) + chance
        return odds

    @overload
    def score(
        self, text: Source, *, lines: bool = ..., column: Column = ..., label_column: Column = ...,
        no_header: bool = ..., each: Literal[False] = ..., unknown: str = ...,
        include: Include = ..., adapt: bool = ..., adapt_lr: float | None = ...,
    ) -> Score: ...  # fmt: skip

    @overload
    def score(
        self, text: Source, *, lines: bool = ..., column: Column = ..., label_column: Column = ...,
        no_header: bool = ..., each: bool, unknown: str = ...,
        include: Include = ..., adapt: bool = ..., adapt_lr: float | None = ...,
    ) -> Any: ...  # fmt: skip

    @checks_options
    def score(
        self,
        text: Source,
        *,
        lines: Lines = False,
        column: Column = None,
        label_column: LabelColumn = None,
        no_header: NoHeader = False,
        each: Annotated[bool, Option("each item, best first; with --json, in order")] = False,
        unknown: Unknown = "error",
        include: Include = None,
        adapt: Annotated[bool, Option("go on learning from the text that has been scored")] = False,
        adapt_lr: Annotated[
            float | None, Option(f"the learning rate of --adapt (default: {RATE})", 0, math.inf)
        ] = None,
    ) -> Score | list[dict[str, object]]:
        """A `Score` for predicting each character of `text` from those before it.

        A list model takes the text as items, as does any model with `lines`, `column` or `each`.
        With `each` the result is a list that has a dict of "text" and "loss" for each item.
        `include` chooses among the files of a folder, as in `read_text`.

        With `adapt`, a copy of the network learns from each short stretch once that has been
        scored, at the rate `adapt_lr`. This is dynamic evaluation (Krause et al. 2018), and its
        loss is not to be compared with an ordinary one. The model itself does not change.
        """
        refuse_path("score", text)
        if adapt_lr is not None and not adapt:
            raise ValueError("--adapt-lr is the learning rate of --adapt, and so needs it")
        text = as_text(text, self.raw, include=include)
        layout = Layout(lines, column, label_column, no_header)
        if text.folders and text.folders.skipped:
            warnings.warn(text.folders.note(), stacklevel=3)
        if not len(text):
            raise ValueError(f"{text.name} is empty: there is nothing to score")
        if self.lines or each or layout.is_list:
            if END not in self.vocabulary:
                raise ValueError("the model has seen no line's end, and so cannot score items")
            text = items.for_model(text, layout, self._header.text)
        if not len(known := self._known(text, unknown)):
            raise ValueError(f"the model knows no character of {text.name}")
        data = dataset(known, self._symbols)
        if adapt:
            rate = RATE if adapt_lr is None else adapt_lr
            nats, characters = evaluate_adapting(self.network, data, rate)
        else:
            nats, characters = evaluate(self.network, data)
        if not math.isfinite(loss := float(nats.sum() / len(known))):
            cure = "; try a lower --adapt-lr" if adapt else ""
            raise FloatingPointError(f"the model's state overflows on this text{cure}")
        if each and isinstance(text, Items):
            pairs = zip(text.texts, (nats / characters).tolist(), strict=True)
            return [{"text": self._spelled(item), "loss": loss} for item, loss in pairs]
        return Score(loss, loss / math.log(2), math.exp(min(loss, 709)), len(known))

    def export(self, path: FilePath, *, force: bool = False) -> None:
        """Write the best weights alone, an ONNX model or a web page, by the path's suffix."""
        if Path(path).exists() and not force:
            raise FileExistsError(f"{path} exists; --force overwrites it")
        facts = {  # docs/model-file.md describes them
            "lines": self.lines, "bytes": self.raw, "vocabulary": self.vocabulary,
            "symbols": self.symbols, "labels": self.labels, "start": self.start,
        }  # fmt: skip
        match Path(path).suffix.lower():
            case ".safetensors":
                checkpoint.write(path, self._header, best=self.network.state_dict())
            case ".onnx":
                tape.onnx.export(
                    self.network, np.zeros((1, 1), np.int64), self.network.zero_state(1), path=path,
                    input_names=["ids", "state"], output_names=["logits", "next_state"],
                    dynamic_axes={"ids": {0: "time", 1: "batch"}, "state": {1: "batch"}},
                    metadata={name: json.dumps(value) for name, value in facts.items()},
                )  # fmt: skip
            case ".html":
                facts["longest"] = max(items.LONG, self._header.text.longest)
                with files.atomic_write(path) as file:
                    file.write(page.html(self.network, facts).encode())
            case _:
                raise ValueError(f"{path} must end in .safetensors, .onnx or .html")

    @checks_options
    def inspect(
        self,
        text: Source,
        out: FilePath,
        *,
        reach: inspection.Reach = 100,
        label: Annotated[str | None, Option("the label of items that have none")] = None,
        lines: Lines = False,
        column: Column = None,
        label_column: LabelColumn = None,
        no_header: NoHeader = False,
        unknown: Unknown = "error",
        include: Include = None,
        force: Annotated[bool, Option("overwrite the page if it exists")] = False,
    ) -> None:
        """Write to `out` an offline web page about the first 2,000 characters of `text`.

        It shows what the model expected at each, what its units held, and which of the `reach`
        symbols before it the prediction rests on. The text is read as by `score`. `force`
        overwrites a file, but never a model or the text.
        """
        refuse_path("inspect", text)
        text = as_text(text, self.raw, include=include)
        layout = Layout(lines, column, label_column, no_header)
        inspection.check_destination(out, text, force)
        if text.folders and text.folders.skipped:
            warnings.warn(text.folders.note(), stacklevel=3)
        if len(text) and (self.lines or layout.is_list):
            text = items.for_model(text, layout, self._header.text)
        known = self._known(opening := inspection.opening(text, self._symbols), unknown)
        html = inspection.html(
            self.network, self._symbols, known, total=len(text),
            skipped=len(opening) - len(known), label=label, reach=reach,
        )  # fmt: skip
        with files.atomic_write(out) as file:
            file.write(html.encode())

    @cached_property
    def _writer(self) -> Writer:
        return Writer(self.network, self._symbols, self.lines)

    def _spelled(self, text: str) -> str | bytes:
        return items.spelled(text, self.raw) if self.raw or self.lines else text

    def _prime(self, prime: Source, unknown: str) -> str:
        text = as_text(prime, self.raw, "the prime")
        if self.lines:
            item = str(text).strip(END)  # a file's last newline would end the item
            text = Text([item if self.raw else item.replace(END, BREAK)], text.name, self.raw)
        return str(self._known(text, unknown))

    def _ending(self, stop: Source | None) -> str:
        if stop is None:
            return ""
        if not len(text := as_text(stop, self.raw, "--stop")):
            raise ValueError("--stop must have at least one character")
        require_known(text, self.vocabulary)
        return str(text)

    def _known(self, text: Text, unknown: str) -> Text:
        """The text or the items, if need be without the characters that the model lacks."""
        new = dict.fromkeys(map(ord, set(text.vocabulary) - set(self.vocabulary)))
        if unknown == "error" or not new:
            require_known(text, self.vocabulary, "; --unknown skip passes over them")
            return text
        kept: Text
        if isinstance(text, Items):
            kept = Items([one.translate(new) for one in text.texts], text.labels, text, text.layout)
        else:
            kept = Text([str(text).translate(new)], text.name, text.raw)
        count = len(text) - len(kept)
        noun = ("byte" if self.raw else "character") + "s" * (count > 1)
        warnings.warn(f"skipped {count:,} unknown {noun} in {text.name}", stacklevel=4)
        return kept

    def _unwanted(self, unlike: Source | None, layout: Layout, opening: str) -> set[str]:
        """What must not follow the prime."""
        if unlike is None:
            if layout.is_list:
                raise ValueError("--column, --no-header and --lines need an --unlike to read")
            return set()
        if not self.lines:
            raise ValueError("--unlike leaves out items, so it needs a model trained with --lines")
        refuse_path("unlike", unlike)
        text = as_text(unlike, self.raw, "--unlike")
        taken = items.for_model(text, layout, self._header.text).texts if len(text) else []
        return {item.removeprefix(opening) for item in taken if item.startswith(opening)}


def load(path: FilePath) -> Model:
    """The model in a file from `train`, with the weights that validated best."""
    saved = checkpoint.read(path)
    return Model(saved.header, saved.network())


def _new(draw: Callable[[], Iterator[str]], unwanted: set[str]) -> str:
    for _ in range(_MOST_MISSES):
        if (text := "".join(draw())) not in unwanted:
            return text
    raise ValueError(
        f"the model wrote {_MOST_MISSES:,} items in a row that --unlike holds, and so cannot find "
        "new ones; raise --temperature, shorten the prime, or train on more items"
    )
