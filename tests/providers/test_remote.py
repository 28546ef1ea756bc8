"""What holds for both providers' backends."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

from continuum import BackendError, CacheMiss, Graph, InvalidRequest, Reason, Rejected, Session
from continuum.backends import AnthropicBackend, OpenAIBackend, remote
from continuum.prompt_cache import warming
from tests.support.providers import KEY, RICH, WEATHER, Provider, Turn, stored_bytes, until
from tests.support.serving import remote_backends
from tests.support.sessions import python, registry, user

DOCUMENT = "".join(f"Clause {n}: the tenant keeps the garden in order.\n" for n in range(200))


@pytest.fixture(params=["openai:m", "anthropic:m"])
def model(request):
    return request.param


@pytest.fixture
def held_back(monkeypatch):
    """The threads that have waited in vain, for a slot or for a warm cache."""
    threads = set()

    def noting(wait):
        def waiting(self, *arguments, **options):
            if not (has_come := wait(self, *arguments, **options)):
                threads.add(threading.get_ident())
            return has_come

        return waiting

    slots = type("Slots", (threading.Semaphore,), {"acquire": noting(threading.Semaphore.acquire)})
    turn = type("Turn", (threading.Event,), {"wait": noting(threading.Event.wait)})
    monkeypatch.setattr(remote, "threading", SimpleNamespace(Semaphore=slots))
    monkeypatch.setattr(warming, "threading", SimpleNamespace(Event=turn))
    return threads


def test_the_providers_cached_tokens_are_the_prefix_hit(session, provider, model):
    provider.script = [Turn(cached=32)]
    reply = session.chat(user("hi"), model=model)
    step = reply.step
    assert (reply.text, step.total_tokens, step.output_tokens) == ("reply 1", 50, 5)
    assert (step.prefix_hit_len, step.tokens_saved, step.tokens_sent) == (32, 32, 50)
    assert reply.usage["prompt_tokens_details"]["cached_tokens"] == 32
    assert KEY in provider.seen[0].headers.get("x-api-key", "") + provider.seen[0].headers.get(
        "authorization", ""
    )


def test_a_streamed_reply_replays_streamed_plain_and_async(session, provider, model):
    provider.script = [Turn(**RICH)]
    ask = {"messages": user("Oslo or Lima?"), "model": model, "tools": [WEATHER]}
    replies = []
    for _ in range(2):
        deltas = list(stream := session.stream(**ask))
        replies.append(reply := stream.reply)
        assert "".join(delta.text for delta in deltas) == RICH["text"]
        assert "".join(delta.reasoning for delta in deltas) == RICH["reasoning"]
        pieces = [piece for delta in deltas for piece in delta.tool_calls]
        for index, call in enumerate(reply.tool_calls):
            own = (p["function"]["arguments"] for p in pieces if p["index"] == index)
            assert "".join(own) == call["function"]["arguments"]
    replies += [session.chat(**ask), asyncio.run(session.achat(**ask))]
    assert len(provider.seen) == 1 and len(replies[0].tool_calls) == 2
    assert all(reply == replies[0] for reply in replies)
    assert [reply.step.tokens_saved for reply in replies] == [0, 50, 50, 50]


@pytest.mark.parametrize(
    "change",
    [
        {"reasoning_effort": "high"},
        {"vendor_option": {"depth": 2}},
        {"extra_body": {"vendor_option": {"depth": 2}}},
        {"messages": [{"role": "system", "content": "Be brief."}, *user("hi")]},
        {"tools": [{**WEATHER, "function": {**WEATHER["function"], "description": "Rain."}}]},
    ],
)
def test_whatever_can_change_the_reply_is_in_the_key_and_is_sent(session, provider, model, change):
    ask = {"messages": user("hi"), "model": model, "tools": [WEATHER]}
    ask |= {"reasoning_effort": "low", "vendor_option": {"depth": 1}}
    texts = [session.chat(**one).text for one in (ask, ask | change, ask, ask | change)]
    assert texts == ["reply 1", "reply 2", "reply 1", "reply 2"]
    assert provider.seen[0].body != provider.seen[1].body


def test_the_endpoint_headers_and_version_are_in_the_key_and_the_api_key_is_not(tmp_path, provider):
    def ask(*arguments, **settings):
        backends = registry(openai=OpenAIBackend(*arguments, **settings))
        with Session.open(tmp_path / "a.db", backends=backends) as session:
            return session.chat(user("hi"), model="openai:m").step.served_by

    with Provider() as other:
        assert ask(provider.url, KEY) == ask(other.url, KEY) == "backend"
    assert ask(provider.url, KEY, version="2") == "backend"
    assert ask(provider.url, KEY, headers={"X-Adapter": "legal"}) == "backend"
    assert ask(provider.url + "/", "another", headers={"X-Api-Key": KEY}) == "memo"
    assert KEY.encode() not in stored_bytes(tmp_path)


@pytest.mark.parametrize(
    "turn",
    [
        Turn(status=500),
        Turn(breaks="reset"),
        Turn(breaks="end"),
        Turn(breaks="error"),
        Turn(body=b"<html>a login page</html>"),
        Turn(body=b'{"error": {"message": "a failure with status 200"}}'),
    ],
)
def test_a_failure_is_never_stored(session, provider, model, turn):
    provider.script = [turn]
    with pytest.raises(BackendError):
        list(session.stream(user("hi"), model=model))
    assert session.memo_table().size() == 0
    assert session.chat(user("hi"), model=model).text == "reply 2"


def test_a_reply_that_fails_accept_is_never_stored(session, model):
    with pytest.raises(Rejected):
        session.chat(user("hi"), model=model, accept=lambda reply: False)
    assert session.chat(user("hi"), model=model).text == "reply 2"


def test_an_error_keeps_the_providers_answer_but_not_the_key(session, provider, model):
    provider.script = [Turn(status=401, error=f"{KEY} is wrong", headers={"x-request-id": "r1"})]
    with pytest.raises(BackendError, match=r"\[API key\] is wrong") as raised:
        session.chat(user("hi"), model=model)
    error = raised.value
    assert (error.status, error.headers["x-request-id"]) == (401, "r1")
    assert error.body["error"]["type"] == "scripted"
    assert KEY not in f"{error} {error.body} {error.__cause__}"


def test_a_retry_waits_as_long_as_retry_after_says(provider, model):
    provider.script = [Turn(status=429, headers={"retry-after": "1"})]
    session = Session("s", remote_backends(provider, max_retries=1))
    assert session.chat(user("hi"), model=model).text == "reply 2"
    assert provider.seen[1].at - provider.seen[0].at >= 1  # the SDKs' own first wait is under 0.5 s


def test_a_silent_provider_times_out(provider, model):
    provider.script = [Turn(hold=threading.Event())]
    with pytest.raises(BackendError, match="Timeout"):
        Session("s", remote_backends(provider, timeout=0.2)).chat(user("hi"), model=model)


def test_no_more_than_max_concurrency_calls_run_at_once(provider, model, held_back):
    hold, session = threading.Event(), Session("s", remote_backends(provider, max_concurrency=2))
    provider.rule = lambda seen: Turn(hold=hold)
    with ThreadPoolExecutor(6) as pool:
        replies = [pool.submit(session.chat, user(f"q{n}"), model=model) for n in range(6)]
        try:
            until(lambda: len(provider.seen) == 2 and len(held_back) == 4)
        finally:
            hold.set()
    assert len({reply.result().text for reply in replies}) == 6


def test_cancelling_hangs_up_on_the_provider(session, provider, model):
    provider.script = [Turn(hold=threading.Event(), hold_after=1)]

    async def cancel():
        call = asyncio.create_task(session.achat(user("hi"), model=model))
        await asyncio.to_thread(until, lambda: provider.seen)
        call.cancel()

    asyncio.run(cancel())
    until(lambda: provider.seen[0].has_left)
    assert session.chat(user("hi"), model=model).text == "reply 2"


def fan_out(model, count=5):
    graph = Graph()
    doc = graph.input("doc")
    for n in range(count):
        prompt = graph.prompt(f"p{n}", "{doc}\nQuestion {n}?", doc=doc, n=n)
        graph.output(graph.llm(f"q{n}", prompt, model=model))
    return graph


@pytest.mark.parametrize("first", [Turn(), Turn(status=500)])
def test_a_fan_out_waits_for_its_first_request_to_warm_the_cache(
    held_back, session, provider, model, first
):
    warm, rest = threading.Event(), threading.Event()
    provider.script = [replace(first, hold=warm), Turn(hold=rest)]
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(session.run, fan_out(model), {"doc": DOCUMENT})
        try:
            until(lambda: len(provider.seen) == 1 and len(held_back) == 4)
            warm.set()
            if first.status != 200:  # the next one goes first in its place
                until(lambda: len(provider.seen) == 2)
                held_back.clear()
                until(lambda: len(provider.seen) == 2 and len(held_back) == 3)
        finally:
            warm.set()
            rest.set()
    assert (run.exception() is None) == (first.status == 200)
    until(lambda: len(provider.seen) == 5)
    assert all(seen.content.count(b"Clause") == 200 for seen in provider.seen)


def test_a_fan_out_with_nothing_in_common_goes_at_once(session, provider, model):
    hold = threading.Event()
    provider.rule = lambda seen: Turn(hold=hold)
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(session.run, fan_out(model), {"doc": "A short note."})
        try:
            until(lambda: len(provider.seen) == 5)
        finally:
            hold.set()
    assert len({reply.text for reply in run.result()}) == 5


def test_five_votes_are_five_draws(session, provider, model):
    votes = [session.chat(user("vote"), model=model, temperature=1) for _ in range(5)]
    assert len({vote.text for vote in votes}) == 5
    assert all(vote.step.lookups[2].reason is Reason.SAMPLED for vote in votes)


def test_a_model_that_refuses_the_default_temperature_is_asked_without(session, provider, model):
    refusal = Turn(status=400, error="'temperature' is deprecated for this model")
    provider.rule = lambda seen: refusal if "temperature" in seen.body else Turn()
    assert [session.chat(user(q), model=model).text for q in "ab"] == ["reply 2", "reply 3"]
    with pytest.raises(BackendError, match="deprecated"):
        session.chat(user("c"), model=model, temperature=0.5)


def test_a_replay_needs_no_key_and_loads_no_sdk(tmp_path, provider, model, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.root)
    with monkeypatch.context() as recording, Session.open(tmp_path / "a.db") as session:
        recording.setenv("OPENAI_API_KEY", KEY)
        recording.setenv("ANTHROPIC_API_KEY", KEY)
        session.chat(user("hi"), model=model)
    replay = """
        import sys, continuum, continuum.backends
        with continuum.Session.open(sys.argv[1], cache="only", readonly=True) as session:
            print(session.chat([{"role": "user", "content": "hi"}], model=sys.argv[2], stop=None))
        print({"openai", "anthropic", "torch"} & set(sys.modules))
    """
    assert python(replay, tmp_path / "a.db", model) == "reply 1\nset()\n"
    with (
        Session.open(tmp_path / "a.db", cache="only", readonly=True) as session,
        pytest.raises(CacheMiss),
    ):
        session.chat(user("ho"), model=model)
    assert len(provider.seen) == 1


def test_a_named_server_is_not_sent_the_environments_key(provider, model, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, KEY)
    backends = registry(
        openai=OpenAIBackend(provider.url), anthropic=AnthropicBackend(provider.root)
    )
    Session("s", backends).chat(user("hi"), model=model)
    assert KEY not in str(provider.seen[0].headers)


@pytest.mark.parametrize("option", ["api_key", "extra_headers", "timeout"])
def test_a_connections_settings_are_refused_as_options(session, option):
    for options in ({option: KEY}, {"extra_body": {option: KEY}}):
        with pytest.raises(InvalidRequest, match=option) as raised:
            session.chat(user("hi"), model="openai:m", **options)
        assert KEY not in str(raised.value)


def test_media_behind_an_address_is_reused_only_for_a_stated_time(session, provider, model):
    def ask(url, **options):
        part = {"type": "image_url", "image_url": {"url": url}}
        return session.chat(user([part]), model=model, **options).step.served_by

    link, inline = f"{provider.root}/square.png", "data:image/png;base64,AAAA"
    assert [ask(link), ask(link)] == ["backend", "backend"]
    assert [ask(link, ttl=60), ask(link, ttl=60)] == ["backend", "memo"]
    assert [ask(inline), ask(inline)] == ["backend", "memo"]


@pytest.mark.parametrize(
    "settings",
    [{"base_url": "localhost:80"}, {"api_key": "a\nb"}, {"timeout": 0}, {"max_concurrency": 0}],
)
def test_a_bad_setting_is_refused_by_name(settings):
    with pytest.raises(InvalidRequest, match=next(iter(settings))):
        OpenAIBackend(**settings)
