"""`continuum.memo`: `session.memo`, for whichever session is enabled when a call is made."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, overload

from continuum.integrations.hook import patches
from continuum.pipeline.memoising import F, Settings, memoise
from continuum.pipeline.tool_results import ToolResults


@overload
def memo(function: F, /) -> F: ...
@overload
def memo(
    *, ttl: float | None = None, version: str | None = None, ignore: Iterable[str] = ()
) -> Callable[[F], F]: ...
def memo(
    function: Any = None,
    /,
    *,
    ttl: float | None = None,
    version: str | None = None,
    ignore: Iterable[str] = (),
) -> Any:
    """Stores a function's results under `exec`, `enable` or the pytest plugin.

    With none of them, the function just runs. The options are those of `Session.memo`.
    """
    return memoise(function, _enabled, Settings(ttl, version, ignore))


def _enabled(options: Mapping[str, Any]) -> ToolResults | None:
    hook = None if patches.recording else patches.inner or patches.outer
    return hook.session._tool_results(options) if hook else None
