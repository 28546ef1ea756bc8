"""Which device and kernels run, and what is said when they cannot."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from triton.runtime.errors import OutOfResources

from continuum import BackendError, ContinuumWarning, InvalidRequest, KVCacheIndex, Session
from continuum.backends import LocalBackend
from continuum.backends.local.kernels.gpu import Gpu
from continuum.backends.local.kernels.triton import attention, check, gdn, matmul, pointwise
from continuum.backends.local.runners.gpu import hardware, startup
from tests.gpu.support import HAS_GPU, assert_as_close_as_bf16_allows
from tests.support.sessions import EXACT, local_session, python, registry, tokens

DRIVER = """
#include <stdlib.h>
static int setting(const char *name) { return atoi(getenv(name)); }
int cuInit(unsigned flags) { return setting("GPUS") ? 0 : 100; }
int cuDriverGetVersion(int *version) { *version = setting("VERSION"); return 0; }
int cuDeviceGetCount(int *count) { *count = setting("GPUS"); return 0; }
int cuDeviceGet(int *gpu, int ordinal) { *gpu = ordinal; return 0; }
int cuDeviceGetAttribute(int *value, int which, int gpu) {
    *value = which == 75 ? setting("MAJOR") + gpu : 5;
    return which != 75 && which != 76;
}
"""


@pytest.fixture(scope="module")
def driver_file(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("it needs gcc")
    file = tmp_path_factory.mktemp("driver") / "driver.so"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", file], input=DRIVER.encode(), check=True
    )
    return str(file)


@pytest.fixture
def driver(driver_file, monkeypatch):
    """Two GPUs, of capabilities 8.5 and 9.5, and a torch for CUDA 13."""
    declared = hardware.declared
    monkeypatch.setattr(hardware, "DRIVER", driver_file)
    monkeypatch.setattr(hardware, "declared", lambda *at: "13.0" if "cuda" in at else declared(*at))
    for name, value in {"GPUS": "2", "VERSION": "13020", "MAJOR": "8"}.items():
        monkeypatch.setenv(name, value)


def test_versions_are_read_as_their_packages_state_them():
    import triton

    assert hardware.declared("torch", "version.py", "cuda") == torch.version.cuda
    assert hardware.declared("torch", "version.py", "__version__") == torch.__version__
    assert hardware.declared("triton", "__init__.py", "__version__") == triton.__version__
    assert hardware.declared("no_such_package", "version.py", "cuda") is None


def test_a_gpu_is_taken_unless_the_host_or_its_kernels_are_named(driver):
    assert "sm_85" in LocalBackend().device.numerics
    assert "sm_95" in LocalBackend("cuda:1").device.numerics
    assert LocalBackend(kernels="reference").device.numerics.startswith("reference")
    assert LocalBackend(kernels="cpu").device == LocalBackend("cpu").device


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ({"GPUS": "0"}, "shows no GPU"),
        ({"VERSION": "12080"}, "built for CUDA 13.0"),
        ({"MAJOR": "7"}, "capability is 7.5"),
        ({}, "no NVIDIA driver"),
    ],
)
def test_cuda_that_is_not_there_is_refused_by_name_and_passed_over_by_auto(
    driver, monkeypatch, tmp_path, setting, reason
):
    for name, value in setting.items():
        monkeypatch.setenv(name, value)
    if not setting:
        monkeypatch.setattr(hardware, "DRIVER", str(tmp_path / "absent.so"))
    with pytest.raises(InvalidRequest, match=reason):
        LocalBackend("cuda")
    assert LocalBackend().device == LocalBackend("cpu").device


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"device": "cuda:2"}, "number of visible GPUs is 2"),
        ({"device": "cuda:-1"}, "device must be"),
        ({"device": None}, "device must be"),
        ({"device": "cuda", "kernels": "cpu"}, "on a GPU, kernels must be"),
        ({"device": "cpu", "kernels": "triton"}, "TRITON_INTERPRET=1"),
    ],
)
def test_bad_settings_are_refused(driver, monkeypatch, settings, reason):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(InvalidRequest, match=reason):
        LocalBackend(**settings)


@pytest.mark.skipif(HAS_GPU, reason="it needs a torch that finds no GPU")
def test_a_gpu_that_torch_cannot_open_is_a_clear_error(driver, small_dense):
    session = local_session()
    with pytest.raises(BackendError, match=r"torch cannot use cuda:0.*device='cpu'"):
        session.generate([1], model=small_dense)
    assert not session.cache().coordinators()


def test_a_stored_reply_needs_no_torch_with_or_without_a_gpu(driver_file, small_dense, tmp_path):
    with Session.open(tmp_path / "a.db", backends=registry(hf=LocalBackend("cpu"))) as session:
        session.generate([1, 2, 3], model=small_dense, max_tokens=1)
    code = """
        import sys
        from continuum import Session
        from continuum.backends.local.runners.gpu import hardware
        for has_gpu in (False, True):
            if has_gpu:
                hardware.DRIVER, hardware.declared = sys.argv[3], lambda *at: "13.0"
            with Session.open(sys.argv[1]) as session:
                step = session.generate([1, 2, 3], model=sys.argv[2], max_tokens=1).step
            print(step.served_by, step.matched_len, {"torch", "triton"} & set(sys.modules))
    """
    settings = {"GPUS": "1", "VERSION": "13000", "MAJOR": "9", "CUDA_VISIBLE_DEVICES": ""}
    printed = python(code, tmp_path / "a.db", small_dense, driver_file, env=os.environ | settings)
    assert printed == "memo 3 set()\nmemo 0 set()\n"  # the host's state is not the GPU's


def spoil(monkeypatch, module, name, change, when=lambda *arguments: True):
    """Changes the array that a launch has filled: its last argument that is one."""
    launch = getattr(module, name)

    def spoilt(*arguments):
        launch(*arguments)
        if when(*arguments):
            change([each for each in arguments if isinstance(each, torch.Tensor)][-1])

    monkeypatch.setattr(module, name, spoilt)


def nudge(out):
    out.view(torch.int16)[-1, 0] ^= 1  # the last bit


@pytest.fixture
def checking(gpu):
    with gpu.working():
        yield check.Check(gpu)


@pytest.mark.parametrize(
    ("module", "name", "part"),
    [
        (pointwise, "rms_norm", "pointwise"),
        (pointwise, "gate", "pointwise"),
        (pointwise, "embed", "pointwise"),
        (gdn, "causal_conv", "recurrence"),
        (gdn, "gdn", "recurrence"),
        (attention, "attend", "attention"),
    ],
)
def test_the_self_check_notices_one_wrong_row(gpu, checking, monkeypatch, module, name, part):
    spoil(monkeypatch, module, name, lambda out: out[-1].mul_(1.05))
    with pytest.raises(check.KernelFault):
        getattr(checking, part)(check.TritonKernels(gpu))


def test_the_self_check_gives_up_speed_for_exactness(gpu, checking, monkeypatch):
    def overflow(out):
        raise OutOfResources(2, 1, "shared memory")

    spoil(monkeypatch, matmul, "linear", overflow, lambda *given: given[-1] == matmul.TILES[0])
    spoil(monkeypatch, matmul, "linear", nudge, lambda *given: given[-1].outputs < 64)
    spoil(monkeypatch, attention, "attend", nudge, lambda *given: given[-2])
    assert checking.tiles() == [tile for tile in matmul.TILES[1:] if tile.outputs >= 64]
    assert not checking.attention(check.TritonKernels(gpu))


def test_sound_kernels_keep_all_their_speed(gpu):
    kernels = startup.load_kernels("auto", 0)
    assert (kernels.tiles, kernels.splits_attention) == (list(matmul.TILES), True)


@pytest.mark.parametrize("fault", ["wrong", "missing"])
def test_only_auto_falls_back_and_its_state_is_kept_apart(gpu, small_hybrid, monkeypatch, fault):
    monkeypatch.setattr(startup, "_checked", startup._checked.__wrapped__)
    if fault == "wrong":
        spoil(monkeypatch, matmul, "linear", torch.Tensor.zero_)
    else:
        monkeypatch.setitem(sys.modules, check.__name__, None)
    cause = "product.*is off by" if fault == "wrong" else "ModuleNotFoundError"
    with pytest.raises(BackendError, match=f"cannot be used.*{cause}"):
        local_session(device="cuda", kernels="triton").generate([1], model=small_hybrid)

    backend, options = LocalBackend(), {**EXACT, "model": small_hybrid}
    session = Session("s", registry(hf=backend), external_cache=KVCacheIndex(memory="8MB"))
    with pytest.warns(ContinuumWarning, match=f"{cause}.*Using torch on the device"):
        session.generate(tokens(9), **options)
    reply = session.generate(tokens(9), **options)
    assert reply.step.prefix_hit_len == 8
    assert_as_close_as_bf16_allows(small_hybrid, tokens(9), reply)
    [cache] = session.cache().coordinators()
    assert not backend.device.is_exact
    assert cache.spec.numerics.startswith("reference") and cache.pool.gpu is gpu


def test_two_gpus_cannot_share_one_cache(gpu, small_dense, monkeypatch):
    gpus, index = [gpu, Gpu()], KVCacheIndex(memory="8MB")
    monkeypatch.setattr(startup, "open_gpu", lambda ordinal: gpus.pop(0))
    first, second = (
        Session("s", registry(hf=LocalBackend("cuda", "reference")), external_cache=index)
        for _ in range(2)
    )
    first.generate([1], model=small_dense, max_tokens=1)
    with pytest.raises(InvalidRequest, match="KVCacheIndex of its own"):
        second.generate([1], model=small_dense, max_tokens=1)
