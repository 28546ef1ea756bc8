"""Rank plans, support and block ranges, which need no state."""

import json
import re
from dataclasses import replace

import pytest

from continuum import InvalidRequest
from continuum.transfer import (
    CacheFormatter,
    CacheState,
    MLACacheFormatter,
    RecurrentState,
    TransferError,
    create_cache_formatter,
    get_block_range_for_receiving,
    get_block_range_for_sending,
)
from tests.support.sessions import ROOT, python

GQA = CacheState([8, 8], kv_heads_per_rank=2, tp=2)
MLA = CacheState([16], kv_heads_per_rank=1, tp=4, attention="mla")
GDN = RecurrentState([3, 3], key_heads=2, value_heads=4, key_size=8, value_size=8)
HYBRID = replace(GQA, recurrent=GDN)


def test_every_row_of_the_vectors(data):
    rows = list(map(json.loads, (data / "vectors" / "ranks.jsonl").read_text().splitlines()))
    assert rows
    for row in rows:
        ours, rank, theirs = CacheState(**row["self"]), row["rank"], CacheState(**row["peer"])
        formatter = create_cache_formatter(is_mla=ours.attention == "mla")
        peers = formatter.get_counterparts(ours, rank, theirs)
        found = {
            "counterparts": peers,
            "need_send": formatter.need_send_cache(ours, theirs, rank),
            "picked": formatter.pick_recv_connections(len(peers), ours, rank, theirs),
        }
        expected = {name: row[name] for name in row.keys() - {"self", "peer", "rank"}}
        assert {name: found[name] for name in expected} == expected, row


def dp(rank):
    return {"attention_dp": True, "dp_size": 2, "dp_rank": rank}


@pytest.mark.parametrize(
    ("ours", "rank", "theirs", "expected"),
    [
        (CacheState([4, 3, 3], 4, 1), 1, CacheState([5, 1, 4], 4, 1), [0, 1, 2]),
        (CacheState([4, 6], 4, 1), 0, CacheState([4, 6], 4, 1), [0]),
        (CacheState([8], 4, 2), 1, CacheState([8], 1, 8), [4, 5, 6, 7]),
        (CacheState([8], 1, 8), 5, CacheState([8], 4, 2), [1]),
        (CacheState([8], 2, 1), 0, CacheState([4, 4], 1, 2, cp=2), [0, 4, 2, 6, 1, 5, 3, 7]),
        (CacheState([8], 1, 2, cp=2), 3, CacheState([8], 1, 2), [1]),
        (CacheState([8], 2, 1), 0, CacheState([8], 1, 4, **dp(1)), [2, 3]),
        (CacheState([8], 1, 4, **dp(1)), 3, CacheState([8], 1, 2), [1]),
    ],
    ids=["uneven PP", "equal PP", "more TP", "less TP", "order", "CP", "their DP", "our DP"],
)
def test_counterparts_are_the_ranks_whose_shards_overlap(ours, rank, theirs, expected):
    assert create_cache_formatter().get_counterparts(ours, rank, theirs) == expected


@pytest.mark.parametrize(
    ("sender", "receiver", "senders"),
    [
        (CacheState([8], 1, 4), CacheState([8], 4, 1), [0, 1, 2, 3]),
        (CacheState([8], 1, 4), CacheState([8], 2, 1), [0, 2]),
        (CacheState([8], 1, 4), CacheState([8], 2, 2, **dp(1)), [1, 3]),
        (MLA, replace(MLA, tp=1), [0]),
        (MLA, replace(MLA, tp=2, **dp(1)), [1]),
    ],
)
def test_of_ranks_with_the_same_heads_one_sends_and_is_picked(sender, receiver, senders):
    formatter = create_cache_formatter(is_mla=sender.attention == "mla")
    assert [r for r in range(4) if formatter.need_send_cache(sender, receiver, r)] == senders
    assert formatter.pick_recv_connections(4, receiver, receiver.dp_rank, sender) == senders


def test_planning_needs_neither_a_manager_nor_torch():
    assert type(create_cache_formatter()) is CacheFormatter
    assert type(create_cache_formatter(is_mla=True)) is MLACacheFormatter
    code = """
        import sys
        from continuum.transfer import CacheState, create_cache_formatter
        formatter = create_cache_formatter()
        peers = formatter.get_counterparts(CacheState([4], 4, 1), 0, CacheState([1, 3], 2, 2))
        print(peers, formatter.get_cache_manager(), "torch" in sys.modules)
    """
    assert python(code) == "[0, 2, 1, 3] None False\n"


def test_a_replica_that_sends_no_pages_still_sends_its_recurrent_state():
    dense, one = CacheState([2], 1, tp=2), CacheState([2], 1, tp=1)
    state, formatter = replace(GDN, layers_per_pp=[6]), create_cache_formatter()
    sender, receiver = replace(dense, recurrent=state), replace(one, recurrent=state)
    assert [formatter.need_send_cache(sender, receiver, rank) for rank in (0, 1)] == [True, False]
    assert formatter.pick_recv_connections(2, one, 0, dense) == [0]
    assert formatter.pick_recv_connections(2, receiver, 0, sender) == [0, 1]
    with pytest.raises(InvalidRequest, match="2 counterparts, but 3 connections"):
        formatter.pick_recv_connections(3, one, 0, dense)


@pytest.mark.parametrize(
    ("sender", "receiver", "reason"),
    [
        (GQA, replace(GQA, dtype="bfloat16"), "dtype is float32, but the receiver's is bfloat16"),
        (GQA, MLA, "attention kind"),
        (GQA, replace(GQA, tokens_per_block=16), "block size"),
        (GQA, replace(GQA, head_size=128), "head size"),
        (GQA, replace(GQA, layers_per_pp=[8, 7]), "layer count is 16"),
        (GQA, replace(GQA, kv_heads_per_rank=4), "4 KV heads, but the receiver 8"),
        (CacheState([16], 3, 1), CacheState([16], 1, 4), "3 KV heads"),
        (replace(GQA, cp=2), GQA, "only a receiver may have CP"),
        (MLA, replace(MLA, kv_heads_per_rank=2), "MLA has one KV head"),
        (HYBRID, GQA, "recurrent layer count is 6"),
        (HYBRID, replace(GQA, recurrent=replace(GDN, value_size=16)), "recurrent head size"),
        (HYBRID, replace(GQA, recurrent=replace(GDN, taps=3)), "convolution width"),
    ],
)
def test_layouts_that_do_not_fit_are_refused_with_the_reason(sender, receiver, reason):
    formatter = create_cache_formatter(is_mla=sender.attention == "mla")
    assert formatter.inquire_support(sender, receiver) is False
    assert reason in formatter.why_unsupported(sender, receiver)


def test_a_formatter_supports_only_its_own_kind():
    assert create_cache_formatter().inquire_support(GQA, replace(GQA, cp=2)) is True
    assert create_cache_formatter(is_mla=True).inquire_support(MLA, replace(MLA, tp=1)) is True
    assert "moves gqa state" in create_cache_formatter().why_unsupported(MLA, MLA)
    assert "moves mla state" in create_cache_formatter(is_mla=True).why_unsupported(GQA, GQA)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tp": 3}, "power of two"),
        ({"cp": 6}, "power of two"),
        ({"tp": 0}, "tp must be"),
        ({"layers_per_pp": []}, "each stage's layers"),
        ({"layers_per_pp": 16}, "each stage's layers"),
        ({"layers_per_pp": [17, -1]}, "a stage's layers"),
        ({"attention": "mha"}, "'gqa' or 'mla'"),
        ({"attention_dp": True, "dp_size": 4}, "does not divide"),
        ({"attention_dp": True, "dp_size": 2, "dp_rank": 2}, "not below"),
        ({"recurrent": replace(GDN, layers_per_pp=[6])}, "2 stages"),
        ({"recurrent": GDN, "tp": 4}, "cannot be split among 4"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(changes, cause):
    with pytest.raises(InvalidRequest, match=cause):
        replace(GQA, **changes)


def test_only_what_is_lacking_is_asked_for_but_always_the_last_block():
    keys = [b"a", b"b", b"c", b"d"]
    assert get_block_range_for_receiving(keys, 0) == range(4)
    assert get_block_range_for_receiving(keys, 2) == range(2, 4)
    assert get_block_range_for_receiving(keys, 4) == range(3, 4)
    assert get_block_range_for_receiving(keys, 2, sender_reuses=False) == range(4)
    assert get_block_range_for_receiving(keys, 2, cp=2) == range(4)
    with pytest.raises(InvalidRequest, match="5 of 4"):
        get_block_range_for_receiving(keys, 5)

    assert get_block_range_for_sending([*keys, b"e"], b"d", 2) == range(2, 4)
    with pytest.raises(TransferError, match="does not hold"):
        get_block_range_for_sending(keys, b"e", 1)
    with pytest.raises(TransferError, match="3 blocks were asked for"):
        get_block_range_for_sending(keys, b"b", 3)


def test_the_manuals_program():
    page = (ROOT / "docs" / "scaling.md").read_text()
    exec(re.search(r"```python\n(from continuum.transfer .*?)```", page, re.DOTALL)[1], {})
