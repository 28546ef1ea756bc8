"""A made-up API, added in this file alone: lines of JSON, with the model in the path."""

import asyncio
import json

import httpx2
import pytest

from continuum import Delta, Reply
from continuum.calls import usage_of
from continuum.reporting.logs import read_requests
from continuum.wire import registry
from continuum.wire.api import Api
from tests.support import sdks
from tests.support.providers import Turn
from tests.support.serving import serving
from tests.support.sessions import user


class Lines:
    media_type, held = "application/x-ndjson", b""

    def feed(self, chunk):
        *lines, self.held = (self.held + chunk).split(b"\n")
        return [(line + b"\n", json.loads(line)) for line in lines]

    @staticmethod
    def encode(event):
        return json.dumps(event).encode() + b"\n"


class Verses:
    def __init__(self):
        self.response, self.has_ended = {"poem": ""}, False

    def push(self, data):
        self.response["poem"] += data.get("verse", "")
        if "read" in data:
            self.response["read"], self.has_ended = data["read"], True
        return Delta(data.get("verse", ""))


class Poems(Api):
    provider, prompt_field = "poet", "themes"
    route, other_routes = "/poets/{model}:write", ("/poets/{model}:recite",)
    framing, assembler = Lines, Verses

    def streams(self, url, body):
        return url.endswith(":recite")

    def rests_on_state(self, body):
        return "notebook" in body

    def read_logged(self, entry):
        return (entry["themes"], {}) if "themes" in entry else None

    def read_reply(self, response):
        return Reply(response["poem"], usage=usage_of(response["read"], 1), raw=response)

    def render_stream(self, response, body):
        return [{"verse": response["poem"]}, {"read": response["read"]}]

    def render_error(self, refusal):
        return {"alas": str(refusal)}


ASK = {"themes": user("rain"), "temperature": 0}


@pytest.fixture(autouse=True)
def poet(provider):
    def answer(seen):
        poem = f"poem {len(provider.seen)}"
        if seen.path.endswith(":write"):
            return Turn(body=json.dumps({"poem": poem, "read": 7}).encode())
        lines = map(Lines.encode, [{"verse": poem[:2]}, {"verse": poem[2:]}, {"read": 7}])
        return Turn(body=b"".join(lines), headers={"content-type": Lines.media_type})

    provider.rule = answer
    registry.register(api := Poems())
    yield
    registry.APIS.remove(api)


@pytest.fixture(params=["wrapped", "wrapped async", "proxied"])
def post(request, session, provider):
    async def post_async(path, body):
        async with session.async_http_client() as client:
            return await client.post(provider.url + path, json=body)

    if request.param == "wrapped":
        client = session.wrap(sdks.Api("chat", provider).client())
        yield lambda path, body: client.post(path, body=body, cast_to=httpx2.Response)
    elif request.param == "wrapped async":
        yield lambda path, body: asyncio.run(post_async(path, body))
    else:
        with serving(session, upstream=provider.url) as url:
            yield lambda path, body: httpx2.post(url + path, json=body)


def test_one_entry_serves_it_plain_and_streamed(post, session, provider):
    def ask(model, verb, **more):
        response = post(f"/poets/{model}:{verb}", ASK | more)
        lines = [json.loads(line) for line in response.text.splitlines()]
        poem = "".join(line.get("poem") or line.get("verse", "") for line in lines)
        return poem, response.headers.get("x-continuum-tier")

    for number, model, first in ((1, "basho", "write"), (2, "sappho", "recite")):
        answers = [ask(model, verb) for verb in (first, "write", "recite")]
        assert answers == [(f"poem {number}", tier) for tier in ("backend", "memo", "memo")]
    assert ask("basho", "write", notebook=1) == ("poem 3", "backend")
    assert [seen.path for seen in provider.seen[:2]] == [
        "/v1/poets/basho:write",
        "/v1/poets/sappho:recite",
    ]
    assert session.metrics().total_tokens_saved == 4 * 7


def test_the_server_refuses_in_its_shape(session, provider):
    with serving(session, upstream=provider.url) as url:
        response = httpx2.post(f"{url}/poets/basho:write", json=[])
    assert response.status_code == 400
    assert response.json() == {"alas": "the body must be a JSON object"}


def test_the_log_reader_knows_it(tmp_path):
    (log := tmp_path / "log.jsonl").write_text(json.dumps(ASK))
    assert read_requests(str(log)) == [(user("rain"), {})]
