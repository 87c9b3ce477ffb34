"""Routes for the browser client: a classic script, an ES module and its types.

`javascript/build.js` generates the files in `browser/` from the JavaScript package.
"""

from importlib.resources import files

from fastapi import Request, Response

from banditd.web.routing import Router
from banditd.web.static_files import StaticFile

router = Router("choose")

# A browser that has cached the script never waits for it again, even while the service is down.
_CACHE_CONTROL = "public, max-age=3600, stale-while-revalidate=2592000, stale-if-error=2592000"
_CROSS_ORIGIN_HEADERS = {"access-control-allow-origin": "*", "cross-origin-resource-policy": "cross-origin"}


def _add_file_route(file_name: str, media_type: str) -> None:
    file = StaticFile(files("banditd.api").joinpath("browser", file_name).read_bytes, media_type)

    @router.route("GET", f"/{file_name}", (), include_in_schema=False)
    async def get_file(request: Request) -> Response:
        return await file.build_response(request, _CACHE_CONTROL, _CROSS_ORIGIN_HEADERS)


_add_file_route("banditd.js", "text/javascript")
_add_file_route("banditd.mjs", "text/javascript")
_add_file_route("banditd.d.mts", "text/plain")
