import asyncio
import threading

import pytest

from continuum import (
    CacheMiss,
    ContinuumWarning,
    Graph,
    InvalidRequest,
    MemoTable,
    NodeError,
    Session,
)
from tests.support.sessions import ECHO, Echo, user


@pytest.fixture
def echo():
    return Echo(lambda request: f"<{request.messages[-1]['content']}>")


@pytest.fixture
def session(echo):
    session = Session("test", echo.backends)
    session.set_memo_table(MemoTable())
    return session


def texts(values):
    return [texts(v) if isinstance(v, list) else getattr(v, "text", v) for v in values]


def chain():
    g = Graph()
    first = g.llm("first", g.prompt("p", "{{{name}}} {n:.1f}", name=g.input("x"), n=2), model=ECHO)
    length = g.tool("length", lambda reply: len(reply.text), first)
    g.output(
        first, g.llm("second", [*user("Hi"), first, *user(length)], model=ECHO, system="Be kind.")
    )
    return g


def test_values_flow_through_prompts_tools_and_messages(session, echo):
    assert texts(session.run(chain(), {"x": "{n}"})) == ["<{{n}} 2.0>", "<11>"]
    assert [m["content"] for m in echo.calls[1].messages] == ["Be kind.", "Hi", "<{{n}} 2.0>", "11"]
    again = session.run(chain(), {"x": "{n}"})
    assert texts(again) == ["<{{n}} 2.0>", "<11>"]
    assert ([r.step.served_by for r in again], len(echo.calls), session.run_count()) == (
        ["memo"] * 2,
        2,
        2,
    )


def test_a_given_value_replaces_its_node_and_all_that_only_it_needed(session, echo):
    g = chain()
    assert texts(session.run(g, {g.nodes["p"]: "given", "length": 0})) == ["<given>", "<0>"]
    assert len(echo.calls) == 2


def test_a_map_builds_nodes_for_each_item_and_leaves_the_graph_unchanged(session):
    g = Graph()

    def row(word):
        return g.map("cell", lambda g, n: g.llm("say", word * n, model=ECHO), [1, 2])

    g.output(g.map("row", row, g.tool("split", str.split, g.input("text"))))
    [rows] = session.run(g, {"text": "a b", "row[1]/cell[0]/say": "given"})
    assert texts(rows) == [["<a>", "<aa>"], ["given", "<bb>"]]
    assert (rows[1][1].step.node_name, list(g.nodes)) == (
        "row[1]/cell[1]/say",
        ["text", "split", "row"],
    )


def test_a_map_can_collect_its_items_errors(session):
    g = Graph()
    g.output(g.map("m", lambda n: g.tool("invert", lambda: 1 / n), [2, 0, 4], on_error="collect"))
    [[half, error, quarter]] = session.run(g)
    assert (half, quarter, error.node) == (0.5, 0.25, "m[1]/invert")
    assert isinstance(error.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(("flag", "expected"), [(True, "<yes>"), (False, "<no>")])
def test_a_branch_runs_one_side(session, echo, flag, expected):
    g = Graph()
    g.output(
        g.branch(
            "b",
            g.input("flag"),
            g.llm("y", "yes", model=ECHO),
            lambda: g.llm("n", "no", model=ECHO),
        )
    )
    assert (texts(session.run(g, {"flag": flag})), len(echo.calls)) == ([expected], 1)


def conversation(max_iterations):
    g = Graph()

    def turn(history):
        reply = g.llm("reply", history, model=ECHO)
        return g.tool("append", lambda r: [*history, r.message, *user(f"{r}?")], reply)

    g.output(
        g.loop(
            "talk", turn, user("Hi"), until=lambda h: len(h) == 11, max_iterations=max_iterations
        )
    )
    return g


def test_a_five_turn_loop_run_again_makes_no_call(session, echo):
    first, second = session.run(conversation(5)), session.run(conversation(5))
    assert first == second and first[0][-1]["content"] == "<<<<<Hi>?>?>?>?>?"
    assert len(echo.calls) == 5


def test_a_loop_past_its_bound_fails_and_keeps_its_steps(session, echo):
    with pytest.raises(NodeError, match=r"'talk'.*max_iterations=3") as failure:
        session.run(conversation(3))
    assert failure.value.partial["talk[2]/reply"].text == "<<<Hi>?>?>"
    session.run(conversation(5))
    assert (len(echo.calls), session.run_count()) == (5, 1)


def test_tools_run_side_by_side(session):
    g, all_here = Graph(), threading.Barrier(4, timeout=20)
    g.output(g.map("m", lambda n: g.tool("meet", all_here.wait), range(4)))
    assert sorted(session.run(g)[0]) == [0, 1, 2, 3]


def test_an_async_tool_runs_on_the_callers_loop(session):
    async def which_loop():
        return asyncio.get_running_loop()

    async def main():
        return await session.arun(g) == [asyncio.get_running_loop()]

    g = Graph()
    g.output(g.tool("loop", which_loop))
    assert asyncio.run(main()) and session.run(g)[0].is_closed()


def test_a_long_chain_needs_no_deep_stack(session):
    g = Graph()
    node = g.input("n")
    for step in range(3000):
        node = g.prompt(f"p{step}", "{n}", n=node)
    g.output(node)
    assert session.run(g, {"n": 1}) == ["1"]


@pytest.mark.parametrize("options", [{"seed": 1}, {"draw": 0}])
def test_five_votes_are_five_draws_and_a_rerun_replays_each(options):
    echo, g = Echo(), Graph()
    g.output(
        g.map("votes", lambda _: g.llm("vote", "?", model=ECHO, temperature=1, **options), range(5))
    )
    session = Session("test", echo.backends)
    session.set_memo_table(MemoTable())
    assert texts(session.run(g)) == texts(session.run(g))
    assert len({request.draw for request in echo.calls}) == len(echo.calls) == 5


def test_a_nodes_own_error_keeps_its_type(session):
    g = Graph()
    g.output(g.llm("ask", g.tool("t", str, 1), model=ECHO, cache="only"))
    with pytest.raises(CacheMiss, match="node 'ask'") as failure:
        session.run(g)
    assert (failure.value.node, failure.value.partial) == ("ask", {"t": "1"})


def with_cycle(g):
    items = g.map("items", lambda _: g.tool("use", len, total), [1])
    total = g.tool("total", sum, items)
    g.output(total)


@pytest.mark.parametrize(
    ("build", "inputs", "cause"),
    [
        (with_cycle, {}, r"cycle: total -> items -> items\[0\]/use -> total"),
        (lambda g: g.output(g.llm("a", "hi", model=ECHO), g.input("x")), {}, "missing input 'x'"),
        (lambda g: g.output(g.input("x")), {"x": 1, "y": 2}, "unknown input 'y'"),
        (
            lambda g: g.output(g.map("m", lambda n: g.tool("t", int), [1])),
            {"m[0]/u": 2},
            r"unknown input 'm\[0\]/u'",
        ),
        (lambda g: g.output(g.tool("t", str, Graph().input("x"))), {}, "another graph"),
        (lambda g: g.input("x"), {}, "no outputs"),
        (lambda g: (g.input("x"), g.input("x")), {}, "already has a node named 'x'"),
        (lambda g: g.prompt("p", "{a} {b}", a=1), {}, "slot 'b'"),
        (lambda g: g.prompt("p", '{"json": 1}'), {}, "for braces"),
        (lambda g: g.prompt("p", "{a.__class__}", a=1), {}, "no slot name"),
        (lambda g: f"{g.input('x')}", {}, "as a slot"),
        (lambda g: g.output(g.map("m", str, "text")), {}, "must be a list"),
        (
            lambda g: g.output(g.llm("a", "hi", model="nowhere:m")),
            {},
            "node 'a'.*unknown backend 'nowhere'",
        ),
        (
            lambda g: g.output(g.llm("a", [{"content": "hi"}], model=ECHO)),
            {},
            r"messages\[0\].role",
        ),
    ],
)
def test_a_bad_graph_is_refused_with_its_cause(session, echo, build, inputs, cause):
    def attempt():
        build(g := Graph())
        session.run(g, inputs)

    with pytest.raises(InvalidRequest, match=cause):
        attempt()
    assert not echo.calls
    assert session.chat(user("still"), model=ECHO).text == "<still>"


def test_calls_reach_the_backend_in_the_graphs_order_without_holding_tools_back(session, echo):
    g, tool_has_run = Graph(), threading.Event()
    session.chat(user("0"), model=ECHO)
    # A predicate on a hit runs before its call has taken a place in line.
    g.output(g.llm("slow", "0", model=ECHO, accept=lambda _: tool_has_run.wait(20)))
    g.output(
        *(g.llm(f"n{n}", str(n), model=ECHO) for n in range(1, 6)), g.tool("t", tool_has_run.set)
    )
    *replies, _ = session.run(g)
    assert replies[0].step.memo_hit
    assert [step.node_name for step in session.metrics().steps[1:]] == [
        "slow",
        "n1",
        "n2",
        "n3",
        "n4",
        "n5",
    ]


def decide(text, **options):
    g = Graph()
    g.output(g.branch("route", g.llm("ask", "Spam?", model=ECHO), "then", "otherwise", **options))
    return Session("s", Echo(lambda _: text).backends).run(g)[0]


@pytest.mark.parametrize(("text", "side"), [("Yes.", "then"), ("No.", "otherwise")])
def test_a_branch_goes_by_its_predicate(text, side):
    assert decide(text, predicate=lambda reply: reply.text.startswith("Yes")) == side


@pytest.mark.parametrize(
    ("text", "side"), [("No.", "then"), ("", "otherwise"), ("\n", "otherwise")]
)
def test_a_branch_on_a_bare_reply_warns_and_takes_an_empty_one_for_false(text, side):
    with pytest.warns(ContinuumWarning, match="predicate=lambda reply"):
        assert decide(text) == side


def test_the_truth_of_a_node_warns_and_shows_the_right_way():
    with pytest.warns(ContinuumWarning, match=r"always true.*g\.branch\(.*predicate="):
        assert Graph().input("flag")
