"""Add the unique key that keeps a unit in one experiment of an exclusion group."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"

HAS_KEY = sa.text("exclusion_key IS NOT NULL")


def upgrade() -> None:
    op.add_column("decisions", sa.Column("exclusion_key", sa.BigInteger, nullable=True))
    op.create_index(
        "ix_decisions_exclusion_key",
        "decisions",
        ["exclusion_key"],
        unique=True,
        postgresql_where=HAS_KEY,
        sqlite_where=HAS_KEY,
    )
