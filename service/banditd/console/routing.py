"""Page registration: authorization, security headers, and the conversion of errors to error pages."""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from banditd.console.experiment_summary import ExperimentSummary
from banditd.console.form import Form
from banditd.console.related_experiments import RelatedExperiments
from banditd.console.rendering import PAGE_HEADERS, render_template
from banditd.console.session import Session, is_https, load_session, verify_csrf_token, verify_origin
from banditd.console.submissions import submit_once
from banditd.domain.experiment import Experiment
from banditd.domain.permissions import check_can_change, check_can_set
from banditd.domain.settings import Settings
from banditd.domain.stats import Stats
from banditd.engine.catalog.loaded_experiment import LoadedExperiment
from banditd.engine.engine import Engine
from banditd.errors import BanditdError, ConflictError, ForbiddenError, UnauthenticatedError
from banditd.runtime.faults import record_fault
from banditd.web.auth import iterate_definitions
from banditd.web.responses import get_status_code
from banditd.web.routing import EDITORS, Router

EXPERIMENT_PATH = "/console/experiments/{experiment_id}"
_MAX_INTEGER_DIGITS = 17
"""Keeps a query parameter within the database's 64-bit integers."""

router = Router("console")


@dataclass
class PageRequest:
    """The argument of a page handler. `form` is empty on a GET, and `session` is None on a public page."""

    request: Request
    engine: Engine
    form: Form
    session: Session | None = None

    @property
    def actor(self) -> str:
        """The name under which the change log records this operator."""
        assert self.session
        return self.session.key.actor

    @property
    def origin(self) -> str:
        scheme = "https" if is_https(self.request) else "http"
        return str(self.request.base_url.replace(scheme=scheme)).rstrip("/")

    def get_query_text(self, name: str) -> str:
        return self.request.query_params.get(name, "")

    def get_query_integer(self, name: str) -> int | None:
        """Return the query parameter as a non-negative integer, or None if it is absent or invalid."""
        text = self.get_query_text(name)
        return int(text) if text.isdecimal() and len(text) <= _MAX_INTEGER_DIGITS else None

    async def get_experiment(self) -> LoadedExperiment:
        """Return the experiment named in the path. Raise if the submitted form was for an earlier one."""
        experiment = await self.engine.catalog.get_experiment(self.request.path_params["experiment_id"])
        self.check_form_is_current(experiment.definition)
        return experiment

    def check_form_is_current(self, experiment: Experiment) -> None:
        if self.form["created_at"] not in ("", experiment.created_at.isoformat()):
            change = "replaced"
        elif self.form["run"] not in ("", str(experiment.run)):
            change = "restarted"
        else:
            return
        raise ConflictError(
            f"experiment {experiment.id!r} was {change} after you opened the page; nothing was changed"
        )

    async def get_run(self) -> LoadedExperiment:
        """Return the run that the query parameter `run` names, or else the current one."""
        experiment_id = self.request.path_params["experiment_id"]
        return await self.engine.catalog.get_run(experiment_id, self.get_query_integer("run"))

    async def get_summary(self, run: LoadedExperiment | None = None) -> ExperimentSummary:
        """Return `run`, or else the experiment named in the path, with its latest results."""
        loaded_experiment = run or await self.get_experiment()
        stats_json = await self.engine.queries.get_stats_json(loaded_experiment)
        return ExperimentSummary(loaded_experiment.definition, Stats.model_validate_json(stats_json))

    def check_can_set(self, settings: Settings, previous: Settings | None) -> None:
        assert self.session
        check_can_set(self.session.key, settings, previous, iterate_definitions(self.engine.catalog))

    def check_can_edit(self) -> None:
        """Raise unless the operator may change the path's experiment or, if it names none, create some."""
        assert self.session
        key = self.session.key
        if key.role not in EDITORS:
            raise ForbiddenError(f"this needs the role admin or editor, and yours is {key.role}")
        if experiment_id := self.request.path_params.get("experiment_id"):
            check_can_change(key, experiment_id, iterate_definitions(self.engine.catalog))

    def _can_edit(self) -> bool:
        with suppress(ForbiddenError):
            if self.session:
                self.check_can_edit()
                return True
        return False

    async def render_page(self, template: str, status_code: int | None = None, **context: object) -> Response:
        """Render `template` with `context` and the common variables. The status defaults to the form's."""
        common_context = {
            "session": self.session,
            "is_admin": self.session is not None and self.session.key.role == "admin",
            "can_edit": self._can_edit(),
            "nonce": secrets.token_urlsafe(),
            "path": self.request.scope["path"],
            "origin": self.origin,
            "completed_action": self.get_query_text("done"),
            "is_post": self.request.method == "POST",
            "form": self.form,
            "related": RelatedExperiments(self.engine.catalog.experiments),
        }
        return await render_template(template, status_code or self.form.status_code, common_context | context)


type PageHandler = Callable[[PageRequest], Awaitable[Response]]
type AccessLevel = Literal["public", "signed_in", "editor", "admin"]


def redirect_to(path: str, **query: str) -> Response:
    return RedirectResponse(f"{path}?{urlencode(query)}" if query else path, 303)


def register_page(
    method: Literal["GET", "POST"], path: str, access_level: AccessLevel, *, has_side_effects: bool = True
) -> Callable[[PageHandler], PageHandler]:
    """Return a decorator that adds its handler to `router`, outside the OpenAPI schema.

    A POST handler runs once for a repeated submission, unless `has_side_effects` is false.
    """

    def register_handler(handler: PageHandler) -> PageHandler:
        async def call_handler_once(page: PageRequest) -> Response:
            if not (has_side_effects and page.session and page.form["nonce"]):
                return await handler(page)
            return await submit_once(
                page.engine.session_admin, page.session, page.request, lambda: handler(page)
            )

        async def serve_page(request: Request) -> Response:
            page = PageRequest(request, request.state.engine, Form())
            response = await _call_handler(page, access_level, call_handler_once)
            response.headers.update(PAGE_HEADERS)
            return response

        router.api_router.add_api_route(path, serve_page, methods=[method], include_in_schema=False)
        return handler

    return register_handler


async def _call_handler(page: PageRequest, access_level: AccessLevel, handler: PageHandler) -> Response:
    """Authorize the request and call `handler`. An exception becomes an error page or a sign-in redirect."""
    path = page.request.scope["path"]
    try:
        await _authorize_request(page, access_level)
        return await handler(page)
    except UnauthenticatedError:
        if page.request.method == "POST":
            # A redirect would discard the submitted form.
            message = "nothing was changed; sign in again, then reload this page to resubmit the form"
            return await _render_error(page, 401, message)
        query = page.request.scope["query_string"].decode("latin-1")
        return redirect_to("/console/sign-in", next=f"{path}?{query}" if query else path)
    except BanditdError as error:
        return await _render_error(page, get_status_code(error), str(error))
    except Exception:
        record_fault("internal", "a page failed", path=path, exc_info=True)
        return await _render_error(page, 500, "the cause is in the service's log")


async def _render_error(page: PageRequest, status_code: int, message: str) -> Response:
    return await page.render_page("error.html", status_code, error_code=status_code, message=message)


async def _authorize_request(page: PageRequest, access_level: AccessLevel) -> None:
    """Set `page.form` and `page.session`, and raise if the origin, role or CSRF token is not accepted."""
    is_post = page.request.method == "POST"
    if is_post:
        verify_origin(page.request)
        page.form = Form.from_body(await page.request.body())
    page.form.experiment_id = page.request.path_params.get("experiment_id", "")
    if access_level == "public":
        return
    page.session = session = await load_session(page.request, page.engine)
    if session is None:
        raise UnauthenticatedError("sign in first")
    if access_level == "admin" and session.key.role != "admin":
        raise ForbiddenError(f"this needs the role admin, and yours is {session.key.role}")
    if access_level == "editor":
        page.check_can_edit()
    if is_post:
        verify_csrf_token(session, page.form["token"])
