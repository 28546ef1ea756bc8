"""Once `forget` has returned, the text is in no file, and nothing begun before writes it back."""

import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from continuum import ContinuumWarning, Graph, MemoTable, Session
from continuum.backends import LocalBackend
from continuum.tiers.semantic.embeddings import CallableEmbeddings
from tests.support.conversations import words
from tests.support.processes import FORK, exit_codes, start
from tests.support.sessions import ECHO, Echo, registry, tokens, user
from tests.support.stores import contents, problems, segments, sql

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

CANARY = "xylocarp"
SECRET = f"{CANARY} " * 60


def opened(db, echo=None, **options):
    session = Session.open(db, backends=(echo or Echo()).backends, model=ECHO, **options)
    session.set_embedding_provider(CallableEmbeddings(lambda t: [[len(x), 1] for x in t], "length"))
    return session


def is_stored(db):
    return CANARY in repr(contents(db))


class Slow(Echo):
    """Its calls wait to be let through."""

    def __init__(self):
        self.has_begun, self.may_end = FORK.Event(), FORK.Event()
        super().__init__(self.reply)

    def reply(self, request):
        self.has_begun.set()
        assert self.may_end.wait(30)
        return request.messages[-1]["content"]


def whole_run(session):
    g = Graph()
    first = g.llm("first", SECRET)
    g.output(g.llm("second", g.tool("echo", lambda reply: reply.text + "!", first, pure=True)))
    return session.run(g, run_id=CANARY)[0]


WORK = {
    "call": lambda session: session.chat(user(SECRET)),
    "sampled": lambda session: session.chat(user(SECRET), temperature=1),
    "run": whole_run,
}


@pytest.mark.parametrize("where", ["here", "elsewhere"])
@pytest.mark.parametrize("work", WORK)
def test_work_in_flight_writes_nothing_back(db, work, where):
    slow = Slow()
    with opened(db, slow, namespace="a", semantic=True) as session, ThreadPoolExecutor() as pool:
        pending = pool.submit(WORK[work], session)
        assert slow.has_begun.wait(30)
        if where == "here":
            session.forget(namespace="a")
        else:
            with opened(db) as other:
                other.forget(namespace="a")
        slow.may_end.set()
        assert pending.result().text.startswith(SECRET)
        session.save_cache_metadata(db)
        assert not is_stored(db) and sql(db, "SELECT * FROM steps") == []
        later = [session.chat(user(SECRET)).step.served_by for _ in range(2)]
    assert later == ["backend", "memo"] and is_stored(db) and problems(db) == []


@pytest.mark.parametrize("scope", [{"namespace": "b"}, {"model": "fn:other"}, {"model": ECHO}])
def test_only_the_work_that_a_forgetting_covers_is_lost(db, scope):
    slow = Slow()
    with opened(db, slow) as session, opened(db) as other, ThreadPoolExecutor() as pool:
        other.chat(user("Hi"), model="fn:other")
        pending = pool.submit(session.chat, user(SECRET))
        assert slow.has_begun.wait(30)
        other.forget(**scope)
        slow.may_end.set()
        pending.result()
    assert is_stored(db) == (scope != {"model": ECHO})


def test_a_stream_asked_for_before_and_read_after_is_not_kept_even_in_memory():
    session = Session("plain", Echo().backends)
    session.set_memo_table(MemoTable())
    stream = session.stream(user(SECRET), model=ECHO)
    session.forget(namespace="")
    assert CANARY in "".join(map(str, stream)) and session.memo_table().size() == 0


def test_a_local_call_that_has_yet_to_reach_its_engine_stores_no_state(dense, db):
    class Late(LocalBackend):
        def submit(self, request, context):
            session.forget(namespace="")
            return super().submit(request, context)

    with Session.open(db, backends=registry(hf=Late())) as session:
        session.generate(tokens(50), model=dense, max_tokens=1)
        assert session.cache_size() == 0
    assert (segments(db), sql(db, "SELECT * FROM states")) == ([], [])


def test_history_that_another_process_has_yet_to_write_is_not_written(db, monkeypatch):
    monkeypatch.setattr("continuum.store.rows.history.DELAY_SECONDS", 60)
    has_called, has_forgotten = FORK.Event(), FORK.Event()

    def work():
        with opened(db) as session:
            for namespace in "ab":
                text = SECRET if namespace == "a" else "kept"
                session.using(namespace).chat(user(text), temperature=1, name=text)
            has_called.set()
            assert has_forgotten.wait(30)

    process = start(work)
    assert has_called.wait(30)
    with opened(db) as session:
        session.forget(namespace="a")
    has_forgotten.set()
    assert exit_codes([process]) == [0] and not is_stored(db)
    assert sql(db, "SELECT namespace FROM steps") == [("b",)]


@pytest.mark.parametrize("is_reading", [False, True])
def test_an_outside_reader_keeps_the_text_in_no_file(new_store, monkeypatch, is_reading):
    monkeypatch.setattr("continuum.store.db.local.READER_SECONDS", 0.05)
    db, is_in, may_leave = new_store("sqlite"), FORK.Event(), FORK.Event()

    def read():
        with closing(sqlite3.connect(db, isolation_level=None)) as reader:
            reader.execute("BEGIN" if is_reading else "SELECT 1")
            assert reader.execute("SELECT count(*) FROM replies").fetchall() == [(2,)]
            is_in.set()
            assert may_leave.wait(30)

    with opened(db) as session:
        session.using("a").chat(user(SECRET))
        session.chat(user("kept"))
        process = start(read)
        assert is_in.wait(30) and is_stored(db)
        if is_reading:
            with pytest.warns(ContinuumWarning, match="a program that is reading"):
                assert session.forget(namespace="a") == 1
        else:
            assert session.forget(namespace="a") == 1
        assert not is_stored(db)
        session.chat(user("later"))
        may_leave.set()
        assert exit_codes([process]) == [0]
        session.chat(user("last"))
    assert sql(db, "SELECT count(*) FROM replies") == [(3,)] and problems(db) == []


def test_where_text_may_remain_forget_says_so(new_store, monkeypatch):
    def no_room(*_):
        raise sqlite3.OperationalError("database or disk is full")

    with opened(db := new_store("sqlite")) as session:
        with monkeypatch.context() as patch:
            patch.setattr("continuum.store.db.local._empty_log", no_room)
            with pytest.warns(ContinuumWarning, match="log, which cannot be cleared.*disk is full"):
                session.forget(namespace="")
        db.with_name("a.db.damaged-1").touch()
        with pytest.warns(ContinuumWarning, match=r"a\.db\.damaged-1"):
            session.forget(namespace="")


def test_no_copy_is_left_of_a_row_that_has_moved_between_pages(new_store):
    """SQLite zeroes a deleted row, but not where it lay before."""
    generator = random.Random(0)
    with opened(db := new_store("sqlite"), Echo(lambda r: r.messages[0]["content"])) as session:
        for number in range(400):
            namespace = generator.choice("abcd")
            text = SECRET if namespace == "a" else words(number, 500)
            session.using(namespace).chat(user(f"{number} {text}"[: generator.randrange(20, 250)]))
        for namespace in "bca":
            session.forget(namespace=namespace)
        assert not is_stored(db)
