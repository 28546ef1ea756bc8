"""With experts too, warm equals cold bit for bit, whichever rows share an expert."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from continuum import InvalidRequest, Session
from continuum.backends.local.models.architecture import ExpertsShape
from continuum.backends.local.models.experts import route
from tests.support.sessions import EXACT, cold, local_session, same_bits, tokens


@pytest.fixture(params=["qwen3_next", "qwen3_5_moe"])
def model(request, seeded):
    return seeded(request.param)


@pytest.mark.parametrize(("split", "threads"), [(1, 1), (63, 2), (64, 1), (65, 3), (129, 2)])
def test_any_split_gives_the_same_bits(model, split, threads):
    session, prompt = local_session(threads=threads, step_tokens=48), tokens(130)
    session.generate(prompt[:split], model=model, max_tokens=1)
    warm = session.generate(prompt, model=model, **EXACT)
    assert same_bits(warm, cold(prompt, model, **EXACT))
    assert warm.step.prefix_hit_len == split


def test_a_reply_does_not_depend_on_its_batch_or_on_a_restart(model, tmp_path):
    prompts, options = [tokens(20 + 7 * n, seed=n) for n in range(6)], {**EXACT, "max_tokens": 30}
    session = Session.open(tmp_path / "a.db", model=model, **options)
    with session, ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(session.generate, prompts))
    assert all(
        same_bits(r, cold(p, model, **options)) for p, r in zip(prompts, replies, strict=True)
    )
    with Session.open(tmp_path / "a.db", model=model, **EXACT) as session:
        warm = session.generate(longer := prompts[0] + replies[0].tokens + [260])
    assert same_bits(warm, cold(longer, model, **EXACT))
    assert warm.step.prefix_hit_len == 20 + 29


def test_stacked_and_separate_experts_give_the_same_bits(seeded):
    stacked, separate = (seeded("qwen3_5_moe", stacks_experts=each) for each in (True, False))
    assert same_bits(cold(tokens(30), stacked, **EXACT), cold(tokens(30), separate, **EXACT))


def test_experts_come_in_index_order_and_ties_go_to_the_lowest():
    shape = ExpertsShape(frozenset(), 5, 3, 1, 1, renormalises=True)
    logits = np.log(np.array([[1, 2, 1, 1, 5], [1, 1, 1, 1, 1]], np.float32))
    chosen, shares = route(logits, shape)
    assert chosen.tolist() == [[0, 1, 4], [0, 1, 2]]
    assert np.allclose(shares, [[1 / 8, 2 / 8, 5 / 8], [1 / 3] * 3])
    assert np.allclose(route(logits, shape._replace(renormalises=False))[1][0], [0.1, 0.2, 0.5])


def test_more_experts_for_a_token_than_there_are_is_refused(seeded):
    with pytest.raises(InvalidRequest, match="9 of 7 experts"):
        cold([1], seeded("qwen3_next", num_experts_per_tok=9))
