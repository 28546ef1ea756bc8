"""Builds the C kernels. Everything else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("backends/local/kernels/csrc")

setup(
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
