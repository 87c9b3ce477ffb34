"""Store unmatched rewards until their unit is linked."""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"

ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "unmatched_rewards",
        sa.Column("digest", ID, primary_key=True),
        sa.Column("id", ID, primary_key=True),
        sa.Column("received_at", sa.Double(), nullable=False, index=True),
        sa.Column("candidates_json", sa.Text(), nullable=False),
    )
