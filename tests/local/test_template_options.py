"""The options that live in a chat template: reasoning effort, a continued message, and the date."""

import datetime
import subprocess
import sys

import pytest

from continuum import CacheMiss, ContinuumWarning, InvalidRequest, Session
from tests.support.models import CHATML, byte_tokenizer
from tests.support.sessions import EXACT, cold, local_session, same_bits, user
from tests.support.shapes import SHAPES
from tests.support.templates import USER, Model

DATED = (
    "{% if date_string is not defined %}"
    "{% set date_string = strftime_now('%-d %b %Y') %}{% endif %}"
    "Today: {{ date_string }}\n" + CHATML
)
NOON = datetime.datetime(2031, 5, 6, 12).timestamp()
DAY = 86_400


def test_reasoning_effort_sets_the_templates_own_variable():
    graded, switched = (Model(SHAPES[name].source) for name in ("channels", "tagged values"))
    assert "Effort: high" in graded.render([USER], reasoning_effort="high")
    assert switched.render([USER], reasoning_effort="low").endswith("<think>\n")
    assert switched.render([USER], reasoning_effort="none").endswith("</think>\n\n")
    assert switched.read("Hi", reasoning_effort="none") == ("", "Hi", [])
    own = {"enable_thinking": True}
    assert switched.read("Hi", reasoning_effort="none", chat_template_kwargs=own) == ("Hi", "", [])


def test_markers_that_depend_on_the_effort_are_found_for_each():
    source = SHAPES["json in tags"].source.replace("ponder>", "ponder_{{ reasoning_effort }}>")
    for effort in ("low", "high"):
        output = f"<ponder_{effort}>Hm.</ponder_{effort}>Hi"
        assert Model(source).read(output, reasoning_effort=effort) == ("Hm.", "Hi", [])


def test_an_effort_that_a_template_has_no_use_for_gives_one_warning(dense):
    session = local_session().using(model=dense, max_tokens=1, reasoning_effort="high")
    with pytest.warns(ContinuumWarning, match="no setting for reasoning_effort") as warned:
        assert all(session.chat(user(text)).tokens for text in "ab")
    assert len(warned) == 1


def test_a_continued_message_goes_on_as_its_text_would(model):
    session = local_session().using(model=model, **EXACT)
    messages = [*user("Go"), {"role": "assistant", "content": "Once upon"}]
    closed = session.chat(messages)
    warm = session.chat(messages, continue_final_message=True, add_generation_prompt=False)
    text = "<|im_start|>user\nGo<|im_end|>\n<|im_start|>assistant\nOnce upon"
    assert same_bits(warm, cold(text, model, **EXACT)) and not same_bits(warm, closed)
    assert warm.step.total_tokens == len(byte_tokenizer().encode(text))
    assert warm.step.matched_len >= warm.step.total_tokens - 1


@pytest.mark.parametrize(
    ("shape", "message", "output", "expected"),
    [
        ("channels", {"content": "It"}, " is.", ("", " is.", [])),
        ("tagged values", {"content": "It"}, " is.", ("", " is.", [])),
        ("tagged values", {"reasoning_content": "So"}, "on.</think>Hi", ("on.", "Hi", [])),
        ("python", {"content": "<think>So"}, "on.</think>Hi", ("on.", "Hi", [])),
    ],
)
def test_a_reply_goes_on_in_the_part_that_was_left_open(shape, message, output, expected):
    options = {"messages": [USER, {"role": "assistant", **message}], "continue_final_message": True}
    assert Model(SHAPES[shape].source).read(output, **options) == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"continue_final_message": True}, "needs the last message to be the assistant's"),
        ({"continue_final_message": "yes"}, "continue_final_message must be True or False"),
        ({"add_generation_prompt": False}, "must be the opposite"),
        ({"reasoning_effort": 3}, "reasoning_effort"),
        ({"date": "yesterday"}, "date must be a day"),
    ],
)
def test_a_bad_option_is_refused_by_name(dense, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        local_session().chat(user("Go"), model=dense, **options)


def test_a_new_day_is_a_miss_that_names_the_date_unless_it_is_pinned(seeded, dense, tmp_path):
    now, model = [NOON], seeded(template=DATED)
    pins = [{"date": "2030-01-02"}, {"chat_template_kwargs": {"date_string": "1 May"}}]
    with Session.open(tmp_path / "a.db", clock=lambda: now[0], model=model, **EXACT) as session:

        def hits():
            asked = ({}, *pins, {"model": dense})
            return [session.chat(user("Go"), **options).step.memo_hit for options in asked]

        assert (hits(), hits()) == ([False] * 4, [True] * 4)
        now[0] += DAY
        with pytest.raises(CacheMiss, match=r"date differs.*2031-05-07.*2031-05-06"):
            session.chat(user("Go"), cache="only")
        reply = session.chat(user("Go"))
        assert not reply.step.memo_hit and "date differs" in reply.step.explain()
        assert hits() == [True] * 4
        assert session.chat(user("Go"), date="2031-05-06").step.memo_hit
    text = "Today: 7 May 2031\n<|im_start|>user\nGo<|im_end|>\n<|im_start|>assistant\n"
    assert same_bits(reply, cold(text, model, **EXACT))


def test_a_session_may_ignore_the_date(seeded):
    now, options = [NOON], {"model": seeded(template=DATED), "max_tokens": 1, "ignore": ["date"]}
    with Session.open(":memory:", clock=lambda: now[0], **options) as session:
        session.chat(user("Go"))
        now[0] += DAY
        assert session.chat(user("Go")).step.memo_hit


def test_a_dated_reply_is_served_without_torch(seeded, tmp_path):
    options = {"model": seeded(template=DATED), "max_tokens": 1}
    with Session.open(tmp_path / "a.db", clock=lambda: NOON, **options) as session:
        session.chat(user("Go"))
    program = (
        "import sys, continuum\n"
        f"s = continuum.Session.open(sys.argv[1], clock=lambda: {NOON}, **{options})\n"
        f"assert s.chat({user('Go')}).step.memo_hit and 'torch' not in sys.modules"
    )
    assert (
        subprocess.run([sys.executable, "-c", program, tmp_path / "a.db"], check=False).returncode
        == 0
    )
