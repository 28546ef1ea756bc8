"""Pure tools' keys, the values that can be kept, and resuming by run_id."""

import array
import dataclasses
import datetime
import enum
import functools
import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pydantic
import pytest

from continuum import ContinuumWarning, Graph, MemoTable, NodeError, Reply, Session, StoreError
from continuum.graph import values
from continuum.graph.fingerprints import fingerprint
from tests.support.sessions import ECHO, ROOT, Echo, python

RATES = {"vat": 2}


@pytest.fixture
def run_pure():
    session = Session()
    session.set_memo_table(MemoTable())

    def run(function, *arguments, pure=True):
        g = Graph()
        g.output(g.tool("calc", function, *arguments, pure=pure))
        return session.run(g)[0]

    return run


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return self.factor * x


def with_vat(x):
    return RATES["vat"] * x


def test_a_pure_tools_key_covers_its_code_and_all_that_it_reads(run_pure, monkeypatch):
    def times(n):
        return lambda x: x * n

    tools = [
        lambda x: x * 2,
        lambda x: x * x,
        times(4),
        times(5),
        lambda x, n=6: x * n,
        lambda x, n=7: x * n,
    ]
    tools += [Scale(8), Scale(9).__call__, functools.partial(pow, 2), functools.partial(pow, 4)]
    assert [run_pure(tool, 3) for tool in tools] == [6, 9, 12, 15, 18, 21, 24, 27, 8, 64]
    assert run_pure(lambda x: with_vat(x), 3) == 6
    monkeypatch.setitem(RATES, "vat", 10)
    assert run_pure(lambda x: with_vat(x), 3) == 30


def test_a_pure_tools_key_covers_the_types_of_its_arguments(run_pure):
    pairs = [np.frombuffer(b"\xff", kind) for kind in "Bb"] + [
        array.array(kind, b"\xff") for kind in "Bb"
    ]
    pairs += [memoryview(b"\xff").cast(kind) for kind in "Bb"]
    assert [run_pure(lambda data: int(data[0]), data) for data in pairs] == [255, -1] * 3
    alike = [1, 1.0, True, "1", b"1", [1], (1,), {1}, {1: 1}, {"1": 1}]
    assert [run_pure(repr, value) for value in alike] == list(map(repr, alike))


@pytest.mark.parametrize(("pure", "num_calls"), [(True, 1), (False, 2)])
def test_only_a_pure_tool_is_memoised_and_each_caller_gets_a_copy(run_pure, pure, num_calls):
    calls = []

    def listed(x):
        calls.append(x)
        return [x]

    run_pure(listed, 3, pure=pure).append("edited")
    assert (run_pure(listed, 3, pure=pure), len(calls)) == ([3], num_calls)


def test_a_tool_that_hides_state_is_run_every_time_with_a_warning(run_pure):
    lock = threading.Lock()
    with pytest.warns(ContinuumWarning, match="not memoised: a lock"):
        assert [run_pure(lambda: lock.acquire(blocking=False)) for _ in range(2)] == [True, False]


def test_a_key_is_the_same_in_a_process_with_another_hash_seed(monkeypatch):
    code = """
        from continuum.graph.fingerprints import fingerprint
        words = {"a", "b", "c", "d"}
        print(fingerprint(lambda x: x in {"e", "f", "g"} or x in words).hex())
    """
    keys = set()
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        keys.add(python(code))
    assert len(keys) == 1


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass(frozen=True)
class Order:
    items: tuple
    colour: Colour


class Point(NamedTuple):
    x: int


class Invoice(pydantic.BaseModel):
    order: Order


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 10**30, float("inf"), "\ud800", b"\0", ["dict"], (1, {2}), {3: "x", "3": ()}],
        [
            Path("a"),
            datetime.datetime(2026, 1, 2, 3, tzinfo=datetime.UTC),
            datetime.date(2026, 1, 2),
        ],
        [Invoice(order=Order((Point(1),), Colour.RED)), Reply("text", tool_calls=[{"id": "1"}])],
        [np.arange(6, dtype=np.int8).reshape(2, 3), np.float32(1.5)],
    ],
)
def test_a_value_comes_back_with_its_types(value):
    again = values.load(values.dump(value))
    assert (repr(again), fingerprint(again)) == (repr(value), fingerprint(value))


def test_reading_a_value_builds_no_class_but_a_record():
    with pytest.raises(values.Unstorable):
        values.load(b'["object", "subprocess:Popen", ["dict", ["args", "true"]]]')


def test_a_rerun_after_a_failure_redoes_only_what_had_not_finished():
    echo, sent, g = Echo(), [], Graph()
    draft = g.llm("draft", g.input("topic"), model=ECHO, temperature=1)
    receipt = g.tool(
        "send", lambda outbox, reply: outbox.append(reply.text) or len(outbox), sent, draft
    )
    g.output(draft, g.tool("file", lambda n, divisor: n / divisor, receipt, g.input("divisor")))
    session = Session("test", echo.backends)

    with pytest.raises(NodeError, match="node 'file': ZeroDivisionError") as failure:
        session.run(g, {"topic": "tea", "divisor": 0}, run_id="r")
    draft, filed = session.run(g, {"topic": "tea", "divisor": 2}, run_id="r")
    assert (
        failure.value.partial["send"] == 1
        and draft.step.id == failure.value.partial["draft"].step.id
    )
    assert (draft.text, filed, sent) == ("tea #1", 0.5, ["tea #1"])

    session.run(g, {"topic": "rum", "divisor": 2}, run_id="r")
    session.run(g, {"topic": "tea", "divisor": 2}, run_id="another")
    session.using(namespace="other").run(g, {"topic": "tea", "divisor": 2}, run_id="r")
    assert sent == ["tea #1", "rum #2", "tea #3", "tea #4"]


def test_a_rerun_after_a_crash_repeats_no_side_effect(tmp_path):
    code = """if True:
        import os, sys
        from continuum import Graph, Session

        def pay(n):
            if n == int(sys.argv[2]):
                os._exit(9)
            print("paid", n, flush=True)
            return n + 1

        g = Graph()
        turn, is_done = lambda n: g.tool("pay", pay, n), lambda n: n == 4
        g.output(g.loop("all", turn, 0, until=is_done, max_iterations=9))
        print(Session.open(sys.argv[1]).run(g, run_id="payroll"))
    """
    crashed = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "a.db", "2"],
        capture_output=True,
        text=True,
        cwd=ROOT,
    )
    assert (crashed.returncode, crashed.stdout) == (9, "paid 0\npaid 1\n")
    assert python(code, tmp_path / "a.db", -1) == "paid 2\npaid 3\n[4]\n"


def test_a_side_effect_whose_value_cannot_be_kept_is_still_not_repeated():
    made, g, session = [], Graph(), Session()
    g.output(g.tool("connect", lambda: made.append(1) or object()))
    with pytest.warns(ContinuumWarning, match="not journalled"):
        session.run(g, run_id="r")
    with pytest.raises(StoreError, match=r"node 'connect'.*already finished"):
        session.run(g, run_id="r")
    assert (session.run(g, {"connect": "given"}, run_id="r"), made) == (["given"], [1])


def test_classes_of_one_name_differ_by_their_fields():
    def record(**fields):
        return pydantic.create_model("Record", __module__=__name__, **fields)

    def typed(**fields):
        return type("Record", (), {"__annotations__": fields})

    classes = [
        *(record(a=int), record(b=int), record(a=str), record(a=(int, 1)), record(a=(int, 2))),
        record(a=(int, pydantic.Field(gt=0))),
        *(record(a=record(b=int)), record(a=record(b=str))),
        *(typed(a=int), typed(a=str), typed(b=int)),
    ]
    assert len(set(map(fingerprint, classes))) == len(classes)
    assert fingerprint(record(a=int)) == fingerprint(classes[0])
