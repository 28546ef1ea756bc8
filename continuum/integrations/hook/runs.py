"""What `continuum exec` tells its processes, and what they tell it of their calls."""

from __future__ import annotations

import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from continuum import ambient
from continuum.integrations.hook import patches
from continuum.integrations.hook.traffic import Hook
from continuum.spending import CostLimit

if TYPE_CHECKING:
    from continuum.calls import ReuseStepRecord
    from continuum.session import Session

_HOOKED = "hooked"
_REFUSED = ("not stored", "over the cost limit")
"""Such a call was never sent."""
_MAX_NOISY_STEPS = 16


class Counted(NamedTuple):
    """A model call."""

    miss: str
    """Its reason; empty for a hit."""
    model: str = ""
    tokens_saved: int = 0
    total_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None
    cost_saved: float | None = None
    cache_discount: float | None = None
    noisy_step: str = ""
    """Its step's id, if it is a miss that a mask might have made a hit."""


class SharedLimit(CostLimit):
    """For all the processes of a command: what is spent is what they have counted."""

    def __init__(self, max_cost: float, folder: Path) -> None:
        super().__init__(max_cost)
        self._folder = folder
        self._read: dict[Path, tuple[int, float]] = {}
        """For each file, how many bytes have been summed, and their sum."""

    def spent(self) -> float:
        with suppress(OSError):
            for path in self._folder.glob("*.calls"):
                start, dollars = self._read.get(path, (0, 0.0))
                with path.open("rb") as file:
                    file.seek(start)
                    lines, newline, _ = file.read().rpartition(b"\n")
                dollars += sum(call.cost or 0 for call in _parse(lines))
                self._read[path] = start + len(lines + newline), dollars
        # A process that outlives its command has no folder, and counts on by itself.
        return max(super().spent(), sum(dollars for _, dollars in self._read.copy().values()))


def environment(
    folder: Path, options: Mapping[str, Any], proxy: str | None, max_cost: float | None = None
) -> dict[str, str]:
    """The variables that hook a Python process. `startup/sitecustomize.py` reads them."""
    import sysconfig

    run: dict[str, Any] = {"folder": str(folder), "options": options, "proxy": proxy}
    run["max_cost"] = max_cost
    run["prefix"], run["abi"] = sys.prefix, sysconfig.get_config_var("EXT_SUFFIX")
    run["packages"] = [os.path.realpath(path) for path in sys.path if path.endswith("-packages")]
    paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    return {"CONTINUUM_EXEC": json.dumps(run), "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def join(run: Mapping[str, Any]) -> None:
    """Hooks this process, as it starts."""
    folder, options = Path(run["folder"]), run["options"]
    with suppress(OSError):  # it may have outlived its command
        (folder / _HOOKED).touch()
    ambient.listeners.append(partial(count, folder))
    if (max_cost := run.get("max_cost")) is not None:
        ambient.limits.append(SharedLimit(max_cost, folder))
    is_replay = options.get("cache") == "only"
    patches.set_outer(Hook(partial(_session, options), is_replay=is_replay, proxy=run["proxy"]))


def _session(options: Mapping[str, Any]) -> Session:
    from continuum.integrations.hook.sessions import HookSession

    session = HookSession.prepare(**options)
    session.begin()
    session.prices.warns = False
    return session


def count(folder: Path, call: ReuseStepRecord | str) -> None:
    """Written at once, since a worker may be killed, and to a file of this process's own."""
    if isinstance(call, str):
        counted = Counted(call)
    else:
        reasons = (lookup.reason for lookup in call.lookups if lookup.tier == "memo")
        miss = next(reasons, "no store").replace("_", " ") if call.served_by == "backend" else ""
        miss = ambient.why_unstored.get() or miss
        # What a provider's own cache skipped was still sent, and is not ours to claim.
        tokens = call.total_tokens - call.tokens_sent, call.total_tokens, call.output_tokens
        money = call.cost, call.cost_saved, call.cache_discount
        counted = Counted(miss, call.model, *tokens, *money, call.id * _is_noisy(call))
    with suppress(OSError), (folder / f"{os.getpid()}.calls").open("ab", buffering=0) as file:
        file.write(json.dumps(counted).encode() + b"\n")


def _is_noisy(step: ReuseStepRecord) -> bool:
    from continuum.metrics.explain import Explainer

    explainer = getattr(step, "explainer", None)
    return isinstance(explainer, Explainer) and explainer.may_be_for_noise(step)


def missing_masks(store: str, calls: Sequence[Counted]) -> list[str]:
    """Those that would have made hits of a command's misses, by the store's history."""
    if not (noisy := [call.noisy_step for call in calls if call.noisy_step][:_MAX_NOISY_STEPS]):
        return []
    from continuum.errors import StoreError
    from continuum.metrics.noise import masks_for_run
    from continuum.store.rows.history import History
    from continuum.store.store import Store

    with suppress(StoreError), Store.open(store, readonly=True) as opened:
        return masks_for_run(History(opened), noisy)
    return []


def counted_calls(folder: Path) -> Iterator[Counted]:
    for file in sorted(folder.glob("*.calls")):
        yield from _parse(file.read_bytes())


def _parse(lines: bytes) -> Iterator[Counted]:
    for line in lines.splitlines():
        with suppress(ValueError):  # cut short by a full disk
            yield Counted(*json.loads(line))


def was_hooked(folder: Path) -> bool:
    return (folder / _HOOKED).exists()


def summary(calls: Sequence[Counted]) -> str:
    """The line at exit."""
    from continuum.metrics.money import Money

    misses = Counter(call.miss for call in calls if call.miss)
    num_hits, saved = len(calls) - misses.total(), sum(call.tokens_saved for call in calls)
    line = f"{_some(len(calls), 'call')}, {_some(num_hits, 'hit')}, {_some(saved, 'token')} saved"
    money = Money()
    for call in calls:
        if call.model or call.miss not in _REFUSED:
            money.add(call)
    if money.cost is not None or money.unpriced_calls:
        line += f"; {money}"
    for reason, times in misses.most_common(1):
        line += f"; commonest miss: {reason} ({times:,})"
    return line


def _some(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
