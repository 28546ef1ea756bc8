"""The operations that models are written in, and the choice among their implementations."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from continuum.errors import InvalidRequest, warn

if TYPE_CHECKING:
    from continuum.backends.local.kernels.interface import Kernels

NUMERICS_VERSION = 1
"""Raise it with any change to the bits or the layout of stored state."""


@dataclass(frozen=True, slots=True)
class KernelChoice:
    name: str
    instruction_set: str = ""
    is_fallback: bool = False

    @property
    def numerics(self) -> str:
        return f"{self.name} {self.instruction_set} v{NUMERICS_VERSION}"

    def load(self) -> Kernels:
        if self.name == "cpu":
            from continuum.backends.local.kernels.cpu import CpuKernels

            return CpuKernels(self.instruction_set)
        from continuum.backends.local.kernels.reference import ReferenceKernels

        if self.is_fallback:
            _say_that_kernels_are_missing()
        return ReferenceKernels()


def instruction_sets() -> tuple[str, ...]:
    """Those that the C kernels can use here, the fastest first; none if they were not built."""
    try:
        return tuple(import_module(f"{__name__}._native").instruction_sets())
    except ImportError:
        return ()


_MISSING = "the C kernels were not built; install a C compiler, then reinstall continuum-runtime"


@cache
def _say_that_kernels_are_missing() -> None:
    warn(f"{_MISSING}. Using the torch reference kernels, which are slower and not bit-exact.")


def choose_kernels(name: str) -> KernelChoice:
    """Kernels that are asked for by name never fall back. "cpu:avx2" names an instruction set."""
    if name == "transformers":
        return KernelChoice(name)
    available = instruction_sets()
    if name == "reference" or (name == "auto" and not available):
        return KernelChoice("reference", is_fallback=name == "auto")
    choices = {"auto": 0, "cpu": 0} | {f"cpu:{each}": i for i, each in enumerate(available)}
    if name not in choices:
        raise InvalidRequest(
            f"kernels must be one of {', '.join(choices)}, triton, reference or transformers, "
            f"not {name!r}"
        )
    if not available:
        raise InvalidRequest(_MISSING)
    return KernelChoice("cpu", available[choices[name]])
