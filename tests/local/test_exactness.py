"""Warm equals cold, bit for bit, and reuses exactly what it should."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from continuum import KVCacheIndex, LayerKVCacheIndex, Reply, ReusePolicy, Session
from tests.local.test_transformers import is_close
from tests.support.models import SMOL
from tests.support.sessions import EXACT, cold, local_session, python, same_bits, tokens, user

SEEDED = {"temperature": 0.9, "top_p": 0.9, "top_k": 50, "seed": 7}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("split", [1, 15, 16, 17, 63, 64, 65, 129])
def test_any_split_gives_the_same_bits(model, split, threads):
    session, prompt = local_session(threads=threads), tokens(130)
    session.generate(prompt[:split], model=model, max_tokens=1)
    warm = session.generate(prompt, model=model, **EXACT)
    assert same_bits(warm, cold(prompt, model, **EXACT))
    assert (warm.step.prefix_hit_len, warm.step.tokens_sent) == (split, 130 - split)


@pytest.mark.parametrize(("step_tokens", "threads"), [(16, 1), (48, 3), (1024, 2)])
def test_chunks_and_windows_of_a_long_prompt_do_not_show(model, step_tokens, threads):
    session, prompt = local_session(step_tokens=step_tokens, threads=threads), tokens(800)
    session.generate(prompt[:255], model=model, max_tokens=1)
    warm = session.generate(prompt, model=model, **EXACT, **SEEDED)
    assert same_bits(warm, cold(prompt, model, **EXACT, **SEEDED))
    assert warm.step.prefix_hit_len == 255
    assert warm.step.compute_steps == -(-545 // step_tokens) + 5 - warm.step.accepted_tokens


def test_state_written_during_decode_is_reused(model):
    session, prompt = local_session(), tokens(250)
    reply = session.generate(prompt, model=model, max_tokens=30, ignore_eos=True)
    longer = prompt + reply.tokens + tokens(5, seed=1)
    warm = session.generate(longer, model=model, **EXACT)
    assert same_bits(warm, cold(longer, model, **EXACT))
    assert warm.step.prefix_hit_len == 250 + 29  # the last sampled token never ran


def test_a_repeat_runs_only_its_last_token_and_does_not_apply_it_twice(model):
    session, prompt = local_session(), tokens(48)
    session.generate(prompt, model=model, max_tokens=1)  # this state covers the whole prompt
    for _ in range(2):
        warm = session.generate(prompt, model=model, **EXACT)
        assert same_bits(warm, cold(prompt, model, **EXACT))
        assert (warm.step.matched_len, warm.step.prefix_hit_len) == (48, 47)


def test_a_branch_leaves_the_state_that_it_started_from_unchanged(model):
    session, trunk = local_session(), tokens(37)
    session.generate(trunk, model=model, max_tokens=1)
    for seed in (1, 2, 3):
        branch = [*trunk, 256 + seed, *tokens(20, seed)]
        warm = session.generate(branch, model=model, **EXACT)
        assert same_bits(warm, cold(branch, model, **EXACT))
        assert warm.step.prefix_hit_len == 37


def test_pages_without_a_checkpoint_save_nothing_until_they_are_seen_twice(hybrid):
    session, instruction = local_session(), tokens(300)
    prompts = [[*instruction, n, *tokens(9, n)] for n in range(20)]
    replies = [session.generate(prompt, model=hybrid, **EXACT) for prompt in prompts]
    assert all(
        same_bits(r, cold(p, hybrid, **EXACT)) for r, p in zip(replies, prompts, strict=True)
    )
    assert [r.step.prefix_hit_len for r in replies] == [0, 0] + [300] * 18
    assert (replies[1].step.matched_len, replies[1].step.hit) == (300, False)
    assert all(reply.step.gdn_hit for reply in replies[2:])


def test_a_new_process_resumes_from_disk_on_either_runner(dense, hybrid, seeded, tmp_path):
    models = [dense, hybrid, seeded("gemma2"), seeded("mamba")]
    with Session.open(tmp_path / "a.db") as session:
        for model in models:
            session.generate(tokens(70), model=model, max_tokens=1)
    code = """
        import sys
        from continuum import Session
        from tests.support.sessions import EXACT, tokens
        with Session.open(sys.argv[1]) as session:
            for model in sys.argv[2:]:
                reply = session.generate(tokens(90), model=model, **EXACT)
                print(reply.step.prefix_hit_len, reply.to_json().hex())
    """
    lines = python(code, tmp_path / "a.db", *models).splitlines()
    for model, line, agree in zip(models, lines, [same_bits] * 2 + [is_close] * 2, strict=True):
        reused, reply = line.split()
        assert agree(Reply.from_json(bytes.fromhex(reply)), cold(tokens(90), model, **EXACT))
        assert reused == "70"


def test_state_pushed_out_of_memory_comes_back_twice(model):
    session = local_session(max_entries=10)
    session.set_layer_cache(LayerKVCacheIndex())
    session.generate(tokens(70), model=model, max_tokens=1)
    for turn in (1, 2):
        session.layer_cache().flush()
        session.cache().clear()
        prompt = [*tokens(70), 256 + turn]
        warm = session.generate(prompt, model=model, **EXACT)
        assert same_bits(warm, cold(prompt, model, **EXACT))
        assert warm.step.prefix_hit_len == 70


def at_once(session, model, prompts, **options):
    barrier = threading.Barrier(len(prompts))

    def call(prompt):
        barrier.wait()
        return session.generate(prompt, model=model, **options)

    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(call, prompts))


@pytest.mark.parametrize("sampling", [{}, SEEDED])
def test_eight_at_once_give_the_bits_of_each_alone_and_share_one_prefill(model, sampling):
    session, options = local_session(threads=2), {**EXACT, "max_tokens": 20, **sampling}
    session.generate(tokens(100), model=model, max_tokens=1)
    prompts = [[*tokens(100), 256, n, *tokens(7 * n, n)] for n in range(8)]
    replies = at_once(session, model, prompts, **options)
    assert all(
        same_bits(r, cold(p, model, **options)) for r, p in zip(replies, prompts, strict=True)
    )
    assert all(reply.step.prefix_hit_len in (100, 101) for reply in replies)
    session.cache().audit()


def bytes_for(model, num_tokens):
    session = local_session()
    session.generate([0], model=model, max_tokens=1)
    return session.cache().coordinators()[0].bytes_for(num_tokens)


def test_eight_conversations_in_room_for_two_are_preempted_and_do_not_mix(model):
    session = local_session(memory=2 * bytes_for(model, 100))
    options = {**EXACT, "max_tokens": 100, **SEEDED}
    prompts = [tokens(30, seed) for seed in range(8)]
    replies = at_once(session, model, prompts, **options)
    assert all(
        same_bits(r, cold(p, model, **options)) for r, p in zip(replies, prompts, strict=True)
    )
    assert [reply.step.prefix_hit_len for reply in replies] == [0] * 8
    assert session.cache().coordinators()[0].num_preempted > 0
    assert session.cache().budget.num_leased == 0
    session.cache().audit()


def test_sessions_share_an_index_but_namespaces_share_nothing(model):
    index, prompt = KVCacheIndex(), tokens(40)
    first, second = (Session(name, external_cache=index) for name in "ab")
    first.generate(prompt, model=model, max_tokens=1)
    shared = second.generate(prompt, model=model, **EXACT)
    apart = second.using(namespace="other").generate(prompt, model=model, **EXACT)
    assert same_bits(shared, apart)
    assert (shared.step.prefix_hit_len, apart.step.matched_len) == (39, 0)


@pytest.mark.parametrize(("min_len", "reused"), [(40, 40), (41, 0)])
def test_a_threshold_leaves_a_shorter_prefix_unused_also_on_disk(model, tmp_path, min_len, reused):
    with Session.open(tmp_path / "a.db") as session:
        session.set_policy(ReusePolicy.threshold(min_len))
        session.generate(tokens(40), model=model, max_tokens=1)
        for turn in (1, 2):
            prompt = [*tokens(40), 256 + turn]
            reply = session.generate(prompt, model=model, **EXACT)
            assert same_bits(reply, cold(prompt, model, **EXACT))
            assert (reply.step.matched_len, reply.step.prefix_hit_len) == (40, reused)
            session.cache_stats()
            session.cache().clear()


def test_never_reads_and_writes_no_tier(model, tmp_path):
    with Session.open(tmp_path / "a.db") as session:
        first = session.generate(tokens(40), model=model, **EXACT)
        before = session.cache_stats()
        session.set_policy(ReusePolicy.never())
        again = session.generate(tokens(40), model=model, **EXACT)
        session.generate(tokens(40, seed=1), model=model, **EXACT)
        assert same_bits(first, again)
        assert (again.step.hit, again.step.matched_len, session.cache_stats()) == (False, 0, before)


def test_the_reference_kernels_reuse_within_their_tolerance(model):
    session, prompt = local_session(kernels="reference"), tokens(130)
    session.generate(prompt[:65], model=model, max_tokens=1)
    warm, alone = (session.generate(prompt, model=model, cache=c, **EXACT) for c in ("use", "off"))
    assert warm.step.prefix_hit_len == 65
    for ours, theirs in zip(warm.logprobs, alone.logprobs, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.real
def test_smollm2_resumes_a_conversation_exactly():
    session, history = local_session(), user("Give me a word that rhymes with cat.")
    first = session.chat(history, model=SMOL, max_tokens=12)
    history += [first.message, *user("And one that rhymes with dog?")]
    warm = session.chat(history, model=SMOL, **EXACT)
    assert same_bits(warm, cold(history, SMOL, **EXACT))
    assert warm.step.prefix_hit_len == first.step.total_tokens + len(first.tokens) - 1
