"""One offline web page that holds a model: `network.js` runs it, and the other scripts show it."""

import base64
from collections.abc import Mapping

from tape import nn, pages
from tape.charrnn.network import Network

CELLS = ("lstm", "gru", "rnn")
_SCRIPTS = "symbols.js", "network.js", "text.js", "page.js"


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
    return pages.build(__name__, "A network that writes", _SCRIPTS, facts)


def _packed(layer: nn.Module) -> dict[str, str]:
    return {
        name.removesuffix("_l0"): base64.b64encode(weight.astype("<f4").tobytes()).decode()
        for name, weight in layer.state_dict().items()
    }
