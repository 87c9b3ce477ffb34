"""Issue and revoke API keys."""

from pydantic_core import from_json
from sqlalchemy import Connection

from banditd.database import change_log, keys
from banditd.database.backends.base import Database
from banditd.database.revisions import increment_revision
from banditd.domain.keys import IssuedKey, NewKey, Role, generate_key
from banditd.engine.admin.catalog_change import commit_catalog_change
from banditd.engine.catalog.catalog import Catalog
from banditd.runtime.clock import get_datetime

INITIAL_ROLES: tuple[Role, ...] = ("admin", "server", "browser")


class KeyAdmin:
    """`actor` is the name that the change log records for the caller."""

    def __init__(self, database: Database, catalog: Catalog) -> None:
        self._database = database
        self._catalog = catalog

    async def create_key(self, actor: str, new_key: NewKey) -> IssuedKey:
        return await commit_catalog_change(
            self._database, self._catalog, lambda connection: _issue_key(connection, actor, new_key)
        )

    async def revoke_key(self, actor: str, key_id: str) -> None:
        def delete_key(connection: Connection) -> None:
            increment_revision(connection)
            # The definition is not validated, so that a key from a later release can be revoked too.
            fields = from_json(keys.delete_key(connection, key_id))
            detail = {"id": key_id, "role": fields.get("role"), "name": fields.get("name")}
            change_log.record_change(connection, actor, "revoke_key", None, detail)

        await commit_catalog_change(self._database, self._catalog, delete_key)

    async def create_initial_keys(self) -> list[IssuedKey]:
        """Issue the first keys of a new database. Among processes that start together, one gets them."""
        return await self._database.write(_issue_initial_keys)


def _issue_key(connection: Connection, actor: str, new_key: NewKey) -> IssuedKey:
    key = generate_key(new_key, get_datetime())
    increment_revision(connection)
    keys.insert_key(connection, key)
    detail = key.model_dump(include={"id", *NewKey.model_fields}, exclude_none=True)
    change_log.record_change(connection, actor, "create_key", None, detail)
    return key


def _issue_initial_keys(connection: Connection) -> list[IssuedKey]:
    # The first check takes no lock, so that a later start writes nothing and works on a full disk.
    if change_log.has_logged_action(connection, "create_key"):
        return []
    increment_revision(connection)
    if change_log.has_logged_action(connection, "create_key"):
        return []
    return [
        _issue_key(connection, "first start", NewKey(role=role, name=f"first {role} key"))
        for role in INITIAL_ROLES
    ]
