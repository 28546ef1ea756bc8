"""Makes steps of all the model calls of a process, by standing where its libraries send requests.

Until the first model call it imports nothing heavy, and no HTTP library.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from continuum.integrations.hook import patches
from continuum.integrations.hook.traffic import Hook

if TYPE_CHECKING:
    from continuum.session import Session

__all__ = ["attach", "disable", "enable"]


def enable(store: str | os.PathLike[str] = "continuum.db", **options: Any) -> Session:
    """From now on this process's model calls go through the session that is returned.

    The options are those of `Session.open`, but sampled calls are replayed, and `ignore` adds to
    the fields that only label a call. The store is opened when it is first needed.
    """
    from continuum.integrations.hook.sessions import HookSession

    if patches.outer and patches.outer.is_replay:
        options |= {"cache": "only", "readonly": True}
    session = HookSession.prepare(store, **options)
    disable()
    session.begin()
    session.on_close = lambda: patches.set_inner(None) if patches.inner is hook else None
    patches.set_inner(hook := Hook(session, on_end=session.close))
    return session


def attach(session: Session) -> None:
    """Like `enable`, for a session that stays its caller's to close."""
    disable()
    is_replay = patches.outer and patches.outer.is_replay
    patches.set_inner(Hook(session.using(cache="only") if is_replay else session))


def disable() -> None:
    """Undoes `enable`, and closes its session."""
    if hook := patches.inner:
        patches.set_inner(None)
        hook.on_end()
