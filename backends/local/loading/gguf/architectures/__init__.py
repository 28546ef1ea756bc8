"""A short file for each family of GGUF architectures."""

from continuum.backends.local.loading.gguf.architectures import (
    gemma,
    gpt_oss,
    llama,
    mistral3,
    phi3,
    qwen3_5,
    qwen3_moe,
)
from continuum.backends.local.loading.gguf.layout import Layout

LAYOUTS: dict[str, Layout] = {
    "gemma3": gemma.GEMMA3,
    "gemma4": gemma.GEMMA4,
    "gpt-oss": gpt_oss.GPT_OSS,
    "gptoss": gpt_oss.GPT_OSS,
    "llama": llama.LLAMA,
    "mistral3": mistral3.MISTRAL3,
    "phi3": phi3.PHI3,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "qwen3moe": qwen3_moe.QWEN3_MOE,
    "qwen35": qwen3_5.DENSE,
    "qwen35moe": qwen3_5.EXPERTS,
    "qwen3next": qwen3_5.EXPERTS,
}
"""By `general.architecture`."""
