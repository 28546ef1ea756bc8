"""Safetensors in MXFP4 and FP8, as gpt-oss and Ministral 3 are published."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from continuum import InvalidRequest
from continuum.backends.local.kernels.quantised import BlockType
from continuum.backends.local.loading import find_source
from tests.local.test_accuracy import TOLERANCE, as_array, expected_logprobs
from tests.local.test_families import edited
from tests.support.sessions import EXACT, cold, local_session, same_bits, tokens

WHOLE_BLOCKS = {"hidden_size": 96, "intermediate_size": 64, "initializer_range": 0.06}


def write_pair(model, folder, convert, **settings):
    """The scaled checkpoint, and a plain one of the same numbers."""
    scaled = edited(model, folder / "scaled", quantization_config=settings)
    plain, weights = edited(model, folder / "plain"), load_file(f"{model[3:]}/model.safetensors")
    stored = {}
    for name, weight in weights.items():
        parts, weights[name] = convert(name, weight) or ({"": weight}, weight)
        stored |= {name + suffix: part for suffix, part in parts.items()}
    save_file(stored, folder / "scaled" / "model.safetensors")
    save_file(weights, folder / "plain" / "model.safetensors")
    return scaled, plain


def write_mxfp4(seeded, folder, **changes):
    def convert(name, weight):
        if weight.ndim != 3:
            return None
        shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, shape, dtype=torch.uint8)
        values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {"_blocks": blocks, "_scales": scales}, values

    model = seeded("gpt_oss", **WHOLE_BLOCKS, **changes)
    torch.manual_seed(0)
    return write_pair(model, folder, convert, quant_method="mxfp4")


def test_mxfp4_experts_stay_in_blocks_with_the_numbers_that_transformers_reads(seeded, tmp_path):
    scaled, plain = (find_source(m[3:]).weights() for m in write_mxfp4(seeded, tmp_path))
    assert scaled.keys() == plain.keys()
    for stack in ("gate_up_proj", "down_proj"):
        ours = scaled[name := f"model.layers.1.mlp.experts.{stack}"](5)
        assert ours.type is BlockType.MXFP4 and torch.equal(ours.float(), plain[name](5).T)


def test_mxfp4_matches_transformers_and_is_reused_exactly(seeded, tmp_path):
    model, plain = write_mxfp4(seeded, tmp_path)
    unrounded = local_session(kernels="reference", kv="f32")
    reply = unrounded.generate(tokens(30), model=model, **EXACT)
    expected = expected_logprobs(plain, tokens(30) + reply.tokens[:-1])[29:]
    assert np.abs(as_array(reply) - expected).max() < TOLERANCE

    session = local_session().using(model=model, **EXACT)
    session.generate(tokens(9), max_tokens=1)
    warm = session.generate(tokens(30))
    assert same_bits(warm, cold(tokens(30), model, **EXACT)) and warm.step.prefix_hit_len == 9
    assert np.abs(as_array(warm)[0] - expected[0]).max() < 0.02  # activations are in 8 bits
    with pytest.raises(InvalidRequest, match=r"mxfp4.*only a family on the kernels"):
        local_session(kernels="transformers").generate([1], model=model)


@pytest.mark.parametrize("block", [None, [32, 16]])
def test_fp8_gives_the_logits_of_its_plain_weights(seeded, tmp_path, block):
    def convert(name, weight):
        if not (name.endswith("proj.weight") and "language_model" in name):
            return None
        rows, columns = block or weight.shape
        grid = -(-weight.shape[0] // rows), -(-weight.shape[1] // columns)
        scales = 2.0 ** torch.randint(-9, -5, grid) * 1.25
        each = torch.kron(scales, torch.ones(rows, columns))[: len(weight), : weight.shape[1]]
        values = (weight / each).to(torch.float8_e4m3fn)
        stored = {"": values, "_scale_inv": (scales if block else scales[0, 0]).bfloat16()}
        return stored, values.float() * each

    model, settings = seeded("ministral3", multimodal=True), {"weight_block_size": block}
    torch.manual_seed(0)
    scaled, plain = write_pair(model, tmp_path, convert, quant_method="fp8", **settings)
    ours, theirs = (cold(tokens(30), each, **EXACT) for each in (scaled, plain))
    assert np.abs(as_array(ours) - as_array(theirs)).max() < 1e-4

    weights = load_file(path := Path(scaled[3:], "model.safetensors"))
    save_file({name: w for name, w in weights.items() if "up_proj.weight_s" not in name}, path)
    with pytest.raises(InvalidRequest, match=r"up_proj.weight .* is torch.float8_e4m3fn"):
        cold(tokens(30), scaled)
