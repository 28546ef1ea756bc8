"""With the database or the bucket away, calls go on uncached, and caching resumes by itself."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from continuum import Graph, Reason, Session, StoreError
from tests.semantic.support import QUESTION, REWORDED, ask, lookup, opened
from tests.support.commands import continuum
from tests.support.services import Line, eventually, minio, postgres
from tests.support.sessions import ECHO, EXACT, Echo, cold, same_bits, tokens, user
from tests.support.stores import changed, parameter, problems, segments, sql

HOW = pytest.mark.parametrize("how", ["cut", "frozen"])


@pytest.fixture(autouse=True)
def heard(monkeypatch, caplog):
    """The warnings of every thread, none of which may hold a password."""
    monkeypatch.setattr("continuum.store.db.outage.PROBE_SECONDS", 0.05)
    caplog.set_level("INFO")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", category=UserWarning, module="continuum|tests")
        yield lambda: [str(each.message) for each in caught]
    assert "s3cr3t" not in repr([each.message for each in caught]) + str(caplog.get_records("call"))


@pytest.fixture
def line():
    with closing(Line(postgres())) as line:
        yield line


@pytest.fixture
def far(new_store, line):
    """A store as this host reaches it, and as all others do."""
    db = new_store("folder")
    return changed(db, line.port, timeout=None), db


def database(session):
    return session.layer_cache().store.database


def mend(line, session):
    line.state = "up"
    eventually(
        lambda: not database(session).is_unreachable and database(session).blobs.is_available
    )


@HOW
def test_calls_go_on_uncached_and_caching_resumes(far, line, heard, how):
    (url, db), echo = far, Echo()
    with opened(url, echo) as session, opened(db, echo) as other:
        kept, doomed = ask(session, QUESTION), ask(session, "soon forgotten")
        line.state = how
        other.forget(doomed.step)  # which this host cannot hear of
        during = [ask(session, text) for text in ("soon forgotten", "new", "new", REWORDED)]
        assert [reply.text[-2:] for reply in during] == ["#3", "#4", "#5", "#6"]
        reasons = {(r.step.lookups[2].reason, lookup(r).reason) for r in during}
        assert reasons == {(Reason.UNAVAILABLE, Reason.UNAVAILABLE)}

        mend(line, session)
        after = [ask(session, text) for text in (QUESTION, REWORDED, "soon forgotten", "new")]
        assert [(reply.text, reply.step.served_by) for reply in after] == [
            (kept.text, "memo"),
            (kept.text, "semantic"),
            ("soon forgotten #7", "backend"),
            ("new #8", "backend"),
        ]
        assert ask(other, "new").text == "new #8"
    [warning] = heard()
    assert "cannot be reached" in warning and ("no answer in 2 s" in warning) == (how == "frozen")
    assert problems(db) == []


def test_only_the_first_call_asks_a_database_that_is_unreachable(far, line, monkeypatch):
    monkeypatch.setattr("continuum.store.db.outage.PROBE_SECONDS", 1000)
    all_there = threading.Barrier(4, timeout=60)
    echo = Echo(lambda request: str(request.messages[0]["content"] == "all" and all_there.wait()))
    with Session.open(far[0], backends=echo.backends, model=ECHO) as session:
        line.state = "cut"
        session.chat(user("first"))
        num_connections = line.num_connections
        with ThreadPoolExecutor(4) as pool:  # identical calls have nothing to wait for
            assert len({r.text for r in pool.map(session.chat, [user("all")] * 4)}) == 4
    assert line.num_connections == num_connections


def test_a_session_opens_while_the_database_is_unreachable_and_sets_it_up_later(
    dense, far, line, heard
):
    (url, db), line.state = far, "cut"
    with Session.open(url, model=dense, max_tokens=1) as session:
        session.generate(tokens(40))
        assert session.generate(tokens(50)).step.prefix_hit_len == 40  # from its own memory
        mend(line, session)
        session.generate(tokens(60))
    with Session.open(db) as other:
        warm = other.generate(tokens(70), model=dense, **EXACT)
        assert same_bits(warm, cold(tokens(70), dense, **EXACT)) and warm.step.prefix_hit_len == 60
        assert (other.forget(model=dense), len(heard())) == (2, 1)


def test_a_restart_between_calls_is_not_even_an_outage(new_store, heard):
    with Session.open(db := new_store("no blobs"), backends=Echo().backends, model=ECHO) as session:
        session.chat(user("before"))
        session.save_cache_metadata(db)
        postgres().stop()
        postgres().start()
        session.chat(user("after"))
    assert (sql(db, "SELECT count(*) FROM replies"), heard()) == ([(2,)], [])


def test_a_host_that_is_locked_out_goes_on_and_comes_back(new_store, heard):
    db, echo = new_store("no blobs"), Echo()
    role = parameter(db, "schema")
    sql(db, f"CREATE ROLE {role} LOGIN PASSWORD 's3cr3t'; CREATE SCHEMA AUTHORIZATION {role}")
    url = f"{postgres().url(user=role, password='s3cr3t')}?schema={role}&timeout=60"
    kick = f"SELECT pg_terminate_backend(pid, 9000) FROM pg_stat_activity WHERE usename = '{role}'"
    with Session.open(url, backends=echo.backends, model=ECHO) as session:
        session.chat(user("Hi"))
        for bar, lift in (
            (f"ALTER ROLE {role} NOLOGIN; COMMIT; {kick}", f"ALTER ROLE {role} LOGIN"),
            (f"REVOKE SELECT ON replies FROM {role}", f"GRANT SELECT ON replies TO {role}"),
        ):
            sql(db, bar)
            assert session.chat(user(bar)).step.lookups[2].reason is Reason.UNAVAILABLE
            sql(db, lift)
            eventually(lambda: not database(session).is_unreachable)
            assert session.chat(user("Hi")).text == "Hi #1"
    assert "not permitted to log in" in heard()[0]


def test_a_line_that_breaks_during_a_call_frees_it_for_other_hosts(far, line, heard):
    def answer(request):
        if len(echo.calls) == 1:
            line.state = "cut"
            assert other.chat(user("Hi")).text == "2"
        return str(len(echo.calls))

    (url, db), echo = far, Echo(answer)
    with (
        Session.open(url, backends=echo.backends, model=ECHO) as session,
        Session.open(db, backends=echo.backends, model=ECHO) as other,
    ):
        assert (session.chat(user("Hi")).step.served_by, len(heard())) == ("backend", 1)


def test_what_needs_the_truth_is_an_error_not_an_empty_answer(far, line, tmp_path):
    (url, db), effects, g = far, [], Graph()
    g.output(g.tool("send", effects.append, 1))
    with Session.open(url, backends=Echo().backends, model=ECHO) as session:
        step = session.chat(user("Hi")).step
        session.run(g, run_id="once")
        session.save_cache_metadata(url)
        replay = Session.open(url, model=ECHO, cache="only", readonly=True)
        line.state = "cut"
        for attempt in (
            lambda: session.forget(model=ECHO),
            lambda: session.forget(step),
            lambda: session.forget(namespace=""),
            lambda: session.run(g, run_id="once"),
            lambda: replay.chat(user("Hi")),
            lambda: Session.open(url, readonly=True),
        ):
            with pytest.raises(StoreError, match="cannot be reached"):
                attempt()
        assert session.save_cache_metadata(tmp_path / "saved.db") is False
        for command in ("stats", "check", "prune", f"export {tmp_path}/out"):
            assert "cannot be reached" in continuum(*command.split(), "-s", url, code=2).stderr
        assert (effects, sql(db, "SELECT count(*) FROM replies")) == ([1], [(1,)])
        session.run(g)  # with no run_id, a graph goes on too
    assert effects == [1, 1]


@pytest.fixture
def bucket_line(new_store, monkeypatch):
    db = new_store("bucket")
    with closing(Line(minio())) as line:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{line.port}")
        yield db, line


@HOW
def test_without_the_bucket_state_is_recomputed_and_nothing_is_dropped(
    hybrid, bucket_line, heard, how
):
    (db, line), options = bucket_line, {"model": hybrid, **EXACT}
    with Session.open(db) as session:
        for seed in (0, 1):
            session.generate(tokens(40, seed), model=hybrid, max_tokens=1)
        session.using("gone").generate(tokens(40), model=hybrid, max_tokens=1)
    with Session.open(changed(db, timeout=1.5)) as session:
        line.state = how
        during = [session.generate(tokens(50), **options) for _ in range(2)]
        assert [(r.step.served_by, r.step.prefix_hit_len) for r in during] == [
            ("backend", 0),
            ("memo", 0),
        ]
        assert same_bits(during[0], cold(tokens(50), hybrid, **EXACT))
        assert session.metrics().reasons["prefix_kv", Reason.DAMAGED] == 0
        assert (session.forget(namespace="gone"), len(segments(db))) == (1, 3)

        mend(line, session)
        assert len(segments(db)) == 2  # what was forgotten has now left the bucket too
        after = session.generate(tokens(50, 1), **options)
    assert (
        same_bits(after, cold(tokens(50, 1), hybrid, **EXACT)) and after.step.prefix_hit_len == 40
    )
    [warning] = heard()
    assert "s3://tensors/" in warning and (len(segments(db)), problems(db)) == (3, [])


def test_check_does_not_take_a_bucket_that_is_unreachable_for_an_empty_one(
    dense, bucket_line, tmp_path
):
    db, line = bucket_line
    with Session.open(db) as session:
        session.generate(tokens(40), model=dense, max_tokens=1)
    line.state = "cut"
    for command in ("check --fix", f"export {tmp_path}/out"):
        assert "cannot be reached" in continuum(*command.split(), "-s", db, code=2).stderr
    line.state = "up"
    assert (problems(db), sql(db, "SELECT count(*) FROM segments")) == ([], [(1,)])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("blobs", "key", "cause"),
    [
        ("s3://no-such-bucket", None, "NoSuchBucket"),
        (None, "s3cr3t-wrong", "SignatureDoesNotMatch"),
    ],
)
def test_a_bucket_that_refuses_costs_one_warning(
    dense, new_store, heard, monkeypatch, blobs, key, cause
):
    db = new_store("bucket")
    if key:
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", key)
    with Session.open(db, blobs=blobs) as session:
        for seed in range(3):
            session.generate(tokens(40, seed), model=dense, max_tokens=1)
    [warning] = heard()
    assert cause in warning and sql(db, "SELECT count(*) FROM segments") == [(0,)]
    assert sql(db, "SELECT count(*) FROM replies") == [(3,)]
