"""Keeps a program on loopback. What it tries beyond that is refused, and fails its test."""

import sys


def _refuse_other_hosts(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in (None, "127.0.0.1", b"127.0.0.1", "::1", "localhost", b"localhost"):
        print(f"beyond loopback: {host}", file=sys.stderr)
        raise PermissionError(f"{host} is not on loopback")


sys.addaudithook(_refuse_other_hosts)
