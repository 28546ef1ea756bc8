"""Runs a group that prefills for others: `torchrun ... -m continuum.backends.parallel MODEL`."""

from __future__ import annotations

import signal
import threading
from typing import Annotated

import typer

from continuum.backends.parallel import ParallelBackend
from continuum.errors import ContinuumError


def main(
    models: Annotated[list[str], typer.Argument(help="Hub names or folders.")],
    tp: Annotated[int, typer.Option(help="Ranks that share each layer.")] = 1,
    pp: Annotated[int, typer.Option(help="Stages of layers.")] = 1,
    listen: Annotated[str, typer.Option(help="Only on a trusted network.")] = "127.0.0.1:7070",
    memory: Annotated[str, typer.Option(help="For model state, on all ranks together.")] = "2GB",
    threads: Annotated[int | None, typer.Option(help="For each rank.")] = None,
) -> None:
    """Prefills for the groups that give this address as `ParallelBackend(prefill=...)`."""
    stopping = threading.Event()
    try:
        with ParallelBackend(tp, pp, threads=threads) as backend:
            # torchrun signals every rank; the others wait to hear it from rank 0.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: stopping.set())
            if backend.rank:
                return backend.follow()
            names = [model.removeprefix("hf:") for model in models]
            with backend.serve_prefill(names, listen, memory) as server:
                print(f"prefilling at {server.address}", flush=True)
                stopping.wait()
    except ContinuumError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    typer.run(main)
