"""The socket, and uvicorn on it."""

from __future__ import annotations

import asyncio
import socket
from types import FrameType

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from continuum.errors import InvalidRequest
from continuum.server.app import create_app
from continuum.server.credentials import is_loopback
from continuum.server.settings import CLIENT_SECONDS, Settings
from continuum.session import Session

KEEP_ALIVE_SECONDS = 75
"""Longer than the SDKs keep an idle connection, so that none is closed just as it is reused."""
SHUTDOWN_SECONDS = 10
"""For the calls in flight to finish."""


class _Connection(H11Protocol):
    """Has a deadline whenever it waits for its client. uvicorn's own ends with any byte.

    The app has one for the body of a request that it is answering.
    """

    _deadline: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._deadline = self.loop.call_later(CLIENT_SECONDS, self._expire)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._allow(self.timeout_keep_alive + CLIENT_SECONDS)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._allow(CLIENT_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._deadline.cancel()

    def _allow(self, seconds: float) -> None:
        self._deadline.cancel()
        self._deadline = self.loop.call_later(seconds, self._expire)

    def _expire(self) -> None:
        if self.cycle is None or self.cycle.response_complete or self.flow.write_paused:
            self.transport.abort()


class _Server(uvicorn.Server):
    """Ends late calls as if their clients had left. uvicorn cancels them, with a traceback each."""

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(SHUTDOWN_SECONDS, self._hang_up)
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, it does not raise the signal again: the store is still to be closed."""
        if self.should_exit:
            self._hang_up()
        self.should_exit = True

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.loop.call_soon_threadsafe(connection.transport.abort)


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
        http=_Connection,
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS + CLIENT_SECONDS,
    )
    return _Server(config)
