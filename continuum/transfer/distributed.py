"""Connections over `torch.distributed`. They trust the network: nothing is authenticated.

Groups are made apart from torch's default one, so that ranks of two jobs can share a group, and a
broken group can be replaced.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import PrefixStore, ProcessGroupGloo, TCPStore

from continuum.transfer.frames import TransferError


@dataclass(frozen=True)
class DistributedConnection:
    """To the rank `peer` of a process group: gloo, or NCCL with `device` this rank's GPU."""

    group: Any
    peer: int
    timeout: float = 30.0
    device: str = "cpu"

    def send(self, data: torch.Tensor) -> None:
        with _reported(f"sending to rank {self.peer}"):
            work = self.group.send([data.to(self.device)], self.peer, 0)
            work.wait(timedelta(seconds=self.timeout))

    def recv(self, into: torch.Tensor) -> None:
        is_there = into.device.type == torch.device(self.device).type
        landing = into if is_there else torch.empty_like(into, device=self.device)
        with _reported(f"receiving from rank {self.peer}"):
            self.group.recv([landing], self.peer, 0).wait(timedelta(seconds=self.timeout))
        if not is_there:
            into.copy_(landing)


def host_store(host: str, port: int = 0, timeout: float = 30.0) -> TCPStore:
    """A place for ranks to meet, on this address alone: torch would listen on all of them."""
    with _reported(f"listening on {host}:{port}"):
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family)
        return TCPStore(
            host,
            listener.getsockname()[1],
            is_master=True,
            timeout=timedelta(seconds=timeout),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )


def reach_store(host: str, port: int, timeout: float = 30.0) -> TCPStore:
    with _reported(f"connecting to {host}:{port}"):
        return TCPStore(host, port, timeout=timedelta(seconds=timeout))


def join_gloo(store: TCPStore, name: str, rank: int, size: int, timeout: float = 30.0) -> Any:
    """Waits for all ranks. It listens on `GLOO_SOCKET_IFNAME`, else on the way to the store."""
    gloo: Any = ProcessGroupGloo
    with _reported(f"joining {size} ranks at {store.host}:{store.port}"):
        options = gloo._Options()
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        where = {"interface": interface} if interface else {"hostname": _local_address(store)}
        options._devices, options._threads = [gloo.create_device(**where)], 1
        options._timeout = timedelta(seconds=timeout)
        return gloo(PrefixStore(name, store), rank, size, options)


def _local_address(store: TCPStore) -> str:
    """This host's address on the way to the store. Connecting a datagram socket sends nothing."""
    found = socket.getaddrinfo(store.host, store.port, type=socket.SOCK_DGRAM)
    family, kind, *_, address = found[0]
    with socket.socket(family, kind) as route:
        route.connect(address)
        return str(route.getsockname()[0])


@contextmanager
def _reported(doing: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        cause = str(error).partition("\n")[0]
        cause = cause.partition("] ")[2] if cause.startswith("[/") else cause  # gloo's source file
        raise TransferError(f"{doing} failed: {cause}") from error
