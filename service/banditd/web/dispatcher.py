"""The ASGI entry point: match the route, authenticate, read the body, call the handler and record metrics.

Fast-path endpoints are called directly, because FastAPI's routing and dependency resolution would take longer
than the endpoints themselves. All other requests are forwarded to FastAPI.
"""

import asyncio
from collections.abc import Sequence
from functools import lru_cache
from time import perf_counter
from typing import Protocol

from pydantic import ValidationError
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from banditd import limits
from banditd.engine.decisions.choice import CallerConnection
from banditd.errors import BanditdError, NotFoundError, UnavailableError
from banditd.runtime.faults import record_fault
from banditd.runtime.periodic import run_periodically
from banditd.web.auth import Authenticator
from banditd.web.cors import PREFLIGHT_RESPONSE, add_cors_headers
from banditd.web.request_body import (
    RequestBodyReader,
    check_body_size,
    check_body_structure,
    convert_validation_error,
)
from banditd.web.request_metrics import RequestMetrics
from banditd.web.responses import build_internal_error_response
from banditd.web.routing import CONTEXT_SCOPE_KEY, RequestContext, RouteSpec, handle_error_as_problem

CONNECTION_SCOPE_KEY = "banditd.connection"
"""The scope entry in which a server may provide a `DirectConnection`."""
MAX_IN_FLIGHT_REQUESTS = 4_096
"""Above this count a worker sheds load, which bounds its memory."""
SMALL_BODY_BYTES = 2_048
"""Up to this size any body is cheap to validate, so the fast path skips `check_body_structure`."""
MAX_CACHED_PATH_LENGTH = 255

_BODY_LIMITS = limits.MAX_BODY_BYTES, limits.MAX_JSON_VALUES
_BROWSER_BODY_LIMITS = limits.MAX_PUBLIC_BODY_BYTES, limits.MAX_PUBLIC_JSON_VALUES
_UNMATCHED_ROUTE = RouteSpec("", "other", (), handle_error_as_problem)
"""Console pages, docs and unknown paths. They need no API key, and share one metric label."""


class DirectConnection(CallerConnection, Protocol):
    """An optional server extension that avoids the cost of ASGI messages for a typical request."""

    def take_buffered_body(self) -> bytes | None:
        """Return the request body and clear the buffer, or return None if the body is incomplete."""

    def try_write_response(self, status: int, headers: list[tuple[bytes, bytes]], body: bytes) -> bool:
        """Write a complete response, or return False if it must be sent through ASGI."""


class RequestDispatcher:
    """An ASGI application. The lifespan state of `app` must contain `engine` and `authenticator`."""

    def __init__(self, app: ASGIApp, routes: Sequence[RouteSpec], metrics: RequestMetrics) -> None:
        self._app = app
        self._metrics = metrics
        self._routes = [(compile_path(route.path)[0], route) for route in routes]
        self._match_route_cached = lru_cache(maxsize=4096)(self._match_route)
        self._in_flight_count = 0
        self._body_reader = RequestBodyReader()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._run_lifespan(scope, receive, send)
            return
        if scope["type"] != "http":
            await send({"type": "websocket.close"})  # Rejects the handshake: there are no WebSocket routes.
            return
        start_time = perf_counter()
        method, path = scope["method"], scope["path"]
        match_route = self._match_route_cached if len(path) <= MAX_CACHED_PATH_LENGTH else self._match_route
        route, path_parameters = match_route(method, path)
        headers = dict(scope["headers"])
        origin = headers.get(b"origin")
        key = None
        # Removing the entry breaks the reference cycle between the scope and the connection.
        connection: DirectConnection | None = scope.pop(CONNECTION_SCOPE_KEY, None)
        self._in_flight_count += 1
        try:
            if self._in_flight_count > MAX_IN_FLIGHT_REQUESTS:
                self._shed_load()
            if method == "OPTIONS" and "browser" in self._match_route("POST", path)[0].roles:
                await PREFLIGHT_RESPONSE(scope, receive, send)
                return
            if route.roles:
                authenticator: Authenticator = scope["state"]["authenticator"]
                key = await authenticator.authenticate_request(scope, headers)
                authenticator.authorize_request(key, route, path_parameters, scope, headers)
            context = (
                RequestContext(scope["state"]["engine"], key, headers, scope, connection) if key else None
            )
            max_bytes, max_values = _BROWSER_BODY_LIMITS if key and key.role == "browser" else _BODY_LIMITS
            body = connection.take_buffered_body() if connection else None
            if body is None:
                body = await self._body_reader.read_body(receive, headers, max_bytes, start_time)
            check_body_size(len(body), max_bytes)
            if not (context and route.endpoint and route.body_model):
                fastapi_scope = _build_fastapi_scope(scope, context, body)
                status = await self._forward_request(route, fastapi_scope, receive, send, body)
                self._metrics.record_request(route.path, status, perf_counter() - start_time)
                return
            if len(body) > SMALL_BODY_BYTES:
                check_body_structure(body, max_values)
            # Only this validation is the client's fault. A `ValidationError` from the endpoint is a 500.
            try:
                request = route.body_model.__pydantic_validator__.validate_json(body or b"{}")
            except ValidationError as error:
                refusal = convert_validation_error(error)
                if route.on_invalid_body:
                    route.on_invalid_body(context, path_parameters, body, str(refusal))
                raise refusal from None
            response = await route.endpoint(context, *path_parameters, request)
        except BanditdError as error:
            response = route.error_handler(error, path_parameters)
        except Exception:
            record_fault("internal", "a request failed", route=route.path, exc_info=True)
            response = build_internal_error_response()
        finally:
            self._in_flight_count -= 1
        if origin and "browser" in route.roles:
            add_cors_headers(response, key, origin)
        status = response.status_code
        if not (connection and connection.try_write_response(status, response.raw_headers, response.body)):
            await response(scope, receive, send)
        self._metrics.record_request(route.path, status, perf_counter() - start_time)

    async def _run_lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        timeout_task = asyncio.create_task(run_periodically(self._body_reader.cancel_timed_out_reads, 1))
        try:
            await self._app(scope, receive, send)
        finally:
            timeout_task.cancel()

    def _shed_load(self) -> None:
        """Cancel the slowest upload to admit the current request. If there is none, reject the request."""
        if not self._body_reader.cancel_oldest_read():
            record_fault("overload", "too many open requests")
            raise UnavailableError("this worker is overloaded; retry shortly")

    def _match_route(self, method: str, path: str) -> tuple[RouteSpec, tuple[str, ...]]:
        """Return the route and the values of its path parameters."""
        if method == "HEAD":  # FastAPI serves HEAD with the GET endpoint, so it needs the same roles.
            method = "GET"
        for pattern, route in self._routes:
            if route.method == method and (match := pattern.match(path)):
                return route, match.groups()
        return _UNMATCHED_ROUTE, ()

    async def _forward_request(
        self, route: RouteSpec, scope: Scope, receive: Receive, send: Send, body: bytes
    ) -> int:
        """Pass a request whose `body` is already read to FastAPI, and return the response status."""
        pending_messages = [{"type": "http.request", "body": body}]
        status = 500

        async def receive_message() -> Message:
            return pending_messages.pop() if pending_messages else await receive()

        async def send_message(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive_message, send_message)
        except Exception:  # FastAPI re-raises after it has sent a 500, or after the response has started.
            record_fault("internal", "a request failed", route=route.path, exc_info=True)
        return status


def _build_fastapi_scope(scope: Scope, context: RequestContext | None, body: bytes) -> Scope:
    """Check the path and body of a request that is not on the fast path, and return its scope for FastAPI."""
    # `$` in a route's pattern also matches before a trailing newline, so "button\n" would match as "button".
    if "\x00" in scope["path"] or "\n" in scope["path"]:
        raise NotFoundError("the path must not contain a NUL character or a line break")
    if context is None:
        return scope
    # As on the fast path, the body is parsed as strict JSON regardless of its declared content type.
    check_body_structure(body)
    headers = [header for header in scope["headers"] if header[0] != b"content-type"]
    headers.append((b"content-type", b"application/json"))
    return {**scope, CONTEXT_SCOPE_KEY: context, "headers": headers}
