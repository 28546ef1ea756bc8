"""Any other causal model runs through `transformers`, with its state in the same tiers."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

from continuum import ContinuumWarning, InvalidRequest, Reason, Session
from continuum.backends import LocalBackend
from continuum.backends.local.runners.transformers.layout import Layout
from continuum.backends.local.runners.transformers.trials import Trials
from tests.support.sessions import EXACT, cold, local_session, registry, tokens, user

TOLERANCE = 1e-3
GPT2 = "hf:openai-community/gpt2"
SHORT = {"max_position_embeddings": 64}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64}
LONGROPE |= {"factor": 64.0, "short_factor": [1] * 6, "long_factor": [3] * 6}


def as_array(logprobs):
    return np.array([[top[token] for token in sorted(top)] for top in logprobs])


def is_close(a, b):
    difference = np.abs(as_array(a.logprobs) - as_array(b.logprobs)).max()
    return a.tokens == b.tokens and difference < TOLERANCE


def reference(model):
    return transformers.AutoModelForCausalLM.from_pretrained(
        model.removeprefix("hf:"), dtype=torch.float32
    )


def error_against_transformers(model, prompt, reply):
    with torch.no_grad():
        logits = reference(model)(torch.tensor([prompt + reply.tokens[:-1]])).logits
    expected = logits[0, len(prompt) - 1 :].log_softmax(-1).numpy()
    return np.abs(as_array(reply.logprobs) - expected).max()


@pytest.mark.parametrize("family", ["gemma2", "mamba", "mamba2", "lfm2", "rwkv"])
def test_a_prefix_is_reused_from_memory_and_from_disk_within_the_tolerance(
    seeded, family, tmp_path
):
    model, shared, hits = seeded(family), tokens(70), []
    for ends in ([[], [7, 8, 9]], [[10, 11], []]):
        backends = registry(hf=LocalBackend(step_tokens=64))
        with Session.open(tmp_path / "a.db", backends=backends, cache="state") as session:
            for end in ends:
                reply = session.generate(shared + end, model=model, **EXACT)
                hits.append(reply.step.prefix_hit_len)
                assert is_close(reply, cold(shared + end, model, **EXACT))
                assert error_against_transformers(model, shared + end, reply) < TOLERANCE
            session.cache().audit()
    assert hits == [0, 69, 69, 69] and reply.step.gdn_hit


def test_a_sliding_window_is_recomputed_and_never_cut_back(seeded):
    model, session, prompt = seeded("mistral"), local_session(kernels="transformers"), tokens(30)
    session.generate(prompt, model=model, **EXACT)
    first, again = (session.generate(prompt[:10], model=model, **EXACT) for _ in range(2))
    assert (first.step.matched_len, first.step.prefix_hit_len) == (10, 0)
    assert first.step.lookups[1].reason is Reason.NO_CHECKPOINT
    assert again.step.prefix_hit_len == 9
    assert error_against_transformers(model, prompt[:10], first) < TOLERANCE
    assert is_close(again, first)


def test_a_window_that_is_not_full_yet_is_restored_too(seeded):
    model, session = seeded("mistral"), local_session(kernels="transformers")
    for length in (3, 7, 8, 9, 10, 20):
        reply = session.generate(tokens(length), model=model, **{**EXACT, "max_tokens": 1})
        assert reply.step.cache_hit == (length > 3)
        assert error_against_transformers(model, tokens(length), reply) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {"hidden_act": "gelu"}), ("gemma2", {"sliding_window": 4096})],
)
def test_state_that_only_grows_is_reused_to_the_token(seeded, family, changes):
    model, session = seeded(family, **changes), local_session()
    session.generate(tokens(60), model=model, **EXACT)
    reply = session.generate(prompt := [*tokens(37), 260], model=model, **EXACT)
    assert (reply.step.prefix_hit_len, reply.step.gdn_hit) == (37, False)
    assert error_against_transformers(model, prompt, reply) < TOLERANCE


@pytest.mark.parametrize("family", ["gemma2", "mamba"])
def test_conversations_at_once_in_little_memory_keep_their_own_state(seeded, family):
    model, session = seeded(family), local_session(memory="70kB")
    system = [{"role": "system", "content": "Answer in one word, please."}]
    prompts = [system + user(f"Code word {n}") for n in range(6)]
    options = {**EXACT, "max_tokens": 20}
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda p: session.chat(p, model=model, **options), prompts))
    assert all(
        is_close(r, cold(p, model, **options)) for p, r in zip(prompts, replies, strict=True)
    )
    session.cache().audit()


def test_the_seeded_mamba_remembers_enough_for_a_lost_state_to_show(seeded, monkeypatch):
    # Without the trial, several tokens would go in at once, and its scan would start from zeros.
    monkeypatch.setattr(Trials, "resumes_with", lambda trials, layout: None)
    model, session = seeded("mamba"), local_session()
    session.generate(tokens(30), model=model, **EXACT)
    reply = session.generate(tokens(40), model=model, **EXACT)
    assert error_against_transformers(model, tokens(40), reply) > 10 * TOLERANCE


@pytest.mark.real
@pytest.mark.soak
def test_pretrained_gpt2_reuses_a_prefix_and_matches_transformers():
    text, options = "The river rises in the mountains. ", {"max_tokens": 2, "logprobs": 50257}
    session = local_session().using(model=GPT2, **options)
    length = session.generate(text + "It").step.total_tokens
    warm = session.generate(prompt := text + "Its mouth")
    assert warm.step.prefix_hit_len == length - 1
    assert is_close(warm, session.generate(prompt, cache="off"))
    ids = transformers.AutoTokenizer.from_pretrained(GPT2.removeprefix("hf:"))(prompt)["input_ids"]
    assert error_against_transformers(GPT2, ids, warm) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"rope_parameters": DYNAMIC, **SHORT}, "'dynamic', depends on the total length"),
        ("llama", {"rope_parameters": LONGROPE}, "'longrope', depends on the total length"),
        ("recurrent_gemma", {}, "it hands back no state"),
        ("minimax", {}, "holds a MiniMaxCache"),
    ],
)
def test_unsafe_state_is_not_reused_but_whole_replies_are_and_it_says_so(
    seeded, family, changes, cause, tmp_path
):
    model, prompts = seeded(family, **changes), [tokens(120), tokens(90), tokens(61), tokens(20)]
    with Session.open(tmp_path / "a.db", model=model, **EXACT) as session:
        with pytest.warns(
            ContinuumWarning, match=f"cannot be reused safely.*{cause}.*whole replies"
        ):
            session.generate(tokens(200))
        with ThreadPoolExecutor(4) as pool:
            replies = list(pool.map(session.generate, prompts))
        again = session.generate(prompts[0])
        assert {s.tier for s in session.cache_stats() if s.entries} == {"memo"}
    assert again.step.memo_hit and again.step.lookups[0].reason is Reason.NOT_APPLICABLE
    for prompt, reply in zip(prompts, replies, strict=True):
        assert (reply.step.hit, reply.step.lookups[0].reason) == (False, Reason.NOT_APPLICABLE)
        if "dynamic" in cause:  # as `generate` has it, a key stays as it was first computed
            steps = reference(model).generate(
                torch.tensor([prompt]),
                max_new_tokens=6,
                output_logits=True,
                return_dict_in_generate=True,
            )
            expected = torch.cat(steps.logits).log_softmax(-1).numpy()
        else:
            whole, ids = reference(model), prompt + reply.tokens
            with torch.no_grad():
                rows = [whole(torch.tensor([ids[:-n]])).logits[0, -1] for n in range(6, 0, -1)]
            expected = torch.stack(rows).log_softmax(-1).numpy()
        assert np.abs(as_array(reply.logprobs) - expected).max() < TOLERANCE


def test_state_that_does_not_come_back_as_it_was_saved_is_never_reused(seeded, monkeypatch):
    read = Layout.read
    monkeypatch.setattr(
        Layout, "read", lambda layout, pages, state, count: read(layout, pages, 0.99 * state, count)
    )
    model, session = seeded("mamba2"), local_session()
    with pytest.warns(ContinuumWarning, match="a trial run from saved state did not match"):
        session.generate(tokens(30), model=model, **EXACT)
    reply = session.generate(tokens(40), model=model, **EXACT)
    assert not reply.step.hit and error_against_transformers(model, tokens(40), reply) < TOLERANCE


def test_a_model_that_looks_ahead_is_refused(seeded):
    with pytest.raises(InvalidRequest, match="it is not causal"):
        local_session().generate([1, 2], model=seeded("bert"))


OWN_CODE = """
import pathlib
import transformers

pathlib.Path({ran!r}).touch()

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_checkpoints_own_code_runs_only_when_asked_and_is_part_of_its_identity(
    dense, tmp_path, monkeypatch
):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "m"))
    folder, ran = shutil.copytree(dense.removeprefix("hf:"), tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(OWN_CODE.format(ran=str(ran)))
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    options = {"model": f"hf:{folder}", **EXACT}

    (folder / "config.json").write_text(json.dumps({**config, "model_type": "mistral"}))
    local_session().generate(tokens(20), **options)
    (folder / "config.json").write_text(json.dumps({**config, "model_type": "own"}))
    with pytest.raises(InvalidRequest, match="trust_remote_code=True"):
        local_session().generate(tokens(20), **options)
    assert not ran.exists()

    session = local_session(trust_remote_code=True)
    first, second = (session.generate(tokens(20), **options) for _ in range(2))
    assert ran.exists() and second.step.prefix_hit_len == 19
    assert is_close(first, cold(tokens(20), dense, **EXACT))
    (folder / "own.py").write_text(OWN_CODE.format(ran=str(ran)) + "# edited\n")
    assert not session.generate(tokens(20), **options).step.hit
