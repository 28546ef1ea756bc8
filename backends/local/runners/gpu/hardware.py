"""Finds a GPU that torch can use by asking the driver, which is quicker than loading torch."""

from __future__ import annotations

import ctypes
import re
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from continuum.errors import InvalidRequest

DRIVER = "libcuda.so.1"
MIN_CAPABILITY = 80  # tensor cores have had bf16 since
_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*


class GpuInfo(NamedTuple):
    ordinal: int
    capability: int


def declared(package: str, file: str, name: str) -> str | None:
    """A string that a module of a package assigns to a name, read without importing it."""
    spec = find_spec(package)
    try:
        text = Path(spec.origin).with_name(file).read_text() if spec and spec.origin else ""
    except OSError:
        return None
    found = re.search(rf"""^{name}\b[^=\n]*= *['"](.+)['"]""", text, re.MULTILINE)
    return found[1] if found else None


def find_gpu(ordinal: int) -> GpuInfo:
    """Raises `InvalidRequest` with the reason if there is none."""

    def refusal(reason: str) -> InvalidRequest:
        return InvalidRequest(f"cuda:{ordinal} cannot be used: {reason}")

    if not (built_for := declared("torch", "version.py", "cuda")):
        raise refusal("this build of torch has no CUDA")
    try:
        driver = ctypes.CDLL(DRIVER)
    except OSError:
        raise refusal(f"no NVIDIA driver is installed ({DRIVER} was not found)") from None

    def ask(function: str, *arguments: object) -> int:
        answer = ctypes.c_int()
        if status := getattr(driver, function)(ctypes.byref(answer), *arguments):
            raise refusal(f"the driver's {function} failed with error {status}")
        return answer.value

    if (supports := ask("cuDriverGetVersion") // 1000) < int(built_for.partition(".")[0]):
        raise refusal(f"torch was built for CUDA {built_for}, but the driver has only {supports}")
    if status := driver.cuInit(0):
        raise refusal(f"the driver shows no GPU (error {status}); see CUDA_VISIBLE_DEVICES")
    if ordinal >= (count := ask("cuDeviceGetCount")):
        raise refusal(f"the number of visible GPUs is {count}")
    gpu = ask("cuDeviceGet", ordinal)
    major, minor = (ask("cuDeviceGetAttribute", which, gpu) for which in (_MAJOR, _MINOR))
    if 10 * major + minor < MIN_CAPABILITY:
        raise refusal(f"its compute capability is {major}.{minor}, and bf16 needs 8.0")
    return GpuInfo(ordinal, 10 * major + minor)
