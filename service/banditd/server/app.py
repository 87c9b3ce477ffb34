"""The ASGI application: the routers, the lifespan and the dispatcher."""

import asyncio
import gc
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from email.utils import formatdate
from importlib.metadata import version

import uvicorn.server
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi_swagger import patch_fastapi
from starlette.exceptions import HTTPException

from banditd import console
from banditd.api import (
    browser_sdk,
    decisions,
    experiments,
    exports,
    health,
    imports,
    keys,
    lifecycle,
    links,
    metrics,
    notifications,
    participation,
    payments,
    results,
    rewards,
    units,
)
from banditd.api.openapi import DESCRIPTION, install_schema_generator
from banditd.config import Config, read_config
from banditd.engine.engine import Engine
from banditd.errors import BanditdError
from banditd.integrations import ofrep, segment, shopify, stripe
from banditd.logging_config import configure_logging
from banditd.runtime.clock import get_time
from banditd.runtime.periodic import run_periodically
from banditd.server.supervisor import exit_when_parent_exits
from banditd.web.auth import Authenticator
from banditd.web.dispatcher import RequestDispatcher
from banditd.web.request_metrics import RequestMetrics
from banditd.web.responses import handle_exception

METRICS_FLUSH_INTERVAL_SECONDS = 0.25

ROUTERS = [
    decisions.router,
    imports.router,
    browser_sdk.router,
    rewards.router,
    experiments.router,
    lifecycle.router,
    results.router,
    participation.router,
    exports.router,
    payments.router,
    notifications.router,
    keys.router,
    links.router,
    units.router,
    metrics.router,
    health.router,
    ofrep.router,
    segment.router,
    stripe.router,
    shopify.router,
    console.router,
]


def create_app(
    config: Config | None = None, on_started: Callable[[], None] | None = None
) -> RequestDispatcher:
    """Return the application, for any ASGI server that supports lifespan state.

    `config` defaults to the environment's. The database must already be migrated. `on_started` is called
    after the engine has started and before the first request.
    """
    config = config or read_config()
    routes = [route for router in ROUTERS for route in router.route_specs]
    request_metrics = RequestMetrics(route.path for route in routes if route.endpoint)

    @asynccontextmanager
    async def run_lifespan(_: FastAPI) -> AsyncIterator[dict[str, object]]:
        engine = Engine(config)
        async with engine.run_jobs():
            flush_task = asyncio.create_task(
                run_periodically(request_metrics.flush_buffer, METRICS_FLUSH_INTERVAL_SECONDS)
            )
            if on_started:
                on_started()
            try:
                yield {"engine": engine, "authenticator": Authenticator(engine.catalog, config.public_rate)}
            finally:
                flush_task.cancel()

    app = FastAPI(
        title="banditd",
        version=version("banditd"),
        description=DESCRIPTION,
        lifespan=run_lifespan,
        docs_url=None,
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
        redirect_slashes=False,
    )
    patch_fastapi(app, redirect_from_root_to_docs=False, swagger_ui_parameters={"validatorUrl": None})
    for error_type in (BanditdError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(error_type, handle_exception)
    for router in ROUTERS:
        app.include_router(router.api_router)
    install_schema_generator(app)
    return RequestDispatcher(app, routes, request_metrics)


def create_worker_app() -> RequestDispatcher:
    """Apply the process-wide settings of a `banditd serve` worker, and return its application."""
    configure_logging()
    exit_when_parent_exits()
    # The Python client dates a retried reward by the Date header, so it must show the shared clock.
    uvicorn.server.formatdate = lambda *_, **options: formatdate(get_time(), **options)  # type: ignore[attr-defined]
    return create_app(on_started=_tune_garbage_collector)


def _tune_garbage_collector() -> None:
    """Collect rarely: start-up objects live until exit, and requests create no reference cycles."""
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)
