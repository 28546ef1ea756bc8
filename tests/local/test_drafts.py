"""Drafts save passes and change no bit. `cold` runs with none."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from continuum import InvalidRequest, Session
from continuum.backends import LocalBackend
from continuum.backends.local.engine import earlier
from continuum.backends.local.engine.drafts import Costs, Drafter
from tests.support.models import SMOL
from tests.support.sessions import EXACT, cold, local_session, registry, same_bits, tokens, user

LONG = EXACT | {"max_tokens": 70}
SEEDED = {"temperature": 0.9, "top_p": 0.9, "seed": 7}
PROMPT = tokens(41)


@pytest.fixture
def suggest(monkeypatch):
    """suggest(*replies) makes these the earlier replies of every call."""
    return lambda *replies: monkeypatch.setattr(
        earlier.EarlierReplies, "closest", lambda *arguments: replies
    )


def spoiled(reply, seed):
    """With a few tokens changed, dropped and added."""
    generator, result = random.Random(seed), list(reply)
    for _ in range(4):
        at = generator.randrange(len(result))
        result[at : at + generator.randrange(3)] = tokens(generator.randrange(3), at)
    return result


@pytest.mark.parametrize(
    ("family", "sampling"),
    [("llama", {}), ("llama", SEEDED), ("qwen3_5", SEEDED), ("qwen3_5_moe", {})],
)
def test_wrong_drafts_are_rolled_back_from_the_reply_and_from_its_state(
    seeded, suggest, family, sampling
):
    model = seeded(family)
    expected = cold(PROMPT, model, **LONG, **sampling)
    longer = PROMPT + expected.tokens + tokens(3)
    continued = cold(longer, model, **EXACT)
    for seed in range(3):
        session = local_session(threads=1 + seed)
        suggest(spoiled(expected.tokens, seed))
        reply = session.generate(PROMPT, model=model, **LONG, **sampling)
        step = reply.step
        assert same_bits(reply, expected) and 20 < step.accepted_tokens < step.drafted_tokens
        assert step.compute_steps == 70 - step.accepted_tokens
        warm = session.generate(longer, model=model, **EXACT)
        assert same_bits(warm, continued) and warm.step.prefix_hit_len == 41 + 69
        session.cache().audit()


@pytest.mark.parametrize("restore", ["direct", "chunk64"])
def test_a_draft_does_not_jump_a_checkpoint_that_must_be_aligned(hybrid, suggest, restore):
    session, expected = local_session(gdn_restore=restore), cold(PROMPT, hybrid, **LONG)
    suggest(expected.tokens)
    reply = session.generate(PROMPT, model=hybrid, **LONG)
    assert same_bits(reply, expected) and reply.step.accepted_tokens > 50
    warm = session.generate(longer := PROMPT + reply.tokens, model=hybrid, **EXACT)
    assert same_bits(warm, cold(longer, hybrid, **EXACT))
    assert warm.step.prefix_hit_len == {"direct": 96, "chunk64": 64}[restore]


def test_a_stop_within_a_draft_ends_the_reply_and_its_state_there(model, suggest):
    session, whole = local_session(), cold(PROMPT, model, **LONG, **SEEDED)
    stop = [c for c in dict.fromkeys(whole.text) if c.isascii()][12]
    expected = cold(PROMPT, model, **LONG, **SEEDED, stop=stop)
    suggest(whole.tokens)
    reply = session.generate(PROMPT, model=model, **LONG, **SEEDED, stop=stop)
    assert same_bits(reply, expected) and reply.finish_reason == "stop"
    assert 0 < reply.step.accepted_tokens < reply.step.drafted_tokens
    warm = session.generate(longer := PROMPT + whole.tokens, model=model, **EXACT)
    assert same_bits(warm, cold(longer, model, **EXACT))
    assert warm.step.prefix_hit_len == 41 + len(reply.tokens) - 1


def test_a_batch_in_a_pool_too_small_for_it_keeps_its_bits(model, suggest):
    prompts = [tokens(30, seed) for seed in range(6)]
    expected = [cold(prompt, model, **LONG, **SEEDED) for prompt in prompts]
    suggest(*(spoiled(reply.tokens, seed) for seed, reply in enumerate(expected)))
    sizing = local_session()
    sizing.generate([1], model=model, max_tokens=1)
    session = local_session(memory=2 * sizing.cache().coordinators()[0].bytes_for(100))
    with ThreadPoolExecutor(6) as pool:
        replies = [*pool.map(lambda p: session.generate(p, model=model, **LONG, **SEEDED), prompts)]
    assert all(map(same_bits, replies, expected))
    assert all(reply.step.accepted_tokens > 10 for reply in replies)
    session.cache().audit()
    assert session.cache().budget.num_leased == 0


def test_a_new_process_drafts_from_the_closest_stored_reply_of_its_namespace_alone(dense, tmp_path):
    def ask(session, prompt, seed=7, **options):
        return session.generate(prompt, model=dense, **LONG | SEEDED | {"seed": seed} | options)

    with Session.open(tmp_path / "a.db", namespace="a") as session:
        for seed in range(7, 17):
            ask(session, PROMPT if seed == 7 else tokens(41, seed), seed)
    expected = cold(PROMPT, dense, **LONG | SEEDED | {"max_tokens": 69})
    with Session.open(tmp_path / "a.db", namespace="a") as session:
        other = ask(session.using(namespace="b"), PROMPT, max_tokens=69)
        off = ask(session, PROMPT, max_tokens=69, cache="off")
        own = ask(session, PROMPT, max_tokens=69)
        session.forget(namespace="a")
        forgotten = ask(session, PROMPT, max_tokens=69)
    assert all(same_bits(reply, expected) for reply in (other, off, own, forgotten))
    assert [reply.step.accepted_tokens for reply in (other, off, forgotten)] == [0, 0, 0]
    assert own.step.compute_steps <= 8 and "tokens accepted" in own.step.explain()


def test_only_the_newest_replies_are_kept(monkeypatch):
    monkeypatch.setattr(earlier, "MAX_REPLIES", 4)
    replies, owner = earlier.EarlierReplies(), ("model", "")
    for number in range(5):
        replies.add(owner, earlier.sketch(tokens(3000) + tokens(9, number)), [number])
    edited = [[1, *tokens(3000), *tokens(9, number)] for number in range(5)]
    found = [replies.closest(owner, earlier.sketch(prompt), ())[0][0] for prompt in edited]
    assert found[1:] == [1, 2, 3, 4] and found[0] != 0


def drafted_rows(drafter, reply, num_sequences=1):
    """Drives a drafter with no model: how many tokens it drafted, and how many were right."""
    at = drafted = accepted = 0
    drafter.push(reply[0])
    while at < len(reply) - 1:
        draft = drafter.plan(len(reply) - at - 2, num_sequences)
        right = next((n for n, t in enumerate(draft.tokens) if t != reply[at + 1 + n]), None)
        right = len(draft.tokens) if right is None else right
        if draft.num_from_head:
            drafter.score_head(0, draft.num_from_head)
        for token in reply[at + 1 : at + 2 + right]:
            drafter.push(token)
        at, drafted, accepted = at + 1 + right, drafted + draft.size, accepted + right
    return drafted, accepted


def test_drafting_backs_off_where_it_does_not_pay():
    # Every pair of the reply is in the prompt, but goes on in another way there.
    reply = list(range(1000, 1300))
    prompt = [token for first in reply for token in (first, first + 1, 7)]
    drafted, accepted = drafted_rows(Drafter(prompt, [], Costs(0.2)), reply)
    assert accepted == 0 and 0 < drafted <= 3
    assert 1 < drafted_rows(Drafter([1], [], Costs(0.2, 0.35)), reply)[0] <= 5
    alone, in_a_batch = (
        drafted_rows(Drafter(reply, [], Costs(0.2)), reply[:12], size)[0] for size in (1, 32)
    )
    assert in_a_batch < alone


def test_drafts_are_off_when_told_and_on_kernels_that_are_not_exact(dense):
    for settings in ({"draft": None}, {"kernels": "reference"}):
        session = local_session(**settings)
        steps = [session.generate(PROMPT, model=dense, **LONG).step for _ in range(2)]
        assert (steps[1].drafted_tokens, steps[1].compute_steps) == (0, 70)
    with pytest.raises(InvalidRequest, match="draft must be 'auto' or None"):
        LocalBackend(draft="mtp")


@pytest.mark.real
@pytest.mark.soak
def test_a_step_rerun_after_a_small_edit_takes_a_third_of_the_passes():
    session = Session("test", registry(hf=LocalBackend()))
    options = {"max_tokens": 48, "logprobs": 3}
    question = "List the first eight planets of the solar system in order, one on each line{}"
    session.chat(user(question.format(".")), model=SMOL, **options)
    reply = session.chat(edited := user(question.format("!")), model=SMOL, **options)
    assert same_bits(reply, cold(edited, SMOL, **options))
    assert reply.step.compute_steps <= len(reply.tokens) / 3
