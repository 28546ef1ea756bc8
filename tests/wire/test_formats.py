"""What is particular to one API."""

import json

import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from continuum import CacheMiss
from continuum.wire import registry
from continuum.wire.eventstream import Frames, read_frame
from continuum.wire.ndjson import Lines
from tests.support import clients
from tests.support.providers import RICH, Provider, Turn
from tests.support.scripted_bedrock import Bedrock, frame
from tests.support.scripted_gemini import Gemini
from tests.support.serving import serving
from tests.support.sessions import user

GEMINI, CONVERSE = "/v1beta/models/m:generateContent", "/model/m/converse"
CONTENTS = {"contents": [{"parts": [{"text": "hi"}]}], "generationConfig": {"temperature": 0}}
MESSAGES = {"model": "m", "messages": user("hi"), "temperature": 0, "stream": False}
MESSAGES |= {"options": {"temperature": 0}, "inferenceConfig": {"temperature": 0}}


def test_a_chain_of_responses_replays_as_far_as_its_parents_did(session, provider):
    client = clients.Responses(provider.root, session=session).client

    def chain(*inputs):
        ids = [None]
        for text in inputs:
            ask = {"model": "m", "input": text, "temperature": 0, "previous_response_id": ids[-1]}
            ids.append(client.responses.create(**ask).id)
        return [int(id.removeprefix("resp_")) for id in ids[1:]]

    assert chain("a", "b", "c") == chain("a", "b", "c") == [1, 2, 3]
    assert chain("a", "B", "c") == [1, 4, 5]
    with session.step(cache="refresh"):
        assert chain("a") == [6]
    assert chain("a", "b", "c") == [6, 7, 8]
    with session.step(cache="only"):
        assert chain("a", "b", "c") == [6, 7, 8]
        with pytest.raises(CacheMiss):
            chain("a", "B")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (GEMINI, CONTENTS | {"cachedContent": "cachedContents/1"}),
        (GEMINI, CONTENTS | {"tools": [{"google_search": {}}]}),
        (GEMINI, CONTENTS | {"contents": {"parts": {"file_data": {"file_uri": "gs://b/f"}}}}),
        ("/v1beta/models/m:streamGenerateContent", CONTENTS),
        (CONVERSE, MESSAGES | {"toolConfig": {"tools": [{"systemTool": {"name": "search"}}]}}),
        (CONVERSE, {"messages": user([{"image": {"source": {"s3Location": {"uri": "s3://"}}}}])}),
        ("/model/arn:aws:bedrock:r:1:prompt%2FP/converse", MESSAGES),
        ("/api/generate", {"model": "m", "keep_alive": 0}),
        ("/api/chat", MESSAGES | {"messages": []}),
        ("/publishers/anthropic/models/count-tokens:rawPredict", MESSAGES),
    ],
)
def test_what_is_no_plain_question_goes_to_the_provider(session, provider, path, body):
    provider.rule = lambda seen: Turn(body=b"{}")
    with session.http_client() as client:
        assert client.post(provider.root + path, json=body).json() == {}
    assert session.metrics().total_lookups == 0
    with session.step(cache="only"), session.http_client() as client:
        if registry.find(httpx2.URL(path).path):
            with pytest.raises(CacheMiss, match="cannot be replayed"):
                client.post(provider.root + path, json=body)


def chat(reason):
    return {"choices": [{"message": {"content": "hi"}, "finish_reason": reason}]}


def converse(reason):
    usage = {"inputTokens": 1, "outputTokens": 1}
    return {"output": {"message": {"content": []}}, "stopReason": reason, "usage": usage}


def messages(reason):
    return {"content": [], "stop_reason": reason, "usage": {"input_tokens": 1, "output_tokens": 1}}


@pytest.mark.parametrize(
    ("path", "response", "good", "bad"),
    [
        ("/chat/completions", chat, "stop", (None, "aborted", "insufficient_system_resource")),
        ("/publishers/mistralai/models/m:rawPredict", chat, "model_length", ("error",)),
        ("/v1/messages", messages, "refusal", (None, "pause_turn")),
        ("/model/claude/invoke", messages, "max_tokens", (None, "pause_turn")),
        ("/model/deepseek/invoke", chat, "length", (None, "error")),
        (CONVERSE, converse, "max_tokens", ("malformed_tool_use",)),
        (
            GEMINI,
            lambda reason: {"candidates": [{"finishReason": reason}]},
            "MAX_TOKENS",
            (None, "OTHER", "MALFORMED_FUNCTION_CALL"),
        ),
        (
            "/api/chat",
            lambda reason: {"message": {}, "done": bool(reason), "done_reason": reason},
            "length",
            (None, "load"),
        ),
    ],
)
def test_only_a_finished_reply_is_stored(session, provider, path, response, good, bad):
    provider.script = [Turn(body=json.dumps(response(reason)).encode()) for reason in (*bad, good)]
    with session.http_client() as client:
        for reason in (*bad, good, good):
            made = client.post(provider.root + path, json=MESSAGES | CONTENTS)
            assert made.json() == response(reason)
    assert len(provider.seen) == len(bad) + 1


@pytest.mark.parametrize("is_incomplete", [False, True])
def test_a_compaction_replays_and_an_incomplete_block_is_not_stored(
    session, provider, is_incomplete
):
    begun = messages(None) | {"id": "msg", "role": "assistant", "model": "m", "type": "message"}
    piece = {"type": "compaction_delta", "content": "so far", "encrypted_content": "e"}
    events = [
        {"type": "message_start", "message": begun},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "compaction"}},
        {"type": "content_block_delta", "index": 0, "delta": piece},
        {"type": "content_block_stop", "index": 0, "incomplete": is_incomplete},
        {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, "usage": begun["usage"]},
        {"type": "message_stop"},
    ]
    body = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    provider.rule = lambda seen: Turn(
        body=body.encode(), headers={"content-type": "text/event-stream"}
    )
    route, made = clients.Messages(provider.root, session=session).client.beta.messages, []
    for _ in range(2):
        with route.stream(
            model="m", messages=user("hi"), max_tokens=9, extra_body={"seed": 1}
        ) as s:
            made.append(s.get_final_message().model_dump(exclude_none=True))
    assert (made[0], len(provider.seen)) == (made[1], 1 + is_incomplete)


def test_ollama_streams_by_default_and_ignores_a_temperature_outside_its_options():
    api, body = registry.find("/api/chat"), {"model": "m", "messages": user("hi")}

    def options(**more):
        return api.read_request("http://127.0.0.1/api/chat", [], body | more).options

    assert api.streams("", body) and not api.streams("", body | {"stream": False})
    assert options(temperature=0)["temperature"] is None
    assert options(keep_alive="1h") == options()


@pytest.mark.parametrize("path", [GEMINI, "/api/chat"])
def test_ids_that_a_client_makes_up_are_keyed_by_what_they_pair(path):
    def keyed(calls, results, given="x"):
        parts = [{"functionCall": {"id": id, "args": {"id": given}}} for id in calls]
        parts += [{"function_response": {"id": id}} for id in results]
        made = [{"id": id, "function": {"arguments": {"id": given}}} for id in calls]
        messages = [{"tool_calls": made}, *({"tool_call_id": id} for id in results)]
        body = {"contents": [{"parts": parts}]} if path == GEMINI else {"messages": messages}
        before, asked = json.dumps(body), registry.find(path).read_request(path, [], body)
        assert json.dumps(body) == before
        return asked

    assert keyed("ab", "ab") == keyed("yx", "yx")
    assert keyed("ab", "ba") != keyed("ab", "ab") != keyed("ab", "ab", given="y")


def test_a_null_model_is_stored_under_azures_deployment(session, provider):
    """As LangChain's client for Azure sends it."""

    def ask(deployment):
        url = f"{provider.root}/openai/deployments/{deployment}/chat/completions"
        return client.post(url, json=MESSAGES | {"model": None}).json()["id"]

    with session.http_client() as client:
        assert list(map(ask, "aab")) == ["chatcmpl-1", "chatcmpl-1", "chatcmpl-2"]


def test_a_gemini_stream_replays_chunk_for_chunk(session):
    """Its SDK's chats put each chunk in the history, and so in the next key."""
    with Provider(Gemini) as provider, session.http_client() as client:
        provider.script = [Turn(**RICH)]
        url = f"{provider.root}/v1beta/models/m:streamGenerateContent?alt=sse"
        texts = [client.post(url, json=CONTENTS).text for _ in range(2)]
    miss, hit = ([*map(json.loads, text.split("data: ")[1:])] for text in texts)
    assert (miss, len(miss), len(provider.seen)) == (hit, 8, 1)


@pytest.mark.parametrize("streams", [False, True])
def test_bedrocks_own_counts_come_with_a_hit(session, streams):
    request = {
        "modelId": "anthropic.claude",
        "body": json.dumps(MESSAGES | {"anthropic_version": 1}),
    }
    with Provider(Bedrock) as provider, serving(session, upstream=provider.root) as url:
        sdk = clients.Converse(url.removesuffix("/v1")).client
        forms = (sdk.invoke_model, sdk.invoke_model_with_response_stream)
        list(forms[streams](**request)["body"])
        whole, (*_, last) = forms[0](**request), forms[1](**request)["body"]
    metrics = json.loads(last["chunk"]["bytes"])["amazon-bedrock-invocationMetrics"]
    assert (metrics["inputTokenCount"], metrics["outputTokenCount"]) == (40, 5)
    assert whole["ResponseMetadata"]["HTTPHeaders"]["x-amzn-bedrock-input-token-count"] == "40"
    assert len(provider.seen) == 1


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.text(max_size=9), max_size=5), st.lists(st.integers(0, 400)), st.binary())
def test_frames_and_lines_survive_any_cutting_and_lose_no_byte(texts, cuts, trailer):
    for framing, encode, read in (
        (Frames(), lambda value: frame("chunk", value), lambda data: read_frame(data)[1]),
        (Lines(), lambda value: json.dumps(value).encode() + b"\n", json.loads),
    ):
        whole = b"".join(encode({"text": text}) for text in texts) + trailer
        ends = sorted({0, len(whole), *(cut for cut in cuts if cut < len(whole))})
        chunks = [*map(whole.__getitem__, map(slice, ends, ends[1:])), b""]
        events = [event for chunk in chunks for event in framing.feed(chunk)]
        assert b"".join(raw for raw, _ in events) == whole
        assert [read(data)["text"] for _, data in events[: len(texts)]] == texts


def test_a_damaged_frame_is_not_read():
    with pytest.raises(ValueError, match="damaged"):
        read_frame(frame("chunk", {"text": "a"}).replace(b'"a"', b'"b"'))
