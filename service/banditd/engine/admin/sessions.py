"""The stored state of console sessions: sign-outs and recent form submissions."""

from sqlalchemy import Connection

from banditd.database import form_submissions
from banditd.database.backends.base import Database
from banditd.database.revisions import increment_revision
from banditd.database.sessions import record_sign_out
from banditd.engine.admin.catalog_change import commit_catalog_change
from banditd.engine.catalog.catalog import Catalog


class SessionAdmin:
    def __init__(self, database: Database, catalog: Catalog) -> None:
        self._database = database
        self._catalog = catalog
        self._pending_sign_outs: dict[str, float] = {}
        """The expiry time of each session whose sign-out is not yet in the database."""

    def is_signed_out(self, session_id: str) -> bool:
        return session_id in self._pending_sign_outs or session_id in self._catalog.signed_out_sessions

    async def sign_out(self, session_id: str, expires_at: float) -> None:
        """End a session on every worker. `expires_at` is the Unix time at which it would have expired.

        After `UnavailableError` the session has ended on this worker, and a periodic job retries the write.
        """
        self._pending_sign_outs[session_id] = expires_at
        await self.store_pending_sign_outs()

    async def store_pending_sign_outs(self) -> None:
        def store_sign_outs(connection: Connection) -> None:
            increment_revision(connection)
            for session_id, expires_at in pending.items():
                record_sign_out(connection, session_id, expires_at)

        if pending := dict(self._pending_sign_outs):
            await commit_catalog_change(self._database, self._catalog, store_sign_outs)
            for session_id in pending:
                self._pending_sign_outs.pop(session_id, None)

    async def claim_submission(self, submission_id: str) -> bool:
        """Return whether the caller is the first to receive this form submission."""
        return await self._database.write(
            lambda connection: form_submissions.claim_submission(connection, submission_id)
        )

    async def find_submission_response(self, submission_id: str) -> str | None:
        return await self._database.read(
            lambda connection: form_submissions.find_response(connection, submission_id)
        )

    async def complete_submission(self, submission_id: str, response: str | None) -> None:
        """Store the response for repeated requests. With None, the next one is executed again."""
        await self._database.write(
            lambda connection: form_submissions.complete_submission(connection, submission_id, response)
        )
