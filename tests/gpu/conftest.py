"""With CUDA_VISIBLE_DEVICES=0 these tests run on that GPU; else in Triton's interpreter."""

import pytest

pytest.importorskip("triton")

import torch

from continuum.backends.local import device
from continuum.backends.local.kernels.gpu import GpuArrays, open_gpu
from continuum.backends.local.runners.gpu import startup
from continuum.backends.local.runners.gpu.hardware import GpuInfo
from tests.gpu.support import HAS_GPU, ImitatedGpu, hasten_interpreter, imitate_tensor_cores


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    hasten_interpreter(monkeypatch)


@pytest.fixture(autouse=True)
def new_arrays_are_full_of_nan(monkeypatch):
    empty = GpuArrays.empty

    def poisoned(*arguments):
        array = empty(*arguments)
        with torch.utils._python_dispatch._disable_current_modes():
            return array.fill_(torch.nan)

    monkeypatch.setattr(GpuArrays, "empty", poisoned)


@pytest.fixture(scope="session")
def imitation():
    """One for all tests, so that its self-check runs once."""
    return ImitatedGpu()


@pytest.fixture
def gpu(imitation, monkeypatch):
    """The GPU that `device="cuda"` finds: the real one, or its imitation."""
    if HAS_GPU:
        return open_gpu(0)
    imitate_tensor_cores(monkeypatch)
    monkeypatch.setattr(device, "find_gpu", lambda ordinal: GpuInfo(ordinal, 90))
    monkeypatch.setattr(startup, "open_gpu", lambda ordinal: imitation)
    return imitation


@pytest.fixture
def host():
    """The plain interpreter, in fp32."""
    if HAS_GPU:
        pytest.skip("Triton compiles in this process")
    return open_gpu(None)


@pytest.fixture(scope="session")
def small_dense(seeded):
    return seeded("qwen3", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)


@pytest.fixture(scope="session")
def small_hybrid(seeded):
    """The interpreter's time goes by layers and heads."""
    return seeded(
        "qwen3_5",
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_attention_heads=2,
        num_key_value_heads=1,
        linear_num_key_heads=1,
        linear_num_value_heads=1,
        linear_value_head_dim=8,
    )


@pytest.fixture(params=[pytest.param("small_dense", marks=pytest.mark.soak), "small_hybrid"])
def small(request):
    """The hybrid has a layer of each kind."""
    return request.getfixturevalue(request.param)
