"""Every kernel compiles for Ampere and Hopper, with no GPU."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.sessions import ROOT

SOURCES = "".join(p.read_text() for p in (ROOT / "backends/local/kernels/triton").glob("*.py"))
# For sm_80, that of the smaller GPUs which run its code.
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}


@pytest.mark.parametrize(
    ("capability", "instruction"),
    [pytest.param(80, "mma.sync", marks=pytest.mark.soak), (90, "wgmma")],
)
def test_every_kernel_compiles_and_fits_the_gpu(capability, instruction, tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.gpu.ahead_of_time", str(capability)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)
    assert done.returncode == 0, done.stderr
    binaries = [json.loads(line) for line in done.stdout.splitlines()]

    assert {each["kernel"] for each in binaries} == set(re.findall(r"def (\w+_kernel)\(", SOURCES))
    for each in binaries:
        assert each["target"].startswith(f"sm_{capability}")
        assert each["shared_bytes"] <= SHARED_BYTES[capability] and each["spilled_bytes"] <= 256
    for name in ("linear_kernel", "attend_kernel"):
        widest = next(each for each in binaries if each["kernel"] == name)
        assert widest["prefetches"] and widest["tensor_cores"][0].startswith(instruction)
