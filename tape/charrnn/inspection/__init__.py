"""One offline web page that shows what a model does on a text.

excerpt    the part of the text that the page holds, as ids
activity   the forward pass: predictions, states and gates
gradients  which earlier symbols each prediction rests on
packing    the numbers as text, within the page's size
data.js    reads them; `finding.js` looks for what is worth seeing; `views.js` and `page.js` show it
"""

import json
import os
from pathlib import Path
from typing import Annotated

import numpy as np

from tape import files, pages
from tape.charrnn.data.items import Items
from tape.charrnn.data.symbols import Symbols
from tape.charrnn.data.text import Text
from tape.charrnn.inspection import activity, gradients, packing
from tape.charrnn.inspection.excerpt import excerpt_of, opening
from tape.charrnn.network import Network
from tape.charrnn.options import Option
from tape.files import FilePath

__all__ = ["Reach", "check_destination", "html", "opening"]

Reach = Annotated[
    int, Option("follow each gradient back this many symbols (default: 100)", 1, 500, "[]")
]

MOST_BYTES = 9_900_000  # of the data, which leaves room for the scripts and styles in 10 MB
_SCRIPTS = "../page/symbols.js", "data.js", "finding.js", "views.js", "page.js"


def check_destination(out: FilePath, text: Text, force: bool) -> None:
    """Refuse, before any work is done, a path that cannot or must not be written."""
    path = Path(out)
    if path.exists():
        sources = (os.fstat(0) if name == "-" else os.stat(name) for name in text.files)
        if any(os.path.samestat(path.stat(), source) for source in sources):
            raise ValueError(f"{out} holds the text that is inspected; choose another --out")
        if _holds_arrays(path):
            raise ValueError(f"{out} is a model file; choose another --out")
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--out is a web page, so {out} must end in .html")
    if path.exists() and not force:
        raise FileExistsError(f"{out} exists; --force overwrites it")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent} to write {path.name} in")


def _holds_arrays(path: Path) -> bool:
    try:
        files.load_metadata(path)
    except ValueError:
        return False
    return True


def html(
    network: Network, symbols: Symbols, text: Text, *, total: int, skipped: int,
    label: str | None, reach: int,
) -> str:  # fmt: skip
    """The page about `text`: the known characters from the start of one that has `total`."""
    excerpt = excerpt_of(text, symbols, label)
    seen = activity.run(network, excerpt)
    reach = min(reach, int(excerpt.depths.max()))
    kinds, units = activity.units(network, excerpt, seen.states)

    used = np.union1d(excerpt.ids, seen.expected).tolist()
    names = [*symbols.texts, *symbols.labels]
    facts = {
        "name": os.path.basename(text.name), "lines": isinstance(text, Items), "bytes": text.raw,
        "words": bool(symbols.words), "cell": network.shape.cell, "layers": network.shape.layers,
        "hidden": network.shape.hidden,
        "symbols": {i: names[i] for i in used}, "firstLabel": len(symbols), "kinds": kinds,
        "total": total, "skipped": skipped, "reach": reach,
    }  # fmt: skip
    room = MOST_BYTES - len(json.dumps(facts).replace("<", "\\u003c"))
    count, bits = packing.plan(room, len(excerpt.ids), len(units), reach, seen.expected.shape[1])
    is_squeezed, excerpt = count < len(excerpt.ids), excerpt.first(count)
    N = len(excerpt.ids)
    facts |= {
        "squeezed": is_squeezed,
        "ids": packing.text(excerpt.ids, "<u4"),
        "depths": packing.text(excerpt.depths, "<u4"),
        "surprise": packing.text(seen.surprise[:N], "<f4"),
        "ranks": packing.text(seen.ranks[:N], "<u4"),
        "expected": packing.text(seen.expected[:N], "<u4"),
        "chances": packing.text(seen.chances[:N], "<f4"),
        "shares": packing.shares(gradients.norms(network, excerpt, seen.states, reach)),
        "units": packing.units(units[:, :N], bits),
    }
    return pages.build(__name__, "Inside a network", _SCRIPTS, facts)
