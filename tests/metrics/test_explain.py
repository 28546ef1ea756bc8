"""Each reason for a miss, caused and read back."""

import dataclasses
import json

import pytest

from continuum import Graph, MemoTable, NodeError, Reason, ReuseObserver, ReusePolicy, Session
from continuum.backends import FunctionBackend
from tests.support.sessions import ECHO, Echo, local_session, tokens, user

HI = user("Hi")


@pytest.fixture(params=["memory", "store"])
def session(request, tmp_path):
    backends = Echo().backends
    if request.param == "store":
        session = Session.open(tmp_path / "a.db", backends=backends, disk="400kB", memory="128kB")
    else:
        session = Session("s", backends)
        session.set_memo_table(MemoTable(max_entries=20))
    with session:
        session.backends = backends
        yield session


def expire(session):
    session.chat(HI, model=ECHO, ttl=0)


def evict(session):
    session.chat(HI, model=ECHO)
    for n in range(100):
        session.chat(user(f"{n} " * 600), model=ECHO)


def change_model(session):
    session.chat(HI, model=ECHO)
    session.backends.register("fn", FunctionBackend(str, version="2"))


@pytest.mark.parametrize(
    ("cause", "options", "reason", "words"),
    [
        (id, {}, Reason.FIRST_SEEN, "memo: miss: first seen"),
        (expire, {}, Reason.EXPIRED, "memo: miss: expired"),
        (evict, {}, Reason.EVICTED, "memo: miss: evicted"),
        (change_model, {}, Reason.MODEL_CHANGED, "its model was another version of fn:echo"),
        (id, {"temperature": 1}, Reason.SAMPLED, "pass a seed or a draw"),
        (id, {"cache": "state"}, Reason.POLICY, "by policy (cache='state')"),
        (lambda s: s.set_policy(ReusePolicy.never()), {}, Reason.POLICY, "by policy"),
    ],
)
def test_the_memo_says_why_it_missed(session, cause, options, reason, words):
    cause(session)
    step = session.chat(HI, model=ECHO, **options).step
    assert step.lookups[2][:2] == ("memo", reason) and words in step.explain()


def test_it_shows_the_first_difference_from_the_nearest_request_of_the_namespace(session):
    def ask(view, time, question):
        system = {"role": "system", "content": f"It is {time} now. {'Be brief. ' * 20}"}
        return view.chat([system, *user(question)], model=ECHO, name="ask").step

    nearest = ask(session, "09:15", "Is it raining?")
    session.chat(user("Something else"), model=ECHO)
    ask(session.using("other"), "09:16", "Is it raining?")
    step = ask(session, "09:16", "Is it raining?")
    ask(session, "09:16", "Is it raining? Later requests do not count.")
    text = step.explain()
    assert f"nearest earlier request: 'ask', step {nearest.id}" in text
    assert (
        "messages[0].content differs at character 10: 'It is 09:16 now." in text
        and "was 'It is 09:15 now." in text
    )
    assert "cost: 47 prompt tokens and 4 output tokens" in text
    assert json.loads(json.dumps(dataclasses.asdict(step)))["id"] == step.id


def test_model_state_says_why_it_missed(dense, hybrid):
    session = local_session(max_entries=6)
    session.generate(tokens(40), model=hybrid, max_tokens=1)
    step = session.generate([*tokens(30), 256], model=hybrid, max_tokens=1).step
    assert (
        "gdn_state: miss: no checkpoint where the cached prefix ends (pages for 30 of 31 tokens)"
        in step.explain()
    )
    assert "prompt[30] is 256" in step.explain()

    for seed in (1, 2):
        session.generate(tokens(96, seed), model=dense, max_tokens=1)
    assert (
        session.generate(tokens(96, 1), model=dense, max_tokens=1).step.lookups[0].reason
        == Reason.EVICTED
    )
    session.set_policy(ReusePolicy.threshold(200))
    assert (
        "under the threshold of 200"
        in session.generate(tokens(96, 1), model=dense, max_tokens=1).step.explain()
    )


@pytest.mark.real
def test_a_veto_and_a_semantic_hit_name_their_candidate(tmp_path):
    with Session.open(
        tmp_path / "a.db", backends=Echo().backends, model=ECHO, semantic=True
    ) as session:
        first = session.chat(user("How do I send 100 dollars to my brother?"))
        vetoed = session.chat(user("How do I send 200 dollars to my brother?")).step
        served = session.chat(user("How can I send 100 dollars to my brother?"))
        assert [lookup.tier for lookup in vetoed.lookups] == [
            "prefix_kv",
            "gdn_state",
            "memo",
            "semantic",
        ]
        assert vetoed.lookups[3].reason == Reason.VETO and "the verifier's veto" in vetoed.explain()
        assert served == first and f"step {first.step.id}" in served.step.explain()


def test_an_observer_hears_lookups_and_nodes_and_cannot_fail_a_run(session):
    heard = []

    class Clumsy(ReuseObserver):
        def on_lookup(self, step, lookup):
            heard.append(lookup.tier)

        def on_node(self, event):
            heard.append((event.name, type(event.error)))
            raise RuntimeError

    g = Graph()
    g.output(g.tool("fail", lambda reply: 1 / 0, g.llm("ask", "Hi", model=ECHO)))
    session.set_observer(Clumsy())
    with pytest.raises(NodeError, match="ZeroDivisionError"):
        session.run(g)
    assert heard == ["prefix_kv", "gdn_state", "memo", ("ask", type(None)), ("fail", NodeError)]


def test_sessions_and_metrics_print_as_text_and_html():
    session = Session("<b>\x1b[31m", Echo().backends)
    session.chat(user("one two"), model=ECHO)
    assert "prompt tokens saved  0 of 2 (0.0%)" in repr(session.metrics()) and "\x1b" not in repr(
        session
    )
    assert "&lt;b&gt;" in session._repr_html_() and "<td" in session.metrics()._repr_html_()


@pytest.mark.parametrize("is_file", [False, True])
def test_an_explanation_is_the_same_after_closing(tmp_path, monkeypatch, is_file):
    monkeypatch.setattr("continuum.metrics.explain.MAX_HELD_BYTES", 1)  # so it needs the store
    with Session.open(tmp_path / "a.db" if is_file else ":memory:", backends=Echo().backends) as s:
        step = [s.chat(user(f"Day {day}. " * 50), model=ECHO).step for day in "12"][1]
        before = step.explain()
    assert step.explain() == before and "differs at character 4" in before
