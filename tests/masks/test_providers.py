"""Masks through the real SDKs, in each API's shapes."""

import json
import re
from uuid import uuid4

import anthropic
import pytest

from continuum import BackendError
from continuum.wire import registry
from tests.support import scripted_bedrock, scripted_gemini, scripted_ollama
from tests.support.providers import Handler, Provider, Turn
from tests.support.sdks import Api
from tests.support.serving import serving
from tests.support.sessions import user

UUID = re.compile(r"[\da-f]{8}-[\da-f-]{27}")
BOUND = "Invalid `signature` in `thinking` block. The block is bound to a different conversation."


def acting(seen):
    """Opens a ticket, closes the one whose id it is then told, and reports."""
    ids = UUID.findall(json.dumps(seen.body))
    if not ids:
        return Turn(text="", calls=[("open", {})])
    if "closed" not in json.dumps(seen.body):
        return Turn(f"Closing {ids[0]}.", f"It is {ids[0]}.", [("close", {"id": ids[0]})])
    return Turn(f"Done with {ids[0]}.")


def run_agent(api, client, streams, second, status="is open"):
    """The ids that its tools made and were given, and its last words."""
    system, history = f"It is 2026-03-01 09:15:{second:02}.", user("Open a ticket, and close it.")
    options = {"system" if api.name == "messages" else "instructions": system}
    if api.name == "chat":
        options, history = {}, [{"role": "system", "content": system}, *history]
    made, given = str(uuid4()), []
    for result in (f"{made} {status}", "closed", None):
        reply = (api.stream if streams else api.ask)(client, history, **options)
        if result is None:
            break
        history = [*history, *api.as_history(reply)]
        if api.name == "chat":
            call = reply.choices[0].message.tool_calls[0]
            given += json.loads(call.function.arguments).values()
            history.append({"role": "tool", "tool_call_id": call.id, "content": result})
        elif api.name == "responses":
            given += json.loads((call := reply.output[-1]).arguments).values()
            history.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
            )
        else:
            given += (call := reply.content[-1]).input.values()
            history += user([{"type": "tool_result", "tool_use_id": call.id, "content": result}])
    return made, given, api.text(reply)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("name", ["chat", "responses", "messages"])
def test_an_agent_with_the_time_and_fresh_ids_replays_with_the_new_ids(
    session, provider, name, streams
):
    api, provider.rule = Api(name, provider), acting
    client = session.using(mask=["timestamps", "uuids"]).wrap(api.client())
    for second in (1, 2):
        made, given, said = run_agent(api, client, streams, second)
        assert (given, said, len(provider.seen)) == ([made], f"Done with {made}.", 3)
    made, _, _ = run_agent(api, client, streams, 3, status="is late")
    assert len(provider.seen) == 5 and made in provider.seen[3].content.decode()


def test_the_proxy_and_a_served_model_mask_too(session, provider):
    provider.rule = acting
    masked = session.using(mask=["timestamps", "uuids"])
    with serving(masked, upstream=provider.url, models={"own": "anthropic:m"}) as url:
        api = Api("chat", provider)
        for second in (1, 2):
            made, given, _ = run_agent(api, api.client(base_url=url), True, second)
            assert given == [made]
            reply = api.ask(api.client(base_url=url), made, model="own")
            assert api.text(reply) == f"Closing {made}."
    assert len(provider.seen) == 4


GEMINI = scripted_gemini.Gemini, lambda text: {"contents": [{"parts": [{"text": text}]}]}
CONVERSE = scripted_bedrock.Bedrock, lambda text: {"messages": user([{"text": text}])}
LLAMA = scripted_bedrock.Bedrock, lambda text: {"prompt": text}
OLLAMA = scripted_ollama.Ollama, lambda text: {"model": "m", "messages": user(text)}


class KeptEvents(Handler):
    """An event of an unknown type has the whole stream stored as it came."""

    def _stream(self, turn, events):
        super()._stream(turn, [events[0], {"type": "novel"}, *events[1:]])


MESSAGES = KeptEvents, lambda text: {"model": "m", "messages": user(text), "stream": True}


@pytest.mark.parametrize(
    ("path", "handler", "body"),
    [
        ("/v1beta/models/m:generateContent", *GEMINI),
        ("/v1beta/models/m:streamGenerateContent?alt=sse", *GEMINI),
        ("/model/m/converse", *CONVERSE),
        ("/model/m/converse-stream", *CONVERSE),
        ("/model/meta.llama3/invoke", *LLAMA),
        ("/model/meta.llama3/invoke-with-response-stream", *LLAMA),
        ("/api/chat", *OLLAMA),
        ("/v1/messages", *MESSAGES),
    ],
)
def test_a_hit_is_what_the_provider_would_say_though_chunks_cut_the_value(
    session, path, handler, body
):
    api, ids = registry.find(path.partition("?")[0]), [str(uuid4()) for _ in range(2)]

    def read(response):
        if "application/json" in response.headers["content-type"]:
            return response.json()
        assembler, framing = api.assembler(), api.framing()
        for _, data in [*framing.feed(response.content), *framing.feed(b"")]:
            if data:
                assembler.push(data)
        events = assembler.response.pop("<events>", ())
        return assembler.response or "".join(event["generation"] for event in events)

    with Provider(handler) as provider, session.using(mask="uuids", draw=0).http_client() as client:
        provider.script = [Turn(f"See {ids[0]}.", "Hm.", [("close", {"id": ids[0]})])]
        cold, warm = (
            json.dumps(read(client.post(provider.root + path, json=body(id)))) for id in ids
        )
    assert ids[0] in cold and len(provider.seen) == 1
    assert json.loads(warm) == json.loads(cold.replace(*ids))


@pytest.mark.parametrize("streams", [False, True])
def test_signed_thinking_comes_back_as_it_was_signed(session, provider, streams):
    api, ids = Api("messages", provider), [str(uuid4()) for _ in range(2)]
    client, provider.rule = session.using(mask="uuids").wrap(api.client()), acting
    thinking, text, call = [(api.stream if streams else api.ask)(client, id) for id in ids][
        1
    ].content
    assert (thinking.thinking, thinking.signature) == (f"It is {ids[0]}.", "signed")
    assert (text.text, call.input, call.id) == (f"Closing {ids[1]}.", {"id": ids[1]}, "toolu_1_0")


def test_thinking_that_was_signed_for_other_values_is_left_out_once_it_is_refused(
    session, provider
):
    def refusing(seen):
        return Turn(status=400, error=BOUND) if b"signature" in seen.content else acting(seen)

    api, provider.rule, id = Api("messages", provider), refusing, str(uuid4())
    result = {"role": "tool", "tool_call_id": "toolu_1_0", "content": "closed"}
    history = [*user(id), session.chat(user(id), model="anthropic:m").message, result]
    with pytest.raises(BackendError, match="bound to"):
        session.chat(history, model="anthropic:m")
    reply = session.chat(history, model="anthropic:m", mask="uuids")
    assert (
        reply.text == f"Done with {id}."
        and "without earlier turns' thinking" in reply.step.explain()
    )

    history = provider.seen[1].body["messages"]
    with pytest.raises(anthropic.BadRequestError):
        api.ask(session.wrap(api.client()), history)
    wrapped = session.using(mask="uuids").wrap(api.client())
    assert api.text(api.stream(wrapped, history)) == reply.text
    assert provider.seen[-1].body["messages"][1]["content"] == history[1]["content"][1:]
