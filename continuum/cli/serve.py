"""`continuum serve`."""

from __future__ import annotations

import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from continuum.cli.console import DEFAULT_STORE, StoreOption, err, say
from continuum.errors import InvalidRequest
from continuum.session import Session
from continuum.sizes import parse_size


def serve(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...", help="What to serve: backend:name, or ALIAS=backend:name."
        ),
    ] = None,
    model: Annotated[
        list[str] | None, typer.Option("--model", "-m", help="The same as a MODEL argument.")
    ] = None,
    upstream: Annotated[
        str | None,
        typer.Option(
            help="An OpenAI-compatible base URL to proxy; its key is CONTINUUM_UPSTREAM_KEY."
        ),
    ] = None,
    store: StoreOption = DEFAULT_STORE,
    host: Annotated[str, typer.Option(help="Any but loopback needs API keys.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 is any free port.")] = 8000,
    keys: Annotated[
        Path | None,
        typer.Option(help="A file of API keys, one a line; CONTINUUM_API_KEYS adds more."),
    ] = None,
    memory: Annotated[str, typer.Option(help="The budget for cached state in memory.")] = "2GB",
    disk: Annotated[str, typer.Option(help="The budget for the store.")] = "20GB",
    ttl: Annotated[float | None, typer.Option(help="Seconds for which a reply keeps.")] = None,
    semantic: Annotated[bool, typer.Option(help="Also serve replies to rewordings.")] = False,
    replay_samples: Annotated[bool, typer.Option(help="Store sampled replies too.")] = False,
    max_body: Annotated[str, typer.Option(help="A larger request gets 413.")] = "8MB",
    max_requests: Annotated[int, typer.Option(help="More at once get 429.")] = 256,
) -> None:
    """Serve models, or a caching proxy, behind OpenAI's API."""
    try:
        from continuum import server
    except ImportError as error:
        hint = "pip install 'continuum-runtime[server]'"
        raise InvalidRequest(f"the server needs {error.name}: {hint}") from None

    settings = server.Settings(
        models=dict(map(_named, [*(models or ()), *(model or ())])),
        upstream=upstream,
        upstream_key=os.environ.get("CONTINUUM_UPSTREAM_KEY"),
        api_keys=_read_keys(keys),
        max_body_bytes=parse_size(max_body, "--max-body"),
        max_requests=max_requests,
        ttl=ttl,
    )
    with (
        server.listen(settings, host, port) as listener,
        Session.open(
            store,
            id="server",
            memory=memory,
            disk=disk,
            semantic=semantic,
            sampled="replay" if replay_samples else "fresh",
        ) as session,
    ):
        for name in settings.models.values():
            session.identify(name)  # so that a wrong name fails now, and no request downloads
        running = server.make_server(session, settings)
        # From before the address is announced, and uvicorn takes the signals only once it runs.
        former = {s: signal.signal(s, running.handle_exit) for s in (signal.SIGINT, signal.SIGTERM)}
        address = f"[{host}]" if ":" in host else host
        say(f"Serving on http://{address}:{listener.getsockname()[1]}/v1", console=err)
        running.run(sockets=[listener])
    for number, handler in former.items():
        signal.signal(number, handler)


def _named(argument: str) -> tuple[str, str]:
    alias, _, model = argument.partition("=")
    return (alias, model) if alias and model and ":" not in alias else (argument, argument)


def _read_keys(file: Path | None) -> list[str]:
    """Not from an argument, which other users of the machine can see."""
    keys = os.environ.get("CONTINUUM_API_KEYS", "").replace(",", " ").split()
    if file is None:
        return keys
    try:
        lines = [line.strip() for line in file.read_text().splitlines()]
    except (OSError, UnicodeDecodeError) as error:
        raise InvalidRequest(f"cannot read the keys in {str(file)!r}: {error}") from None
    if not (listed := [line for line in lines if line and not line.startswith("#")]):
        raise InvalidRequest(f"{str(file)!r} has no keys")
    return keys + listed
