"""Ranks as threads, and a model's whole state cut into shards without the planner's help."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import torch

from continuum.transfer import (
    BufferManager,
    CacheManager,
    TransferError,
    TransferSession,
    create_cache_formatter,
)

UNTOUCHED = 0xA5


class Wire:
    """One direction between two ranks. Like gloo's, a send returns only once it is received."""

    def __init__(self, timeout, tamper):
        self.timeout, self.tamper, self.sizes = timeout, tamper, []
        self._messages, self._taken = queue.SimpleQueue(), threading.Semaphore(0)

    def put(self, data):
        data = self.tamper(len(self.sizes), data.clone())
        self.sizes.append(len(data))
        self._messages.put(data)
        if not self._taken.acquire(timeout=self.timeout):
            raise TransferError("timed out")

    def take(self, into):
        try:
            data = self._messages.get(timeout=self.timeout)
        except queue.Empty:
            data = None
        if data is None:
            raise TransferError("timed out")
        assert data.shape == into.shape and into.dtype == torch.uint8
        into.copy_(data)
        self._taken.release()

    def cut(self):
        self._messages.put(None)
        self._taken.release(10**4)


@dataclass
class End:
    send: object
    recv: object


@dataclass
class State:
    """Random bytes for every element of a request's state. They include NaNs of all kinds."""

    config: object
    kv_heads: int
    num_blocks: int

    def __post_init__(self):
        config, generator = self.config, torch.Generator().manual_seed(0)

        def noise(dtype, *shape):
            dtype = getattr(torch, dtype)
            size = (*shape[:-1], shape[-1] * dtype.itemsize)
            return torch.randint(256, size, generator=generator, dtype=torch.uint8).view(dtype)

        cell = (1 if config.attention == "mla" else 2, config.tokens_per_block, config.head_size)
        layers = sum(config.layers_per_pp)
        self.pages = noise(config.dtype, self.num_blocks, layers, self.kv_heads, *cell)
        if r := config.recurrent:
            layers = sum(r.layers_per_pp)
            self.memory = noise(r.dtype, 1, layers, r.value_heads, r.key_size, r.value_size)
            widths = (r.key_heads * r.key_size,) * 2 + (r.value_heads * r.value_size,)
            self.qkv = [noise(r.dtype, 1, layers, r.taps - 1, width) for width in widths]

    def shard(self, config, rank):
        """What the rank holds when it has it all. Its blocks lie in reverse."""
        pp, rest = divmod(rank, config.tp * config.cp)
        cp, tp = divmod(rest, config.tp)
        ways = config.tp // config.dp_size if config.attention_dp else config.tp
        t = tp % ways
        heads = self.pages.repeat_interleave(max(1, ways // self.kv_heads), 2).chunk(ways, 2)[t]
        views = [heads.split(config.layers_per_pp, 1)[pp][cp :: config.cp].flip(0), None, None]
        if r := config.recurrent:
            conv = torch.cat([section.chunk(ways, 3)[t] for section in self.qkv], 3)
            whole = (self.memory.chunk(ways, 2)[t], conv)
            views[1:] = [each.split(r.layers_per_pp, 1)[pp] for each in whole]
        fresh = torch.contiguous_format
        return CacheManager(
            *(v.clone(memory_format=fresh) if v is not None and v.shape[1] else None for v in views)
        )


def tensors(manager):
    views = (manager.pages, manager.recurrent, manager.conv)
    return [view.view(torch.uint8) for view in views if view is not None and view.numel()]


def ranks_of(config):
    """Those that have the request."""
    ways = config.tp // config.dp_size if config.attention_dp else config.tp
    return [r for r in range(config.num_ranks) if r % config.tp // ways == config.dp_rank]


@dataclass
class Transfer:
    state: State
    sender: object
    receiver: object
    num_cached: int = 0
    buffer_bytes: tuple = (4096, 4096)
    timeout: float = 60
    tamper: object = lambda number, data: data
    """Sees each message on its way to a receiver."""
    changes: dict = field(default_factory=dict)
    """To the receivers' sessions."""
    encoding: str = ""

    def run(self):
        """Each rank's error or None: the senders', then the receivers'."""
        self.wires = {
            (s, r): (Wire(self.timeout, self.tamper), Wire(self.timeout, lambda _, data: data))
            for s in ranks_of(self.sender)
            for r in ranks_of(self.receiver)
        }
        self.received = {r: self.state.shard(self.receiver, r) for r in ranks_of(self.receiver)}
        for manager in self.received.values():
            for view in tensors(manager):
                view.fill_(UNTOUCHED)
        self.sessions = {}
        work = [(True, s) for s in ranks_of(self.sender)] + [(False, r) for r in self.received]
        with ThreadPoolExecutor(len(work)) as threads:
            return list(threads.map(lambda each: self._rank(*each), work))

    def _rank(self, sends, rank):
        ours, theirs = (self.sender, self.receiver) if sends else (self.receiver, self.sender)
        manager = (
            self.state.shard(ours, rank)
            if sends
            else replace(self.received[rank], encoding=self.encoding)
        )
        buffers = [BufferManager(self.buffer_bytes[not sends], count=1)]
        formatter = create_cache_formatter(manager, buffers, ours.attention == "mla")
        wires = [
            self.wires[rank, peer] if sends else self.wires[peer, rank][::-1]
            for peer in formatter.get_counterparts(ours, rank, theirs)
        ]
        keys = [b"block %d" % index for index in range(self.state.num_blocks)]
        own = len(keys[rank // ours.tp % ours.cp :: ours.cp])
        session = TransferSession(
            [End(out.put, back.take) for out, back in wires],
            *(ours, rank, theirs, "model", "tenant", keys, range(own)[::-1]),
            state=0,
            num_cached=0 if sends else self.num_cached,
        )
        session = self.sessions[sends, rank] = replace(session, **({} if sends else self.changes))
        try:
            (formatter.format if sends else formatter.unformat)(session)
        except TransferError as error:
            for pair in wires:
                for wire in pair:
                    wire.cut()
            return str(error)
        return None
