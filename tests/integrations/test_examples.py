"""The examples of the ways in, run as they are, against a scripted provider."""

import re
import runpy
import sys

import pytest
from starlette.testclient import TestClient

from tests.support.providers import KEY, Turn
from tests.support.serving import serving
from tests.support.sessions import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run(provider, tmp_path, monkeypatch, capsys):
    """Runs an example in an empty folder, and gives the lines that it printed."""
    monkeypatch.chdir(tmp_path)
    for name, url in (("OPENAI", provider.url), ("ANTHROPIC", provider.root)):
        monkeypatch.setenv(f"{name}_BASE_URL", url)
        monkeypatch.setenv(f"{name}_API_KEY", KEY)

    def example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    yield example
    if dspy := sys.modules.get("dspy"):
        dspy.configure(lm=None)


@pytest.mark.parametrize(
    ("command", "script", "num_calls"),
    [
        (["wrap_openai"], [], 2),
        (["wrap_anthropic"], [], 3),
        (["remote_fan_out", ROOT / "LICENSE"], [], 3),
        (["langgraph_agent"], [Turn(calls=(("weather", {"city": "Bergen"}),))], 2),
        (["dspy_program"], [Turn("<answer>Lima</answer>")], 1),
    ],
    ids=["openai", "anthropic", "fan-out", "langgraph", "dspy"],
)
def test_a_second_run_says_the_same_and_makes_no_call(run, provider, command, script, num_calls):
    provider.script = list(script)
    first, second = (
        [re.fullmatch(r"\[(\w+)\] (?:.* saved: )?(.+)", line).groups() for line in run(*command)]
        for _ in range(2)
    )
    assert [tier for tier, _ in first] == ["backend"] * num_calls
    assert second == [("memo", text) for _, text in first]
    assert len(provider.seen) == num_calls


def test_the_servers_client_sees_each_tier(run, session, dense):
    with serving(session, models={"smol": dense}) as url:
        printed = "\n".join(run("server_client", url))
    assert re.findall(r"\[(\w+)\] \d+ tokens saved", printed) == ["backend", "prefix_kv", "memo"]


def test_the_services_tenants_share_no_reply(run, monkeypatch):
    monkeypatch.setenv("TENANT_TOKENS", '{"t1": "north", "t2": "south"}')
    with TestClient(runpy.run_path(str(EXAMPLES / "tenant_service.py"))["app"]) as client:
        answers = [
            client.post("/ask", content="hi", headers={"authorization": f"Bearer {token}"}).json()
            for token in ("t1", "t2", "t1", "t3")
        ]
    assert answers == [
        {"answer": "reply 1", "served_by": "backend"},
        {"answer": "reply 2", "served_by": "backend"},
        {"answer": "reply 1", "served_by": "memo"},
        {"error": "unknown token"},
    ]
