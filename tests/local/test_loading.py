"""Which checkpoints load, when they are read, and what is refused by name."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from continuum import InvalidRequest, Reason, Session
from continuum.backends import LocalBackend
from tests.support.sessions import (
    EXACT,
    cold,
    local_session,
    python,
    registry,
    same_bits,
    tokens,
    user,
)


@pytest.fixture
def folder(dense, tmp_path):
    return Path(shutil.copytree(dense.removeprefix("hf:"), tmp_path / "model"))


def edit_config(**changes):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({**config, **changes}))

    return edit


def edit_weights(change):
    def edit(folder):
        weights = {name: w.clone() for name, w in load_file(folder / "model.safetensors").items()}
        change(weights)
        save_file(weights, folder / "model.safetensors")

    return edit


LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "factor": 2.0,
    "short_factor": [1] * 6,
    "long_factor": [2] * 6,
}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (edit_config(quantization_config={"quant_method": "awq"}), "quantised.*awq"),
        (edit_config(model_type="vit"), "'vit', which is no causal language model"),
        (edit_config(model_type="bart", is_encoder_decoder=True), "an encoder-decoder"),
        (
            edit_config(model_type="gemma2", head_dim=12),
            "lacks the weight model.layers.0.post_feed",
        ),
        (
            edit_config(hidden_act="gelu", intermediate_size=90),
            r"down_proj.*\(72, 100\).*\(72, 90",
        ),
        (edit_config(intermediate_size=90), r"gate_proj.weight.*\(100, 72\).*\(90, 72\)"),
        (edit_config(hidden_size="wide"), "config.json is not valid"),
        (edit_weights(lambda w: w.pop("model.norm.weight")), "lacks the weight norm.weight"),
        (
            edit_weights(lambda w: w.update({n: t.to(torch.int8) for n, t in w.items()})),
            "int8; quantised",
        ),
        (lambda f: os.truncate(f / "model.safetensors", 5000), "not a readable safetensors"),
        (lambda f: (f / "model.safetensors").unlink(), "lacks model.safetensors"),
        (lambda f: (f / "config.json").write_text("{"), "config.json cannot be read"),
        (lambda f: (f / "adapter_config.json").write_text("{}"), "adapter"),
        (shutil.rmtree, "no folder"),
    ],
)
def test_an_unusable_checkpoint_is_refused_by_name(folder, dense, damage, cause):
    damage(folder)
    session = local_session()
    with pytest.raises(InvalidRequest, match=cause):
        session.generate([1, 2], model=f"hf:{folder}")
    assert session.cache().budget.used_bytes == 0
    assert same_bits(session.generate([1, 2], model=dense, **EXACT), cold([1, 2], dense, **EXACT))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "its model_type is 'gpt2'"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}},
            "'dynamic'.*total length",
        ),
        ({"rope_parameters": LONGROPE}, "'longrope'.*total length"),
        (
            {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 0},
            "sliding_attention",
        ),
    ],
)
def test_kernels_asked_for_by_name_never_fall_back_to_transformers(folder, changes, cause):
    edit_config(**changes)(folder)
    with pytest.raises(InvalidRequest, match=f"does not run on the kernels: .*{cause}"):
        local_session(kernels="cpu").generate([1, 2], model=f"hf:{folder}")


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([1, 261], {}, "token id 261 is outside the vocabulary of 261"),
        ([-1], {}, "token id -1"),
        ([1, 2.5], {}, r"prompt\[1\]"),
        ([], {}, "not empty"),
        ([1] * 4096, {}, "4096 tokens.*context of 4096"),
        ("x" * 10**6, {}, "1000000 characters.*context"),
        ([1] * 2000, {}, "memory budget"),
        ([1], {"max_tokens": 2000, "ignore_eos": True}, "a reply past.*memory budget"),
        ([1], {"frequency_penalty": "high"}, "frequency_penalty"),
        ([1], {"mirostat": 2}, "mirostat"),
        ([1], {"logprobs": -1}, "logprobs"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"max_tokens": 0}, "max_tokens"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_refused_and_the_session_goes_on(dense, prompt, options, cause):
    session = local_session(memory="200kB")
    with pytest.raises(InvalidRequest, match=cause):
        session.generate(prompt, model=dense, **options)
    assert session.cache().budget.num_leased == 0
    assert same_bits(session.generate([1, 2], model=dense, **EXACT), cold([1, 2], dense, **EXACT))


def test_an_image_for_a_text_model_is_refused_rather_than_dropped(dense):
    with pytest.raises(InvalidRequest, match=r"messages\[0\].*image_url"):
        local_session().chat(
            user([{"type": "image_url", "image_url": {"url": "data:,"}}]), model=dense
        )


def test_a_checkpoint_with_no_tokenizer_takes_token_ids(folder, dense):
    (folder / "tokenizer.json").unlink()
    session = local_session()
    assert (
        session.generate([1, 2], model=f"hf:{folder}", **EXACT).logprobs
        == cold([1, 2], dense, **EXACT).logprobs
    )
    with pytest.raises(InvalidRequest, match="no tokenizer"):
        session.generate("text", model=f"hf:{folder}")


def test_an_edit_in_place_is_noticed_though_size_and_mtime_stay(folder, tmp_path):
    weights, options = folder / "model.safetensors", {"model": f"hf:{folder}", **EXACT}
    with Session.open(tmp_path / "a.db") as session:
        before = session.generate(tokens(40), **options)
        status = weights.stat()
        with weights.open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(b"\0\0\0\0")
        os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
        after = session.generate(tokens(40), **options)
    assert after.logprobs != before.logprobs
    assert (after.step.hit, after.step.lookups[2].reason) == (False, Reason.MODEL_CHANGED)


def test_replies_follow_the_content_and_state_also_the_kernels(folder, dense, seeded, tmp_path):
    with Session.open(tmp_path / "a.db") as session:
        first = session.generate(tokens(40), model=dense, **EXACT)
        other_dtype = session.generate(tokens(40), model=seeded("llama", dtype="bfloat16"), **EXACT)
    with Session.open(
        tmp_path / "a.db", backends=registry(hf=LocalBackend(kernels="reference"))
    ) as session:
        moved = session.generate(tokens(40), model=f"hf:{folder}", **EXACT)
        longer = session.generate(tokens(41), model=dense, **EXACT)
    assert same_bits(moved, first) and moved.step.memo_hit
    assert (other_dtype.step.hit, longer.step.matched_len) == (False, 0)


def test_a_stored_reply_needs_no_torch_no_tokenizer_and_no_hashing(dense, tmp_path):
    with Session.open(tmp_path / "a.db") as session:
        first = session.chat(user("Hello"), model=dense, max_tokens=4)
    code = """
        import hashlib, json, sys
        from continuum import Session
        hashlib.file_digest = None
        with Session.open(sys.argv[1], model=sys.argv[2]) as session:
            reply = session.chat([{"role": "user", "content": "Hello"}], max_tokens=4)
        step, loaded = reply.step, sorted({"torch", "transformers", "numpy"} & set(sys.modules))
        tiers = [each.tier for each in step.lookups]
        print(json.dumps([reply.tokens, tiers, step.matched_len, step.tokens_saved, loaded]))
    """
    size = first.step.total_tokens
    expected = [first.tokens, ["prefix_kv", "gdn_state", "memo"], size, size, []]
    assert json.loads(python(code, tmp_path / "a.db", dense)) == expected


def test_a_replay_needs_no_weights(folder, tmp_path):
    with Session.open(tmp_path / "a.db") as session:
        first = session.chat(user("Hello"), model=f"hf:{folder}", **EXACT)
    shutil.rmtree(folder)
    with Session.open(tmp_path / "a.db", cache="only", readonly=True) as session:
        again = session.chat(user("Hello"), model=f"hf:{folder}", **EXACT)
    assert same_bits(again, first) and again.step.tokens_saved == first.step.total_tokens
