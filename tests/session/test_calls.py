"""The memo tier and our call options, on a backend whose calls are counted."""

import asyncio
import dataclasses
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from continuum import (
    Backend,
    BackendError,
    CacheMiss,
    ContinuumWarning,
    InvalidRequest,
    KVCacheIndex,
    MemoTable,
    Rejected,
    Reply,
    ReuseMetrics,
    ReusePolicy,
    Session,
)
from continuum.calls import Delta
from tests.support.sessions import ECHO, Echo, python, registry, user

HI = user("Hi there")
CALLS = [
    {"id": str(n), "type": "function", "function": {"name": "f", "arguments": "{}"}} for n in (1, 2)
]


@pytest.fixture
def echo():
    return Echo()


@pytest.fixture
def opened(tmp_path):
    sessions = []

    def open_session(echo, **settings):
        sessions.append(
            Session.open(tmp_path / "a.db", backends=echo.backends, model=ECHO, **settings)
        )
        return sessions[-1]

    yield open_session
    for session in sessions:
        session.close()


@pytest.fixture
def session(opened, echo):
    return opened(echo)


def tool(description="", order="ab"):
    schema = {"type": "object", "properties": dict.fromkeys(order, True)}
    return {
        "type": "function",
        "function": {"name": "f", "description": description, "parameters": schema},
    }


def test_all_that_can_change_the_result_is_in_the_key(session, echo):
    variants = [
        {},
        {"reasoning_effort": "low"},
        {"reasoning_effort": "high"},
        {"vendor": {"x": 1}},
        {"vendor": {"x": 2}},
    ]
    variants += [
        {"tools": [tool()]},
        {"tools": [tool("new")]},
        {"tools": [tool(order="ba")]},
        {"model": "fn:other"},
        {"draw": 0},
    ]

    def ask_all():
        replies = [session.chat(HI, **options) for options in variants]
        return [
            *replies,
            session.chat([{"role": "system", "content": "Be kind."}, *HI]),
            session.generate("Hi there"),
        ]

    first, second = ask_all(), ask_all()
    assert len(echo.calls) == len({reply.text for reply in first}) == 12
    assert first == second and all(reply.step.memo_hit for reply in second)


def test_spelling_and_our_own_options_are_not_in_the_key(session):
    first = session.chat(HI, top_p=1, vendor={"a": 1, "b": 2})
    again = session.chat(
        [{"content": "Hi there", "role": "user"}],
        vendor={"b": 2, "a": 1},
        top_p=1.0,
        temperature=0.0,
        seed=None,
        name="x",
        ttl=9,
    )
    assert (again, again.step.memo_hit, again.step.node_name) == (first, True, "x")


def test_each_spelling_of_a_message_hits_and_the_backend_gets_the_callers_own(session, echo):
    def part(text):
        return {"type": "text", "text": text}

    def history(question, **answer):
        return [*user(question), {"role": "assistant", "tool_calls": CALLS, **answer}, *HI]

    first = session.chat(history([part("Why?")], content=None, refusal=None))
    assert echo.calls[0].messages == history([part("Why?")], content=None, refusal=None)
    for same in (history("Why?"), history("Why?", content=""), history("Why?", content=[])):
        assert session.chat(same).text == first.text
    assert len(echo.calls) == 1
    for other in ([part("Wh"), part("y?")], [part("Why?") | {"cache_control": {}}]):
        assert not session.chat(history(other)).step.hit


def test_a_reply_outlives_its_process_whatever_the_hash_seed(tmp_path, monkeypatch):
    code = """
        import sys
        from continuum import Session
        from tests.support.sessions import ECHO, Echo, user
        with Session.open(sys.argv[1], backends=Echo(lambda _: sys.argv[2]).backends) as session:
            shuffled = dict.fromkeys(set("abcdef"), 1)
            reply = session.chat(user("Hi"), model=ECHO, stop=None, **shuffled)
        print(reply.text, reply.step.served_by)
    """
    printed = []
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        printed.append(python(code, tmp_path / "a.db", seed))
    assert printed == ["1 backend\n", "1 memo\n"]


def test_namespaces_share_nothing_and_a_view_does_not_change(session):
    view = session.using(namespace="a")
    session.set_cache_namespace("b")
    replies = [each.chat(HI) for each in (view, session, view, session.using(namespace="b"))]
    assert [reply.text[-2:] for reply in replies] == ["#1", "#2", "#1", "#2"]
    assert view.metrics() is session.metrics() and view.cache_namespace() == "a"
    with pytest.raises(InvalidRequest, match="view cannot be changed"):
        view.set_cache_namespace("b")


def test_one_entry_serves_plain_streamed_and_async_callers_a_copy_each(opened):
    echo = Echo(lambda _: Reply("text", "thought", CALLS, finish_reason="tool_calls"))
    session = opened(echo)

    async def read():
        stream = session.astream(HI)
        return [delta async for delta in stream], stream.reply, await session.achat(HI)

    first = session.stream(HI)
    deltas = list(first)
    original = dataclasses.replace(first.reply, tool_calls=json.loads(json.dumps(CALLS)))
    first.reply.tool_calls[0]["id"] = "edited"
    assert asyncio.run(read()) == (deltas, original, original)
    assert (session.chat(HI), len(echo.calls), len(deltas)) == (original, 1, 4)
    assert original.message == {
        "role": "assistant",
        "content": "text",
        "reasoning_content": "thought",
        "tool_calls": CALLS,
    }


@pytest.mark.parametrize(
    ("mode", "replies"),
    [
        ("use", "111"),
        ("reply", "111"),
        ("only", "111"),
        ("refresh", "122"),
        ("state", "121"),
        ("off", "121"),
    ],
)
def test_cache_modes(session, mode, replies):
    assert (
        "".join(session.chat(HI, cache=cache).text[-1] for cache in ("use", mode, "use")) == replies
    )


def test_a_cache_miss_shows_how_the_nearest_request_differs(session):
    session.chat(user("Something else entirely"))
    session.chat(user("It is 09:15. Say hello."))
    with pytest.raises(
        CacheMiss, match=r"messages\[0\].content differs at character 10.*09:16.*09:15"
    ):
        session.chat(user("It is 09:16. Say hello."), cache="only")


def test_a_ttl_runs_from_the_writing_and_a_read_does_not_extend_it(opened, echo):
    now = [1000.0]
    session, texts = opened(echo, clock=lambda: now[0]), []
    for now[0], ttl in ((1000.0, 10), (1009.0, 100), (1010.0, None), (1015.0, 4), (9999.0, None)):
        texts.append(session.chat(HI, ttl=ttl).text[-1])
    assert "".join(texts) == "11234"


def test_what_accept_refuses_is_not_stored_and_not_served(session, echo):
    for accept in (lambda reply: False, lambda reply: 1 / 0):
        with pytest.raises(Rejected) as refusal:
            session.chat(HI, accept=accept)
    assert (refusal.value.reply.text[-2:], session.memo_table().size()) == ("#2", 0)
    session.chat(HI)
    assert session.chat(HI, accept=lambda reply: "#3" not in reply.text).text[-2:] == "#4"
    assert session.chat(HI).text[-2:] == "#4"


class Breaking(Backend):
    calls = 0

    def identify(self, model, facts, offline):
        return "1"

    def submit(self, request, context):
        self.calls += 1
        yield from (Delta("a"), Delta("b"))
        raise BackendError("cut off")


def test_a_broken_or_abandoned_stream_stores_nothing(opened, echo):
    echo.backends.register("breaking", backend := Breaking())
    session = opened(echo)
    for _ in range(2):
        with pytest.raises(BackendError, match="cut off"):
            list(session.stream(HI, model="breaking:m"))
    with session.stream(HI) as stream:
        next(stream)
    assert (backend.calls, session.memo_table().size(), session.run_count()) == (2, 0, 0)


def test_a_stream_that_nobody_reads_does_not_block_its_own_request(session, monkeypatch):
    monkeypatch.setattr("continuum.tiers.inflight.STALLED_SECONDS", 0.01)
    stream = session.stream(HI)
    next(stream)
    assert session.chat(HI).text == "Hi there #2"


def test_sampled_calls_are_fresh_unless_seeded_drawn_or_replayed(opened, echo):
    def five(session, **options):
        return [session.chat(HI, temperature=1, **options).text for _ in range(5)]

    fresh = opened(echo)
    assert [len(set(five(fresh, **options))) for options in ({}, {"seed": 1}, {"draw": 1})] == [
        5,
        1,
        1,
    ]
    recorded = five(opened(echo, sampled="replay"))
    assert (five(opened(echo, sampled="replay")), len(set(recorded)), len(echo.calls)) == (
        recorded,
        5,
        12,
    )


def test_a_failed_replayed_sample_gives_its_number_back(opened, echo):
    session = opened(echo, sampled="replay", temperature=1)
    with pytest.raises(Rejected):
        session.chat(HI, accept=lambda reply: False)
    assert session.chat(HI) == opened(echo, sampled="replay", temperature=1).chat(HI)


def test_sixteen_identical_calls_make_one_though_the_first_caller_cancels(opened):
    entered, go_on = threading.Event(), threading.Event()
    echo = Echo(lambda _: entered.set() or (go_on.wait(20) and "done"))
    session = opened(echo)

    async def stampede():
        first = asyncio.create_task(session.achat(HI))
        await asyncio.to_thread(entered.wait)
        rest = asyncio.gather(*(session.achat(HI) for _ in range(15)))
        await asyncio.sleep(0.1)
        first.cancel()
        go_on.set()
        return await rest

    assert [(r.text, r.step.served_by) for r in asyncio.run(stampede())] == [("done", "memo")] * 15
    assert len(echo.calls) == 1


def test_when_the_call_in_flight_fails_one_other_takes_over(opened):
    echo = Echo(lambda _: "done" if len(echo.calls) > 1 else 1 / 0)
    session = opened(echo)
    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(session.chat, HI) for _ in range(8)]
    assert (
        sorted(type(f.exception() or f.result()).__name__ for f in futures)
        == ["BackendError"] + ["Reply"] * 7
    )
    assert len(echo.calls) == 2


def test_metrics_add_up_and_reset(session):
    assert (session.metrics().hit_rate(), session.metrics().token_reduction_ratio()) == (0.0, 0.0)
    for text in ("one two three", "one two three", "four", "one two three"):
        step = session.chat(user(text)).step
    metrics = session.metrics()
    assert (metrics.total_lookups, metrics.total_hits, metrics.run_count) == (4, 2, 4)
    assert (
        metrics.total_tokens_saved,
        metrics.total_tokens_processed,
        metrics.token_reduction_ratio(),
    ) == (6, 4, 0.6)
    assert (metrics.hit_rate("memo"), metrics.hit_rate("prefix_kv"), metrics.steps[-1]) == (
        0.5,
        0.0,
        step,
    )
    assert (step.tokens_sent, step.cache_hit, step.hit) == (0, False, True)
    assert [(s.tier, s.entries) for s in session.cache_stats()] == [
        ("prefix_kv", 0),
        ("gdn_state", 0),
        ("memo", 2),
        ("layer_kv", 0),
    ]
    session.reset_metrics()
    assert (metrics.steps, metrics.total_lookups, session.run_count()) == ([], 0, 0)


def test_metrics_keep_the_newest_steps_and_count_all(session):
    metrics = ReuseMetrics(max_steps=2)
    for step in (steps := [session.chat(user(str(n))).step for n in range(5)]):
        metrics.record(step)
    assert (metrics.steps, metrics.total_lookups) == (steps[3:], 5)


def test_a_plain_session_skips_the_memo_until_one_is_attached(echo):
    session = Session("plain", echo.backends)
    assert [session.chat(HI, model=ECHO).text[-1] for _ in range(2)] == ["1", "2"]
    session.set_memo_table(MemoTable(max_entries=1))
    assert [session.chat(user(text), model=ECHO).text for text in "aaba"] == [
        "a #3",
        "a #3",
        "b #4",
        "a #5",
    ]


def test_policies():
    policies = (ReusePolicy.always(), ReusePolicy.never(), ReusePolicy.threshold(8))
    assert [[p.should_attempt([], n) for n in (7, 8)] for p in policies] == [
        [True, True],
        [False, False],
        [False, True],
    ]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda s: s.chat("Hi"), "messages: should be a valid list"),
        (lambda s: s.chat([]), "messages"),
        (lambda s: s.chat(["Hi"]), r"messages\[0\]: should be an object"),
        (lambda s: s.chat([{"role": "robot", "content": ""}]), r"messages\[0\].role"),
        (lambda s: s.chat(user(7)), r"messages\[0\].content"),
        (lambda s: s.chat(user("\ud800")), "cannot be written as JSON"),
        (lambda s: s.chat(HI, temperature=float("nan")), "temperature must be a finite"),
        (lambda s: s.chat(HI, vendor=object()), "vendor cannot be written"),
        (lambda s: s.chat(HI, cache="yes"), "cache must be one of"),
        (lambda s: s.chat(HI, ttl=-1), "ttl"),
        (lambda s: s.chat(HI, model="gpt"), "backend:name"),
        (lambda s: s.chat(HI, model="nowhere:m"), "unknown backend 'nowhere'; there are: .*fn, hf"),
        (lambda s: s.forget(), "exactly one"),
        (lambda s: s.metrics().hit_rate("disk"), "tier must be"),
        (lambda s: KVCacheIndex(memory="lots"), "memory must be.*'lots'"),
        (lambda s: KVCacheIndex(memory=0), "memory must be"),
        (lambda s: Session("s", max_cache_entries=-1), "max_entries"),
        (lambda s: Session.open(":memory:", disk="-1GB"), "disk must be"),
        (lambda s: registry(fn=len), "FunctionBackend"),
    ],
)
def test_bad_input_names_its_cause_and_the_session_goes_on(session, call, cause):
    with pytest.raises(InvalidRequest, match=cause):
        call(session)
    assert session.chat(HI).text == "Hi there #1"


def test_a_closed_session_says_so(session):
    session.close()
    with pytest.raises(InvalidRequest, match="closed"):
        session.chat(HI)


@pytest.mark.parametrize(
    "thought",
    [{"reasoning": "Hm"}, {"usage": {"completion_tokens_details": {"reasoning_tokens": 9}}}],
)
def test_a_reply_that_is_all_thought_warns_when_made_and_when_replayed(thought):
    echo = Echo(lambda request: Reply(request.options["text"], finish_reason="length", **thought))
    with Session.open(":memory:", backends=echo.backends, model=ECHO) as session:
        for is_hit in (False, True):
            with pytest.warns(ContinuumWarning, match="thinking.*raise max_tokens"):
                assert session.chat(user("Hi"), text="").step.memo_hit is is_hit
        assert session.chat(user("Hi"), text="Cut sh").text == "Cut sh"


def test_cache_stats_print_as_a_table_and_stay_a_list():
    with Session.open(":memory:", backends=Echo().backends) as session:
        session.chat(user("Hi"), model=ECHO)
        stats = session.cache_stats()
    assert isinstance(stats, list) and "CacheTierStats" not in str(stats)
    assert str(stats).splitlines()[3].split()[:3] == ["memo", "1", "entries,"]
