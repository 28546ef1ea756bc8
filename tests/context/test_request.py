import copy

import pytest

from continuum import BackendError, InvalidRequest, LifecycleError
from continuum.context import MediaItem
from continuum.reporting.simulation import (
    Traced,
    continuum_hits,
    lru_hits,
    read_trace,
    token_hit_rate,
)
from tests.support.ledger import DENSE, HYBRID, admit, compute, new_cache, prefill, run

IMAGE = 99


@pytest.mark.parametrize(
    "call",
    [
        lambda request, context: request.prepare_prefill(),
        lambda request, context: request.enqueue_prefill_captures(),
        lambda request, context: request.complete_prefill(context),
        lambda request, context: request.prepare_decode_step(context, 1),
        lambda request, context: request.complete_decode_step(context),  # no token was added
        lambda request, context: request.begin_batch_compaction([0], 1),
        lambda request, context: request.complete_batch_compaction(),
        lambda request, context: request.finish(),
    ],
)
def test_a_call_out_of_order_raises_and_leaks_nothing(call):
    index, cache = new_cache(HYBRID)
    request, context = admit(cache, range(20))
    with request:
        prefill(request, context)
        assert request.prepare_decode_step(context, 1)
        with pytest.raises(LifecycleError):
            call(request, context)
    index.audit()
    assert (index.budget.num_leased, run(cache, range(20))) == (0, 19)


def test_a_request_cannot_be_copied():
    request, _ = admit(new_cache(DENSE)[1], [1])
    for duplicate in (copy.copy, copy.deepcopy):
        with pytest.raises(TypeError, match="cannot be copied"):
            duplicate(request)


def test_nothing_is_evicted_for_a_demand_that_cannot_be_met():
    index, cache = new_cache(DENSE, memory=50)
    run(cache, range(40))
    assert admit(cache, [7] * 80)[0] is None
    assert (index.size(), run(cache, range(40))) == (3, 39)


def test_a_warm_plan_that_does_not_fit_gives_way_to_a_cold_one():
    _, cache = new_cache(DENSE, memory=30)
    run(cache, range(40))
    assert run(cache, range(41)) == 0  # copying the partial page would take a fourth


def test_captures_with_no_room_are_skipped_and_counted():
    index, cache = new_cache(HYBRID, memory=30 + 2 * 25)
    run(cache, range(40), resume_points=[[10, 20]])
    assert (cache.num_checkpoints, cache.num_skipped_captures) == (1, 2)
    index.audit()


def test_growing_is_all_or_nothing():
    index, cache = new_cache(DENSE, memory=50)
    request, context = admit(cache, range(20), range(1, 21))
    prefill(request, context)
    assert not request.prepare_decode_step(context, 16)
    assert index.budget.used_bytes == 40 and request.prepare_decode_step(context, 12)


def test_a_draft_that_lags_caps_what_is_published():
    _, cache = new_cache(DENSE)
    request, context = admit(cache, range(20), speculative=True)
    with request:
        prefill(request, context, [18])
        assert cache.probe("", range(30)) == (18, 18)
        assert request.prepare_decode_step(context, 4)
        context.histories[0] += [5, 6, 7]
        compute(request, 0, context.histories[0], 23, request.decode_plan(0))
        context.finished.add(0)
        request.complete_decode_step(context, [22])
    assert run(cache, [*context.histories[0], 1]) == 22


def test_reuse_stops_where_an_image_differs_also_between_adjacent_ones():
    _, cache = new_cache(DENSE)
    red, blue = MediaItem(b"red", 10), MediaItem(b"blue", 10)

    def reused(*items):
        return run(cache, [1, 2, 3, *[IMAGE] * 20, 4], media=[items], media_token_ids=[IMAGE])

    assert [reused(red, red), reused(blue, red), reused(red, blue), reused(red, red)] == [
        0,
        3,
        13,
        23,
    ]
    with pytest.raises(InvalidRequest, match=r"20 media placeholders.*1 media items fill 10"):
        reused(red)
    assert cache.budget.num_leased == 0


def test_after_a_failed_wait_for_the_device_no_memory_is_used_again():
    index, cache = new_cache(DENSE)
    request, context = admit(cache, range(20))
    cache.pool.is_broken = True
    with pytest.raises(BackendError, match="device is gone"), request:
        prefill(request, context)
    cache.pool.is_broken = False
    with pytest.raises(BackendError, match="no more work"):
        admit(cache, [1])
    assert (index.size(), index.budget.num_leased) == (0, 2)


def test_what_a_pending_request_wants_is_evicted_last():
    _, cache = new_cache(DENSE, max_entries=6)
    run(cache, range(32))
    wanted = cache.want("", range(40))
    for first in range(1, 9):
        run(cache, range(first, first + 32))
    assert cache.probe("", range(40)) == (32, 32)
    cache.unwant(wanted)
    for first in range(1, 9):
        run(cache, range(first, first + 32))
    assert cache.probe("", range(40)) == (0, 0)


def test_prefixes_that_come_back_outlast_a_flood_of_those_that_do_not():
    trace = []
    for n in range(3000):
        first = 4 * (n // 4 % 30) if n % 4 == 0 else 1000 + 4 * n
        trace.append(Traced(2048, list(range(first, first + 4))))
    assert token_hit_rate(trace, lru_hits(trace, 300)) == 0
    assert token_hit_rate(trace, continuum_hits(trace, 300)) > 0.18  # of 0.24 at best


@pytest.mark.parametrize(
    ("name", "lru", "gain"), [("conversation", 0.142, 1.15), ("synthetic", 0.318, 0.99)]
)
@pytest.mark.soak
def test_eviction_beats_lru_on_real_traces(data, name, lru, gain):
    trace = read_trace(str(data / f"traces/mooncake_{name}.jsonl"))
    assert round(token_hit_rate(trace, lru_hits(trace, 6000)), 3) == lru
    assert token_hit_rate(trace, continuum_hits(trace, 6000)) >= gain * lru
