"""The session's own models behind the server, asked by the real SDK."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from continuum import InvalidRequest, Session
from continuum.server import Settings, listen
from tests.support.providers import KEY, RICH, WEATHER, Turn, stored_bytes, until
from tests.support.serving import remote_backends, serving
from tests.support.sessions import cold, user

MODELS = {"gpt": "openai:m", "claude": "anthropic:m"}
ASK = {"model": "gpt", "messages": user("hi"), "temperature": 0}


def sdk(url, key="any"):
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0)


def ask(url, key="any", headers=None, **changes):
    """The text, the tier and the tokens saved."""
    create = sdk(url, key).chat.completions.with_raw_response.create
    raw = create(**ASK | changes, extra_headers=headers)
    whole, saved = raw.parse(), int(raw.headers["x-continuum-tokens-saved"])
    assert whole.usage.prompt_tokens_details.cached_tokens == saved
    return whole.choices[0].message.content, raw.headers["x-continuum-tier"], saved


def samples(url, **options):
    text = httpx2.get(url.removesuffix("/v1") + "/metrics", **options).text
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


@pytest.fixture(params=["served", "proxied"])
def settings(request, provider):
    """The name "gpt" as one of the session's models, or as the upstream's."""
    if request.param == "served":
        return {"models": MODELS}
    return {"upstream": provider.url, "upstream_key": KEY}


@pytest.fixture
def url(session, settings):
    with serving(session, **settings) as base_url:
        yield base_url


def test_headers_and_usage_tell_what_was_saved(url, provider):
    provider.script = [Turn(cached=16)]
    assert ask(url) == ("reply 1", "prefix_kv", 16)
    assert ask(url) == ("reply 1", "memo", 50)
    counts = samples(url)
    assert counts["continuum_tokens_saved_total",] == 66
    assert counts["continuum_lookups_total", "hit", "memo"] == 1
    assert counts["continuum_requests_total", "/v1/chat/completions", "200"] == 2


def test_a_streamed_reply_with_tools_replays_streamed_and_plain(url, provider):
    provider.script = [Turn(**RICH)]
    client, request, results = sdk(url), ASK | {"extra_body": {"tools": [WEATHER]}}, []
    for tier in ("backend", "memo"):
        with client.chat.completions.stream(
            **request, stream_options={"include_usage": True}
        ) as stream:
            assert stream._response.headers["x-continuum-tier"] == tier
            results.append(stream.get_final_completion())
    results.append(client.chat.completions.create(**request))
    for result in results:
        message = result.choices[0].message
        assert (message.content, message.reasoning_content) == (RICH["text"], RICH["reasoning"])
        calls = [(call.id, call.function.arguments) for call in message.tool_calls]
        assert calls == [("call_1_0", '{"city": "Oslo"}'), ("call_1_1", '{"city": "Lima"}')]
        assert result.choices[0].finish_reason == "tool_calls"
    assert [r.usage.prompt_tokens_details.cached_tokens for r in results] == [0, 50, 50]
    assert len(provider.seen) == 1


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on text completions
def test_text_completions_are_served_plain_and_streamed(url, provider):
    create = sdk(url).completions.create
    for _ in range(2):
        chunks = create(model="gpt", prompt=["Once"], temperature=0, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == "reply 1"
    whole = create(model="gpt", prompt=["Once"], temperature=0)
    assert (whole.object, whole.choices[0].text, len(provider.seen)) == (
        "text_completion",
        "reply 1",
        1,
    )


def test_a_request_with_no_temperature_is_sampled(url):
    assert len({ask(url, temperature=None)[0] for _ in range(5)}) == 5
    drawn = [ask(url, headers={"x-continuum-draw": draw}, temperature=1)[0] for draw in "aba"]
    assert drawn == ["reply 6", "reply 7", "reply 6"]


def test_cache_control_is_honoured(tmp_path, provider, settings):
    now = [1000.0]
    opened = Session.open(
        tmp_path / "a.db", backends=remote_backends(provider), clock=lambda: now[0]
    )
    with opened as session, serving(session, **settings) as url:

        def text(directive=""):
            return ask(url, headers={"cache-control": directive})[0]

        with pytest.raises(openai.APIStatusError) as raised:
            text("only-if-cached")
        assert (raised.value.status_code, raised.value.code) == (504, "cache_miss")
        assert [text("no-store"), text(), text("only-if-cached")] == [
            "reply 1",
            "reply 2",
            "reply 2",
        ]
        assert [text("No-Cache"), text(), text("max-age=0"), text()] == ["reply 3"] * 2 + [
            "reply 4"
        ] * 2
        now[0] += 100
        assert [text("max-age=200"), text("max-age=50")] == ["reply 4", "reply 5"]


def test_each_key_is_a_namespace_and_a_hit_needs_a_key(session, provider, settings, tmp_path):
    keys = ["key-of-ann", "key-of-bob"]
    with serving(session, **settings, api_keys=keys) as url:
        assert [ask(url, key)[0] for key in keys * 2] == ["reply 1", "reply 2"] * 2
        for path in ("/v1/models", "/metrics"):
            assert httpx2.get(url.removesuffix("/v1") + path).status_code == 401
        assert httpx2.post(f"{url}/chat/completions", json=ASK).status_code == 401
        assert httpx2.get(url.removesuffix("/v1") + "/health").json() == {"status": "ok"}
    with serving(session, **settings, api_keys=keys[1:]) as url:
        assert ask(url, keys[1])[1] == "memo"
        with pytest.raises(openai.AuthenticationError):
            ask(url, keys[0])
    session.close()
    assert all(seen.headers["authorization"] == f"Bearer {KEY}" for seen in provider.seen)
    assert not any(key.encode() in stored_bytes(tmp_path) for key in (KEY, *keys))


def test_a_forwarded_key_that_the_upstream_refuses_gets_no_hit(session, provider):
    def check(seen):
        return Turn(status=200 if "good" in seen.headers["authorization"] else 401)

    provider.rule = check
    with serving(session, upstream=provider.url) as url:
        assert [ask(url, key)[0] for key in ("good-1", "good-2", "good-1")] == [
            "reply 1",
            "reply 2",
            "reply 1",
        ]
        with pytest.raises(openai.AuthenticationError):
            ask(url, "stolen")


@pytest.mark.parametrize("stream", [False, True])
def test_a_forwarded_key_that_was_revoked_loses_its_hits(session, provider, stream):
    with serving(session, upstream=provider.url) as url:
        assert [ask(url)[1] for _ in range(2)] == ["backend", "memo"]
    with serving(session, upstream=provider.url) as url:
        assert [ask(url)[1] for _ in range(2)] == ["memo", "memo"]
    assert [seen.path for seen in provider.seen] == ["/v1/chat/completions", "/v1/models"]
    provider.rule = lambda seen: Turn(status=401)
    with serving(session, upstream=provider.url) as url:
        for directive in ("", "only-if-cached"):
            with pytest.raises(openai.AuthenticationError):
                sdk(url).chat.completions.create(
                    **ASK, stream=stream, extra_headers={"cache-control": directive}
                )


def test_the_servers_own_keys_are_never_forwarded(session, provider):
    with serving(session, upstream=provider.url, api_keys=[KEY]) as url:
        ask(url, KEY)
    assert KEY not in str(provider.seen[0].headers)


def test_a_model_that_is_no_longer_served_gives_no_hit(session):
    with serving(session, models=MODELS) as url:
        assert ask(url, model="claude")[0] == "reply 1"
    with serving(session, models={"gpt": "openai:m"}) as url:
        for name in ("claude", "anthropic:m", "hf:."):
            with pytest.raises(openai.NotFoundError) as raised:
                ask(url, model=name)
            assert (raised.value.param, raised.value.code) == ("model", "model_not_found")


def test_models_lists_its_own_and_the_upstreams(session, provider):
    with serving(session, models={"a/b": "openai:m"}, upstream=provider.url) as url:
        assert [model.id for model in sdk(url).models.list()] == ["a/b", "m-1"]
        assert sdk(url).models.retrieve("a/b").owned_by == "continuum"
        with pytest.raises(openai.NotFoundError):
            sdk(url).models.retrieve("c")


@pytest.mark.parametrize("stream", [False, True])
def test_a_providers_error_is_passed_on_and_not_stored(url, provider, stream):
    provider.script = [Turn(status=429, error=f"slow down, {KEY}", headers={"retry-after": "7"})]
    with pytest.raises(openai.RateLimitError) as raised:
        sdk(url).chat.completions.create(**ASK, stream=stream)
    assert raised.value.body == {"message": "slow down, [API key]", "type": "scripted"}
    assert raised.value.response.headers["retry-after"] == "7"
    assert ask(url)[0] == "reply 2"


@pytest.mark.parametrize("breaks", ["reset", "error"])
def test_a_stream_that_breaks_ends_in_an_error_and_is_not_stored(url, provider, breaks):
    provider.script = [Turn(breaks=breaks)]
    with pytest.raises(openai.APIError):
        list(sdk(url).chat.completions.create(**ASK, stream=True))
    assert ask(url)[0] == "reply 2"


def test_an_upstream_that_is_down_is_a_502(url, provider):
    provider.__exit__()
    with pytest.raises(openai.APIStatusError) as raised:
        ask(url)
    assert raised.value.status_code == 502


@pytest.mark.parametrize(("stream", "hold_after"), [(False, 0), (True, 0), (True, 2)])
def test_a_client_that_leaves_frees_its_work(url, provider, stream, hold_after):
    provider.script = [Turn(hold=threading.Event(), hold_after=hold_after)]

    async def leave():
        async with httpx2.AsyncClient() as client:
            call = asyncio.create_task(
                client.post(f"{url}/chat/completions", json=ASK | {"stream": stream})
            )
            await asyncio.to_thread(until, lambda: provider.seen)
            await asyncio.sleep(0.1)
            call.cancel()

    asyncio.run(leave())
    until(lambda: provider.seen[0].has_left)
    until(lambda: samples(url)["continuum_requests_in_flight",] == 0)
    assert ask(url)[0] == "reply 2"


def test_a_full_queue_is_a_429_until_a_place_is_free(session, provider, settings):
    provider.script = [Turn(hold=(hold := threading.Event()))]
    with serving(session, **settings, max_requests=1) as url, ThreadPoolExecutor(1) as pool:
        first = pool.submit(ask, url)
        until(lambda: provider.seen)
        refused = httpx2.post(f"{url}/chat/completions", json=ASK)
        hold.set()
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert first.result()[0] == ask(url)[0] == "reply 1"


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def test_bad_input_gets_an_openai_error_that_names_the_field(session, dense):
    good = ASK | {"max_tokens": 1}
    cases = [
        ({"content": b"{"}, 400, None),
        ({"content": b"\xff"}, 400, None),
        ({"content": b"[]"}, 400, None),
        ({"content": b"[" * 5000}, 400, None),
        ({"json": good | {"metadata": nested(64)}}, 400, "metadata"),
        ({"json": good | {"user": "x" * 20_000}}, 413, None),
        ({"content": iter([b" " * 15_000] * 2)}, 413, None),
        ({"json": {"messages": user("hi")}}, 400, "model"),
        ({"json": good | {"model": 3}}, 400, "model"),
        ({"json": good | {"model": "m" * 600}}, 400, "model"),
        ({"json": {"model": "gpt"}}, 400, "messages"),
        ({"json": good | {"messages": []}}, 400, "messages"),
        ({"json": good | {"messages": "hi"}}, 400, "messages"),
        ({"json": good | {"messages": [{"role": "cat", "content": ""}]}}, 400, "messages[0].role"),
        ({"json": good | {"temperature": "hot"}}, 400, "temperature"),
        ({"json": good | {"max_tokens": 0, "stream": True}}, 400, "max_tokens"),
        ({"json": good | {"stream": "yes"}}, 400, "stream"),
        ({"json": good | {"n": 0}}, 400, "n"),
        ({"json": good | {"mirostat": 2}}, 400, "mirostat"),
        ({"json": good | {"cache": "only"}}, 400, "cache"),
        ({"json": good | {"self": 1}}, 400, "self"),
        ({"json": good, "headers": {"cache-control": "max-age=soon"}}, 400, "Cache-Control"),
        ({"json": good, "headers": {"origin": "https://example.test"}}, 403, None),
        ({"json": good, "headers": {"host": "example.test"}}, 403, None),
    ]
    with (
        serving(session, models={"gpt": dense}, max_body_bytes=20_000) as url,
        httpx2.Client() as client,
    ):
        for request, status, param in cases:
            response = client.post(f"{url}/chat/completions", **request)
            error = response.json()["error"]
            assert (response.status_code, error["param"]) == (status, param), error
            assert error.keys() == {"message", "type", "param", "code"}
        assert client.get(f"{url}/chat/completions").status_code == 405
        assert "embeddings" in client.post(f"{url}/embeddings").json()["error"]["message"]
        fine = good | {"metadata": nested(63)}
        assert client.post(f"{url}/chat/completions", json=fine).status_code == 200


def test_an_address_in_a_request_is_not_fetched(session, provider, dense):
    image = {"type": "image_url", "image_url": {"url": f"{provider.root}/square.png"}}
    with serving(session, models={"gpt": dense}) as url, pytest.raises(openai.BadRequestError):
        ask(url, messages=user([image]))
    assert provider.seen == []


def test_a_local_model_reuses_a_prefix_within_a_key_and_never_across_keys(session, model):
    first, second = (user("A long shared instruction. " * 8 + end) for end in ("Who?", "When?"))
    with serving(session, models={"gpt": model}, api_keys=["ann", "bob"]) as url:
        ask(url, "ann", messages=first, max_tokens=4)
        history = [*first, {"role": "assistant", "content": "Me."}, *user("And?")]
        stream = sdk(url, "ann").chat.completions.create(
            **ASK | {"messages": history},
            max_tokens=4,
            stream=True,
            stream_options={"include_usage": True},
        )
        *chunks, last = stream
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert text == cold(history, model, max_tokens=4).text
        saved = last.usage.prompt_tokens_details.cached_tokens
        assert saved == int(stream.response.headers["x-continuum-tokens-saved"]) >= 200
        assert stream.response.headers["x-continuum-tier"] in ("prefix_kv", "gdn_state")
        assert ask(url, "bob", messages=second, max_tokens=4)[1:] == ("backend", 0)


def test_only_loopback_is_bound_without_keys():
    with pytest.raises(InvalidRequest, match="needs API keys"):
        listen(Settings(models=MODELS), "0.0.0.0", 0)
    with listen(Settings(models=MODELS), port=0) as listener:
        assert listener.getsockname()[0] == "127.0.0.1"
        with pytest.raises(InvalidRequest, match="cannot listen"):
            listen(Settings(models=MODELS), port=listener.getsockname()[1])


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_a_local_model(session, seeded, stream):
    endless = seeded("llama", max_position_embeddings=200_000)
    request = ASK | {"max_tokens": 190_000, "ignore_eos": True, "stream": stream}

    def engines():
        return [thread for thread in threading.enumerate() if "engine" in thread.name]

    async def leave(url):
        async with httpx2.AsyncClient(timeout=60) as client:
            call = asyncio.create_task(client.post(f"{url}/chat/completions", json=request))
            await asyncio.to_thread(until, lambda: session.cache().budget.used_bytes)
            call.cancel()

    with serving(session, models={"gpt": endless}) as url:
        asyncio.run(leave(url))
        until(lambda: samples(url)["continuum_requests_in_flight",] == 0)
        until(lambda: not engines())
        assert samples(url)["continuum_requests_total", "/v1/chat/completions", "499"] == 1
    assert session.memo_table().size() == 0
