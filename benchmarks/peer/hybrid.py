"""A checkpoint of Qwen3.5-0.8B's shape, with seeded bf16 weights."""

from __future__ import annotations

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.gpu.scale import QWEN3_5_08B


def write_hybrid(folder: Path, tokenizer: Path) -> Path:
    torch.manual_seed(0)
    config = AutoConfig.for_model(**QWEN3_5_08B)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    return folder
