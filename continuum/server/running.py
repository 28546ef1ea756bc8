"""The socket, and uvicorn on it."""

from __future__ import annotations

import socket

import uvicorn

from continuum.errors import InvalidRequest
from continuum.server.app import create_app
from continuum.server.requests import is_loopback
from continuum.server.settings import Settings
from continuum.session import Session

KEEP_ALIVE_SECONDS = 75
"""Longer than the SDKs keep an idle connection, so that none is closed just as it is reused."""
SHUTDOWN_SECONDS = 10


def listen(settings: Settings, host: str = "127.0.0.1", port: int = 8000) -> socket.socket:
    """Port 0 is any free port."""
    if not settings.api_keys and not is_loopback(host):
        raise InvalidRequest(
            f"{host!r} is not a loopback address, so the server needs API keys: "
            "set CONTINUUM_API_KEYS, or give --keys FILE"
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError, TypeError) as error:
        raise InvalidRequest(f"cannot listen on {host!r}, port {port}: {error}") from None
    # Connections inherit it. asyncio sets it only on sockets that it has made itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def make_server(session: Session, settings: Settings) -> uvicorn.Server:
    """To be run with `sockets=[listen(...)]`. It has no access log: a URL may hold a key."""
    config = uvicorn.Config(
        create_app(session, settings),
        access_log=False,
        log_config=None,
        server_header=False,
        proxy_headers=False,
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(config)
