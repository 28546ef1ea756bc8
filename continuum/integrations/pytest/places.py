"""Where each recording is kept: in `recordings/MODULE/`, beside the module."""

from __future__ import annotations

import inspect
import re
from pathlib import Path
from typing import Any

import pytest

from continuum.keys import digest

FOLDER = "recordings"
MAX_NAME_CHARS = 80

_PLAIN = re.compile(r"[\w.]+(\[[a-z0-9_.-]+\])?", re.ASCII)
"""No two of these are one name to a file system that ignores case in a test's parameters."""


def of_node(node: pytest.Item | pytest.Collector, *more: str) -> Path:
    chain = node.listchain()
    files = [at for at, each in enumerate(chain) if isinstance(each, pytest.File)]
    names = [each.name for each in chain[files[-1] + 1 :]] if files else [node.name]
    return _beside(node.path, ".".join([*names, *more]))


def of_fixture(fixture: pytest.FixtureDef[Any], request: pytest.FixtureRequest, *more: str) -> Path:
    """The same whichever test asks for it first."""
    names = ("fixture", fixture.argname, *more)
    if request.scope in ("class", "module"):
        return of_node(request.node, *names)
    module = Path(getattr(inspect.getmodule(fixture.func), "__file__", None) or "site-packages")
    if {"site-packages", "dist-packages"} & set(module.parts):
        module = request.config.rootpath / "plugins"
    return _beside(module, ".".join(names))


def _beside(module: Path, name: str) -> Path:
    if len(name) > MAX_NAME_CHARS or not _PLAIN.fullmatch(name):
        readable = re.sub(r"[^\w.]+", "-", name, flags=re.ASCII)[:MAX_NAME_CHARS].strip("-.")
        name = f"{readable}-{digest(name).hex()[:10]}"
    return module.parent / FOLDER / module.stem / f"{name}.yaml"
