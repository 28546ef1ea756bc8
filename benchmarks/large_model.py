"""python -m benchmarks.large_model [--tokens N]: the peak memory of Qwen3-8B's shape at Q4_K_M."""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as BlockType
from tokenizers.pre_tokenizers import ByteLevel

from benchmarks.timing import peak_bytes, random_tokens
from continuum import Session

LAYERS, HIDDEN, MLP, HEADS, KV_HEADS, HEAD_SIZE, VOCAB = 36, 4096, 12288, 32, 8, 128, 151936
REPLY_TOKENS = 16


def tensors() -> Iterator[tuple[str, tuple[int, ...], BlockType]]:
    """Q4_K_M has Q6_K for the head, and for the values and down projections of half the layers."""
    yield "token_embd", (VOCAB, HIDDEN), BlockType.Q4_K
    yield "output", (VOCAB, HIDDEN), BlockType.Q6_K
    yield "output_norm", (HIDDEN,), BlockType.F32
    for n in range(LAYERS):
        is_finer = n < LAYERS // 8 or n >= 7 * LAYERS // 8 or (n - LAYERS // 8) % 3 == 2
        finer, kv = BlockType.Q6_K if is_finer else BlockType.Q4_K, KV_HEADS * HEAD_SIZE
        norms = {"attn": HIDDEN, "ffn": HIDDEN, "attn_q": HEAD_SIZE, "attn_k": HEAD_SIZE}
        for name, size in norms.items():
            yield f"blk.{n}.{name}_norm", (size,), BlockType.F32
        rows = {
            "attn_q": HIDDEN,
            "attn_k": kv,
            "attn_output": HIDDEN,
            "ffn_gate": MLP,
            "ffn_up": MLP,
        }
        for name, size in rows.items():
            yield f"blk.{n}.{name}", (size, HIDDEN), BlockType.Q4_K
        yield f"blk.{n}.attn_v", (kv, HIDDEN), finer
        yield f"blk.{n}.ffn_down", (HIDDEN, MLP), finer


def seeded(shape: tuple[int, ...], type: BlockType, rng: np.random.Generator) -> np.ndarray:
    if type is BlockType.F32:
        return np.ones(shape, np.float32)
    size = gguf.GGML_QUANT_SIZES[type][1]
    blocks = np.frombuffer(bytearray(rng.bytes(shape[0] * shape[1] // 256 * size)), np.uint8)
    steps, first = ([1e-4, 7.5e-4], 0) if type is BlockType.Q4_K else ([1e-5], 208)
    blocks.reshape(-1, size)[:, first : first + 2 * len(steps)] = np.float16(steps).view(np.uint8)
    return blocks


def write_model(path: Path) -> None:
    writer = gguf.GGUFWriter(path, "qwen3")
    sizes = {"block_count": LAYERS, "embedding_length": HIDDEN, "feed_forward_length": MLP}
    sizes |= {"head_count": HEADS, "head_count_kv": KV_HEADS, "context_length": 40960}
    for key, size in (sizes | {"key_length": HEAD_SIZE, "value_length": HEAD_SIZE}).items():
        getattr(writer, f"add_{key}")(size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    letters = sorted(ByteLevel.alphabet())  # a vocabulary of the real one's size takes memory too
    words = (word for length in (2, 3) for word in itertools.product(letters, repeat=length))
    merged = list(map("".join, itertools.islice(words, VOCAB - len(letters))))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(letters + merged)
    writer.add_token_types([gguf.TokenType.NORMAL] * VOCAB)
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in merged])
    for name, shape, type in tensors():
        size_bytes = int(np.prod(gguf.quant_shape_to_byte_shape(shape, type)))
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype("f4"), size_bytes, type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for _, shape, type in tensors():
        writer.write_tensor_data(seeded(shape, type, rng))
    writer.close()


def answer(model: Path, num_tokens: int) -> None:
    """With default settings and a store, to the end of `close`."""
    with Session.open(model.with_suffix(".db"), model=f"hf:{model}", ignore_eos=True) as session:
        began = time.perf_counter()
        session.generate(random_tokens(1), max_tokens=1)
        print(f"hashed and loaded in {time.perf_counter() - began:.0f} s", flush=True)
        reply = session.generate(random_tokens(num_tokens), max_tokens=REPLY_TOKENS)
        print(f"{len(reply.tokens)} tokens after {num_tokens:,} in {reply.step.seconds:.0f} s")
    print(f"a file of {model.stat().st_size / 1e9:.2f} GB; peak memory {peak_bytes() / 1e9:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    num_tokens = parser.parse_args().tokens
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        write_model(model := Path(folder, "model.gguf"))
        pool.submit(answer, model, num_tokens).result()


if __name__ == "__main__":
    main()
