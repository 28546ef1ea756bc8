"""The proxy's upstreams, keys, relayed routes and CORS."""

import http.client
import threading
from contextlib import contextmanager

import httpx2
import openai
import pytest

from continuum import InvalidRequest
from continuum.server import Settings
from tests.support import clients
from tests.support.providers import KEY, Provider, Turn, until
from tests.support.scripted_bedrock import ACCESS_KEY, Bedrock, is_signed
from tests.support.scripted_ollama import Ollama
from tests.support.serving import serving
from tests.support.sessions import user

ASK = {"model": "m", "messages": user("hi"), "temperature": 0}


@contextmanager
def proxy(session, **settings):
    with serving(session, **settings) as url:
        yield url.removesuffix("/v1")


@pytest.mark.parametrize(
    ("kind", "header", "sent"),
    [
        (clients.Chat, "authorization", f"Bearer {KEY}"),
        (clients.Azure, "api-key", KEY),
        (clients.Messages, "x-api-key", KEY),
        (clients.GeminiRest, "x-goog-api-key", KEY),
        (clients.VertexMessages, "authorization", f"Bearer {KEY}"),
        (clients.Converse, "authorization", f"Bearer {KEY}"),
        (clients.OllamaChat, "authorization", f"Bearer {KEY}"),
    ],
)
def test_each_sdk_sends_the_servers_key_its_own_way(session, kind, header, sent):
    with Provider(kind.handler) as provider:
        settings = {"upstreams": {kind.upstream: provider.root + kind.base}}
        settings |= {"upstream_keys": {kind.upstream: KEY}, "api_keys": ["of-ann", "of-bob"]}
        with proxy(session, **settings) as root:
            ann, bob, again = (
                kind(root, key).ask(False, temperature=0) for key in ("of-ann", "of-bob", "of-ann")
            )
            with pytest.raises(Exception, match=r"one of this server's API keys|401 Unauthorized"):
                kind(root, "of-eve").ask(False, temperature=0)
    assert ann == again != bob
    assert [seen.headers[header] for seen in provider.seen] == [sent] * 2
    assert not any("of-" in seen.path + str(seen.headers) for seen in provider.seen)


@pytest.mark.parametrize("kind", [clients.Messages, clients.GeminiRest, clients.Azure])
def test_forwarded_keys_share_nothing_and_a_revoked_one_gets_no_hit(session, kind):
    with Provider(kind.handler) as provider:
        with proxy(session, upstream=provider.url) as root:
            ann, bob, again = (kind(root, key).ask(False, temperature=0) for key in "aba")
        assert (len(provider.seen), ann) == (2, again) and ann != bob
        provider.rule = lambda seen: Turn(status=401)
        with proxy(session, upstream=provider.url) as root, pytest.raises(Exception, match="401"):
            kind(root, "a").ask(False, temperature=0)


def test_each_provider_has_its_upstream_and_its_key(session, provider):
    with Provider() as claude, Provider() as other:
        upstreams = {"anthropic": claude.root, "openai-other": f"{other.root}/api/v2"}
        with proxy(session, upstream=provider.url, upstream_key="own", upstreams=upstreams) as root:
            clients.Chat(root).ask(False)
            clients.Chat(f"{root}/upstream/openai-other").ask(False)
            anthropic = clients.Messages(root).client
            assert anthropic.messages.count_tokens(model="m", messages=user("hi")).input_tokens == 3
            anthropic.models.list()
            missing = httpx2.get(f"{root}/upstream/gemini/v1beta/models")
    assert [(s.path, s.headers["authorization"]) for s in provider.seen + other.seen] == [
        ("/v1/chat/completions", "Bearer own"),
        ("/api/v2/chat/completions", f"Bearer {KEY}"),
    ]
    assert [seen.path for seen in claude.seen] == ["/v1/messages/count_tokens", "/v1/models"]
    assert KEY in str(claude.seen[0].headers) and "Bearer own" not in str(claude.seen[0].headers)
    assert "no upstream for 'gemini'" in missing.json()["error"]["message"]


def test_a_header_that_changes_the_reply_is_sent_and_keyed(session, provider):
    with proxy(session, upstream=provider.url) as root:
        for beta in "aba":
            httpx2.post(f"{root}/v1/messages", json=ASK, headers={"anthropic-beta": beta})
            httpx2.post(f"{root}/v1/chat/completions", json=ASK, headers={"x-title": beta})
    assert [seen.headers.get("anthropic-beta") for seen in provider.seen] == ["a", None, "b"]
    assert "x-title" not in provider.seen[1].headers


def test_other_routes_are_relayed_with_any_method(session, provider):
    with Provider(Ollama) as local:
        upstreams = {"openai": provider.url, "ollama": local.root}
        with proxy(session, upstreams=upstreams, max_body_bytes=2000) as root:
            ollama, sdk = clients.OllamaChat(root).client, clients.Chat(root).client
            assert (ollama.list().models[0].model, ollama.show("m").template) == ("m", "t")
            sdk.files.create(file=("a.bin", b"\xff\x00"), purpose="batch")
            sdk.files.delete("a/b")
            sdk.chat.completions.list(limit=2)
            provider.script = [Turn(body=b"\xffsound", headers={"content-type": "audio/mpeg"})]
            speech = sdk.audio.speech.create(model="m", input="hi", voice="alloy")
            assert (speech.content, speech.response.headers["content-type"]) == (
                b"\xffsound",
                "audio/mpeg",
            )
            assert httpx2.put(f"{root}/v1/files", content=b"x" * 2001).status_code == 413
    assert [(seen.method, seen.path) for seen in provider.seen] == [
        ("POST", "/v1/files"),
        ("DELETE", "/v1/files/a%2Fb"),
        ("GET", "/v1/chat/completions?limit=2"),
        ("POST", "/v1/audio/speech"),
    ]
    upload = provider.seen[0]
    assert b"\xff\x00" in upload.content
    assert upload.headers["content-type"].partition("boundary=")[2].encode() in upload.content
    assert session.metrics().total_lookups == 0


def test_a_relayed_stream_flows_and_one_that_breaks_does_not_look_whole(session, provider):
    hold, body = threading.Event(), {"stream": True}
    provider.script = [Turn(hold=hold, hold_after=1), Turn(breaks="reset")]
    with proxy(session, upstream=provider.url) as root:
        url = f"{root}/v1/threads/t/messages"
        with httpx2.stream("POST", url, json=body) as response:
            assert next(response.iter_lines()) == "event: message_start"
        until(lambda: provider.seen[0].has_left)
        with pytest.raises(httpx2.RemoteProtocolError):
            httpx2.post(url, json=body)


@pytest.mark.parametrize("kind", [clients.Converse, clients.OllamaChat, clients.Messages])
def test_a_stream_that_breaks_ends_with_an_error_in_the_apis_framing(session, kind):
    with Provider(kind.handler) as provider, proxy(session, upstream=provider.root) as root:
        provider.script = [Turn(breaks="reset")]
        with pytest.raises(Exception, match="the upstream server failed"):
            kind(root).ask(True)


@pytest.mark.parametrize("path", ["/v1/../admin", "/v1/%2e%2e/admin", "/v1/..%2fadmin"])
def test_a_path_stays_below_the_base_url(session, provider, path):
    with proxy(session, upstream=provider.url) as root:
        connection = http.client.HTTPConnection(root.removeprefix("http://"))
        connection.request("GET", path)
        assert connection.getresponse().status == 400
        connection.close()
    assert provider.seen == []


def test_a_replay_sends_nothing_whatever_the_client_asks(session, provider):
    with proxy(session, upstream=provider.url) as root:
        recorded = clients.Chat(root).ask(False, temperature=0)
    with proxy(session.using(cache="only"), upstream=provider.url) as root:
        assert clients.Chat(root).ask(False, temperature=0) == recorded
        for directive in ("", "no-store", "no-cache"):
            sdk = clients.Chat(root).client.with_options(
                default_headers={"cache-control": directive}
            )
            for call in (
                sdk.models.list,
                lambda sdk=sdk: sdk.images.generate(prompt="a square"),
                lambda sdk=sdk: sdk.chat.completions.create(**ASK, seed=1),
                lambda sdk=sdk: sdk.responses.create(model="m", input="hi", conversation="c"),
            ):
                with pytest.raises(openai.APIStatusError) as raised:
                    call()
                assert (raised.value.status_code, raised.value.code) == (504, "cache_miss")
    assert len(provider.seen) == 1


@pytest.mark.parametrize("kind", [clients.Converse, clients.BedrockMessages])
@pytest.mark.parametrize("secret", [KEY, "another"])
def test_a_request_is_signed_anew_only_for_who_has_the_secret(session, kind, secret):
    with Provider(Bedrock) as provider:
        settings = {"upstreams": {"bedrock": provider.root}, "aws_secrets": {ACCESS_KEY: secret}}
        with proxy(session, **settings) as root:
            kind(root).ask(True)
    (seen,) = provider.seen
    assert is_signed(seen)
    assert f"http://{seen.headers['host']}" == (provider.root if secret == KEY else root)


def test_only_named_origins_may_call(session, provider):
    page, stranger = {"origin": "https://app.test"}, {"origin": "https://other.test"}
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }
    with proxy(session, upstream=provider.url, cors_origins=[page["origin"]]) as root:
        url = f"{root}/v1/chat/completions"
        allowed = httpx2.options(url, headers=page | asking).headers
        assert allowed["access-control-allow-headers"] == "x-api-key"
        answered = httpx2.post(url, json=ASK, headers=page).raise_for_status().headers
        for headers in (allowed, answered):
            assert headers["access-control-allow-origin"] == page["origin"]
        assert "x-continuum-tier" in answered["access-control-expose-headers"]
        for refused in (
            httpx2.options(url, headers=stranger | asking),
            httpx2.post(url, json=ASK, headers=stranger),
            httpx2.get(f"{root}/v1/files", headers={"sec-fetch-site": "cross-site"}),
        ):
            assert refused.is_client_error and "access-control-allow-origin" not in refused.headers
    assert len(provider.seen) == 1
    for origin in ("*", "app.test", "https://app.test/page"):
        with pytest.raises(InvalidRequest, match="CORS origin"):
            Settings(upstream=provider.url, cors_origins=[origin])
