"""Optimistic concurrency for experiments, with the headers `ETag` and `If-Match` (RFC 9110, section 13)."""

import hashlib
from datetime import datetime

from pydantic_core import to_json

from banditd.domain.experiment import Experiment
from banditd.domain.permissions import check_can_set
from banditd.engine.admin.experiments import Transition
from banditd.errors import PreconditionFailedError
from banditd.web.auth import iterate_definitions
from banditd.web.responses import JsonBytesResponse
from banditd.web.routing import RequestContext


def compute_etag(experiment_json: bytes) -> str:
    return f'"{hashlib.sha256(experiment_json).hexdigest()[:32]}"'


def build_experiment_response(experiment: Experiment, status: int = 200) -> JsonBytesResponse:
    response = JsonBytesResponse(to_json(experiment), status)
    response.raw_headers.append((b"etag", compute_etag(response.body).encode()))
    return response


def check_if_match(context: RequestContext, current: Experiment) -> None:
    """Raise `PreconditionFailedError` if the request has `If-Match`, and it does not list `current`."""
    headers = [value.decode("latin-1") for name, value in context.scope["headers"] if name == b"if-match"]
    if not headers or headers == ["*"]:
        return
    etag = compute_etag(to_json(current))
    # A proxy that compresses the response may add `W/` or a suffix to the tag.
    if not any(etag.strip('"') in header for header in headers):
        raise PreconditionFailedError(
            f"experiment {current.id!r} has changed since it was read:"
            f" If-Match is {', '.join(headers)[:100]}, and its ETag is {etag}"
        )


async def apply_transition(
    context: RequestContext, action: str, experiment_id: str, transition: Transition, status: int = 200
) -> JsonBytesResponse:
    """Apply `transition` if `If-Match` and the key allow it, and return the experiment with its new ETag."""

    def apply_if_allowed(current: Experiment, now: datetime) -> Experiment:
        check_if_match(context, current)
        updated = transition(current, now)
        check_can_set(context.key, updated, current, iterate_definitions(context.engine.catalog))
        return updated

    updated = await context.engine.experiment_admin.update_experiment(
        context.key.actor, action, experiment_id, apply_if_allowed
    )
    return build_experiment_response(updated, status)
