"""The races as a chart: each library's speed as a share of the fastest one's."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.contenders import TITLES
from benchmarks.report import Results, best, duration

_COLOURS = {"tape": "#0b63c5", "torch": "#e69f5c", "jax": "#8fbf9f", "dynet": "#b5a8cf"}
_COLOURS["other"] = "#9dc1e8"
_PANELS = {"One thread": 1, "Each at its best thread count": None}
_GAP = 0.9  # between workloads, in bars


def draw(results: Results, path: Path) -> None:
    races = results.races
    present = {key: [name for name in TITLES if best(races[key], name)] for key in races}
    height = sum(len(names) + _GAP for names in present.values())
    figure = Figure(figsize=(9, 1.4 + 0.17 * height), layout="constrained")
    for axes, (title, threads) in zip(
        figure.subplots(1, 2, sharey=True), _PANELS.items(), strict=True
    ):
        top, middles = 0.0, []
        for workload, names in present.items():
            lanes = [lane for name in names if (lane := best(races[workload], name, threads))]
            fastest = min(lane.median for lane in lanes)
            for y, lane in enumerate(lanes):
                speed, weight = fastest / lane.median, "bold" if lane.median == fastest else None
                axes.barh(top + y, speed, 0.85, color=_COLOURS[lane.contender])
                label = duration(lane.median)
                axes.text(speed + 0.012, top + y, label, va="center", size=8, weight=weight)
            middles.append(top + (len(lanes) - 1) / 2)
            top += len(lanes) + _GAP
        axes.set(xlim=(0, 1.18), ylim=(top - _GAP, -1), xticks=[])
        axes.set_yticks(middles, list(races))
        axes.set_title(title, loc="left", size=11)
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    shown = [name for name in TITLES if any(name in names for names in present.values())]
    keys = [Patch(color=_COLOURS[name], label=TITLES[name]) for name in shown]
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    caption = "Longer is faster: steps per second, scaled to the winner. Labels are a step's time."
    figure.supxlabel(f"{caption}\n{results.machine}", size=8, color="#555555")
    with matplotlib.rc_context({"svg.hashsalt": "tape"}):  # the same results give the same ids
        figure.savefig(path, dpi=150)
