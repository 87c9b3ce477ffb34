"""Listing, creating and revoking API keys."""

from starlette.responses import Response

from banditd.console.form import Form
from banditd.console.routing import PageRequest, redirect_to, register_page
from banditd.console.snippets import render_script_tag
from banditd.domain.keys import IssuedKey, NewKey
from banditd.errors import NotFoundError
from banditd.runtime.clock import get_datetime


@register_page("GET", "/console/keys", "admin")
async def show_keys(page: PageRequest) -> Response:
    return await _render_keys(page, None)


@register_page("POST", "/console/keys", "admin")
async def create_key(page: PageRequest) -> Response:
    """Create a key and render it in this response, without a redirect: its secret is not stored."""
    form = page.form
    issued_key = None
    fields = {
        "role": form["role"],
        "name": form["name"],
        "origins": form.parse_list("origins") if form["role"] == "browser" else [],
        "experiments": (form.parse_list("experiments") or None) if form["role"] == "editor" else None,
        "expires_at": f"{form['expires_at']}T00:00Z" if form["expires_at"] else None,
    }
    with form.capture_errors():
        new_key = NewKey.model_validate(fields)
        if not form.errors:
            issued_key = await page.engine.key_admin.create_key(page.actor, new_key)
            page.form = Form()
    return await _render_keys(page, issued_key)


@register_page("GET", "/console/keys/{key_id}/revoke", "admin")
async def show_revoke_form(page: PageRequest) -> Response:
    for key in page.engine.catalog.list_issued_keys():
        if key.id == page.request.path_params["key_id"]:
            return await page.render_page("revoke.html", key=key)
    raise NotFoundError("there is no such key; it may have been revoked already")


@register_page("POST", "/console/keys/{key_id}/revoke", "admin")
async def revoke_key(page: PageRequest) -> Response:
    await page.engine.key_admin.revoke_key(page.actor, page.request.path_params["key_id"])
    return redirect_to("/console/keys", done="revoke_key")


async def _render_keys(page: PageRequest, issued_key: IssuedKey | None) -> Response:
    catalog = page.engine.catalog
    await catalog.try_refresh()
    page.form.set_defaults({"role": page.get_query_text("role") or "reader", "name": ""})
    script_tag = None
    if issued_key and issued_key.role == "browser":
        script_tag = render_script_tag(page.origin, issued_key.key)
    return await page.render_page(
        "keys.html",
        keys=catalog.list_issued_keys(),
        issued_key=issued_key,
        script_tag=script_tag,
        now=get_datetime(),
    )
