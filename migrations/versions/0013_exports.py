"""Add stored unit ids and, on SQLite, the stamps from which an export continues."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"

HAS_UNIT_ID = sa.text("unit_id IS NOT NULL")

# Inserts are stamped by the backend, because a trigger would write each row twice.
STAMP_UPDATED_REWARDS = """
CREATE TRIGGER stamp_updated_rewards AFTER UPDATE OF sequence, value, currency, total ON rewards BEGIN
    UPDATE rewards SET write_epoch = (
        SELECT max(CAST(strftime('%s') AS INTEGER), coalesce(max(CAST(value AS INTEGER)), 0))
        FROM properties WHERE name = 'write_epoch'
    )
    WHERE experiment = new.experiment AND decision_id = new.decision_id AND goal = new.goal
        AND sequence = new.sequence;
END
"""


def upgrade() -> None:
    op.add_column("decisions", sa.Column("unit_id", sa.Text, nullable=True))
    op.create_index(
        "ix_decisions_with_unit_id",
        "decisions",
        ["experiment", "id"],
        postgresql_where=HAS_UNIT_ID,
        sqlite_where=HAS_UNIT_ID,
    )
    if op.get_context().dialect.name == "sqlite":
        for table in ("decisions", "rewards", "preferences"):
            op.add_column(table, sa.Column("write_epoch", sa.Integer, nullable=True))
        op.execute(STAMP_UPDATED_REWARDS)
