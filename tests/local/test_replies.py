"""Sampling, stop strings, streaming, templates, and the parsing of a model's output."""

import json
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from continuum import Cancelled, ContinuumWarning, InvalidRequest, Session
from continuum.backends.local.chat.parsing import OutputParser
from continuum.backends.local.chat.template import ChatTemplate
from continuum.backends.local.chat.text import Detokenizer, StopStrings
from continuum.backends.local.engine.sampler import Sampler
from tests.support.models import CHATML, SMOL, byte_tokenizer
from tests.support.sessions import EXACT, cold, local_session, same_bits, tokens, user

LOGITS = np.log(np.float32([0.1, 0.4, 0.05, 0.3, 0.15]))
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ((1, 1, 0), [0.1, 0.4, 0.05, 0.3, 0.15]),
        ((0.5, 1, 0), np.array([1, 16, 0.25, 9, 2.25]) / 28.5),
        ((1, 1, 2), [0, 4 / 7, 0, 3 / 7, 0]),
        ((1, 0.8, 0), [0, 8 / 17, 0, 6 / 17, 3 / 17]),
    ],
)
def test_draws_follow_the_tempered_and_cut_distribution(settings, expected):
    sampler = Sampler(*settings, b"seed")
    counts = Counter(sampler.draw(LOGITS, position) for position in range(4000))
    assert [counts[token] / 4000 for token in range(5)] == pytest.approx(expected, abs=0.025)
    assert set(counts) == {token for token in range(5) if expected[token]}


def test_ties_go_to_the_lowest_id():
    logits = np.float32([0, 3, 3, 3])
    assert Sampler(0, 1, 0, b"").draw(logits, 0) == 1
    assert {Sampler(1, 1, 2, b"").draw(logits, position) for position in range(50)} == {1, 2}


def test_a_seed_repeats_a_sample_and_a_draw_changes_it(dense):
    def sample(**options):
        return tuple(cold(tokens(9), dense, temperature=1.5, **EXACT, **options).tokens)

    assert sample(seed=1) == sample(seed=1)
    assert len({sample(seed=1), sample(seed=2), sample(seed=1, draw=1), sample(), sample()}) == 5


def pieces_of(text, cuts):
    edges = [0, *sorted(cut % (len(text) + 1) for cut in cuts), len(text)]
    return [text[start:end] for start, end in pairwise(edges)]


cuts = st.lists(st.integers(0, 500), max_size=30)


BYTES = byte_tokenizer().backend_tokenizer


@given(st.text(max_size=30))
def test_text_comes_in_whole_characters(text):
    detokenizer, text = Detokenizer(BYTES, ()), text.replace("\ufffd", "")
    pieces = [detokenizer.push(token) for token in BYTES.encode(text).ids]
    assert list(filter(None, pieces)) == list(text)


@given(cuts)
def test_a_stop_string_is_found_across_pieces_and_never_shown(cuts):
    stops = StopStrings(["END", "\n\n"])
    assert "".join(map(stops.push, pieces_of("an EN\nand EEND then\n\n", cuts))) == "an EN\nand E"
    assert stops.has_stopped


CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "7", "days": 2}}\n</tool_call>'
XML = (
    "<tool_call>\n<function=weather>\n<parameter=city>\n7\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
)


@given(cuts)
@pytest.mark.parametrize(
    ("prompt", "output", "reasoning", "text", "num_calls"),
    [
        (
            "",
            f"<think>\nHm.\n\nSo.\n</think>\n\nI will look.\n{CALL}\n{CALL}\n",
            "Hm.\n\nSo.",
            "I will look.",
            2,
        ),
        ("<think>\n", f"Hm.\n</think>\n\n{XML}", "Hm.", "", 1),
        ("", '{"name": "weather", "parameters": {"city": "7", "days": 2}}', "", "", 1),
        ("", '{"name": "Paris"}', "", '{"name": "Paris"}', 0),
        ("", " a <tool_call>{oops</tool_call> <b> ", "", " a <tool_call>{oops</tool_call> <b> ", 0),
        ("", "<think>cut short <", "cut short <", "", 0),
    ],
)
def test_output_parses_the_same_wherever_it_is_cut(
    prompt, output, reasoning, text, num_calls, cuts
):
    parser = OutputParser(prompt, TOOLS)
    deltas = [delta for piece in pieces_of(output, cuts) for delta in parser.push(piece)]
    deltas += parser.push("", is_last=True)
    assert "".join(delta.text for delta in deltas) == parser.text == text
    assert "".join(delta.reasoning for delta in deltas) == parser.reasoning == reasoning
    arguments = [json.loads(call["function"]["arguments"]) for call in parser.tool_calls]
    assert arguments == [{"city": "7", "days": 2}] * num_calls
    assert (
        len({call["id"] for call in parser.tool_calls})
        == sum(len(d.tool_calls) for d in deltas)
        == num_calls
    )


def test_a_models_reasoning_and_calls_reach_the_reply_and_go_back_as_history(dense, monkeypatch):
    script = byte_tokenizer().encode(f"<think>Look it up.</think>{CALL}<|im_end|>")
    monkeypatch.setattr(Sampler, "draw", lambda self, logits, position: script[position])
    session = local_session()
    with pytest.warns(ContinuumWarning, match="rendered inline"):
        reply = session.chat(user("Rain?"), model=dense, tools=TOOLS)
    assert (reply.text, reply.reasoning, reply.finish_reason) == ("", "Look it up.", "tool_calls")
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0]["id"], "content": "No."}
    again = session.chat([*user("Rain?"), reply.message, result], model=dense, tools=TOOLS)
    assert again.step.prefix_hit_len == reply.step.total_tokens


HISTORY = [
    {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
    *user("Rain?"),
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
        ],
    },
    {"role": "tool", "tool_call_id": "1", "content": "Sleet."},
]
ONLY_TWO_ROLES = (
    "{% for m in messages if m.role in ('user', 'assistant') %}[{{ m.content + ']' }}{% endfor %}"
)


@pytest.mark.parametrize("source", [CHATML, ONLY_TWO_ROLES])
def test_what_a_template_ignores_is_rendered_inline_with_one_warning(source):
    template = ChatTemplate(byte_tokenizer(source), "m")
    with pytest.warns(ContinuumWarning, match="tool_calls, tools") as warned:
        first, second = (template.render(HISTORY, {"tools": TOOLS}) for _ in range(2))
    assert (first, len(warned)) == (second, 1)
    parts = ["Be brief.", json.dumps(TOOLS[0]), "Rain?", '"arguments": {"city": "Oslo"}', "Sleet."]
    assert [first.index(part) for part in parts] == sorted(first.index(part) for part in parts)


def test_a_template_that_knows_tools_is_left_to_render_them():
    source = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{{ m.tool_calls }}"
        "{% endfor %}{{ extra }}"
    )
    options = {"tools": TOOLS, "chat_template_kwargs": {"extra": "!"}}
    text = ChatTemplate(byte_tokenizer(source), "m").render(HISTORY, options)
    assert text.startswith(json.dumps(TOOLS)) and text.endswith("Sleet.!") and "<tool" not in text


def test_a_cancelled_stream_frees_its_pages_and_publishes_nothing_of_the_reply(model):
    session = local_session()
    stream = session.stream(user("Go on"), model=model, max_tokens=4000, ignore_eos=True)
    next(stream)
    stream.cancellation.request()
    with pytest.raises(Cancelled):
        list(stream)
    with pytest.raises(InvalidRequest, match="read to its end"):
        _ = stream.reply
    assert (session.cache().budget.num_leased, session.cache_stats()[0].entries) == (0, 2)
    warm = session.chat(user("Go on"), model=model, **EXACT)
    assert same_bits(warm, cold(user("Go on"), model, **EXACT))
    assert warm.step.prefix_hit_len == warm.step.total_tokens - 1


@pytest.mark.real
@pytest.mark.soak
def test_smollm2_streams_what_it_returns_and_stops_where_told():
    session, messages = local_session(), user("Repeat this exactly: café ☕ 你好, then stop.")
    stream = session.stream(messages, model=SMOL, max_tokens=30)
    pieces = [delta.text for delta in stream]
    assert (
        len(pieces) > 3
        and "".join(pieces) == stream.reply.text == cold(messages, SMOL, max_tokens=30).text
    )
    stop = stream.reply.text[6:10]
    stopped = session.chat(messages, model=SMOL, max_tokens=30, stop=stop)
    assert (stopped.text, stopped.finish_reason) == (stream.reply.text.partition(stop)[0], "stop")


def test_a_seed_of_minus_one_is_a_random_one_and_is_not_memoised(dense):
    with Session.open(":memory:", model=dense, temperature=5, max_tokens=12) as session:
        drawn = [session.generate(tokens(8), seed=seed, ignore_eos=True) for seed in (-1, -1, 7, 7)]
    assert [reply.step.memo_hit for reply in drawn] == [False, False, False, True]
    assert drawn[0].tokens != drawn[1].tokens


def test_more_logprobs_than_there_are_tokens_are_refused(dense):
    with pytest.raises(InvalidRequest, match="logprobs must be at most 261"):
        local_session().generate(tokens(8), model=dense, logprobs=10**9)
