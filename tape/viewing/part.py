"""The part of a tape that a drawing shows, as boxes and arrows."""

import operator
from typing import NamedTuple

from tape.core import Entry, Tape, Tensor, validation
from tape.viewing.labels import counted, kind_of_input, label_tensors, printable

MOST_ENTRIES = 100


class Box(NamedTuple):
    """An entry with its results, or one tensor that comes from outside the drawn entries."""

    kind: str  # "op", "leaf", "constant", or "earlier" for a result of an entry that is left out
    title: str
    position: int | None
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


class Part(NamedTuple):
    boxes: list[Box]  # each after those that it reads
    entries: dict[int, Entry]  # by position on the tape
    labels: dict[Tensor, str]
    notes: list[str]  # what is left out


def choose_part(
    tape: Tape, start: int, limit: int, most_arrows: int | None = None, most_tensors: int = 32
) -> Part:
    """At most `limit` entries from position `start`, which counts from the end if negative.

    Each has at most `most_tensors` inputs, and as many results.
    """
    if not tape.recording:
        raise RuntimeError("a graph made with record=False keeps nothing to draw; use Graph()")
    entries, start, limit = list(tape), operator.index(start), operator.index(limit)
    if limit < 1:
        raise ValueError(f"limit must be at least 1, not {limit}")
    if start >= max(len(entries), 1):
        raise ValueError(f"start is {start}, but the tape has only {len(entries)} entries")

    part = Part([], {}, label_tensors(tape), [])
    drawn: set[Tensor] = set()
    arrows = 0
    for position in range(len(entries))[start:][:limit]:
        entry = entries[position]
        inputs, outputs = entry.inputs[:most_tensors], entry.outputs[:most_tensors]
        arrows += len(inputs)
        if most_arrows is not None and arrows > most_arrows:
            break
        for x in dict.fromkeys(x for x in inputs if x not in drawn):
            is_earlier = x.requires_grad and validation.is_result_of(tape, x)
            kind = "earlier" if is_earlier else kind_of_input(x)
            part.boxes.append(Box(kind, kind, None, (), (x,)))
        part.boxes.append(Box("op", printable(entry.name), position, inputs, outputs))
        part.entries[position] = entry
        drawn.update(inputs, outputs)

    if len(part.entries) < len(entries):
        part.notes.append(
            f"Only entries {min(part.entries)} to {max(part.entries)} of {len(entries)} are drawn. "
            "Pass start= and limit= for another part."
        )
    wide = sum(max(len(e.inputs), len(e.outputs)) > most_tensors for e in part.entries.values())
    if wide:
        part.notes.append(
            f"Only the first {most_tensors} inputs and results of an entry are drawn, "
            f"which cuts {counted(wide, 'entry', 'entries')} short."
        )
    return part
