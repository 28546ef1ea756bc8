"""Loads the kernels for a GPU. Only those that were not asked for by name fall back."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from continuum.backends.local.kernels.gpu import Gpu, open_gpu
from continuum.backends.local.kernels.reference import GpuReference
from continuum.errors import BackendError, ContinuumError, InvalidRequest, describe, warn

if TYPE_CHECKING:
    from continuum.backends.local.kernels.triton import TritonKernels


def load_kernels(name: str, ordinal: int | None) -> TritonKernels | GpuReference:
    gpu = open_gpu(ordinal)
    if name == "reference":
        return GpuReference(gpu)
    if ordinal is None:
        return _interpreted(gpu)
    if not isinstance(outcome := _checked(gpu), str):
        return outcome
    failure = f"the Triton kernels cannot be used on {gpu.device}: {outcome}"
    if name == "triton":
        raise BackendError(failure)
    warn(f"{failure}. Using torch on the device, which is slower and not bit-exact.")
    return GpuReference(gpu)


def _interpreted(gpu: Gpu) -> TritonKernels:
    from continuum.backends.local.kernels.triton import IS_INTERPRETED, TritonKernels

    if not IS_INTERPRETED:
        raise InvalidRequest("TRITON_INTERPRET=1 must be set before Triton is first imported")
    return TritonKernels.for_interpreter(gpu)


@cache
def _checked(gpu: Gpu) -> TritonKernels | str:
    """The kernels, or what is wrong with them."""
    try:
        from continuum.backends.local.kernels.triton.check import self_check

        with gpu.working():
            return self_check(gpu)
    except ContinuumError:
        raise  # the GPU is out of memory, which says nothing of the kernels and may pass
    except Exception as error:
        return describe(error)
