"""`session.memo` and `continuum.memo`."""

import asyncio
import inspect
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from random import random

import pytest

import continuum
from continuum import CacheMiss, ContinuumWarning, Graph, InvalidRequest, MemoTable, Session
from tests.support.providers import until


@dataclass
class Found:
    title: str
    scores: tuple


@pytest.fixture
def session():
    (made := Session()).set_memo_table(MemoTable())
    return made


def test_a_search_that_counts_its_calls_replays_in_a_later_run(tmp_path):
    def run():
        with Session.open(tmp_path / "a.db") as session:
            calls = []

            @session.memo
            def search(query, limit=5):
                calls.append(query)
                return Found(query, (limit, random()))

            return [search("a"), search("b"), search(query="a", limit=5), search("a", 6)], calls

    (first, calls), (second, later_calls) = run(), run()
    assert (
        first == second and first[0] == first[2] and (calls, later_calls) == (["a", "b", "a"], [])
    )


def test_a_function_that_has_counted_calls_is_the_same_when_it_is_decorated_again(session):
    calls = []

    def search(query):
        calls.append(query)
        return len(calls)

    assert [session.memo(search)(query) for query in "abab"] == [1, 2, 1, 2]


def test_the_key_has_the_code_what_it_reads_the_types_and_the_namespace(session):
    factor = 2
    scale, square = session.memo(lambda x: x * factor), session.memo(lambda x: x * x)
    assert (scale(3), square(3), repr(scale(3.0))) == (6, 9, "6.0")
    factor = 5
    assert scale(3) == 15

    def draw():
        return random()

    a, b = (session.using(tenant).memo(draw) for tenant in "ab")
    assert (kept := a()) == a() != b()
    session.forget(namespace="a")
    assert a() != kept


def test_ttl_and_the_cache_option_hold(tmp_path):
    now = [0.0]
    with Session.open(":memory:", clock=lambda: now[0]) as session:
        search = session.memo(ttl=60)(lambda query: random())
        first, now[0] = search("a"), 59
        assert search("a") == first
        now[0] = 60
        assert (second := search("a")) != first
        with session.step(cache="off"):
            assert search("a") != second
        with session.step(cache="only"):
            assert search("a") == second
            with pytest.raises(CacheMiss, match="no stored result"):
                search("b")
        with session.step(cache="refresh"):
            third = search("a")
        assert search("a") == third != second


def test_async_calls_at_once_run_once_each_and_a_cancelled_one_frees_the_others(session):
    def run():
        calls = []

        @session.memo
        async def search(query):
            calls.append(query)
            await asyncio.sleep(0.01 if query != "slow" or calls.count("slow") > 1 else 60)
            return random()

        async def main():
            slow = asyncio.create_task(search("slow"))
            while not calls and not slow.done():
                await asyncio.sleep(0.001)
            others = asyncio.gather(*map(search, ["slow", *"abab"]))
            slow.cancel()
            return await others

        assert inspect.iscoroutinefunction(search) and [*inspect.signature(search).parameters] == [
            "query"
        ]
        return asyncio.run(main()), sorted(calls)

    (first, calls), (second, later_calls) = run(), run()
    assert first == second and first[1:3] == first[3:]
    assert (calls, later_calls) == (["a", "b", "slow", "slow"], [])


def test_threads_wait_for_one_call(session, waiters):
    go = threading.Event()
    search = session.memo(version="1")(lambda: go.wait(20) and random())
    with ThreadPoolExecutor(3) as pool:
        results = [pool.submit(search) for _ in range(3)]
        until(lambda: len(waiters) == 2)
        go.set()
    assert len({result.result() for result in results}) == 1


def test_an_error_is_not_stored_and_an_edited_result_is_the_callers_own(session):
    attempts = itertools.count()

    @session.memo(version="1")
    def flaky():
        return [1 // next(attempts)]

    with pytest.raises(ZeroDivisionError):
        flaky()
    flaky().append(2)
    assert flaky() == [1]


def test_hidden_state_runs_each_time_with_a_warning_that_names_the_way_out(session):
    lock = threading.Lock()

    def search(query, client=None):
        with lock:
            return random()

    with pytest.warns(ContinuumWarning, match="hides its state.*version="):
        assert session.memo(search)("a") != session.memo(search)("a")
    with pytest.warns(ContinuumWarning, match="ignore="):
        session.memo(version="1")(search)("a", lock)
    one, two = (session.memo(version=n, ignore=["client"])(search) for n in "12")
    assert one("a", lock) == one("a") != two("a")
    with pytest.warns(ContinuumWarning, match="result of .* is not memoised"):
        assert session.memo(lambda: object)() is object


def test_memoised_functions_may_call_each_other_and_be_pure_tools(session):
    @session.memo
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    g = Graph()
    g.output(g.tool("f", fibonacci, 30, pure=True))
    assert session.run(g) == [832040] and session.memo_table().size() == 32


def test_what_cannot_be_memoised_is_refused_where_it_is_decorated(session):
    for decorate, message in [
        (lambda: session.memo(60), "ttl by name"),
        (lambda: session.memo(ttl="1h"), "number of seconds"),
        (lambda: session.memo(lambda: (yield)), "generator"),
        (lambda: session.memo(ignore="clinet")(lambda client: 1), "no parameter 'clinet'"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            decorate()


def test_continuum_memo_uses_whichever_session_is_enabled_at_the_call():
    @continuum.memo
    def search():
        return random()

    assert search() != search()
    with continuum.enable(":memory:"):
        assert (kept := search()) == search()
    assert search() != kept
