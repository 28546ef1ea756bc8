"""`continuum exec`."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from continuum import ambient
from continuum.cli.console import (
    DEFAULT_STORE,
    MaskOption,
    MaxCostOption,
    PriceOption,
    PromptCacheOption,
    StoreOption,
    err,
    say,
)
from continuum.errors import InvalidRequest, warn
from continuum.extras import require
from continuum.integrations.hook import draws, runs
from continuum.integrations.hook.sessions import HookSession, absolute

_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_FROM_KEYBOARD = ("SIGINT", "SIGQUIT")
_WITHOUT_CORE = ("SIGINT", "SIGTERM", "SIGHUP", "SIGKILL", "SIGPIPE", "SIGUSR1", "SIGUSR2")


def exec_(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What to run.")],
    store: StoreOption = DEFAULT_STORE,
    sampled: Annotated[
        str,
        typer.Option(
            help="replay: a rerun gets the same samples, in order. same: identical requests "
            "share one reply. fresh: samples are not stored."
        ),
    ] = "replay",
    cache: Annotated[
        str, typer.Option(help="use, refresh, off, or only, which lets no call reach a provider.")
    ] = "use",
    namespace: Annotated[str, typer.Option(help="Namespaces share no reply.")] = "",
    ttl: Annotated[float | None, typer.Option(help="Seconds for which a reply keeps.")] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(help="Also leave this field or header out of the key; may be repeated."),
    ] = None,
    proxy: Annotated[
        bool, typer.Option("--proxy", help="Serve agents in other languages too, on loopback.")
    ] = False,
    prices: PriceOption = None,
    max_cost: MaxCostOption = None,
    prompt_cache: PromptCacheOption = False,
    mask: MaskOption = None,
) -> None:
    """Run a command, and reuse the model calls of its earlier runs."""
    options: dict[str, Any] = {"store": absolute(store), "sampled": sampled, "cache": cache}
    options |= {"namespace": namespace, "ttl": ttl, "id": "exec", "prices": prices}
    options |= {"prompt_cache": prompt_cache, "mask": mask}
    options["ignore"] = ignore and [name.strip() for names in ignore for name in names.split(",")]
    options["readonly"] = cache == "only"
    if cache == "only" and ":/" not in store and not Path(options["store"]).exists():
        warn(f"there is no store at {store}, so every model call will raise CacheMiss")
    with ExitStack() as stack:
        session = stack.enter_context(HookSession.prepare(**options))
        temporary = tempfile.TemporaryDirectory(prefix="continuum-", ignore_cleanup_errors=True)
        folder = Path(stack.enter_context(temporary))
        if max_cost is not None:
            ambient.limits.append(limit := runs.SharedLimit(max_cost, folder))
            stack.callback(ambient.limits.remove, limit)
        os.environ.pop(draws.VARIABLE, None)  # a command is a run of its own
        session.begin()
        with ExitStack() as serving:
            urls = serving.enter_context(_serving(session, folder)) if proxy else {}
            address = next((url for url in urls.values() if url.startswith("http:")), None)
            hooking = runs.environment(folder, options, address, max_cost)
            code = _run(command, os.environ | urls | hooking)
        line = runs.summary(calls := list(runs.counted_calls(folder)))
        for model in {call.model for call in calls if call.model}:
            session.prices.is_given(model)
        session.prices.warn_of_unmatched()
        session.close()  # the proxy's steps are then in the store
        if names := runs.missing_masks(options["store"], calls):
            line += f"; --mask {','.join(names)} would have made hits of misses"
        if not proxy and not runs.was_hooked(folder):
            line += "; no Python process was hooked (for other programs, use --proxy)"
        with suppress(OSError):
            say(f"continuum: {line}", console=err)
    if -code in (getattr(signal, name, None) for name in _WITHOUT_CORE):
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    raise typer.Exit(code if code >= 0 else 128 - code)


@contextmanager
def _serving(session: HookSession, folder: Path) -> Iterator[dict[str, str]]:
    require("--proxy", "server", "starlette", "uvicorn", "prometheus_client", kind=InvalidRequest)
    from continuum.server.sidecar import sidecar

    ambient.listeners.append(count := partial(runs.count, folder))
    try:
        with sidecar(session, os.environ) as variables:
            yield variables
    finally:
        ambient.listeners.remove(count)


def _run(command: list[str], environment: Mapping[str, str]) -> int:
    children: list[subprocess.Popen[bytes]] = []
    early: list[int] = []

    def forward(number: int, frame: object) -> None:
        if not children:
            early.append(number)
        elif signal.Signals(number).name not in _FROM_KEYBOARD or not _has_keyboard():
            children[0].send_signal(number)

    with ExitStack() as stack:
        for number in filter(None, (getattr(signal, name, None) for name in _FORWARDED)):
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                stack.callback(signal.signal, number, signal.signal(number, forward))
        try:
            children.append(subprocess.Popen(command, env=environment, close_fds=False))
        except OSError as error:
            say(f"error: cannot run {command[0]!r}: {error.strerror}", "red", console=err)
            raise typer.Exit(127 if isinstance(error, FileNotFoundError) else 126) from None
        for number in early:
            children[0].send_signal(number)
        return children[0].wait()


def _has_keyboard() -> bool:
    """Whether Ctrl-C goes to this process group, so that the command has had it already."""
    if sys.platform == "win32":
        return True
    with suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
