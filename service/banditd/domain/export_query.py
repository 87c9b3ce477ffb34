"""Which rows an export has: the options of a request, and the cursor that continues an earlier export."""

import base64
import re
import zlib
from datetime import UTC, datetime
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, TypeAdapter

from banditd.errors import InvalidInputError
from banditd.validation import InputModel

ExportKind = Literal["decisions", "rewards", "rankings"]
ExportFormat = Literal["csv", "parquet"]

MAX_CURSOR_LENGTH = 4_096
MAX_PENDING_WRITES = 100
"""Keeps a cursor below `MAX_CURSOR_LENGTH`."""

_WriteId = Annotated[int, Field(ge=0, lt=2**63)]


def _parse_iso_time(text: object) -> object:
    if not isinstance(text, str) or not text:
        return text or None
    try:
        # An offset's plus sign becomes a space unless the URL encodes it.
        time = datetime.fromisoformat(re.sub(r"(?<=:\d\d)(\.\d+)? (\d\d:?\d\d)$", r"\1+\2", text))
    except ValueError:
        raise ValueError(f"{text[:40]!r} is not an ISO 8601 time such as 2026-03-01T09:30:00Z") from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


class ExportQuery(InputModel):
    since: Annotated[datetime | None, BeforeValidator(_parse_iso_time)] = None
    """Only decisions made, or rewards and rankings received, from this time on. The default zone is UTC."""
    cursor: str | None = Field(None, max_length=MAX_CURSOR_LENGTH)
    """The `X-Next-Cursor` header of an earlier export: only the rows that were added or changed since."""
    run: int | None = Field(None, ge=1)
    """The run to read. By default, the current one."""


class WritePosition(NamedTuple):
    """A point in the order of a database's commits. Writes are numbered, but may commit out of order."""

    next_id: _WriteId
    """No write with this or a higher number had committed."""
    pending_ids: tuple[_WriteId, ...] = ()
    """The lower numbers that had not committed either."""


class ExportCursor(NamedTuple):
    """What an export is certain to have included."""

    subject_checksum: int
    """Of the experiment's id and the export's kind."""
    run: int
    origin_checksum: int
    """Of the run's key and the installation. `position` means nothing under another one."""
    incarnation_checksum: int
    """Of the cache epoch, which changes with each restart, failover and restore of the database."""
    position: WritePosition
    closed_before: float
    """The decisions before this Unix time were exported as closed."""

    @classmethod
    def decode(cls, text: str) -> Self:
        try:
            return cls(*_CURSOR_ADAPTER.validate_json(base64.urlsafe_b64decode(text + "==")))
        except ValueError:
            raise InvalidInputError("must be the X-Next-Cursor header of an export", field="cursor") from None

    def encode(self) -> str:
        return base64.urlsafe_b64encode(_CURSOR_ADAPTER.dump_json(self)).decode().rstrip("=")


_CURSOR_ADAPTER = TypeAdapter(ExportCursor)


def compute_checksum(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())
