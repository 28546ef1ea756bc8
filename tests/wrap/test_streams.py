"""A stream's bytes, however they are cut, are passed on and assembled alike."""

import asyncio
import json
from itertools import accumulate, pairwise

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from continuum.wire import registry
from continuum.wire.chat import CHAT
from continuum.wire.sse import Events
from continuum.wrap.exchange import StreamReader
from tests.support import providers, scripted_bedrock, scripted_gemini
from tests.support.sessions import user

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
    whole = reader.response()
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


@pytest.mark.parametrize(
    ("path", "write", "frame", "num_held"),
    [
        ("/chat/completions", providers.chat, event, 3),
        ("/v1/messages", providers.messages, event, 2),
        ("/m:generateContent", scripted_gemini.generate, event, 2),
        ("/model/m/converse", scripted_bedrock.converse, None, 2),
        ("/model/anthropic.m/invoke", scripted_bedrock.invoke, None, 2),
    ],
)
def test_a_stream_is_held_from_its_reason_to_end_and_no_sooner(path, write, frame, num_held):
    asked = {"anthropic_version": "1", "stream_options": {"include_usage": True}}
    _, events = write(providers.Turn("text"), 1, asked)
    events = [frame(one) if frame else scripted_bedrock.frame(*one) for one in events]
    reader = StreamReader(registry.find(path), False)
    assert [reader.feed(one) for one in events] == events[:-num_held] + [b""] * num_held
    reply = registry.find(path).read_reply(reader.response())
    assert (reply.text, reader.tail) == ("text", b"".join(events[-num_held:]))


def test_one_choice_that_ends_holds_up_no_other():
    second = event({"choices": [{"index": 1, "delta": {"content": "b"}}]})
    reader, events = StreamReader(CHAT, False), [saying("a"), second, END[0], second]
    assert [reader.feed(one) for one in events] == events


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("breaks", [False, True])
def test_a_caller_may_hang_up_at_the_reason_to_end(session, is_async, breaks):
    """As LiteLLM does. A stream that breaks off after it still gives the caller all that came."""

    class Stream(httpx.SyncByteStream, httpx.AsyncByteStream):
        def __iter__(self):
            yield from (saying("a"), END[0])
            if breaks:
                raise httpx.ReadError("reset")
            yield from END[1:]

        async def __aiter__(self):
            for one in self:
                yield one

    headers = {"content-type": "text/event-stream"}
    transport = httpx.MockTransport(lambda _: httpx.Response(200, headers=headers, stream=Stream()))
    call = {"method": "POST", "url": "http://127.0.0.1:1/chat/completions"}
    call["json"] = {"model": "m", "messages": user("hi"), "temperature": 0, "stream": True}

    async def read():
        client = session.wrap(httpx.AsyncClient(transport=transport))
        async with client.stream(**call) as response:
            return await anext(line async for line in response.aiter_lines() if "finish" in line)

    if is_async:
        last = asyncio.run(read())
    else:
        with session.wrap(httpx.Client(transport=transport)).stream(**call) as response:
            last = next(line for line in response.iter_lines() if "finish" in line)
    assert json.loads(last.removeprefix("data:"))["choices"][0]["finish_reason"] == "stop"
    assert session.memo_table().size() == (0 if breaks else 1)
