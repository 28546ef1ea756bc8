"""The semantic tier's rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, RowMapping, bindparam, delete, func, select, true

from continuum.scope import Scope
from continuum.store.rows.budget import file_bytes
from continuum.store.schema import questions
from continuum.store.store import Store
from continuum.stored import ENTRY_OVERHEAD_BYTES, StoredReply

_MAX_USED = 4096
_REPLY_FIELDS = tuple(name for name in StoredReply._fields if name in questions.c)
_IN_SCOPE = questions.c.scope == bindparam("scope")
_HEADS = (
    select(questions.c.id, func.substr(questions.c.vector, 1, bindparam("length")).label("head"))
    .where(_IN_SCOPE, questions.c.id > bindparam("after"))
    .order_by(questions.c.id)
    .limit(4096)
)
_BY_IDS = select(questions).where(questions.c.id.in_(bindparam("ids", expanding=True)))
_BY_KEY = select(questions).where(questions.c.key == bindparam("key"))
_HAS_KEY = select(questions.c.id).where(questions.c.key == bindparam("key"))
_NEAR_SCOPE = (
    select(questions.c.id)
    .where(questions.c.scope.between(bindparam("low"), bindparam("high")))
    .limit(1)
)
_OLDEST = select(questions).order_by(questions.c.id).limit(1)
_COUNT = select(func.count()).select_from(questions)
_ID_SPAN = select(
    select(func.max(questions.c.id)).scalar_subquery()
    - select(func.min(questions.c.id)).scalar_subquery()
)


class StoredQuestion(NamedTuple):
    scope: bytes
    text: str
    vector: bytes
    evidence: bytes
    entry: StoredReply

    @property
    def size_bytes(self) -> int:
        parts = (self.text.encode(), self.vector, self.evidence, self.entry.reply)
        return sum(map(len, parts)) + ENTRY_OVERHEAD_BYTES


def _question(row: RowMapping) -> StoredQuestion:
    entry = StoredReply(**{name: row[name] for name in _REPLY_FIELDS})
    return StoredQuestion(row["scope"], row["text"], row["vector"], row["evidence"], entry)


class QuestionRows:
    """A row is never changed, and its id is never used again, so ids are safe to remember.

    Lookups raise `Unreachable` in an outage, or their callers would forget rows that still exist.
    """

    def __init__(self, store: Store, max_entries: int, max_bytes: int | None = None) -> None:
        """`max_bytes` is for a store that holds nothing else: by how much it may grow."""
        self.store, self._max_entries, self._max_bytes = store, max_entries, max_bytes
        self._empty_bytes = (store.write(file_bytes) or 0) if max_bytes else 0
        self._used: set[bytes] = set()

    def count_use(self, key: bytes) -> None:
        """Writes nothing, but spares the row the next time that it is the oldest."""
        if len(self._used) >= _MAX_USED:
            self._used.clear()
        self._used.add(key)

    def heads(self, scope: bytes, after: int, length: int) -> Iterator[Sequence[RowMapping]]:
        """In batches, the `id` and the `head` of the vector of each newer row. Not checksummed."""
        while rows := self.store.ask(_HEADS, scope=scope, after=after, length=length):
            yield rows
            after = rows[-1]["id"]

    def get(self, scope: bytes, ids: Sequence[int]) -> dict[int, StoredQuestion | None]:
        """Those that are still there; None for one that is damaged."""
        return {
            row["id"]: _question(row) if self.store.verify(questions, row) else None
            for row in self.store.ask(_BY_IDS, ids=ids)
            if row["scope"] == scope
        }

    def newest(self, scope: bytes, after: int, count: int) -> dict[int, StoredQuestion]:
        """The last `count` rows past an id, oldest first."""
        query = select(questions).where(_IN_SCOPE, questions.c.id > after)
        query = query.order_by(questions.c.id.desc()).limit(count)
        rows = self.store.intact(questions, query, scope=scope)
        return {row["id"]: _question(row) for row in reversed(rows)}

    def has_scope(self, prefix: bytes) -> bool:
        return bool(self.store.rows(_NEAR_SCOPE, low=prefix, high=prefix + b"\xff" * 64))

    def is_news(self, entry: StoredReply) -> bool:
        rows = self.store.intact(questions, _BY_KEY, key=entry.key)
        return not rows or rows[0]["created_at"] < entry.created_at

    def put(self, new: Sequence[StoredQuestion]) -> None:
        def write(connection: Connection) -> None:
            for question in new:
                if self._insert(connection, question):
                    self.store.invalidations.post(
                        connection, Scope("key", question.entry.key.hex())
                    )
            self._evict(connection)

        # One that cannot fit must not push out all the others on its way.
        room_bytes = self._max_bytes or self.store.disk_bytes // 2
        new = [question for question in new if question.size_bytes < room_bytes // 2]
        self.store.write(write, sum(question.size_bytes for question in new))

    def _insert(self, connection: Connection, question: StoredQuestion) -> bool:
        row = {name: getattr(question.entry, name) for name in _REPLY_FIELDS}
        row |= {name: getattr(question, name) for name in question._fields[:-1]}
        return self.store.replace(connection, questions, size_bytes=question.size_bytes, **row)

    def _evict(self, connection: Connection) -> None:
        excess = 0
        if (connection.scalar(_ID_SPAN) or 0) >= self._max_entries:  # counting takes a scan
            excess = (connection.scalar(_COUNT) or 0) - self._max_entries
        while excess > 0 or self._is_too_large(connection):
            if (row := connection.execute(_OLDEST).mappings().first()) is None:
                break
            connection.execute(delete(questions).where(questions.c.id == row["id"]))
            if row["key"] in self._used and self.store.verify(questions, row):
                self._used.discard(row["key"])
                self._insert(connection, _question(row))
            else:
                excess -= 1

    def _is_too_large(self, connection: Connection) -> bool:
        limit = self._max_bytes
        return limit is not None and file_bytes(connection) - self._empty_bytes > limit

    def remove(self, scope: Scope) -> int:
        """Takes no write lock for a key that has no row."""
        if scope.kind == "key":
            if not self.store.rows(_HAS_KEY, key=(key := bytes.fromhex(scope.subject))):
                return 0
            covered = questions.c.key == key
        else:
            covered = true() if scope.kind == "all" else questions.c[scope.kind] == scope.subject

        def write(connection: Connection) -> int:
            if scope.kind == "key":
                self.store.invalidations.post(connection, scope)
            return connection.execute(delete(questions).where(covered)).rowcount

        return self.store.write(write) or 0

    def __iter__(self) -> Iterator[StoredQuestion]:
        return map(_question, self.store.scan(questions))

    def of_namespace(self, namespace: str) -> Iterator[StoredQuestion]:
        return map(_question, self.store.scan(questions, questions.c.namespace == namespace))

    def totals(self) -> tuple[int, int]:
        """How many there are, and their bytes."""
        return self.store.totals(questions)
