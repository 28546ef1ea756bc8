"""Every family matches `transformers` at every position."""

import numpy as np
import pytest
import torch
import transformers

from continuum.backends.local.kernels import instruction_sets
from tests.support.models import SMOL, VOCAB_SIZE
from tests.support.sessions import local_session, tokens, user

TOLERANCE = 2e-3
STRETCH = {"rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = {**STRETCH, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}

CHECKPOINTS = {
    "llama": ("llama", {}),
    "llama, linear RoPE": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
    ),
    "llama, llama3 RoPE": ("llama", {"rope_parameters": LLAMA3}),
    "llama, YaRN": ("llama", {"rope_parameters": {**STRETCH, "rope_type": "yarn"}}),
    "llama, biases, bf16": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "dtype": "bfloat16"},
    ),
    "qwen2, sharded": ("qwen2", {"shard_size": "60KB"}),
    "qwen3, fp16": ("qwen3", {"dtype": "float16"}),
    "qwen3.5": ("qwen3_5", {}),
    "qwen3.5, biases, bf16": ("qwen3_5", {"attention_bias": True, "dtype": "bfloat16"}),
    "qwen3.5, multimodal layout": ("qwen3_5", {"multimodal": True}),
    "qwen3.5 with experts": ("qwen3_5_moe", {}),
    "qwen3.5 with stacked experts, multimodal layout, bf16": (
        "qwen3_5_moe",
        {"stacks_experts": True, "multimodal": True, "dtype": "bfloat16"},
    ),
    "qwen3-next": ("qwen3_next", {}),
    "qwen3-next, some plain layers, weights not renormalised": (
        "qwen3_next",
        {"decoder_sparse_step": 2, "mlp_only_layers": [3], "norm_topk_prob": False},
    ),
}


def expected_logprobs(model, ids, multimodal=False):
    loader = (
        transformers.AutoModelForImageTextToText
        if multimodal
        else transformers.AutoModelForCausalLM
    )
    reference = loader.from_pretrained(model.removeprefix("hf:"), dtype=torch.float32)
    with torch.no_grad():
        return reference(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()


def as_array(reply):
    return np.array([[top[token] for token in range(len(top))] for top in reply.logprobs])


# Families differ above the kernels, so a few of them reach all of the reference's.
ON_REFERENCE = ["llama, biases, bf16", "qwen3, fp16", "qwen3.5 with experts"]


@pytest.mark.parametrize(
    ("name", "kernels"),
    [*((name, "cpu") for name in CHECKPOINTS), *((name, "reference") for name in ON_REFERENCE)],
)
def test_a_seeded_model_matches_transformers_at_every_position(seeded, name, kernels):
    family, changes = CHECKPOINTS[name]
    model, session = seeded(family, **changes), local_session(kernels=kernels)
    options = {"model": model, "logprobs": VOCAB_SIZE, "ignore_eos": True}
    short, long = tokens(20), tokens(290, seed=1)

    rows = [as_array(session.generate(short[:n], max_tokens=1, **options))[0] for n in range(1, 21)]
    reply = session.generate(long, max_tokens=24, **options)

    multimodal = "multimodal" in changes
    assert np.abs(rows - expected_logprobs(model, short, multimodal)).max() < TOLERANCE
    expected = expected_logprobs(model, long + reply.tokens[:-1], multimodal)[289:]
    assert np.abs(as_array(reply) - expected).max() < TOLERANCE


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_each_instruction_set_of_this_machine_matches_transformers(hybrid, instruction_set):
    session, prompt = local_session(kernels=f"cpu:{instruction_set}"), tokens(70)
    reply = session.generate(
        prompt, model=hybrid, logprobs=VOCAB_SIZE, max_tokens=8, ignore_eos=True
    )
    expected = expected_logprobs(hybrid, prompt + reply.tokens[:-1])[69:]
    assert np.abs(as_array(reply) - expected).max() < TOLERANCE


def test_the_seeded_hybrid_remembers_enough_for_a_lost_state_to_show(hybrid, monkeypatch):
    from continuum.tiers.host_pool import HostPool

    session, prompt = local_session(), tokens(60)
    options = {"model": hybrid, "logprobs": VOCAB_SIZE, "max_tokens": 1}
    session.generate(prompt[:21], **options)
    copy = HostPool.copy
    monkeypatch.setattr(
        HostPool, "copy", lambda pool, is_state, *pair: is_state or copy(pool, False, *pair)
    )
    reply = session.generate(prompt, **options)
    assert reply.step.prefix_hit_len == 21
    assert np.abs(as_array(reply) - expected_logprobs(hybrid, prompt)[-1]).max() > 50 * TOLERANCE


@pytest.mark.real
def test_smollm2_matches_transformers_at_every_position():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL.removeprefix("hf:"))
    messages = [{"role": "system", "content": "Be brief."}, *user("Name three rivers.")]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    session, options = local_session(), {"model": SMOL, "logprobs": 49152}

    rows = [
        as_array(session.generate(prompt[:n], max_tokens=1, **options))[0]
        for n in range(1, len(prompt))
    ]
    reply = session.chat(messages, max_tokens=8, **options)

    assert (reply.step.total_tokens, reply.step.prefix_hit_len) == (len(prompt), len(prompt) - 1)
    assert reply.text == tokenizer.decode(reply.tokens, skip_special_tokens=True)
    expected = expected_logprobs(SMOL, prompt + reply.tokens[:-1])
    assert np.abs(np.concatenate([rows, as_array(reply)]) - expected).max() < TOLERANCE
