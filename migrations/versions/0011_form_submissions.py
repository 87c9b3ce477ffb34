"""Store the console's recent form submissions, so that a repeated one is executed once."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.create_table(
        "form_submissions",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("response", sa.Text()),
        sa.Column("expires_at", sa.Double(), nullable=False),
    )
