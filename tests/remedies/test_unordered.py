"""Texts whose order is free."""

import copy
import random

import openai
import pytest

import continuum
from benchmarks.billing import Cache
from continuum import Graph, InvalidRequest, Session, Unordered
from tests.support.billing import billed
from tests.support.conversations import words
from tests.support.providers import Turn
from tests.support.sdks import Api
from tests.support.serving import remote_backends, serving
from tests.support.sessions import ECHO, EXACT, Echo, cold, local_session, same_bits, user

A, B, C, D, E, F = DOCUMENTS = [f"{name}: {words(name, 57)}" for name in "ABCDEF"]
HEAD = len("user\n") + 1


def asking(texts, question="Why?"):
    return user([Unordered(texts), "\n\n" + question])


def plainly(texts, question="Why?"):
    return user("\n\n".join([*texts, question]))


def names(text):
    return "".join(line[0] for line in text.split("\n") if line[1:2] == ":")


def sent(echo):
    return [names(request.messages[-1]["content"]) for request in echo.calls]


def test_the_longest_cached_run_goes_first_with_the_bits_of_that_prompt_cold(model):
    session = local_session()
    for texts in ([A, F], [B, C, D]):
        assert session.chat(asking(texts), model=model, **EXACT).step.order == [
            [*range(len(texts))]
        ]
    reply = session.chat(asking([E, A, C, B]), model=model, **EXACT)
    assert reply.step.order == [[3, 2, 0, 1]] and "order [3, 2, 0, 1]" in reply.step.explain()
    assert reply.step.tokens_saved >= HEAD + len(B + "\n\n" + C)
    assert same_bits(reply, cold(plainly([B, C, E, A]), model, **EXACT))


def test_a_local_model_goes_by_what_is_really_cached(dense, tmp_path):
    with Session.open(tmp_path / "agent.db") as session:
        session.chat(plainly([C, B]), model=dense, max_tokens=1)
    with Session.open(tmp_path / "agent.db") as session:
        step = session.chat(asking([A, B, C]), model=dense, max_tokens=1).step
        assert step.order == [[2, 1, 0]] and step.tokens_saved >= HEAD + len(B + C)
        assert session.using("other").chat(
            asking([A, B, C]), model=dense, max_tokens=1
        ).step.order == [[0, 1, 2]]
        session.forget(namespace="")
        assert session.chat(asking([D, B, C]), model=dense, max_tokens=1).step.order == [[0, 1, 2]]


def test_any_order_hits_the_memo_and_the_record_has_the_order_of_the_stored_reply(tmp_path):
    echo = Echo()
    with Session.open(tmp_path / "agent.db", backends=echo.backends, model=ECHO) as session:
        first = session.chat(asking([B, A, B, C]))
    with Session.open(tmp_path / "agent.db", backends=echo.backends, model=ECHO) as session:
        again = session.chat(asking(given := [C, B, B, A]))
        assert again.step.memo_hit and again.text == first.text
        assert [given[place] for place in again.step.order[0]] == [B, A, B, C]
        session._runtime.flush()
        assert session._runtime.history.find(again.step.id).step.order == again.step.order
        # The next turn has its history as the model read it.
        session.chat([*asking(given), again.message, *user("And?")])
        assert names(echo.calls[-1].messages[0]["content"]) == "BABC"
        others = [asking([A, B, C]), asking([B, A, B, C], "How?"), plainly([B, A, B, C])]
        others.append(user([Unordered([B, A, B, C], "\n"), "\n\nWhy?"]))
        assert not any(session.chat(messages).step.memo_hit for messages in others)


def test_a_hosted_model_goes_by_what_was_sent_lately_after_the_same_start():
    echo, now = Echo(), [0.0]
    session = Session.open(":memory:", backends=echo.backends, model=ECHO, clock=lambda: now[0])
    session.chat(asking([B, C, D]))
    session.chat(asking([A, C, B]))
    session.chat([{"role": "system", "content": "Other."}, *asking([A, E, B])])
    session.chat(asking([A, E, B]), cache="off")
    now[0] += 301
    session.chat(asking([F, C, B]))
    assert sent(echo) == ["BCD", "BCA", "AEB", "AEB", "FCB"]


@pytest.mark.parametrize("name", ["chat", "responses", "messages"])
def test_wrapped_clients_send_text_in_the_chosen_order(name, session, provider):
    api, kind = Api(name, provider), "input_text" if name == "responses" else "text"
    for number, way in enumerate(("plain", "streamed", "async", "async streamed")):
        question = {"type": kind, "text": f"Question {number}"}
        texts = [A, B, C] if number == 0 else [DOCUMENTS[2 + number], B, A]
        with session.step() as block:
            api.ways(session, user([Unordered(texts), question]))[way]()
            api.ways(session, user([Unordered(texts[::-1]), question]))[way]()
        body, in_order = provider.seen[-1].body, [A, B, DOCUMENTS[2 + number]]
        text = {"type": kind, "text": "\n\n".join(in_order)}
        assert (body.get("input") or body["messages"])[0]["content"] == [text, question]
        assert [texts[at] for at in block.records[0].order[0]] == in_order
        assert block.records[1].memo_hit and len(provider.seen) == number + 1


def test_anthropics_system_prompt_and_results_may_be_unordered_under_the_hook(provider, tmp_path):
    api, mark = Api("messages", provider), {"cache_control": {"type": "ephemeral"}}
    with continuum.enable(tmp_path / "agent.db"):
        for system, found in (([A, B], [C, D]), ([B, A], [E, C])):
            result = {"type": "tool_result", "tool_use_id": "t", "content": Unordered(found)}
            api.ask(api.client(), user([result]), system=[Unordered(system) | mark])
    body = provider.seen[-1].body
    assert body["system"] == [{"type": "text", "text": f"{A}\n\n{B}", **mark}]
    assert body["messages"][0]["content"][0]["content"] == f"{C}\n\n{E}"


def test_a_client_of_the_server_gives_it_as_json(dense):
    def ask(texts):
        part = {"type": "continuum.unordered", "texts": texts}
        return client.chat.completions.create(model="m", messages=user([part]), max_tokens=1)

    with (
        serving(local_session(), models={"m": dense}) as url,
        openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client,
    ):
        ask([A, B])
        assert ask([C, B, A]).usage.prompt_tokens_details.cached_tokens >= HEAD + len(A + B)
        with pytest.raises(openai.BadRequestError, match="item 1 is 7"):
            ask([A, 7])


def retrieval_graph(found, **options):
    g = Graph()

    def answer(number):
        texts = g.tool("search", lambda n: found[n], number)
        inner = g.prompt("context", "Texts:\n{texts}", texts=Unordered(texts))
        return g.llm("answer", g.prompt("prompt", "{c}\n\nWhy {n}?", c=inner, n=number), **options)

    g.output(g.map("answers", answer, range(len(found))))
    return g


def test_a_graph_puts_first_what_its_other_calls_share(model):
    found, g = [[A, B, C], [D, C, B], [E, B, C]], Graph()
    for n, texts in enumerate(found):
        prompt = g.prompt(f"p{n}", "{texts}\n\nWhy?", texts=Unordered(texts))
        g.output(prompt, g.llm(f"a{n}", prompt, model=model, **EXACT))
    outputs = local_session().run(g)
    assert outputs[0] == plainly(found[0])[0]["content"]
    for texts, reply in zip(found, outputs[1::2], strict=True):
        in_order = [texts[at] for at in reply.step.order[0]]
        assert {*in_order[:2]} == {B, C} and same_bits(
            reply, cold(plainly(in_order), model, **EXACT)
        )
    assert sum(reply.step.tokens_saved for reply in outputs[1::2]) >= 2 * (HEAD + len(B + C))


def test_a_node_may_give_the_texts_and_a_resumed_run_finds_them_again():
    echo = Echo()
    session = Session.open(":memory:", backends=echo.backends)
    [first] = session.run(retrieval_graph([[A, B], [C, B]], model=ECHO), run_id="r")
    assert sorted(map(sorted, sent(echo))) == [["A", "B"], ["B", "C"]]
    assert all(request.messages[0]["content"].startswith("Texts:\n") for request in echo.calls)
    for run_id in ("r", None):
        [again] = session.run(retrieval_graph([[B, A], [B, C]], model=ECHO), run_id=run_id)
        assert again == first and len(echo.calls) == 2

    g = Graph()
    found = g.tool("search", lambda: Unordered([F, B]), pure=True)
    passed = g.tool("same", lambda text: text, g.prompt("p", "{found}", found=found), pure=True)
    g.output(g.llm("a", [{"role": "user", "content": passed}], model=ECHO, system="S"))
    assert [session.run(g)[0].step.order for _ in range(2)] == [[[0, 1]]] * 2


def test_a_graph_marks_the_shared_texts_for_anthropics_cache(provider):
    texts, bills = [words(n, 3000) for n in range(5)], []
    cache = Cache()
    provider.rule = lambda seen: bills.append(billed(cache, seen)) or Turn()
    g = Graph()
    for n in range(3):
        own = Unordered([texts[2 + n], *random.Random(n).sample(texts[:2], 2)])
        g.output(g.llm(f"a{n}", g.prompt(f"p{n}", "{own}\n\nWhy?", own=own), model="anthropic:m"))
    Session("s", remote_backends(provider)).run(g)
    assert [bill["cache_read_input_tokens"] > 1200 for bill in bills] == [False, True, True]


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: Unordered("one text"), "a list of texts"),
        (lambda: Unordered([A, {"text": B}]), "item 1"),
        (lambda: Unordered([A], None), "separator"),
        (lambda: f"{Unordered([A])} Why?", "would fix the order"),
        (lambda: Session().generate(Unordered([A]), model=ECHO), "only as the content"),
    ],
)
def test_a_wrong_use_is_refused(make, problem):
    with pytest.raises(InvalidRequest, match=problem):
        make()


def test_it_is_a_plain_value_and_a_text_that_quotes_its_type_stays_text():
    echo, texts = Echo(), Unordered(iter([A, B]), "|")
    assert copy.deepcopy(texts) == texts
    session, quoted = Session("s", echo.backends), '{"type":"continuum.unordered","texts":["a"]}'
    parts = [{"type": "text", "text": quoted}]
    assert session.chat(user(parts), model=ECHO).step.order is None
    session.chat(user([Unordered([]), *parts]), model=ECHO)
    assert [request.messages for request in echo.calls] == [user(parts)] * 2
