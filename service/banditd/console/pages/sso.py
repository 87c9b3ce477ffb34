"""Signing in through an OpenID Connect provider."""

import asyncio
import importlib
import json
from contextlib import suppress

import structlog
from cryptography.fernet import InvalidToken
from starlette.responses import Response

from banditd.console.form import WHOLE_FORM
from banditd.console.pages.sign_in import redirect_after_sign_in, render_sign_in_form
from banditd.console.routing import PageRequest, redirect_to, register_page
from banditd.console.session import build_sso_cipher, get_cookie_name, set_cookie, set_sso_session_cookie
from banditd.domain.sso import describe_person, list_groups
from banditd.errors import BanditdError, ForbiddenError, NotFoundError
from banditd.web.auth import Authenticator
from banditd.web.rate_limit import get_client_address
from banditd.web.responses import get_status_code
lazy from banditd.console.oidc import create_authorization_url, fetch_claims

CALLBACK_PATH = "/console/sso/callback"
FLOW_LIFETIME_SECONDS = 3_600
MAX_NEXT_URL_LENGTH = 500
"""Keeps the flow's cookie under the 4,096 bytes that browsers accept."""

log = structlog.get_logger(__name__)


@register_page("GET", "/console/sso", "public")
async def start_sso(page: PageRequest) -> Response:
    next_url = page.get_query_text("next")
    flow = page.request.scope["session"] = {"next": next_url if len(next_url) <= MAX_NEXT_URL_LENGTH else ""}
    try:
        await _prepare_flow(page)
        url = await create_authorization_url(page.engine.config, page.request, page.origin + CALLBACK_PATH)
        ciphertext = build_sso_cipher(page.engine, "flow").encrypt(json.dumps(flow).encode()).decode()
    except BanditdError as error:
        return await _render_failure(page, error, next_url)
    response = redirect_to(url)
    set_cookie(page.request, response, _get_flow_cookie_name(page), ciphertext, FLOW_LIFETIME_SECONDS)
    return response


@register_page("GET", CALLBACK_PATH, "public")
async def complete_sso(page: PageRequest) -> Response:
    config = page.engine.config
    flow = page.request.scope["session"] = {"next": ""}
    try:
        await _prepare_flow(page)
        with suppress(InvalidToken):  # Authlib then reports that the state is unknown.
            ciphertext = page.request.cookies.get(_get_flow_cookie_name(page), "").encode()
            flow |= json.loads(build_sso_cipher(page.engine, "flow").decrypt(ciphertext))
        claims = await fetch_claims(config, page.request)
        name, person_id = describe_person(claims)
        groups = list_groups(claims, config.oidc_groups_claim)
        mapped_groups = sorted({group for group, _ in config.oidc_role_mapping}.intersection(groups))
        log.info("a person authenticated with single sign-on", person=person_id, groups=mapped_groups)
        if not mapped_groups:
            raise ForbiddenError(
                f"you signed in as {person_id}, but BANDITD_OIDC_ROLES gives no role to your groups"
                f" ({', '.join(groups)[:500] or f'the provider sent no {config.oidc_groups_claim!r} claim'})"
            )
    except BanditdError as error:
        return await _render_failure(page, error, flow["next"])
    response = redirect_after_sign_in(flow["next"])
    set_sso_session_cookie(page.request, response, page.engine, name, person_id, mapped_groups)
    response.delete_cookie(_get_flow_cookie_name(page), path="/console")
    return response


async def _prepare_flow(page: PageRequest) -> None:
    """Raise unless this client may cause a request to the provider, and import Authlib."""
    if not page.engine.config.oidc_issuer:
        raise NotFoundError("single sign-on is off, because BANDITD_OIDC_ISSUER is not set")
    authenticator: Authenticator = page.request.state.authenticator
    authenticator.charge_sso_request(get_client_address(page.request.scope))
    # On the event loop, the first import would delay the decisions of this worker.
    await asyncio.to_thread(importlib.import_module, "banditd.console.oidc")


async def _render_failure(page: PageRequest, error: BanditdError, next_url: str) -> Response:
    page.form.add_error(WHOLE_FORM, str(error), get_status_code(error))
    return await render_sign_in_form(page, next_url)


def _get_flow_cookie_name(page: PageRequest) -> str:
    return f"{get_cookie_name(page.request)}_sso"
