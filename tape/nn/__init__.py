"""Layers, cells and sequence layers, and `Module`, which finds their weights.

module      `Module`, with `loading`, which checks new values for its parameters
layers      layers without a state; `attention` and `crf` hold one more each
sequential  layers and functions, one after another
cells       recurrent cells, which `recurrent` runs over a sequence
fused       stacks of ops over whole sequences, such as `LSTM`
init        initialisers
building    what the constructors share; `inputs` is the same for the calls
"""

from tape.nn import init
from tape.nn.attention import MultiheadAttention
from tape.nn.cells import (
    DeltaRNNCell,
    GRUCell,
    IndRNNCell,
    LayerNormLSTMCell,
    LSTMCell,
    MultiplicativeLSTMCell,
    NestedLSTMCell,
    RNNCell,
    SLSTMCell,
)
from tape.nn.crf import CRF
from tape.nn.fused import GRU, LSTM, RNN, MinGRU
from tape.nn.layers import Conv1d, ElementwiseMultiplication, Embedding, LayerNorm, Linear, RMSNorm
from tape.nn.module import Module
from tape.nn.recurrent import Recurrent
from tape.nn.sequential import Sequential

__all__ = [
    "CRF",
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
    "LayerNormLSTMCell",
    "Linear",
    "MinGRU",
    "Module",
    "MultiheadAttention",
    "MultiplicativeLSTMCell",
    "NestedLSTMCell",
    "RMSNorm",
    "RNNCell",
    "Recurrent",
    "SLSTMCell",
    "Sequential",
    "init",
]

from tape.habits import explain_names as _explain_names

_explain_names(globals())
