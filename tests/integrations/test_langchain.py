import asyncio
import json

import pydantic
import pytest
from langchain_core.language_models import FakeListLLM
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from continuum import CacheMiss, Session
from continuum.integrations.langchain import ChatContinuum, ContinuumCache
from tests.support.providers import KEY, RICH, Turn, stored_bytes
from tests.support.serving import remote_backends, serving
from tests.support.sessions import cold, user


@tool
def weather(city: str) -> str:
    """The weather in a city."""
    return f"rain in {city}"


def agent(model):
    bound, graph = model.bind_tools([weather]), StateGraph(MessagesState)
    graph.add_node("think", lambda state: {"messages": [bound.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode([weather]))
    graph.add_edge(START, "think")
    graph.add_conditional_edges("think", tools_condition)
    graph.add_edge("tools", "think")
    return graph.compile()


def chat_openai(provider, **settings):
    settings = {"model": "m", "temperature": 0, "base_url": provider.url, **settings}
    return ChatOpenAI(api_key=KEY, max_retries=0, **settings)


MODELS = {
    "chat model on OpenAI": lambda s, p: ChatContinuum(session=s, model="openai:m"),
    "chat model on Anthropic": lambda s, p: ChatContinuum(session=s, model="anthropic:m"),
    "cache": lambda s, p: chat_openai(p, cache=ContinuumCache(s)),
    "HTTP client": lambda s, p: chat_openai(p, http_client=s.http_client()),
    "HTTP client on Responses": lambda s, p: chat_openai(
        p, http_client=s.http_client(), use_responses_api=True
    ),
}


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("way", MODELS)
def test_a_five_turn_agent_run_twice_makes_no_call_the_second_time(
    tmp_path, provider, way, streams
):
    def run():
        with Session.open(tmp_path / "a.db", backends=remote_backends(provider)) as session:
            graph = agent(MODELS[way](session, provider))
            modes = ["values", "messages"] if streams else ["values"]
            events = graph.stream(
                {"messages": [HumanMessage("Where is it dry?")]}, stream_mode=modes
            )
            state = [value for mode, value in events if mode == "values"][-1]
            said = [(m.type, m.text, getattr(m, "tool_calls", None)) for m in state["messages"]]
            return said, [step.served_by for step in session.metrics().steps]

    provider.script = [Turn(**RICH)] * 4 + [Turn("Nowhere.")]
    (first, made), (second, served) = run(), run()
    assert first == second and len(first) == 14 and len(provider.seen) == 5
    assert (made, served) == (["backend"] * 5, ["memo"] * 5)
    assert KEY.encode() not in stored_bytes(tmp_path)


def test_the_chat_model_gives_one_message_in_every_way(session, provider):
    async def astream():
        return [chunk async for chunk in model.astream("hi")]

    provider.script = [Turn(**RICH)]
    model = ChatContinuum(session=session, model="anthropic:m", max_tokens=9).bind_tools([weather])
    streams = [list(model.stream("hi")), asyncio.run(astream())]
    messages = [sum(chunks[1:], chunks[0]) for chunks in streams]
    messages += [model.invoke("hi"), asyncio.run(model.ainvoke("hi"))]
    assert len(streams[0]) > 5 and len(provider.seen) == 1
    assert provider.seen[0].body["max_tokens"] == 9
    for message in messages:
        assert (message.content, message.additional_kwargs["reasoning_content"]) == (
            RICH["text"],
            RICH["reasoning"],
        )
        assert [(call["name"], call["args"]) for call in message.tool_calls] == list(RICH["calls"])
        assert message.additional_kwargs["thinking_blocks"][0]["signature"] == "signed"
    assert [m.usage_metadata["input_token_details"]["cache_read"] for m in messages] == [
        0,
        50,
        50,
        50,
    ]


def test_a_step_has_the_name_of_its_langgraph_node_and_signed_thinking_goes_back(session, provider):
    provider.script = [Turn(**RICH)]
    agent(ChatContinuum(session=session, model="anthropic:m")).invoke({"messages": ["hi"]})
    assert [step.node_name for step in session.metrics().steps] == ["think", "think"]
    assert provider.seen[1].body["messages"][1]["content"][0]["signature"] == "signed"


def test_the_chat_model_gives_structured_output(session, provider):
    class City(pydantic.BaseModel):
        name: str

    provider.script = [Turn("", calls=(("City", {"name": "Oslo"}),))]
    model = ChatContinuum(session=session, model="openai:m").with_structured_output(City)
    assert model.invoke("Where?") == model.invoke("Where?") == City(name="Oslo")
    assert [seen.body["tool_choice"] for seen in provider.seen] == ["required"]


def test_a_local_model_answers_alike_directly_and_through_the_server(session, dense):
    expected = cold(user("hi"), dense, max_tokens=5).text
    assert (
        ChatContinuum(session=session, model=dense, max_tokens=5).invoke("hi").content == expected
    )
    with serving(session, models={"m": dense}) as url:
        model = ChatOpenAI(model="m", base_url=url, api_key="any", temperature=0, max_tokens=5)
        assert "".join(chunk.content for chunk in model.stream("hi")) == expected
        usage = model.invoke("hi").usage_metadata
    assert usage["input_token_details"]["cache_read"] == usage["input_tokens"]


def test_the_cache_keys_on_every_setting_and_the_namespace(session, provider):
    def ask(owner=session, text="hi", **settings):
        return chat_openai(provider, cache=ContinuumCache(owner), **settings).invoke(text).content

    other = session.using(namespace="other")
    changes = [{}, {"owner": other}, {"text": "ho"}, {"model": "n"}, {"reasoning_effort": "high"}]
    changes.append({"extra_body": {"vendor_option": 1}})
    expected = [f"reply {n}" for n in range(1, 7)]
    assert [ask(**change) for change in changes * 2] == expected * 2
    ContinuumCache(other).clear()
    assert [ask(), ask(other)] == ["reply 1", "reply 7"]


@pytest.mark.parametrize("temperature", [None, 1])
def test_the_cache_keeps_five_votes_five_draws(tmp_path, provider, temperature):
    def vote(**settings):
        with Session.open(tmp_path / "a.db", **settings) as session:
            model = chat_openai(provider, cache=ContinuumCache(session), temperature=temperature)
            return [model.invoke("vote").content for _ in range(5)]

    assert len(set(vote())) == 5
    recorded = vote(sampled="replay")
    assert recorded == vote(cache="only", readonly=True) == [f"reply {n}" for n in range(6, 11)]


def test_the_cache_stores_no_failure_that_came_with_status_200(session, provider):
    choice = {"index": 0, "message": {"role": "assistant", "content": "half"}}
    body = {"choices": [choice | {"finish_reason": "aborted"}], "model": "m"}
    provider.script = [Turn(body=json.dumps(body).encode())]
    model = chat_openai(provider, cache=ContinuumCache(session))
    assert [model.invoke("hi").content for _ in range(3)] == ["half", "reply 2", "reply 2"]


def test_the_cache_serves_text_models_and_a_replay_miss_raises(session):
    model = FakeListLLM(responses=["one", "two"], cache=ContinuumCache(session))
    with session.step(draw=0):
        assert [model.invoke(text) for text in ("a", "a", "b")] == ["one", "one", "two"]
        with session.step(cache="only"), pytest.raises(CacheMiss):
            model.invoke("c")
