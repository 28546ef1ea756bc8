"""An async call uses a thread for what could wait, and for nothing else.

Where a test holds something that a call needs, it lets go from the loop. A call that blocked the
loop would therefore never end, so each hold also ends by itself, and fails the test if it does.
"""

import asyncio
import sqlite3
import threading
from contextlib import closing, contextmanager
from functools import cache

import pytest

from continuum import CacheMiss, MemoTable, ReuseObserver, Session
from continuum.pipeline import streams
from continuum.scope import Scope
from continuum.wrap import pausing
from tests.support.providers import Turn, until
from tests.support.sdks import Api
from tests.support.sessions import registry


@pytest.fixture
def api(provider):
    return Api("chat", provider)


@pytest.fixture
def pools(monkeypatch):
    """Of each piece of work that went to a thread."""
    used = []

    def in_thread(function, cancellation, pool):
        used.append(pool)
        return streams.in_thread(function, cancellation, pool)

    monkeypatch.setattr(pausing, "in_thread", in_thread)
    return used


def run(api, session, scene):
    """The scene is given `ask`, once the session has stored "reply 1" for "known"."""

    async def main():
        async with session.wrap(api.client(is_async=True)) as client:

            async def ask(text, stream=False, **options):
                if not stream:
                    return api.text(await api.ask(client, text, **options))
                chunks = await api.ask(client, text, stream=True, **options)
                return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])

            assert await ask("known") == "reply 1"
            return await scene(ask)

    return asyncio.run(main())


def store_of(session):
    return session.memo_table().store


@contextmanager
def held(hold):
    """Another thread is within the context manager `hold` for as long as this block lasts."""
    began, done, ran_out = threading.Event(), threading.Event(), []

    def keep():
        with hold:
            began.set()
            ran_out.append(not done.wait(20))

    (thread := threading.Thread(target=keep)).start()
    began.wait()
    try:
        yield
    finally:
        done.set()
        thread.join()
    assert ran_out == [False], "the loop was blocked"


@contextmanager
def writing(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        yield


@pytest.mark.parametrize("stream", [False, True])
def test_on_a_local_file_only_a_commit_takes_a_thread(api, session, pools, stream):
    async def scene(ask):
        pools.clear()
        assert await ask("known", stream) == "reply 1"
        assert await ask("known", stream, temperature=1) == "reply 2"
        assert pools == []
        assert [await ask("new", stream) for _ in range(2)] == ["reply 3"] * 2
        assert pools == ["commit"]

    run(api, session, scene)


def test_without_a_store_nothing_does(api, pools):
    with Session("plain", registry()) as session:
        session.set_memo_table(MemoTable())
        assert run(api, session, lambda ask: ask("known")) == "reply 1" and pools == []


def test_hits_go_on_while_a_commit_waits_for_another_writer(api, session, provider, pools):
    async def scene(ask):
        pools.clear()
        with held(writing(store_of(session).path)):
            miss = asyncio.create_task(ask("new"))
            await asyncio.to_thread(until, lambda: pools)
            session.memo_table().drop(Scope("all"))  # so that the hit must read the file
            assert await ask("known") == "reply 1" and not miss.done()
        assert await miss == "reply 2"

    run(api, session, scene)


def test_a_long_query_keeps_no_call_waiting(api, session):
    async def scene(ask):
        with held(store_of(session).database.reader.reading()):
            assert [await ask("new") for _ in range(2)] == ["reply 2"] * 2

    run(api, session, scene)


def test_a_file_whose_readers_wait_for_writers_is_read_on_a_thread(api, tmp_path, pools):
    Session.open(path := tmp_path / "copy.db").close()
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA journal_mode=DELETE")

    async def scene(ask):
        pools.clear()
        with held(writing(path)):
            miss = asyncio.create_task(ask("new"))
            await asyncio.to_thread(until, lambda: pools)
        assert await miss == "reply 2" and pools == ["lookup", "commit"]

    with Session.open(path) as session:
        run(api, session, scene)


def test_a_call_waits_for_another_sessions_on_a_thread(api, session, provider, pools):
    async def scene(ask):
        pools.clear()
        provider.script = [Turn(hold=(hold := threading.Event()))]
        with Session.open(store_of(session).path) as other:
            first = asyncio.create_task(asyncio.to_thread(api.ask, other.wrap(api.client()), "new"))
            await asyncio.to_thread(until, lambda: provider.seen[1:])
            second = asyncio.create_task(ask("new"))
            await asyncio.to_thread(until, lambda: pools)
            hold.set()
            assert api.text(await first) == await second == "reply 2"
        assert len(provider.seen) == 2 and pools == ["lookup"]

    run(api, session, scene)


def test_more_waiting_calls_than_threads_still_make_one(api, session, provider, pools, monkeypatch):
    async def scene(ask):
        pools.clear()
        provider.script = [Turn(hold=(hold := threading.Event()))]
        calls = asyncio.gather(*(ask("new") for _ in range(8)))
        await asyncio.to_thread(until, lambda: len(pools) == 7)
        hold.set()
        assert await asyncio.wait_for(calls, 20) == ["reply 2"] * 8 and len(provider.seen) == 2

    monkeypatch.setattr(streams, "MAX_THREADS", 2)
    monkeypatch.setattr(streams, "_threads", cache(streams._threads.__wrapped__))
    run(api, session, scene)


def test_users_code_never_runs_on_the_loop(api, session):
    threads = []

    class Observer(ReuseObserver):
        def on_node(self, event):
            threads.append(threading.current_thread())

    async def scene(ask):
        with session.step(accept=lambda reply: not threads.append(threading.current_thread())):
            assert [await ask("known"), await ask("new")] == ["reply 1", "reply 2"]
        session.set_observer(Observer())
        assert [await ask("known"), await ask("newer")] == ["reply 1", "reply 3"]

    run(api, session, scene)
    assert len(threads) == 4 and threading.current_thread() not in threads


def test_forgetting_and_explaining_a_cache_miss_take_a_thread(api, session, pools):
    async def scene(ask):
        pools.clear()
        with session.step(cache="only"), pytest.raises(CacheMiss):
            await ask("new")
        assert pools == ["lookup"]
        with Session.open(store_of(session).path) as other:
            other.forget(namespace=other.cache_namespace())
        assert await ask("known") == "reply 2" and pools == ["lookup", "lookup", "commit"]

    run(api, session, scene)


def test_a_run_of_hits_lets_other_tasks_run(api, session):
    async def scene(ask):
        other = asyncio.create_task(asyncio.sleep(0))
        assert [await ask("known") for _ in range(5)] == ["reply 1"] * 5 and other.done()

    run(api, session, scene)
