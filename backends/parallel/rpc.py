"""Calls between two groups' first ranks: lines of JSON, over a connection for each call."""

from __future__ import annotations

import socket
from collections.abc import Callable, Sequence
from typing import Any

import orjson

from continuum.context import PAGE_TOKENS
from continuum.errors import InvalidRequest
from continuum.keys import chain
from continuum.transfer import TransferError

VERSION = 1
MAX_LINE_BYTES = 32 << 20
HEARTBEAT_SECONDS = 0.25
"""An empty line this often says that a long prefill is still under way."""


def parse_address(address: str) -> tuple[str, int]:
    host, _, port = str(address).rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise InvalidRequest(f"an address must be 'host:port', not {address!r:.80}")
    return host.strip("[]"), int(port)


def block_keys(tokens: Sequence[int]) -> list[str]:
    """Unlike a page's own key, these are the same under any numerics."""
    keys = [b""]
    for start in range(0, len(tokens), PAGE_TOKENS):
        keys.append(chain(keys[-1], tokens[start : start + PAGE_TOKENS]))
    return [key.hex() for key in keys[1:]]


class Connection:
    def __init__(self, sock: socket.socket, timeout: float) -> None:
        sock.settimeout(timeout)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.socket, self._lines = sock, sock.makefile("rb")

    def send(self, **message: Any) -> None:
        self.socket.sendall(orjson.dumps(message) + b"\n")

    def heartbeat(self) -> None:
        self.socket.sendall(b"\n")

    def receive(self, on_heartbeat: Callable[[], object] = tuple) -> dict[str, Any]:
        while (line := self._lines.readline(MAX_LINE_BYTES)) == b"\n":
            on_heartbeat()
        if not line.endswith(b"\n"):
            raise TransferError("the message is too long" if line else "the peer hung up")
        try:
            message = dict(orjson.loads(line))
        except (TypeError, ValueError):
            raise TransferError(f"{line!r:.60} is no message of a group of ranks") from None
        if "error" in message:
            raise TransferError(message["error"])
        return message

    def close(self) -> None:
        self._lines.close()
        self.socket.close()
