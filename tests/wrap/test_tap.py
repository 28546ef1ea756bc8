"""A stream's bytes, however they are cut, are passed on and assembled alike."""

from itertools import accumulate, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from continuum.wire.chat import CHAT
from continuum.wire.dialect import event
from continuum.wrap.tap import MAX_UNREAD_CHUNKS, Tap

USAGE = {"prompt_tokens": 5, "completion_tokens": 2}
END = [
    event({"choices": [{"delta": {}, "finish_reason": "stop"}]}),
    event({"choices": [], "usage": USAGE}),
    event("[DONE]"),
]


def saying(text):
    return event({"choices": [{"index": 0, "delta": {"content": text}}]})


@given(
    st.lists(st.sampled_from(["a", "é\n\n", "[DONE]", '"prompt_tokens"']), min_size=1, max_size=50),
    st.sets(st.integers(1, 4000), max_size=5),
    st.sets(st.integers(0, 52), max_size=5),
    st.sampled_from([b"\n", b"\r\n"]),
    st.booleans(),
)
def test_any_cutting_gives_the_same_bytes_and_reply(texts, cuts, joined, newline, hides_usage):
    events = [one.replace(b"\n", newline) for one in (*map(saying, texts), *END, b": bye\n\n")]
    ends = {end for number, end in enumerate(accumulate(map(len, events))) if number not in joined}
    stream, tap = b"".join(events), Tap(CHAT, hides_usage)
    chunks = filter(None, (stream[a:b] for a, b in pairwise([0, *sorted(ends | cuts), None])))
    passed = b"".join(map(tap.feed, (*chunks, b"")))
    assert events[-2] not in passed, "the end is held until the reply is stored"
    assert passed + tap.take_tail() == stream.replace(
        events[-3], b"" if hides_usage else events[-3]
    )
    assert tap.is_whole and tap.take_tail() == b""
    assert tap.assembler.response["choices"][0]["message"]["content"] == "".join(texts)
    assert tap.assembler.response["usage"] == USAGE


def test_each_event_goes_on_at_once_and_few_are_left_to_read_at_the_end():
    tap, count = Tap(CHAT, False), 5 * MAX_UNREAD_CHUNKS + 1
    assert [tap.feed(saying("a")) for _ in range(count)] == [saying("a")] * count
    assert len(tap.assembler._choices[0]["message"]["content"]) >= count - MAX_UNREAD_CHUNKS


@pytest.mark.parametrize("bad", [event({"error": {"message": "no"}}), event("{")])
def test_a_bad_event_that_went_by_unread_still_spoils_the_reply(bad):
    tap, events = Tap(CHAT, False), [saying("a"), bad, saying("b"), *END]
    assert [tap.feed(one) for one in events] == events and not tap.is_whole


def test_a_spare_blank_line_is_passed_on_once():
    tap, events = Tap(CHAT, False), [saying("a"), END[0] + b"\n", END[-1]]
    assert b"".join(map(tap.feed, events)) + tap.take_tail() == b"".join(events) and tap.is_whole
