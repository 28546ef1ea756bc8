"""Sends and receives one request's state, whatever the two sides' layouts.

Between each two ranks that share state, the receiver asks, the sender agrees or says why not, and
the pieces follow. Every rank takes its peers in one order, so none waits in a circle.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, ClassVar, NamedTuple

from continuum.errors import InvalidRequest
from continuum.transfer import plan
from continuum.transfer.blocks import get_block_range_for_receiving, get_block_range_for_sending
from continuum.transfer.buffers import BufferManager, in_place, laid_out, pieces
from continuum.transfer.frames import Frames, TransferError
from continuum.transfer.layout import CacheState
from continuum.transfer.session import CacheManager, TransferSession


class _Peer(NamedTuple):
    rank: int
    frames: Frames
    share: plan.Share


class BaseCacheFormatter:
    """The planning methods need no manager. With no buffer manager, it makes one of its own."""

    attention: ClassVar[str]

    def __init__(
        self,
        cache_manager: CacheManager | None = None,
        buffer_managers: Sequence[BufferManager] = (),
    ) -> None:
        """Given two buffer managers, sending draws on the first and receiving on the second."""
        if cache_manager and not buffer_managers:
            memory = cache_manager.conv if cache_manager.pages is None else cache_manager.pages
            buffer_managers = [
                BufferManager(device="cpu" if memory is None else str(memory.device))
            ]
        self._cache, self._buffers = cache_manager, tuple(buffer_managers)

    def get_cache_manager(self) -> CacheManager | None:
        return self._cache

    # Planning

    def why_unsupported(self, self_config: CacheState, dest_config: CacheState) -> str | None:
        """Why `self_config` cannot send to `dest_config`; None if it can."""
        if self_config.attention == dest_config.attention != self.attention:
            return f"this formatter moves {self.attention} state, not {self_config.attention}"
        return plan.why_unsupported(self_config, dest_config)

    def inquire_support(self, self_config: CacheState, dest_config: CacheState) -> bool:
        return self.why_unsupported(self_config, dest_config) is None

    def get_counterparts(
        self, self_config: CacheState, self_idx: int, dest_config: CacheState
    ) -> list[int]:
        """The peer ranks whose shards overlap this rank's: by TP, then CP, then PP (fastest)."""
        return plan.counterparts(self_config, self_idx, dest_config)

    def need_send_cache(
        self, self_config: CacheState, dest_config: CacheState, self_idx: int
    ) -> bool:
        """Whether this replica of duplicated pages sends them. Recurrent state has no replicas."""
        return plan.sends_pages(self_config, self_idx, dest_config)

    def pick_recv_connections(
        self, num_connections: int, self_config: CacheState, self_idx: int, dest_config: CacheState
    ) -> list[int]:
        """The indexes, among the counterparts, of those that will send."""
        peers = self._counterparts(num_connections, self_config, self_idx, dest_config)
        senders = plan.shares(self_config, self_idx, dest_config, is_sender=False)
        return [index for index, peer in enumerate(peers) if peer in senders]

    def _counterparts(
        self, num_connections: int, ours: CacheState, rank: int, theirs: CacheState
    ) -> list[int]:
        peers = plan.counterparts(ours, rank, theirs)
        if num_connections != len(peers):
            raise InvalidRequest(
                f"rank {rank} has {len(peers)} counterparts, but {num_connections} connections"
            )
        return peers

    # Moving

    def format(self, session: TransferSession) -> None:
        """Sends what each receiver asks for. The blocks must not change until it returns."""
        cache, peers = self._begin(session, is_sender=True)
        requests = [peer.frames.recv_message() for peer in peers]
        try:
            ranges = [
                self._grant(session, peer, request, cache)
                for peer, request in zip(peers, requests, strict=True)
            ]
        except TransferError as refusal:
            for peer in peers:
                peer.frames.send_message({"refusal": str(refusal)})
            raise
        limits = [min(asked["limit"], self._buffers[0].size_bytes) for asked in requests]
        for peer, limit in zip(peers, limits, strict=True):
            peer.frames.send_message({"limit": limit})

        with self._buffers[0].lease(session.timeout) as buffer:
            for peer, wanted, limit in zip(peers, ranges, limits, strict=True):
                dealt = wanted[session.dest_config.place(peer.rank).cp :: session.dest_config.cp]
                blocks = [session.blocks[index] for index in dealt]
                for piece in pieces(cache.views(peer.share, blocks, session.state), limit):
                    if (payload := in_place(piece)) is None:
                        payload, places = laid_out(piece, buffer)
                        for place, part in zip(places, piece, strict=True):
                            place.copy_(part)
                    peer.frames.send(payload)
                    session.bytes_moved += len(payload)

    def unformat(self, session: TransferSession) -> None:
        """Fills the blocks that are lacking. They may be used only if it returns on every rank."""
        cache, peers = self._begin(session, is_sender=False)
        ours, buffers = session.self_config, self._buffers[-1]
        wanted = get_block_range_for_receiving(
            session.keys, session.num_cached, sender_reuses=session.sender_reuses, cp=ours.cp
        )
        for peer in peers:
            peer.frames.send_message(
                {
                    "sender": asdict(session.dest_config),
                    "receiver": asdict(ours),
                    "ranks": [peer.rank, session.self_idx],
                    "cells": cache.cells(peer.share),
                    "last_key": session.keys[-1].hex(),
                    "num_blocks": len(wanted),
                    "limit": buffers.size_bytes,
                }
            )
        answers = [peer.frames.recv_message() for peer in peers]
        for answer in answers:
            if "refusal" in answer:
                raise TransferError(answer["refusal"])

        blocks = session.blocks[wanted.start :]
        with buffers.lease(session.timeout) as buffer:
            for peer, answer in zip(peers, answers, strict=True):
                views = cache.views(peer.share, blocks, session.state)
                for piece in pieces(views, answer["limit"]):
                    if (payload := in_place(piece)) is not None:
                        peer.frames.recv(payload)
                    else:
                        payload, places = laid_out(piece, buffer)
                        peer.frames.recv(payload)
                        for place, part in zip(places, piece, strict=True):
                            part.copy_(place)
                    session.bytes_moved += len(payload)

    def _begin(self, session: TransferSession, is_sender: bool) -> tuple[CacheManager, list[_Peer]]:
        """Checks all that one rank can know alone."""
        ours, rank, theirs = session.self_config, session.self_idx, session.dest_config
        if reason := self.why_unsupported(*((ours, theirs) if is_sender else (theirs, ours))):
            raise TransferError(reason)
        if self._cache is None:
            raise InvalidRequest("a formatter needs a cache manager to move state")
        self._cache.check(ours, rank)
        _check_handles(session, self._cache)
        connections = session.connections
        if not isinstance(connections, Mapping):
            ranks = self._counterparts(len(connections), ours, rank, theirs)
            connections = dict(zip(ranks, connections, strict=True))
        shares = plan.shares(ours, rank, theirs, is_sender=is_sender)
        if lacking := sorted(shares.keys() - connections.keys()):
            raise InvalidRequest(f"rank {rank} has no connection to its counterparts {lacking}")
        return self._cache, [
            _Peer(peer, Frames(connections[peer], session.model, session.namespace), share)
            for peer, share in shares.items()
        ]

    def _grant(
        self, session: TransferSession, peer: _Peer, request: dict[str, Any], cache: CacheManager
    ) -> range:
        """The blocks that a request is for. Raises the reason if it must be refused."""
        if "refusal" in request:
            raise TransferError(request["refusal"])
        sender, receiver = (CacheState.from_dict(request[side]) for side in ("sender", "receiver"))
        ours = (session.self_config, session.dest_config, [session.self_idx, peer.rank])
        if (sender, receiver, request["ranks"]) != ours:
            raise TransferError(
                self.why_unsupported(session.self_config, receiver)
                or "the two sides disagree about each other's layouts or ranks"
            )
        if request["cells"] != (cells := cache.cells(peer.share)):
            raise TransferError(
                f"the sender keeps a head as {cells}, but the receiver as {request['cells']}"
            )
        last_key = bytes.fromhex(request["last_key"])
        wanted = get_block_range_for_sending(session.keys, last_key, request["num_blocks"])
        if sender.recurrent and wanted.stop != len(session.keys):
            raise TransferError("the sender's recurrent state has seen more than was asked for")
        return wanted


def _check_handles(session: TransferSession, cache: CacheManager) -> None:
    config, rank = session.self_config, session.self_idx
    place = config.place(rank)
    if place.tp // config.group_size != config.group_index:
        raise InvalidRequest(f"rank {rank} is not of DP rank {config.dp_rank}, which has the state")
    if len(session.blocks) != (own := len(session.keys[place.cp :: config.cp])):
        raise InvalidRequest(f"rank {rank} has {own} blocks, but {len(session.blocks)} handles")
    for view, handles in ((cache.pages, session.blocks), (cache.recurrent, [session.state])):
        for handle in handles:
            if view is not None and (handle is None or not 0 <= handle < len(view)):
                raise InvalidRequest(f"the cache manager has no handle {handle}")


class CacheFormatter(BaseCacheFormatter):
    """For multi-head and grouped-query attention, whose KV heads are split across TP."""

    attention = "gqa"


class MLACacheFormatter(BaseCacheFormatter):
    """For latent attention: one head, which every TP rank holds whole, as a duplicate."""

    attention = "mla"


def create_cache_formatter(
    cache_manager: CacheManager | None = None,
    buffer_managers: Sequence[BufferManager] = (),
    is_mla: bool = False,
) -> BaseCacheFormatter:
    return (MLACacheFormatter if is_mla else CacheFormatter)(cache_manager, buffer_managers)
