"""An async call never blocks its loop.

Where a test holds something that a call needs, it lets go from the loop. A call that blocked the
loop would therefore never end, so each hold also ends by itself, and fails the test if it does.
"""

import asyncio
import sqlite3
import threading
from contextlib import closing, contextmanager
from functools import cache

import openai
import pytest

from continuum import ReuseObserver, Session
from continuum.pipeline import streams
from continuum.scope import Scope
from tests.support.providers import Turn, until
from tests.support.sdks import Api


@pytest.fixture
def api(provider):
    return Api("chat", provider)


@pytest.fixture
def pools(monkeypatch):
    """Of each piece of work that went to a thread."""
    used, submit = [], streams._submit

    def noting(function, pool="async"):
        used.append(pool)
        return submit(function, pool)

    monkeypatch.setattr(streams, "_submit", noting)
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
def test_hits_go_on_while_a_commit_waits_for_another_writer(api, session, pools, stream):
    async def scene(ask):
        pools.clear()
        with held(writing(store_of(session).path)):
            miss = asyncio.create_task(ask("new", stream))
            await asyncio.to_thread(until, lambda: "commit" in pools)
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
        assert await miss == "reply 2"

    with Session.open(path) as session:
        run(api, session, scene)


def test_a_call_waits_for_another_sessions_on_a_thread(api, session, provider, waiters):
    async def scene(ask):
        provider.script = [Turn(hold=(hold := threading.Event()))]
        with Session.open(store_of(session).path) as other:
            first = asyncio.create_task(asyncio.to_thread(api.ask, other.wrap(api.client()), "new"))
            await asyncio.to_thread(until, lambda: provider.seen[1:])
            second = asyncio.create_task(ask("new"))
            await asyncio.to_thread(until, lambda: waiters)
            hold.set()
            assert api.text(await first) == await second == "reply 2"
        assert len(provider.seen) == 2

    run(api, session, scene)


def test_more_waiting_calls_than_threads_still_make_one(api, session, provider, pools, monkeypatch):
    async def scene(ask):
        pools.clear()
        provider.script = [Turn(hold=(hold := threading.Event()))]
        calls = asyncio.gather(*(ask("new") for _ in range(8)))
        await asyncio.to_thread(until, lambda: len(pools) == 8 and provider.seen[1:])
        hold.set()
        assert await asyncio.wait_for(calls, 20) == ["reply 2"] * 8 and len(provider.seen) == 2

    monkeypatch.setattr(streams, "MAX_THREADS", 2)
    monkeypatch.setattr(streams, "_threads", cache(streams._threads.__wrapped__))
    run(api, session, scene)


def test_users_code_never_runs_on_the_loop(api, session, provider):
    threads = []

    class Observer(ReuseObserver):
        def on_node(self, event):
            threads.append(threading.current_thread())

    async def scene(ask):
        with session.step(accept=lambda reply: not threads.append(threading.current_thread())):
            assert [await ask("known"), await ask("new")] == ["reply 1", "reply 2"]
        session.set_observer(Observer())
        assert [await ask("known"), await ask("newer")] == ["reply 1", "reply 3"]
        provider.script = [Turn(status=500)]
        with pytest.raises(openai.InternalServerError):
            await ask("failing")

    run(api, session, scene)
    assert len(threads) == 5 and threading.current_thread() not in threads


def test_a_run_of_hits_lets_other_tasks_run(api, session):
    async def scene(ask):
        other = asyncio.create_task(asyncio.sleep(0))
        assert [await ask("known") for _ in range(5)] == ["reply 1"] * 5 and other.done()

    run(api, session, scene)
