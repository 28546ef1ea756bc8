"""Dollars follow each provider's rules."""

import pytest

from continuum.reporting.billing import rules_for
from tests.support.commands import continuum
from tests.support.sessions import user

FRAME = 7
"""The tokens around one message, with those that open the reply."""
SONNET = "claude-sonnet-4-5"


def asked(num_tokens, model=SONNET, start="", **more):
    return {"model": model, "messages": user(start + " tide" * (num_tokens - FRAME)), **more}


def dollars(millionths):
    return pytest.approx(millionths / 1e6, abs=1e-12)


def stamped(num_tokens, model=SONNET, **more):
    """Each time is three tokens, and the first of them differs."""
    return [asked(num_tokens - 3, model, f"1{n}:30", **more) for n in range(5)]


@pytest.mark.parametrize(
    ("model", "num_tokens", "options", "saved"),
    [
        (SONNET, 2000, (), 4 * 1999 * (3.75 - 0.3)),
        (SONNET, 1000, (), 0),
        ("claude-haiku-4-5", 2000, (), 0),
        ("gpt-4.1", 2000, (), 4 * 1920 * (2 - 0.5)),
        ("other", 2000, ("-m", "openai:gpt-4.1"), 4 * 1920 * (2 - 0.5)),
        (SONNET, 2000, ("--price", f"{SONNET}=10,0,1,20"), 4 * 1999 * 19),
        ("ours", 100, ("--price", "10,0,1"), 4 * 96 * 9),
    ],
)
def test_a_breaker_costs_what_the_provider_would_have_taken_off(
    analyze, model, num_tokens, options, saved
):
    (breaker,) = analyze(stamped(num_tokens, model), *options)["breakers"]
    assert breaker["tokens_saved_if_mended"] == 4 * (num_tokens - 4)
    assert breaker["cost_saved_if_mended"] == dollars(saved)


def test_an_unknown_model_has_no_dollars(analyze, write):
    found = analyze(log := stamped(2000, "ours"))
    assert (found["input_cost"], found["breakers"][0]["cost_saved_if_mended"]) == (None, None)
    text = continuum("analyze", write(log)).stdout
    assert "$" not in text and "ours has no known price" in text and "are estimates" in text
    assert "and $0.0276" in continuum("analyze", write(stamped(2000))).stdout


def test_a_price_that_matches_no_model_gets_a_warning(write):
    said = continuum("analyze", write([asked(10)]), "--price", "gpt=1,2").stderr
    assert "matches no model" in said and SONNET in said


def test_models_share_no_prefix_and_no_reply(analyze):
    log = [asked(100, "a"), asked(100, "b")]
    apart, together = analyze(log), analyze(log, "--model", "gpt-4.1")
    assert (apart["ideal_prefix_tokens"], apart["exact_repeats"]) == (0, 0)
    assert (together["ideal_prefix_tokens"], together["exact_repeats"]) == (99, 1)


@pytest.mark.parametrize(
    ("minutes", "ttl", "num_reads", "write_rate"),
    [
        ((0, 4, 8), "5m", 2, 3.75),  # a read renews it
        ((8, 0, 4), "5m", 2, 3.75),
        ((0, 6, 8), "5m", 1, 3.75),
        ((0, 50, 120), "1h", 1, 6),
    ],
)
def test_a_prefix_is_written_again_after_its_lifetime(analyze, minutes, ttl, num_reads, write_rate):
    mark = {"type": "ephemeral", "ttl": ttl}
    found = analyze(asked(2000, timestamp=1.79e9 + 60 * n, cache_control=mark) for n in minutes)
    read = 1999 * num_reads
    assert found["input_cost"] == dollars(read * 0.3 + (6000 - read) * write_rate)
    assert found["expiry_cost"] == dollars((2 * 1999 - read) * (write_rate - 0.3))
    assert (found["uncached_input_cost"], found["ideal_prefix_tokens"]) == (dollars(18000), 3998)


@pytest.mark.parametrize(("reported", "billed"), [(150, 150), (5, 100)])
def test_the_logs_usage_scales_dollars_but_not_counts(analyze, reported, billed):
    response = {"usage": {"input_tokens": 2, "cache_read_input_tokens": reported - 2}}
    found = analyze([{"request": asked(100), "response": response}])
    assert (found["total_tokens"], found["reported_tokens"]) == (100, reported)
    assert found["input_cost"] == dollars(3 * billed)


@pytest.mark.parametrize(
    ("model", "min_tokens"),
    [
        ("us.anthropic.claude-opus-4-5-20251101-v1:0", 4096),
        ("anthropic/claude-haiku-4.5", 4096),
        ("claude-opus-4-20250514", 1024),
        ("claude-3-5-haiku-latest", 2048),
        ("claude-opus-4-7", 2048),
        ("claude-opus-5", 512),
        ("claude-sonnet-5", 1024),
        ("o3-mini", 1024),
        ("gemini-2.5-pro", 2048),
    ],
)
def test_the_least_length_goes_by_any_spelling_of_the_model(model, min_tokens):
    assert rules_for(model).min_tokens == min_tokens
