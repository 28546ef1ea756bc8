"""Instruction sets that this processor may lack, in emulation, against the bits of AVX2."""

import shutil
import subprocess

import pytest

from continuum.backends.local.kernels import instruction_sets
from tests.support.sessions import ROOT

SOURCES, HERE = ROOT / "backends/local/kernels/csrc", ROOT / "tests/local"
SHARED = ["pack.c", "formats.c", "threads.c", "dot_portable.c"]


def checksums(folder, compiler, *inputs, runner=()):
    shared = [HERE / "checksums.c", *(SOURCES / name for name in SHARED)]
    options = [
        "-Og",
        "-ffp-contract=off",
        f"-I{SOURCES}",
        "-DINLINE=static inline",
        "-lm",
        "-lpthread",
    ]
    subprocess.run([compiler, *shared, *inputs, *options, "-o", folder / "sums"], check=True)
    printed = subprocess.run([*runner, folder / "sums"], check=True, capture_output=True, text=True)
    return dict(line.split() for line in printed.stdout.splitlines())


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    if "avx2" not in instruction_sets() or not shutil.which("gcc"):
        pytest.skip("it needs AVX2 and gcc")
    sources = [SOURCES / "processor.c", *SOURCES.glob("isa_*.c"), *SOURCES.glob("dot_avx*.c")]
    return checksums(tmp_path_factory.mktemp("native"), "gcc", *sources)


def test_neon_under_emulation_gives_the_bits_of_avx2(native, tmp_path):
    if not all(map(shutil.which, tools := ("aarch64-linux-gnu-gcc", "qemu-aarch64"))):
        pytest.skip(f"it needs {' and '.join(tools)}")
    sources = [SOURCES / name for name in ("processor.c", "isa_baseline.c", "dot_sdot.c")]
    emulated = checksums(tmp_path, tools[0], *sources, "-static", runner=tools[1:])
    assert emulated["neon"] == native["avx2"] != native["portable"]  # which cannot fuse
    assert emulated["dot:sdot"] == emulated["dot:portable"] == native["dot:portable"]


def test_avx512_and_vnni_give_the_bits_of_avx2(native, tmp_path):
    plain = checksums(tmp_path, "gcc", *HERE.glob("plain_*.c"), "-mavx2", "-mfma", "-mf16c", "-w")
    assert plain["avx512"] == native["avx2"] == native.get("avx512", native["avx2"])
    assert plain["dot:avx512-vnni"] == plain["dot:avx-vnni"] == native["dot:avx2"]
    assert len({sum for name, sum in native.items() if name.startswith("dot:")}) == 1
