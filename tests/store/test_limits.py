"""Budgets hold, in memory and on disk, across reopenings."""

import ctypes
import mmap
import threading

import pytest

from continuum import Graph, Reason, Session
from continuum.store.store import Store
from tests.support.sessions import ECHO, EXACT, Echo, cold, same_bits, tokens, user
from tests.support.stores import problems, segments, size_on_disk


def resident_bytes(region):
    """How much of a mapping is really in memory, as the kernel sees it."""
    count, residency = (
        len(region) // mmap.PAGESIZE,
        (ctypes.c_ubyte * (len(region) // mmap.PAGESIZE))(),
    )
    start = ctypes.addressof(ctypes.c_char.from_buffer(region))
    assert (
        ctypes.CDLL(None).mincore(
            ctypes.c_void_p(start), ctypes.c_size_t(count * mmap.PAGESIZE), residency
        )
        == 0
    )
    return sum(page & 1 for page in residency) * mmap.PAGESIZE


@pytest.mark.parametrize("kind", ["sqlite", "folder"])
@pytest.mark.soak
def test_500_different_hybrid_prompts_level_off_at_the_limits(hybrid, db):
    with Session.open(db, memory="32MB", disk="20MB") as session:
        for seed in range(500):
            session.generate(tokens(40, seed), model=hybrid, max_tokens=1)
        stats = {tier.tier: tier.bytes for tier in session.cache_stats()}
        held = sum(map(resident_bytes, session.cache().coordinators()[0].pool.regions))
        assert (
            30e6
            < stats["prefix_kv"] + stats["gdn_state"]
            <= held
            <= 32e6 - session.memo_table().held_bytes
        )
        assert 17e6 < size_on_disk(db) <= 20e6
        session.cache().audit()
        warm = session.generate(prompt := [*tokens(40, 499), 1], model=hybrid, **EXACT)
        assert same_bits(warm, cold(prompt, hybrid, **EXACT)) and warm.step.prefix_hit_len == 40
        assert session.memo_table().size() == 501  # tensors go before replies
    assert problems(db) == []


def test_reopening_with_less_room_evicts_tails_before_the_prefix_that_they_share(dense, db):
    with Session.open(db) as session:
        for seed in range(12):
            session.generate([*tokens(320), seed, *tokens(160, seed)], model=dense, max_tokens=1)
    assert size_on_disk(db) > 1e6
    with Session.open(db, disk="600kB") as session:
        assert size_on_disk(db) <= 600e3 and len(segments(db)) < 12
        warm = session.generate(prompt := [*tokens(320), 99], model=dense, **EXACT)
    assert same_bits(warm, cold(prompt, dense, **EXACT)) and warm.step.prefix_hit_len == 320
    assert problems(db) == []


@pytest.mark.parametrize("kind", ["sqlite", pytest.param("bucket", marks=pytest.mark.soak)])
def test_replies_history_and_journal_all_stay_within_the_disk_budget(db, kind):
    echo, g = Echo(lambda request: request.messages[0]["content"] * 100), Graph()
    g.output(g.tool("note", lambda reply: reply.text, g.llm("ask", g.input("n"), model=ECHO)))
    for opening in range(3):
        with Session.open(db, backends=echo.backends, disk="600kB", memory="320kB") as session:
            for n in range(150):
                session.run(g, {"n": f"question {opening} {n} "}, run_id=f"{opening} {n}")
                often = session.chat(user("asked often "), model=ECHO)
                if n % 10 == 0 or kind == "sqlite":  # which also has a shared-memory index
                    assert size_on_disk(db) <= 600e3 + 32768
            assert session.memo_table().held_bytes <= 10_000
    assert often.step.memo_hit and len(echo.calls) == 451
    with Session.open(db, backends=echo.backends, model=ECHO) as session:
        reasons = [session.chat(user(f"question 2 {n} ")).step.lookups[2].reason for n in (149, 0)]
    assert reasons == [Reason.HIT, Reason.EVICTED]


def test_a_reader_can_load_just_the_layers_that_it_needs(dense, db):
    with Session.open(db) as session:
        session.generate(tokens(32), model=dense, max_tokens=1)
        session.cache_stats()
        [cache] = session.cache().coordinators()
        hold = cache.hold("", tokens(32))
        whole = [cache.pool.read(False, item.block.handle) for item in hold.items]
        hold.release()
        second = session.layer_cache().read_layers(cache.spec, "", tokens(32), range(1, 2))
    assert (
        second == [page[cache.spec.page_layer_bytes :] for page in whole] and len(segments(db)) == 1
    )


def test_a_restore_looks_up_only_the_pages_that_memory_lacks(model, tmp_path, monkeypatch):
    looked_up, verify = [], Store.verify

    def counted(store, table, row):
        if table.name == "states" and "writer" not in threading.current_thread().name:
            looked_up.append(row)
        return verify(store, table, row)

    with Session.open(tmp_path / "a.db") as one, Session.open(tmp_path / "a.db") as other:
        one.generate(tokens(330), model=model, max_tokens=1)
        one.cache_stats()
        other.generate(tokens(370), model=model, max_tokens=1)
        other.cache_stats()
        monkeypatch.setattr(Store, "verify", counted)
        warm = one.generate(prompt := [*tokens(370), 1], model=model, **EXACT)
    assert same_bits(warm, cold(prompt, model, **EXACT)) and warm.step.prefix_hit_len == 370
    assert 0 < len(looked_up) < 12  # of 24 pages
