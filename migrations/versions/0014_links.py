"""Store the links between the ids of one person."""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"

ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
HAS_DECISION_ID = sa.text("decision_id <> ''")


def upgrade() -> None:
    op.create_table(
        "unit_links",
        sa.Column("digest", ID, primary_key=True),
        sa.Column("person", ID, nullable=False, index=True),
        sa.Column("is_alias", sa.Boolean(), nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "decision_links",
        sa.Column("person", ID, primary_key=True),
        sa.Column("experiment", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("decision_id", ID, primary_key=True),
        sa.Column("is_provisional", sa.Boolean(), nullable=False),
        sa.Column("variant", sa.SmallInteger()),
        sa.Column("decided_at", sa.Double()),
        sa.Column("unit_hash", sa.Text()),
        sa.Column("exclusion_key", sa.BigInteger()),
        sa.Index(
            "ix_decision_links_decision",
            "experiment",
            "decision_id",
            "person",
            postgresql_where=HAS_DECISION_ID,
            sqlite_where=HAS_DECISION_ID,
        ),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "pending_links",
        sa.Column("person", ID, primary_key=True),
        sa.Column("due_at", sa.Double(), nullable=False, index=True),
        sa.Column("is_final", sa.Boolean(), nullable=False),
    )
