"""KL divergence from the unquantised model: both engines against one file of log-probabilities."""

from __future__ import annotations

import re
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.peer.llama_cpp import LlamaCpp
from continuum.backends.local.device import choose_device
from continuum.backends.local.loading import find_source
from continuum.backends.local.loading.precision import Precision
from continuum.backends.local.runners.executor import KernelExecutor
from continuum.backends.local.runners.protocol import Chunk
from continuum.context import PAGE_TOKENS, GdnCachePlan, StateSpec

CONTEXT_TOKENS = 512
FIRST_SCORED = CONTEXT_TOKENS // 2
SCORED = CONTEXT_TOKENS - FIRST_SCORED - 1
"""Of each chunk of text, as llama-perplexity has it."""


def _perplexity(peer: LlamaCpp, base: Path, *options: object) -> str:
    command = [peer.program("perplexity"), "-m", peer.file(), "--kl-divergence-base", base]
    command += ["-c", CONTEXT_TOKENS, "-t", torch.get_num_threads(), "--offline", *options]
    return subprocess.check_output(list(map(str, command)), text=True, stderr=subprocess.STDOUT)


def _ours(model: str, base: Path, kv: str | None) -> float:
    """The file has the tokens, and then for each scored one a scale, a floor and 16-bit steps."""
    _, vocab_size, num_chunks = np.fromfile(base, np.int32, 3, offset=8).tolist()
    tokens = np.fromfile(base, np.int32, num_chunks * CONTEXT_TOKENS, offset=20)
    row = np.dtype([("scale", "f4"), ("floor", "f4"), ("steps", "u2", vocab_size + vocab_size % 2)])
    rows = np.memmap(base, row, "r", 20 + tokens.nbytes).reshape(num_chunks, SCORED)

    source = find_source(model.removeprefix("hf:")).held_at(Precision(kv=kv))
    executor = KernelExecutor(source, choose_device("cpu", "cpu"))
    spec = StateSpec("", "", *executor.state_kind().shape)
    runner, total = executor.make_runner(spec, executor.make_pool(spec, 2**30)), 0.0
    pages = list(range(CONTEXT_TOKENS // PAGE_TOKENS))
    for ids, given in zip(tokens.reshape(num_chunks, -1).tolist(), rows, strict=True):
        chunk = Chunk(ids[:-1], 0, pages, None, GdnCachePlan(), SCORED)
        ours = torch.from_numpy(runner.run([chunk], torch.get_num_threads())).log_softmax(1)
        steps = given["steps"][:, :vocab_size]
        theirs = torch.from_numpy(given["scale"][:, None] * steps + given["floor"][:, None])
        total += (theirs.exp() * (theirs - ours))[theirs > -16].sum().item()
    return total / rows.size


def measure(peer: LlamaCpp, text: Path, num_tokens: int) -> str:
    num_chunks, base = -(-num_tokens // SCORED), peer.scratch / f"{peer.name}.logprobs"
    if not base.exists():
        exact = ("-fa", "off", "-ctk", "f32", "-ctv", "f32")
        _perplexity(replace(peer, weights="F16"), base, "-f", text, "--chunks", num_chunks, *exact)
    printed = _perplexity(peer, base, "--kl-divergence")
    theirs = float(re.search(r"Mean +KLD: +([\d.]+)", printed)[1])
    ours, smaller = (_ours(peer.our_model, base, kv) for kv in (None, "q8_0"))
    scored = int(np.fromfile(base, np.int32, 3, offset=8)[2]) * SCORED
    return (
        f"{peer.label}, KL divergence on {scored:,} tokens: ours {ours:.5f}, llama.cpp's "
        f"{theirs:.5f}, ratio {ours / theirs:.2f}; ours with kv='q8_0' {smaller:.5f}"
    )
