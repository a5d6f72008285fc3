"""One step of the network as ONNX."""

import json
from typing import Any

import numpy as np

import tape
from tape.charrnn.network import Network
from tape.charrnn.reading import PathLike
from tape.charrnn.symbols import Symbols


def write_onnx(path: PathLike, network: Network, symbols: Symbols, **facts: Any) -> None:
    """docs/model-file.md describes its inputs, outputs and metadata."""
    facts |= {"vocabulary": symbols.characters, "symbols": symbols.texts}
    facts |= {"labels": symbols.labels, "start": symbols.start}
    tape.onnx.export(
        network, np.zeros((1, 1), np.int64), network.zero_state(1), path=path,
        input_names=["ids", "state"], output_names=["logits", "next_state"],
        metadata={name: json.dumps(value) for name, value in facts.items()},
    )  # fmt: skip
