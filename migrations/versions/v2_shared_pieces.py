"""Format 2: requests and token ids as shared pieces, and a record of what was forgotten.

A row of format 1 is also one of format 2. The store rewrites them in the same transaction.
"""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    op.create_table(
        "pieces",
        sa.Column("id", serial, primary_key=True),
        sa.Column("key", sa.LargeBinary(), nullable=False, unique=True),
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("is_group", sa.Integer(), nullable=False),
        sa.Column("holders", sa.BigInteger(), nullable=False),
        sa.Column("size_bytes", sa.BigInteger(), nullable=False),
        sa.Column("checksum", sa.LargeBinary(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "forgettings",
        sa.Column("id", serial, primary_key=True),
        sa.Column("invalidation", sa.BigInteger(), nullable=False, index=True),
        sa.Column("subject", sa.LargeBinary(), nullable=False),
        sa.Column("checksum", sa.LargeBinary(), nullable=False),
    )
    if op.get_bind().dialect.name == "postgresql":
        for event, rows in (("insert", "NEW"), ("delete", "OLD")):
            op.execute(
                f"CREATE TRIGGER count_{event} AFTER {event} ON pieces"
                f" REFERENCING {rows} TABLE AS changed EXECUTE FUNCTION count_bytes()"
            )
        for table in ("replies", "steps"):
            op.execute(
                f"CREATE TRIGGER count_update AFTER UPDATE OF size_bytes ON {table}"
                " FOR EACH ROW EXECUTE FUNCTION count_bytes()"
            )
