"""The parts that an install may lack, and what to say when one is needed."""

from __future__ import annotations

from importlib.util import find_spec

from continuum.errors import BackendError, ContinuumError


def require(
    user: str, extra: str, *modules: str, kind: type[ContinuumError] = BackendError
) -> None:
    """Names the extra to install unless these modules, or its namesake, are here. Imports none."""
    for module in modules or [extra]:
        if not _is_installed(module):
            raise kind(f'{user} needs {module}: pip install "{_distribution()}[{extra}]"')


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ValueError:  # it is loaded, and has no spec
        return True


def _distribution() -> str:
    """The one that is installed, to which pip then only adds the extra."""
    from importlib.metadata import distributions

    slim = "continuum-runtime-slim"
    return slim if any(distributions(name=slim)) else "continuum-runtime"
