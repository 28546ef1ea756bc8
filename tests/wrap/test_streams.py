"""A stream's bytes, however they are cut, are passed on and assembled alike."""

from itertools import accumulate, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from continuum.wire.chat import CHAT
from continuum.wire.sse import Events
from continuum.wrap.exchange import StreamReader

event = Events.encode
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
    stream, reader = b"".join(events), StreamReader(CHAT, hides_usage)
    chunks = filter(None, (stream[a:b] for a, b in pairwise([0, *sorted(ends | cuts), None])))
    passed = b"".join(map(reader.feed, chunks))
    assert events[-2] not in passed, "the end is held until the reply is stored"
    whole = reader.finished().reply.raw
    assert passed + reader.tail == stream.replace(events[-3], b"" if hides_usage else events[-3])
    assert (whole["choices"][0]["message"]["content"], whole["usage"]) == ("".join(texts), USAGE)


@pytest.mark.parametrize("bad", [event({"error": {"message": "no"}}), event("{")])
def test_each_event_goes_on_at_once_and_a_bad_one_spoils_the_reply(bad):
    reader, events = StreamReader(CHAT, False), [saying("a"), bad, saying("b"), *END]
    assert [reader.feed(one) for one in events] == events and not reader.is_whole


def test_a_spare_blank_line_is_passed_on_once():
    reader, events = StreamReader(CHAT, False), [saying("a"), END[0] + b"\n", END[-1]]
    assert b"".join(map(reader.feed, events)) + reader.tail == b"".join(events) and reader.is_whole


@given(st.sampled_from([b"\n", b"\r\n", b"\r"]), st.sets(st.integers(0, 80)))
def test_events_and_their_bytes_survive_any_chunking(newline, cuts):
    lines = [b": ping", b"", b"event: a", "data: é".encode(), b"data:2", b"", b"data: [DONE]"]
    stream, framing = newline.join(lines), Events()
    chunks = [stream[a:b] for a, b in pairwise([0, *sorted(cuts), 81])]
    events = [event for chunk in (*filter(None, chunks), b"") for event in framing.feed(chunk)]
    assert b"".join(raw for raw, _ in events) == stream
    assert [data for _, data in events] == ["", "é\n2", "[DONE]"]
