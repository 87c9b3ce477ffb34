"""API keys and their roles."""

import hashlib
import secrets
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from pydantic import AnyUrl, BaseModel, ConfigDict, Field, StringConstraints, ValidationInfo, field_validator

from banditd import limits
from banditd.domain.schedule import ScheduledTime, format_time
from banditd.errors import InvalidInputError

Role = Literal["admin", "editor", "server", "reader", "browser"]
Origin = Annotated[
    str, StringConstraints(max_length=300, pattern=r"^[a-zA-Z][a-zA-Z0-9+.-]*://[\w.:\[\]-]+/?$")
]
ExperimentPattern = Annotated[
    str, StringConstraints(max_length=limits.MAX_NAME_LENGTH, pattern=r"^[A-Za-z0-9_.:*?!\[\]-]+$")
]


class NewKey(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        json_schema_extra={"examples": [{"role": "browser", "name": "shop"}]},
    )

    role: Role
    name: str = Field("", max_length=100, pattern=r"^[^\x00-\x1f]*$")
    origins: list[Origin] = Field([], max_length=100)
    """The sites that may use a browser key, such as `https://shop.example`. Empty means any."""
    experiments: Annotated[list[ExperimentPattern], Field(min_length=1, max_length=100)] | None = Field(
        None, validate_default=True
    )
    """Glob patterns for the ids of the experiments that an editor may create and change. Default: all."""
    expires_at: ScheduledTime | None = None
    """The time from which the key is refused, and its console sessions end."""

    @field_validator("experiments")
    @classmethod
    def _check_role_takes_patterns(cls, patterns: list[str] | None, info: ValidationInfo) -> list[str] | None:
        role = info.data.get("role", "editor")
        if patterns and role != "editor":
            raise ValueError(f"only an editor key can be limited to experiments, and the role is {role}")
        return (patterns or ["*"]) if role == "editor" else None

    @field_validator("origins")
    @classmethod
    def _normalize_origins(cls, origins: list[str]) -> list[str]:
        """Return the origins as browsers send them: in lower case and Punycode, with no default port."""
        normalized = []
        for origin in origins:
            try:
                origin = str(AnyUrl(origin))  # Pydantic follows the WHATWG URL standard, as browsers do.
            except ValueError:
                if not issubclass(cls, Key):  # A stored key must keep working from its other origins.
                    raise ValueError(f"{origin!r} has an invalid host or port") from None
            normalized.append(origin.lower().removesuffix("/"))
        return normalized


class Key(NewKey):
    model_config = ConfigDict(json_schema_extra=None)

    origins: list[str] = []
    experiments: list[str] | None = Field(None, validate_default=True)
    id: str
    created_at: datetime | None = None

    @property
    def actor(self) -> str:
        """The name under which the change log records this key."""
        return f"{self.name or self.role} ({self.id})"

    def has_expired(self, now: datetime) -> bool:
        return self.expires_at is not None and self.expires_at <= now

    def can_change(self, experiment_id: str) -> bool:
        """Return whether the role and patterns cover this id. `domain.permissions` has the full rules."""
        patterns = self.experiments or ()
        return self.role == "admin" or any(fnmatchcase(experiment_id, pattern) for pattern in patterns)


class IssuedKey(Key):
    key: str
    """The secret. It is returned only when the key is created."""


def generate_key(new_key: NewKey, now: datetime) -> IssuedKey:
    if new_key.expires_at and new_key.expires_at <= now:
        message = f"{format_time(new_key.expires_at)} is in the past; the time now is {format_time(now)}"
        raise InvalidInputError(message, field="expires_at")
    secret = f"bd_{new_key.role}_{secrets.token_hex(24)}"
    return IssuedKey(**new_key.model_dump(), id=secrets.token_hex(6), created_at=now, key=secret)


def hash_secret(secret: bytes) -> str:
    """Return the digest that is stored for a key. A secret has 192 random bits, so a fast hash is enough."""
    return hashlib.sha256(secret).hexdigest()
