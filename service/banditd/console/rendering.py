"""Template rendering, and the security headers of every page."""

import asyncio
import gzip
from collections.abc import Mapping

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.requests import Request
from starlette.responses import Response

from banditd.console import assets
from banditd.console.formatting import FILTERS
from banditd.console.sections.policy import get_policy_options
from banditd.web.static_files import accepts_gzip

_EMPTY_STYLE_HASH = "'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"
"""Allows the empty style element that Plotly adds and then fills through the CSS object model."""

PAGE_HEADERS = {
    "content-security-policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' {_EMPTY_STYLE_HASH}; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "cache-control": "no-store",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}

_templates = Environment(
    loader=PackageLoader("banditd.console"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals |= {
    "get_asset_url": assets.get_asset_url,
    "find_map_style_ids": assets.find_map_style_ids,
    "get_policy_options": get_policy_options,
}
_templates.filters |= FILTERS


async def render_template(template: str, status_code: int, context: Mapping[str, object]) -> Response:
    """Render on a thread, so that a long page does not block the event loop that serves decisions."""
    html = await asyncio.to_thread(lambda: _templates.get_template(template).render(context))
    return Response(html, status_code, media_type="text/html")


async def build_json_response(request: Request, body: bytes) -> Response:
    """Return the encoded JSON `body`, compressed with gzip if the client accepts it."""
    if not accepts_gzip(request):
        return Response(body, media_type="application/json")
    compressed_body = await asyncio.to_thread(gzip.compress, body, 1)
    return Response(compressed_body, headers={"content-encoding": "gzip"}, media_type="application/json")
