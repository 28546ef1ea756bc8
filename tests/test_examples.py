"""The examples of graphs on local models, and the README's, run as written."""

import datetime
import re
import runpy
import sys

import pytest

from continuum import Session
from tests.support.commands import as_json
from tests.support.sessions import ROOT

pytestmark = pytest.mark.real


@pytest.fixture
def example(capsys, monkeypatch, tmp_path):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run


def test_quickstart(example):
    assert "prefix_kv: hit" in example("quickstart")
    assert example("quickstart").count("served by memo") == 2


def test_map_reduce(example):
    tiers = re.findall(r"^summaries\[\d\]/summary +(\w+)", example("map_reduce"), re.MULTILINE)
    assert tiers == ["backend", "prefix_kv", "prefix_kv", "memo", "memo", "prefix_kv"]


@pytest.mark.filterwarnings("ignore:the chat template")
def test_agent_loop(example):
    first, again = example("agent_loop").split("the same run_id again")
    assert "count_stock('nuts')" in first and "tool:" not in again
    assert "45" in first and re.findall("answer: .*", first) == re.findall("answer: .*", again)


def test_hybrid(example):
    printed = example("hybrid", "./no-such-folder")
    assert "a small seeded one" in printed
    assert (printed.count("gdn_state: "), printed.count("same bits as cold: True")) == (2, 3)


def test_retrieval_agent(example, dense, monkeypatch):
    trim = Session.trim  # the seeded model has a token for each byte
    monkeypatch.setattr(Session, "trim", lambda *given, max_tokens: trim(*given, max_tokens=1500))
    first = example("retrieval_agent", dense)
    totals = [*map(int, re.findall(r"^long .* of +(\d+) tokens", first, re.MULTILINE))]
    assert "memo " not in first and totals != sorted(totals)
    monkeypatch.setattr(datetime, "datetime", Tomorrow)
    assert (
        re.findall(r"^\w+ +(\w+) +\d+ of", example("retrieval_agent", dense), re.M) == ["memo"] * 9
    )


class Tomorrow(datetime.datetime):
    @classmethod
    def now(cls, zone=None):
        return super().now(zone) + datetime.timedelta(days=1)


def test_the_readmes_first_program(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    program = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    exec(program, {})
    assert "prefix_kv: hit" in capsys.readouterr().out


def check_demo(printed):
    phases = printed["phases"]
    cold, warm, similar, restarted, third = (
        [step["tier"] for step in phase["steps"]] for phase in phases
    )
    assert sorted(cold) == ["backend"] + ["prefix_kv"] * 3  # whichever is ready first computes
    assert warm == restarted == ["memo"] * 4
    assert (similar, third) == (["prefix_kv"] * 3 + ["semantic"], ["prefix_kv"] * 3 + ["memo"])
    assert [step["text"] for step in phases[0]["steps"]] == [
        step["text"] for step in phases[3]["steps"]
    ]


def test_the_demo():
    check_demo(as_json("demo", "--quantize", "q8_0"))
