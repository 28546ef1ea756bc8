from datetime import UTC, datetime

import genai_prices
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from continuum import ContinuumWarning, InvalidRequest
from continuum.prices import Price, Prices, Usage

WHEN = datetime(2025, 11, 1, 12, tzinfo=UTC)
NOW = WHEN.timestamp()


def test_a_call_costs_what_its_provider_asks():
    gpt, claude = (Prices().find(name, NOW) for name in ("gpt-4.1", "claude-sonnet-4-5"))
    read, written = Usage(20_000, 10_000, 80_000), Usage(10_000, 2_000, 100_000, 40_000)
    assert (gpt.cost(read), gpt.cache_discount(read)) == (0.16, 0.12)
    assert (claude.cost(written), claude.cache_discount(written)) == (0.24, 0.24)
    assert claude.cache_discount(Usage(cache_write_1h=100_000)) == -0.3


@pytest.mark.parametrize(
    ("model", "rate"),
    [
        ("openai:gpt-4.1-2025-04-14", 2),
        ("gateway:gpt-4.1", 2),
        ("openai:azure/gpt-4.1", 2),
        ("openai:gpt-35-turbo", 0.5),
        ("openai:text-embedding-3-small", 0.02),
        ("openai:ft:gpt-4o-mini-2024-07-18:shop::abc", 0.3),
        ("openai:anthropic/claude-sonnet-4.5", 3),
        ("openai/gpt-4.1", 2),
        ("anthropic:claude-sonnet-4-5-20250929", 3),
        ("anthropic:claude-sonnet-4-5@20250929", 3),
        ("bedrock:global.anthropic.claude-sonnet-4-5-20250929-v1:0", 3),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", 3.3),
        ("bedrock:arn:aws:bedrock:us-east-1:1:inference-profile/us.amazon.nova-pro-v1:0", 0.8),
        ("gemini:models/gemini-2.5-pro", 1.25),
        ("groq:llama-3.3-70b-versatile", 0.59),
        ("openai:llama-3.3-70b-versatile", 0.59),
        ("openai:sonar-pro", 3),
        ("openai:my-deployment", None),
        ("openai:deepseek-r1:8b", None),
        ("openai:meta-llama/Llama-3.1-8B-Instruct", None),
        ("openai:whisper-1", None),
        ("ollama:deepseek-r1", None),
        ("hf:openai/gpt-oss-20b", None),
        ("", None),
    ],
)
def test_a_model_is_found_however_it_is_spelled(model, rate):
    price = Prices().find(model, NOW)
    assert (price and price.input) == rate


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.sampled_from(["claude-sonnet-4-5", "gemini-2.5-pro", "gpt-4.1", "gpt-4", "deepseek-chat"]),
    st.builds(Usage, *[st.sampled_from([0, 1, 50_000, 200_000])] * 5),
)
def test_costs_equal_those_of_the_list_itself(model, usage):
    theirs = genai_prices.Usage(
        input_tokens=usage.prompt_tokens,
        output_tokens=usage.output,
        cache_read_tokens=usage.cache_read,
        cache_write_tokens=usage.cache_write + usage.cache_write_1h,
        cache_write_1h_tokens=usage.cache_write_1h,
    )
    expected = genai_prices.calc_price(theirs, model, genai_request_timestamp=WHEN).total_price
    assert Prices().find(model, NOW).cost(usage) == pytest.approx(float(expected))


def test_a_call_has_the_price_of_its_day():
    before = datetime(2025, 5, 1, tzinfo=UTC).timestamp()
    assert [Prices().find("o3", when).input for when in (before, NOW)] == [10, 2]


@pytest.mark.parametrize(
    "prices",
    [
        ["gpt-4.1=4,16", "hf:a/b=1,2,0.5", "7,7"],
        {"gpt-4.1": (4, 16), "a/b": Price(1, 2, 0.5), "": [7, 7]},
    ],
)
def test_given_prices_come_first_and_keep_the_listed_ratios(prices):
    found = Prices(prices)
    assert found.find("openai:gpt-4.1-2025-04-14") == Price(4, 16, 1)
    assert found.find("hf:a/b") == Price(1, 2, 0.5)
    assert found.find("own:model") == Price(7, 7)
    found.warn_of_unmatched()


def test_a_price_that_matches_nothing_is_warned_of_once(caplog):
    prices = Prices(["gtp-4.1=1,2"])
    prices.find("openai:gpt-4.1")
    with pytest.warns(ContinuumWarning, match=r"'gtp-4.1' matches no model.*'openai:gpt-4.1'"):
        prices.warn_of_unmatched()
    prices.warn_of_unmatched()
    assert not caplog.records


@pytest.mark.parametrize(
    "prices",
    ["1", "m=1,x", "1,-2", "1,nan", "1,2,3,4,5,6", 3, {"m": 3}, {"m": "12"}, {"m": (None, 1)}],
)
def test_a_bad_price_is_refused(prices):
    with pytest.raises(InvalidRequest, match="for a million tokens"):
        Prices(prices)
