"""The part of a tape that a drawing shows."""

import operator
from typing import NamedTuple

from tape.core import Entry, Tape, Tensor, validation
from tape.viewing.labels import counted, kind_of_input


class Part(NamedTuple):
    entries: dict[int, Entry]  # by position on the tape, with only the tensors that are drawn
    kinds: dict[Tensor, str]  # "leaf", "constant", "result", or "earlier" if its entry is left out
    notes: list[str]  # what is left out


def choose_part(tape: Tape, start: int, limit: int, most_tensors: int = 32) -> Part:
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

    part, wide = Part({}, {}, []), 0
    for position in range(len(entries))[start:][:limit]:
        entry = entries[position]
        inputs, outputs = entry.inputs[:most_tensors], entry.outputs[:most_tensors]
        wide += max(len(entry.inputs), len(entry.outputs)) > most_tensors
        part.entries[position] = entry._replace(inputs=inputs, outputs=outputs)
        for x in inputs:
            is_earlier = x.requires_grad and validation.is_result_of(tape, x)
            part.kinds.setdefault(x, "earlier" if is_earlier else kind_of_input(x))
        part.kinds.update(dict.fromkeys(outputs, "result"))

    if len(part.entries) < len(entries):
        part.notes.append(
            f"Only entries {min(part.entries)} to {max(part.entries)} of {len(entries)} are drawn. "
            "Pass start= and limit= for another part."
        )
    if wide:
        part.notes.append(
            f"Only the first {most_tensors} inputs and results of an entry are drawn, "
            f"which cuts {counted(wide, 'entry', 'entries')} short."
        )
    return part
