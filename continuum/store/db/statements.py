"""Statements on the way of a hit or of a new reply, made as cheap as they can be."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    Column,
    CompoundSelect,
    Connection,
    Dialect,
    Insert,
    Select,
    Table,
    TypeDecorator,
    Update,
    bindparam,
    insert,
    select,
    union_all,
)
from sqlalchemy.exc import IntegrityError

from continuum.batches import batched

_MAX_KEYS = 256


class _Compiled(NamedTuple):
    text: str
    order: list[str] | None
    """Of the values, for a driver that takes them by position."""
    constants: Mapping[str, Any]
    codecs: Sequence[tuple[Any, Callable[[Any, Dialect], Any]]]
    """For a query's columns by number, and for a change's values by name."""


def _driver_of(connection: Connection) -> Any:
    return connection.connection.dbapi_connection


class Statement:
    """A query that is compiled once for each database, and run by its driver.

    SQLAlchemy takes ten times as long over a lookup by key as SQLite does. The values must be of
    types that the drivers take as they are.
    """

    def __init__(self, query: Select[Any] | CompoundSelect[Any]) -> None:
        self._query = query
        self._compiled: dict[str, _Compiled] = {}

    def _compile(self, dialect: Dialect) -> _Compiled:
        compiled = self._query.compile(dialect=dialect)
        constants = {name: value for name, value in compiled.params.items() if value is not None}
        kinds = (column.type.dialect_impl(dialect) for column in self._query.selected_columns)
        decoders = [
            (number, kind.process_result_value)
            for number, kind in enumerate(kinds)
            if isinstance(kind, TypeDecorator)
        ]
        self._compiled[dialect.name] = _Compiled(
            compiled.string, compiled.positiontup, constants, decoders
        )
        return self._compiled[dialect.name]

    def run(self, driver: Any, dialect: Dialect, values: Mapping[str, Any]) -> list[Any]:
        text, order, constants, decoders = self._compiled.get(dialect.name) or self._compile(
            dialect
        )
        values = {**constants, **values} if constants else values
        given = values if order is None else [values[name] for name in order]
        rows: list[Any] = driver.execute(text, given).fetchall()
        if decoders:
            rows = list(map(list, rows))
            for row in rows:
                for number, decode in decoders:
                    row[number] = decode(row[number], dialect)
        return rows

    def within(self, connection: Connection, values: Mapping[str, Any]) -> list[Any]:
        """Runs it in this connection's transaction."""
        return self.run(_driver_of(connection), connection.dialect, values)


class Change:
    """Like `Statement`, for an insert or an update, which is made once for each of some rows."""

    def __init__(self, change: Insert | Update) -> None:
        self._change = change
        self._compiled: dict[str, _Compiled] = {}

    @classmethod
    def insert(cls, table: Table) -> Change:
        """Of whole rows, which the table numbers."""
        values = {c.name: bindparam(c.name, type_=c.type) for c in table.c if c.name != "id"}
        return cls(insert(table).inline().values(values))

    def _compile(self, dialect: Dialect) -> _Compiled:
        compiled = self._change.compile(dialect=dialect)
        kinds = {name: bind.type.dialect_impl(dialect) for name, bind in compiled.binds.items()}
        encoders = [
            (name, kind.process_bind_param)
            for name, kind in kinds.items()
            if isinstance(kind, TypeDecorator)
        ]
        self._compiled[dialect.name] = _Compiled(
            compiled.string, compiled.positiontup, {}, encoders
        )
        return self._compiled[dialect.name]

    def apply(self, connection: Connection, rows: Sequence[Mapping[str, Any]]) -> None:
        dialect, driver = connection.dialect, _driver_of(connection)
        text, order, _, encoders = self._compiled.get(dialect.name) or self._compile(dialect)
        if encoders:
            rows = [
                {**row, **{n: encode(row[n], dialect) for n, encode in encoders}} for row in rows
            ]
        given = rows if order is None else [[row[name] for name in order] for row in rows]
        try:
            if len(given) == 1:  # psycopg would set up a pipeline
                driver.execute(text, given[0])
            else:
                driver.cursor().executemany(text, given)
        except dialect.loaded_dbapi.IntegrityError as error:
            raise IntegrityError(text, None, error) from error


class KeyLookup:
    """Finds which of some keys are in any of these columns."""

    def __init__(self, *columns: Column[Any]) -> None:
        self._columns = columns
        self._statements: dict[int, Statement] = {}

    def _statement(self, count: int) -> Statement:
        if count not in self._statements:
            keys = [bindparam(f"k{n}", type_=self._columns[0].type) for n in range(count)]
            queries = (select(column).where(column.in_(keys)) for column in self._columns)
            self._statements[count] = Statement(union_all(*queries))
        return self._statements[count]

    def stored(self, connection: Connection, keys: Iterable[bytes]) -> set[bytes]:
        found = set[bytes]()
        for batch in batched(keys, _MAX_KEYS):
            # Filled up to a power of two, so that a few statements serve for every number.
            count = 1 << (len(batch) - 1).bit_length()
            values = {f"k{n}": batch[n % len(batch)] for n in range(count)}
            found.update(key for (key,) in self._statement(count).within(connection, values))
        return found
