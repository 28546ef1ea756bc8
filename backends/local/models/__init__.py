"""A short file for each family of models, written against the kernels' interface."""

from continuum.backends.local.models import (
    gemma3,
    gemma4,
    gpt_oss,
    llama,
    mistral,
    phi3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
)
from continuum.backends.local.models.architecture import FAMILIES

FAMILIES.update(llama=llama.FAMILY, qwen2=llama.FAMILY, qwen3=llama.QWEN3)
FAMILIES.update(qwen3_5=qwen3_5.FAMILY, qwen3_5_moe=qwen3_5.FAMILY)
FAMILIES.update(qwen3_moe=qwen3_moe.FAMILY, qwen3_next=qwen3_next.FAMILY)
FAMILIES.update(dict.fromkeys((*mistral.MODEL_TYPES, "mistral3"), mistral.FAMILY))
FAMILIES.update(gemma3=gemma3.FAMILY, gemma4=gemma4.FAMILY, gemma4_unified=gemma4.FAMILY)
FAMILIES.update(gpt_oss=gpt_oss.FAMILY, phi3=phi3.FAMILY)
