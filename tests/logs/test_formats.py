"""Every format gives the counts of the same chat in OpenAI's form, or says what it left out."""

import base64
import gzip
import json

import pytest
import yaml

from continuum import Session
from continuum.reporting.logs import files, read_requests
from tests.support import log_formats as formats
from tests.support import sdks
from tests.support.commands import as_json, continuum
from tests.support.log_formats import CARRIED, ENDS, TURNS, WRITERS, Chat, chat_body, lines
from tests.support.providers import Provider, Turn
from tests.support.sessions import user


def counts(report):
    return [report[name] for name in ("requests", "total_tokens", "ideal_prefix_tokens")]


@pytest.mark.parametrize("name", WRITERS)
def test_one_conversation_counts_the_same_in_every_format(analyze, name):
    chat = CARRIED.get(name, Chat())
    found = analyze(WRITERS[name](chat))
    assert counts(found) == counts(analyze(WRITERS["chat"](chat)))
    assert found["requests"] == len(ENDS) and found["ideal_prefix_reuse"] > 0.5
    assert list(found["by_model"]) == ["" if name == "sharegpt" else formats.MODEL]


@pytest.mark.parametrize("name", ["messages", "chain in pairs", "litellm", "sharegpt", "otlp"])
def test_exact_counts_agree_too(analyze, dense, name):
    found, expected = (analyze(WRITERS[each](Chat()), "-m", dense) for each in (name, "chat"))
    assert counts(found) == counts(expected) and not found["estimated"]


def test_the_system_prompt_the_tools_and_each_call_are_counted(analyze):
    whole, no_tools, bare = (
        analyze(WRITERS["chat"](chat))["total_tokens"]
        for chat in (Chat(), Chat(tools=()), Chat("", ()))
    )
    no_calls = analyze(WRITERS["chat"](Chat()).replace('"tool_calls"', '"x"'))["total_tokens"]
    assert whole - no_tools > 4 * 15 and no_tools - bare > 4 * 40 and whole - no_calls > 3 * 15


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
def test_a_store_counts_the_same_with_its_hits(analyze, tmp_path, api):
    calls = tuple(("tide", arguments) for _, arguments in formats.CALLS)
    with Provider() as provider, Session.open(tmp_path / "a.db") as session:
        provider.script = [Turn(TURNS[end][1], calls=calls * (end == 1)) for end in ENDS]
        sdk = sdks.Api(api, provider)
        create = sdk.route(session.wrap(sdk.client())).create
        for _ in range(2):
            parent = {}
            for end in ENDS:
                if api == "responses":
                    body = formats.responses_body(Chat(), end, end - 1) | parent
                else:
                    body = (chat_body if api == "chat" else formats.anthropic_body)(Chat(), end)
                reply = create(**body | {"model": "m"}, extra_body={"temperature": 0})
                parent = {"previous_response_id": reply.id}
        assert len(provider.seen) == len(ENDS)
    found = as_json("analyze", tmp_path / "a.db")
    assert counts(found) == counts(analyze(WRITERS["chat"](Chat()) * 2))
    assert found["exact_repeats"] == len(ENDS)


@pytest.mark.parametrize("name", ["messages", "cassette", "console", "anthropic batch whole"])
def test_a_file_reads_the_same_however_it_was_saved(analyze, monkeypatch, name):
    expected = analyze(text := WRITERS[name](Chat()))
    monkeypatch.setattr(files, "_CHUNK_CHARS", 7)
    windows = ("\n" + text).replace("\n", "\r\n")
    for data in (windows.encode("utf-8-sig"), text.encode("utf-16"), gzip.compress(text.encode())):
        assert analyze(data) == expected


def test_a_whole_file_may_be_longer_than_an_entry(analyze, monkeypatch):
    expected = analyze(text := WRITERS["otlp"](Chat()))
    monkeypatch.setattr(files, "MAX_ENTRY_CHARS", len(text) // 2)
    assert analyze(text) == expected


def test_formats_may_be_joined(write):
    log = write("".join(WRITERS[name](Chat()) for name in ("codex", "claude code", "messages")))
    said = continuum("analyze", log).stdout
    assert said.startswith(f"{3 * len(ENDS)} requests")
    assert "Codex's transcripts, Claude Code's transcripts, Anthropic Messages" in said


@pytest.mark.parametrize(
    ("log", "named"),
    [
        ([{"custom_id": "a", "response": {"body": {}}}], "the output of an OpenAI batch"),
        ([{"custom_id": "a", "result": {}}], "the results of an Anthropic batch"),
        ([{"instruction": "Add", "input": "1, 2", "model": "m"}], "an Alpaca data set"),
        ([{"log": {"entries": []}}], "(HAR)"),
        ([{"type": "call", "payload": {"messages": []}}], "the fields ['type', 'payload']"),
        ([chat_body(Chat(), 1), {"question": "Why?"}], "line 2: found an object with the fields"),
        ("role,content\nuser,Hi\n", "CSV"),
        (b"PAR1\x15\x04\xff", "Parquet"),
    ],
)
def test_an_unknown_format_is_refused_by_name(refusal, log, named):
    assert named in (said := refusal(log)) and "ShareGPT" in said


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ([{"system": "s", "messages": [{"role": "user", "content": [{}]}]}], "'type' is missing"),
        ([{"conversations": [{"from": "narrator", "value": ""}]}], "from 'narrator'"),
        ([{"spanId": "1", "attributes": {"gen_ai.prompt.4.content": "Hi"}}], "COUNT_LIMIT"),
        ([{"spanId": "1", "attributes": {"gen_ai.request.model": "m"}}], "CAPTURE_MESSAGE_CONTENT"),
        ([{"call_type": "completion", "messages": user("redacted-by-litellm")}], "not logged: 1"),
        ('{"messages": [\n{"messages": []}\n{"messages": []}\n', "line 1: not valid JSON"),
        ('[\n{"messages":\n [1,, 2]}]', "line 3: not valid JSON at column 5"),
        (WRITERS["sharegpt"](Chat())[:-2], "the array does not end"),
        ("interactions:\n- request: [\n", "not valid YAML"),
        ("interactions:\n- request: !!python/name:os.getcwd ''\n", "not valid YAML"),
        ([{"model": "text-embedding-3-small", "input": "Hi"}], "such as embeddings: 1"),
        ([{"messages": user([{"type": "Text", "text": "Hi"}])}], "'Text' is no type"),
        ([{"model": "m", "input": "Hi", "tools": [{"type": "function "}]}], "is no type"),
        (WRITERS["cassette"](Chat()).replace("POST", "POST."), "'POST.' is not a valid"),
        ([{"type": "user", "sessionId": "s", "parentUuid": [1]}], "an id should be text"),
        ("", "holds no requests"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_broken_log_names_its_cause(refusal, log, cause):
    assert cause in refusal(log)


def test_what_a_cassette_leaves_out_is_counted(analyze):
    tape = formats.cassette("/v1/chat/completions", [(chat_body(Chat(), 1), "{}")] * 3)
    tape["interactions"][0]["response"]["status"]["code"] = 429
    tape["interactions"][1]["request"]["uri"] = "http://127.0.0.1/v1/embeddings"
    found = analyze(yaml.dump(tape))
    assert found["requests"] == 1 and found["notes"] == [
        "Left out, requests that failed: 1",
        "Left out, requests that ask for no text, such as embeddings: 1",
    ]


def test_a_chain_whose_parents_are_missing_says_so(analyze):
    (note,) = analyze(body for body, _ in formats.chain(Chat()))["notes"]
    assert "without the earlier turns" in note and note.endswith(": 3")


def test_a_chain_is_followed_through_litellms_own_ids(analyze):
    def payload(body, response):
        own = base64.b64encode(f"litellm:model_id:None;response_id:{response['id']}".encode())
        entry = {"call_type": "responses", "messages": body.pop("input"), "model_parameters": body}
        return entry | {"response": response | {"id": f"resp_{own.decode()}"}}

    found = analyze(payload(*pair) for pair in formats.chain(Chat()))
    assert counts(found) == counts(analyze(WRITERS["chat"](Chat())))


def texts(path):
    def text(content):
        return content if isinstance(content, str) else content[0]["text"]

    return [
        "".join(text(m["content"]) for m in messages) for messages, _ in read_requests(str(path))
    ]


def test_claude_codes_branches_and_compactions_are_followed(write):
    def entry(text, parent, **more):
        role = "assistant" if text.isupper() else "user"
        message = {"role": role, "content": text, **more}
        return {"type": role, "uuid": text, "parentUuid": parent, "message": message}

    log = [entry("a", None), entry("A", "a"), entry("b", "A"), entry("s", None), entry("S", "s")]
    log += [entry("B", "b"), entry("c", "A"), entry("X", "c", model="<synthetic>")]
    log += [{"type": "attachment", "uuid": "t", "parentUuid": "X"}, entry("C", "t")]
    log += [{"type": "system", "subtype": "compact_boundary", "uuid": "z", "parentUuid": None}]
    log += [entry("d", "z"), entry("D", "d"), *log[:2]]
    assert texts(write(log)) == ["a", "s", "aAb", "aAc", "d"]


def test_codexs_rollbacks_and_compactions_are_followed(write):
    def item(text):
        return formats.items("assistant" if text.isupper() else "user", text)[0]

    def said(text):
        return [{"type": "response_item", "payload": item(each)} for each in text]

    back = {"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": 1}}
    compacted = {"type": "compacted", "payload": {"replacement_history": [item("z")]}}
    log = [*said("aAbB"), back, *said("cC"), compacted, *said("dD")]
    assert texts(write(log)) == ["a", "aAb", "aAc", "zd"]
    oldest = [{"id": "s", "timestamp": formats.iso(0)}, {"record_type": "state"}, *map(item, "aA")]
    assert texts(write(oldest)) == ["a"]


def test_an_image_counts_the_same_in_each_form_and_another_ends_the_prefix(analyze):
    def asked(*parts):
        return {"messages": user([*parts, {"type": "text", "text": "What is it?"}])}

    data = "QUJD" * 9000
    theirs = {"type": "image", "source": {"type": "base64", "media_type": "a/b", "data": data}}
    ours = {"type": "image_url", "image_url": {"url": f"data:a/b;base64,{data}"}}
    same = analyze([asked(theirs), asked(ours)])
    other = analyze([asked(theirs), json.loads(json.dumps(asked(ours)).replace("QUJD", "QUJE"))])
    assert same["ideal_prefix_tokens"] == same["total_tokens"] // 2 - 1 > 1000
    assert other["ideal_prefix_tokens"] == 3


def test_run_takes_other_formats(dense, write):
    def replies(name):
        command = ("run", write(WRITERS[name](Chat())), "-m", dense, "-s", ":memory:")
        return as_json(*command, "--max-tokens", 2)["replies"]

    assert replies("messages") == replies("chain in turns") == replies("chat")


def test_logged_keyword_arguments_are_no_part_of_a_request(analyze):
    body = chat_body(Chat(), 1)
    log = lines(body | {"timestamp": formats.iso(n), "timeout": n, "api_key": "k"} for n in (1, 2))
    assert analyze(log)["exact_repeats"] == 1
