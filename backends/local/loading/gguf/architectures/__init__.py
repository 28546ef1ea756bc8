"""A short file for each family of GGUF architectures."""

from continuum.backends.local.loading.gguf.architectures import llama, qwen3_5
from continuum.backends.local.loading.gguf.layout import Layout

LAYOUTS: dict[str, Layout] = {
    "llama": llama.LLAMA,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "qwen35": qwen3_5.DENSE,
    "qwen35moe": qwen3_5.EXPERTS,
    "qwen3next": qwen3_5.EXPERTS,
}
"""By `general.architecture`."""
