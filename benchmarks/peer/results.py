"""A measured figure, and the table and plot that are made of many."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

OURS, PEER, TRANSFORMERS = "Continuum", "llama.cpp", "transformers"


@dataclass
class Figure:
    title: str
    unit: str
    samples: dict[str, list[float]]
    """By contender; after a comma, a name gives the flags of one of its attempts."""
    notes: dict[str, str] = field(default_factory=dict)

    def best(self, contender: str) -> str | None:
        attempts = [name for name in self.samples if name.partition(",")[0] == contender]
        return max(attempts, key=self._speed, default=None)

    def _speed(self, name: str) -> float:
        median = statistics.median(self.samples[name])
        return median if self.unit.endswith("/s") else 1 / median

    def ratio(self, peer: str) -> float | None:
        """How many times as fast ours is."""
        return self._speed(OURS) / self._speed(name) if (name := self.best(peer)) else None

    def cell(self, contender: str) -> str:
        if not (name := self.best(contender)):
            return ""
        own = self.samples[name]
        digits = int(statistics.median(own) < 100)
        spread = f" ({min(own):.{digits}f}\N{EN DASH}{max(own):.{digits}f})" * (len(own) > 1)
        ratio = "" if contender == OURS else f" **{self.ratio(contender):.2f}**"
        return f"{statistics.median(own):.{digits}f}{spread}{ratio}"


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def table(figures: Sequence[Figure]) -> str:
    names = [name for name in (OURS, PEER, TRANSFORMERS) if any(f.best(name) for f in figures)]
    return markdown(["", *names], ([f"{f.title}, {f.unit}", *map(f.cell, names)] for f in figures))


def plot(figures: Sequence[Figure], path: Path) -> None:
    from matplotlib import figure, rc_context

    figures = [each for each in figures if each.best(PEER)]
    canvas = figure.Figure(figsize=(8, 1 + 0.26 * len(figures)), layout="constrained")
    axes = canvas.add_subplot()
    bars = axes.barh(range(len(figures)), [f.ratio(PEER) for f in figures], 0.7, color="#1f6feb")
    axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(figures)), [each.title for each in figures])
    axes.set_xlabel("Continuum's speed as a multiple of llama.cpp's")
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        canvas.savefig(path, metadata={"Date": None})
