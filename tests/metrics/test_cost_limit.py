"""Once `max_cost` is spent, misses raise and hits serve."""

import asyncio
import subprocess

import anthropic
import httpx
import openai
import pytest

from continuum import ContinuumWarning, CostLimitReached, Graph, InvalidRequest, Session
from tests.support.billing import CLAUDE, GPT, billing
from tests.support.commands import as_json, continuum, write_log
from tests.support.providers import KEY
from tests.support.sdks import Api
from tests.support.serving import COMMAND, remote_backends, serve_command
from tests.support.sessions import ECHO, ROOT, Echo, user


@pytest.fixture
def limited(provider):
    provider.rule = billing
    with Session.open(":memory:", backends=remote_backends(provider), max_cost=0.3) as session:
        yield session


def test_calls_and_graphs_stop_at_the_limit_and_hits_go_on(limited, provider):
    view, g = limited.using(model=f"openai:{GPT}"), Graph()
    first, _ = (view.chat(user(text)) for text in "ab")
    g.output(g.llm("ask", "c", model=f"openai:{GPT}"))
    for miss in (lambda: view.chat(user("c")), lambda: view.run(g)):
        with pytest.raises(CostLimitReached, match=r"\$0\.32 is spent, and max_cost is \$0\.30"):
            miss()
    limited.metrics().reset()
    with pytest.raises(CostLimitReached):
        list(view.stream(user("c")))
    assert view.chat(user("a")) == first and len(provider.seen) == 2


@pytest.mark.parametrize(("name", "model"), [("chat", GPT), ("messages", CLAUDE)])
def test_the_sdks_pass_the_error_on_and_do_not_retry(limited, provider, monkeypatch, name, model):
    api, lookups, lookup = Api(name, provider), [], Session._foreign_call
    client = limited.wrap(api.client(max_retries=3))
    first, _ = (api.ask(client, text, model=model) for text in "ab")
    monkeypatch.setattr(Session, "_foreign_call", lambda *a: lookups.append(1) or lookup(*a))

    async def ask():
        async with limited.wrap(api.client(is_async=True, max_retries=3)) as client:
            await api.astream(client, "c", model=model)

    for miss in (lambda: api.ask(client, "c", model=model), lambda: asyncio.run(ask())):
        with pytest.raises(CostLimitReached):
            miss()
    assert len(lookups) == len(provider.seen) == 2 and api.ask(client, "a", model=model) == first


def test_an_sdk_on_httpx_gets_the_error_from_its_response():
    client = Session(max_cost=0).wrap(httpx.Client(headers={"x-stainless-lang": "python"}))
    body = {"model": GPT, "messages": user("hi")}
    response = client.post("http://127.0.0.1:9/v1/chat/completions", json=body)
    assert response.headers["x-should-retry"] == "false"
    with pytest.raises(CostLimitReached):
        response.raise_for_status()


def test_calls_that_cannot_be_counted_are_warned_of_once_and_stop_too(limited, provider):
    client = limited.wrap(Api("chat", provider).client())

    def ask(model, text):
        client.chat.completions.create(model=model, messages=user(text), temperature=0)

    def go_on():
        client.responses.create(model=GPT, input="more", background=True)

    with pytest.warns(ContinuumWarning) as warned:  # noqa: PT031
        for text in "ab":
            ask("unheard-of", text)
            go_on()
    assert [str(warning.message).split(": ")[0] for warning in warned] == [
        "max_cost cannot hold for calls to 'openai:unheard-of'",
        "max_cost cannot hold for calls that pass through",
    ]
    for text in "ab":
        ask(GPT, text)
    with pytest.raises(CostLimitReached):
        go_on()
    assert len(provider.seen) == 6


@pytest.mark.parametrize("max_cost", [-1, float("nan"), "5", True])
def test_a_limit_is_a_sum_of_dollars_for_a_whole_session(max_cost):
    with pytest.raises(InvalidRequest, match="max_cost must be US dollars"):
        Session(max_cost=max_cost)
    with pytest.raises(InvalidRequest, match="max_cost is for a whole session"):
        Session("s", Echo().backends).chat(user("hi"), model=ECHO, max_cost=1)


@pytest.fixture
def shell(provider, monkeypatch, tmp_path):
    provider.rule = billing
    monkeypatch.chdir(tmp_path)
    variables = {"OPENAI_BASE_URL": provider.url, "OPENAI_API_KEY": KEY, "PYTHONPATH": str(ROOT)}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def test_run_fails_the_misses_past_the_limit(shell, tmp_path):
    log = write_log(tmp_path / "log", [{"messages": user(text)} for text in "abca"])
    ran = as_json("run", log, "--model", f"openai:{GPT}", "--max-cost", 0.3, code=1)
    assert ["error" in reply for reply in ran["replies"]] == [False, False, True, False]
    assert (ran["cost"], ran["cost_saved"], ran["cache_discount"]) == (0.32, 0.16, 0.24)
    assert "max_cost must be" in continuum("exec", "--max-cost", -1, "true", code=2).stderr


def test_the_server_refuses_misses_with_402(shell, provider, tmp_path):
    options = ["--upstream", provider.url, "--upstream", f"anthropic={provider.root}"]
    options += ["--store", tmp_path / "s.db", "--max-cost", 1, "--price", f"{GPT}=20,80"]
    chat, messages = Api("chat", provider), Api("messages", provider)
    with serve_command(*options, log=tmp_path / "log") as url:
        client = chat.client(base_url=url)
        first = chat.ask(client, model=GPT)
        with pytest.raises(openai.APIStatusError, match=r"402.*\$1\.60 is spent"):
            chat.ask(client, "other", model=GPT)
        with pytest.raises(anthropic.APIStatusError, match="402"):
            messages.ask(messages.client(base_url=url.removesuffix("/v1")), model=CLAUDE)
        assert chat.ask(client, model=GPT).choices == first.choices


AGENT = """
import os, subprocess, sys, httpx2

def ask(text):
    body = {"model": "gpt-4.1", "messages": [{"role": "user", "content": text}]}
    try:
        httpx2.post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json=body)
    except Exception as error:
        print(text, type(error).__name__)

ask(sys.argv[1])
if sys.argv[1] == "a":
    subprocess.run([sys.executable, __file__, "b"])
    ask("c")
    ask("a")
"""


def test_exec_limits_all_its_processes_together(shell, provider, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    options = ["--max-cost", "0.3", "--sampled", "same", "--price", "gtp-4=1,1"]
    command = [*COMMAND, "exec", *options, "--", COMMAND[0], "agent.py", "a"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout, len(provider.seen)) == ("c CostLimitReached\n", 2), done.stderr
    assert done.stderr.count(f"'gtp-4' matches no model; those seen are 'openai:{GPT}'") == 1
    last = done.stderr.splitlines()[-1]
    assert (
        " 100,000 tokens saved; $0.32 spent, $0.16 saved, $0.24 provider's cache discount;" in last
    )
    assert "called at agent.py:7 in ask" in continuum("explain").stdout
