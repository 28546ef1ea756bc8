"""A call that is paid for and cannot be stored still has its cost."""

import json
import subprocess
from dataclasses import replace

import httpx2
import openai
import pytest

from continuum import CacheMiss, CostLimitReached, Session
from tests.support.billing import CLAUDE, GPT, billing
from tests.support.providers import stored_bytes
from tests.support.sdks import Api
from tests.support.serving import COMMAND, serve_command
from tests.support.sessions import ROOT, user

TOKEN = "mcp-t0ken-of-the-user"
STATEFUL = {
    "chat": {"tools": [{"type": "mcp", "authorization": TOKEN}]},
    "messages": {"mcp_servers": [{"type": "url", "name": "docs", "authorization_token": TOKEN}]},
}


def unfinished(seen):
    turn = billing(seen)
    body = turn.body.replace(b'"stop"', b'"aborted"').replace(b'"end_turn"', b'"pause_turn"')
    return replace(turn, body=body)


@pytest.mark.parametrize("is_stateful", [True, False])
@pytest.mark.parametrize(
    ("name", "model", "cost"), [("chat", GPT, 0.16), ("messages", CLAUDE, 0.24)]
)
def test_it_is_counted_until_the_limit(provider, tmp_path, name, model, cost, is_stateful):
    api, provider.rule = Api(name, provider), billing if is_stateful else unfinished
    body = STATEFUL[name] if is_stateful else {}
    with Session.open(tmp_path / "s.db", max_cost=3.5 * cost) as session:
        ways = api.ways(session, model=model, body=body).values()
        with session.step(accept=lambda reply: False):
            assert [api.text(ask()) for ask in ways] == ["Hello."] * 4
        assert session.metrics().total_cost == pytest.approx(4 * cost)
        for ask in ways:
            with pytest.raises(CostLimitReached):
                ask()
        with session.step(cache="only"), pytest.raises(CacheMiss):
            api.ask(session.wrap(api.client()), model=model, body=body)
    stored = stored_bytes(tmp_path)
    assert len(provider.seen) == 4 and model.encode() in stored
    assert TOKEN.encode() not in stored and b"Hello." not in stored


@pytest.mark.parametrize("name", STATEFUL)
def test_a_stateful_request_is_sent_untouched(session, provider, name):
    api = Api(name, provider)
    for client in (api.client(), session.wrap(api.client())):
        with session.step(prompt_cache=True):
            list(api.ask(client, "word " * 9000, body=STATEFUL[name], stream=True))
    assert provider.seen[0].content == provider.seen[1].content


def test_a_prompt_that_the_provider_keeps_has_a_step(session, provider):
    with session.step() as block:
        session.wrap(Api("responses", provider).client()).responses.create(prompt={"id": "p_1"})
    assert [step.served_by for step in block.records] == ["backend"]


def test_the_proxy_stops_such_a_loop(provider, tmp_path):
    api, provider.rule = Api("chat", provider), billing
    options = ["--upstream", provider.url, "--store", tmp_path / "s.db", "--max-cost", 0.3]
    with serve_command(*options, log=tmp_path / "log") as url:
        client = api.client(base_url=url)
        api.ask(client, model=GPT, body=STATEFUL["chat"])
        api.stream(client, model=GPT, body=STATEFUL["chat"])
        with pytest.raises(openai.APIStatusError, match=r"402.*\$0\.32 is spent"):
            api.ask(client, model=GPT, body=STATEFUL["chat"])
    assert len(provider.seen) == 2 and TOKEN.encode() not in stored_bytes(tmp_path)


AGENT = """
import asyncio, json, sys, httpx2

url, body = sys.argv[1] + "/chat/completions", json.loads(sys.argv[2])
httpx2.post(url, json=body)
asyncio.run(httpx2.AsyncClient().post(url, json=body | {"stream": True}))
httpx2.post(url, json=body)
"""


@pytest.mark.parametrize(
    ("rule", "body", "reason"),
    [
        (billing, STATEFUL["chat"], "state that the provider keeps"),
        (unfinished, {}, "no finished reply"),
    ],
)
def test_exec_counts_each_once_and_says_why(provider, monkeypatch, tmp_path, rule, body, reason):
    provider.rule, body = rule, json.dumps({"model": GPT, "messages": user("hi"), **body})
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    agent = [COMMAND[0], "-c", AGENT, provider.url, body]
    command = [*COMMAND, "exec", "--max-cost", "0.3", "--", *agent]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    last = done.stderr.splitlines()[-1]
    assert "CostLimitReached" in done.stderr and len(provider.seen) == 2
    assert last.startswith("continuum: 3 calls, 0 hits") and "; $0.32 spent" in last
    assert last.endswith(f"commonest miss: {reason} (2)")
    assert TOKEN.encode() not in stored_bytes(tmp_path)


def test_a_malformed_call_of_geminis_is_paid_for_and_counted_each_time(session):
    failure = {
        "candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}],
        "usageMetadata": {"promptTokenCount": 1000, "candidatesTokenCount": 10},
    }
    sender = httpx2.Client(
        transport=httpx2.MockTransport(lambda _: httpx2.Response(200, json=failure))
    )
    asked = {"contents": [{"parts": [{"text": "Hi"}]}], "generationConfig": {"temperature": 0}}
    url = "http://127.0.0.1:9/v1beta/models/gemini-2.5-flash:generateContent"
    assert [session.http_client(sender).post(url, json=asked).json() for _ in "12"] == [failure] * 2
    assert [step.cost for step in session.metrics().steps] == [pytest.approx(0.000325)] * 2
