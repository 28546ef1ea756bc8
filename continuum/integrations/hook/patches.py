"""Which hook is in force, and the patching of each library once it has been imported."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from continuum.integrations.hook.libraries import PATCHES
from continuum.integrations.hook.traffic import Hook

outer: Hook | None = None
"""That of `continuum exec`."""
inner: Hook | None = None
"""That of `enable`, which goes before it."""
recording: Hook | None = None
"""That of the pytest plugin, which goes before both."""
_patched: dict[tuple[type, str], tuple[object, object]] = {}
"""By class and method: the original, and ours."""


def set_outer(hook: Hook) -> None:
    global outer
    outer = hook
    _install()


def set_inner(hook: Hook | None) -> None:
    global inner
    inner = hook
    _update()


def set_recording(hook: Hook | None) -> None:
    global recording
    recording = hook
    _update()


def _update() -> None:
    if recording or inner or outer:
        _install()
    else:
        _remove()


def _install() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    for name in PATCHES:
        if module := sys.modules.get(name):
            _patch(name, module)


def _remove() -> None:
    if _Finder in sys.meta_path:
        sys.meta_path.remove(_Finder)
    for (owner, method), (original, ours) in list(_patched.items()):
        if vars(owner).get(method) is ours:  # else another's patch calls ours, which now idles
            setattr(owner, method, original)
            del _patched[owner, method]


def _patch(name: str, module: ModuleType) -> None:
    for class_name, method, replacement in PATCHES[name]:
        owner: Any = getattr(module, class_name, None)
        if (original := getattr(owner, method, None)) and (owner, method) not in _patched:
            _patched[owner, method] = original, (ours := _hooked(original, replacement))
            setattr(owner, method, ours)


def _hooked(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def method(*arguments: Any, **options: Any) -> Any:
        if hook := recording or inner or outer:
            return replacement(hook, original, *arguments, **options)
        return original(*arguments, **options)

    return method


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in PATCHES:
            return None
        # Those before it have passed, or are waiting for its answer.
        for finder in sys.meta_path[sys.meta_path.index(_Finder) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                spec.loader = spec.loader and _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert self._loader
        if self._spec.loader is self:  # type: ignore[comparison-overlap]
            self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        _patch(self._spec.name, module)
