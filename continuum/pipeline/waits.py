"""Lets an event loop run a step itself for as long as nothing in it could keep the loop waiting.

The way to a thread and back takes longer than a lookup in a local file.
"""

from __future__ import annotations

from continuum.calls import Delta
from continuum.pipeline.call import Call
from continuum.pipeline.runtime import Runtime

MAY_WAIT = Delta()
"""From here to its end, the step that yields this belongs on a thread."""


def may_wait_from_start(runtime: Runtime, call: Call) -> bool:
    """Whether it needs more than lookups by key in a local file.

    If not, the step itself warns before it waits for its turn, commits or explains a `CacheMiss`.
    """
    runs_users_code = call.accept is not None or runtime.observer is not None
    if runs_users_code or runtime.semantic is not None or runtime.memory_graph is not None:
        return True
    for store in (runtime.store, runtime.memo.store if runtime.memo is not None else None):
        if store and not store.database.finds_at_once:
            return True
    if (store := runtime.store) is None:
        return False
    is_known = call.backend is not None and runtime.models.is_filed(call.model, call.backend)
    return not is_known or store.notices.may_have_news()
