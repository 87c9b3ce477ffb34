"""Route declarations, shared by the dispatcher (authorization, fast path) and FastAPI (everything else)."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Request
from pydantic import BaseModel
from starlette.types import Scope

from banditd.domain.keys import Key, Role
from banditd.engine.decisions.choice import CallerConnection
from banditd.engine.engine import Engine
from banditd.errors import BanditdError
from banditd.web.responses import JsonBytesResponse, build_error_response

type ErrorHandler = Callable[[BanditdError, tuple[str, ...]], JsonBytesResponse]
"""Receives the error and the path parameters."""
type InvalidBodyObserver = Callable[[RequestContext, tuple[str, ...], bytes, str], None]
"""Receives the context, the path parameters, the body that failed validation, and the error message."""

CONTEXT_SCOPE_KEY = "banditd.context"

ADMINS: tuple[Role, ...] = ("admin",)
EDITORS: tuple[Role, ...] = ("admin", "editor")
"""For routes that change an experiment. An editor's patterns must cover the path's `{experiment_id}`."""
SERVERS: tuple[Role, ...] = ("admin", "server")
READERS: tuple[Role, ...] = ("admin", "editor", "server", "reader")
CHOOSERS: tuple[Role, ...] = ("admin", "server", "browser")


@dataclass(slots=True)
class RequestContext:
    """What an endpoint receives about an authenticated request."""

    engine: Engine
    key: Key
    headers: dict[bytes, bytes]
    scope: Scope
    connection: CallerConnection | None = None
    """None under a server that does not provide it."""

    @property
    def user_agent(self) -> str | None:
        """The `User-Agent` header for a browser key. None for other keys, whose caller is a back end."""
        return self.headers.get(b"user-agent", b"").decode("latin-1") if self.key.role == "browser" else None


async def _get_context(request: Request) -> RequestContext:
    context: RequestContext = request.scope[CONTEXT_SCOPE_KEY]
    return context


async def _get_engine(request: Request) -> Engine:
    engine: Engine = request.state.engine
    return engine


ContextDependency = Annotated[RequestContext, Depends(_get_context)]
EngineDependency = Annotated[Engine, Depends(_get_engine)]
"""For routes that require no key, and so have no `RequestContext`."""
ExperimentId = Annotated[str, Path(examples=["button"])]


@dataclass(frozen=True, slots=True)
class RouteSpec:
    """The dispatcher's description of a route."""

    method: str
    path: str
    roles: tuple[Role, ...]
    """The roles that may call the route. Empty if it requires no key."""
    error_handler: ErrorHandler
    endpoint: Callable[..., Awaitable[JsonBytesResponse]] | None = None
    """Set only for a fast-path route, as is `body_model`."""
    body_model: type[BaseModel] | None = None
    on_invalid_body: InvalidBodyObserver | None = None


def handle_error_as_problem(error: BanditdError, _path_parameters: tuple[str, ...]) -> JsonBytesResponse:
    return build_error_response(error)


class Router:
    """Routes that share an OpenAPI `tag`. `error_handler` formats the errors that the dispatcher catches."""

    def __init__(self, tag: str, error_handler: ErrorHandler = handle_error_as_problem) -> None:
        self.api_router = APIRouter(tags=[tag], generate_unique_id_function=lambda route: route.name)
        self.route_specs: list[RouteSpec] = []
        self._error_handler = error_handler

    def route[Endpoint: Callable[..., Awaitable[Any]]](
        self,
        method: str,
        path: str,
        roles: tuple[Role, ...],
        *,
        fast_path: bool = False,
        on_invalid_body: InvalidBodyObserver | None = None,
        **options: Any,
    ) -> Callable[[Endpoint], Endpoint]:
        """Return a decorator that registers an endpoint. `options` go to FastAPI's `add_api_route`.

        The OpenAPI operation id is the `name` option, or else the function's name. With `fast_path`, the
        dispatcher bypasses FastAPI and calls `endpoint(context, *path_parameters, body)`, which must return
        a `JsonBytesResponse`.
        """

        def register_endpoint(endpoint: Endpoint) -> Endpoint:
            schemes = ("bearer", "header", "query") if "browser" in roles else ("bearer", "header")
            security: list[dict[str, list[str]]] = [{scheme: []} for scheme in schemes if roles]
            extra = {"security": security, "x-roles": list(roles), **options.pop("openapi_extra", {})}
            self.api_router.add_api_route(path, endpoint, methods=[method], openapi_extra=extra, **options)
            if fast_path:
                body_model = inspect.signature(endpoint).parameters["body"].annotation
                spec = RouteSpec(
                    method, path, roles, self._error_handler, endpoint, body_model, on_invalid_body
                )
            else:
                spec = RouteSpec(method, path, roles, self._error_handler)
            self.route_specs.append(spec)
            return endpoint

        return register_endpoint
