"""Deletes what is to be forgotten, and notes it, so that work begun before cannot write it back."""

from __future__ import annotations

from operator import itemgetter

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Table,
    bindparam,
    delete,
    false,
    func,
    insert,
    select,
)

from continuum.keys import digest
from continuum.scope import Origin, Scope
from continuum.store import schema
from continuum.store.db.statements import Statement
from continuum.store.rows.budget import drop_segments, keep_newest
from continuum.store.rows.pieces import delete_rows
from continuum.store.schema import forgettings, invalidations, sealed

NUM_KEPT = 1024

_NEWEST_INVALIDATION = select(func.max(invalidations.c.id)).scalar_subquery()
_SINCE = Statement(
    select(*forgettings.c["subject", "invalidation"]).where(
        forgettings.c.invalidation > bindparam("invalidation", type_=BigInteger),
        # Else the invalidations have been lost, and begun anew.
        forgettings.c.invalidation <= _NEWEST_INVALIDATION,
    )
)


def delete_covered(
    connection: Connection, scope: Scope, step_id: str, dead_blobs: list[str]
) -> int:
    """Counts the replies. Adds to `dead_blobs` those to be deleted after the commit."""

    def covered(table: Table) -> ColumnElement[bool]:
        if scope.kind != "key":
            column = table.c.get(scope.kind)
            return false() if column is None else column == scope.subject
        same_key = table.c.key == bytes.fromhex(scope.subject) if "key" in table.c else false()
        same_step = table.c.step_id == step_id if step_id and "step_id" in table.c else false()
        return same_key | same_step if table in (schema.journal, schema.steps) else same_key

    names = select(schema.segments.c.name).where(covered(schema.segments))
    dead_blobs += drop_segments(connection, connection.scalars(names).all())
    owned = (t for t in schema.metadata.sorted_tables if "namespace" in t.c)
    # A namespace's pieces go first and all at once, whatever their counts say.
    counts = {
        table: delete_rows(connection, table, covered(table))
        for table in dict.fromkeys([schema.pieces, *owned])
    }
    return max(counts[schema.replies], counts[schema.questions])


def add(connection: Connection, scope: Scope, invalidation: int) -> None:
    connection.execute(delete(forgettings).where(forgettings.c.invalidation >= invalidation))
    row = sealed(forgettings, invalidation=invalidation, subject=digest(*scope))
    connection.execute(insert(forgettings), row)
    keep_newest(connection, forgettings, NUM_KEPT)


class Fence:
    """The forgettings after an invalidation, as the writing transaction sees them."""

    def __init__(self, connection: Connection, invalidation: int) -> None:
        rows = sorted(_SINCE.within(connection, {"invalidation": invalidation}), key=itemgetter(1))
        self._invalidations: dict[bytes, int] = dict(rows)
        self._known_from = rows[0][1] if len(rows) >= NUM_KEPT else 0

    def covering(self, origin: Origin) -> Scope | None:
        if origin.invalidation < self._known_from:  # what was forgotten in between is unknown
            return Scope("namespace", origin.namespace)
        for scope in origin.scopes() if self._invalidations else ():
            if self._invalidations.get(digest(*scope), 0) > origin.invalidation:
                return scope
        return None
