import json
import random

import numpy as np
import pytest

from benchmarks.semantic_accuracy import embedded, measure_stream
from continuum import Reason, Reply, SemanticCacheIndex
from tests.semantic.support import ask, attached, lookup, opened
from tests.support.sessions import Echo

NUM_TOPICS = 8
CENTRES = np.random.default_rng(0).normal(size=(NUM_TOPICS, 64))


def clustered(texts):
    """The text "3 17" is wording 17 of topic 3. Two wordings have a cosine of about 0.7."""
    pairs = (map(int, text.split()) for text in texts)
    return [CENTRES[t] + 0.65 * np.random.default_rng(w + 1).normal(size=64) for t, w in pairs]


def topic_of(request):
    return request.messages[-1]["content"].split()[0]


def voting(answer, **settings):
    session = attached(Echo(answer), SemanticCacheIndex(mode="consensus", **settings))
    session.set_embedding_provider(clustered)
    return session


def stream(session, start, stop):
    return [ask(session, f"{n % NUM_TOPICS} {n}") for n in range(start, stop)]


def served(replies):
    return [reply for reply in replies if reply.step.semantic_hit]


def test_repeating_answers_are_served_after_trials_and_still_spot_checked():
    replies = stream(voting(topic_of), 0, 600)
    assert [reply.text for reply in replies] == [f"{n % NUM_TOPICS}" for n in range(600)]
    assert not served(replies[:30]) and "calibrating" in lookup(replies[20]).detail
    assert len(served(replies[300:])) > 250
    assert 5 < sum("spot check" in lookup(reply).detail for reply in replies) < 50


def test_answers_that_never_repeat_are_never_served():
    assert not served(stream(voting(None), 0, 300))


def noisy_run(max_error, start, stop):
    """One answer in ten is odd, whatever the topic. The shares served, and wrong."""

    def truth(text):
        return "other" if random.Random(text).random() < 0.1 else text.split()[0]

    session = voting(lambda request: truth(request.messages[-1]["content"]), max_error=max_error)
    replies = stream(session, start, stop)
    wrong = [r.text != truth(f"{n % NUM_TOPICS} {n}") for n, r in enumerate(replies, start)]
    return len(served(replies)) / len(replies), np.mean(wrong)


@pytest.mark.soak
def test_an_inconsistent_backend_keeps_the_budget_on_average():
    """One run alone may not: its estimate rests on a few dozen checks."""
    runs = [noisy_run(0.01, start, start + 2000) for start in (0, 2000)]
    share, wrong = np.mean(runs, axis=0)
    assert share > 0 and wrong <= 0.0125


def test_a_larger_budget_serves_most_of_what_a_small_one_cannot():
    share, wrong = noisy_run(0.2, 0, 500)
    assert share > 0.6 and wrong <= 0.2


@pytest.mark.parametrize("calls_a_tool", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_spot_checks_notice_that_the_answers_have_changed(calls_a_tool):
    def answer(request):
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
        if not has_changed:
            return topic_of(request)
        return Reply(tool_calls=[call]) if calls_a_tool else f"new {topic_of(request)}"

    has_changed, session = False, voting(answer)
    assert len(served(stream(session, 0, 400))) > 200
    has_changed = True
    hits = served(stream(session, 400, 1000))
    assert sum(not hit.text.startswith("new") for hit in hits) < 120
    assert not any(hit.tool_calls for hit in hits)


def test_the_calibration_outlives_a_restart_and_belongs_to_its_scope(path):
    for start, stop, at_least in ((0, 300, 100), (300, 320, 15)):
        with opened(path, Echo(topic_of), "consensus") as session:
            session.set_embedding_provider(clustered)
            assert len(served(stream(session, start, stop))) >= at_least
            other = stream(session.using(namespace=f"{start}"), 0, 25)
            assert {lookup(r).reason for r in other} == {Reason.FIRST_SEEN, Reason.NO_CONSENSUS}


@pytest.mark.real
@pytest.mark.parametrize("name", ["banking77", "clinc150"])
@pytest.mark.soak
def test_a_quarter_of_a_real_stream_is_served_within_the_budget(data, name):
    lines = (data / "semantic" / f"{name}.jsonl").read_bytes().splitlines()
    rows = [json.loads(line) for line in lines]
    share, wrong = measure_stream(rows, SemanticCacheIndex(mode="consensus"), embedded(rows))
    assert share >= 0.25 and wrong <= 0.0125
