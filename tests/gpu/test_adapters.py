"""A LoRA adapter on the Triton kernels."""

import pytest

from tests.local.test_adapters import PROMPT, check_against, open_session, write_adapter
from tests.support.models import write_model


@pytest.mark.soak
def test_an_adapter_in_the_interpreter_matches_its_merged_model(host, tmp_path):
    base = write_model(tmp_path / "base", "llama", num_attention_heads=2, num_key_value_heads=1)
    merged = write_adapter(tmp_path / "a", base, 0)
    with open_session(device="cpu", kernels="triton") as session:
        check_against(merged, session.generate(PROMPT, model=f"hf:{base}+{tmp_path / 'a'}"))
