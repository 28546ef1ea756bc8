"""Medians of interleaved runs, so that a slow minute hurts all contenders alike."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
Contenders = Mapping[str, Callable[[], float]]
"""Each measures once and returns its figure."""

_generator = random.Random(0)


def random_tokens(count: int) -> list[int]:
    return [_generator.randrange(100, 40000) for _ in range(count)]


def seconds(work: Callable[[], object], times: int = 1) -> float:
    began = time.perf_counter()
    for _ in range(times):
        work()
    return (time.perf_counter() - began) / times


def peak_bytes(process: int | str = "self") -> int:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith("VmHWM")).split()[1])


def show(name: str, figures: list[float], unit: str) -> None:
    spread = f" ({min(figures):.1f} to {max(figures):.1f})" if len(figures) > 1 else ""
    print(f"  {name:44} {statistics.median(figures):9.1f} {unit}{spread}", flush=True)


def sample(contenders: Contenders, unit: str, rounds: int) -> dict[str, list[float]]:
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            figures[name].append(measure())
    for name, own in figures.items():
        show(name, own, unit)
    return figures


def medians(contenders: Contenders, unit: str, rounds: int = 5) -> list[float]:
    """After a round that only warms up."""
    for measure in contenders.values():
        measure()
    return [statistics.median(own) for own in sample(contenders, unit, rounds).values()]
