"""A GGUF file gives the model of the folder that it was made from."""

import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as BlockType

from continuum import ContinuumWarning
from continuum.backends.local.kernels.quantised import TUNED_TYPES, Quantised
from continuum.backends.local.loading import find_source
from tests.local.test_accuracy import CHECKPOINTS, as_array
from tests.local.test_mtp import write_with_head
from tests.support.blocks import quantise
from tests.support.gguf import WIDE, WIDE_EXPERTS, write_gguf
from tests.support.sessions import EXACT, ROOT, cold, local_session, tokens

CASES = {
    name: CHECKPOINTS[name]
    for name in (
        *("llama", "llama, linear RoPE", "llama, llama3 RoPE", "llama, YaRN"),
        *("llama, biases, bf16", "qwen3, fp16", "qwen3.5", "qwen3.5 with experts", "qwen3-next"),
    )
}
CASES["qwen2"] = ("qwen2", {})
CASES["qwen3.5, three value heads to a key head"] = ("qwen3_5", {"linear_num_value_heads": 6})
TYPES = {"bfloat16": "BF16", "float16": "F16"}
OTHER_TYPES = sorted({*gguf.quants._type_traits} - {*TUNED_TYPES, BlockType.BF16})


def assert_same_model(path, folder):
    """A fold that is undone may cost a weight its last bit."""
    ours, theirs = (cold(tokens(150), model, **EXACT) for model in (f"hf:{path}", folder))
    assert ours.tokens == theirs.tokens
    assert np.abs(as_array(ours) - as_array(theirs)).max() < 1e-4


def weights_of(model):
    readers = find_source(str(model).removeprefix("hf:")).weights()
    return {name: read(None) for name, read in readers.items()}


@pytest.mark.parametrize("name", CASES)
def test_a_file_gives_the_logits_of_its_folder(seeded, tmp_path, name):
    family, changes = CASES[name]
    folder, type = seeded(family, **changes), TYPES.get(changes.get("dtype"), "F32")
    assert_same_model(write_gguf(folder, tmp_path / "m.gguf", type), folder)


CONVERT = """
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda *_: "gpt-2"  # it knows only published vocabularies
for command in sys.argv[2:]:
    sys.argv[1:] = command.split("|")
    runpy.run_path(sys.path[0] + "/convert_hf_to_gguf.py", run_name="__main__")
"""


@pytest.mark.soak
@pytest.mark.parametrize(
    "flags", [[], ["--fuse-qkv", "--fuse-gate-up-exps", "--split-max-tensors=9"]]
)
def test_the_files_of_llama_cpps_converter_give_the_logits_of_their_folders(
    seeded, tmp_path, flags
):
    if not (ROOT / ".peer" / "conversion").is_dir():
        pytest.skip("llama.cpp's source is not in .peer; `make bench` fetches it")
    folders = [write_with_head(tmp_path / name, name) for name in ("qwen3_5", "qwen3_5_moe")]
    folders += [seeded(family, **changes) for family, changes in CASES.values()]
    commands = []
    for n, folder in enumerate(folders):
        has_no_head = n >= 2 and "/qwen3_" in folder
        output = [
            f"--outfile={tmp_path}/{n}-F32.gguf",
            "--outtype=f32",
            *["--no-mtp"] * has_no_head,
        ]
        commands.append("|".join([folder.removeprefix("hf:"), *output, *flags]))
    command = [sys.executable, "-c", CONVERT, ROOT / ".peer", *commands]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    for n, folder in enumerate(folders):
        assert_same_model(min(tmp_path.glob(f"{n}-F32*.gguf")), folder)
    for n, folder in enumerate(folders[:2]):
        assert_same_weights(f"{tmp_path}:{n}-F32", folder)


def assert_same_weights(path, folder):
    ours, theirs = weights_of(path), weights_of(folder)
    assert ours.keys() == theirs.keys()
    for name, weight in theirs.items():
        torch.testing.assert_close(ours[name], weight, atol=1e-6, rtol=0, msg=name)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_head_that_guesses_tokens_is_read_and_drafts_as_in_the_folder(tmp_path, family):
    folder = write_with_head(tmp_path / "m", family, skill=100)
    path = write_gguf(folder, tmp_path / "m.gguf")
    assert_same_weights(path, folder)
    options = {"max_tokens": 40, "ignore_eos": True}
    ours, theirs = (
        local_session().generate(tokens(20), model=m, **options) for m in (f"hf:{path}", folder)
    )
    assert ours.step.accepted_tokens == theirs.step.accepted_tokens
    assert ours.step.accepted_tokens or family == "qwen3_5_moe"  # whose rows cost too much to draft


def joined(tensors, name, *parts, axis=0):
    for first in [each for each in tensors if f".{parts[0]}." in each]:
        names = [first.replace(parts[0], part) for part in parts]
        tensors[first.replace(parts[0], name)] = np.concatenate([*map(tensors.pop, names)], axis)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_moe"])
def test_projections_that_a_converter_joined_come_apart(seeded, tmp_path, family):
    def join(tensors):
        joined(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
        joined(tensors, "attn_qkv", "attn_q", "attn_k", "attn_v")
        joined(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
        joined(tensors, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1)

    assert_same_weights(write_gguf(seeded(family), tmp_path / "m.gguf", edit=join), seeded(family))


def test_an_early_file_of_qwen3_next_has_its_projections_as_the_folder_does(seeded, tmp_path):
    folder = seeded("qwen3_next")

    def as_stored(tensors):
        for name, weight in weights_of(folder).items():
            if "qkvz" in name:
                block = f"blk.{name.split('.')[2]}"
                del tensors[f"{block}.attn_qkv.weight"], tensors[f"{block}.attn_gate.weight"]
                tensors[f"{block}.ssm_in.weight"] = weight.numpy()

    assert_same_model(write_gguf(folder, tmp_path / "m.gguf", edit=as_stored), folder)


def test_ollamas_form_of_a_hybrid_is_the_same_model(hybrid, tmp_path):
    def as_ollama(tensors):
        for name in [name for name in tensors if name.endswith("ssm_dt.bias")]:
            tensors[name.removesuffix(".bias")] = tensors.pop(name)
        others = ("v.blk.0.attn_q.weight", "mm.0.weight", "mtp.fc.weight")
        tensors |= dict.fromkeys(others, np.ones((4, 4), np.float32))

    keys = {"qwen35.attention.head_count_kv": [0, 0, 0, 2], "qwen35.ssm.v_head_reordered": True}
    assert_same_weights(
        write_gguf(hybrid, tmp_path / "m.gguf", metadata=keys, edit=as_ollama), hybrid
    )


@pytest.mark.parametrize(
    ("family", "shape", "type"),
    [
        *(("llama", WIDE, type.name) for type in TUNED_TYPES),
        ("qwen3_5_moe", WIDE_EXPERTS, "Q4_K"),
    ],
)
def test_tuned_matrices_stay_in_their_blocks_and_hold_the_folders_weights(
    seeded, tmp_path, family, shape, type
):
    folder = seeded(family, **shape)
    path = write_gguf(folder, tmp_path / "m.gguf", type)
    ours, theirs = weights_of(path), weights_of(folder)
    assert find_source(str(path)).is_quantised
    for name, weight in theirs.items():
        if "proj" in name or "embed" in name:
            assert ours[name].type.name == type
            # A wrong row or column would be off by 1.4 of the weights' size.
            assert (ours[name].float() - weight).norm() < 0.13 * weight.norm(), name


@pytest.mark.parametrize("type", OTHER_TYPES, ids=lambda type: type.name)
def test_every_other_type_is_converted_with_one_note(seeded, tmp_path, type):
    folder = seeded("qwen3", **WIDE, num_hidden_layers=1)
    with pytest.warns(ContinuumWarning, match=f"in {type.name}; they are converted") as notes:
        ours = weights_of(write_gguf(folder, tmp_path / "m.gguf", type.name))
    assert len(notes) == 1
    name = "model.layers.0.mlp.up_proj.weight"
    stored = gguf.dequantize(quantise(weights_of(folder)[name].numpy(), type), type)
    assert isinstance(ours[name], Quantised)
    assert np.abs(ours[name].float().numpy() - stored).max() < np.abs(stored).max() / 200


def test_a_tensors_own_scale_is_applied(seeded, tmp_path):
    folder, factors = seeded("qwen3_5_moe"), np.array([1, 2, 4, 8, 16, 32, 64], np.float32)

    def scaled(tensors):
        tensors["blk.0.ffn_up_exps.weight"] /= factors[:, None, None]
        tensors["blk.0.attn_qkv.weight"] /= 2
        tensors |= {"blk.0.ffn_up_exps.scale": factors, "blk.0.attn_qkv.scale": factors[1:2]}

    assert_same_weights(write_gguf(folder, tmp_path / "m.gguf", edit=scaled), folder)


def test_a_file_of_floats_is_not_quantised(dense, tmp_path):
    assert not find_source(str(write_gguf(dense, tmp_path / "m.gguf", "F16"))).is_quantised
