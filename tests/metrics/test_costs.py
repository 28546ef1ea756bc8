"""What a call cost, what Continuum spared, and what the provider's cache took off."""

import httpx2
import pytest

from continuum import ContinuumWarning, Foreign, InvalidRequest, MemoTable, Reply, Session
from continuum.calls import dump_steps, load_steps, usage_of
from continuum.prices import Usage
from continuum.spending import format_dollars
from continuum.wire.bedrock import INVOKE_ANY
from continuum.wire.chat import CHAT
from continuum.wire.converse import CONVERSE
from continuum.wire.messages import MESSAGES
from continuum.wire.responses import RESPONSES
from continuum.wire.usage import billed
from tests.support import clients, scripted_bedrock
from tests.support.billing import CLAUDE, CLAUDE_USAGE, GPT, GPT_USAGE, billing, costs
from tests.support.providers import Provider, Turn, chat, messages, responses
from tests.support.sdks import Api
from tests.support.serving import serving
from tests.support.sessions import Echo, registry, tokens, user

BILLS = [("chat", f"openai:{GPT}", 0.16, 0.12), ("messages", f"anthropic:{CLAUDE}", 0.24, 0.24)]


@pytest.mark.parametrize("way", ["backend", "wrapped", "proxied"])
@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(("name", "model", "cost", "discount"), BILLS)
def test_a_miss_costs_its_bill_and_a_hit_saves_it(
    session, provider, way, streams, name, model, cost, discount
):
    provider.rule, api = billing, Api(name, provider)
    vendor, _, short = model.partition(":")

    def twice(client):
        for _ in range(2):
            (api.stream if streams else api.ask)(client, model=short)

    if way == "wrapped":
        twice(session.wrap(api.client()))
    elif way == "proxied":
        upstreams = {"openai": provider.url, "anthropic": provider.root}
        with serving(session, upstreams=upstreams, has_tenants=False) as url:
            root = url.removesuffix("/v1")
            twice(api.client(base_url=url if vendor == "openai" else root))
            lines = httpx2.get(f"{root}/metrics").text.splitlines()
        gauges = dict(line.split() for line in lines if line.startswith("continuum_c"))
        names = ("cost_usd_total", "cost_saved_usd_total", "cache_discount_usd")
        assert [float(gauges[f"continuum_{n}"]) for n in names] == [cost, cost, discount]
    else:
        for _ in range(2):
            made = (session.stream if streams else session.chat)(user("hi"), model=model)
            assert "".join(map(str, made if streams else [made])) == "Hello."
    totals = session.metrics()
    assert [*map(costs, totals.steps)] == [(cost, 0, discount), (0, cost, 0)]
    assert (totals.total_cost, totals.total_cost_saved) == (cost, cost)
    assert (totals.total_cache_discount, totals.unpriced_calls) == (discount, 0)
    assert f"${cost} spent, ${cost} saved" in repr(totals)
    assert f"money: ${cost} spent, $0.00 saved, ${discount} " in totals.steps[0].explain()
    assert load_steps(dump_steps(totals.steps)) == totals.steps


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("case", [c for c in clients.CASES if c.can_wrap])
def test_every_api_counts_each_token_once(case, streams):
    session = Session(prices="1e6,10e6,0.5e6,2e6")
    session.set_memo_table(MemoTable())
    with Provider(case.handler) as provider, session:
        provider.rule = lambda seen: Turn(cached=20)
        client = case(provider.root, session=session)
        for _ in range(2):
            client.ask(streams, temperature=0)
    miss, hit = session.metrics().steps
    if issubclass(case, clients.Messages):
        expected = Usage(20, 5, 20, 10), 20 + 50 + 10 + 20
    elif issubclass(case, clients.OllamaChat):
        expected = Usage(50, 5), 50 + 50
    else:
        expected = Usage(30, 5, 20), 30 + 50 + 10
    assert (miss.usage, miss.cost) == (hit.usage, hit.cost_saved) == expected


HOUR = {"ephemeral_1h_input_tokens": 30_000, "ephemeral_5m_input_tokens": 10_000}
COMPACTION = {"type": "compaction", "input_tokens": 7, "output_tokens": 3}
CONVERSED = {"inputTokens": 1, "outputTokens": 2, "cacheReadInputTokens": 3}
CONVERSED |= {"cacheWriteInputTokens": 9, "cacheDetails": [{"ttl": "1h", "inputTokens": 5}]}
NOVA = {"inputTokens": 1, "outputTokens": 2}
NOVA |= {"cacheReadInputTokenCount": 3, "cacheWriteInputTokenCount": 4}
WRITTEN = {"cached_tokens": 3, "cache_write_tokens": 4}
TEN = {"prompt_tokens": 10, "completion_tokens": 2}


@pytest.mark.parametrize(
    ("api", "write", "usage", "expected"),
    [
        (
            *(MESSAGES, messages, CLAUDE_USAGE | {"cache_creation": HOUR}),
            (10_000, 2_000, 100_000, 10_000, 30_000),
        ),
        (
            *(MESSAGES, messages, CLAUDE_USAGE | {"iterations": [COMPACTION, {"type": "message"}]}),
            (10_007, 2_003, 100_000, 40_000),
        ),
        (CONVERSE, scripted_bedrock.converse, CONVERSED, (1, 2, 3, 4, 5)),
        (INVOKE_ANY, lambda *_: ({"stopReason": "end_turn"}, []), NOVA, (1, 2, 3, 4)),
        (
            *(RESPONSES, responses),
            {"input_tokens": 10, "output_tokens": 2, "input_tokens_details": WRITTEN},
            (3, 2, 3, 4),
        ),
        (CHAT, chat, GPT_USAGE, (20_000, 10_000, 80_000)),
        (CHAT, chat, TEN | {"prompt_tokens_details": WRITTEN}, (3, 2, 3, 4)),
        (CHAT, chat, TEN | {"total_tokens": 17}, (10, 7)),
        (CHAT, chat, TEN | {"prompt_cache_hit_tokens": 6}, (4, 2, 6)),
        (CHAT, chat, TEN | {"cache_creation_input_tokens": 6}, (4, 2, 0, 6)),
        (CHAT, chat, TEN | {"iterations": 3}, (10, 2)),
    ],
)
def test_what_providers_report_apart_is_billed_apart(api, write, usage, expected):
    response = write(Turn("Hello."), 1, {})[0] | {"usage": usage}
    assert billed(Reply.from_json(api.read_reply(response).to_json())) == Usage(*expected)


def commit(session, model, reply):
    return session.lookup(Foreign(model, "prompt", "hi", {}, "one")).commit(reply).step


def test_an_unknown_cost_is_none_and_is_counted():
    session = Session("s", registry(openai=Echo().backends.find("fn:echo")))
    steps = [
        commit(session, "own:unheard-of", Reply(usage=usage_of(9, 9))),
        commit(session, f"openai:{GPT}", Reply(usage=usage_of(0, 0))),
        session.chat(user("a function"), model=f"openai:{GPT}").step,
    ]
    assert [*map(costs, steps)] == [(None, None, None)] * 3
    assert (session.metrics().total_cost, session.metrics().unpriced_calls) == (None, 3)
    deployed = Reply(usage=usage_of(1_000_000, 0), raw={"model": "gpt-4.1-2025-04-14"})
    assert commit(session, "openai:my-deployment", deployed).cost == 2
    assert "$2.00 spent" in repr(session) and "3 calls had no price" in repr(session)


def test_embeddings_cost_only_their_new_inputs(session, provider):
    def embed(seen):
        data = [{"index": n, "embedding": [1.0]} for n, _ in enumerate(seen.body["input"])]
        usage = {"prompt_tokens": 1_000_000 * len(data), "total_tokens": 1_000_000 * len(data)}
        return Turn(body=httpx2.Response(200, json={"data": data, "usage": usage}).content)

    provider.rule, client = embed, session.wrap(Api("chat", provider).client())
    for texts in (["a", "b"], ["b", "c"]):
        client.embeddings.create(model="text-embedding-3-small", input=texts)
    totals = session.metrics()
    assert (totals.total_cost, totals.total_cost_saved) == pytest.approx((0.06, 0.02))


def test_a_local_models_skipped_prefix_is_continuums_saving(dense):
    with Session() as session:
        assert session.generate(tokens(40), model=dense, max_tokens=1).step.cost is None
    with Session(prices={dense: (1e6, 2e6)}) as session:
        steps = [session.generate(tokens(n), model=dense, max_tokens=1).step for n in (40, 50)]
    assert [*map(costs, steps)] == [(42, 0, 0), (12, 40, 0)]


def test_a_price_for_no_model_of_the_session_is_warned_of():
    session = Session("s", Echo().backends, prices={"ecko": (1, 1), "echo": (1e6, 0)})
    assert session.chat(user("one two"), model="fn:echo").step.cost == 2
    with pytest.warns(ContinuumWarning, match="'ecko' matches no model; those seen are 'fn:echo'"):
        session.close()
    with pytest.raises(InvalidRequest, match=r"give it to Session\.open"):
        Session().using(prices={})


def test_dollars_show_two_digits_however_few_they_are():
    shown = [*map(format_dollars, (0, 0.16, 0.1, 1234.567, 0.0123, 0.000034, -0.03, -1e-15))]
    assert shown == [
        "$0.00",
        "$0.16",
        "$0.10",
        "$1,234.57",
        "$0.012",
        "$0.000034",
        "-$0.03",
        "$0.00",
    ]
