"""A model's calls and reasoning are read, and forced, in the format that its template shows."""

import json
import random
import re
import warnings
from functools import cache
from pathlib import Path

import jsonschema
import pytest
from pydantic import BaseModel, Field

from continuum import ContinuumWarning
from continuum.backends.local.chat.parsing import OutputParser
from continuum.backends.local.engine.sampler import Sampler
from tests.local.test_grammar import Home, Tree, Word, record
from tests.support.models import CHATML
from tests.support.sessions import local_session
from tests.support.shapes import SHAPES, calls, template
from tests.support.templates import (
    BARE,
    RICH,
    SIMPLE,
    TOOLS,
    USER,
    Model,
    calls_of,
    message_of,
    tokenizer_for,
)

ONE_CALL_ONLY = {"bare json", "channels"}
PEER = sorted(Path(__file__).parents[2].glob(".peer/models/templates/*.jinja"))


@cache
def model_of(shape, has_tokens=True):
    return Model(SHAPES[shape].source, has_tokens)


def after_thought(shape, output):
    """Some prompts have opened one."""
    thinking = SHAPES[shape].thinking
    return thinking.format("") * thinking.startswith("{}") + output


def tool(parameters, **more):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters, **more}}]


@pytest.mark.parametrize("has_tokens", [True, False], ids=["tokens", "text"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_call_is_read_with_typed_arguments_at_every_split(shape, has_tokens):
    model, (_, call, thinking, answer) = model_of(shape, has_tokens), SHAPES[shape]
    thought = "Hm, so." * (thinking != "{}")
    start = thinking.format(thought)
    assert model.read(start + call) == (thought, "", [SIMPLE])
    assert model.read(start + answer.format("No <b>.")) == (thought, "No <b>.", [])
    made = [RICH] if shape in ONE_CALL_ONLY else [SIMPLE, BARE, RICH]
    text = "" if shape in ONE_CALL_ONLY else "Let me look."
    assert model.read(model.written(made, text), at_every_split=False) == ("", text, made)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_call_that_is_cut_short_is_never_another_call(shape):
    model = model_of(shape)
    output = after_thought(shape, SHAPES[shape].call)
    for end in range(0, len(output), 3):
        assert model.read(output[:end], at_every_split=False)[2] in ([], [SIMPLE])


@pytest.mark.parametrize("shape", SHAPES)
def test_any_jumble_of_its_markers_is_read_the_same_whole_and_letter_by_letter(shape):
    model, (_, call, *spans) = model_of(shape, False), SHAPES[shape]
    style, prompt, chance = model.template.reply_format({}), model.render([USER]), random.Random(0)
    parts = re.findall(r"<[^<>]+>|\w+|.", call + "".join(spans), re.DOTALL)
    parts += [call, call, call, call[:-5], call[5:], " ", "\n", ";", "</think>", *style.ends]
    for _ in range(60):
        text, results = "".join(chance.choices(parts, k=chance.randint(1, 7))), []
        for pieces in ([text], [*text, ""]):
            parser = OutputParser(prompt, TOOLS, style)
            for n, piece in enumerate(pieces, 1):
                parser.push(piece, is_last=n == len(pieces))
            results.append((parser.reasoning, parser.text, parser.tool_calls))
        assert results[0] == results[1], text


def check_history(model):
    made = message_of([SIMPLE, ("get_weather", {"city": "Lima"})], "Let me look.", "Hm.")
    for n, call in enumerate(made["tool_calls"]):
        call["id"] = f"call_{n:024}"
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"Result{n}"}
        for n, call in enumerate(made["tool_calls"])
    ]
    start = [{"role": "system", "content": "Rule1"}, {"role": "developer", "content": "Rule2"}]
    history = [*start, USER, made, *results]
    later = [message_of(text="Yes."), {"role": "system", "content": "Rule3"}, USER]
    words = ["Rule1", "Rule2", "90210", "Lima", "Result0", "Result1"]
    for messages, expected in ((history, words), (history + later, [*words, "Rule3"])):
        prompt = model.render(messages)
        assert [word for word in expected if prompt.count(word) != 1] == []


@pytest.mark.parametrize("shape", SHAPES)
def test_the_history_is_accepted_and_all_of_it_is_in_the_prompt(shape):
    check_history(model_of(shape))


def test_turns_of_one_call_are_each_followed_by_their_result():
    made = message_of([SIMPLE, BARE])
    results = [{"role": "tool", "tool_call_id": f"abcdefgh{n}", "content": f"R{n}"} for n in (1, 0)]
    prompt = model_of("bare json").render([USER, made, *results]).partition("raining")[2]
    places = [prompt.index(part) for part in ("get_weather", "R0", "get-time", "R1")]
    assert places == sorted(places)


class Trip(BaseModel):
    code: str = Field(pattern="^[A-Z]{2}/[0-9]$")
    either: int | Word | None = None
    home: Home
    tree: Tree | None = None


@pytest.mark.parametrize("has_tokens", [True, False], ids=["tokens", "text"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_forced_call_is_in_the_models_own_format_and_fits_its_schema(shape, has_tokens):
    model, (_, call, thinking, answer) = model_of(shape, has_tokens), SHAPES[shape]
    forced = {"tool_choice": "required"}
    assert model.allows(after_thought(shape, call), **forced)
    assert model.allows(thinking.format("Hm." * (thinking != "{}")) + call, **forced)
    assert not model.allows(
        after_thought(shape, call.replace("2", "two").replace("90two", "902")), **forced
    )
    assert not model.allows(after_thought(shape, answer.format("No.")), **forced)
    assert model.allows(after_thought(shape, answer.format("No.")), parallel_tool_calls=False)
    assert not model.allows(after_thought(shape, call), tool_choice="none") or shape == "bare json"
    if shape not in ONE_CALL_ONLY:
        output = model.written([SIMPLE, BARE], "Let me look.")
        assert model.allows(
            output, tools=[{"function": t["function"] | {"strict": True}} for t in TOOLS]
        )

    check_forced(model, after_thought(shape, call), seed=has_tokens)


def check_forced(model, call, seed=0):
    schema, start = Trip.model_json_schema(), call.partition("get_weather")[0]
    options = {"tools": tool(schema), "tool_choice": "required", "parallel_tool_calls": False}
    reply, _ = model.babble(seed, start, **options)
    [(_, arguments)] = calls_of(reply)
    jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())
    assert reply.text == ""


def test_a_schema_that_tags_cannot_hold_is_forced_as_json():
    schema = record(at={"type": "string", "format": "ipv4"})
    options = {"tool_choice": "required", "parallel_tool_calls": False}
    reply, output = model_of("tagged keys").babble(0, tools=tool(schema), **options)
    jsonschema.validate(calls_of(reply)[0][1], schema, format_checker=jsonschema.FormatChecker())
    assert "<tool_call>" in output


@pytest.mark.parametrize("shape", ["channels", "wrapped text", "opened by the prompt"])
def test_a_json_answer_comes_within_the_models_own_markers(shape):
    wanted = {"type": "json_schema", "json_schema": {"schema": {"const": [1]}}}
    reply, output = model_of(shape).babble(0, tools=[], response_format=wanted)
    assert reply.text == "[1]" and output.endswith(SHAPES[shape].answer.partition("{")[0] + "[1]")


STRING_OR_NULL = {"anyOf": [{"type": "string"}, {"type": "null"}]}


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        (STRING_OR_NULL, "90210", {"x": "90210"}),
        (STRING_OR_NULL, "None", {"x": None}),
        ({"enum": ["3", "4"]}, "4", {"x": "4"}),
        ({"enum": [3, 4]}, "4", {"x": 4}),
        ({"$ref": "#/$defs/code"}, "true", {"x": "true"}),
        ({"$ref": "#/$defs/loop"}, "7", {"x": 7}),
        ({"type": ["integer", "null"]}, "None", {"x": None}),
        ({"type": "integer"}, "", {}),
        ({"type": "integer"}, "NaN", {"x": "NaN"}),
        ({"type": "string"}, "", {"x": ""}),
        ({"type": "string"}, "\n  a\n", {"x": "\n  a\n"}),
        ({"type": "string"}, "a\n</arg>\nb </use>", {"x": "a\n</arg>\nb </use>"}),
        ({"type": "object"}, "{'a': (1, True)}", {"x": {"a": [1, True]}}),
    ],
)
def test_a_tagged_value_is_typed_by_its_schema(schema, written, expected):
    shared = {"code": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}
    tools = tool({"properties": {"x": schema}, "$defs": shared})
    output = f"</think><use>\n<fn=f>\n<arg=x>\n{written}\n</arg>\n</fn>\n</use>"
    assert model_of("tagged values").read(output, tools=tools) == ("", "", [("f", expected)])


LLAMA, TAGGED, XML = (SHAPES[name].call for name in ("bare json", "json in tags", "tagged values"))
TIME = '{"name": "get-time", "parameters": {}}'
NEXT = "<|stop|><|from|>model"
ARGUMENTS = json.dumps(SIMPLE[1])
CHANNEL_FIRST = f"<|lane|>aside for=tools.get_weather <|constrain|>json<|body|>{ARGUMENTS}"


@pytest.mark.parametrize(
    ("shape", "output", "expected"),
    [
        ("bare json", f"<|python_tag|>{LLAMA}", ("", "", [SIMPLE])),
        ("bare json", f"{LLAMA}; {TIME}", ("", "", [SIMPLE, BARE])),
        ("bare json", f"Yes.<|python_tag|>{LLAMA};{TIME}", ("", "Yes.", [SIMPLE, BARE])),
        ("bare json", f"{LLAMA} is how.", ("", f"{LLAMA} is how.", [])),
        ("bare json", "[THINK]hm[/THINK]Hi", ("hm", "Hi", [])),
        ("bare json", f"{LLAMA}<|wait|>And on.", ("", "", [SIMPLE])),
        ("tagged values", f"Hm.\n{XML}", ("Hm.", "", [SIMPLE])),
        ("tagged values", f"Hm.\n{XML}\n</think>\n", ("Hm.", "", [SIMPLE])),
        ("tagged values", f"Say {XML}?</think>No.", (f"Say {XML}?", "No.", [])),
        ("tagged values", f"</think>{XML.removesuffix('</use>')}", ("", "", [SIMPLE])),
        ("json in tags", f"Use <use> so: {TAGGED}", ("", "Use <use> so:", [SIMPLE])),
        ("json in tags", TAGGED.replace("2}", "NaN}"), ("", TAGGED.replace("2}", "NaN}"), [])),
        ("json in tags", f"<tool_call>{TIME}</tool_call>", ("", "", [BARE])),
        ("python", "<|do|>[f(a='it's', b='x\\ny')]", ("", "", [("f", {"a": "it's", "b": "x\ny"})])),
        ("channels", f"<|lane|>inner<|body|>hm{NEXT}{CHANNEL_FIRST}", ("hm", "", [SIMPLE])),
        ("channels", f"<|lane|>aside<|body|>Wait.{NEXT}{CHANNEL_FIRST}", ("", "Wait.", [SIMPLE])),
    ],
)
def test_what_models_write_and_their_templates_do_not(shape, output, expected):
    assert model_of(shape).read(output) == expected


def test_a_forced_call_may_follow_a_thought_and_name_its_channel_first():
    # As in gpt-oss, the user's message ends as a thought does.
    model = Model(
        SHAPES["channels"].source.replace(
            "}}<|done|>{% endif %}{% endfor", "}}<|stop|>{% endif %}{% endfor"
        )
    )
    assert model.render([USER]).endswith(NEXT)
    assert model.allows(f"<|lane|>inner<|body|>hm{NEXT}{CHANNEL_FIRST}", tool_choice="required")


def test_a_call_is_given_as_soon_as_it_ends():
    parser = model_of("json in tags").start()[1]
    assert [len(delta.tool_calls) for delta in parser.push(TAGGED)] == [1]


def test_a_template_that_ignores_calls_has_them_in_the_format_of_its_tokenizer():
    model = Model("{{ tools | tojson }}" + CHATML, extra_special_tokens=["<|tool_call_start|>"])
    call = '<|tool_call_start|>[get_weather(city="90210", days=2)]<|tool_call_end|>'
    assert model.read(call) == ("", "", [SIMPLE]) and model.allows(call, tool_choice="required")
    assert call in model.render([USER, message_of([SIMPLE])])


def test_a_template_that_ignores_tools_shows_the_model_a_call_of_its_own():
    model = Model(SHAPES["python"].source.replace("{{ tools | tojson }}", ""))
    assert '<|do|>[function_name(parameter="value")]<|od|>' in model.render([USER])


def test_a_tool_needs_no_description():
    model = Model(
        "{% for t in tools %}{{ t.function.name + t.function.description }}{% endfor %}" + CHATML
    )
    assert model.render([USER], tools=[{"type": "function", "function": {"name": "f"}}])[0] == "f"


def test_tools_that_a_template_cannot_describe_are_rendered_inline():
    fussy = "{{ raise_exception('no') if tools and tools[0].function.name == 'f' }}"
    model = Model(fussy + SHAPES["python"].source)
    with pytest.warns(ContinuumWarning, match="ignores tools"):
        assert json.dumps(tool({})[0]) in model.template.render([USER], {"tools": tool({})})


def test_a_format_that_cannot_be_derived_gives_one_warning():
    model = Model(
        template(
            "{{ m.content }}" + calls("{{ f }} wants {{ a.values() | join(' and ') }}") + "<|done|>"
        )
    )
    with pytest.warns(ContinuumWarning, match="could not be derived") as warned:
        replies = [model.read("f wants 2", at_every_split=False) for _ in range(2)]
    assert (len(warned), replies[1]) == (1, ("", "f wants 2", []))


def test_a_schema_that_the_checkpoint_ships_reads_the_reply():
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    opening = r"<\|ask\|>(?P<name>\w+):"
    fields = {
        "reasoning_content": {"open": "((", "close": "))", "content": "text"},
        "tool_calls": {"open_pattern": opening, "close": "!!", "content": "json", "repeats": True}
        | {"transform": call},
        "content": {"content": "text"},
    }
    schema = {"start_anchor": "assistant\n", "fields": fields}
    model = Model("{# <|ask|> #}" + CHATML, response_template=schema)
    output = f"(( Hm. ))\nYes. <|ask|>get_weather:{ARGUMENTS}!!"
    assert model.read(output) == ("Hm.", "Yes.", [SIMPLE])
    assert model.read("<|ask|>f:{oops!! More.") == ("", "<|ask|>f:{oops!! More.", [])


@pytest.mark.parametrize("shape", ["channels", "own quotes"])
def test_a_model_stops_after_its_call_and_the_next_turn_reuses_all_of_it(
    seeded, monkeypatch, shape
):
    source, call, thinking, _ = SHAPES[shape]
    tokenizer = tokenizer_for(source)
    script = tokenizer.encode(thinking.format("Hm.") + call + "<|wait|>Never said.")
    monkeypatch.setattr(Sampler, "draw", lambda self, logits, position: script[position])
    model = seeded(tokenizer=tokenizer, vocab_size=len(tokenizer))
    session = local_session().using(model=model, tools=TOOLS[1:], max_tokens=len(script))
    stream = session.stream([USER])
    assert sum(len(delta.tool_calls) for delta in stream) == 1
    reply = stream.reply
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm.", "", "tool_calls")
    assert calls_of(reply) == [SIMPLE]
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0]["id"], "content": "No."}
    again = session.chat([USER, reply.message, result])
    assert again.step.prefix_hit_len == reply.step.total_tokens + len(reply.tokens) - 1


@pytest.mark.soak
@pytest.mark.skipif(not PEER, reason="`make bench` unpacks llama.cpp's templates")
def test_llama_cpps_templates():
    read, failed = [], {}
    for path in PEER:
        model = Model(path.read_text())
        if "tool_calls" in model.template._conventions({}).probes.ignored:
            continue
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                assert model.read(model.written([SIMPLE])) == ("", "", [SIMPLE])
                assert model.read(model.written([RICH]), at_every_split=False) == ("", "", [RICH])
                check_history(model)
                check_forced(model, model.written([SIMPLE]))
            read.append(path.stem)
        except Exception as error:
            failed[path.stem] = repr(error)[:300]
    assert failed == {} and len(read) >= 60
