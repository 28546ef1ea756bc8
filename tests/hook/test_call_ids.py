"""Some frameworks put random ids of their own on a history's tool calls."""

import json
from uuid import uuid4

import pytest

import continuum
from continuum import Session
from tests.support.sdks import Api
from tests.support.sessions import user


def call_and_result(api, called, answered, arguments, result):
    named = {"name": "f", "arguments": json.dumps(arguments)}
    if api.name == "responses":
        output = {"type": "function_call_output", "call_id": answered, "output": result}
        return {"type": "function_call", "call_id": called, **named}, output
    if api.name == "chat":
        calls = [{"id": called, "type": "function", "function": named}]
        answer = {"role": "tool", "tool_call_id": answered, "content": result}
        return {"role": "assistant", "tool_calls": calls}, answer
    use = {"type": "tool_use", "id": called, "name": "f", "input": arguments}
    answer = {"type": "tool_result", "tool_use_id": answered, "content": result}
    return {"role": "assistant", "content": [use]}, {"role": "user", "content": [answer]}


def ask(api, ids, arguments=(), is_swapped=False, client=None):
    answered = reversed(ids) if is_swapped else ids
    rounds = [
        call_and_result(api, *pair, dict(arguments), result)
        for *pair, result in zip(ids, answered, ("sun", "rain"), strict=True)
    ]
    history = [*user("hi"), *(each[0] for each in rounds), *(each[1] for each in rounds)]
    return api.text(api.ask(client or api.client(), history))


def fresh():
    return [str(uuid4()), str(uuid4())]


@pytest.fixture(params=["chat", "responses", "messages"])
def api(request, provider):
    continuum.enable()
    return Api(request.param, provider)


def test_random_ids_are_sent_but_only_their_pairing_is_keyed(api):
    sent, short = fresh(), [uuid4().hex[:9], f"pyd_ai_{uuid4().hex}"]
    assert [ask(api, ids) for ids in (sent, fresh(), short)] == ["reply 1"] * 3
    assert api.provider.seen[0].content.count(sent[0].encode()) == 2
    assert ask(api, fresh(), is_swapped=True) == "reply 2"


def test_an_id_among_a_tools_arguments_stays_in_the_key(api):
    replies = [ask(api, fresh(), {"call_id": str(uuid4())}) for _ in range(2)]
    assert replies == ["reply 1", "reply 2"]


def test_a_providers_ids_and_a_plain_sessions_keys_are_as_they_were(api):
    ids = ["call_Ab3dEf6hIj9lMn2pQr5tUv8x", "toolu_01A09q90qw90lq917835lq9"]
    continuum.disable()
    with Session.open("continuum.db") as session:
        client = session.wrap(api.client())
        replies = [ask(api, each, client=client) for each in (ids, fresh(), fresh())]
    assert replies == ["reply 1", "reply 2", "reply 3"]
    continuum.enable()
    assert [ask(api, ids), ask(api, ids[::-1])] == ["reply 1", "reply 4"]


def test_a_result_for_a_call_that_the_provider_keeps_is_keyed_by_its_id(provider):
    continuum.enable()
    api = Api("responses", provider)
    results = [call_and_result(api, id, id, {}, "sun")[1] for id in fresh()]
    replies = [api.ask(api.client(), [each], previous_response_id="resp_1") for each in results]
    assert [*map(api.text, replies)] == ["reply 1", "reply 2"]
