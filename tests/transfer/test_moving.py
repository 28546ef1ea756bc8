"""Every element arrives exactly once, byte for byte, or the transfer ends in an error."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from continuum import InvalidRequest
from continuum.transfer import (
    BufferManager,
    CacheState,
    RecurrentState,
    TransferError,
    TransferSession,
    create_cache_formatter,
    frames,
)
from continuum.transfer.distributed import DistributedConnection, host_store, join_gloo, reach_store
from tests.support.ranks import UNTOUCHED, State, Transfer, tensors

GDN = RecurrentState([2], key_heads=2, value_heads=4, key_size=3, value_size=5)
ONE = CacheState([3], 2, tp=1, head_size=4, tokens_per_block=2, recurrent=GDN)
TWO = replace(ONE, tp=2, kv_heads_per_rank=1)


@st.composite
def transfers(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    def stages(layers, pp):
        cuts = sorted(draw(st.integers(0, layers)) for _ in range(pp - 1))
        return [end - start for start, end in zip([0, *cuts], [*cuts, layers], strict=True)]

    attention = one_of("gqa", "mla")
    kv_heads = 1 if attention == "mla" else one_of(1, 2, 4, 12)
    layers, recurrent_layers = draw(st.integers(1, 7)), one_of(0, 0, 1, 5)
    dtype, value_heads = one_of("float32", "bfloat16"), one_of(4, 8)

    def side(cp):
        ways, dp_size, pp = one_of(1, 2, 4), one_of(1, 1, 2, 3), one_of(1, 2, 3)
        return CacheState(
            stages(layers, pp),
            max(1, kv_heads // ways),
            *(ways * dp_size, cp, dp_size > 1, dp_size, draw(st.integers(0, dp_size - 1))),
            *(3, 2, dtype, attention),
            RecurrentState(stages(recurrent_layers, pp), 4, value_heads, 2, 3)
            if recurrent_layers
            else None,
        )

    sender, receiver, num_blocks = side(1), side(one_of(1, 1, 2, 4)), draw(st.integers(1, 6))
    return Transfer(
        State(sender, kv_heads, num_blocks),
        sender,
        receiver,
        num_cached=draw(st.integers(0, num_blocks)),
        buffer_bytes=(one_of(130, 1000, 4096), one_of(257, 4096)),
    )


def check_arrived(transfer):
    """With every wanted byte in place and no more than those moved, none came twice."""
    num_blocks, total = transfer.state.num_blocks, 0
    skipped = 0 if transfer.receiver.cp > 1 else min(transfer.num_cached, num_blocks - 1)
    for rank, manager in transfer.received.items():
        expected = transfer.state.shard(transfer.receiver, rank)
        wanted_bytes = sum(view.numel() for view in tensors(expected))
        if skipped and expected.pages is not None:
            wanted_bytes -= expected.pages[-skipped:].view(torch.uint8).fill_(UNTOUCHED).numel()
        assert all(map(torch.equal, tensors(manager), tensors(expected)))
        assert transfer.sessions[False, rank].bytes_moved == wanted_bytes
        total += wanted_bytes
    payloads = [size for out, _ in transfer.wires.values() for size in out.sizes[3::2]]
    assert sum(payloads) == total
    assert max(payloads) <= min(transfer.buffer_bytes)


@settings(max_examples=120)
@given(transfers())
def test_every_element_arrives_exactly_once(transfer):
    assert not any(transfer.run())
    check_arrived(transfer)


def test_buffers_smaller_than_an_element_will_do():
    transfer = Transfer(State(ONE, 2, 1), TWO, ONE, buffer_bytes=(4096, 3))
    assert not any(transfer.run())
    check_arrived(transfer)


def test_equal_layouts_are_a_plain_block_copy(monkeypatch):
    wide = CacheState([16], 2, tp=1, head_size=64, tokens_per_block=64)
    monkeypatch.setattr("continuum.transfer.formatter.laid_out", None)  # no buffer is filled
    transfer = Transfer(State(wide, 2, 3), wide, wide, buffer_bytes=(8 << 20, 8 << 20))
    assert not any(transfer.run())
    check_arrived(transfer)
    assert transfer.wires[0, 0][0].sizes[3::2] == [16 * 2 * 2 * 64 * 64 * 4] * 3


@pytest.mark.parametrize(
    ("receiver", "reason"),
    [
        ({"changes": {"model": "another"}}, "different models"),
        ({"changes": {"namespace": "another"}}, "different namespaces"),
        ({"changes": {"keys": [b"block 0", b"other"]}}, "does not hold the last block"),
        ({"changes": {"keys": [b"block 0"], "blocks": [0]}}, "has seen more"),
        ({"changes": {"dest_config": replace(TWO, dp_size=2)}}, "disagree"),
        ({"encoding": "keys transposed"}, "keeps a head as"),
    ],
)
def test_both_sides_hear_why_before_a_byte_of_state_moves(receiver, reason):
    transfer = Transfer(State(ONE, 2, 2), TWO, ONE, **receiver)
    assert all(reason in error for error in transfer.run())
    assert all(len(out.sizes) == 2 for out, _ in transfer.wires.values())
    assert all((view == UNTOUCHED).all() for view in tensors(transfer.received[0]))


def test_an_unsupported_layout_touches_no_connection():
    transfer = Transfer(State(ONE, 2, 2), ONE, replace(ONE, head_size=8))
    assert all("head size is 4" in error for error in transfer.run())
    assert [wire.sizes for wire in transfer.wires[0, 0]] == [[], []]


def test_a_flipped_bit_in_any_message_is_an_error():
    sound = Transfer(State(ONE, 2, 2), ONE, ONE, buffer_bytes=(512, 512))
    assert not any(sound.run())
    for victim, size in enumerate(sound.wires[0, 0][0].sizes):
        for place in {0, size // 2, size - 17, size - 1}:

            def tamper(number, data, victim=victim, place=place):
                data[place % len(data)] ^= number == victim
                return data

            assert "damaged" in replace(sound, tamper=tamper).run()[-1]


def test_a_frame_that_comes_twice_is_an_error():
    seen = []

    def tamper(number, data):
        seen.append(data)
        return seen[2] if number == 4 else data

    transfer = Transfer(State(ONE, 2, 2), ONE, ONE, buffer_bytes=(512, 512), tamper=tamper)
    assert transfer.run()[-1] == "frame 1 came in place of 2"


def test_frames_of_another_version_are_refused(monkeypatch):
    def upgrade(number, data):
        monkeypatch.setattr(frames, "VERSION", 2)
        return data

    errors = Transfer(State(ONE, 2, 1), ONE, ONE, tamper=upgrade).run()
    assert errors[-1] == "the peer's frames have version 1, not 2"


def test_the_pool_is_fixed_and_a_buffer_comes_back_after_an_error():
    pool = BufferManager(64, count=1)
    with pytest.raises(TransferError, match="no transfer buffer"), pool.lease(1) as first:
        pool.lease(0.01).__enter__()
    with pool.lease(0.01) as again:
        assert again.data_ptr() == first.data_ptr()


@pytest.mark.parametrize(
    ("manager", "changes", "cause"),
    [
        (None, {}, "needs a cache manager"),
        (TWO, {}, r"`pages` of float32 \[handle, 3, 2, ...\]"),
        (ONE, {"blocks": [0]}, "2 blocks, but 1 handles"),
        (ONE, {"blocks": [0, -1]}, "no handle -1"),
        (ONE, {"state": None}, "no handle None"),
        (ONE, {"connections": {}}, "no connection"),
        (ONE, {"self_idx": 1}, "no rank 1"),
    ],
)
def test_a_session_that_does_not_fit_its_memory_is_refused(manager, changes, cause):
    formatter = create_cache_formatter(manager and State(ONE, 2, 2).shard(manager, 0))
    session = TransferSession([None], ONE, 0, ONE, "model", "", [b"a", b"b"], [0, 1], state=0)
    with pytest.raises(InvalidRequest, match=cause):
        formatter.format(replace(session, **changes))


@pytest.fixture
def gloo():
    """Three ranks of a real group."""
    store = host_store("127.0.0.1")

    def join(rank):
        return join_gloo(reach_store(store.host, store.port), "test", rank, 3)

    with ThreadPoolExecutor(3) as threads:
        return list(threads.map(join, range(3)))


def move(group, rank, timeout=60):
    """Ranks 0 and 1 send to rank 2."""
    state, keys = State(ONE, 2, 2), [b"a", b"b"]
    if rank < 2:
        connections = [DistributedConnection(group, 2, timeout)]
        session = TransferSession(connections, TWO, rank, ONE, "model", "", keys, [0, 1], 0)
        return create_cache_formatter(state.shard(TWO, rank)).format(session)
    manager = state.shard(ONE, 0)
    for view in tensors(manager):
        view.zero_()
    connections = [DistributedConnection(group, peer, timeout) for peer in (0, 1)]
    session = TransferSession(connections, ONE, 0, TWO, "model", "", keys, [0, 1], 0)
    create_cache_formatter(manager).unformat(session)
    return all(map(torch.equal, tensors(manager), tensors(state.shard(ONE, 0))))


def test_state_moves_over_gloo_again_and_again(gloo):
    with ThreadPoolExecutor(3) as threads:
        for _ in range(2):
            assert list(threads.map(move, gloo, range(3))) == [None, None, True]


def test_a_peer_that_stalls_ends_in_a_time_out(gloo):
    with pytest.raises(TransferError, match="sending to rank 0 failed: Timed out"):
        move(gloo[2], 2, timeout=0.2)


def test_a_peer_that_is_gone_ends_in_an_error_at_once(gloo):
    with ThreadPoolExecutor(1) as threads:
        receiving = threads.submit(move, gloo.pop(), 2, timeout=600)
        time.sleep(0.1)
        gloo.clear()
        with pytest.raises(TransferError, match="rank 0 failed"):
            receiving.result(timeout=60)
