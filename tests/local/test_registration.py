"""A family, a source and a format of tool calls are each added here, with no edit elsewhere."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from continuum import InvalidRequest
from continuum.backends.local.chat.calls import FORMATS, CallFormat
from continuum.backends.local.engine.sampler import Sampler
from continuum.backends.local.loading import SOURCES, ModelSource
from continuum.backends.local.models.architecture import FAMILIES, Family
from continuum.backends.local.models.decoder import Decoder
from continuum.backends.local.models.llama import Attention
from tests.local.test_accuracy import TOLERANCE, as_array
from tests.support.models import CHATML, SHAPE, byte_tokenizer
from tests.support.sessions import EXACT, cold, local_session, same_bits, tokens, user


class GatedConfig(transformers.LlamaConfig):
    model_type = "gated"


def build_gated(arch, weights):
    """Llama's attention, then in place of its feed-forward a product gated by a sigmoid."""
    kernels, size, width = weights.kernels, arch.hidden_size, arch.config.gate_size

    def feed_forward(layer):
        name = f"layers.{layer}.mlp"
        inward = weights.linear(size, {f"{name}.gate_proj": width, f"{name}.up_proj": width})
        outward = weights.linear(width, {f"{name}.down_proj": size})

        def run(x, residual):
            both = kernels.linear(x, *inward)
            gated = kernels.gate(both[:, width:], both[:, :width], "sigmoid")
            return kernels.linear(gated, *outward, residual)

        return run

    return Decoder(arch, weights, partial(Attention, arch, weights), make_mlp=feed_forward)


def test_a_new_family_is_exact_reuses_its_state_and_drafts(dense, tmp_path, monkeypatch):
    transformers.AutoConfig.register("gated", GatedConfig, exist_ok=True)
    llama, model = dense.removeprefix("hf:"), f"hf:{tmp_path}"
    settings = {**SHAPE, "hidden_act": "sigmoid", "tie_word_embeddings": True}
    GatedConfig(**settings, gate_size=100).save_pretrained(tmp_path)
    save_file(load_file(f"{llama}/model.safetensors"), tmp_path / "model.safetensors")
    with pytest.raises(InvalidRequest, match="its model_type is 'gated'"):
        local_session(kernels="cpu").generate([1], model=model)

    monkeypatch.setitem(FAMILIES, "gated", Family(build_gated, activations=["sigmoid"]))
    session, prompt = local_session(kernels="cpu"), tokens(70)
    session.generate(prompt[:37], model=model, max_tokens=1)
    warm, again = (session.generate(prompt, model=model, **EXACT) for _ in range(2))
    assert same_bits(warm, cold(prompt, model, **EXACT)) and same_bits(again, warm)
    assert (warm.step.prefix_hit_len, again.step.prefix_hit_len) == (37, 69)
    assert again.step.accepted_tokens > 0

    reference = transformers.LlamaForCausalLM.from_pretrained(llama, hidden_act="sigmoid")
    with torch.no_grad():
        logits = reference(torch.tensor([prompt + warm.tokens[:-1]])).logits[0, 69:]
    assert np.abs(as_array(warm) - logits.log_softmax(-1).numpy()).max() < TOLERANCE


class Archive(ModelSource):
    """One file, with no config or tokenizer beside it."""

    @classmethod
    def find(cls, name, offline, needs_weights, trusts_code):
        return cls(Path(name)) if name.endswith(".npz") else None

    def files(self):
        return [self.path]

    def config(self):
        return transformers.LlamaConfig(**SHAPE, tie_word_embeddings=True)

    def tokenizer(self):
        return byte_tokenizer()

    def weights(self):
        with np.load(self.path) as arrays:
            return {name: partial(self._read, name) for name in arrays}

    def _read(self, name, index):
        with np.load(self.path) as arrays:
            return torch.from_numpy(arrays[name])


@pytest.fixture
def registered():
    """registered(table, entry) puts it first, for one test."""
    tables = []
    yield lambda table, entry: tables.append(table) or table.insert(0, entry)
    for table in tables:
        table.pop(0)


def test_a_new_source_gives_the_bits_of_the_folder_and_is_known_by_content(
    dense, tmp_path, registered
):
    registered(SOURCES, Archive)
    weights = load_file(f"{dense.removeprefix('hf:')}/model.safetensors")
    np.savez(file := tmp_path / "model.npz", **weights)
    session = local_session().using(model=f"hf:{file}", **EXACT)
    session.chat(user("Hello"))
    warm = session.chat(user("Hello"))
    assert same_bits(warm, cold(user("Hello"), dense, **EXACT))
    assert warm.step.prefix_hit_len == warm.step.total_tokens - 1

    np.savez(file, **{name: 2 * weight for name, weight in weights.items()})
    edited = session.chat(user("Hello"))
    assert not edited.step.hit and edited.logprobs != warm.logprobs


class Bracketed(CallFormat):
    """[CALL]name{"argument": 1}[END]"""

    opening, closing = "[CALL]", "[END]"

    def parse(self, body, functions):
        name, brace, rest = body.partition("{")
        return name, json.loads(brace + rest)

    def rule(self, name, arguments_rule):
        return f"{json.dumps(name)} {arguments_rule}"


def test_a_new_format_of_calls_is_read_and_can_be_forced(seeded, registered, monkeypatch):
    registered(FORMATS, Bracketed())
    model = seeded(template="{{ tools | tojson }}{# [CALL] #}" + CHATML)
    schema = {"properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    tools = [{"type": "function", "function": {"name": "lamp", "parameters": schema}}]
    session = local_session().using(model=model, tools=tools)

    forced = session.chat(user("Go"), tool_choice="required", parallel_tool_calls=False)
    [call] = (each["function"] for each in forced.tool_calls)
    assert byte_tokenizer().decode(forced.tokens) == f"[CALL]lamp{call['arguments']}[END]"

    script = byte_tokenizer().encode('Yes. [CALL]lamp{"on": true}[END]<|im_end|>')
    monkeypatch.setattr(Sampler, "draw", lambda self, logits, position: script[position])
    for options in ({}, {"parallel_tool_calls": False}):
        reply = session.chat(user("Go"), **options)
        assert reply.text == "Yes."
        assert reply.tool_calls[0]["function"] == {"name": "lamp", "arguments": '{"on": true}'}
