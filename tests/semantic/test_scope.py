"""Only the last user turn may differ. The verifier here accepts all, so the scope alone decides."""

import pytest

from continuum import Graph, Reason, Reply
from tests.semantic.support import QUESTION, REWORDED, ask, lookup, opened
from tests.support.sessions import ECHO, Echo, user

CALL = {"id": "1", "type": "function", "function": {"name": "reset", "arguments": "{}"}}
DOCUMENT = " ".join(f"Clause {number} binds both parties." for number in range(150))


def tool(description):
    return [{"type": "function", "function": {"name": "f", "description": description}}]


def test_a_hit_is_labelled_names_its_source_and_stays_out_of_the_memo(session, echo):
    first = ask(session, QUESTION)
    for _ in range(2):
        hit = ask(session, REWORDED)
        assert (hit.text, hit.step.served_by) == (first.text, "semantic")
        assert hit.step.semantic_hit and not hit.step.memo_hit
        assert hit.step.semantic_similarity == pytest.approx(1, abs=1e-3)
        assert hit.step.semantic_source == first.step.id and first.step.id in hit.step.explain()
        assert hit.step.tokens_saved == hit.step.total_tokens > 0
    assert (len(echo.calls), session.memo_table().size()) == (1, 1)
    assert ask(session, REWORDED, semantic=False).text == f"{REWORDED} #2"


@pytest.mark.parametrize(
    ("stored", "asked"),
    [
        ({"reasoning_effort": "low"}, {"reasoning_effort": "high"}),
        ({"vendor_knob": 1}, {"vendor_knob": 2}),
        ({"tools": tool("Adds.")}, {"tools": tool("Multiplies.")}),
        ({"model": ECHO}, {"model": "fn:other"}),
        ({"temperature": 1, "draw": 1}, {"temperature": 1, "draw": 2}),
    ],
)
def test_every_option_must_be_equal(session, stored, asked):
    first = ask(session, QUESTION, **stored)
    assert ask(session, REWORDED, **stored).text == first.text
    assert ask(session, REWORDED, **asked).step.served_by == "backend"


@pytest.mark.parametrize("role", ["system", "assistant"])
def test_the_system_prompt_and_the_history_must_be_equal(session, role):
    def after(text, question):
        return ask(session, [{"role": role, "content": text}, *user(question)])

    first = after("Be brief.", QUESTION)
    assert after("Be brief.", REWORDED).text == first.text
    assert after("Brief be.", REWORDED).step.served_by == "backend"


def test_namespaces_share_nothing(session):
    first = ask(session.using(namespace="a"), QUESTION)
    assert ask(session.using(namespace="b"), REWORDED).step.served_by == "backend"
    assert ask(session.using(namespace="a"), REWORDED).text == first.text


def test_another_version_of_the_model_shares_nothing(session, path):
    ask(session, QUESTION)
    with opened(path, Echo(version="2")) as newer:
        assert ask(newer, REWORDED).step.served_by == "backend"


@pytest.mark.parametrize("follow_up", [[], user("Go on.")])
def test_a_turn_that_adds_a_tool_result_is_a_miss(session, follow_up):
    ask(session, QUESTION)
    called = [*user(QUESTION), {"role": "assistant", "content": None, "tool_calls": [CALL]}]
    for result in ("it worked", "worked it"):
        answer = {"role": "tool", "tool_call_id": "1", "content": result}
        reply = ask(session, [*called, answer, *follow_up])
        assert (reply.step.served_by, lookup(reply).reason) == ("backend", Reason.NOT_APPLICABLE)


def test_a_turn_with_media_is_a_miss(session):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    for text in (QUESTION, REWORDED):
        reply = ask(session, user([{"type": "text", "text": text}, image]))
        assert (reply.step.served_by, lookup(reply).reason) == ("backend", Reason.NOT_APPLICABLE)


def test_a_reply_that_calls_a_tool_is_not_kept(path):
    with opened(path, Echo(lambda request: Reply(tool_calls=[CALL]))) as session:
        ask(session, QUESTION)
        assert ask(session, REWORDED).step.served_by == "backend"
        assert session.semantic_cache().size() == 0


def test_only_the_variable_of_a_template_is_compared(session):
    def run(template, question):
        g = Graph()
        g.output(g.llm("answer", g.prompt("p", template, q=g.input("q")), model=ECHO))
        return session.run(g, {"q": question})[0]

    template = "You are the help desk of a large and old bank. Answer this kindly: {q}"
    first = run(template, QUESTION)
    assert run(template, REWORDED).text == first.text
    assert run(template, "hours").step.served_by == "backend"
    assert run(template.replace("large and old", "old and large"), REWORDED).step.tokens_saved == 0


@pytest.mark.parametrize("layout", ["{document}\n\n{q}?", "{q}?\n{document}", "{document} {q}?"])
def test_the_body_of_a_long_text_must_be_equal(session, layout):
    first = ask(session, layout.format(document=DOCUMENT, q=QUESTION))
    assert ask(session, layout.format(document=DOCUMENT, q=REWORDED)).text == first.text
    edited = DOCUMENT.replace("Clause 75 binds", "Clause 75 frees")
    assert ask(session, layout.format(document=edited, q=REWORDED)).step.served_by == "backend"
    other = "who signs the contract and on which day of the year"
    assert ask(session, layout.format(document=DOCUMENT, q=other)).step.served_by == "backend"


@pytest.mark.parametrize(
    ("text", "cause"), [("", "empty"), (" \n", "empty"), ("word " * 10**6, "too long")], ids=len
)
def test_empty_or_huge_text_is_a_miss_with_its_reason(session, text, cause):
    reply = ask(session, text)
    assert reply.step.served_by == "backend"
    assert lookup(reply).reason is Reason.NOT_APPLICABLE and cause in lookup(reply).detail
