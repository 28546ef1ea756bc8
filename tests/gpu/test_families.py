"""The families with sliding windows, on the Triton kernels."""

import numpy as np
import pytest

from tests.gpu.test_engine import SHORT, OnGpu
from tests.local.test_accuracy import TOLERANCE, as_array, expected_logprobs
from tests.support.sessions import EXACT, local_session, same_bits, tokens

FEW_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}


def soak(*families):
    return [pytest.param(family, marks=pytest.mark.soak) for family in families]


@pytest.mark.parametrize(
    "family",
    ["gemma4", *soak("ministral3", "gemma3", "gemma4_moe", "qwen3_moe", "gpt_oss", "phi3")],
)
def test_the_interpreter_matches_transformers_past_a_windows_edge(host, seeded, family):
    model, prompt = seeded(family, **FEW_HEADS), tokens(70 if family == "ministral3" else 12)
    session = local_session("8MB", device="cpu", kernels="triton")
    reply = session.generate(prompt, model=model, **SHORT)
    expected = expected_logprobs(model, prompt + reply.tokens[:-1])[-2:]
    assert np.abs(as_array(reply) - expected).max() < TOLERANCE


@pytest.mark.parametrize("family", soak("ministral3", "gemma4", "gpt_oss"))
def test_warm_in_graphs_has_the_bits_of_cold(gpu, seeded, family):
    on_gpu, model, options = OnGpu(), seeded(family, **FEW_HEADS), {**EXACT, "max_tokens": 4}
    session = on_gpu.session()
    session.generate(tokens(7), model=model, max_tokens=1)
    warm = session.generate(tokens(10), model=model, **options)
    assert same_bits(warm, on_gpu.cold(tokens(10), model, **options))
    assert warm.step.prefix_hit_len == 7
    assert bool(on_gpu.counts(session)["replayed"]) == (family != "gpt_oss")
