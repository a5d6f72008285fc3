"""One offline web page that holds a model: `network.js` runs it, and `page.js` shows it."""

import base64
import hashlib
import json
from importlib import resources
from string import Template
from typing import Any

from tape import Tensor

CELLS = ("lstm", "gru", "rnn")


def html(model: Any) -> str:
    """A page in which a `Model` writes text. It needs no network and no other file."""
    network = model.network
    if network.shape.cell not in CELLS:
        raise ValueError(
            f"a web page can run the cells lstm, gru and rnn, but this model's is "
            f"{network.shape.cell}: train with one of those, or export to .safetensors or .onnx"
        )
    facts = {
        "cell": network.shape.cell,
        "hidden": network.shape.hidden,
        "parameters": network.shape.weight_count(),
        "characters": len(model.vocabulary),
        "symbols": list(model.symbols),
        "labels": list(model.labels),
        "start": model.vocabulary.index(model.start),
        "lines": model.lines,
        "raw": model.raw,
        "embedding": _packed(network.embedding.weight),
        "layers": [
            {name.removesuffix("_l0"): _packed(w) for name, w in layer.named_parameters().items()}
            for layer in network.layers
        ],
        "weight": _packed(network.read_out.weight),
        "bias": _packed(network.read_out.bias),
    }
    # With no "<" in the data, no symbol or label can end the script element that holds it.
    data = json.dumps(facts, separators=(",", ":")).replace("<", "\\u003c")
    css, js = _read("page.css"), _read("network.js") + _read("page.js")
    return Template(_read("page.html")).substitute(
        css=css, css_hash=_hash(css), js=js, js_hash=_hash(js), data=data
    )


def _packed(weight: Tensor) -> str:
    return base64.b64encode(weight.data.astype("<f4").tobytes()).decode()


def _hash(source: str) -> str:
    """What the page's Content-Security-Policy knows its own style and script by."""
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _read(name: str) -> str:
    return resources.files("tape.charrnn").joinpath(name).read_text("utf-8")
