"""Which rank sends what to which. Pure functions of two layouts, so that both sides agree."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from continuum.transfer.layout import CacheState, Place


class Share(NamedTuple):
    """The part of one rank's state that goes to, or comes from, one peer, in its own indexes."""

    layers: slice | None
    """Attention layers; None if no pages travel between the two."""
    heads: slice
    recurrent_layers: slice | None
    recurrent_heads: slice
    channels: tuple[slice, ...]
    """Of the convolution: a part of Q, of K and of V."""


def why_unsupported(sender: CacheState, receiver: CacheState) -> str | None:
    ours, theirs = _model_of(sender), _model_of(receiver)
    for name, value in ours.items():
        if value != theirs[name]:
            return f"the sender's {name} is {value}, but the receiver's is {theirs[name]}"
    if sender.cp > 1:
        return f"only a receiver may have CP above 1, but the sender's is {sender.cp}"
    if sender.attention == "mla" and {sender.kv_heads_per_rank, receiver.kv_heads_per_rank} != {1}:
        return "MLA has one KV head on every rank"
    fewer, more = sorted((sender, receiver), key=lambda side: side.num_heads)
    is_duplicated = more.kv_heads_per_rank == 1 and more.num_heads % fewer.num_heads == 0
    if fewer.num_heads != more.num_heads and not is_duplicated:
        return f"the sender has {sender.num_heads} KV heads, but the receiver {receiver.num_heads}"
    return None


def _model_of(side: CacheState) -> dict[str, object]:
    """What sharding leaves as it is."""
    state = side.recurrent
    return {
        "attention kind": side.attention,
        "dtype": side.dtype,
        "block size": side.tokens_per_block,
        "head size": side.head_size,
        "layer count": sum(side.layers_per_pp),
        "recurrent layer count": sum(state.layers_per_pp) if state else 0,
        "recurrent head count": state and (state.key_heads, state.value_heads),
        "recurrent head size": state and (state.key_size, state.value_size),
        "convolution width": state and state.taps,
        "recurrent dtype": state and state.dtype,
    }


def counterparts(ours: CacheState, rank: int, theirs: CacheState) -> list[int]:
    """The peer ranks whose shards overlap this rank's: by TP, then CP, then PP (fastest)."""
    place = ours.place(rank)
    tps = _covering(place.tp % ours.group_size, ours.group_size, theirs.group_size)
    cps = _covering(place.cp, ours.cp, theirs.cp)
    pps = [pp for pp in range(theirs.pp) if any(_common_layers(ours, place.pp, theirs, pp))]
    first_tp = theirs.group_index * theirs.group_size
    return [theirs.rank(Place(pp, cp, first_tp + tp)) for tp, cp, pp in product(tps, cps, pps)]


def sends_pages(sender: CacheState, rank: int, receiver: CacheState) -> bool:
    """Of the ranks that hold one head, each DP rank of the receiver hears from another."""
    factor = max(1, sender.num_heads // receiver.num_heads)
    return sender.place(rank).tp % sender.group_size % factor == receiver.group_index % factor


def shares(ours: CacheState, rank: int, theirs: CacheState, *, is_sender: bool) -> dict[int, Share]:
    """What travels between this rank and each counterpart, if anything does."""
    place, found = ours.place(rank), {}
    for peer in counterparts(ours, rank, theirs):
        other = theirs.place(peer)
        layers, recurrent_layers = _common_layers(ours, place.pp, theirs, other.pp)
        if not (sends_pages(ours, rank, theirs) if is_sender else sends_pages(theirs, peer, ours)):
            layers = None
        if layers or recurrent_layers:
            t, peer_t = place.tp % ours.group_size, other.tp % theirs.group_size
            distinct = min(ours.num_heads, theirs.num_heads)
            heads = _overlap(_heads(ours, t, distinct), _heads(theirs, peer_t, distinct))
            assert heads
            parts = _recurrent_parts(ours, t, theirs, peer_t)
            found[peer] = Share(layers, heads, recurrent_layers, parts[0], parts[1:])
    return found


def _covering(index: int, ours: int, theirs: int) -> range:
    """The parts of a whole cut `theirs` ways that overlap this part of it cut `ours` ways."""
    first = index * theirs // ours
    return range(first, first + max(1, theirs // ours))


def _overlap(ours: range, theirs: range) -> slice | None:
    """Counted from the start of ours."""
    start, stop = max(ours.start, theirs.start), min(ours.stop, theirs.stop)
    return slice(start - ours.start, stop - ours.start) if start < stop else None


def _stage(layers_per_pp: Sequence[int], pp: int) -> range:
    return range(sum(layers_per_pp[:pp]), sum(layers_per_pp[: pp + 1]))


def _common_layers(
    ours: CacheState, pp: int, theirs: CacheState, peer_pp: int
) -> tuple[slice | None, slice | None]:
    """The attention layers, and the recurrent ones, that two stages both have."""
    attention = _overlap(_stage(ours.layers_per_pp, pp), _stage(theirs.layers_per_pp, peer_pp))
    if not (ours.recurrent and theirs.recurrent):
        return attention, None
    return attention, _overlap(
        _stage(ours.recurrent.layers_per_pp, pp), _stage(theirs.recurrent.layers_per_pp, peer_pp)
    )


def _heads(side: CacheState, t: int, distinct: int) -> range:
    """Neighbours hold the same head where a side has more than `distinct`."""
    first = t * distinct // side.group_size
    return range(first, first + side.kv_heads_per_rank)


def _recurrent_parts(
    ours: CacheState, t: int, theirs: CacheState, peer_t: int
) -> tuple[slice, ...]:
    """The heads that two ranks both have, then their channels within each section."""
    if not ours.recurrent:
        return (slice(0),)

    def part(total: int, offset: int = 0) -> slice:
        size, peer_size = total // ours.group_size, total // theirs.group_size
        common = _overlap(
            range(t * size, (t + 1) * size), range(peer_t * peer_size, (peer_t + 1) * peer_size)
        )
        assert common
        return slice(
            offset // ours.group_size + common.start, offset // ours.group_size + common.stop
        )

    q, k, v = ours.recurrent.sections
    return part(ours.recurrent.value_heads), part(q), part(k, q), part(v, q + k)
