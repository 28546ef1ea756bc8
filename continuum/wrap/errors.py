"""Our errors, in a form that passes through the SDKs, and faults that must not stop a call."""

from __future__ import annotations

import sys
from functools import cache
from weakref import WeakSet

from continuum.ambient import announce, refusal_listeners
from continuum.errors import CacheMiss, ContinuumError, CostLimitReached, advise

_warned: WeakSet[object] = WeakSet()


def for_sdks(error: ContinuumError) -> ContinuumError:
    """An SDK reports an error that is not its own as a lost connection, and retries."""
    bases = [("openai", "OpenAIError"), ("anthropic", "AnthropicError")]
    loaded = tuple(filter(None, (getattr(sys.modules.get(sdk), name, None) for sdk, name in bases)))
    kind: type = type(error)
    own = _also(kind, loaded)(*error.args)
    vars(own).update(vars(error))
    if isinstance(error, CacheMiss | CostLimitReached) and not vars(error).get("_is_announced"):
        vars(own)["_is_announced"] = True  # it may pass through more than one transport
        vars(own)["status_code"] = 400  # frameworks take an error with none for a 500, and retry
        announce("not stored" if isinstance(error, CacheMiss) else "over the cost limit")
    return own


@cache
def _also(kind: type[ContinuumError], bases: tuple[type, ...]) -> type[ContinuumError]:
    bases = tuple(base for base in bases if not issubclass(kind, base))
    if not bases:
        return kind

    def reduce(error: ContinuumError) -> tuple[object, ...]:
        return kind, error.args, vars(error)  # a process pool finds a class by its name

    return type(
        kind.__name__, (kind, *bases), {"__module__": kind.__module__, "__reduce__": reduce}
    )


def not_replayable(what: str, why: str = "calls of this kind are not stored") -> ContinuumError:
    """`what` must not have a URL's query, which may hold a key."""
    message = f"{what} cannot be replayed: {why}"
    for listener in refusal_listeners:
        listener(message)
    return for_sdks(CacheMiss(message))


def warn_once(owner: object, message: str) -> None:
    if owner not in _warned:
        _warned.add(owner)
        advise(message)
