"""Layers, cells and sequence layers, and `Module`, which finds their weights."""

from tape.nn import init
from tape.nn.cells import (
    DeltaRNNCell,
    GRUCell,
    IndRNNCell,
    LSTMCell,
    MultiplicativeLSTMCell,
    NestedLSTMCell,
    RNNCell,
)
from tape.nn.fused import GRU, LSTM, RNN
from tape.nn.layers import Conv1d, ElementwiseMultiplication, Embedding, LayerNorm, Linear
from tape.nn.module import Module
from tape.nn.recurrent import Recurrent

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Conv1d",
    "DeltaRNNCell",
    "ElementwiseMultiplication",
    "Embedding",
    "GRUCell",
    "IndRNNCell",
    "LSTMCell",
    "LayerNorm",
    "Linear",
    "Module",
    "MultiplicativeLSTMCell",
    "NestedLSTMCell",
    "RNNCell",
    "Recurrent",
    "init",
]
