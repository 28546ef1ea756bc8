"""A short file for each family of models, written against the kernels' interface."""

from continuum.backends.local.models import llama, qwen3_5, qwen3_next
from continuum.backends.local.models.architecture import FAMILIES

FAMILIES.update(llama=llama.FAMILY, qwen2=llama.FAMILY, qwen3=llama.FAMILY)
FAMILIES.update(qwen3_5=qwen3_5.FAMILY, qwen3_5_moe=qwen3_5.FAMILY)
FAMILIES.update(qwen3_next=qwen3_next.FAMILY)
