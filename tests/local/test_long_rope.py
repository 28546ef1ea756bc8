"""Past 64 tokens the seeded Phi turns all of them anew, as in `transformers`; reuse stays exact."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from continuum import Session
from tests.local.test_accuracy import TOLERANCE, as_array
from tests.local.test_families import LONG_ROPE
from tests.local.test_transformers import reference
from tests.support.sessions import EXACT, cold, local_session, same_bits, tokens


@pytest.fixture
def phi(seeded):
    return seeded("phi3", **LONG_ROPE)


@pytest.mark.parametrize("length", [20, 59, 60, 64, 65, 100])
def test_each_token_is_that_of_a_whole_pass_of_transformers(phi, length):
    reply, whole = cold(tokens(length), phi, **EXACT), reference(phi)
    ids = tokens(length) + reply.tokens
    with torch.no_grad():
        rows = [whole(torch.tensor([ids[:-n]])).logits[0, -1] for n in range(6, 0, -1)]
    assert np.abs(as_array(reply) - torch.stack(rows).log_softmax(-1).numpy()).max() < TOLERANCE


def test_state_is_reused_on_each_side_of_the_limit_and_never_across_it(phi, tmp_path):
    hits = []
    for length in (30, 40, 70, 90, 50):
        with Session.open(tmp_path / "a.db", model=phi, **EXACT) as session:
            reply = session.generate(prompt := [*tokens(length), 256])
            stored = session.generate(prompt)
        assert same_bits(reply, cold(prompt, phi, **EXACT))
        assert stored.step.memo_hit and stored.step.matched_len == length + 1
        hits.append(reply.step.prefix_hit_len)
    assert hits == [0, 30, 0, 70, 40]


def test_replies_that_cross_the_limit_are_exact_in_a_batch_drafted_and_streamed(phi):
    options = {**EXACT, "max_tokens": 30, "temperature": 0.8, "seed": 3}
    session, prompts = local_session().using(model=phi, **options), [tokens(50, n) for n in (1, 2)]
    expected = [cold(prompt, phi, **options) for prompt in prompts]
    with ThreadPoolExecutor(2) as pool:
        assert all(map(same_bits, pool.map(session.generate, prompts), expected))
    again = session.generate(prompts[0])
    assert same_bits(again, expected[0])
    assert again.step.prefix_hit_len == 49 and again.step.accepted_tokens > 10
    assert "".join(delta.text for delta in session.stream_generate(prompts[1])) == expected[1].text

    longer = prompts[0] + again.tokens + [256]
    warm = session.generate(longer)
    assert same_bits(warm, cold(longer, phi, **options)) and warm.step.prefix_hit_len == 79
    session.cache().audit()
