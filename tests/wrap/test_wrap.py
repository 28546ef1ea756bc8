"""The real SDKs, wrapped, against a scripted provider."""

import asyncio
import gzip
import inspect
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import anthropic
import httpx2
import openai
import pydantic
import pytest

from continuum import CacheMiss, InvalidRequest, Rejected, SemanticCacheIndex, Session
from continuum.tiers import inflight
from continuum.wrap import transports
from tests.support.providers import KEY, RICH, Provider, Turn, stored_bytes, until
from tests.support.sdks import Api
from tests.support.sessions import python, user

FAILURES = (openai.APIError, anthropic.APIError, httpx2.TransportError)


WAYS = ["plain", "streamed", "async", "async streamed"]


@pytest.fixture(params=["chat", "responses", "messages"])
def api(request, provider):
    return Api(request.param, provider)


one_api = pytest.mark.parametrize("api", ["chat"], indirect=True)
"""For a rule in which the API has no part."""


@pytest.fixture
def client(api, session):
    return session.wrap(api.client())


@pytest.mark.parametrize("first", WAYS)
def test_one_entry_serves_every_way_of_asking_as_the_provider_would(api, session, provider, first):
    class Unwrapped:
        wrap = staticmethod(lambda client: client)

    provider.rule, direct = lambda seen: Turn(**RICH, cached=16), {}
    for way, ask in api.ways(Unwrapped).items():
        provider.seen.clear()
        direct[way] = ask().model_dump(warnings=False)
    provider.seen.clear()
    ways = api.ways(session)
    with session.step() as step:
        for way in (first, *WAYS):
            assert ways[way]().model_dump(warnings=False) == direct[way]
    assert len(provider.seen) == 1
    assert [record.tokens_saved for record in step.records] == [16, 50, 50, 50, 50]


@pytest.mark.parametrize("way", ["ask", "stream"])
def test_a_loop_that_feeds_replies_back_makes_no_call_the_second_time(api, client, provider, way):
    def converse():
        history, texts = [], []
        for turn in range(5):
            history += user(f"turn {turn}")
            result = getattr(api, way)(client, history)
            history += api.as_history(result)
            texts.append(result.id)
        return texts

    provider.rule = lambda seen: Turn(**RICH)
    assert converse() == converse() and len(provider.seen) == 5


def test_a_miss_is_sent_as_the_sdk_made_it(api, client, provider):
    api.ask(api.client(), "café")
    api.ask(client, "café")
    direct, wrapped = provider.seen
    assert (wrapped.path, wrapped.headers, wrapped.content) == (
        direct.path,
        direct.headers,
        direct.content,
    )


def test_whatever_can_change_the_reply_is_in_the_key(api, client):
    changes = [
        {},
        {"body": {"reasoning_effort": "high"}},
        {"body": {"cache": "a vendor's option with the name of one of ours"}},
        {"body": {"system": "Be brief."}},
        {"body": {"tools": [{"type": "custom", "name": "weather", "description": "Rain."}]}},
        {"extra_headers": {"anthropic-beta": "long-context"}},
        {"extra_query": {"api-version": "2"}},
        {"model": "other"},
    ]
    texts = [api.text(api.ask(client, **change)) for change in changes * 2]
    assert texts == [f"reply {number}" for number in range(1, len(changes) + 1)] * 2


def test_the_endpoint_is_in_the_key_and_credentials_are_nowhere(api, session, client, tmp_path):
    with Provider() as other:
        api.ask(session.wrap(Api(api.name, other).client()))
    headers = {"x-gateway-route": KEY}
    with session.step() as step:
        api.ask(client, extra_headers=headers, extra_query={"key": KEY})
        tracing = {"traceparent": "00-1", "x-request-id": "2"}
        api.ask(session.wrap(api.client(api_key="another")), extra_headers=headers | tracing)
    assert [record.served_by for record in step.records] == ["backend", "memo"]
    session.close()
    assert KEY.encode() not in stored_bytes(tmp_path)


@one_api
def test_a_request_with_no_temperature_is_sampled_and_says_how_to_replay(api, session, client):
    with session.step() as step:
        votes = {api.text(api.ask(client, temperature=None)) for _ in range(5)}
    assert len(votes) == 5 and "sampled='replay'" in step.records[0].explain()
    drawn = []
    for draw in (0, 1, 0):
        with session.step(draw=draw):
            drawn.append(api.text(api.ask(client, temperature=None)))
    assert drawn == ["reply 6", "reply 7", "reply 6"]


@one_api
def test_five_votes_are_replayed_as_five_draws(api, provider, tmp_path):
    def vote():
        with Session.open(tmp_path / "votes.db", sampled="replay") as session:
            client = session.wrap(api.client())
            return [api.text(api.ask(client, temperature=1)) for _ in range(5)]

    assert vote() == vote() == [f"reply {n}" for n in range(1, 6)]
    assert len(provider.seen) == 5


@pytest.mark.parametrize(
    ("api", "way"),
    [*zip(["chat", "responses", "messages", "messages"], WAYS, strict=True)],
    indirect=["api"],
)
def test_a_providers_error_comes_as_it_is_and_is_not_stored(api, session, provider, way):
    provider.script = [Turn(status=429, error="slow down", headers={"retry-after": "7"})]
    ask = api.ways(session)[way]
    with pytest.raises(
        (openai.RateLimitError, anthropic.RateLimitError), match="slow down"
    ) as raised:
        ask()
    assert raised.value.response.headers["retry-after"] == "7"
    assert api.text(ask()) == "reply 2"


def test_the_sdks_retry_reaches_the_provider(api, session, provider):
    provider.script = [Turn(status=500, headers={"retry-after-ms": "1"})]
    assert api.text(api.ask(session.wrap(api.client(max_retries=1)))) == "reply 2"


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("breaks", ["reset", "end", "error"])
def test_a_broken_stream_looks_the_same_and_is_not_stored(api, session, provider, breaks, is_async):
    async def read(client):
        events = []
        try:
            stream = api.ask(client, stream=True)
            if inspect.isawaitable(stream):
                async for event in await stream:
                    events.append(type(event))
            else:
                events.extend(type(event) for event in stream)
        except FAILURES as error:
            events.append(type(error))
        return events

    provider.script = [Turn(breaks=breaks)] * 2
    direct = asyncio.run(read(api.client(is_async)))
    assert asyncio.run(read(session.wrap(api.client(is_async)))) == direct != []
    assert api.text(api.ask(session.wrap(api.client()))) == "reply 3"


def test_an_unfinished_response_with_status_200_is_not_stored(api, client, provider):
    provider.script = [Turn(body=b'{"id": "odd", "status": "failed", "error": {"code": "x"}}')]
    assert api.ask(client).id == "odd"
    assert api.text(api.ask(client)) == "reply 2"


def test_a_stream_arrives_as_it_is_made_and_closing_it_hangs_up(api, client, provider):
    provider.script = [Turn(hold=threading.Event(), hold_after=1)]
    with api.ask(client, stream=True) as stream:
        assert next(stream)
    until(lambda: provider.seen[0].has_left)
    assert api.text(api.ask(client)) == "reply 2"


def test_a_stream_counts_its_tokens_unseen_by_a_caller_who_did_not_ask(session, provider):
    api = Api("chat", provider)
    client = session.wrap(api.client())
    for _ in range(2):
        assert all(chunk.choices for chunk in api.ask(client, stream=True))
    assert api.ask(client).usage.prompt_tokens == 50 and len(provider.seen) == 1

    provider.script = [Turn(status=400, error="unknown field stream_options")]
    assert api.text(api.stream(client, "to an older server")) == "reply 3"


def test_a_reply_that_fails_accept_is_not_stored(api, session, client, provider):
    with session.step(accept=lambda reply: reply.text != "reply 1") as step:
        with pytest.raises(Rejected) as raised:
            api.ask(client.with_options(max_retries=2))
        assert api.text(api.ask(client)) == "reply 2"
    assert raised.value.reply.text == "reply 1" and len(step.records) == 2


def test_identical_calls_wait_for_one_and_outlive_its_cancelling(session, provider, waiters):
    api, hold = Api("chat", provider), threading.Event()
    provider.rule = lambda seen: Turn(hold=hold)

    async def stampede():
        client = session.wrap(api.client(is_async=True))
        first = asyncio.create_task(api.ask(client))
        await asyncio.to_thread(until, lambda: provider.seen)
        rest = asyncio.gather(*(api.ask(client) for _ in range(15)))
        await asyncio.to_thread(until, lambda: len(waiters) == 15)
        assert len(provider.seen) == 1
        first.cancel()
        await asyncio.to_thread(until, lambda: provider.seen[0].has_left and provider.seen[1:])
        hold.set()
        return await rest

    assert {api.text(result) for result in asyncio.run(stampede())} == {"reply 2"}
    assert len(provider.seen) == 2


def test_a_slow_stream_keeps_its_claim_and_an_unread_one_does_not(
    session, provider, waiters, monkeypatch
):
    monkeypatch.setattr(inflight, "STALLED_SECONDS", 0)
    api, hold = Api("chat", provider), threading.Event()
    client, claims = session.wrap(api.client()), session._runtime.in_flight._claims

    async def read(first):
        async with session.wrap(api.client(is_async=True)) as client:
            async with await api.ask(client, stream=True, model="unread"):
                assert api.text(await api.ask(client, model="unread")) == "reply 2"
            provider.script = [Turn(hold=hold, hold_after=1)]
            return [first.set() async for _ in await api.ask(client, stream=True, model="async")]

    with ThreadPoolExecutor(4) as pool:
        begun = [threading.Event(), threading.Event()]
        slow = [pool.submit(asyncio.run, read(begun[0]))]
        assert begun[0].wait(20)
        with api.ask(client, stream=True, model="also unread"):
            assert api.text(api.ask(client, model="also unread")) == "reply 5"
        provider.script = [Turn(hold=hold, hold_after=1)]
        slow.append(pool.submit(lambda: [begun[1].set() for _ in api.ask(client, stream=True)]))
        assert begun[1].wait(20)
        until(lambda: len(claims) == 2 and not any(c.has_stalled for c in claims.values()))
        waiters.clear()
        same = [pool.submit(api.ask, client, model=model) for model in ("async", "m")]
        until(lambda: len(waiters) == 2)
        hold.set()
    assert all(one.result() for one in slow) and len(provider.seen) == 6
    assert [api.text(one.result()) for one in same] == ["reply 3", "reply 6"]


def test_threads_that_ask_the_same_make_one_call(session, provider, waiters):
    provider.script = [Turn(hold=(hold := threading.Event()))]
    client = session.wrap((api := Api("chat", provider)).client())
    with ThreadPoolExecutor(16) as pool:
        results = pool.map(lambda _: api.text(api.ask(client)), range(16))
        until(lambda: len(waiters) == 15)
        hold.set()
        assert set(results) == {"reply 1"} and len(provider.seen) == 1


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in a weak callback
@pytest.mark.parametrize("stream", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_an_interrupt_at_any_call_or_return_leaves_no_claim(session, provider, stream):
    """Its traceback is kept, as a notebook keeps it."""
    client, claims = session.http_client(), session._runtime.in_flight._claims
    ours = str(Path(transports.__file__).parent)

    def interrupt(frame, event, argument):
        is_ours = any(f.f_code.co_filename.startswith(ours) for f in (frame, frame.f_back))
        is_taken = event in ("call", "c_return") and frame.f_code.co_name != "__del__"
        if is_ours and is_taken and next(passed) == moment:
            raise KeyboardInterrupt

    for moment in count():
        passed, kept = count(), None
        asked = {"messages": user(f"{moment}"), "temperature": 0, "stream": stream}
        sys.setprofile(interrupt)
        try:
            client.post(f"{provider.url}/chat/completions", json=asked)
        except KeyboardInterrupt as error:
            kept = error
        finally:
            sys.setprofile(None)
        assert not claims, moment
        if next(passed) <= moment:
            break
    assert moment > 30 and kept is None


@one_api
def test_tenants_share_no_entry(api, session, client):
    ann, bob = session.using(namespace="ann"), session.using(namespace="bob")
    assert api.text(api.ask(ann.wrap(client))) == "reply 1"
    assert api.text(api.ask(bob.wrap(client))) == "reply 2"
    assert api.text(api.ask(client)) == "reply 3"
    with ann.step() as step:
        assert api.text(api.ask(client)) == "reply 1"
        assert api.text(api.ask(bob.wrap(client))) == "reply 2"
    with session.step():
        assert api.text(api.ask(ann.wrap(client))) == "reply 1"
    assert [record.namespace for record in step.records] == ["ann"]


@one_api
def test_a_step_names_and_configures_only_its_own_tasks_calls(api, session):
    async def work(client, name):
        async with session.step(name) as step:
            await api.ask(client, name)
            with session.step(cache="refresh") as inner:
                await api.ask(client, name)
        assert inner.records == step.records[1:]
        return [(record.node_name, record.served_by) for record in step.records]

    async def both():
        client = session.wrap(api.client(is_async=True))
        return await asyncio.gather(work(client, "a"), work(client, "b"))

    assert asyncio.run(both()) == [[("a", "backend")] * 2, [("b", "backend")] * 2]


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("responses", {"input": [{"type": "additional_tools", "tools": [{"type": "mcp"}]}]}),
        ("chat", {"plugins": [{"id": "web"}]}),
        ("messages", {"max_tokens": 0}),
        ("responses", {"conversation": "conv_1"}),
        ("responses", {"background": True}),
        ("responses", {"input": [{"type": "item_reference", "id": "msg_1"}]}),
        ("responses", {"tools": [{"type": "mcp", "authorization": KEY}]}),
        ("chat", {"web_search_options": {}}),
        ("chat", {"messages": user([{"type": "file", "file": {"file_id": "f"}}])}),
        ("chat", {"messages": 7}),
        ("messages", {"container": "c"}),
        ("messages", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
    ],
)
def test_what_rests_on_the_providers_state_is_always_sent(session, provider, name, body):
    api = Api(name, provider)
    client = session.wrap(api.client())
    assert [api.text(api.ask(client, body=body)) for _ in range(2)] == ["reply 1", "reply 2"]
    has_steps = body not in ({"background": True}, {"messages": 7})
    assert session.metrics().total_lookups == 2 * has_steps
    with session.step(cache="only"), pytest.raises(CacheMiss, match="cannot be replayed"):
        api.ask(client, body=body)


def test_other_routes_pass_through(session, provider):
    client = session.wrap(Api("chat", provider).client())
    claude = session.wrap(Api("messages", provider).client())
    for _ in range(2):
        assert client.models.list().data[0].id == "m-1"
        assert claude.messages.count_tokens(model="m", messages=user("hi")).input_tokens == 3
    assert len(provider.seen) == 4


def test_a_replay_in_another_process_needs_no_key_and_a_miss_is_a_cache_miss(
    session, provider, tmp_path
):
    for name in ("chat", "messages"):
        api = Api(name, provider)
        api.ask(session.wrap(api.client()))
    session.close()
    replay = """
        import sys, anthropic, openai, continuum
        session = continuum.Session.open(sys.argv[1], cache="only", readonly=True)
        gpt = session.wrap(openai.OpenAI(base_url=sys.argv[2] + "/v1", api_key="none"))
        claude = session.wrap(anthropic.Anthropic(base_url=sys.argv[2], api_key="none"))
        for text in ("hi", "ho"):
            ask = {"model": "m", "messages": [{"content": text, "role": "user"}]}
            ask["extra_body"] = {"temperature": 0.0, "stop": None}
            for route, more in ((gpt.chat.completions, {}), (claude.messages, {"max_tokens": 99})):
                try:
                    print(route.create(**ask, **more).id)
                except continuum.CacheMiss:
                    print("miss")
    """
    printed = python(replay, tmp_path / "agent.db", provider.root)
    assert printed.split() == ["chatcmpl-1", "msg_2", "miss", "miss"] and len(provider.seen) == 2


def test_structured_output_is_parsed_on_a_hit_too(session, provider):
    class City(pydantic.BaseModel):
        name: str

    provider.script = [Turn('{"name": "Oslo"}')]
    parse = session.wrap(Api("chat", provider).client()).chat.completions.parse
    for _ in range(2):
        result = parse(model="m", messages=user("Where?"), temperature=0, response_format=City)
        assert result.choices[0].message.parsed == City(name="Oslo")
    assert len(provider.seen) == 1


def test_the_original_client_keeps_its_own_ways_and_lends_them(api, session, provider):
    sent = []
    inner = httpx2.Client(headers={"x-team": "a"}, event_hooks={"request": [sent.append]})
    original = api.client(http_client=inner)
    for client in (session.wrap(original), api.client(http_client=session.http_client(inner))):
        assert api.text(api.ask(client)) == "reply 1"
    assert api.text(api.ask(original)) == "reply 2"
    assert len(sent) == 2 and provider.seen[0].headers["x-team"] == "a"


def test_bad_arguments_are_refused_by_name(session):
    with pytest.raises(InvalidRequest, match=r"AsyncAnthropic client, not builtins\.str"):
        session.wrap("client")
    with pytest.raises(InvalidRequest, match="'temperature'"):
        session.step("a", temperature=0)
    with pytest.raises(InvalidRequest, match="cache must be"):
        session.step("a", cache="yes")
    with pytest.raises(InvalidRequest, match=r"httpx2\.AsyncClient"):
        session.async_http_client(httpx2.Client())


def test_a_rewording_is_served_only_where_all_else_is_equal(api, provider, tmp_path):
    with Session.open(tmp_path / "a.db", semantic=True) as session:
        session.set_semantic_cache(SemanticCacheIndex(verifier=lambda stored, asked: True))
        session.set_embedding_provider(
            lambda texts: [[t.count("card"), t.count("Oslo")] for t in texts]
        )
        client = session.wrap(api.client())
        with session.step() as step:
            first = api.ask(client, "How do I lock my card?")
            assert api.stream(client, "How can I lock my card?").id == first.id
            api.ask(client, "How can I lock my card?", body={"instructions": "In French."})
            api.ask(client, "How can I lock my card?", extra_headers={"anthropic-beta": "b"})
            provider.script = [Turn(**RICH)]
            history = user("Oslo or Lima?")
            history += api.as_history(api.ask(client, history))
            api.ask(client, history)
        served = [record.served_by for record in step.records]
        assert served == ["backend", "semantic", *["backend"] * 4]
        assert all("served by" in record.explain() for record in step.records)


def test_several_choices_and_their_logprobs_are_replayed_whole(session, provider):
    def chunk(index, text, finish_reason=None):
        scores = {"content": [{"token": text, "logprob": -0.5, "bytes": [1], "top_logprobs": []}]}
        choice = {
            "index": index,
            "delta": {"role": "assistant", "content": text},
            "logprobs": scores,
        }
        head = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m"}
        choice["finish_reason"] = finish_reason
        return f"data: {json.dumps(head | {'choices': [choice]})}\n\n"

    events = [chunk(1, "B"), chunk(0, "A"), chunk(0, "a", "stop"), chunk(1, "b", "stop")]
    body = "".join([*events, "data: [DONE]\n\n"]).encode()
    provider.script = [Turn(body=body, headers={"content-type": "text/event-stream"})]
    api = Api("chat", provider)
    client = session.wrap(api.client())
    list(api.ask(client, n=2, logprobs=True, stream=True))
    for result in (api.ask(client, n=2, logprobs=True), api.stream(client, n=2, logprobs=True)):
        assert [choice.message.content for choice in result.choices] == ["Aa", "Bb"]
        assert [score.token for score in result.choices[1].logprobs.content] == ["B", "b"]
    assert len(provider.seen) == 1


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("reads_raw", [False, True])
def test_a_compressed_response_is_passed_on_and_stored(session, is_async, stream, reads_raw):
    choice = {"index": 0, "delta" if stream else "message": {"content": "hi"}}
    content = json.dumps({"choices": [choice | {"finish_reason": "stop"}]}).encode()
    content = b"data: %s\n\ndata: [DONE]\n\n" % content if stream else content
    headers = {
        "Content-Type": "text/event-stream" if stream else "application/json",
        "Content-Encoding": "gzip",
        "X-Continuum-Step": "of a server further on",
        "X-Request-Id": "1",
    }
    body = httpx2.ByteStream(gzip.compress(content))
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, headers=headers, stream=body))
    asked = {"messages": user("hi"), "temperature": 0, "stream": stream}
    request = httpx2.Request("POST", "http://127.0.0.1/v1/chat/completions", json=asked)

    def ask():
        client = session.http_client(httpx2.Client(transport=transport))
        response = client.send(request, stream=reads_raw)
        return response, b"".join(response.iter_raw()) if reads_raw else response.content

    async def ask_async():
        client = session.async_http_client(httpx2.AsyncClient(transport=transport))
        response = await client.send(request, stream=reads_raw)
        parts = [part async for part in response.aiter_raw()] if reads_raw else [response.content]
        return response, b"".join(parts)

    response, got = asyncio.run(ask_async()) if is_async else ask()
    [step] = session.metrics().steps
    assert got == content and not (reads_raw and "content-encoding" in response.headers)
    assert response.headers.get("x-continuum-step") == (None if stream else step.id)
    assert response.headers["x-request-id"] == "1" and response.elapsed
    assert ask()[0].headers["x-continuum-tier"] == "memo"


def test_the_keys_of_stored_replies_stay_the_same(session):
    whole = {"choices": [{"message": {"content": "hi"}, "finish_reason": "stop"}]}
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json=whole))
    client = session.http_client(httpx2.Client(transport=transport))
    asked = {"model": "m", "messages": user("hi"), "temperature": 0}
    for headers in ([], [(b"X-Team", "é".encode()), (b"x-team", b"b"), (b"Authorization", b"1")]):
        client.post("http://127.0.0.1/v1/chat/completions?v=1", json=asked, headers=headers)
    keys = [step.key[:16] for step in session.metrics().steps]
    assert keys == ["6d3df16b2c9117b9", "7c22e1336df3c86c"]


def test_a_signed_request_is_not_made_to_ask_for_its_usage(session, provider):
    api = Api("chat", provider)
    client = session.wrap(api.client())
    api.stream(client, "signed", extra_headers={"X-Amz-Date": "20260101T000000Z"})
    api.stream(client, "unsigned")
    assert ["stream_options" in seen.body for seen in provider.seen] == [False, True]
