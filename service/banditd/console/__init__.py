"""The operator console: server-rendered pages under /console."""

from starlette.responses import Response

from banditd.console.assets import serve_asset

# Importing a page module registers its routes.
from banditd.console.pages import (  # noqa: F401
    changes,
    experiment_list,
    guardrails,
    keys,
    lifecycle,
    notifications,
    participation,
    payments,
    planning,
    results,
    runs,
    settings,
    sign_in,
    sso,
)
from banditd.console.routing import PageRequest, redirect_to, register_page, router
from banditd.errors import NotFoundError

__all__ = ["router"]

router.api_router.add_api_route("/console/assets/{version}/{name}", serve_asset, include_in_schema=False)


@register_page("GET", "/", "public")
@register_page("GET", "/console/", "public")
@register_page("GET", "/console/experiments", "public")
async def redirect_to_experiment_list(page: PageRequest) -> Response:
    return redirect_to("/console")


# This route matches every path, so it must be registered last.
@register_page("GET", "/console/{unmatched_path:path}", "signed_in")
async def reject_unknown_path(page: PageRequest) -> Response:
    raise NotFoundError("the console has no such page")
