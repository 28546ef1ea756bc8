import asyncio

import dspy
import pytest

import continuum
from continuum import Session
from continuum.integrations.dspy import ContinuumLM
from tests.support.providers import KEY, RICH, Turn
from tests.support.serving import remote_backends
from tests.support.sessions import cold, user


@pytest.fixture
def answering(provider):
    def turn(seen):
        return Turn(f"<answer>answer {len(provider.seen)}</answer>")

    provider.rule = turn
    return provider


@pytest.mark.parametrize("model", ["openai:m", "anthropic:m"])
def test_a_program_run_again_makes_no_call(tmp_path, answering, model):
    def run():
        with Session.open(tmp_path / "a.db", backends=remote_backends(answering)) as session:
            program = dspy.Predict("question -> answer")
            program.set_lm(ContinuumLM(session, model, max_tokens=50))
            answers = [program(question="Who?"), program.deepcopy()(question="Why?")]
            answers.append(asyncio.run(program.acall(question="Who?")))
            return [a.answer for a in answers], [s.tokens_saved for s in session.metrics().steps]

    expected = ["answer 1", "answer 2", "answer 1"]
    assert [run(), run()] == [(expected, [0, 0, 50]), (expected, [50, 50, 50])]
    assert [seen.body["max_tokens"] for seen in answering.seen] == [50, 50]


def test_candidates_and_rollouts_are_draws(session, answering):
    lm = ContinuumLM(session, "openai:m", temperature=1)
    with dspy.context(lm=lm):
        votes = [dspy.Predict("question -> answer", n=5)(question="Who?") for _ in range(2)]
    assert votes[0].completions.answer == votes[1].completions.answer
    assert len(set(votes[0].completions.answer)) == len(answering.seen) == 5
    assert lm("hi") != lm("hi")
    first, second = (lm.copy(rollout_id=number) for number in (1, 2))
    assert first("hi") == first("hi") != second("hi")
    assert len(set(first("ho", n=3))) == 3


def test_cache_false_asks_again(session, provider):
    lm = ContinuumLM(session, "openai:m")
    assert [lm("hi"), lm("hi", cache=False), lm("hi")] == [["reply 1"], ["reply 2"], ["reply 1"]]


@pytest.mark.parametrize("is_async_program", [False, True])
def test_a_streamed_program_gives_the_stored_answer(session, answering, is_async_program):
    async def stream():
        listener = dspy.streaming.StreamListener(signature_field_name="answer")
        program = dspy.streamify(
            dspy.Predict("question -> answer"),
            stream_listeners=[listener],
            is_async_program=is_async_program,
        )
        *pieces, prediction = [value async for value in program(question="Who?")]
        return "".join(piece.chunk for piece in pieces).strip(), prediction.answer

    with dspy.context(lm=ContinuumLM(session, "openai:m")):
        assert asyncio.run(stream()) == asyncio.run(stream()) == ("answer 1", "answer 1")
    assert len(answering.seen) == 1


def test_tools_go_out_and_calls_come_back(session, provider):
    provider.script = [Turn(**RICH)]
    tools = (dspy.lm15.FunctionTool(name="weather", parameters={"type": "object"}),)
    request = dspy.lm15.Request(
        model="openai:m", messages=(dspy.lm15.Message.user("hi"),), tools=tools
    )
    response = ContinuumLM(session, "openai:m")(request)
    assert [(call.name, call.input) for call in response.tool_calls] == list(RICH["calls"])
    assert provider.seen[0].body["tools"][0]["function"]["name"] == "weather"


def test_a_providers_error_is_dspys_own_and_is_not_stored(session, provider):
    provider.script = [Turn(status=429, error="slow down")]
    lm = ContinuumLM(session, "openai:m")
    with pytest.raises(dspy.LMRateLimitError, match="slow down"):
        lm("hi")
    assert lm("hi") == ["reply 2"]


def test_a_local_model_answers_as_a_cold_run_does(session, dense):
    assert ContinuumLM(session, dense, max_tokens=5)("hi") == [
        cold(user("hi"), dense, max_tokens=5).text
    ]


@pytest.mark.parametrize("model", ["openai/m", "anthropic/m"])
def test_dspys_own_client_is_hooked_and_kept_from_spending_in_a_replay(tmp_path, answering, model):
    lm = dspy.LM(model, api_base=answering.url, api_key=KEY, cache=False, num_retries=0)
    predict = dspy.Predict("question -> answer")
    predict.set_lm(lm)

    async def concurrently():
        plain = await predict.acall(question="b")
        listeners = [dspy.streaming.StreamListener("answer")]
        streamed = [one async for one in dspy.streamify(predict, None, listeners)(question="c")]
        return plain, streamed[-1]

    def run(**options):
        with continuum.enable(tmp_path / "a.db", **options) as session:
            made = predict(question="a"), *asyncio.run(concurrently())
            return [one.answer for one in made], session.metrics().total_hits

    answers = ["answer 1", "answer 2", "answer 3"]
    assert [run(), run(cache="only")] == [(answers, 0), (answers, 3)]
    with continuum.enable(tmp_path / "a.db", cache="only"):
        with pytest.raises(Exception, match=r"replay|stored"):
            predict(question="new")
        with pytest.raises(Exception, match=r"replay|stored"):
            asyncio.run(predict.acall(question="new"))
    assert [bool(seen.body.get("stream")) for seen in answering.seen] == [False, False, True]
