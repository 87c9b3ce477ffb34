"""The authorization code flow of OpenID Connect, with PKCE. Authlib validates the state and the ID token."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx2
import structlog
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client import MismatchingStateError
from authlib.integrations.starlette_client import OAuth, StarletteOAuth2App
from starlette.requests import Request

from banditd.config import Config
from banditd.errors import UnauthenticatedError, UnavailableError

REQUEST_TIMEOUT_SECONDS = 5
_DEFAULT_SCOPES = "openid profile email"
_CAUSES_BY_ERROR_CODE = {
    "invalid_client": "the provider refuses BANDITD_OIDC_CLIENT_ID or BANDITD_OIDC_CLIENT_SECRET",
    "mismatching_issuer": "BANDITD_OIDC_ISSUER differs from the `issuer` in the provider's metadata",
}

log = structlog.get_logger(__name__)


async def create_authorization_url(config: Config, request: Request, redirect_uri: str) -> str:
    """Return the provider's sign-in URL, and store the flow's state in `request.session`."""
    with _translate_errors(config):
        client = await _discover_provider(config)
        # Some providers send groups only for the scope `groups`, and others refuse a scope that they lack.
        has_groups_scope = "groups" in client.server_metadata.get("scopes_supported", ())
        scope = config.oidc_scopes or _DEFAULT_SCOPES + " groups" * has_groups_scope
        scope = " ".join(dict.fromkeys(["openid", *scope.replace(",", " ").split()]))
        return (await client.authorize_redirect(request, redirect_uri, scope=scope)).headers["location"]


async def fetch_claims(config: Config, request: Request) -> dict[str, Any]:
    """Redeem the code of the callback `request`, and return the claims about the person who signed in."""
    with _translate_errors(config):
        client = await _discover_provider(config)
        # Authlib checks the state after `error`, so any link could put its own text on the sign-in page.
        if not await client.framework.get_state_data(request.session, request.query_params.get("state")):
            raise MismatchingStateError
        token = await client.authorize_access_token(request)
        claims = dict(token["userinfo"])
        # A provider may omit all claims but `sub` from the ID token (OpenID Connect Core, section 5.4).
        is_complete = claims.keys() >= {config.oidc_groups_claim, "name", "email"}
        if not is_complete and "userinfo_endpoint" in client.server_metadata:
            return dict(await client.userinfo(token=token)) | claims
        return claims


async def _discover_provider(config: Config) -> StarletteOAuth2App:
    """Read the provider's metadata. It is not cached, so that an outage is reported before the redirect."""
    assert config.oidc_issuer
    assert config.oidc_client_secret
    issuer = config.oidc_issuer.rstrip("/")
    client: StarletteOAuth2App = OAuth().register(
        "provider",
        client_id=config.oidc_client_id,
        client_secret=config.oidc_client_secret.get_secret_value(),
        server_metadata_url=f"{issuer}/.well-known/openid-configuration",
        client_kwargs={"code_challenge_method": "S256", "timeout": REQUEST_TIMEOUT_SECONDS},
    )
    await client.load_server_metadata()  # Raises unless the metadata names the same issuer.
    return client


@contextmanager
def _translate_errors(config: Config) -> Iterator[None]:
    try:
        yield
    except MismatchingStateError:
        message = "this sign-in has expired, was already used, or began in another browser; start again"
        raise UnauthenticatedError(message) from None
    except AuthlibBaseError as error:
        log.warning("single sign-on was refused", cause=str(error)[:300])
        cause = _CAUSES_BY_ERROR_CODE.get(error.error or "") or str(error)[:300]
        raise UnauthenticatedError(f"single sign-on failed: {cause}") from None
    except (httpx2.HTTPError, ValueError, TypeError, KeyError, RuntimeError) as error:
        cause = _describe_failure(error)
        log.warning("the identity provider is unavailable", cause=cause, error=repr(error)[:300])
        message = f"the identity provider at {config.oidc_issuer} {cause}. You can still sign in with a key"
        raise UnavailableError(message) from None


def _describe_failure(error: Exception) -> str:
    match error:
        case httpx2.TimeoutException():
            return f"did not respond within {REQUEST_TIMEOUT_SECONDS} seconds"
        case httpx2.HTTPStatusError():
            return f"returned status {error.response.status_code} for {error.request.url.path}"
        case httpx2.HTTPError():
            return f"is unreachable ({error})"
        case _:
            return "sent a response that does not follow OpenID Connect"
