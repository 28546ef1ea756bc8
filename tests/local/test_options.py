"""Penalties, biases, several choices and OpenAI's log-probabilities on a local model."""

from collections import Counter

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor

from continuum import InvalidRequest, Session
from continuum.backends.local.engine.sampler import Sampler
from continuum.backends.local.runners.kernels import KernelRunner
from tests.support.providers import until
from tests.support.sessions import EXACT, cold, local_session, same_bits, tokens, user

LONG = EXACT | {"max_tokens": 24}
SAMPLED = {"temperature": 1, "seed": 5}
OPTIONS = [
    {"min_p": 0.5, **SAMPLED},
    {"frequency_penalty": -0.7},
    {"presence_penalty": -2},
    {"repetition_penalty": 1.8},
    {"repeat_penalty": 0.6, **SAMPLED},
    {"logit_bias": {"7": 2.5, 9: 3}},
]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: next(iter(options)))
def test_each_option_changes_the_reply_and_warm_equals_cold_with_drafts(model, options):
    session, prompt = local_session(), tokens(40)
    session.generate(prompt, model=model, **LONG, **options)
    warm = session.generate(prompt, model=model, **LONG, **options)
    assert same_bits(warm, cold(prompt, model, **LONG, **options))
    assert warm.step.prefix_hit_len == 39 and warm.step.accepted_tokens > 10
    plain = session.generate(prompt, model=model, **LONG, **dict([*options.items()][1:]))
    assert plain.tokens != warm.tokens
    # The drafts now come from a reply that this call will part from.
    other = tokens(40)[:-1]
    session.generate(other, model=model, **LONG, **dict([*options.items()][1:]))
    misled = session.generate(other, model=model, **LONG, **options)
    assert same_bits(misled, cold(other, model, **LONG, **options))


def test_penalties_are_those_of_openai_and_transformers(dense, monkeypatch):
    scores, draw = [], Sampler.draw
    monkeypatch.setattr(Sampler, "draw", lambda s, x, at: (scores.append(x), draw(s, x, at))[1])
    prompt = tokens(20)
    cold(prompt, dense, **LONG, logit_bias={3: 1.5}, frequency_penalty=-0.3, presence_penalty=0.8)
    added, scores[:] = scores[:], []
    reply = cold(prompt, dense, **LONG, repetition_penalty=0.7)
    scaled = scores[:]
    assert len(set(reply.tokens)) < 20

    def logits_after(history):
        cold(history, dense, max_tokens=1)
        return scores[-1].copy()

    for position in (0, 23):
        history = prompt + reply.tokens[:position]
        theirs = RepetitionPenaltyLogitsProcessor(0.7)(
            torch.tensor([history]), torch.tensor(logits_after(history))[None]
        )
        assert scaled[position] == pytest.approx(theirs[0].numpy(), abs=1e-5)
        drawn = [int(each.argmax()) for each in added[:position]]
        expected = logits_after(prompt + drawn)
        expected[3] += 1.5
        for token, count in Counter(drawn).items():
            expected[token] -= -0.3 * count + 0.8
        assert added[position] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("temperature", "min_p"), [(1, 0.3), (2, 0.45), (0.5, 0.1), (1, 1)])
def test_min_p_keeps_the_tokens_that_transformers_keeps(temperature, min_p):
    logits = np.log(np.float32([0.1, 0.4, 0.05, 0.3, 0.15]))
    kept = MinPLogitsWarper(min_p)(None, torch.tensor(logits / temperature)[None])[0].isfinite()
    sampler = Sampler(temperature, 1, 0, b"", min_p)
    drawn = {sampler.draw(logits, position) for position in range(200)}
    assert drawn == set(kept.nonzero().flatten().tolist()) and len(drawn) < 5


def test_a_bias_forces_and_bans_but_a_grammar_comes_first(dense):
    assert cold("Hi", dense, max_tokens=3, logit_bias={65: 1e300}).tokens == [65] * 3
    [best] = cold("Hi", dense, max_tokens=1).tokens
    assert cold("Hi", dense, max_tokens=1, logit_bias=[[best, False]]).tokens != [best]
    wanted = {"type": "json_schema", "json_schema": {"schema": {"const": 1}}}
    assert cold(user("Hi"), dense, logit_bias={65: 100}, response_format=wanted).text == "1"


def test_choices_are_different_draws_on_one_prefill(model, monkeypatch):
    rows, run = [], KernelRunner.run

    def counting(self, chunks, threads):
        rows.extend(len(chunk.tokens) - chunk.num_drafts for chunk in chunks)
        return run(self, chunks, threads)

    monkeypatch.setattr(KernelRunner, "run", counting)
    prompt, options = tokens(300), EXACT | SAMPLED
    with Session.open(":memory:", model=model) as session:
        reply = session.generate(prompt, n=4, **options)
        assert sum(rows) <= 299 + 4 * 6
        stored = session.generate(prompt, n=4, **options)
        warm = session.generate(prompt, n=4, cache="state", **options)
    assert stored.step.memo_hit and warm.step.prefix_hit_len == 299
    assert len({tuple(choice.tokens) for choice in reply.choices}) == 4
    assert (reply.usage["prompt_tokens"], reply.usage["completion_tokens"]) == (300, 24)
    for other in (stored, warm, cold(prompt, model, n=4, **options)):
        assert all(same_bits(*pair) for pair in zip(reply.choices, other.choices, strict=True))
    assert same_bits(reply, cold(prompt, model, **options))


def test_greedy_choices_are_equal_and_a_stream_gives_the_first(dense):
    reply = cold("Hi", dense, n=3, **EXACT)
    assert [same_bits(reply, choice) for choice in reply.choices] == [True] * 3
    stream = local_session().stream(user("Hi"), model=dense, n=2, **LONG, **SAMPLED)
    text = "".join(delta.text for delta in stream)
    assert [choice.text == text for choice in stream.reply.choices] == [True, False]


def test_closing_a_stream_stops_all_its_choices(seeded):
    session, endless = local_session(), seeded("llama", max_position_embeddings=200_000)
    options = {"n": 3, "max_tokens": -1, "ignore_eos": True, **SAMPLED}
    with session.stream(user("Go on"), model=endless, **options) as stream:
        next(stream)
    until(lambda: session.cache().budget.num_leased == 0)


def test_openais_logprobs_spell_each_token_that_was_drawn(dense):
    options = {"max_tokens": 24, "ignore_eos": True, "frequency_penalty": 1, **SAMPLED}
    every = cold(user("Hi"), dense, logprobs=261, **options)
    stream = local_session().stream(user("Hi"), model=dense, top_logprobs=2, **options)
    streamed = [entry for delta in stream for entry in delta.logprobs]
    entries = stream.reply.token_logprobs
    assert streamed and streamed == entries[: len(streamed)] and every.token_logprobs is None
    for entry, token, scores in zip(entries, every.tokens, every.logprobs, strict=True):
        assert entry["logprob"] == scores[token]
        assert [each["logprob"] for each in entry["top_logprobs"]] == [*scores.values()][:2]
    spelled = bytes(
        byte for entry in entries if len(entry["bytes"]) == 1 for byte in entry["bytes"]
    )
    assert spelled.decode(errors="replace") == every.text
    assert any(entry["logprob"] < entry["top_logprobs"][1]["logprob"] for entry in entries)
    bare = cold(user("Hi"), dense, logprobs=True, **options)
    assert bare.token_logprobs == [entry | {"top_logprobs": []} for entry in entries]
    assert [len(top) for top in bare.logprobs] == [1] * 24


def test_max_tokens_of_minus_one_runs_to_the_end_of_the_context(seeded):
    short = seeded("llama", max_position_embeddings=1100)
    reply = cold(tokens(10), short, max_tokens=-1, ignore_eos=True, logit_bias={7: 100})
    assert (len(reply.tokens), reply.finish_reason) == (1090, "length")


def test_hints_are_let_through_and_split_no_key(dense):
    with Session.open(":memory:", model=dense, max_tokens=2) as session:
        session.chat(user("Hi"), cache_prompt=True)
        for hints in ({}, {"keep_alive": "5m"}, {"extra_body": {"cache_prompt": False}}):
            assert session.chat(user("Hi"), **hints).step.memo_hit


def test_other_servers_samplers_are_let_through_while_they_are_off(dense):
    off = {"mirostat": 0, "mirostat_tau": 5, "dry_multiplier": 0.0, "dry_base": 1.75, "top_a": 0}
    given = {"verbosity": "low", "skip_special_tokens": True, "num_ctx": 4096, **off}
    plain, reply = (cold(user("Hi"), dense, max_tokens=4, **more) for more in ({}, given))
    assert reply.tokens == plain.tokens
    with pytest.raises(InvalidRequest, match="implements 'dry_multiplier' only as 0"):
        cold(user("Hi"), dense, **given | {"dry_multiplier": 0.8})


@pytest.mark.parametrize(
    "options",
    [
        *({"min_p": value} for value in (1.5, "0.1", True)),
        *({"n": value} for value in (0, 129, 2.5, True)),
        *({"logit_bias": value} for value in ({261: 1}, {-1: 1}, {"a": 1}, {1: None}, [1], "1")),
        {"frequency_penalty": 1e300},
        {"presence_penalty": []},
        {"repetition_penalty": 0},
        {"repeat_penalty": 1.1, "repetition_penalty": 1.2},
        {"max_tokens": -2},
    ],
    ids=str,
)
def test_a_bad_value_is_refused_by_name(dense, options):
    with pytest.raises(InvalidRequest, match=f"^{next(iter(options))}"):
        cold("Hi", dense, **options)
