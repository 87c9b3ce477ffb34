"""Routes that create, change and delete experiments."""

from collections.abc import Iterator
from typing import Annotated

from fastapi import Query, Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json

from banditd.api.versions import apply_transition, build_experiment_response, check_if_match, compute_etag
from banditd.domain.changes import append_variant, apply_change
from banditd.domain.experiment import Experiment
from banditd.domain.experiment_filter import ExperimentFilter
from banditd.domain.permissions import check_can_set
from banditd.domain.settings import Change, Name, NewExperiment, NewVariant
from banditd.engine.automation.guardrails import prepare_resumption
from banditd.validation import InputModel, OutputModel
from banditd.web.auth import iterate_definitions
from banditd.web.routing import EDITORS, READERS, ContextDependency, ExperimentId, Router

MAX_UNSTREAMED_BYTES = 1024 * 1024

router = Router("experiments")


class Experiments(OutputModel):
    experiments: list[Experiment]
    unavailable: list[str] = []
    """The ids of experiments whose settings this worker cannot read, because a later release stored them."""
    etags: dict[str, str] = {}
    """The ETag of each experiment, by id. A change whose `If-Match` header has an outdated one gets a 412."""


class Nothing(InputModel):
    """An empty object."""


class Finish(InputModel):
    winner: Name


@router.route("POST", "/experiments", EDITORS, status_code=201, response_model=Experiment)
async def create_experiment(context: ContextDependency, body: NewExperiment) -> Response:
    """Create an experiment. Unless it is a draft, it starts running immediately."""
    check_can_set(context.key, body, None, iterate_definitions(context.engine.catalog))
    experiment = await context.engine.experiment_admin.create_experiment(context.key.actor, body)
    return build_experiment_response(experiment, 201)


@router.route("GET", "/experiments", READERS, response_model=Experiments)
async def list_experiments(
    context: ContextDependency, query: Annotated[ExperimentFilter, Query()]
) -> Response:
    catalog = context.engine.catalog
    await catalog.try_refresh()
    loaded = [
        experiment for experiment in catalog.experiments.values() if query.matches(experiment.definition)
    ]
    unavailable = list(catalog.unreadable_experiments)

    def serialize_parts() -> Iterator[bytes]:
        part = bytearray(b'{"experiments":[')
        etags = {}
        for index, experiment in enumerate(loaded):
            experiment_json = to_json(experiment.definition)
            etags[experiment.id] = compute_etag(experiment_json)
            part += b"," * (index > 0) + experiment_json
            if len(part) > MAX_UNSTREAMED_BYTES:
                yield bytes(part)
                part.clear()
        yield bytes(part) + b'],"unavailable":%b,"etags":%b}' % (to_json(unavailable), to_json(etags))

    if sum(experiment.size.settings_bytes for experiment in loaded) > MAX_UNSTREAMED_BYTES:
        return StreamingResponse(serialize_parts(), media_type="application/json")
    return Response(b"".join(serialize_parts()), media_type="application/json")


@router.route("GET", "/experiments/{experiment_id}", READERS, response_model=Experiment)
async def get_experiment(context: ContextDependency, experiment_id: ExperimentId) -> Response:
    await context.engine.catalog.try_refresh()
    return build_experiment_response((await context.engine.catalog.get_experiment(experiment_id)).definition)


@router.route("PATCH", "/experiments/{experiment_id}", EDITORS, response_model=Experiment)
async def change_experiment(
    context: ContextDependency, experiment_id: ExperimentId, body: Change
) -> Response:
    """Change settings. A change that is incompatible with the recorded decisions gets a 409."""
    return await apply_transition(
        context, "change", experiment_id, lambda experiment, now: apply_change(experiment, body, now)
    )


@router.route("DELETE", "/experiments/{experiment_id}", EDITORS, status_code=204)
async def delete_experiment(context: ContextDependency, experiment_id: ExperimentId) -> None:
    """Delete an experiment with all its data. Its id can be used again, and starts empty."""
    await context.engine.experiment_admin.delete_experiment(
        context.key.actor, experiment_id, lambda current: check_if_match(context, current)
    )


@router.route(
    "POST", "/experiments/{experiment_id}/variants", EDITORS, status_code=201, response_model=Experiment
)
async def add_variant(context: ContextDependency, experiment_id: ExperimentId, body: NewVariant) -> Response:
    return await apply_transition(
        context,
        "add_variant",
        experiment_id,
        lambda experiment, now: append_variant(experiment, body, now),
        status=201,
    )


@router.route(
    "DELETE", "/experiments/{experiment_id}/variants/{variant:path}", EDITORS, response_model=Experiment
)
async def retire_variant(context: ContextDependency, experiment_id: ExperimentId, variant: str) -> Response:
    """Stop serving a variant. Its units get the control, and its results are kept. From a draft,
    it is removed.
    """
    return await apply_transition(
        context,
        "retire_variant",
        experiment_id,
        lambda experiment, now: experiment.retire_variant(variant, now),
    )


@router.route(
    "POST", "/experiments/{experiment_id}/variants/{variant:path}/resume", EDITORS, response_model=Experiment
)
async def resume_variant(
    context: ContextDependency, experiment_id: ExperimentId, variant: str, body: Nothing | None = None
) -> Response:
    """Serve a suspended variant again. The guardrails that it has breached no longer suspend it."""
    experiment = await context.engine.catalog.get_experiment(experiment_id)
    transition = await prepare_resumption(context.engine.queries, experiment, variant)
    return await apply_transition(context, "resume_variant", experiment_id, transition)


@router.route("POST", "/experiments/{experiment_id}/pause", EDITORS, name="pause", response_model=Experiment)
async def pause_experiment(
    context: ContextDependency, experiment_id: ExperimentId, body: Nothing | None = None
) -> Response:
    """Serve the control to all units, and record no decisions. Rewards for earlier decisions still count."""
    return await apply_transition(context, "pause", experiment_id, Experiment.pause)


@router.route(
    "POST", "/experiments/{experiment_id}/resume", EDITORS, name="resume", response_model=Experiment
)
async def resume_experiment(
    context: ContextDependency, experiment_id: ExperimentId, body: Nothing | None = None
) -> Response:
    """Run a paused or finished experiment again. Units get their previous variants."""
    return await apply_transition(context, "resume", experiment_id, Experiment.resume)


@router.route(
    "POST", "/experiments/{experiment_id}/finish", EDITORS, name="finish", response_model=Experiment
)
async def finish_experiment(
    context: ContextDependency, experiment_id: ExperimentId, body: Finish
) -> Response:
    """Serve the winner to all units. Rewards for earlier decisions still count."""
    return await apply_transition(
        context,
        "finish",
        experiment_id,
        lambda experiment, now: experiment.finish(body.winner, now),
    )
