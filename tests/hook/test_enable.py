import asyncio
import json
import os
import sqlite3
import sys
import warnings
from contextlib import closing
from types import SimpleNamespace

import boto3
import httpx
import httpx2
import openai
import pytest
import requests

import continuum
from continuum import CacheMiss, ContinuumWarning, InvalidRequest, Session
from continuum.backends import FunctionBackend
from continuum.wire.chat import CHAT
from tests.support.providers import Provider, stored_bytes
from tests.support.scripted_bedrock import Bedrock, is_signed
from tests.support.sdks import Api
from tests.support.serving import remote_backends, serving
from tests.support.sessions import python, registry, user

ASK = {"model": "m", "messages": user("hi")}


def ask(client=None, **more):
    reply = (client or openai.OpenAI()).chat.completions.create(**ASK, **more)
    return reply.choices[0].message.content


@pytest.mark.parametrize("name", ["chat", "responses", "messages"])
def test_a_second_run_replays_each_sample_of_clients_made_before(provider, name):
    api = Api(name, provider)
    client = api.client()

    def run():
        session = continuum.enable()
        replies = [api.ask(client, temperature=None), api.stream(client, temperature=None)]
        replies.append(asyncio.run(api.astream(api.client(is_async=True), temperature=None)))
        return list(map(api.text, replies)), session.metrics().total_hits

    texts = ["reply 1", "reply 2", "reply 3"]
    assert [run(), run()] == [(texts, 0), (texts, 3)]
    continuum.disable()
    assert api.text(api.ask(client, temperature=None)) == "reply 4"


def test_disable_leaves_the_libraries_and_the_environment_as_they_were():
    before = dict(vars(httpx.Client)), dict(os.environ)
    with continuum.enable():
        assert (dict(vars(httpx.Client)), dict(os.environ)) != before
    assert (dict(vars(httpx.Client)), dict(os.environ)) == before


@pytest.mark.parametrize("library", [httpx, httpx2])
def test_a_subclass_with_a_transport_of_its_own_is_hooked(library, provider):
    class Transport(library.BaseTransport):
        def handle_request(self, request):
            made = requests.post(str(request.url), data=request.read())
            return library.Response(200, content=made.content)

    class Client(library.Client):
        pass

    session, client = continuum.enable(sampled="same"), Client(transport=Transport())
    replies = [client.post(f"{provider.url}/chat/completions", json=ASK) for _ in range(2)]
    assert replies[0].json() == replies[1].json() and replies[1].elapsed is not None
    assert (session.metrics().total_lookups, len(provider.seen)) == (2, 1)


@pytest.mark.parametrize("stream", [False, True])
def test_requests_is_hooked(provider, stream):
    continuum.enable(sampled="same")

    def post():
        body = ASK | {"stream": stream}
        response = requests.post(f"{provider.url}/chat/completions", json=body, stream=stream)
        if not stream:
            return response.json()["choices"][0]["message"]["content"]
        events = (line[6:] for line in response.iter_lines() if line.startswith(b"data: {"))
        return "".join(json.loads(e)["choices"][0]["delta"].get("content") or "" for e in events)

    assert [post(), post()] == ["reply 1"] * 2 and len(provider.seen) == 1


def test_a_boto3_client_made_before_is_hooked_and_its_signature_holds():
    with Provider(Bedrock) as bedrock:
        client = boto3.Session().client(
            "bedrock-runtime",
            endpoint_url=bedrock.root,
            aws_access_key_id="AKIDEXAMPLE",
            aws_secret_access_key=os.environ["AWS_SECRET_ACCESS_KEY"],
        )
        session = continuum.enable(sampled="same")
        asked = {"modelId": "meta.llama3", "body": json.dumps({"prompt": "hi"})}
        replies = [json.load(client.invoke_model(**asked)["body"]) for _ in range(2)]
        assert [reply["generation"] for reply in replies] == ["reply 1"] * 2
        with session.step(cache="only"):
            with pytest.raises(CacheMiss):
                client.converse(modelId="m", messages=user([{"text": "hi"}]))
            with pytest.raises(CacheMiss):
                client.list_async_invokes()
        assert len(bedrock.seen) == 1 and is_signed(bedrock.seen[0])


@pytest.mark.parametrize("cache", ["use", "only"])
def test_other_traffic_is_untouched_and_its_body_unread(cache, tmp_path):
    class Transport(httpx.BaseTransport):
        def handle_request(self, request):
            assert not read
            return made

    def upload():
        read.append(True)
        yield b'{"model": "m"}'

    read, made = [], httpx.Response(200)
    continuum.enable(cache=cache)
    client = httpx.Client(transport=Transport(), base_url="http://127.0.0.1:1")
    assert client.post("/upload", content=upload()) is made
    assert client.post("/channels/1/messages", content=upload()) is made
    assert client.post("/sms/messages", json={"messages": [{"to": "1"}]}) is made
    assert not list(tmp_path.iterdir())


def test_labels_are_sent_but_neither_keyed_nor_stored(provider, tmp_path):
    def labelled(label, **more):
        labels = dict.fromkeys(("user", "safety_identifier", "prompt_cache_key"), label)
        headers = {"X-Session-Id": label, "x-team": label, "traceparent": label}
        return ask(**labels, metadata={"a": label}, extra_headers=headers, **more)

    continuum.enable(sampled="same", ignore=["x-team"])
    assert [labelled("first-label"), labelled("b"), labelled("b", top_p=0.5)] == [
        *("reply 1", "reply 1", "reply 2")
    ]
    assert provider.seen[0].body["user"] == provider.seen[0].headers["x-team"] == "first-label"
    continuum.enable(sampled="same", ignore=())
    assert b"first-label" not in stored_bytes(tmp_path)
    assert [ask(user="a"), ask(user="b")] == ["reply 3", "reply 4"]


def test_a_call_that_has_a_session_already_counts_once(provider, session):
    hooked = continuum.enable(backends=remote_backends(provider))
    ask(hooked.wrap(openai.OpenAI()))
    hooked.chat(user("hi"), model="openai:m")
    hooked.chat(user("hi"), model="anthropic:m")
    assert hooked.metrics().total_lookups == 3
    ask(session.wrap(openai.OpenAI()), temperature=0)
    Session("own", registry(fn=FunctionBackend(lambda _: ask()))).chat(user("hi"), model="fn:f")
    assert (hooked.metrics().total_lookups, len(provider.seen)) == (3, 5)
    with serving(session, upstream=provider.url) as url:
        ask(openai.OpenAI(base_url=url), temperature=0)
    assert hooked.metrics().total_lookups == 4  # the call to the proxy, and not the proxy's


@pytest.mark.parametrize(
    "url",
    [
        "https://api.openai.com/v1/images/generations",
        "https://a.openai.azure.com/openai/deployments/d/audio/speech",
        "https://us-east5-aiplatform.googleapis.com/v1/projects/p/models/imagen:predict",
        "https://bedrock-runtime.us-east-1.amazonaws.com/async-invoke",
        "http://named.test/v1/anything",
        "http://met.test/v1/anything",
    ],
)
def test_a_replay_lets_nothing_reach_a_providers_host(url, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://named.test/v1")
    sent = []
    client = httpx.Client(
        transport=httpx.MockTransport(lambda request: sent.append(request) or httpx.Response(200))
    )
    continuum.enable(cache="only")
    for each in ("http://met.test/v1/chat/completions", f"{url}?key=secret"):
        with pytest.raises(CacheMiss) as raised:
            client.post(each, json=ASK)
        assert "secret" not in str(raised.value)
    client.get("http://other.test/v1/anything")
    assert [request.url.host for request in sent] == ["other.test"]


def test_a_replay_stops_every_route_and_library(provider, session, monkeypatch):
    from urllib.request import urlopen

    continuum.enable(cache="only")
    for send in (lambda: requests.get(provider.url), lambda: urlopen(provider.url, b"{}")):
        with pytest.raises(CacheMiss):
            send()
    monkeypatch.delenv("OPENAI_BASE_URL"), monkeypatch.delenv("ANTHROPIC_BASE_URL")
    client = openai.OpenAI(base_url=provider.url)
    for send in (
        lambda: client.images.generate(prompt="a cat"),
        lambda: client.audio.transcriptions.create(model="w", file=b"sound"),
        lambda: client.embeddings.create(model="e", input="a"),
        lambda: ask(session.wrap(client), temperature=0),
    ):
        with pytest.raises(CacheMiss):
            send()
    assert not provider.seen


def test_a_store_that_cannot_be_opened_costs_one_warning(provider, tmp_path):
    (tmp_path / "continuum.db").write_text("not a store")
    with warnings.catch_warnings(record=True, action="always") as caught:
        continuum.enable()
        assert [ask(temperature=0) for _ in range(4)] == [f"reply {n}" for n in (1, 2, 3, 4)]
        continuum.disable()
    [warning] = [one for one in caught if one.category is ContinuumWarning]
    assert "not a usable Continuum store" in str(warning.message)
    continuum.enable(cache="only")
    with pytest.raises(CacheMiss, match="not a usable"):
        ask()
    assert len(provider.seen) == 4


@pytest.mark.parametrize("fault", ["damaged", "unreadable"])
def test_a_reply_that_cannot_be_read_costs_one_warning(fault, monkeypatch, tmp_path):
    with continuum.enable():
        ask(), ask()
    if fault == "damaged":
        with closing(sqlite3.connect(tmp_path / "continuum.db")) as database, database:
            database.execute("UPDATE replies SET reply = x'00'")
    else:
        monkeypatch.setattr(type(CHAT), "render_reply", lambda *_: 1 / 0)
    with continuum.enable(cache="only", readonly=True), pytest.raises(CacheMiss):
        ask()
    with pytest.warns(ContinuumWarning) as caught, continuum.enable():
        assert [ask(), ask()] == ["reply 3", "reply 4"]
    assert [one.category for one in caught].count(ContinuumWarning) == 1


def test_bad_options_are_refused_at_once_and_change_nothing():
    session = continuum.enable()
    for bad in ({"sampled": "yes"}, {"cache": "yes"}, {"ignore": [7]}, {"ignore": "messages"}):
        with pytest.raises(InvalidRequest, match=next(iter(bad))):
            continuum.enable(**bad)
    ask()
    assert session.metrics().total_lookups == 1


def test_the_store_is_where_the_program_was_when_it_enabled(tmp_path, monkeypatch):
    continuum.enable()
    (tmp_path / "elsewhere").mkdir(), monkeypatch.chdir("elsewhere")
    ask()
    assert [path.parent for path in tmp_path.rglob("*.db")] == [tmp_path]


def test_a_cell_that_is_run_again_replays(provider, monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    cells = """
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        shell.run_cell("import continuum, httpx, sys; _ = continuum.enable(sys.argv[1])")
        for _ in range(2):
            shell.run_cell(
                "for _ in 'ab': print(httpx.post(sys.argv[2], json={'messages': []}).json()['id'])"
            )
    """
    printed = python(cells, tmp_path / "a.db", f"{provider.url}/chat/completions")
    assert printed.split() == ["chatcmpl-1", "chatcmpl-2"] * 2


def test_nothing_heavy_is_imported_before_the_first_model_call(provider, tmp_path):
    program = """
        import sys, continuum
        heavy = {"sqlalchemy", "pydantic", "numpy", "httpx", "httpx2", "botocore", "requests"}
        continuum.enable(sys.argv[1])
        print(heavy & set(sys.modules))
        import httpx
        httpx.post(sys.argv[2] + "/upload")
        print(heavy & set(sys.modules))
        print(httpx.post(sys.argv[2] + "/chat/completions", json={"messages": []}).headers)
    """
    none, own, headers = python(program, tmp_path / "a.db", provider.url).splitlines()
    assert (none, own) == ("set()", "{'httpx'}") and "x-continuum-tier" in headers


def test_what_litellm_sends_from_rust_warns_and_is_kept_from_a_replay(monkeypatch):
    class PublicDispatch:  # `make ecosystem` checks this against the real one
        route = SimpleNamespace(value="messages")

        def run(self, is_native, *, python, native):
            return native("sent") if is_native else python("hooked")

    module, sent = SimpleNamespace(PublicDispatch=PublicDispatch), []
    monkeypatch.setitem(sys.modules, "litellm.rust_bridge.dispatch", module)

    def run(is_native):
        PublicDispatch().run(is_native, python=sent.append, native=sent.append)

    continuum.enable()
    with pytest.warns(ContinuumWarning, match="from Rust"):
        run(True)
    continuum.enable(cache="only")
    run(False)
    with pytest.raises(CacheMiss, match="LiteLLM"):
        run(True)
    assert sent == ["sent", "hooked"]
