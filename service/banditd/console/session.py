"""Session cookies and protection against cross-site request forgery (CSRF).

The cookie holds the key's id, followed by the session id and the key's secret, both encrypted under the
key's stored digest. Any worker can therefore verify it, the cookie alone does not reveal the secret, and the
database alone is not enough to forge a cookie. The database stores only the ids of signed-out sessions.

After single sign-on, the cookie holds the person and their groups instead, encrypted under the client secret
and the installation id. The role is derived on each request, so it follows `BANDITD_OIDC_ROLES`.
"""

import hmac
import json
import secrets
from base64 import urlsafe_b64encode
from dataclasses import dataclass

from cryptography.fernet import Fernet, InvalidToken
from starlette.requests import Request
from starlette.responses import Response

from banditd.domain.keys import Key, hash_secret
from banditd.domain.sso import build_person_key
from banditd.engine.catalog.catalog import Catalog
from banditd.engine.engine import Engine
from banditd.errors import ForbiddenError
from banditd.runtime.clock import get_datetime, get_time

SESSION_LIFETIME_SECONDS = 7 * 86_400
SSO_SESSION_LIFETIME_SECONDS = 12 * 3_600
"""Also the time for which a person keeps a role after the provider has removed them from its group."""
_SSO_COOKIE_PREFIX = "sso"


@dataclass(frozen=True)
class Session:
    """A signed-in operator. Every form must send `csrf_token` back in its `token` field.

    After single sign-on, `key` describes the person and their role, and is stored nowhere.
    """

    id: str
    key: Key
    csrf_token: str


def is_https(request: Request) -> bool:
    """Return whether the browser uses HTTPS, even if a proxy that is not trusted terminates it.

    A false header affects only its sender's own cookie and page.
    """
    return (
        request.url.scheme == "https"
        or request.headers.get("x-forwarded-proto", "").startswith("https")
        or request.headers.get("origin", "").startswith("https://")
    )


def set_session_cookie(request: Request, response: Response, key: Key, secret: bytes) -> None:
    """Start a new session for `key`, whose plaintext is `secret`."""
    session_id = secrets.token_hex(16).encode()
    cipher = _build_cipher(hash_secret(secret))
    ciphertext = cipher.encrypt_at_time(b"%s.%s" % (session_id, secret), int(get_time()))
    value = f"{key.id}.{ciphertext.decode()}"
    set_cookie(request, response, get_cookie_name(request), value, SESSION_LIFETIME_SECONDS)


def set_sso_session_cookie(
    request: Request, response: Response, engine: Engine, name: str, person_id: str, groups: list[str]
) -> None:
    """Start a new session for a person whom the identity provider has authenticated."""
    plaintext = json.dumps([secrets.token_hex(16), name, person_id, groups], ensure_ascii=False).encode()
    ciphertext = build_sso_cipher(engine, "session").encrypt_at_time(plaintext, int(get_time()))
    value = f"{_SSO_COOKIE_PREFIX}.{ciphertext.decode()}"
    set_cookie(request, response, get_cookie_name(request), value, SSO_SESSION_LIFETIME_SECONDS)


def set_cookie(request: Request, response: Response, name: str, value: str, lifetime_seconds: int) -> None:
    response.set_cookie(
        name,
        value,
        lifetime_seconds,
        path="/console",
        httponly=True,
        samesite="lax",
        secure=is_https(request),
    )


def delete_session_cookie(request: Request, response: Response) -> None:
    response.delete_cookie(get_cookie_name(request), path="/console", httponly=True)


async def load_session(request: Request, engine: Engine) -> Session | None:
    """Return the cookie's session, or None if it is absent, invalid, expired, signed out or revoked."""
    key_id, _, ciphertext = request.cookies.get(get_cookie_name(request), "").partition(".")
    if not ciphertext:
        return None
    if key_id == _SSO_COOKIE_PREFIX:
        session = await _load_sso_session(ciphertext, engine)
    else:
        session = await _load_key_session(key_id, ciphertext, engine.catalog)
    return None if session is None or engine.session_admin.is_signed_out(session.id) else session


async def _load_sso_session(ciphertext: str, engine: Engine) -> Session | None:
    if not engine.config.oidc_issuer:
        return None
    await engine.catalog.try_refresh()
    try:
        plaintext = build_sso_cipher(engine, "session").decrypt_at_time(
            ciphertext.encode(), SSO_SESSION_LIFETIME_SECONDS, int(get_time())
        )
    except InvalidToken:
        return None
    session_id, name, person_id, groups = json.loads(plaintext)
    key = build_person_key(name, person_id, groups, engine.config.oidc_role_mapping)
    return Session(session_id, key, _derive_sso_secret(engine, f"form {person_id}").hex()) if key else None


async def _load_key_session(key_id: str, ciphertext: str, catalog: Catalog) -> Session | None:
    # Another worker may just have saved a form, ended the session, or created or revoked its key.
    is_key_known = catalog.is_loaded and _find_key_digest(key_id, catalog) is not None
    await (catalog.try_refresh() if is_key_known else catalog.refresh_with_timeout())
    if not catalog.is_loaded or (key_digest := _find_key_digest(key_id, catalog)) is None:
        return None
    try:
        plaintext = _build_cipher(key_digest).decrypt_at_time(
            ciphertext.encode(), SESSION_LIFETIME_SECONDS, int(get_time())
        )
    except InvalidToken:
        return None
    session_id, _, secret = plaintext.partition(b".")
    key = catalog.keys[key_digest]
    if key.role == "browser" or not hmac.compare_digest(hash_secret(secret), key_digest):
        return None
    if key.has_expired(get_datetime()):
        return None
    return Session(session_id.decode(), key, hmac.digest(secret, b"console form", "sha256").hex())


def verify_origin(request: Request) -> None:
    """Raise `ForbiddenError` if a browser sent the request from another origin.

    The cookie's SameSite attribute is not enough, because it treats other ports and subdomains as the same
    site. A request with neither Sec-Fetch-Site nor Origin is accepted.
    """
    if fetch_site := request.headers.get("sec-fetch-site"):
        is_same_origin = fetch_site in ("same-origin", "none")
    elif origin := request.headers.get("origin"):
        is_same_origin = origin.partition("://")[2] == request.headers.get("host")
    else:
        return
    if not is_same_origin:
        raise ForbiddenError("this form was sent from another site, so nothing was changed")


def verify_csrf_token(session: Session, token: str) -> None:
    if not hmac.compare_digest(session.csrf_token.encode(), token.encode()):
        raise ForbiddenError(
            "this form was opened by another key or person, so nothing was changed; open it again"
        )


def _find_key_digest(key_id: str, catalog: Catalog) -> str | None:
    return next((key_digest for key_digest, key in catalog.keys.items() if key.id == key_id), None)


def _build_cipher(key_digest: str) -> Fernet:
    return Fernet(urlsafe_b64encode(hmac.digest(key_digest.encode(), b"console cookie", "sha256")))


def build_sso_cipher(engine: Engine, purpose: str) -> Fernet:
    return Fernet(urlsafe_b64encode(_derive_sso_secret(engine, purpose)))


def _derive_sso_secret(engine: Engine, purpose: str) -> bytes:
    config = engine.config
    assert config.oidc_client_secret
    message = json.dumps([purpose, config.oidc_issuer, engine.catalog.version.installation_id])
    return hmac.digest(config.oidc_client_secret.get_secret_value().encode(), message.encode(), "sha256")


def get_cookie_name(request: Request) -> str:
    """Return a name that includes the port: otherwise two services on one host would share one cookie."""
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"banditd_{port}" if port.isascii() and port.isdigit() else "banditd"
