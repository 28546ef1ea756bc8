"""Digests of functions and values: equal only where a pure tool would give the same result."""

from __future__ import annotations

import copyreg
import dis
import inspect
import logging
import random
import re
import sys
import sysconfig
import types
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from continuum.calls import Reply
from continuum.errors import describe
from continuum.keys import digest


class Opaque(Exception):
    """The value hides its state, as a lock or a connection does."""


def stand_for(wrapper: Any, subject: object) -> None:
    """Gives a wrapper the fingerprint of `subject`, but not a further wrapper that copies it."""
    vars(wrapper)[_SUBJECT] = wrapper.__code__, subject


def fingerprint(value: Any, *, lenient: bool = False, portable: bool = False) -> bytes:
    """If `lenient`, an opaque object counts as its type instead of raising `Opaque`.

    A `portable` one is the same under another Python, other libraries and other credentials.
    """
    try:
        return _Walk(lenient, portable).of(value)
    except RecursionError:
        if lenient:
            return digest("deep")
        raise Opaque("a value is nested too deeply") from None


_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_SUBJECT = "_continuum_subject"
_CREDENTIAL = re.compile(r"(api_?key|_key|secret|password|token)$", re.IGNORECASE)
_RANDOM = random.random.__self__  # type: ignore[attr-defined]
_METHODS = (types.FunctionType, staticmethod, classmethod, property)
_PLAIN = (bool, int, float, complex, str, bytes, type(None), type(...))


def _is_installed(module_name: str | None) -> bool:
    """Library code goes by its name and version; only the program's own code is read."""
    module = sys.modules.get(module_name or "")
    if module is None or module_name == "__main__":
        return False
    return str(getattr(module, "__file__", None) or _INSTALLED[0]).startswith(_INSTALLED)


def _source(code: types.CodeType) -> str | None:
    """None for a lambda, whose line may have others."""
    with suppress(OSError, SyntaxError):
        return None if code.co_name == "<lambda>" else inspect.getsource(code)
    return None


@cache
def _names_read(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that the code reads, and all the names that it uses."""
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    read = {step.argval for step in dis.get_instructions(code) if step.opname in loads}
    inner = [_names_read(c) for c in code.co_consts if isinstance(c, types.CodeType)]
    return (
        frozenset(read.union(*(names for names, _ in inner))),
        frozenset(code.co_names).union(*(names for _, names in inner)),
    )


def _declared_fields(kind: Any) -> object:
    """A pydantic class keeps its fields, with their defaults and limits, out of its attributes."""
    if hasattr(kind, "model_json_schema"):
        with suppress(Exception):  # a field's type may have no schema
            return kind.model_json_schema(), repr(kind.model_config)
        return repr(kind.model_fields), repr(kind.model_config)
    return {name: str(hint) for name, hint in vars(kind).get("__annotations__", {}).items()}


class _Walk:
    def __init__(self, lenient: bool, portable: bool) -> None:
        self._lenient, self._portable = lenient, portable
        self._open: dict[int, int] = {}

    def _version(self, module_name: str | None) -> str:
        package = sys.modules.get((module_name or "").partition(".")[0])
        return "" if self._portable else str(getattr(package, "__version__", ""))

    def of(self, value: Any) -> bytes:
        kind = type(value)
        if kind in _PLAIN:
            text = value if kind in (str, bytes) else hex(value) if kind is int else repr(value)
            return digest(kind.__name__, text)
        if id(value) in self._open:
            return digest("cycle", str(self._open[id(value)]))
        self._open[id(value)] = len(self._open)
        try:
            if kind in (set, frozenset):
                return digest(kind.__name__, *sorted(map(self.of, value)))
            return digest(kind.__qualname__, *map(self.of, self._parts(value)))
        finally:
            del self._open[id(value)]

    def _parts(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple):
            return value
        if kind in (dict, types.MappingProxyType):
            return list(value.items())
        if kind is Reply:
            return (
                value.text,
                value.reasoning,
                value.tool_calls,
                value.finish_reason,
                value.tokens,
                value.logprobs,
                *value.choices[1:],
            )
        if kind is memoryview:
            return value.format, value.shape, value.tobytes()
        if kind is types.CodeType and self._portable and (source := _source(value)):
            return [source]
        if kind is types.CodeType:
            signature = (
                value.co_argcount,
                value.co_kwonlyargcount,
                value.co_varnames,
                value.co_flags,
            )
            return (
                *signature,
                value.co_code,
                value.co_consts,
                value.co_names,
                value.co_exceptiontable,
            )
        if kind is types.FunctionType:
            if (stand_in := vars(value).get(_SUBJECT)) and stand_in[0] is value.__code__:
                return [stand_in[1]]
            return list(self._function_parts(value))
        if kind is types.MethodType:
            return value.__func__, value.__self__
        if kind in (staticmethod, classmethod, property):
            return [value.fget if kind is property else value.__func__]
        if isinstance(value, types.ModuleType):
            return value.__name__, self._version(value.__name__)
        if isinstance(value, logging.Logger):
            return [value.name]
        if value is _RANDOM:  # `from random import choice` is like `import random`
            return ()
        if isinstance(value, type):
            return self._class_parts(value)
        if hasattr(value, "cache_info") and hasattr(value, "__wrapped__"):
            return [value.__wrapped__]
        if hasattr(kind, "model_construct"):
            return kind, dict(value), value.__pydantic_private__
        return self._state(value)

    def _function_parts(self, function: types.FunctionType) -> Iterator[Any]:
        code = function.__code__
        own_globals, names = _names_read(code)
        is_installed = _is_installed(module := function.__globals__.get("__name__"))
        own = code.co_qualname if self._portable and is_installed else code
        yield own, function.__defaults__, function.__kwdefaults__
        found = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                found[name] = cell.cell_contents
        if is_installed:
            yield module, self._version(module)
        else:
            found |= {
                n: function.__globals__[n]
                for n in sorted(own_globals & function.__globals__.keys())
            }
        for name, value in found.items():
            if self._portable and isinstance(value, str | None) and _CREDENTIAL.search(name):
                continue
            yield name, value
            if isinstance(value, types.ModuleType) and not _is_installed(value.__name__):
                yield {used: vars(value)[used] for used in sorted(names & vars(value).keys())}

    def _class_parts(self, kind: type) -> tuple[Any, ...]:
        if _is_installed(kind.__module__):
            return kind.__module__, kind.__qualname__, self._version(kind.__module__)
        members = {
            name: member
            for name, member in vars(kind).items()
            if isinstance(member, _METHODS)
            or (not name.startswith("__") and type(member) in (*_PLAIN, tuple, list, dict, set))
        }
        return kind.__qualname__, kind.__bases__, members, _declared_fields(kind)

    def _state(self, value: Any) -> tuple[Any, ...]:
        """What `copy` would need to make an equal object."""
        try:
            if hasattr(type(value), "untyped_storage"):  # a tensor's own state holds addresses
                return str(value.dtype), tuple(value.shape), value.tolist()
            reducer = copyreg.dispatch_table.get(type(value))
            state = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception as error:
            if self._lenient:
                return ()
            raise Opaque(
                f"a {type(value).__qualname__} hides its state ({describe(error)})"
            ) from None
        if isinstance(state, str):  # a global of some library, such as a built-in function
            module = getattr(value, "__module__", None)
            return module, self._version(module), state
        return type(value), *state[:3], *(list(items or ()) for items in state[3:5])
