"""Single sign-on: the mapping from a person's groups at the identity provider to a role."""

import json
import re
from collections.abc import Collection, Mapping

from pydantic import ValidationError

from banditd import limits
from banditd.domain.keys import Key, NewKey, Role

_ROLES_BY_PRECEDENCE: tuple[Role, ...] = ("admin", "editor", "reader")
_FORMAT_ADVICE = "write GROUP=ROLE, separated by commas, as in ops=admin,shop=editor:checkout.*,staff=reader"

type RoleMapping = list[tuple[str, NewKey]]
"""Pairs of a group's name, and the role and experiment patterns that it grants."""


def parse_role_mapping(text: str) -> RoleMapping:
    """Parse `GROUP=ROLE,…`, or a JSON object for group names that contain commas. Raises `ValueError`."""
    if text.lstrip().startswith("{"):
        entries = list(json.loads(text).items())
    else:
        entries = [entry.rpartition("=")[::2] for entry in re.split(r"[,\n]", text) if entry.strip()]
    if not entries:
        raise ValueError(f"it lists no group; {_FORMAT_ADVICE}")
    return [(group.strip(), _parse_grant(group.strip(), str(grant))) for group, grant in entries]


def _parse_grant(group: str, text: str) -> NewKey:
    """Parse `ROLE` or `editor:PATTERN PATTERN…`."""
    role, separator, patterns = text.partition(":")
    role = role.strip().lower()
    if not group:
        raise ValueError(f"{text.strip()!r} has no group; {_FORMAT_ADVICE}")
    if role not in _ROLES_BY_PRECEDENCE:
        raise ValueError(f"the role of {group!r} must be admin, editor or reader, got {role!r}")
    try:
        return NewKey.model_validate({"role": role, "experiments": patterns.split() if separator else None})
    except ValidationError:
        raise ValueError(
            f"{group!r} has {text.strip()!r}; only editor takes patterns, as in editor:checkout.* cart.*"
        ) from None


def list_groups(claims: Mapping[str, object], claim_name: str) -> list[str]:
    """Return the text values of the claim `claim_name`. An e-mail address counts only if it is verified."""
    if claim_name == "email" and claims.get("email_verified") is not True:
        return []
    value = claims.get(claim_name)
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]


def describe_person(claims: Mapping[str, object]) -> tuple[str, str]:
    """Return a person's name, and their e-mail address or, if that is absent or unverified, their `sub`."""
    email = claims.get("email") if claims.get("email_verified") is not False else None
    name = claims.get("name") or claims.get("preferred_username") or email or claims["sub"]
    return _sanitize_text(name)[: limits.MAX_NAME_LENGTH], _sanitize_text(email or claims["sub"])


def _sanitize_text(value: object) -> str:
    return re.sub(r"[\x00-\x1f\x7f\ud800-\udfff]", " ", str(value))[: limits.MAX_ID_LENGTH]


def build_person_key(name: str, person_id: str, groups: Collection[str], mapping: RoleMapping) -> Key | None:
    """Return an unstored key with the highest role that `groups` grant, or None if they grant none.

    An editor gets the patterns of all their groups.
    """
    for role in _ROLES_BY_PRECEDENCE:
        if grants := [grant for group, grant in mapping if group in groups and grant.role == role]:
            patterns = [pattern for grant in grants for pattern in grant.experiments or ()]
            return Key(id=person_id, name=name, role=role, experiments=patterns or None)
    return None
