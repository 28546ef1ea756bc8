import os
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from continuum import InvalidRequest, Reason, SemanticCacheIndex, Session
from continuum.store.rows.budget import file_bytes
from continuum.tiers.semantic import CallableEmbeddings, ShadowReport
from tests.semantic.support import QUESTION, REWORDED, ask, attached, bag_of_words, lookup, opened
from tests.support.sessions import Echo, python


def topic(number, reworded=False):
    return f"b{number} a{number}" if reworded else f"a{number} b{number}"


def test_the_verifier_gets_both_questions_and_its_reason_is_shown(session):
    ask(session, QUESTION)
    session.semantic_cache().configure(verifier=lambda stored, asked: f"{stored} is not {asked}")
    miss = lookup(ask(session, REWORDED))
    assert miss.reason is Reason.VETO and f"{QUESTION} is not {REWORDED}" in miss.detail


def test_a_vetoed_candidate_does_not_hide_the_next(session):
    index = session.semantic_cache()
    index.configure(verifier=lambda stored, asked: False)
    wanted, _ = ask(session, f"{QUESTION} now"), ask(session, QUESTION)
    index.configure(verifier=lambda stored, asked: np.bool_(stored.endswith("now")))
    assert ask(session, REWORDED).text == wanted.text


def test_a_verifier_that_fails_is_a_miss(session):
    ask(session, QUESTION)
    session.semantic_cache().configure(verifier=lambda stored, asked: 1 / 0)
    miss = lookup(ask(session, REWORDED))
    assert miss.reason is Reason.UNAVAILABLE and "ZeroDivisionError" in miss.detail


@pytest.mark.parametrize(
    ("embedder", "cause"),
    [
        (lambda texts: 1 / 0, "ZeroDivisionError"),
        (lambda texts: [[0.0, 0.0]], "zero or not finite"),
        (lambda texts: [[1.0, float("nan")]], "zero or not finite"),
        (lambda texts: [1.0, 2.0], "a vector for each"),
        (lambda texts: None, "a vector for each"),
    ],
)
@pytest.mark.parametrize("cache", ["use", "refresh"])
def test_an_embedder_that_fails_is_a_miss(session, embedder, cause, cache):
    session.set_embedding_provider(embedder)
    reply = ask(session, QUESTION, cache=cache)
    assert reply.text == f"{QUESTION} #1" and session.semantic_cache().size() == 0
    if cache == "use":
        assert lookup(reply).reason is Reason.UNAVAILABLE and cause in lookup(reply).detail


@pytest.mark.parametrize(("identity", "size"), [("new", 96), ("old", 48)])
def test_a_changed_embedder_is_a_miss(session, identity, size):
    session.set_embedding_provider(CallableEmbeddings(bag_of_words, "old"))
    ask(session, QUESTION)
    changed = CallableEmbeddings(lambda texts: np.array(bag_of_words(texts))[:, :size], identity)
    session.set_embedding_provider(changed)
    assert lookup(ask(session, REWORDED)).reason is Reason.MODEL_CHANGED


def test_the_nearest_of_many_is_found(echo):
    """Near means a cosine of about 0.87 here, which a sketch estimates only roughly."""
    generator = np.random.default_rng(0)
    vectors = {f"{n}": generator.normal(size=384) for n in range(400)}
    vectors |= {f"{n}'": v + 0.55 * generator.normal(size=384) for n, v in vectors.items()}
    session = attached(echo, SemanticCacheIndex())
    session.set_embedding_provider(lambda texts: [vectors[text] for text in texts])
    stored = [ask(session, f"{n}").text for n in range(400)]
    assert [ask(session, f"{n}'").text for n in range(400)] == stored
    assert len(echo.calls) == 400


def test_entries_outlive_the_process_and_reach_one_that_is_open(session, path, echo):
    ask(session, "something else")
    code = """
        import sys
        from tests.semantic.support import *
        from tests.support.sessions import Echo
        with opened(sys.argv[1], Echo()) as session:
            print(ask(session, QUESTION).text, ask(session, "else something").step.served_by)
    """
    printed = python(code, path, env={**os.environ, "PYTHONHASHSEED": "7"})
    assert printed == f"{QUESTION} #1 semantic\n"
    assert (ask(session, REWORDED).text, len(echo.calls)) == (f"{QUESTION} #1", 1)


def test_a_hit_writes_nothing(echo):
    session = attached(echo, index := SemanticCacheIndex())
    ask(session, QUESTION)
    with index._rows.store.writer.driver() as driver:
        before = driver.total_changes
        assert ask(session, REWORDED).step.semantic_hit
        index.forget(b"a key with no entry")
        assert driver.total_changes == before


def test_a_readonly_store_serves_and_is_not_changed(path, echo):
    with opened(path, echo) as session:
        first = ask(session, QUESTION)
    before = path.read_bytes()
    with opened(path, echo, readonly=True) as session:
        assert ask(session, REWORDED).text == first.text
        assert ask(session, "something else").step.served_by == "backend"
    assert path.read_bytes() == before


def test_a_snapshot_carries_the_entries(echo, path):
    source, target = (attached(echo, SemanticCacheIndex()) for _ in range(2))
    first = ask(source, QUESTION)
    assert source.save_cache_metadata(path) and target.load_cache_metadata(path)
    assert (ask(target, REWORDED).text, len(echo.calls)) == (first.text, 1)


@pytest.mark.parametrize("whose", ["call", "index"])
def test_entries_expire_and_a_read_does_not_extend_them(path, echo, whose):
    now = time.time()
    with opened(path, echo, clock=lambda: now) as session:
        session.semantic_cache().configure(ttl=60 if whose == "index" else 600)
        ask(session, QUESTION, ttl=60 if whose == "call" else None)
        now += 59
        assert ask(session, REWORDED).step.semantic_hit
        now += 2
        assert lookup(ask(session, REWORDED)).reason is Reason.EXPIRED


def test_accept_applies_to_a_hit(session):
    first = ask(session, QUESTION)
    reply = ask(session, REWORDED, accept=lambda reply: reply.text != first.text)
    assert (reply.step.served_by, lookup(reply).reason) == ("backend", Reason.REJECTED)


@pytest.mark.parametrize("semantic", [True, False])
def test_a_refresh_supersedes_the_entry(session, semantic):
    old = ask(session, QUESTION)
    ask(session, QUESTION, cache="refresh", semantic=semantic)
    reply = ask(session, REWORDED)
    assert reply.text != old.text and reply.step.semantic_hit == semantic


def test_a_refresh_by_a_session_without_the_tier_supersedes_it_too(session, path, echo):
    old = ask(session, QUESTION)
    with Session.open(path, backends=echo.backends) as plain:
        ask(plain, QUESTION, cache="refresh")
    assert ask(session, REWORDED).text != old.text


@pytest.mark.parametrize("in_memory", [True, False])
@pytest.mark.parametrize("what", ["step", "namespace", "model"])
def test_what_is_forgotten_is_not_served(session, echo, what, in_memory):
    session = attached(echo, SemanticCacheIndex()) if in_memory else session
    step = ask(session, QUESTION).step
    assert ask(session, REWORDED).step.semantic_hit
    session.forget(**{what: {"step": step.id, "namespace": "", "model": step.model}[what]})
    assert session.semantic_cache().size() == 0
    assert ask(session, REWORDED).step.served_by == "backend"


@pytest.mark.parametrize("column", ["reply", "text", "vector"])
def test_a_damaged_entry_is_a_miss(session, path, column):
    ask(session, QUESTION)
    with closing(sqlite3.connect(path)) as connection, connection:
        [(value,)] = connection.execute(f"SELECT {column} FROM questions")
        connection.execute(f"UPDATE questions SET {column} = ?", [value[:-1] + value[:1]])
    reply = ask(session, REWORDED)
    assert (reply.step.served_by, lookup(reply).reason) == ("backend", Reason.DAMAGED)


def test_the_oldest_entry_goes_unless_it_was_used(echo):
    session = attached(echo, index := SemanticCacheIndex(max_entries=3))
    for number in range(3):
        ask(session, topic(number))
    assert ask(session, topic(0, reworded=True)).step.semantic_hit
    ask(session, topic(3))
    assert index.size() == 3
    hits = [ask(session, topic(n, reworded=True)).step.semantic_hit for n in (0, 2, 3, 1)]
    assert hits == [True, True, True, False]


def test_an_index_in_memory_keeps_its_budget(echo):
    session = attached(echo, index := SemanticCacheIndex(memory="100kB"))
    empty_bytes = index._rows.store.write(file_bytes)
    for number in range(300):
        ask(session.using(namespace=f"{number % 20}"), topic(number))
    row_bytes = index._rows.store.write(file_bytes) - empty_bytes
    assert 50_000 < row_bytes + index._search.held_bytes <= 100_000
    assert ask(session.using(namespace="19"), topic(299, reworded=True)).step.semantic_hit


def test_a_store_is_read_scope_by_scope_within_the_memory_given(session, echo):
    for number in range(60):
        ask(session.using(namespace=f"{number % 20}"), topic(number))
    index = SemanticCacheIndex(memory="8kB", store=session.semantic_cache().store)
    assert index._search.held_bytes == 0
    reader = attached(echo, index)
    for number in range(60):
        reply = ask(reader.using(namespace=f"{number % 20}"), topic(number, reworded=True))
        assert reply.text == f"{topic(number)} #{number + 1}"
        assert 0 < index._search.held_bytes <= 8000


def test_threads_get_their_own_answers(path):
    def converse(number):
        ask(session, topic(number))
        reply = ask(session, topic(number, reworded=True))
        return reply.text, reply.step.served_by

    echo = Echo(lambda request: request.messages[-1]["content"])
    with opened(path, echo) as session, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(converse, range(80))) == [(topic(n), "semantic") for n in range(80)]


def test_shadow_serves_nothing_and_reports_whether_it_would_have_matched(path):
    answers = {QUESTION: "yes", REWORDED: "yes", "open late": "at nine", "late open": "never"}
    echo = Echo(lambda request: answers[request.messages[-1]["content"]])
    with opened(path, echo, "shadow") as session:
        replies = [ask(session, question) for question in answers]
        assert session.semantic_cache().shadow_report() == ShadowReport(4, 2, 1)
    assert [reply.text for reply in replies] == list(answers.values())
    assert len(echo.calls) == 4 and not any(reply.step.hit for reply in replies)
    for source, reply, verdict in ((*replies[:2], "matched"), (*replies[2:], "differed")):
        assert lookup(reply).reason is Reason.SHADOW and verdict in lookup(reply).detail
        assert reply.step.semantic_source == source.step.id


@pytest.mark.parametrize(
    "setting",
    [
        {"mode": "on"},
        {"threshold": 90},
        {"threshold": float("nan")},
        {"max_error": 0},
        {"ttl": -1},
        {"verifier": "nli"},
        {"max_entries": 0},
        {"memory": "much"},
    ],
)
def test_a_bad_setting_is_refused_by_name(setting):
    with pytest.raises(InvalidRequest, match=next(iter(setting))):
        SemanticCacheIndex(**setting)
