"""Mistral, Gemma, Qwen3-MoE, gpt-oss and Phi: close to `transformers`, and warm equal to cold."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from continuum import InvalidRequest, Session
from continuum.backends import LocalBackend
from tests.local.test_accuracy import TOLERANCE, as_array, expected_logprobs
from tests.local.test_transformers import is_close
from tests.support.sessions import EXACT, cold, local_session, registry, same_bits, tokens

LINEAR = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
PARTIAL = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
FACTORS = {"short_factor": [1.0, 1.1, 1.2], "long_factor": [1.0, 3.0, 9.0]}
LONG_ROPE = {
    "rope_parameters": PARTIAL | FACTORS | {"rope_type": "longrope", "factor": 64.0},
    "original_max_position_embeddings": 64,
    "sliding_window": None,
}
FAMILIES = [
    *("mistral", "ministral", "ministral3", "gemma3", "gemma4", "gemma4_unified", "gemma4_moe"),
    *("qwen3_moe", "gpt_oss", "phi3"),
]
VARIANTS = {
    "ministral3, multimodal layout": ("ministral3", {"multimodal": True}),
    "gemma3, multimodal layout": ("gemma3", {"multimodal": True, "rope_parameters": LINEAR}),
    "gemma4, multimodal layout, bf16": ("gemma4", {"multimodal": True, "dtype": "bfloat16"}),
    "mistral, multimodal layout": ("mistral", {"multimodal": True, "sliding_window": None}),
    "qwen3_moe, stacked, a plain layer, a window": (
        "qwen3_moe",
        {"stacks_experts": True, "mlp_only_layers": [0], "norm_topk_prob": False}
        | {"use_sliding_window": True, "sliding_window": 40},
    ),
    "phi3, partial RoPE": ("phi3", {"rope_parameters": PARTIAL, "sliding_window": None}),
}
CASES = {family: (family, {}) for family in FAMILIES} | VARIANTS


@pytest.mark.parametrize(
    ("name", "kernels"),
    [*((name, "cpu") for name in CASES), ("gemma4", "reference"), ("gpt_oss", "reference")],
)
def test_a_seeded_model_matches_transformers(seeded, name, kernels):
    family, changes = CASES[name]
    session = local_session(kernels=kernels).using(model=seeded(family, **changes), **EXACT)
    prompt, lengths = tokens(270), [1, 7, 8, 9, 10, 64, 65]
    rows = [as_array(session.generate(prompt[:n], max_tokens=1))[0] for n in lengths]
    reply = session.generate(prompt)
    ids, multimodal = prompt + reply.tokens[:-1], "multimodal" in changes
    expected = expected_logprobs(seeded(family, **changes), ids, multimodal)
    assert np.abs(rows - expected[np.array(lengths) - 1]).max() < TOLERANCE
    assert np.abs(as_array(reply) - expected[269:]).max() < TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_warm_is_cold_on_both_sides_of_a_windows_edge(seeded, family):
    model, trunk = seeded(family), tokens(300)
    session = local_session(step_tokens=48, threads=2).using(model=model, **EXACT)
    session.generate(trunk)
    splits = [3, 7, 8, 9, 255, 263, 264]
    prompts = [[*trunk[:split], 256, *tokens(split % 5)] for split in splits]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(session.generate, prompts))
    assert [reply.step.prefix_hit_len for reply in replies] == splits
    assert all(same_bits(r, cold(p, model, **EXACT)) for r, p in zip(replies, prompts, strict=True))


@pytest.mark.parametrize("kv", ["f32", "f16", "q8_0"])
@pytest.mark.parametrize("family", ["gemma4", "gpt_oss"])
def test_pages_of_each_type_come_back_from_disk_and_drafts_change_no_bit(
    seeded, family, kv, tmp_path
):
    def opened():
        backends = registry(hf=LocalBackend(kv=kv))
        return Session.open(tmp_path / "a.db", backends=backends, cache="state", **options)

    options = {"model": seeded(family), **EXACT, "max_tokens": 20}
    with opened() as session:
        session.generate(tokens(40))
    with opened() as session:
        first, drafted = (session.generate([*tokens(21), 256]) for _ in range(2))
    expected = local_session(kv=kv, draft=None).generate([*tokens(21), 256], **options)
    assert same_bits(first, expected) and same_bits(drafted, expected)
    assert first.step.prefix_hit_len == 21 and drafted.step.accepted_tokens > 0


def test_replies_of_the_transformers_runner_still_hit_and_it_still_finds_its_state(
    seeded, tmp_path
):
    def ask(kernels, prompt):
        backends = registry(hf=LocalBackend(kernels=kernels))
        with Session.open(tmp_path / "a.db", backends=backends) as session:
            return session.generate(prompt, model=seeded("gemma3"), **EXACT)

    stored = ask("transformers", tokens(40))
    hit = ask("auto", tokens(40))
    assert hit.step.memo_hit and same_bits(hit, stored)
    on_kernels = ask("auto", [*tokens(40), 256])
    assert on_kernels.step.prefix_hit_len == 0 and not on_kernels.step.gdn_hit
    resumed = ask("transformers", [*tokens(40), 257])
    assert resumed.step.prefix_hit_len == 39 and resumed.step.gdn_hit
    assert is_close(resumed, cold([*tokens(40), 257], seeded("gemma3"), **EXACT))


def test_transformers_runs_the_multimodal_layout_of_mistral_too(seeded):
    model = seeded("ministral3", multimodal=True)
    reply = local_session(kernels="transformers").generate(tokens(20), model=model, **EXACT)
    assert is_close(reply, cold(tokens(20), model, **EXACT))


def edited(model, folder, **changes):
    """A key that is `...` is taken out."""
    shutil.copytree(model.removeprefix("hf:"), folder)
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in (config | changes).items() if value is not ...}
    (folder / "config.json").write_text(json.dumps(kept))
    return f"hf:{folder}"


YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 4096}
AS_PUBLISHED = {
    "gemma3": {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "sliding_window_pattern": 2}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "layer_types": ...},
    "gpt_oss": {"rope_theta": 150000, "rope_scaling": YARN | {"truncate": False}},
    "mistral": {"rope_theta": 1e8, "layer_types": ["full_attention", "sliding_attention"]},
    "phi3": {"rope_theta": 1e4, "rope_scaling": {"type": "longrope", **FACTORS}}
    | {"partial_rotary_factor": 0.5, "original_max_position_embeddings": 64},
}


@pytest.mark.parametrize("family", AS_PUBLISHED)
def test_the_older_keys_of_published_configs_are_read_as_transformers_does(
    seeded, tmp_path, family
):
    model = edited(seeded(family), tmp_path / "m", rope_parameters=..., **AS_PUBLISHED[family])
    reply = local_session(kernels="cpu").generate(tokens(90), model=model, **EXACT)
    expected = expected_logprobs(model, tokens(90) + reply.tokens[:-1])[89:]
    assert np.abs(as_array(reply) - expected).max() < TOLERANCE
    assert not same_bits(reply, cold(tokens(90), seeded(family), **EXACT))


def test_what_a_family_does_not_compute_falls_back(seeded, tmp_path):
    model = edited(seeded("gemma3"), tmp_path / "m", hidden_activation="relu")
    reply = cold(tokens(20), model, **EXACT)
    expected = expected_logprobs(model, tokens(20) + reply.tokens[:-1])[19:]
    assert np.abs(as_array(reply) - expected).max() < TOLERANCE


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gemma3", {"hidden_activation": "relu"}, "activation is 'relu'"),
        ("gemma3", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma4", {"num_kv_shared_layers": 5}, "no keys and values to share"),
        ("gemma4", {"vocab_size_per_layer_input": 200}, "no embedding for each layer"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "bidirectional"),
        ("ministral3", {"is_causal": False}, "bidirectional"),
        ("mistral", {"sliding_window": 0}, "sliding window is 0"),
        ("gpt_oss", {"sliding_window": None}, "no sliding_window"),
        ("gpt_oss", {"num_experts_per_tok": 8}, "to 8 of 7 experts"),
    ],
)
def test_a_config_that_the_kernels_cannot_take_is_named(seeded, tmp_path, family, changes, cause):
    model = edited(seeded(family), tmp_path / "m", **changes)
    with pytest.raises(InvalidRequest, match=cause):
        local_session(kernels="cpu").generate([1, 2], model=model)
