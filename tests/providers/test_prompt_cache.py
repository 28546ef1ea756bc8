import asyncio
import json
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import anthropic
import httpx2
import pytest

import continuum
from benchmarks.billing import Cache, Refused, cost
from benchmarks.prompt_cache import input_cost, unrelated
from continuum import InvalidRequest, Request
from continuum.backends.anthropic.translate import translate
from continuum.prompt_cache import PromptCache, warming
from continuum.wire.messages import MESSAGES
from tests.support import scripted_bedrock, scripted_gemini
from tests.support.providers import KEY, WEATHER, Provider, Turn, until
from tests.support.sdks import Api
from tests.support.serving import COMMAND, serve_command
from tests.support.sessions import ROOT, user

DOCUMENT = "".join(f"Clause {n}: the tenant keeps the garden in order.\n" for n in range(200))
QUESTIONS = [DOCUMENT + question for question in ("Who?", "When?", "Why?")]
MARKS = (b"cache_control", b"cachePoint", b"prompt_cache_breakpoint")


def marks(provider):
    return [sum(map(seen.content.count, MARKS)) for seen in provider.seen]


def text_of(seen):
    content = (seen.body.get("messages") or seen.body["input"])[0]["content"]
    return content if isinstance(content, str) else "".join(b.get("text", "") for b in content)


@pytest.fixture
def held(monkeypatch):
    """The turns that have had to wait for a warm cache."""
    turns, take = set(), warming.Warming._take

    def noting(self, turn, give_up_at):
        if writer := take(self, turn, give_up_at):
            turns.add(turn)
        return writer

    monkeypatch.setattr(warming.Warming, "_take", noting)
    return turns


def agent_log(conversations=4, turns=7):
    histories, log = [[{"role": "system", "content": DOCUMENT}] for _ in range(conversations)], []
    for turn in range(turns):
        for number, history in enumerate(histories):
            if turn:  # a wide turn puts the one before out of the provider's look-back
                function = {"name": "weather", "arguments": "{}"}
                ids = [f"c{turn}-{n}" for n in range(12 if turn == 3 else 1)]
                calls = [{"id": id, "type": "function", "function": function} for id in ids]
                history.append({"role": "assistant", "content": None, "tool_calls": calls})
                history += [{"role": "tool", "tool_call_id": id, "content": "rain"} for id in ids]
            else:
                history += user(f"Customer {number} asks about the weather.")
            log.append({"messages": list(history), "tools": [WEATHER]})
    return log


def test_an_agents_first_run_costs_under_a_quarter():
    assert input_cost(agent_log(), True) < 0.25 * input_cost(agent_log(), False)


def test_the_tool_agent_logs_first_run_costs_under_a_quarter(data):
    log = [*map(json.loads, (data / "workloads/tool_agent.jsonl").read_bytes().splitlines())]
    assert input_cost(log, True) < 0.25 * input_cost(log, False)


def test_requests_that_share_nothing_cost_no_more():
    log = [*unrelated(12)]
    assert input_cost(log, True) == input_cost(log, False) > 100_000


def test_the_billing_server_keeps_the_documented_rules():
    now = [1.0]
    cache = Cache(least_tokens=100, clock=lambda: now[0])

    def bill(count, *marked):
        blocks = [{"type": "text", "text": f"{n:40}"} for n in range(count)]  # ten tokens each
        for number in marked or [count]:
            blocks[number - 1]["cache_control"] = {"type": "ephemeral"}
        usage, keys = cache.read({"model": "m", "messages": user(blocks)})
        cache.write(keys)
        return cost(usage)

    assert [bill(9), bill(9), bill(10), bill(15)] == [90, 90, 125, 10 + 62.5]
    assert [bill(35), bill(55, 35, 55)] == [350 * 1.25, 35 + 250]
    now[0] += 301
    assert bill(10) == 125
    with pytest.raises(Refused):
        bill(9, 1, 2, 3, 4, 5)


MODELS = [("messages", "m"), ("chat", "gpt-5.6"), ("responses", "gpt-6"), ("chat", "anthropic/m")]


@pytest.mark.parametrize(("name", "model"), MODELS)
def test_marks_are_asked_for_and_change_no_text_and_no_key(session, provider, name, model):
    api = Api(name, provider)
    client = session.wrap(api.client())
    with session.step(prompt_cache=True):
        cold = [api.text(api.stream(client, text, model=model)) for text in QUESTIONS]
    assert [text_of(seen) for seen in provider.seen] == QUESTIONS
    assert [api.text(api.ask(client, text, model=model)) for text in QUESTIONS] == cold
    api.ask(client, DOCUMENT + "How?", model=model)
    assert marks(provider) == [0, 1, 1, 0]


@pytest.mark.parametrize("model", ["anthropic:m", "openai:gpt-5.6"])
def test_a_backend_sends_its_request_plain_if_its_marks_are_refused(session, provider, model):
    provider.rule = lambda seen: Turn(status=400 if any(m in seen.content for m in MARKS) else 200)
    replies = [session.chat(user(text), model=model).text for text in QUESTIONS]
    assert (replies, marks(provider)) == (["reply 1", "reply 3", "reply 4"], [0, 1, 0, 0])


def test_a_provider_that_refuses_marks_gets_the_callers_own_bytes(session, provider):
    api = Api("messages", provider)
    provider.rule = lambda seen: Turn(status=400 if MARKS[0] in seen.content else 200)
    client = session.using(prompt_cache=True).wrap(api.client())
    assert [api.text(api.ask(client, q)) for q in QUESTIONS] == ["reply 1", "reply 3", "reply 4"]
    api.ask(api.client(), QUESTIONS[1])
    assert marks(provider) == [0, 1, 0, 0, 0]
    assert provider.seen[2].content == provider.seen[4].content


def test_another_error_neither_ends_marking_nor_counts_as_a_sighting(session, provider):
    api = Api("messages", provider)
    client = session.using(prompt_cache=True).wrap(api.client())
    provider.script = [Turn(status=429), Turn(), Turn(status=400), Turn(status=400)]
    for text, fails in zip([QUESTIONS[0], *QUESTIONS], (True, False, True, False), strict=True):
        with pytest.raises(anthropic.APIStatusError) if fails else nullcontext():
            api.ask(client, text)
    assert marks(provider) == [0, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("name", "model", "body"),
    [
        ("messages", "m", {"cache_control": {"type": "ephemeral"}}),
        ("chat", "gpt-5.6", {"prompt_cache_options": {"mode": "explicit"}}),
        ("chat", "gpt-4.1", {}),
    ],
)
def test_own_marks_and_models_with_none_are_left_alone(session, provider, name, model, body):
    api = Api(name, provider)
    for client in (api.client(), session.using(prompt_cache=True).wrap(api.client())):
        for text in QUESTIONS:
            api.ask(client, text, model=model, body=body)
    sent = [seen.content for seen in provider.seen]
    assert sent[:3] == sent[3:]


def test_namespaces_do_not_learn_of_each_others_prompts(session, provider):
    api = Api("messages", provider)
    for tenant, text in zip("aba", QUESTIONS, strict=True):
        api.ask(session.using(tenant, prompt_cache=True).wrap(api.client()), text)
    assert marks(provider) == [0, 0, 1]
    with pytest.raises(InvalidRequest, match="prompt_cache must be True or False"):
        session.using(prompt_cache="yes")


@pytest.mark.parametrize("cloud", ["vertex", "bedrock", "signed", "converse"])
def test_clouds_get_marks_unless_the_request_is_signed(session, cloud):
    session, asked = session.using(prompt_cache=True), {"model": "claude-m", "max_tokens": 9}
    with Provider(scripted_gemini.Vertex if cloud == "vertex" else scripted_bedrock.Bedrock) as at:
        if cloud == "vertex":
            settings = {"region": "l", "project_id": "p", "access_token": KEY}
            client = anthropic.AnthropicVertex(base_url=f"{at.root}/v1", **settings)
        else:
            signing = {"aws_access_key": scripted_bedrock.ACCESS_KEY, "aws_secret_key": KEY}
            settings = signing if cloud == "signed" else {"api_key": KEY}
            client = anthropic.AnthropicBedrock(
                base_url=at.root, aws_region="us-east-1", **settings
            )
        for text in QUESTIONS:
            if cloud == "converse":
                body = {"messages": user([{"text": text}])}
                session.wrap(httpx2.Client()).post(f"{at.root}/model/claude-m/converse", json=body)
            else:
                session.wrap(client).messages.create(**asked, messages=user(text))
    assert marks(at) == ([0, 0, 0] if cloud == "signed" else [0, 1, 1])
    assert [text_of(seen) for seen in at.seen] == QUESTIONS
    assert cloud != "signed" or all(map(scripted_bedrock.is_signed, at.seen))


@pytest.mark.parametrize(("name", "first"), [("messages", 2), ("chat", 1), ("responses", 1)])
@pytest.mark.parametrize("way", ["threads", "tasks"])
def test_a_fan_out_waits_until_its_prefix_is_warm(session, provider, held, name, first, way):
    """Where writing costs extra, the first request goes unmarked, and the second writes."""
    api, warm, view = Api(name, provider), threading.Event(), session.using(prompt_cache=True)
    provider.rule, texts = lambda seen: Turn(hold=warm), [f"{DOCUMENT}{n}?" for n in range(5)]

    async def gather():
        async with view.wrap(api.client(is_async=True)) as client:
            return await asyncio.gather(*(api.astream(client, text) for text in texts))

    with ThreadPoolExecutor(5) as pool:
        client = view.wrap(api.client())
        asking = (pool.submit(api.ask, client, text) for text in texts)
        runs = [*asking] if way == "threads" else [pool.submit(asyncio.run, gather())]
        try:
            until(lambda: len(provider.seen) == first and len(held) == 5 - first)
        finally:
            warm.set()
    assert all(run.result() for run in runs) and len(provider.seen) == 5


def test_the_wait_is_bounded_and_a_cancelled_writer_frees_it(session, provider, held, monkeypatch):
    api, never = Api("chat", provider), threading.Event()
    provider.script = [Turn(hold=never), Turn()]

    async def run():
        async with session.using(prompt_cache=True).wrap(api.client(is_async=True)) as client:
            writer = asyncio.create_task(api.ask(client, QUESTIONS[0]))
            await asyncio.to_thread(until, lambda: provider.seen)
            waiter = asyncio.create_task(api.ask(client, QUESTIONS[1]))
            await asyncio.to_thread(until, lambda: held)
            with monkeypatch.context() as patch:
                patch.setattr(warming, "MAX_WAIT_SECONDS", 0)
                provider.script = [Turn(status=500)]
                with pytest.raises(Exception, match="it failed"):
                    await api.ask(client, QUESTIONS[2])
            writer.cancel()
            return api.text(await asyncio.wait_for(waiter, 30))

    assert asyncio.run(run()) == "reply 3"


def test_streams_that_are_opened_and_not_read_hold_no_one_up(session, provider):
    api = Api("chat", provider)
    client = session.using(prompt_cache=True).wrap(api.client())
    streams = [api.ask(client, text, stream=True) for text in QUESTIONS[:2]]
    with ThreadPoolExecutor(1) as pool:
        assert api.text(pool.submit(api.ask, client, QUESTIONS[2]).result(30)) == "reply 3"
    assert all(map(list, streams))


def bare_blocks(body):
    turns = [block for turn in body["messages"] for block in turn["content"]]
    return [{**block, "cache_control": None} for block in [*body.get("system", ()), *turns]]


def test_each_turn_through_the_backend_begins_with_the_blocks_of_the_one_before(session, provider):
    histories = [user(text) for text in QUESTIONS]
    for turn in range(5):
        for history in histories:
            history += [session.chat(history, model="anthropic:m").message, *user(f"{turn}?")]
    sent = [bare_blocks(seen.body) for seen in provider.seen]
    assert [len(blocks) for blocks in sent[:3]] == [1, 2, 2]
    assert all(later[: len(one)] == one for one, later in zip(sent, sent[3:], strict=False))


@pytest.mark.parametrize("seed", range(5))
def test_histories_keep_their_blocks_and_text_whatever_they_share_and_however_slow(seed):
    generator, now = random.Random(seed), [0.0]
    cache, pieces = PromptCache(clock=lambda: now[0]), ["a" * 1500 + "\n", "b" * 900 + "\n", " \n"]
    histories, before = [[] for _ in range(6)], {}
    for step in range(60):
        history = histories[number := generator.randrange(6)]
        history += user("x" + "".join(generator.choices(pieces, k=4)) + f"{step}?")
        body = translate(Request("m", history, {}))
        body |= cache.plan(MESSAGES, "m", body, b"", goes_on=bool(step % 2)).changes
        blocks, earlier = bare_blocks(body), before.get(number, [])
        assert blocks[: len(earlier)] == earlier and all(b["text"].strip() for b in blocks)
        assert "".join(b["text"] for b in blocks) == "".join(m["content"] for m in history)
        assert json.dumps(body).count("cache_control") <= 4
        history.append({"role": "assistant", "content": "Yes."})
        before[number], now[0] = blocks, now[0] + generator.choice([1, 1, 1, 400])


ASKING = """
import sys, httpx2
for text in sys.argv[2:]:
    body = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": text}]}
    httpx2.post(sys.argv[1] + "/messages", json=body, headers={"x-api-key": "k"}).raise_for_status()
"""


@pytest.mark.parametrize("way", ["enable", "exec", "serve"])
def test_hooked_and_proxied_calls_are_marked(provider, tmp_path, way):
    api, options = Api("messages", provider), ["--prompt-cache", "--store", str(tmp_path / "s.db")]
    if way == "enable":
        with continuum.enable(tmp_path / "s.db", prompt_cache=True):
            for text in QUESTIONS:
                api.ask(api.client(), text)
    elif way == "exec":
        program = [sys.executable, "-c", ASKING, provider.url, *QUESTIONS]
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        subprocess.run([*COMMAND, "exec", *options, "--", *program], check=True, env=environment)
    else:
        options += ["--upstream", f"anthropic={provider.root}"]
        with serve_command(*options, log=tmp_path / "log") as url:
            for text in QUESTIONS:
                api.ask(api.client(base_url=url.removesuffix("/v1")), text)
    assert marks(provider) == [0, 1, 1]
