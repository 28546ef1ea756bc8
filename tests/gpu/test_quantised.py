"""Quantised weights on the paths that dequantise them."""

import numpy as np
import pytest

from continuum import InvalidRequest
from tests.local.test_accuracy import as_array
from tests.support.sessions import EXACT, local_session, tokens


def test_triton_runs_quantised_weights_as_the_reference_does(host, seeded):
    model = seeded("llama", hidden_size=64, num_attention_heads=2, num_key_value_heads=1)

    def logprobs(kernels, **settings):
        session = local_session("8MB", device="cpu", kernels=kernels, **settings)
        return as_array(session.generate(tokens(9), model=model, **{**EXACT, "max_tokens": 1}))

    expected = logprobs("reference", quantize="q4_0", kv="f32")
    assert np.abs(logprobs("triton", quantize="q4_0") - expected).max() < 2e-3
    assert np.abs(logprobs("reference") - expected).max() > 0.05
    with pytest.raises(InvalidRequest, match="kv='q8_0' needs device='cpu'"):
        logprobs("triton", kv="q8_0")
