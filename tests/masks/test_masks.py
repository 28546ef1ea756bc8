"""What masks leave out of a key, and what a stored reply then says."""

import json
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from uuid import UUID

import pytest

from continuum import CacheMiss, Graph, InvalidRequest, MemoTable, Reason, Reply, Session
from continuum.masks import masks_of
from tests.support.providers import until
from tests.support.sessions import ECHO, EXACT, Echo, cold, local_session, same_bits, user

ALL = ["timestamps", "uuids", "temp_paths"]
A, B, C, D = (str(UUID(int=random.Random(n).getrandbits(128))) for n in range(4))


def opened(reply=None, mask=ALL, **options):
    echo = Echo(reply or (lambda request: request.messages[-1]["content"]))
    session = Session("test", echo.backends)
    session.set_memo_table(MemoTable())
    return session.using(model=ECHO, mask=mask, **options), echo


def again(first, second, says, mask=ALL):
    """The reply to the second prompt, after the first was answered so."""
    session, _ = opened(lambda request: says, mask)
    session.chat(user(first))
    return session.chat(user(second))


def memo_reason(reply):
    return next(lookup.reason for lookup in reply.step.lookups if lookup.tier == "memo")


def calling(arguments):
    function = {"name": "f", "arguments": arguments}
    return Reply(tool_calls=[{"id": "call_1", "type": "function", "function": function}])


@pytest.mark.parametrize(
    ("before", "value", "after"),
    [
        ("at ", "2026-03-01T09:15:02.123456+00:00", " sharp"),
        ("", "2026-03-01 09:15:02,123", " INFO"),
        ("Today is ", "2026-03-01", "."),
        ("Today is ", "Sunday, March 1, 2026", "."),
        ("on ", "1 March 2026 at 9:15 AM", "."),
        ("on ", "03/01/2026", "."),
        ("", "Sun Mar  1 09:15:02 2026", ""),
        ("", "Sun Mar  1 09:15:02 UTC 2026", ""),
        ("Date: ", "Sun, 01 Mar 2026 09:15:02 GMT", ""),
        ("", "09:15:02", " POST /orders"),
        ("log_", "20260301_091502", ".txt"),
        ("The time is ", "09:15", "."),
        ('{"created_at": ', "1772356502", "}"),
        ("t=", "1772356502.123456", ""),
        ("run_", A, "_b"),
        ("a\\n", A.upper(), ""),
        ("see ", "/tmp/tmpab_12cd", "/report.txt"),
        ("file://", "/tmp/tmp.Ab12Cd34Ef", ""),
        ("", "/tmp/pytest-of-me/pytest-12/popen-gw0", "/test_a0"),
        ("", "/var/folders/ab/c_d12/T/tmp1234", ".png"),
        ("", r"C:\Users\Me\AppData\Local\Temp\tmp1234", r"\a.txt"),
        ("", r"C:\\Users\\Me\\AppData\\Local\\Temp\\tmp1234", ""),
    ],
)
def test_a_built_in_mask_covers_the_value_and_no_word_beside_it(before, value, after):
    [span] = masks_of(ALL).spans(before + value + after)
    assert span[:2] == (len(before), len(before + value))


def test_what_only_resembles_noise_is_not_masked():
    text = "John 11:35, order 1772356502, v2026.1.5, 1999-2026, May 5, /home/tmp/a, x.org/tmp/b"
    assert masks_of(ALL).spans(text) == []


def test_the_model_gets_the_true_text_and_a_hit_quotes_the_new_values():
    session, echo = opened()
    prompts = [
        f"At 2026-03-0{n}T09:15:0{n}, {id} is in /tmp/tmp{n}x/a.txt"
        for n, id in enumerate((A, B), 1)
    ]
    first, second = (session.chat(user(prompt)) for prompt in prompts)
    assert [call.messages for call in echo.calls] == [user(prompts[0])]
    assert [first.text, second.text] == prompts and second.step.memo_hit
    assert first.step.masked == second.step.masked == dict.fromkeys(ALL, 1)
    assert "1 of uuids, 1 of temp_paths; 3 had changed, and the reply" in second.step.explain()
    assert session.chat(user(prompts[0])).text == prompts[0] and len(echo.calls) == 1


def test_a_changed_word_misses_and_explain_shows_it_and_not_the_noise():
    reply = again(f"{A} is open", f"{B} is shut", "ok")
    assert not reply.step.memo_hit
    assert "'⟨uuids 1⟩ is shut' was '⟨uuids 1⟩ is open'" in reply.step.explain()
    assert not again("/tmp/tmp1/a.txt", "/tmp/tmp2/b.txt", "ok").step.memo_hit


def test_two_values_never_look_like_one_and_may_change_places():
    assert not again(f"{A} {A}", f"{B} {C}", "same").step.memo_hit
    assert not again(f"{A} {B} {A}", f"{C} {D} {D}", "x").step.memo_hit
    assert again(f"{A} {B}", f"{B} {A}", f"pay {A}, not {B}").text == f"pay {B}, not {A}"


def test_text_that_looks_like_a_placeholder_is_only_text():
    assert not again(f"{A} {A}", f"{B} ⟨uuids 1⟩", "x").step.memo_hit
    assert not again(A, "⟨uuids 1⟩", "x").step.memo_hit
    assert again(A, B, f"⟨uuids 1⟩ {A}").text == f"⟨uuids 1⟩ {B}"


def test_a_value_within_a_longer_one_is_no_quote():
    mask = [re.compile(r"req-\d+(-b)?")]
    reply = again("req-1 req-12", "req-7 req-3", "req-12, req-1, req-123, req-1-b", mask)
    assert reply.text == "req-3, req-7, req-123, req-1-b"
    reply = again("id=12", "id=34", "12, 123, 3.12, a12, #12.", [r"id=(?P<value>\d+)"])
    assert reply.text == "34, 123, 3.12, a12, #34."


def test_the_usual_other_spellings_of_a_value_follow_it():
    said = "{} ({}) on {}, {}, at {}; again {}T12:00".format
    old = said(A.upper(), A[:8], "2026-03-01", "March 1, 2026", "09:15", "2026-03-01")
    reply = again(f"{A} 2026-03-01T09:15:02Z", f"{B} 2026-11-20T17:40:59Z", old)
    assert reply.text == said(
        B.upper(), B[:8], "2026-11-20", "November 20, 2026", "17:40", "2026-11-20"
    )


@pytest.mark.parametrize(
    ("first", "second", "says", "why"),
    [
        (A, B, f"copy {A} to {B}", "either of two"),
        (
            "2026-03-01 09:00:00 2026-03-01 23:59:59",
            "2026-03-01 10:00:00 2026-03-02 00:59:59",
            "on 2026-03-01",
            "either of two",
        ),
        (A, B, Reply(text=f"it is {A[:20]}", finish_reason="length"), "cut short"),
        (A, B, Reply(text=A, tokens=[1], logprobs=[{1: -0.5}]), "logprobs"),
        ("<12>", "<ab>", calling('{"n": 12}'), "do not fit"),
    ],
)
def test_a_reply_that_cannot_be_made_right_is_a_miss_with_its_reason(first, second, says, why):
    reply = again(first, second, says, [*ALL, r"<(?P<value>\w\w)>"])
    assert memo_reason(reply) is Reason.MASK_CONFLICT and why in reply.step.explain()


def test_token_ids_go_when_the_text_is_no_longer_theirs():
    assert again(A, B, Reply(text=A, tokens=[1])).tokens is None
    kept = again(A, B, Reply(text="ok", tokens=[1], logprobs=[{1: -0.5}]))
    assert (kept.step.memo_hit, kept.tokens, kept.logprobs) == (True, [1], [{1: -0.5}])


@pytest.mark.parametrize("as_ascii", [True, False])
def test_any_values_replay_through_arguments_and_through_the_history_that_quotes_them(as_ascii):
    def model(request):
        value = request.messages[0]["content"][1:-1]
        arguments = json.dumps({"a": f"x\n{value}", value: [value]}, ensure_ascii=as_ascii)
        return calling(arguments) if len(request.messages) == 1 else f"did {value}"

    session, echo = opened(model, [re.compile("(?<=<).+?(?=>)", re.DOTALL)])
    generator = random.Random(0)
    for _ in range(40):
        value = (
            "k" + "".join(generator.choices('ab1 "\\/\né☕⟨$', k=generator.randrange(1, 6))) + "k"
        )
        reply = session.chat(history := user(f"<{value}>"))
        arguments = json.loads(reply.tool_calls[0]["function"]["arguments"])
        assert arguments == {"a": f"x\n{value}", value: [value]}
        result = {"role": "tool", "tool_call_id": "call_1", "content": "done"}
        assert session.chat([*history, reply.message, result]).text == f"did {value}"
    assert len(echo.calls) == 2


def test_ids_of_calls_are_numbered_apart_and_a_reply_keeps_its_own():
    def history(value, first, second):
        calls = [calling("{}").tool_calls[0] | {"id": id} for id in (first, second)]
        results = [
            {"role": "tool", "tool_call_id": id, "content": "x"} for id in sorted((first, second))
        ]
        return [*user(value), {"role": "assistant", "tool_calls": calls}, *results]

    session, _ = opened(lambda request: calling('{"n": "1"}'), [r"\d+"])
    session.chat(history("1", "a1", "a2"))
    [call] = session.chat(history("7", "b3", "b4")).tool_calls
    assert (call["id"], call["function"]["arguments"]) == ("call_1", '{"n": "7"}')
    assert not session.chat(history("7", "b4", "b3")).step.memo_hit


def test_links_and_settings_are_never_masked():
    def image(id):
        return user([{"type": "image_url", "image_url": {"url": f"https://x.test/{id}.png"}}])

    session, echo = opened(lambda request: "ok", ttl=60)
    for id in (A, B):
        session.chat(image(id))
        session.chat(user("hi"), adapter=id)
    assert len(echo.calls) == 4


def test_a_pattern_that_matches_nothing_at_all_masks_only_what_it_covers():
    assert again("a 1 b", "a 22 b", "1!", [re.compile(r"\d*")]).text == "22!"
    reply = again("a", "b", "x", [re.compile("")])
    assert not reply.step.memo_hit and reply.step.masked is None


def test_patterns_keep_their_flags_and_any_order_gives_one_key():
    masks = [re.compile("job-[a-z]+", re.IGNORECASE), "uuids", re.compile("uuids")]
    session, _ = opened(mask=masks)
    session.chat(user(f"JOB-x {A}"))
    assert session.chat(user(f"Job-Y {B}"), mask=masks[::-1]).step.memo_hit


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (["uuid"], "no mask 'uuid'; give timestamps"),
        ("a(", "no regular expression"),
        ([re.compile(b"a")], "pattern of text"),
        (True, "list of names"),
    ],
)
def test_a_bad_mask_is_refused_when_the_session_is_opened(mask, message, tmp_path):
    with pytest.raises(InvalidRequest, match=message):
        Session.open(tmp_path / "a.db", mask=mask)
    assert not list(tmp_path.iterdir())


def test_turning_masks_on_loses_no_hit_and_turning_them_off_serves_no_masked_reply():
    session, echo = opened()
    plain = [session.chat(user(text), mask=()).step for text in ("hi", A)]
    masked = [session.chat(user(text)).step for text in ("hi", A)]
    assert [(s.key, s.memo_hit) for s in masked] == [(s.key, True) for s in plain]
    session.chat(user(f"x {A}"))
    assert not session.chat(user(f"x {B}"), mask=()).step.memo_hit and len(echo.calls) == 4


def test_accept_judges_the_reply_that_would_be_served():
    session, echo = opened()
    for id in (A, B):
        session.chat(user(id), accept=lambda reply, id=id: reply.text == id)
    assert len(echo.calls) == 1


def test_calls_in_flight_share_one_reply_and_each_gets_its_own_values(waiters):
    go = threading.Event()
    session, echo = opened(lambda request: go.wait(20) and request.messages[0]["content"])
    with ThreadPoolExecutor(4) as pool:
        replies = [pool.submit(session.chat, user(id)) for id in (A, B, C, D)]
        until(lambda: len(waiters) == 3)
        go.set()
    assert [reply.result().text for reply in replies] == [A, B, C, D] and len(echo.calls) == 1


def test_samples_stay_apart_and_replay_in_order_after_a_restart(tmp_path):
    echo, runs = Echo(), []
    for ids in ((A, B), (C, D)):
        options = {"backends": echo.backends, "sampled": "replay", "mask": ["uuids"]}
        with Session.open(tmp_path / "a.db", **options) as session:
            runs.append([session.chat(user(id), model=ECHO, temperature=1).text for id in ids])
    assert runs == [[f"{A} #1", f"{B} #2"], [f"{C} #1", f"{D} #2"]]


def test_a_graph_and_a_stream_have_the_new_values():
    g = Graph()
    first = g.llm("first", g.prompt("ask", "find {id}", id=g.input("id")), model=ECHO)
    g.output(g.llm("second", g.prompt("then", "{said}, then stop", said=first), model=ECHO))
    session, echo = opened()
    texts = [session.run(g, {"id": id})[0].text for id in (A, B)]
    assert texts == [f"find {id}, then stop" for id in (A, B)]
    assert "".join(delta.text for delta in session.stream(user(f"find {C}"))) == f"find {C}"
    assert len(echo.calls) == 2


def test_a_local_model_computes_the_true_prompt_once(dense):
    session = local_session()
    session.set_memo_table(MemoTable())
    first, second = (session.chat(user(id), model=dense, mask=ALL, **EXACT) for id in (A, B))
    assert same_bits(first, cold(user(A), dense, **EXACT))
    assert second.step.memo_hit and same_bits(first, second)


def test_explain_and_a_failed_replay_name_just_the_masks_that_were_missing():
    session, _ = opened(mask=["temp_paths"])
    prompt = "{} since 2020-01-01, now {} in /tmp/{}".format
    first = session.chat(user(prompt(A, "09:15:02", "a")))
    with pytest.raises(CacheMiss, match=r"mask=\['uuids'\]"):
        session.chat(user(prompt(B, "09:15:02", "b")), cache="only")
    explained = session.chat(user(prompt(B, "09:15:03", "b"))).step.explain()
    assert (
        f"(--mask timestamps,uuids) would have made it a hit on step {first.step.id}" in explained
    )
    assert "--mask" not in session.chat(user(prompt(C, "09:15:04", "c") + "!")).step.explain()


def test_no_mask_is_named_for_samples_that_it_would_not_have_served():
    session, _ = opened(mask=(), temperature=1)
    session._runtime.sampled = "replay"
    assert "--mask" not in [session.chat(user(id)) for id in (A, B)][1].step.explain()
