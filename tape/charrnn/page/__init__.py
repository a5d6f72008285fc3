"""One offline web page that holds a model: `network.js` runs it, and `page.js` shows it."""

import base64
import hashlib
import json
from collections.abc import Mapping
from importlib import resources
from string import Template

from tape import nn
from tape.charrnn.network import Network

CELLS = ("lstm", "gru", "rnn")


def html(network: Network, facts: Mapping[str, object]) -> str:
    """A page in which the network writes, given the `facts` of its symbols. It loads nothing."""
    if network.shape.cell not in CELLS:
        raise ValueError(
            f"a web page can run the cells lstm, gru and rnn, but this model's is "
            f"{network.shape.cell}: train with one of those, or export to .safetensors or .onnx"
        )
    facts = {
        **facts,
        "cell": network.shape.cell,
        "hidden": network.shape.hidden,
        "parameters": network.shape.weight_count(),
        "embedding": _packed(network.embedding),
        "layers": [_packed(layer) for layer in network.layers],
        "readOut": _packed(network.read_out),
    }
    # With no "<" in the data, no symbol or label can end the script element that holds it.
    data = json.dumps(facts, separators=(",", ":")).replace("<", "\\u003c")
    css, js = _read("page.css"), _read("network.js") + _read("page.js")
    return Template(_read("page.html")).substitute(
        css=css, css_hash=_hash(css), js=js, js_hash=_hash(js), data=data
    )


def _packed(layer: nn.Module) -> dict[str, str]:
    return {
        name.removesuffix("_l0"): base64.b64encode(weight.astype("<f4").tobytes()).decode()
        for name, weight in layer.state_dict().items()
    }


def _hash(source: str) -> str:
    """What the page's Content-Security-Policy knows its own style and script by."""
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _read(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text("utf-8")
