"""Reading a history while idle, for templates that render it anew."""

import threading
from concurrent.futures import Future, wait

import openai
import pytest

from benchmarks.billing import Cache
from continuum import ContinuumWarning, InvalidRequest, Session
from continuum.backends.local.runners.kernels import KernelRunner
from tests.local.test_mtp import write_with_head
from tests.support.billing import billed
from tests.support.conversations import words
from tests.support.providers import Turn, until
from tests.support.serving import serving
from tests.support.sessions import ECHO, EXACT, Echo, cold, local_session, same_bits, user
from tests.support.thinking import THINKING, episode

QUESTION = user("And then?")
UNKNOWN_TOKENS = len("And then?\nassistant\n") + 2


@pytest.fixture(scope="module")
def models(seeded, tmp_path_factory):
    headed = write_with_head(tmp_path_factory.mktemp("head"), template=THINKING)
    return {"llama": seeded("llama", template=THINKING), "qwen3_5": headed}


@pytest.fixture(params=["llama", "qwen3_5"])
def thinker(request, models):
    return models[request.param]


def pause(session):
    wait([each for each in session._runtime.active.copy() if isinstance(each, Future)], 60)


def test_the_template_is_named_as_the_cause(thinker, dense):
    def next_turn(model, question=QUESTION):
        reply = session.chat(episode(), model=model, max_tokens=2)
        return session.chat([*episode(), reply.message, *question], model=model, max_tokens=1).step

    session = local_session()
    explained = next_turn(thinker).explain()
    assert "cause: the chat template drops earlier reasoning" in explained
    assert "first difference" not in explained
    assert "first difference: messages[9]" in next_turn(thinker, user("Or else?")).explain()
    session.chat(user("Hi"), model=dense, max_tokens=1)
    edited = [*user("Hi"), {"role": "assistant", "content": "Not what it said."}, *QUESTION]
    assert "template" not in session.chat(edited, model=dense, max_tokens=1).step.explain()


def test_after_a_pause_only_the_new_message_is_computed_and_that_is_no_saving(thinker):
    steps = []
    for session in (local_session(), local_session().using(prefetch=True)):
        history = [*episode(), session.chat(episode(), model=thinker, max_tokens=2).message]
        pause(session)
        reply = session.chat([*history, *QUESTION], model=thinker, prefetch=False, **EXACT)
        assert same_bits(reply, cold([*history, *QUESTION], thinker, **EXACT))
        steps.append(reply.step)
    (without, step), metrics = steps, session.metrics()
    assert step.total_tokens - step.prefix_hit_len == UNKNOWN_TOKENS
    assert step.tokens_saved <= without.matched_len < step.total_tokens / 5
    assert step.prefetched_tokens == step.prefix_hit_len - step.tokens_saved
    assert metrics.total_tokens_prefetched == step.prefetched_tokens
    totals = metrics.total_tokens_saved + metrics.total_tokens_processed
    assert totals == sum(each.total_tokens for each in metrics.steps)
    other = session.chat([*history, *user("Why?")], model=thinker, prefetch=False, max_tokens=1)
    assert other.step.tokens_saved == step.prefix_hit_len  # a second use is a true saving
    session.cache().audit()


def test_a_history_is_read_while_its_tool_runs(thinker):
    session, history = local_session(), episode()
    computed = session.prefetch(history[:-1], model=thinker).result(60)
    assert session.metrics().total_tokens_processed == computed
    assert session.prefetch(history[:-1], model=thinker).result(60) == 0
    stream = session.stream(history, model=thinker, **EXACT)
    assert {delta.reuse[1] for delta in stream} == {0}
    step = stream.reply.step
    assert step.prefetched_tokens == computed and not step.tokens_saved and not step.seconds_saved
    assert step.total_tokens - computed == len(history[-1]["content"] + "\nassistant\n") + 2
    assert same_bits(stream.reply, cold(history, thinker, **EXACT))


def test_a_block_policy_keeps_the_last_block_that_was_prefetched(models):
    session, model = local_session(gdn_policy="admission64"), models["qwen3_5"]
    computed = session.prefetch(episode()[:-1], model=model).result(60)
    reply = session.chat(episode(), model=model, **EXACT)
    assert reply.step.prefetched_tokens > computed - 32
    assert same_bits(reply, cold(episode(), model, **EXACT))


@pytest.fixture
def passes(monkeypatch):
    """The tokens of each forward pass. The second waits until `resume` is set."""

    class Passes(list):
        has_begun, resume = threading.Event(), threading.Event()

    def held(self, chunks, *rest):
        made.append(sum(len(chunk.tokens) for chunk in chunks))
        if len(made) == 2:
            made.has_begun.set()
            assert made.resume.wait(60)
        return run(self, chunks, *rest)

    made, run = Passes(), KernelRunner.run
    monkeypatch.setattr(KernelRunner, "run", held)
    return made


@pytest.mark.parametrize("is_the_next_turn", [False, True])
def test_a_call_waits_for_one_short_step_and_no_work_is_lost(thinker, passes, is_the_next_turn):
    session, history = local_session(), [*episode(1), {"role": "assistant", "content": "Yes."}]
    done = session.prefetch(history, model=thinker)
    assert passes.has_begun.wait(60)
    asked = [*history, *QUESTION] if is_the_next_turn else user("Hi")
    backend, _ = session._runtime.models.backends.resolve(thinker)
    submit = backend.submit
    backend.submit = lambda *given: (submit(*given), passes.resume.set())[0]
    reply = session.chat(asked, model=thinker, **EXACT | {"max_tokens": 1})
    step, computed = reply.step, done.result(60)
    assert passes[:3] == [32, 32, step.total_tokens - step.prefix_hit_len]
    if is_the_next_turn:
        assert computed == step.prefetched_tokens == 64
    else:
        later = session.chat([*history, *QUESTION], model=thinker, max_tokens=1).step
        assert computed == later.prefix_hit_len == later.total_tokens - UNKNOWN_TOKENS
    assert same_bits(reply, cold(asked, thinker, **EXACT | {"max_tokens": 1}))
    assert session.cache().budget.num_leased == 0


@pytest.mark.parametrize("ending", ["forget", "close"])
def test_forgetting_and_closing_end_it_and_leave_nothing(models, passes, ending):
    session = local_session()
    done = session.prefetch(episode(), model=models["qwen3_5"])
    assert passes.has_begun.wait(60)
    session.close() if ending == "close" else session.forget(namespace="")
    passes.resume.set()
    assert done.result(60) == 64 and session.cache().budget.num_leased == 0
    assert ending == "close" or session.cache_size() == 0


def test_the_server_does_it_unless_told_not_to(models):
    for settings in ({}, {"prefetch": False}):
        with (
            serving(session := local_session(), models={"m": models["llama"]}, **settings) as url,
            openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client,
        ):
            ask = {"model": "m", "max_tokens": 2, "temperature": 0}
            said = client.chat.completions.create(messages=episode(), **ask).choices[0].message
            pause(session)
            client.chat.completions.create(messages=[*episode(), said, *QUESTION], **ask)
        step = session.metrics().steps[-1]
        assert (step.total_tokens - step.prefix_hit_len == UNKNOWN_TOKENS) == (not settings)


def test_nothing_is_computed_where_it_could_not_help(dense):
    session = local_session().using(model=dense, prefetch=True)
    session.generate("Once", max_tokens=2)
    session.chat(user("Hi"), max_tokens=1)
    session.chat(user("x" * 50), max_tokens=40, cache="off")
    assert session.prefetch(user("y" * 50), cache="off").result() == 0
    pause(session)
    assert session.metrics().total_tokens_prefetched == 0


def test_a_failure_is_told(dense, recwarn):
    with pytest.raises(InvalidRequest, match="messages"):
        local_session().prefetch([], model=dense)
    with pytest.raises(InvalidRequest, match="no prefix cache"):
        Session("s", Echo().backends).prefetch(user("Hi"), model=ECHO)
    with pytest.raises(InvalidRequest, match="no room in the model's context"):
        local_session().prefetch(user("x" * 5000), model=dense)
    done = local_session("20kB").prefetch(user("x" * 900), model=dense)
    assert "raise `memory`" in str(done.exception(60))
    until(lambda: any("a prefetch failed" in str(each.message) for each in recwarn))


def test_a_hosted_model_gets_a_call_with_no_reply_whose_tokens_are_no_saving(session, provider):
    history, cache, bills = [{"role": "system", "content": words(0, 9000)}], Cache(), []

    def rule(seen):
        bills.append(billed(cache, seen))
        return Turn(cached=30 * bool(bills[-1]["cache_read_input_tokens"]))

    provider.rule = rule
    assert session.prefetch(history, model="anthropic:m").result(60) == 50
    assert provider.seen[0].body["max_tokens"] == 0
    first, second = (session.chat([*history, *user(q)], model="anthropic:m").step for q in "ab")
    assert bills[1]["cache_read_input_tokens"] == bills[0]["cache_creation_input_tokens"] > 2000
    assert (first.prefetched_tokens, first.tokens_saved, second.tokens_saved) == (30, 0, 30)
    metrics = session.metrics()
    assert (metrics.total_tokens_prefetched, metrics.total_tokens_processed) == (50, 90)
    assert metrics.steps[0].node_name == "prefetch"


def test_the_option_spends_nothing_at_a_provider_and_says_so(session, provider):
    provider.script = [Turn(reasoning="Hm.")]
    with pytest.warns(ContinuumWarning, match="session.prefetch does that"):
        session.chat(QUESTION, model="openai:m", prefetch=True)
    assert len(provider.seen) == 1
