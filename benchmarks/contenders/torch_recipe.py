"""The whole training run in PyTorch that the `recipe` benchmark holds `tape train` against."""

import math
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.workloads import RECIPE as R

_UNTIMED = 5  # first steps, which a shortened run counts once and does not scale up


class Model(nn.Module):
    def __init__(self, V: int) -> None:
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(V, R.E), nn.Dropout(R.dropout)
        self.lstm = nn.LSTM(R.E, R.H, R.layers, dropout=R.dropout)
        self.read_out = nn.Linear(R.H, V)

    def forward(self, window: Tensor, state: list[Tensor] | None) -> tuple[Tensor, list[Tensor]]:
        y, last = self.lstm(self.embedding(window[:-1]), state)
        logits = self.read_out(self.dropout(y)).flatten(0, 1)
        return cross_entropy(logits, window[1:].flatten()), [one.detach() for one in last]


def train(path: Path, steps: int) -> dict[str, float]:
    """Run the first `steps` steps. Returns the seconds that the rest would add, and the loss."""
    torch.manual_seed(0)
    text = path.read_text("utf-8-sig", "replace")
    alphabet, ids = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
    edge = len(ids) * 9 // 10
    training, held_out = _windows(ids[:edge]), _windows(ids[edge:])
    model = Model(len(alphabet))
    adamw = torch.optim.AdamW(
        model.parameters(), R.lr, (0.9, 0.99), weight_decay=R.weight_decay, fused=True
    )
    state, clock = None, []
    for step in range(steps):
        rising, falling = (step + 1) / R.warm_up, (R.steps - step) / (R.steps - R.warm_up)
        adamw.param_groups[0]["lr"] = R.lr * min(rising, falling)
        at = step % len(training)
        loss, state = model(training[at], state if at else None)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        adamw.step()
        adamw.zero_grad()
        clock.append(perf_counter())
    timed = clock[_UNTIMED:]
    remaining = (R.steps - steps) * (timed[-1] - timed[0]) / (len(timed) - 1)

    model.eval()
    state, losses, sizes = None, [], []
    with torch.no_grad():
        for window in held_out:
            loss, state = model(window, state)
            losses.append(loss.item() * (len(window) - 1))
            sizes.append(len(window) - 1)
    return {"remaining": remaining, "loss": math.fsum(losses) / sum(sizes)}


def _windows(ids: np.ndarray) -> list[Tensor]:
    """B streams of text, cut into windows of T + 1 that overlap by one."""
    length = len(ids) // R.B
    if length < 2:
        raise ValueError(f"the text is too short: each part of it needs {2 * R.B} characters")
    streams = torch.from_numpy(ids[: length * R.B].reshape(R.B, length).T.copy())
    return [streams[t : t + R.T + 1] for t in range(0, length - 1, R.T)]
