"""What a recording's file holds, and what may happen to it."""

import openai.resources  # noqa: F401
import orjson
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from continuum.integrations.pytest import text
from tests.support.providers import KEY, Turn

CHAT = r"""
    import openai
    from tests.support.providers import WEATHER

    def test_chat():
        client, system = openai.OpenAI(), {"role": "system", "content": "Be brief.\nBe kind."}
        history = []
        for turn in range(TURNS):
            history.append({"role": "user", "content": f"question {turn}?"})
            options = {"tools": [WEATHER]} | ({"seed": 1} if turn == 1 else {})
            messages = [system, *history[-9:]]
            reply = client.chat.completions.create(model="m", messages=messages, **options)
            history.append({"role": "assistant", "content": reply.choices[0].message.content})
            assert history[-1]["content"] == f"line one\nline {turn} ☕"
"""


@pytest.fixture
def chat(suite, provider):
    def record(turns):
        suite.write(CHAT.replace("TURNS", str(turns)))
        provider.rule = lambda seen: Turn(f"line one\nline {(len(provider.seen) - 1) % turns} ☕")
        suite.run("record").assert_outcomes(passed=1)
        return suite.files()["test_chat.yaml"]

    return record


def test_a_long_conversation_has_each_message_and_tool_once(suite, chat, provider):
    content = chat(20).read_text("utf-8")
    assert [content.count(f"question {turn}?") for turn in range(20)] == [1] * 20
    assert content.count("The weather in a city.") == content.count("      Be kind.\n") == 1
    assert content.count("line 3 ☕\n") == 2  # as a response, and as it went back
    suite.run("replay").assert_outcomes(passed=1)
    assert len(provider.seen) == 20


def test_a_recording_that_has_been_through_windows_replays_and_is_left_alone(suite, chat, provider):
    path = chat(2)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    recorded = suite.state()
    for mode in ("replay", "record", "refresh"):
        suite.run(mode).assert_outcomes(passed=1)
    assert (len(provider.seen), suite.state()) == (4, recorded)


def test_a_broken_recording_says_what_is_wrong_and_only_a_refresh_replaces_it(
    suite, chat, provider
):
    path = chat(2)
    good = path.read_bytes()
    breakages = {
        "merge conflict at line 3": good.replace(b"- call: 1", b"<<<<<<< HEAD\n- call: 1"),
        "cut short": good[: good.index(b"line 1 ")],
        "at line 4": good.replace(b"\n  model:", b"\n\tmodel:", 1),
        "comes twice": good.replace(b"- call: 1", b"- call: 1\n  model: x"),
        "call 2 is malformed: it refers to call 7": good.replace(b"of call 1", b"of call 7"),
        "call 1 is malformed: it has no 'choices'": good.replace(b"choices:", b"choice:"),
        "needs a newer Continuum": good.replace(b"version: 1", b"version: 2"),
        "can't decode": good.replace("☕".encode(), b"\xe9"),
    }
    for number, (cause, content) in enumerate(breakages.items()):
        path.write_bytes(content)
        result = suite.run(["replay", "record"][number % 2], "--tb=line")
        result.assert_outcomes(failed=1)
        result.stdout.fnmatch_lines([f"*cannot read the recording *test_chat.yaml: *{cause}*"])
        assert (path.read_bytes(), len(provider.seen)) == (content, 2)
    for mode in ("refresh", "replay"):
        suite.run(mode).assert_outcomes(passed=1)


def test_no_secret_is_recorded_and_none_is_needed(suite, provider, monkeypatch):
    suite.write("""
        import os, openai
        from helpers import ask

        def test_secrets():
            other = os.environ["OTHER"]
            client = openai.OpenAI(
                base_url=os.environ["OPENAI_BASE_URL"].replace("//", f"//me:{other}@"),
                default_headers={"x-api-key": other, "x-vendor": "5ecret of no known name"},
                default_query={"key": other},
            )
            body = {"api_key": other, "fallbacks": [{"client_secret": other}]}
            said = ask(f"the log has {os.environ['DB_PASSWORD']}", client=client, extra_body=body)
            ask(said)
    """)
    provider.script = [Turn(f"your key is {KEY}")]
    for mode, secret in [("record", 'a "5ecret" of 20 bytes'), ("replay", "not the real one")]:
        monkeypatch.setenv("DB_PASSWORD", secret)
        monkeypatch.setenv("OTHER", "5ecret" if mode == "record" else "dummy")
        suite.run(mode).assert_outcomes(passed=1)
    content = suite.files()["test_secrets.yaml"].read_text()
    assert "5ecret" not in content and "the log has <DB_PASSWORD>" in content
    assert len(provider.seen) == 2 and b"5ecret" in provider.seen[0].content


TEXTS = st.text(" \t\r\n\x00\x85\xa0\u2028\ufeff#:-|'\"\\.1eé😀") | st.text()
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(-1e300, 1e300) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=12,
)


@given(VALUES)
@example(["no", "null", "1e3", "0x10", "2026-01-01", "1:30", "=", {"<<": "x"}, 1e22, 1.0])
@example(["a\n=======\nb", "a\n...\n", " a\nb", "a \nb", "a\n\n", "\n", "a\r\nb", "a\n"])
def test_any_json_comes_back_as_it_was(value):
    content = text.dump({"value": value})
    for saved in (content, content.replace(b"\n", b"\r\n")):
        assert orjson.dumps(text.load(saved)) == orjson.dumps({"value": value})
