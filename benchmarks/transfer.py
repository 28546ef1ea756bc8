"""Moving 1,024 tokens of state over gloo on loopback, beside a plain send of as many bytes.

    python -m benchmarks.transfer

Each rank is a process with one thread. The plain send is one message between each two ranks, from
and into memory that lies in one piece, with no checksum.
"""

from __future__ import annotations

import multiprocessing
import statistics
from dataclasses import replace

import torch

from benchmarks.timing import seconds
from continuum.backends.parallel.shard import Shard
from continuum.transfer import CacheState, RecurrentState, TransferSession, create_cache_formatter
from continuum.transfer.distributed import DistributedConnection, host_store, join_gloo, reach_store

BLOCKS, ROUNDS = 64, 9
DENSE = CacheState([28], 8, tp=1, head_size=128, tokens_per_block=16)  # as Qwen3-0.6B
SMALL = CacheState([30], 3, tp=1, head_size=64, tokens_per_block=16)  # as SmolLM2-135M
HYBRID = replace(  # as Qwen3.5-0.8B
    DENSE,
    layers_per_pp=[6],
    kv_heads_per_rank=2,
    head_size=256,
    recurrent=RecurrentState([18], 16, 16, 128, 128),
)
CASES = {
    "small, one rank to one": (SMALL, SMALL),
    "dense, one rank to one": (DENSE, DENSE),
    "dense, one rank to PP 2": (DENSE, replace(DENSE, layers_per_pp=[14, 14])),
    "dense, TP 2 to one rank": (replace(DENSE, tp=2, kv_heads_per_rank=4), DENSE),
    "hybrid, TP 2 to one rank": (replace(HYBRID, tp=2, kv_heads_per_rank=1), HYBRID),
}


def measure(group: object, rank: int, sender: CacheState, receiver: CacheState) -> list[float]:
    """The bytes that this rank moves, and the median seconds of a transfer and of a plain send."""
    sends = rank < sender.num_ranks
    ours, theirs = (sender, receiver) if sends else (receiver, sender)
    index, first = (rank, sender.num_ranks) if sends else (rank - sender.num_ranks, 0)
    manager = Shard(ours, index, 1 << 30).manager()
    manager.pages[:BLOCKS].uniform_()
    formatter = create_cache_formatter(manager)
    peers = [DistributedConnection(group, first + peer) for peer in range(theirs.num_ranks)]
    keys = [bytes([block]) for block in range(BLOCKS)]
    session = TransferSession(peers, ours, index, theirs, "model", "", keys, range(BLOCKS), 0)
    move = formatter.format if sends else formatter.unformat
    move(session)
    size_bytes = session.bytes_moved
    flat = torch.ones(size_bytes, dtype=torch.uint8).chunk(len(peers))

    def transfer() -> None:
        move(session)
        group.barrier().wait()

    def plain() -> None:
        for peer, part in zip(peers, flat, strict=True):
            (peer.send if sends else peer.recv)(part)
        group.barrier().wait()

    times = [(seconds(transfer), seconds(plain)) for _ in range(ROUNDS + 1)][1:]
    return [size_bytes, *map(statistics.median, zip(*times, strict=True))]


def main(rank: int, port: int) -> None:
    torch.set_num_threads(1)
    store = reach_store("127.0.0.1", port)
    for name, (sender, receiver) in CASES.items():
        if rank < (size := sender.num_ranks + receiver.num_ranks):
            group = join_gloo(store, name, rank, size, timeout=120)
            size_bytes, ours, plain = measure(group, rank, sender, receiver)
            if rank == 0:
                total = size_bytes * sender.num_ranks
                rates = f"{total / ours / 1e9:.2f} | {total / plain / 1e9:.2f}"
                print(f"| {name} | {total / 1e6:.0f} | {rates} | {plain / ours:.2f} |", flush=True)


if __name__ == "__main__":
    print("| state | MB | transfer, GB/s | plain send, GB/s | ratio |\n|---|---|---|---|---|")
    meeting = host_store("127.0.0.1")
    spawn = multiprocessing.get_context("spawn")
    ranks = [spawn.Process(target=main, args=(rank, meeting.port)) for rank in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
