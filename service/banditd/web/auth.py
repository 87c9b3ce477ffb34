"""Authentication and authorization of API keys."""

from collections.abc import Iterator
from urllib.parse import parse_qs

from starlette.types import Scope

from banditd import limits
from banditd.domain.experiment import Experiment
from banditd.domain.keys import Key, hash_secret
from banditd.domain.permissions import check_can_change
from banditd.domain.schedule import format_time
from banditd.engine.catalog.catalog import Catalog
from banditd.errors import ForbiddenError, TooManyRequestsError, UnauthenticatedError
from banditd.runtime.clock import get_datetime
from banditd.web.cors import is_origin_allowed
from banditd.web.rate_limit import FixedWindowRateLimiter, PublicRateLimiter, get_client_address
from banditd.web.routing import EDITORS, RequestContext, RouteSpec


class Authenticator:
    """Check API keys. `public_rate` limits browser keys, in decisions per second per client address."""

    def __init__(self, catalog: Catalog, public_rate: int) -> None:
        self._catalog = catalog
        self.public_limiter = PublicRateLimiter(public_rate)
        self._failure_limiter = FixedWindowRateLimiter(limits.MAX_FAILED_SIGN_INS_PER_MINUTE, 60)
        self._sso_limiter = FixedWindowRateLimiter(limits.MAX_FAILED_SIGN_INS_PER_MINUTE, 60)

    async def authenticate_request(self, scope: Scope, headers: dict[bytes, bytes]) -> Key:
        """Return the key in `Authorization`, in `X-API-Key` or, for a browser key, in the query string."""
        scheme, _, secret = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer":
            secret = headers.get(b"x-api-key", b"")
        if secret:
            key = self._catalog.keys.get(hash_secret(secret))
            if key and key.expires_at is None:
                return key
            return await self.verify_secret(secret.strip(), get_client_address(scope))
        query_secrets = parse_qs(scope["query_string"].decode("latin-1")).get("key")
        if not query_secrets:
            raise UnauthenticatedError("send a key, as `Authorization: Bearer KEY` or `X-API-Key: KEY`")
        key = await self.verify_secret(query_secrets[0].encode(), get_client_address(scope))
        if key.role != "browser":
            raise UnauthenticatedError(
                "only a browser key is accepted in the URL, because URLs are logged; use a header"
            )
        return key

    async def verify_secret(self, secret: bytes, client_address: str) -> Key:
        """Return the key for `secret`, refreshing the catalog first if the key is not in it.

        The limit on failed attempts never applies to a key in the catalog. Otherwise one misconfigured
        client could block the rewards of all others that share its address.
        """
        secret_hash = hash_secret(secret)
        if secret_hash not in self._catalog.keys and secret_hash not in self._catalog.unreadable_keys:
            if self._failure_limiter.is_exhausted(client_address):
                raise TooManyRequestsError("too many wrong keys from this address; retry in a minute")
            await self._catalog.refresh_with_timeout()
        if key := self._catalog.find_key(secret_hash):
            if key.expires_at and key.has_expired(get_datetime()):
                raise UnauthenticatedError(f"this key expired at {format_time(key.expires_at)}")
            return key
        self._failure_limiter.record_request(client_address)
        raise UnauthenticatedError("this key is unknown, or was revoked")

    def authorize_request(
        self,
        key: Key,
        route: RouteSpec,
        path_parameters: tuple[str, ...],
        scope: Scope,
        headers: dict[bytes, bytes],
    ) -> None:
        """Raise unless the key's role, patterns, allowed origins and rate limit permit the request."""
        if key.role not in route.roles:
            raise ForbiddenError(f"this needs a key with the role {' or '.join(route.roles)}, not {key.role}")
        if key.role == "editor" and route.roles == EDITORS and path_parameters:
            check_can_change(key, path_parameters[0], iterate_definitions(self._catalog))
        if (origin := headers.get(b"origin")) and not is_origin_allowed(key, origin):
            raise ForbiddenError(f"this key may not be used from the origin {origin.decode('latin-1')[:300]}")
        if key.role == "browser":
            self.public_limiter.charge_request(get_client_address(scope), headers)

    def charge_sso_request(self, client_address: str) -> None:
        """Limit the requests to the identity provider that a client can cause before it has signed in."""
        if self._sso_limiter.is_exhausted(client_address):
            raise TooManyRequestsError("too many sign-ins from this address; retry in a minute")
        self._sso_limiter.record_request(client_address)


def charge_decisions(context: RequestContext, decision_count: int) -> None:
    """Count a browser key's request as `decision_count` decisions against the public rate limit."""
    if context.key.role == "browser" and decision_count > 1:
        authenticator: Authenticator = context.scope["state"]["authenticator"]
        authenticator.public_limiter.charge_batch(get_client_address(context.scope), decision_count)


def iterate_definitions(catalog: Catalog) -> Iterator[Experiment]:
    """Yield the current run of each readable experiment, for the checks in `domain.permissions`."""
    for experiment in catalog.experiments.values():
        yield experiment.definition
