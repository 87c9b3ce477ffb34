"""The console's recent form submissions. See `console.submissions`."""

from sqlalchemy import Connection, delete, select, update
from sqlalchemy.dialects import postgresql, sqlite

from banditd.database.tables import form_submissions
from banditd.runtime.clock import get_time

LIFETIME_SECONDS = 600


def claim_submission(connection: Connection, submission_id: str) -> bool:
    """Insert a pending submission, or return False if it exists. Expired submissions are deleted first."""
    expired_ids = select(form_submissions.c.id).where(form_submissions.c.expires_at < get_time())
    connection.execute(
        delete(form_submissions).where(
            form_submissions.c.id.in_(expired_ids.with_for_update(skip_locked=True))
        )
    )
    statement = (postgresql if connection.dialect.name == "postgresql" else sqlite).insert(form_submissions)
    statement = statement.values(id=submission_id, expires_at=get_time() + LIFETIME_SECONDS)
    return connection.scalar(statement.on_conflict_do_nothing().returning(form_submissions.c.id)) is not None


def find_response(connection: Connection, submission_id: str) -> str | None:
    query = select(form_submissions.c.response).where(form_submissions.c.id == submission_id)
    response: str | None = connection.scalar(query)
    return response


def complete_submission(connection: Connection, submission_id: str, response: str | None) -> None:
    """Store the response. With None, delete the submission, so that it can be sent again."""
    statement = update(form_submissions).values(response=response) if response else delete(form_submissions)
    connection.execute(statement.where(form_submissions.c.id == submission_id))
