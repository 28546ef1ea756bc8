"""Several processes on one store, and their deaths."""

import itertools
import os
import random
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest
from sqlalchemy import Engine, event

from continuum import Session, StoreError
from continuum.store.db.statements import Change
from continuum.store.tensors.bucket import Bucket
from tests.support.processes import FORK, exit_codes, start
from tests.support.services import eventually
from tests.support.sessions import ECHO, EXACT, Echo, cold, same_bits, tokens, user
from tests.support.stores import contents, problems, segments, sql

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def backends(hybrid):
    """With the model loaded, so that forked processes are at work at once."""
    backends = Echo(lambda request: request.messages[0]["content"] * 300).backends
    Session("warm-up", backends).generate([1], model=hybrid, max_tokens=1)
    return backends


def prompt_of(number):
    return [*tokens(40), *tokens(25, number)]


@pytest.mark.parametrize(
    ("kind", "num_rounds"),
    [("sqlite", 5), *(pytest.param(k, 50, marks=pytest.mark.soak) for k in ("sqlite", "bucket"))],
)
def test_writers_killed_at_random_lose_no_reply_that_they_returned(
    hybrid, backends, db, tmp_path, num_rounds
):
    generator = random.Random(0)

    def write(first):
        log = os.open(tmp_path / "returned", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        session = Session.open(db, backends=backends)
        for number in itertools.count(first):
            session.chat(user(f"{number} "), model=ECHO)
            session.generate(prompt_of(number), model=hybrid, max_tokens=1)
            os.write(log, b"%d\n" % number)

    for round_number in range(num_rounds):
        writers = [start(write, 1000 * (4 * round_number + n)) for n in range(4)]
        if (
            round_number == num_rounds // 2
        ):  # however slow the machine, some get as far as their tensors
            eventually(lambda: len(segments(db)) > 4)
        for writer in generator.sample(writers, 4):
            time.sleep(generator.uniform(0, 0.15))
            os.kill(writer.pid, signal.SIGKILL)
        assert exit_codes(writers) == [-signal.SIGKILL] * 4

    assert problems(db) == []
    returned = list(map(int, (tmp_path / "returned").read_text().split()))
    with Session.open(db, backends=backends) as session:
        for number in returned:
            assert (
                session.chat(user(f"{number} "), model=ECHO, cache="only").text
                == f"{number} " * 300
            )
            session.generate(prompt_of(number), model=hybrid, max_tokens=1, cache="only")
        prompts = [[*prompt_of(number), 1] for number in returned[:: len(returned) // 40 or 1]]
        warm = [session.generate(prompt, model=hybrid, **EXACT) for prompt in prompts]
    assert all(same_bits(r, cold(p, hybrid, **EXACT)) for r, p in zip(warm, prompts, strict=True))
    assert max(reply.step.prefix_hit_len for reply in warm) == 65
    if isinstance(db, Path):
        assert not list(db.parent.rglob("*.tmp*"))
    else:  # an hour later
        sql(db, "UPDATE continuum_store SET swept_at = '2000-01-01'")
        Session.open(db).close()
    assert [(len(segments(db)),)] == sql(db, "SELECT count(*) FROM segments")


@pytest.mark.filterwarnings("ignore::continuum.ContinuumWarning")
@pytest.mark.parametrize("how", [pytest.param("error", marks=pytest.mark.soak), "death"])
@pytest.mark.parametrize("kind", ["sqlite", pytest.param("bucket", marks=pytest.mark.soak)])
def test_a_failure_at_each_write_step_in_turn(hybrid, backends, new_store, kind, tmp_path, how):
    expected = cold(prompt_of(1), hybrid, **EXACT)

    def write(db, failing_step):
        steps = itertools.count()

        def step(*_):
            if next(steps) == failing_step:
                (tmp_path / f"{failing_step}.failed").touch()
                if how == "death":
                    os._exit(9)
                raise OSError("injected")

        def before_statement(connection, cursor, statement, *_):
            if statement.startswith(("INSERT", "UPDATE", "DELETE")):
                step()

        for name in ("fsync", "replace"):
            real = getattr(os, name)
            setattr(os, name, lambda *given, real=real: step() or real(*given))
        upload, apply = Bucket.write, Change.apply
        Change.apply = lambda *given: step() or apply(*given)
        Bucket.write = lambda *given: step() or upload(*given) or step()
        event.listen(Engine, "before_cursor_execute", before_statement)
        event.listen(Engine, "commit", step)
        with suppress(StoreError), Session.open(db, backends=backends) as session:
            assert same_bits(session.generate(prompt_of(1), model=hybrid, **EXACT), expected)
            (tmp_path / f"{failing_step}.returned").touch()

    for failing_step in itertools.count():
        db = new_store(kind)
        assert exit_codes([start(write, db, failing_step)])[0] in (0, 9)
        with Session.open(db, backends=backends) as session:
            assert problems(db) == []
            reply = session.generate(prompt_of(1), model=hybrid, **EXACT)
            session.cache().clear()
            from_state = session.generate(prompt_of(1), model=hybrid, cache="state", **EXACT)
        assert same_bits(reply, expected) and same_bits(from_state, expected)
        has_returned = (tmp_path / f"{failing_step}.returned").exists()
        assert reply.step.memo_hit or how == "error" or not has_returned
        if not (tmp_path / f"{failing_step}.failed").exists():
            break
    assert failing_step > 15 and (reply.step.memo_hit, from_state.step.prefix_hit_len) == (True, 64)


def test_processes_that_open_a_new_store_at_once_make_one_call(db, tmp_path):
    def answer(request):
        with (tmp_path / "calls").open("a") as calls:
            calls.write("x")
        time.sleep(0.3)
        return "once"

    def ask():
        barrier.wait()
        with Session.open(db, backends=Echo(answer).backends) as session:
            barrier.wait()
            assert session.chat(user("Hi"), model=ECHO).text == "once"

    barrier = FORK.Barrier(6, timeout=30)
    assert exit_codes([start(ask) for _ in range(6)]) == [0] * 6
    assert ((tmp_path / "calls").read_text(), problems(db)) == ("x", [])


def test_the_death_of_the_process_making_a_call_frees_the_others(db):
    def hang(request):
        entered.set()
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)

    entered = FORK.Event()
    doomed = start(
        lambda: Session.open(db, backends=Echo(hang).backends).chat(user("Hi"), model=ECHO)
    )
    assert entered.wait(30)
    echo = Echo(lambda _: f"after {exit_codes([doomed])}")
    with Session.open(db, backends=echo.backends) as session:
        assert session.chat(user("Hi"), model=ECHO).text == "after [-9]"


def test_a_forked_child_goes_on_with_the_session_after_its_parent_has_closed_it(
    hybrid, backends, db
):
    session, is_closed = Session.open(db, backends=backends), FORK.Event()
    first, expected = (
        session.generate(tokens(40), model=hybrid, max_tokens=1),
        cold(tokens(50), hybrid, **EXACT),
    )

    def child():
        before = session.chat(user("before"), model=ECHO)
        is_closed.wait(30)
        warm = session.generate(tokens(50), model=hybrid, **EXACT)
        assert same_bits(warm, expected) and warm.step.prefix_hit_len == 40
        assert before.step.id.split("-")[0] != first.step.id.split("-")[0]
        session.close()

    process = start(child)
    time.sleep(0.2)
    session.close()
    is_closed.set()
    assert exit_codes([process]) == [0]
    with Session.open(db, backends=backends, cache="only") as session:
        assert session.chat(user("before"), model=ECHO).step.memo_hit
        assert same_bits(session.generate(tokens(50), model=hybrid, **EXACT), expected)


@pytest.mark.parametrize("what", ["step", "namespace", "model"])
def test_forgetting_reaches_the_memory_of_other_processes(hybrid, backends, db, what, monkeypatch):
    monkeypatch.setattr(
        "continuum.store.db.invalidations.POLL_SECONDS", 1e9
    )  # at once, not by polling
    options = {"model": hybrid, "max_tokens": 1, "logprobs": 9}
    with Session.open(db, backends=backends, namespace="a") as session:
        first = session.generate(tokens(40), **options)
        session.using("b").chat(user("kept"), model=ECHO)
        session.save_cache_metadata(db)

        def forget():
            subject = {"step": first.step.id, "namespace": "a", "model": hybrid}[what]
            with Session.open(db) as other:
                assert other.forget(**{what: subject}) == 1

        assert exit_codes([start(forget)]) == [0]
        assert len(segments(db)) == (what == "step")
        again = session.generate(tokens(40), **options)
        assert (
            same_bits(again, first)
            and session.using("b").chat(user("kept"), model=ECHO).step.memo_hit
        )
    assert (again.step.served_by, again.step.prefix_hit_len) == ("backend", 39 * (what == "step"))


def test_a_refresh_reaches_other_sessions_and_forgotten_text_leaves_the_store(db):
    echo = Echo()
    with (
        Session.open(db, backends=echo.backends) as one,
        Session.open(db, backends=echo.backends) as other,
    ):
        one.chat(user("a secret"), model=ECHO)
        other.chat(user("a secret"), model=ECHO, cache="refresh")
        reply = one.chat(user("a secret"), model=ECHO)
        assert (reply.text, reply.step.memo_hit) == ("a secret #2", True)
        other.close()
        one.forget(reply.step)
    assert "a secret" not in repr(contents(db))
