"""The settings of a run: what each means, what it may be, and how the defaults fit the text."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, NamedTuple

import tape
from tape import optim
from tape.charrnn.data.batches import training_length
from tape.charrnn.network import CELLS, Shape
from tape.charrnn.options import Option, options_of

DEFAULTS: dict[str, Any] = {"cell": "lstm", "layers": 1, "val_fraction": 0.1, "seed": 0, "words": 0}
MOST_VALIDATED = 1 << 17  # characters, however long the held-out text is

# Batch size and sequence length, for texts below each length.
_BATCHES = (1e5, (16, 32)), (5e5, (24, 40)), (4e6, (32, 50)), (math.inf, (32, 64))
_LIST_READING = 2  # times a text's: items start afresh, and so are harder to learn by heart
_GENTLER = {"rnn": 0.3, "gru": 0.6, "mlstm": 0.6, "nested-mlstm": 0.6, "indrnn": 0.3}  # times lr


class Method(NamedTuple):
    """A choice of `--optimizer`, with its defaults for an LSTM of 256 units."""

    build: Callable[..., Any]
    lr: float
    weight_decay: float = 0.0
    pace: float = 1.0  # its steps in the time of one of AdamW's


OPTIMIZERS = {
    "soap": Method(partial(optim.SOAP, max_precond_dim=2**31), 0.015, 0.15, 0.75),
    "adamw": Method(partial(optim.AdamW, betas=(0.9, 0.99)), 0.01, 0.1),
    "adam": Method(partial(optim.Adam, betas=(0.9, 0.99)), 0.01),
    "rmsprop": Method(partial(optim.RMSprop, alpha=0.95), 0.005),
    "adagrad": Method(optim.Adagrad, 0.1),
    "adadelta": Method(optim.Adadelta, 5.0),
    "sgd": Method(partial(optim.SGD, momentum=0.9), 1.0),
    "powerball": Method(optim.Powerball, 0.2),
    "powersign": Method(optim.PowerSign, 1.0),
    "addsign": Method(optim.AddSign, 1.0),
}


@dataclass(frozen=True)
class Settings:
    """What a run was started with. Each is a keyword of `train` and an option of `tape train`."""

    cell: Annotated[str, Option("the recurrent cell (default: lstm)", choices=CELLS)]
    layers: Annotated[int, Option("recurrent layers (default: 1)", 1, 1000)]
    hidden: Annotated[int, Option("units in each layer")]
    embedding: Annotated[int, Option("numbers that stand for each character")]
    batch_size: Annotated[int, Option("passages or items read side by side")]
    seq_length: Annotated[int, Option("characters of each passage in one step")]
    steps: Annotated[int, Option("updates of the weights in the whole run")]
    optimizer: Annotated[str, Option("the method (default: soap or adamw)", choices=OPTIMIZERS)]
    lr: Annotated[float, Option("the learning rate at its peak", 0, math.inf, "()")]
    weight_decay: Annotated[float, Option("the pull of each weight towards 0", 0, math.inf)]
    dropout: Annotated[float, Option("the share of each layer's outputs dropped in training", 0, 1)]
    val_fraction: Annotated[float, Option("the share that is held out (default: 0.1)", 0, 1)]
    seed: Annotated[int, Option("fixes the first weights and all chance (default: 0)", 0, math.inf)]
    val_every: Annotated[int, Option("steps between validations")]
    save_every: Annotated[int, Option("steps between saves")]
    threads: Annotated[int, Option("CPU threads (default: all, or OMP_NUM_THREADS)", 1, 1024, "[]")]
    words: Annotated[int, Option("so many common words are single symbols", 0, 100_000, "[]")] = 0

    def shape(self, vocabulary: int, labels: int = 0) -> Shape:
        return Shape(self.cell, self.layers, self.hidden, self.embedding, vocabulary, labels)


SETTINGS = options_of(Settings)


def checked(given: Mapping[str, object]) -> dict[str, Any]:
    """The settings that are not None, once each is seen to be possible."""
    if unknown := [name for name in given if name not in SETTINGS]:
        raise TypeError(f"there is no setting {unknown[0]!r}; there are {', '.join(SETTINGS)}")
    return {name: SETTINGS[name].check(name, one) for name, one in given.items() if one is not None}


def steps_for(epochs: float, length: int, batch_size: int, seq_length: int) -> int:
    return math.ceil(epochs * (length - 1) / (batch_size * seq_length))


def choose(
    given: Mapping[str, Any],
    characters: int,
    ranks: int = 1,
    length: int = 0,
    item: int | None = None,
) -> Settings:
    """Fill in what was not given, to suit a text of this many characters.

    The characters read in all grow with the square root of the text, and the width with its
    fifth root: a short text is read many times by a small network, and a long one once or less.
    `length` is the symbols that are trained on, and `item` those of a mean item, if it is a list.
    """
    s = {**DEFAULTS, **given}
    epochs, default = s.pop("epochs", None), s.setdefault
    n = training_length(characters, s["val_fraction"])
    length = length or n
    default("threads", tape.get_num_threads())
    H = default("hidden", min(32 * max(2, round(8 * (n / 1e6) ** 0.2)), 512))
    E = default("embedding", min(H, 64))
    lanes, window = next(batch for limit, batch in _BATCHES if n < limit)
    if item is not None:
        if "seq_length" in s:
            raise ValueError("the items set the length, so --seq-length cannot go with a list")
        lanes, window = max(8, min(128, 2 * lanes * window // item)), item
    T = default("seq_length", min(length - 1, window))
    B = default("batch_size", max(ranks, min((length - 1) // T, lanes)))
    # SOAP learns a short text by heart, and costs too much if a step is small beside the weights.
    pays = n >= 2.5e5 and s["cell"] in ("lstm", "gru") and 2 * max(H, E) <= B * T
    method = OPTIMIZERS[default("optimizer", "soap" if pays else "adamw")]
    reading = method.pace * min(3100 * math.sqrt(n), 16 * n, 5e7)
    reading *= length / n * (1 if item is None else _LIST_READING)
    steps = steps_for(epochs, length, B, T) if epochs else max(100, _rounded(reading / (B * T)))
    passes = default("steps", steps) * B * T / length

    lr = method.lr * min(2, math.sqrt(256 / H)) * _GENTLER.get(s["cell"], 1)
    default("lr", float(f"{lr:.2g}"))
    default("weight_decay", round(method.weight_decay * min(1, passes / 3), 3))
    default("dropout", round(min(max(0.15 * math.log(passes / 3), 0), 0.5), 2))

    # Validating a character costs a third of training on one: keep that to a twelfth of the run.
    affordable = 4 * min(characters - n, MOST_VALIDATED) / (B * T)
    default("val_every", max(1, _rounded(max(affordable, min(s["steps"] / 20, 1000)))))
    default("save_every", min(max(s["val_every"], 100), 500))
    return Settings(**checked(s))  # with the types that reading them from a file gives


def _rounded(count: float) -> int:
    """Down, to two significant digits."""
    unit: int = 10 ** max(0, len(str(int(count))) - 2)
    return int(count) // unit * unit
