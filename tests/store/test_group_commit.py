"""Replies that wait for the writer share a transaction, but not their fate."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import pytest
from sqlalchemy import Engine, event

from continuum import ContinuumWarning, Session
from continuum.store.db.groups import GroupCommit
from continuum.store.db.statements import Change
from tests.support.conversations import words
from tests.support.processes import exit_codes, start
from tests.support.providers import until
from tests.support.sessions import ECHO, Echo, python, user
from tests.support.stores import contents, problems, sql

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def session(db, monkeypatch):
    monkeypatch.setattr("continuum.store.rows.history.DELAY_SECONDS", 600)
    with Session.open(db, backends=Echo(lambda _: "ok").backends, model=ECHO) as session:
        session.identify(ECHO)
        yield session


@pytest.fixture
def commits():
    counted = []

    def count(connection):
        counted.append(connection)

    event.listen(Engine, "commit", count)
    yield counted
    event.remove(Engine, "commit", count)


@contextmanager
def queued(session, namespaces, text=None):
    """A call in each namespace. They queue in this order, and are let go at the end."""
    groups, calls = session.memo_table()._rows._groups, []
    with ThreadPoolExecutor(len(namespaces)) as pool, groups._leading:
        for number, namespace in enumerate(namespaces):
            messages = user(words(0, 600)) + user(f"{namespace} {text or number}")
            calls.append(pool.submit(session.using(namespace).chat, messages, cache="refresh"))
            until(lambda: len(groups._waiting) == len(calls), 120)
        yield calls


def stored(db):
    return sorted(name for (name,) in sql(db, "SELECT namespace FROM replies"))


def test_waiting_replies_share_one_commit_and_their_pieces_and_none_returns_before(
    session, db, commits
):
    with queued(session, "a" * 12) as calls:
        commits.clear()
        assert not any(call.done() for call in calls) and stored(db) == []
    assert ([call.result().text for call in calls], len(commits)) == (["ok"] * 12, 1)
    [(shared_bytes,)] = sql(db, "SELECT sum(length(data)) FROM pieces")
    assert (len(stored(db)), problems(db)) == (12, [])
    assert len(words(0, 600)) < shared_bytes < 5 * len(words(0, 600))


def test_two_replies_with_one_key_in_a_group_leave_one_row(session, db):
    with queued(session, "aaa", text="same") as calls:
        pass
    assert [call.result().text for call in calls] == ["ok"] * 3
    assert (stored(db), problems(db)) == (["a"], [])


@pytest.mark.parametrize("namespaces", ["xab", "axb"], ids=["leader", "member"])
@pytest.mark.parametrize("error", [OSError, OverflowError])
def test_a_reply_that_cannot_be_stored_takes_no_other_with_it(
    session, db, monkeypatch, recwarn, namespaces, error
):
    def refuse(change, connection, rows, apply=Change.apply):
        if any("reply" in row and row["namespace"] == "x" for row in rows):
            raise error("no room for x")
        apply(change, connection, rows)

    monkeypatch.setattr(Change, "apply", refuse)
    with queued(session, namespaces) as calls:
        pass
    failed = [name for name, call in zip(namespaces, calls, strict=True) if call.exception()]
    warned = [str(each.message) for each in recwarn if each.category is ContinuumWarning]
    assert (failed, len(warned)) == (([], 1) if error is OSError else (["x"], 0))
    assert (stored(db), problems(db)) == (["a", "b"], [])


@pytest.mark.parametrize("namespaces", [("xylocarp", "a", "b"), ("a", "xylocarp", "b")])
def test_a_forgetting_elsewhere_stops_only_the_replies_that_it_covers(session, db, namespaces):
    with queued(session, namespaces) as calls, Session.open(db) as other:
        other.forget(namespace="xylocarp")
    assert [call.result().text for call in calls] == ["ok"] * 3
    assert (stored(db), problems(db)) == (["a", "b"], [])
    assert "xylocarp 0" not in (left := repr(contents(db))) and "xylocarp 1" not in left


@pytest.mark.parametrize("has_committed", [False, True])
def test_an_interrupt_of_the_leader_loses_no_other_reply(session, db, monkeypatch, has_committed):
    writer, interrupts = session.memo_table().store.writer, [KeyboardInterrupt]

    def write(work, writing, write=writer.write):
        def interrupted(connection):
            work(connection)
            raise interrupts.pop()

        if interrupts and has_committed:
            write(work, writing)
            raise interrupts.pop()
        return write(interrupted if interrupts else work, writing)

    monkeypatch.setattr(writer, "write", write)
    with queued(session, "abc") as calls:
        pass
    spared = {name for name, call in zip("abc", calls, strict=True) if not call.exception()}
    assert len(spared) == 2 and set(stored(db)) == (set("abc") if has_committed else spared)
    assert problems(db) == []


def test_a_forked_child_neither_waits_for_its_parents_queue_nor_writes_it(session, db):
    def child():
        session.using("child").chat(user("Hi"))
        os._exit(0)

    with queued(session, "ab"), ThreadPoolExecutor(1) as pool:
        assert exit_codes([pool.submit(start, child).result()]) == [0]
        assert stored(db) == ["child"]
    assert stored(db) == ["a", "b", "child"]


def test_a_group_stays_within_its_size_and_each_item_is_in_one():
    groups, seen, may_end = GroupCommit(lambda item: 10, 30), [], threading.Event()

    def commit(group):
        seen.append(group)
        assert may_end.wait(120)

    with ThreadPoolExecutor(8) as pool:
        joined = [pool.submit(groups.join, [number], commit) for number in range(8)]
        until(lambda: seen and len(seen[0]) + len(groups._waiting) == 8, 120)
        may_end.set()
        wait(joined)
    assert sorted(item for group in seen for item in group) == list(range(8))
    assert max(map(len, seen)) == 3 and len(seen) <= 4


CAMPAIGN = """
    import faulthandler, itertools, random, signal, sys, threading
    from concurrent.futures import ThreadPoolExecutor
    from continuum import Session
    from tests.support.sessions import ECHO, Echo, user

    def ctrl_c(*_):
        if armed:
            raise armed.pop()

    def ask():
        text = f"{next(numbers)} " * 150
        session.chat(user(text))
        assert reader.chat(user(text)).step.memo_hit

    def keep_asking():
        while not is_over.is_set():
            ask()

    faulthandler.dump_traceback_later(300, exit=True)
    signal.signal(signal.SIGALRM, ctrl_c)
    numbers, is_over, generator = itertools.count(), threading.Event(), random.Random(0)
    session = Session.open(sys.argv[1], backends=Echo().backends, model=ECHO)
    session.chat(user("Hi"))
    reader = Session.open(sys.argv[1], backends=Echo().backends, model=ECHO, cache="only")
    tracebacks = []
    with session, reader, ThreadPoolExecutor(4) as pool:
        others = [pool.submit(keep_asking) for _ in range(4)]
        try:
            while len(tracebacks) < 500:
                try:
                    armed = [KeyboardInterrupt]
                    signal.setitimer(signal.ITIMER_REAL, generator.uniform(1e-6, 0.02))
                    while armed:
                        session.chat(user(f"{next(numbers)} " * 150))
                except KeyboardInterrupt as interrupt:
                    tracebacks.append(interrupt)
                ask()
        finally:
            is_over.set()
        print([other.exception() for other in others])
"""


@pytest.mark.soak
def test_interrupts_among_busy_threads_lose_no_reply_that_was_returned(db):
    assert python(CAMPAIGN, db).strip() == str([None] * 4) and problems(db) == []
