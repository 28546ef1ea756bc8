"""Where a test's own processes listen and connect."""

import ipaddress
from contextlib import suppress

import psutil


def beyond_loopback(processes):
    """Their sockets with an end that is not on loopback. They must have some socket."""
    ends = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for socket in process.net_connections("inet"):
                ends += [(process.name(), end.ip) for end in (socket.laddr, socket.raddr) if end]
    assert ends
    return [
        (name, ip)
        for name, ip in ends
        if not ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback
    ]
