"""Hooks a Python process of `continuum exec`, then runs the `sitecustomize` that this one hides.

Any Python 3 may run this, with or without Continuum, so it keeps to old syntax and to the
standard library.
"""

# ruff: noqa: PTH118, PTH120, UP031

import importlib
import importlib.util
import json
import os
import sys
import sysconfig
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any, Optional

_HERE = os.path.dirname(os.path.realpath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
_HTTP_LIBRARIES = ("httpx", "httpx2", "botocore", "requests", "aiohttp")


class _Lender:
    """Finds what this Python lacks in the environment of `continuum exec`, for Continuum alone.

    The program's own imports succeed and fail as they did.
    """

    def __init__(self, folders: "list[str]") -> None:
        self._folders = folders
        self._borrowers = tuple(os.path.join(folder, "") for folder in [_PACKAGE, *folders])

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Optional[ModuleSpec]:  # noqa: UP045
        if name == "continuum":
            return PathFinder.find_spec(name, [os.path.dirname(_PACKAGE)])
        return PathFinder.find_spec(name, self._folders) if self._lends() and path is None else None

    def find_distributions(self, context: Any) -> Any:
        """A package may ask for its own version as it is imported."""
        if not (context.name and self._lends()):
            return ()
        return PathFinder.find_distributions(type(context)(name=context.name, path=self._folders))

    def _lends(self) -> bool:
        frame = sys._getframe(2)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(_IMPORTERS):
            frame = frame.f_back
        return os.path.realpath(frame.f_code.co_filename).startswith(self._borrowers)


_IMPORTERS = ("importlib", "_frozen_importlib")


class _Unhooked:
    """Speaks up only in a process that might call a model."""

    def __init__(self, run: "dict[str, Any]", why: str) -> None:
        self._run, self._why = run, why

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name in _HTTP_LIBRARIES and self._why and not self._run["proxy"]:
            message = (
                "continuum: %s cannot be hooked: %s. Install this version of "
                "continuum-runtime-slim there, or use --proxy." % (sys.executable, self._why)
            )
            if self._run["options"].get("cache") == "only":
                raise SystemExit(message + " It is stopped, as a replay must not spend.")
            self._why = ""
            print(message + " Its calls go to the provider.", file=sys.stderr)


def _hook(run: "dict[str, Any]") -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        raise ImportError("it is older than Python 3.11")
    own = importlib.util.find_spec("continuum")
    # PYTHONPATH may show it the package, but not what the package needs.
    if sysconfig.get_config_var("EXT_SUFFIX") == run["abi"]:
        if sys.prefix != run["prefix"] or not (own and own.origin):
            sys.meta_path.append(_Lender(run["packages"]))
    elif own is None:
        raise ImportError("it has no Continuum, and is another version of Python")
    importlib.import_module("continuum.integrations.hook.runs").join(run)


def _start() -> None:
    sys.path[:] = [folder for folder in sys.path if os.path.realpath(folder) != _HERE]
    if os.environ.get("CONTINUUM_EXEC"):
        run = json.loads(os.environ["CONTINUUM_EXEC"])
        try:
            _hook(run)
        except Exception as error:
            sys.meta_path.insert(0, _Unhooked(run, str(error)))

    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    _start()
