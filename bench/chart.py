"""The README's chart. It shows the ratios of one run, for the rows that are listed here."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

import training

PATH = Path(__file__).parents[1] / "docs" / "speed.svg"
# There is no background, so each colour must show on white and on black.
INK, FASTER, TIED = "#747e8b", "#2f81f7", "#9aa4af"
TIE = 1.1  # a smaller ratio is within the noise of a run
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tensord",  # the same figures give the same file
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 9,
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], INK),
}


class Bar(NamedTuple):
    suite: str
    dataset: str
    name: str  # of the row, as its table has it
    peer: str
    label: str


def _bars(suite: str, dataset: str, name: str, label: str, *peers: str) -> list[Bar]:
    return [Bar(suite, dataset, f"{name}, {dataset}", peer, label) for peer in peers]


def _runs(task: str, label: str, *peers: str) -> list[Bar]:
    return [Bar("training", task, training.TASKS[task].NAME, peer, label) for peer in peers]


GROUPS = {
    "TensorDicts": [
        *_bars("core", "control", "gather 256 rows", "gather 256 rows", "tensordict", "numpy"),
        *_bars("core", "images", "gather 256 rows", "gather 256 images", "tensordict", "numpy"),
        *_bars("core", "control", "stack 16 parts of 32 rows", "stack 16 parts", "tensordict"),
    ],
    "Loading": [
        *_bars(
            *("loading", "fashion", "shuffled epoch, batch 256", "shuffled epoch, 28x28 images"),
            *("DataLoader, two workers", "numpy"),
        ),
        *_bars(
            *("loading", "control", "pass 256 rows to another process"),
            *("pass 256 rows to a process", "torch queue"),
        ),
    ],
    "Replay": [
        *_bars("replay", "control", "add one row", "add one row", "TorchRL", "cpprb"),
        *_bars("replay", "control", "sample(256)", "sample 256 rows", "TorchRL", "cpprb"),
    ],
    "Whole training runs": [
        *_runs(
            *("classifier", "Fashion-MNIST classifier"),
            *("DataLoader, by row, two workers", "DataLoader, by batch, no workers"),
        ),
        *_runs("dqn", "DQN on CartPole", "TorchRL"),
    ],
}
BARS = [bar for group in GROUPS.values() for bar in group]


def figure(ratios: Mapping[tuple[str, str], float]) -> Figure:
    drawing = Figure(figsize=(8, 0.21 * (len(BARS) + 1.4 * len(GROUPS)) + 0.5), layout="tight")
    axes = drawing.add_subplot(xscale="log", frame_on=False, yticks=[])
    margin = {"transform": axes.get_yaxis_transform(), "ha": "right", "va": "center"}
    line = 0.0
    for title, group in GROUPS.items():
        axes.text(0, line, title, weight="bold", **margin)
        for before, bar in zip([None, *group], group, strict=False):
            line += 1
            if not before or before.label != bar.label:
                axes.text(0, line, bar.label, **margin)
            ratio = ratios[bar.name, bar.peer]
            axes.barh(line, ratio - 1, 0.7, left=1, color=FASTER if ratio >= TIE else TIED)
            caption = f"{ratio:.{0 if ratio >= 10 else 1}f}x {bar.peer}"
            axes.text(max(ratio, 1) * 1.05, line, caption, va="center")
        line += 1.4
    shown = [ratios[bar.name, bar.peer] for bar in BARS]
    ticks = [1, 2, 5, 10, 20, 50, 100]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set(xlim=(0.9 * min(1, *shown), 9 * max(shown)), ylim=(line - 0.6, -0.6))
    axes.set_xlabel("The peer's time over tensord's, on a log scale")
    axes.minorticks_off()
    axes.axvline(1, color=INK, linewidth=0.8)
    return drawing


def draw(ratios: Mapping[tuple[str, str], float]) -> None:
    with matplotlib.rc_context(STYLE):
        figure(ratios).savefig(PATH, transparent=True, metadata={"Date": None, "Creator": None})
