"""A measured figure, and the table and plot that are made of many."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

OURS, F16, Q8, TRANSFORMERS = "Continuum", "llama.cpp F16", "llama.cpp Q8_0", "transformers"
PEERS = (F16, Q8, TRANSFORMERS)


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
    rows = [[f"{f.title}, {f.unit}", *map(f.cell, (OURS, *PEERS))] for f in figures]
    return markdown(["", OURS, *PEERS], rows)


def plot(figures: Sequence[Figure], path: Path) -> None:
    from matplotlib import figure, rc_context

    figures = [each for each in figures if each.best(F16)]
    canvas = figure.Figure(figsize=(8, 1 + 0.36 * len(figures)), layout="constrained")
    axes = canvas.add_subplot()
    for peer, colour, shift in ((F16, "#1f6feb", -0.2), (Q8, "#9ec5fe", 0.2)):
        ratios = {n + shift: ratio for n, f in enumerate(figures) if (ratio := f.ratio(peer))}
        bars = axes.barh(list(ratios), list(ratios.values()), 0.4, color=colour, label=peer)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(figures)), [each.title for each in figures])
    axes.set_xlabel("Continuum's speed as a multiple of the peer's")
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    canvas.legend(frameon=False, loc="outside upper right", ncols=2)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        canvas.savefig(path, metadata={"Date": None})
