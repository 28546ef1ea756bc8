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

if TYPE_CHECKING:
    from continuum.calls import ReuseStepRecord
    from continuum.session import Session

_HOOKED = "hooked"


class Counted(NamedTuple):
    """A model call."""

    miss: str
    """Its reason; empty for a hit."""
    model: str = ""
    tokens_saved: int = 0
    total_tokens: int = 0
    output_tokens: int = 0


def environment(folder: Path, options: Mapping[str, Any], proxy: str | None) -> dict[str, str]:
    """The variables that hook a Python process. `startup/sitecustomize.py` reads them."""
    import sysconfig

    run: dict[str, Any] = {"folder": str(folder), "options": options, "proxy": proxy}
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
    is_replay = options.get("cache") == "only"
    patches.set_outer(Hook(partial(_session, options), is_replay=is_replay, proxy=run["proxy"]))


def _session(options: Mapping[str, Any]) -> Session:
    from continuum.integrations.hook.sessions import HookSession

    session = HookSession.prepare(**options)
    session.begin()
    return session


def count(folder: Path, call: ReuseStepRecord | str) -> None:
    """Written at once, since a worker may be killed, and to a file of this process's own."""
    if isinstance(call, str):
        counted = Counted(call)
    else:
        reasons = (lookup.reason for lookup in call.lookups if lookup.tier == "memo")
        miss = next(reasons, "no store").replace("_", " ") if call.served_by == "backend" else ""
        tokens = call.tokens_saved, call.total_tokens, call.output_tokens
        counted = Counted(miss, call.model, *tokens)
    with suppress(OSError), (folder / f"{os.getpid()}.calls").open("ab", buffering=0) as file:
        file.write(json.dumps(counted).encode() + b"\n")


def counted_calls(folder: Path) -> Iterator[Counted]:
    for file in sorted(folder.glob("*.calls")):
        for line in file.read_bytes().splitlines():
            with suppress(ValueError):  # cut short by a full disk
                yield Counted(*json.loads(line))


def was_hooked(folder: Path) -> bool:
    return (folder / _HOOKED).exists()


def summary(calls: Sequence[Counted]) -> str:
    """The line at exit."""
    misses = Counter(call.miss for call in calls if call.miss)
    num_hits, saved = len(calls) - misses.total(), sum(call.tokens_saved for call in calls)
    line = f"{_some(len(calls), 'call')}, {_some(num_hits, 'hit')}, {_some(saved, 'token')} saved"
    for reason, times in misses.most_common(1):
        line += f"; commonest miss: {reason} ({times:,})"
    return line


def _some(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
