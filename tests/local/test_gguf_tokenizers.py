"""A file's vocabulary gives the token ids of the original tokenizer."""

import json
import random
from functools import cache
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from continuum import InvalidRequest
from continuum.backends.local.loading import find_source
from tests.support.gguf import vocabulary, write_file
from tests.support.models import SMOL
from tests.support.sessions import ROOT

PIECES = [
    *("Hello", "world", "the", "HTTPServer", "camelCase", "I'M", "it's", "we'LL", "x"),
    *(" ", " ", " ", "  ", "     ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000"),
    *("7", "42", "12345", "3.14", "٣", "²", ".", "?!", "...", "/", "a/b", "{", '"', "'", "_"),
    *("é", "e\u0301", "नमस्ते", "日本語", "привет", "🦙", "👩\u200d💻"),
]


def texts(*markers, count=300):
    generator = random.Random(0)
    return ["".join(generator.choices([*PIECES, *markers], k=12)) for _ in range(count)]


def source_of(tmp_path, arch="llama", **keys):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return find_source(str(write_file(tmp_path / "v.gguf", arch, metadata)))


def assert_same_ids(ours, original, samples):
    for text in samples:
        ids = original.backend_tokenizer.encode(text).ids
        assert ours.backend_tokenizer.encode(text).ids == ids, text
        assert ours.backend_tokenizer.decode(ids, False) == original.backend_tokenizer.decode(
            ids, False
        )


@cache
def trained():
    """Its merges cross every boundary, so that any other split of a text shows."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(texts(), trainer)
    model = json.loads(core.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


@pytest.mark.parametrize(
    ("kind", "arch", "pre"),
    [
        ("GPT2Tokenizer", "llama", "gpt-2"),
        ("Qwen2Tokenizer", "llama", "qwen2"),
        ("Qwen2Tokenizer", "qwen2", None),
        ("Qwen3_5Tokenizer", "qwen35", "qwen35"),
        ("CohereTokenizer", "llama", "command-r"),
    ],
)
def test_byte_level_ids_are_those_of_the_familys_own_class(tmp_path, kind, arch, pre):
    vocab, merges = trained()
    original = getattr(transformers, kind)(vocab=dict(vocab), merges=list(merges))
    original.add_tokens(["<think>"])
    original.save_pretrained(tmp_path)
    keys = vocabulary(tmp_path) | {"tokenizer.ggml.pre": pre}
    ours = find_source(str(write_file(tmp_path / "v.gguf", arch, keys))).tokenizer()
    assert_same_ids(ours, original, texts("<think>", original.eos_token))


@pytest.mark.real
def test_smollm2_has_its_own_ids_and_template(tmp_path):
    folder = find_source(SMOL.removeprefix("hf:"))
    ours = find_source(str(write_file(tmp_path / "v.gguf", "llama", vocabulary(folder.path))))
    # Not AutoTokenizer, whose GPT2Tokenizer leaves out tokenizer.json's step for digits.
    original = transformers.PreTrainedTokenizerFast(tokenizer_file=f"{folder.path}/tokenizer.json")
    ours = ours.tokenizer()
    assert_same_ids(ours, original, [*texts("<|im_end|>"), (ROOT / "README.md").read_text()])
    assert ours.chat_template == folder.tokenizer().chat_template


SENTENCEPIECE = {
    "model": "llama",
    "tokens": ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256))],
    "token_type": [2, 3, 3, *[6] * 256, *[1] * 8],
    "scores": [0.0] * 259 + [-9.0, -9.0, -9.0, -9.0, -3.0, -1.0, -4.0, -5.0],
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SENTENCEPIECE["tokens"] += ["▁", "a", "b", "c", "ab", "bc", "▁a", "▁▁"]
GEMMA = {"add_space_prefix": False, "tokens": [*SENTENCEPIECE["tokens"][:-1], "  "]}
GEMMA["token_type"] = [*SENTENCEPIECE["token_type"][:-1], 4]


@pytest.mark.parametrize(
    ("arch", "changes", "text", "expected"),
    [
        ("llama", {}, "abc", "<s> ▁a bc"),
        ("llama", {"scores": [-1000.0] * 267}, "abc", "<s> ▁ ab c"),
        ("llama", {}, " b", "<s> ▁▁ b"),
        ("llama", {}, "a</s>a é", "<s> ▁a </s> a ▁ <0xC3> <0xA9>"),
        ("llama", {"add_bos_token": False, "add_eos_token": True}, "a", "▁a </s>"),
        ("phi3", {"add_bos_token": False}, "a</s>\na", "▁a </s> ▁a"),
        ("gemma3", GEMMA, "a  a", "<s> a ▁▁ a"),
        ("gemma4", {"model": "gemma4", "merges": ["a b"]}, "abc", "<s> ab c"),
    ],
)
def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(
    tmp_path, arch, changes, text, expected
):
    core = source_of(tmp_path, arch, **SENTENCEPIECE | changes).tokenizer().backend_tokenizer
    ids = core.encode(text).ids
    assert " ".join(map(core.id_to_token, ids)) == expected
    assert "</s>" in text or core.decode(ids) == text


@pytest.mark.soak
@pytest.mark.parametrize(
    "name",
    [
        *("command-r", "deepseek-coder", "gemma-4", "gpt-2", "llama-bpe", "llama-spm"),
        *("mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"),
    ],
)
def test_published_vocabularies_give_the_ids_that_llama_cpp_records(name):
    if not (path := ROOT / ".peer" / "models" / f"ggml-vocab-{name}.gguf").exists():
        pytest.skip("llama.cpp's source is not in .peer; `make bench` fetches it")
    core = find_source(str(path)).tokenizer().backend_tokenizer
    samples = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = Path(f"{path}.out").read_text().splitlines()
    assert min(len(samples), len(lines)) > 40
    for text, line in zip(samples, lines, strict=False):
        # Qwen's tokenizer composes accents with their letters, and llama.cpp does not.
        if name != "qwen35" or core.normalizer.normalize_str(text) == text:
            assert core.encode(text, add_special_tokens=False).ids == list(map(int, line.split()))


def test_llama_3_is_known_by_its_vocabulary_where_the_file_names_no_pre_tokenizer(tmp_path):
    tokens = ["1", "2", "3", "4", "123", "<|begin_of_text|>", *map("t{}".format, range(128003))]
    keys = {"model": "gpt2", "tokens": [*tokens, "<|eot_id|>"], "bos_token_id": 5}
    assert source_of(tmp_path, **keys).tokenizer().encode("1234") == [5, 4, 3]


@pytest.mark.parametrize(
    ("markers", "keys", "ends"),
    [
        (["<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|python_tag|>"], {}, {1, 2, 3}),
        (["<|end|>", "<|return|>", "<|call|>"], {}, {2, 3}),
        (["<|end|>", "<a>", "<b>", "<c>"], {"eot_token_id": 2, "eos_token_ids": [3]}, {1, 2, 3}),
    ],
)
def test_a_reply_ends_at_every_end_of_a_turn(tmp_path, markers, keys, ends):
    kinds = [1, *[3] * len(markers)]  # "<eos>" is only text here
    assert (
        source_of(tmp_path, tokens=["<eos>", *markers], token_type=kinds, **keys).eos_ids() == ends
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre": "novel"}, "the pre-tokenizer 'novel', whose rules are not known"),
        ({"pre": None}, "the pre-tokenizer 'default'"),
        ({"model": "rwkv"}, "a tokenizer of the kind 'rwkv'"),
        ({"merges": ["a z"]}, "a vocabulary that is not valid"),
        ({"merges": ["b a"]}, "a vocabulary that is not valid"),
        ({"token_type": [1]}, "3 tokens, but the types of 1"),
        ({"tokens": [1, 2]}, "1 in tokenizer.ggml.tokens"),
        ({"tokens": None}, "lacks tokenizer.ggml.tokens"),
    ],
)
def test_a_vocabulary_that_could_give_wrong_ids_is_refused(tmp_path, changes, message):
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": ["a", "b", "ab"], "merges": ["a b"]}
    with pytest.raises(InvalidRequest, match=message):
        source_of(tmp_path, **keys | changes).tokenizer()
