"""What a browser key needs to link a visitor id: a token from the back end, and an id that it generated."""

import hmac
import re
from collections.abc import Iterable

from banditd import limits
from banditd.client.link_token import sign_link_token
from banditd.errors import ForbiddenError

_TOKEN_PATTERN = re.compile(r"([1-9][0-9]{0,14})\.[0-9a-f]{64}")
_GENERATED_ID_PATTERN = re.compile(r"[0-9a-f]{32}")
_GENERATED_ID_SUFFIX = "ba4d17d0"
"""The browser client's ids end with this, except those of version 0.1."""


def check_link_token(token: str | None, unit_id: str | int, key_digests: Iterable[str], now: float) -> None:
    """Raise `ForbiddenError` unless a key with one of `key_digests` signed `token` for `unit_id`."""
    if not (token and (match := _TOKEN_PATTERN.fullmatch(token))):
        raise ForbiddenError(
            "a browser key requires a link token, which your back end signs with its server key",
            field="token",
        )
    expires_at = int(match[1])
    if not any(
        hmac.compare_digest(token, sign_link_token(digest, unit_id, expires_at)) for digest in key_digests
    ):
        raise ForbiddenError("was not signed for this unit_id with a valid server key", field="token")
    if expires_at < now:
        raise ForbiddenError(f"expired {now - expires_at:.0f} seconds ago; sign a new one", field="token")
    if expires_at > now + limits.MAX_LINK_TOKEN_SECONDS + limits.MAX_CLOCK_SKEW_SECONDS:
        raise ForbiddenError(
            f"expires in {expires_at - now:.0f} seconds, and the limit is {limits.MAX_LINK_TOKEN_SECONDS}",
            field="token",
        )


def check_generated_alias(unit_id: str | int, alias: str | int) -> None:
    """Raise `ForbiddenError` if `alias` could be another account's id, and not the browser client's."""
    resembles_account = _GENERATED_ID_PATTERN.fullmatch(str(unit_id)) and not str(alias).endswith(
        _GENERATED_ID_SUFFIX
    )
    if resembles_account or not (isinstance(alias, str) and _GENERATED_ID_PATTERN.fullmatch(alias)):
        raise ForbiddenError(
            "a browser key may link only an id that the browser client generated; use a server key",
            field="alias",
        )
