import hashlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from continuum import Graph, InvalidRequest, Request, Session
from continuum.backends import AnthropicBackend
from continuum.backends.anthropic.translate import translate
from continuum.prompt_cache.breakpoints import Breakpoints
from continuum.prompt_cache.layouts import Layout
from tests.support.providers import RICH, WEATHER, Turn
from tests.support.sessions import registry, user

MODEL = "anthropic:m"
DOCUMENT = "".join(f"Clause {n}: the tenant keeps the garden in order.\n" for n in range(100))


def sent(messages=None, model="m", **options):
    return translate(Request(model, messages or user("hi"), {"temperature": 0, **options}))


def blocks(body):
    turns = [block for turn in body["messages"] for block in turn["content"]]
    return [*body.get("tools", ()), *body.get("system", ()), *turns]


def marked_prefixes(body):
    """As the provider files them: by the blocks up to each mark, whatever marks those have."""
    state, size, found = hashlib.sha256(), 0, {}
    for block in blocks(body):
        state.update(json.dumps({**block, "cache_control": None}, sort_keys=True).encode())
        size += len(block.get("text", ""))
        if "cache_control" in block:
            found[state.hexdigest()] = size
    return found


def chars_read(provider):
    """For each request, the longest of its marked prefixes that an earlier one wrote."""
    written, read = set(), []
    for seen in provider.seen:
        own = marked_prefixes(seen.body)
        assert len(own) <= 4
        read.append(max((size for key, size in own.items() if key in written), default=0))
        written |= own.keys()
    return read


def test_a_tool_turn_goes_back_with_its_signed_thinking(session, provider):
    provider.script = [Turn(**RICH)]
    history = [{"role": "system", "content": "Be brief."}, *user("Oslo or Lima?")]
    reply = session.chat(history, model=MODEL, tools=[WEATHER])
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": "rain"} for c in reply.tool_calls
    ]
    session.chat([*history, reply.message, *results], model=MODEL, tools=[WEATHER])
    body = provider.seen[1].body
    assert body["system"] == [{"type": "text", "text": "Be brief."}]
    assert body["tools"][0]["input_schema"] == WEATHER["function"]["parameters"]
    assert [turn["role"] for turn in body["messages"]] == ["user", "assistant", "user"]
    assert body["messages"][1]["content"] == reply.raw["content"]
    assert [b["tool_use_id"] for b in body["messages"][2]["content"]] == ["toolu_1_0", "toolu_1_1"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"max_tokens": 4096, "temperature": 0}),
        ({"max_completion_tokens": 9, "stop": "\n"}, {"max_tokens": 9, "stop_sequences": ["\n"]}),
        ({"model": "claude-opus-4-7"}, {"temperature": None}),
        ({"model": "claude-sonnet-5"}, {"temperature": None}),
        ({"model": "claude-haiku-4-5-20251001"}, {"temperature": 0}),
        (
            {"reasoning_effort": "high"},
            {
                "thinking": {"type": "adaptive"},
                "output_config": {"effort": "high"},
                "temperature": None,
            },
        ),
        ({"thinking": {"type": "enabled", "budget_tokens": 5000}}, {"max_tokens": 9096}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"a": 1}}}},
            {"output_config": {"format": {"type": "json_schema", "schema": {"a": 1}}}},
        ),
        (
            {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False},
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
        ),
        (
            {"tool_choice": {"type": "function", "function": {"name": "weather"}}},
            {"tool_choice": {"type": "tool", "name": "weather"}},
        ),
    ],
)
def test_options_are_given_anthropics_names(options, expected):
    body = sent(**options)
    assert {name: body.get(name) for name in expected} == expected


def test_an_inline_image_becomes_an_image_block():
    body = sent(user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]))
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    assert blocks(body) == [{"type": "image", "source": source}]


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"n": 2}, "'n'"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tool_choice": "sometimes"}, "tool_choice"),
        ({"messages": [{"role": "tool", "content": "rain"}]}, r"messages\[0\].*tool_call_id"),
    ],
)
def test_what_has_no_equal_is_refused_by_name(options, name):
    with pytest.raises(InvalidRequest, match=name):
        sent(**options)


def test_a_graph_marks_its_shared_document_from_the_first_request(session, provider):
    graph = Graph()
    doc = graph.input("doc")
    for topic in ("risks", "owners", "dates"):
        prompt = graph.prompt(f"{topic}_prompt", "{doc}\nList the {topic}.", doc=doc, topic=topic)
        graph.output(graph.llm(topic, prompt, model=MODEL))
    session.run(graph, {"doc": DOCUMENT})
    assert chars_read(provider) == [0, len(DOCUMENT) + 1, len(DOCUMENT) + 1]
    texts = {"".join(block["text"] for block in blocks(seen.body)) for seen in provider.seen}
    assert texts == {f"{DOCUMENT}\nList the {topic}." for topic in ("risks", "owners", "dates")}


def test_a_prefix_is_marked_once_it_has_come_twice(session, provider):
    for question in ("Who?", "When?", "Why?", "How?"):
        session.chat(user(DOCUMENT + question), model=MODEL)
    assert not marked_prefixes(provider.seen[0].body)
    assert chars_read(provider) == [0, 0, len(DOCUMENT), len(DOCUMENT)]


def test_each_turn_of_a_conversation_reads_the_turn_before(session, provider):
    history, sizes = [{"role": "system", "content": DOCUMENT}], []
    for turn in range(8):
        history += user(f"Question {turn}: " + "and so on " * 80)
        sizes.append(sum(len(message["content"]) for message in history))
        history.append(session.chat(history, model=MODEL, tools=[WEATHER]).message)
    assert chars_read(provider) == [0, *sizes[:-1]]


def test_nothing_is_marked_for_the_baseline_or_over_the_callers_own_marks(session, provider):
    own = [{"type": "text", "text": DOCUMENT, "cache_control": {"type": "ephemeral", "ttl": "1h"}}]
    for question in ("Who?", "When?"):
        session.chat(user(DOCUMENT + question), model=MODEL, tools=[WEATHER], cache="off")
        assert b"cache_control" not in provider.seen[-1].content
        session.chat(
            [{"role": "system", "content": own}, *user(question)], model=MODEL, tools=[WEATHER]
        )
        assert provider.seen[-1].content.count(b"cache_control") == 1


def test_text_is_left_whole_if_asked(provider):
    session = Session("s", registry(anthropic=AnthropicBackend(provider.root, split_text=False)))
    for question in ("Who?", "When?"):
        session.chat(user(DOCUMENT + question), model=MODEL)
    assert blocks(provider.seen[1].body) == [{"type": "text", "text": DOCUMENT + "When?"}]


PIECES = st.lists(st.sampled_from(["a" * 1100, "b" * 700 + "\n", "\n", " \n", "?"]), max_size=9)
TEXTS = PIECES.map(lambda pieces: "x" + "".join(pieces))


@given(st.lists(st.lists(TEXTS, min_size=1, max_size=3), min_size=2, max_size=8))
def test_marks_keep_the_text_and_the_providers_limits(conversations):
    breakpoints, roles = Breakpoints(splits_text=True), ("user", "assistant", "user")
    conversations = [texts[: len(texts) - 1 | 1] for texts in conversations]  # a user's turn last
    bodies = [
        sent([{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)])
        for texts in conversations
    ]
    for index, (body, texts) in enumerate(zip(bodies, conversations, strict=True)):
        breakpoints.place(Layout(), body, b"", bodies[index + 1 :], goes_on=len(texts) > 1)
        assert ["".join(b["text"] for b in turn["content"]) for turn in body["messages"]] == texts
        assert all(block["text"].strip() for block in blocks(body))
        assert len(marked_prefixes(body)) <= 4
