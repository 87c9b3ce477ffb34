"""Signing in with an API key, and signing out."""

from starlette.responses import Response

from banditd.console.routing import PageRequest, redirect_to, register_page
from banditd.console.session import (
    SESSION_LIFETIME_SECONDS,
    delete_session_cookie,
    load_session,
    set_session_cookie,
    verify_csrf_token,
)
from banditd.errors import BanditdError, ForbiddenError, InvalidInputError, UnavailableError
from banditd.runtime.clock import get_time
from banditd.web.auth import Authenticator
from banditd.web.rate_limit import get_client_address
from banditd.web.responses import get_status_code
from banditd.web.routing import READERS


async def render_sign_in_form(page: PageRequest, next_url: str) -> Response:
    return await page.render_page(
        "sign_in.html", next_url=next_url, has_sso=bool(page.engine.config.oidc_issuer)
    )


def redirect_after_sign_in(next_url: str) -> Response:
    """Redirect to `next_url` if it is a console path. Any other value would make this an open redirect."""
    return redirect_to(next_url if next_url.startswith(("/console/", "/console?")) else "/console")


@register_page("GET", "/console/sign-in", "public")
async def show_sign_in_form(page: PageRequest) -> Response:
    return await render_sign_in_form(page, page.get_query_text("next"))


@register_page("POST", "/console/sign-in", "public")
async def sign_in(page: PageRequest) -> Response:
    authenticator: Authenticator = page.request.state.authenticator
    secret, next_url = page.form["key"].encode(), page.form["next"]
    try:
        if not secret:
            raise InvalidInputError("paste a key")
        key = await authenticator.verify_secret(secret, get_client_address(page.request.scope))
        if key.role not in READERS:
            raise ForbiddenError("a browser key is public, so it cannot sign in; use another key")
    except BanditdError as error:
        page.form.add_error("key", str(error), get_status_code(error))
        return await render_sign_in_form(page, next_url)
    response = redirect_after_sign_in(next_url)
    set_session_cookie(page.request, response, key, secret)
    return response


@register_page("POST", "/console/sign-out", "public")
async def sign_out(page: PageRequest) -> Response:
    """Revoke the session and delete its cookie. A session that has already ended is no error."""
    try:
        if session := await load_session(page.request, page.engine):
            verify_csrf_token(session, page.form["token"])
            await page.engine.session_admin.sign_out(session.id, get_time() + SESSION_LIFETIME_SECONDS)
        response = redirect_to("/console/sign-in", done="signed-out")
    except UnavailableError:
        response = redirect_to("/console/sign-in", done="signed-out-here")
    delete_session_cookie(page.request, response)
    return response
