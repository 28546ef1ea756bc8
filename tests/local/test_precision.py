"""`quantize` and `kv`: what they cost in accuracy and bytes, and what they key."""

import numpy as np
import pytest

from continuum import BackendRegistry, InvalidRequest, Session
from continuum.backends import LocalBackend
from tests.local.test_accuracy import as_array
from tests.support.sessions import EXACT, same_bits, tokens

WHOLE_BLOCKS = {"hidden_size": 96, "intermediate_size": 128, "head_dim": 32}


def ask(model, prompt, store=":memory:", max_tokens=1, **settings):
    backends = BackendRegistry()
    backends.register("hf", LocalBackend(**settings))
    with Session.open(store, backends=backends) as session:
        return session.generate(prompt, model=model, **{**EXACT, "max_tokens": max_tokens})


def test_the_error_grows_as_bits_are_taken_away(seeded):
    model, prompt = seeded("qwen3", **WHOLE_BLOCKS), tokens(50)
    exact = as_array(ask(model, prompt))
    coarser = [{"kv": "f16"}, {"kv": "q8_0"}, {"quantize": "q8_0"}, {"quantize": "q4_0"}]
    errors = [np.abs(as_array(ask(model, prompt, **each)) - exact).mean() for each in coarser]
    assert errors == sorted(set(errors)) and errors[0] > 0 and errors[2] < 0.05


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe"])
def test_each_precision_has_its_own_replies_and_exact_state(seeded, tmp_path, family):
    model, store = seeded(family, **WHOLE_BLOCKS), tmp_path / "s.db"
    for settings in ({}, {"kv": "q8_0"}, {"quantize": "q4_0"}, {"quantize": "Q8_0"}):
        assert ask(model, tokens(40), store, **settings).step.tokens_saved == 0
        warm = ask(model, tokens(60), store, 4, **settings)
        assert same_bits(warm, ask(model, tokens(60), max_tokens=4, **settings))
        assert warm.step.prefix_hit_len >= 39
    for same in ({"kv": "f32"}, {"quantize": "q8_0", "kv": "f16"}):
        assert ask(model, tokens(40), store, **same).step.tier == "memo"


def test_the_store_holds_keys_and_values_at_their_smaller_size(seeded, tmp_path):
    model, sizes = seeded("qwen3", **WHOLE_BLOCKS), {}
    for kv in ("f32", "f16", "q8_0"):
        ask(model, tokens(64), tmp_path / f"{kv}.db", kv=kv)
        files = (tmp_path / f"{kv}.db.tensors").rglob("*")
        sizes[kv] = max(file.stat().st_size for file in files if file.is_file())
    numbers = 64 * 2 * 2 * 2 * 32  # tokens, layers, keys and values, heads, dimensions
    assert sizes == {"f32": 4 * numbers, "f16": 2 * numbers, "q8_0": numbers * 34 // 32}


@pytest.mark.parametrize("setting", [{"quantize": "q4_k_m"}, {"kv": "bf16"}, {"kv": 16}])
def test_an_unknown_precision_lists_the_known_ones(setting):
    with pytest.raises(InvalidRequest, match=rf"{next(iter(setting))} must be .*'q8_0'"):
        LocalBackend(**setting)


def test_a_model_off_the_kernels_does_not_silently_keep_its_precision(seeded):
    with pytest.raises(InvalidRequest, match="only the kernels take `quantize` and `kv`"):
        ask(seeded("mamba"), tokens(4), quantize="q8_0")
