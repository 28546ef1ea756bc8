"""LoRA adapters as PEFT writes them, against the models that PEFT merges."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from continuum import BackendRegistry, InvalidRequest, Session
from continuum.backends import LocalBackend
from continuum.backends.local.adapters import passes
from continuum.backends.local.kernels.cpu import CpuKernels
from tests.support.models import CHATML, byte_tokenizer, write_model

PROMPT = list(range(30, 100))
OPTIONS = {"max_tokens": 12, "logprobs": 5, "ignore_eos": True}


def write_adapter(folder, base, seed, **settings):
    """Returns the merged model."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", **settings})
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.1)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.merge_and_unload()


def check_against(merged, reply):
    with torch.no_grad():
        logits = merged(torch.tensor([[*PROMPT, *reply.tokens]])).logits[0, len(PROMPT) - 1 :]
    for row, top in zip(logits.log_softmax(-1), reply.logprobs, strict=False):
        ids, ours = zip(*top.items(), strict=True)
        np.testing.assert_allclose(ours, row[list(ids)], atol=2e-3)
    assert len(reply.logprobs) == OPTIONS["max_tokens"]


def open_session(store=":memory:", **settings):
    backends = BackendRegistry()
    backends.register("hf", LocalBackend(**settings))
    return Session.open(store, backends=backends, **OPTIONS)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    root = tmp_path_factory.mktemp("c++")
    base = write_model(root / "base", "qwen2", hidden_size=96)
    own = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"layers.1.self_attn.q_proj": 3}}
    targets = ["q_proj", "v_proj", "down_proj", "lm_head"]
    merged = [
        write_adapter(root / "a", base, 1),
        write_adapter(root / "b", base, 2, target_modules=targets, use_rslora=True, **own),
    ]
    return root, [f"hf:{base}+{root / name}" for name in "ab"], merged


def test_two_adapters_share_passes_and_weights_but_no_entry(two, monkeypatch):
    (root, names, merged), sizes, packed = two, [], []
    run, matrix, both = passes._run, CpuKernels.matrix, threading.Barrier(2)
    forward = passes.JointPasses.forward

    def in_step(self, *arguments):
        both.wait(60)
        self._num_expected = 2
        return forward(self, *arguments)

    with open_session(draft=None) as session:
        with monkeypatch.context() as patch:
            patch.setattr(passes, "GATHER_SECONDS", 60)
            patch.setattr(passes.JointPasses, "forward", in_step)
            patch.setattr(passes, "_run", lambda steps: sizes.append(len(steps)) or run(steps))
            patch.setattr(
                CpuKernels, "matrix", lambda k, *p: packed.append(p[0].shape) or matrix(k, *p)
            )
            with ThreadPoolExecutor() as pool:
                replies = list(pool.map(lambda name: session.generate(PROMPT, model=name), names))
            plain = session.generate(PROMPT, model=f"hf:{root / 'base'}")
        assert sizes == [2] * 12
        assert packed.count((96, 100)) == 2  # down_proj, once for each layer
        assert len({tuple(each.tokens) for each in (*replies, plain)}) == 3
        assert [each.step.tokens_saved for each in (*replies, plain)] == [0, 0, 0]
        warm = [session.generate(PROMPT, model=name, stop="never") for name in names]
    for model, together, alone in zip(merged, replies, warm, strict=True):
        check_against(model, together)
        assert (alone.logprobs, alone.step.tokens_saved) == (together.logprobs, len(PROMPT) - 1)


@pytest.mark.parametrize("family", ["llama", "gemma4"])
def test_steps_of_unequal_size_and_time_give_the_bits_of_each_alone(tmp_path, family):
    base = write_model(tmp_path / "base", family)
    for seed in (0, 1):
        write_adapter(tmp_path / str(seed), base, seed)
    calls = [(f"hf:{base}+{tmp_path / str(n % 2)}", list(range(n, 20 + 37 * n))) for n in range(6)]
    with open_session(step_tokens=48) as session, ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda call: session.generate(call[1], model=call[0]), calls))
    with open_session() as session:
        alone = [session.generate(prompt, model=name) for name, prompt in calls]
    assert [each.logprobs for each in together] == [each.logprobs for each in alone]


@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        *((family, "cpu") for family in ("qwen3_5", "qwen3_next", "phi3", "gemma4", "gpt_oss")),
        ("qwen3", "reference"),
    ],
)
def test_an_adapter_follows_the_rows_that_a_family_reorders(tmp_path, family, kernels):
    base = write_model(tmp_path / "base", family)
    targets = r".*\.(self_attn|linear_attn)\.\w*proj\w*"
    merged = write_adapter(tmp_path / "a", base, 0, target_modules=targets)
    with open_session(kernels=kernels) as session:
        check_against(merged, session.generate(PROMPT, model=f"hf:{base}+{tmp_path / 'a'}"))


def test_an_adapter_on_quantised_weights_is_exact_after_a_restart_until_it_changes(two, tmp_path):
    adapter = shutil.copytree(two[0] / "a", tmp_path / "a")
    name, replies = f"hf:{two[0] / 'base'}+{adapter}", []
    for stop in ("one", "two", "two", "two"):
        if len(replies) == 3:
            shutil.copytree(two[0] / "b", adapter, dirs_exist_ok=True)
        with open_session(tmp_path / "s.db", quantize="q8_0") as session:
            replies.append(session.generate(PROMPT, model=name, stop=stop))
    assert [each.step.tier for each in replies] == ["backend", "prefix_kv", "memo", "backend"]
    assert replies[0].logprobs == replies[1].logprobs != replies[3].logprobs


def test_the_template_saved_with_an_adapter_is_used(two, tmp_path):
    adapter = shutil.copytree(two[0] / "a", tmp_path / "a")
    byte_tokenizer("12345" + CHATML).save_pretrained(adapter)
    with open_session() as session:
        own, plain = (
            session.chat([{"role": "user", "content": "Hi"}], model=name).step.total_tokens
            for name in (f"hf:{two[0] / 'base'}+{adapter}", two[1][0])
        )
    assert own == plain + 5


FIRST = "base_model.model.model.layers.0.self_attn.q_proj.lora_"


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "sets use_dora"),
        ({"init_lora_weights": "pissa"}, {}, "sets init_lora_weights"),
        ({"peft_type": "IA3"}, {}, "of the type 'IA3'"),
        ({"lora_alpha": "much"}, {}, "bad lora_alpha"),
        ({}, {"base_model.model.lm_head.weight": (261, 96)}, "no low-rank change"),
        ({}, {f"{FIRST}A.weight": (4, 50)}, "made for another base"),
        ({}, {f"{FIRST}A.weight": (3, 96)}, "lacks a lora_A and lora_B that fit"),
        ({}, {f"model.layers.7.mlp.up_proj.lora_{n}.weight": (4, 4) for n in "AB"}, r"layers\.7"),
    ],
)
def test_what_would_not_be_computed_is_refused_by_name(two, tmp_path, settings, tensors, message):
    adapter = shutil.copytree(two[0] / "a", tmp_path / "a")
    config, weights = adapter / "adapter_config.json", adapter / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file(load_file(weights) | {k: torch.ones(v) for k, v in tensors.items()}, weights)
    with open_session() as session, pytest.raises(InvalidRequest, match=message):
        session.generate(PROMPT, model=f"hf:{two[0] / 'base'}+{adapter}")


def test_a_name_that_lacks_its_base_or_its_adapter_says_so(two):
    root = two[0]
    with open_session() as session:
        for name, message in [
            (root / "a", r"hf:BASE\+"),
            (f"{root / 'base'}+/nowhere", "unknown adapter"),
            (f"{root / 'base'}+{root / 'a'}+{root / 'b'}", "two adapters"),
        ]:
            with pytest.raises(InvalidRequest, match=message):
                session.generate(PROMPT, model=f"hf:{name}")
