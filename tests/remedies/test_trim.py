"""Histories cut rarely, far, and at the same places."""

import random
import uuid
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from continuum import InvalidRequest, Session, Unordered
from tests.support.conversations import words
from tests.support.providers import RICH, WEATHER, Turn
from tests.support.sdks import Api
from tests.support.sessions import EXACT, cold, local_session, same_bits, user
from tests.support.thinking import THINKING, episode, tool_round

SYSTEM = {"role": "system", "content": "Be brief."}


def size(messages):
    return sum(3 + len(message["content"] or "") for message in messages)


def test_a_chat_of_60_turns_trimmed_to_2000_tokens_reuses_three_quarters(dense):
    session, history, sizes = local_session(), [SYSTEM], random.Random(0)
    for turn in range(60):
        history += user(words(turn, sizes.randint(20, 60)))
        prompt = session.trim(history, model=dense, max_tokens=2000)
        reply = session.chat(prompt, model=dense, **EXACT)
        assert prompt[0] is SYSTEM and prompt[-1] is history[-1] and reply.step.total_tokens <= 2000
        history.append({"role": "assistant", "content": words(-turn, sizes.randint(30, 130))})
    totals = [step.total_tokens for step in session.metrics().steps]
    after_cuts = [now for before, now in pairwise(totals) if now < before]
    assert len(after_cuts) > 3 and all(780 < total <= 1020 for total in after_cuts)
    assert session.metrics().token_reduction_ratio() >= 0.75
    assert same_bits(reply, cold(prompt, dense, **EXACT))
    assert local_session().trim(history[:-1], model=dense, max_tokens=2000) == prompt


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(1, 60), st.integers(0, 6)), max_size=12), st.integers(200, 600)
)
def test_each_cut_fits_keeps_what_it_must_and_depends_only_on_the_history(turns, limit):
    session, history, kept, number = Session(), [SYSTEM], [SYSTEM], 0

    def check(new):
        nonlocal kept
        history.extend(new)
        grown, kept = [*kept, *new], session.trim(history, max_tokens=limit, count=size)
        assert kept == session.trim(grown, max_tokens=limit, count=size)
        assert size(kept) <= limit and (kept == grown or size(grown) > limit)
        assert kept[0] is SYSTEM and kept[1]["role"] == "user" and kept[-1] is history[-1]
        assert any(message is question for message in kept)
        calls = [call["id"] for message in kept for call in message.get("tool_calls", ())]
        assert calls == [message["tool_call_id"] for message in kept if message["role"] == "tool"]

    said = []
    for length, num_rounds in turns:
        [question] = user(words(number, length))
        check([*said, question])
        for _ in range(num_rounds):
            check(tool_round(number := number + 1, length))
        said = [{"role": "assistant", "content": words(-number, length)}]


def test_masked_values_move_no_cut():
    def cuts(session, seed):
        ids, history = random.Random(seed), []
        for _ in range(40):
            history += user(f"Order {uuid.UUID(int=ids.getrandbits(128))}")
        return tuple(len(session.trim(history[:n], max_tokens=300)) for n in range(1, 41))

    assert len({cuts(Session(), seed) for seed in range(3)}) > 1
    assert len({cuts(Session().using(mask="uuids"), seed) for seed in range(3)}) == 1


def test_a_result_that_comes_after_the_next_question_stays_with_its_call():
    call, result = tool_round(0, 10)
    history = [*user("a" * 90), call, *user("b"), result, {"role": "assistant", "content": "c"}]
    assert Session().trim([*history, *user("d")], max_tokens=100, count=size) == user("d")


def test_a_local_models_count_is_exact_with_tools_thinking_and_more_than_its_context(seeded):
    model, session = seeded("llama", template=THINKING), local_session()
    history = [*episode(40, 200), {"role": "assistant", "content": "Found."}]
    history += [*user([Unordered(["b", "a"]), " And?"]), *tool_round(99)]
    asked = {"model": model, "tools": [WEATHER]}
    kept = session.trim(history, max_tokens=900, **asked)
    total = session.chat(kept, max_tokens=1, **asked).step.total_tokens
    assert total <= 900 and kept[-3:] == history[-3:]
    assert session.trim(kept, max_tokens=total, **asked) == kept
    assert session.trim(episode(40, 200)[:6], max_tokens=4000, **asked) == episode(2, 200)
    last = [history[0], *history[-3:]]
    least = session.chat(last, max_tokens=1, **asked).step.total_tokens
    assert session.trim(last, max_tokens=least, **asked) == last
    with pytest.raises(InvalidRequest, match=f"take {least} tokens"):
        session.trim(last, max_tokens=least - 1, **asked)


@pytest.mark.parametrize("name", ["chat", "responses", "messages"])
def test_a_history_of_an_sdks_own_objects_is_cut_between_turns(name, session, provider):
    api, history = Api(name, provider), []
    provider.script = [Turn(**RICH), Turn("Rain.")]
    called, said = (api.as_history(api.ask(api.client())) for _ in range(2))
    results = {
        "chat": [{"role": "tool", "tool_call_id": f"call_1_{n}", "content": "wet"} for n in (0, 1)],
        "responses": [
            {"type": "function_call_output", "call_id": f"call_1_{n}", "output": "wet"}
            for n in (0, 1)
        ],
        "messages": user(
            [
                {"type": "tool_result", "tool_use_id": f"toolu_1_{n}", "content": "wet"}
                for n in (0, 1)
            ]
        ),
    }[name]
    lengths, turn_size = [], 1 + len(called + results + said)
    for turn in range(20):
        history += user(f"Question {turn}")
        kept = session.trim(history, model="gpt-4.1", max_tokens=500)
        assert len(kept) % turn_size == 1 and all(
            map(lambda a, b: a is b, kept[::-1], history[::-1])
        )
        lengths.append(len(kept))
        history += called + results + said
    assert 2 <= sum(now < before for before, now in pairwise(lengths)) <= 6


def test_an_estimate_takes_in_tools_and_a_system_prompt_but_not_an_images_bytes(session):
    history = [m for n in range(9) for m in (*user("word " * 20), {"role": "assistant"})]
    history += user("And?")
    assert session.trim(history, model="openai:m", max_tokens=300) == history
    for more in ({"tools": [WEATHER] * 2}, {"system": "word " * 50}):
        assert len(session.trim(history, model="anthropic:m", max_tokens=300, **more)) < 15
    image = user(
        [{"type": "image_url", "image_url": {"url": "data:image/png;base64," + "Ab1" * 9999}}]
    )
    assert session.trim(image, max_tokens=1100) == image and session.trim([], max_tokens=1) == []


@pytest.mark.parametrize(
    ("messages", "options", "problem"),
    [
        ("Hello", {}, "must be a list"),
        (["Hello"], {}, r"messages\[0\] should be an object"),
        ([{"content": "Hello"}], {}, r"messages\[0\] needs a role"),
        (user("Hello"), {"max_tokens": 0}, "max_tokens"),
        (user("Hello"), {"count": lambda messages: None}, "count"),
        (user("Hello"), {"model": "nope:m"}, "unknown backend"),
        (user("Hello " * 200), {}, "max_tokens is 100"),
    ],
)
def test_what_cannot_be_trimmed_is_refused(messages, options, problem):
    with pytest.raises(InvalidRequest, match=problem):
        Session().trim(messages, **{"max_tokens": 100, **options})
