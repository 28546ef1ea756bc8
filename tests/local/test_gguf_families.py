"""Mistral, Gemma, Qwen3-MoE, gpt-oss and Phi from GGUF, against the folders that they came from."""

import subprocess
import sys
from pathlib import Path

import pytest

from continuum import InvalidRequest
from tests.local.test_families import LINEAR, LONG_ROPE, PARTIAL
from tests.local.test_gguf_weights import assert_same_model
from tests.local.test_scaled_checkpoints import write_mxfp4
from tests.support.gguf_families import write_family
from tests.support.sessions import ROOT, cold

# A file has no place for another scale of the scores, pattern of layers or limit of the gate.
GEMMA3 = {"query_pre_attn_scalar": 20, "num_hidden_layers": 7, "layer_types": None}
GPT_OSS = {"swiglu_limit": 7.0}
CASES = [
    ("mistral", {"sliding_window": None}),
    ("ministral3", {"multimodal": True}),
    ("gemma3", GEMMA3 | {"multimodal": True, "rope_parameters": LINEAR}),
    ("gemma4", {}),
    ("gemma4_moe", {}),
    ("qwen3_moe", {}),
    ("gpt_oss", GPT_OSS),
    ("phi3", {"rope_parameters": PARTIAL | {"original_max_position_embeddings": 4096}}),
    ("phi3", LONG_ROPE),
]


@pytest.mark.parametrize(("family", "changes"), CASES[1:], ids=[case[0] for case in CASES[1:]])
def test_a_file_gives_the_logits_of_its_folder(seeded, tmp_path, family, changes):
    model = seeded(family, **changes)
    assert_same_model(write_family(model, tmp_path / "m.gguf"), model)


def test_ollamas_gpt_oss_has_other_names_and_fewer_keys(seeded, tmp_path):
    model = seeded("gpt_oss", **GPT_OSS)
    names = {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention": "ffn"}
    keys = dict.fromkeys(["rope.scaling.type", "expert_feed_forward_length"])
    path = write_family(model, tmp_path / "m.gguf", keys, names, architecture="gptoss")
    assert_same_model(path, model)


@pytest.mark.parametrize(
    ("family", "keys", "cause"),
    [
        ("gemma4", {"attention.sliding_window_pattern": [True, False]}, "2 items in .* 5 layers"),
        ("gemma4", {"attention.sliding_window_pattern": [True] * 5}, "window in its last layer"),
        ("gemma4", {"feed_forward_length": [100, 200]}, "must be 5 sizes"),
        ("gemma4", {"attention.shared_kv_layers": 5}, "5 for gemma4.attention.shared_kv_layers"),
        ("gemma4", {"attention.causal": False}, "bidirectional"),
        ("gpt_oss", {"expert_count": 6}, "rows of blk.0.ffn_gate_exps.weight"),
    ],
)
def test_metadata_that_do_not_fit_are_named(seeded, tmp_path, family, keys, cause):
    path = write_family(seeded(family), tmp_path / "m.gguf", keys)
    with pytest.raises(InvalidRequest, match=f"m.gguf has .*{cause}"):
        cold([1, 2], f"hf:{path}")


CONVERT = """
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
from conversion import base, gemma, gpt_oss, llama, mistral3, phi, qwen

def drop_vocabulary(model):  # it knows only the published ones
    model.set_vocab = lambda self: self.gguf_writer.add_tokenizer_model("none")
    for each in model.__subclasses__():
        drop_vocabulary(each)

drop_vocabulary(base.TextModel)
for folder in sys.argv[2:]:
    sys.argv[1:] = [folder, "--outtype=f32", f"--outfile={folder}.gguf"]
    runpy.run_path(sys.path[0] + "/convert_hf_to_gguf.py", run_name="__main__")
"""


@pytest.mark.soak
def test_the_files_of_llama_cpps_converter_give_the_logits_of_their_folders(seeded, tmp_path):
    if not (ROOT / ".peer" / "conversion").is_dir():
        pytest.skip("llama.cpp's source is not in .peer; `make bench` fetches it")
    models = [seeded(family, **changes) for family, changes in CASES]
    models.append(write_mxfp4(seeded, tmp_path, **GPT_OSS)[0])
    folders = [Path(model.removeprefix("hf:")) for model in models]
    command = [sys.executable, "-c", CONVERT, ROOT / ".peer", *folders]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    for model, folder in zip(models, folders, strict=True):
        assert_same_model(f"{folder}.gguf", model)
