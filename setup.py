"""Finds the packages and builds the C kernels. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, find_packages, setup

SOURCES = Path("backends/local/kernels/csrc")

OUTER = ["backends", "migrations"]

inner = find_packages(include=["continuum*"], exclude=[f"continuum.{name}*" for name in OUTER])
outer = find_packages(include=[f"{name}*" for name in OUTER])

setup(
    packages=[*inner, *(f"continuum.{name}" for name in outer)],
    ext_modules=[
        Extension(
            "continuum.backends.local.kernels._native",
            sources=sorted(map(str, SOURCES.glob("*.c"))),
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            # A compiler that fused multiplies and adds as it pleased would break bit-exactness.
            extra_compile_args=["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno"],
            libraries=["m", "pthread"],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            optional=True,  # with no compiler, the torch reference runs instead
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
