"""Stored API keys. Only the digest of a secret is stored."""

from sqlalchemy import Connection, delete, func, insert, select

from banditd import limits
from banditd.database.tables import keys
from banditd.domain.keys import IssuedKey, hash_secret
from banditd.domain.storage_format import serialize_definition
from banditd.errors import InvalidInputError, NotFoundError


def insert_key(connection: Connection, key: IssuedKey) -> None:
    if connection.execute(select(func.count()).select_from(keys)).scalar_one() >= limits.MAX_KEYS:
        raise InvalidInputError(f"there may be {limits.MAX_KEYS} keys at most; revoke one first")
    definition = serialize_definition(key, exclude={"key"})
    connection.execute(
        insert(keys).values(id=key.id, digest=hash_secret(key.key.encode()), definition=definition)
    )


def delete_key(connection: Connection, key_id: str) -> str:
    """Delete a key, and return its serialized definition."""
    statement = delete(keys).where(keys.c.id == key_id).returning(keys.c.definition)
    definition: str | None = connection.scalar(statement)
    if definition is None:
        raise NotFoundError(f"there is no key {key_id!r}")
    return definition
