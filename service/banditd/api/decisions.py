"""Routes that choose variants."""

from typing import Any

import orjson
from pydantic import ConfigDict, Field, JsonValue

from banditd import limits
from banditd.domain.assignment import Reason
from banditd.domain.requests import Choose, UnitRequest
from banditd.domain.settings import Name
from banditd.engine.catalog.catalog import build_lookup_error
from banditd.engine.catalog.loaded_experiment import LoadedExperiment
from banditd.engine.decisions.choice import Choice
from banditd.errors import InvalidInputError, NotFoundError
from banditd.validation import OutputModel
from banditd.web.auth import charge_decisions
from banditd.web.browser_clients import record_browser_choices
from banditd.web.responses import JsonBytesResponse
from banditd.web.routing import CHOOSERS, ContextDependency, ExperimentId, RequestContext, Router
from banditd.web.visibility import find_visible_experiment, get_visible_experiment, require_visible_experiment

router = Router("choose")

_EMPTY_REQUEST = Choose()


class Decision(OutputModel):
    experiment: str
    variant: str
    payload: JsonValue
    decision_id: str | None
    """Null if no decision was recorded."""
    probability: float | None
    """The variant's probability when it was sampled. Null for a browser key, as it reveals results."""
    reason: Reason


class ChooseMany(UnitRequest):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"experiments": ["button"], "unit_id": "visitor-42"}]}
    )

    experiments: list[Name] = Field(min_length=1, max_length=limits.MAX_EXPERIMENTS_PER_CHOOSE)
    force: dict[Name, Name] | None = None
    """Variants to serve without recording anything, by experiment."""
    partial: bool = Field(False, strict=True)
    """`true` lists an unknown experiment or forced variant in `errors`, and serves the others."""


class Unserved(OutputModel):
    experiment: str
    detail: str


class Decisions(OutputModel):
    decisions: list[Decision]
    errors: list[Unserved] = []
    """Present if the request was `partial`."""


@router.route(
    "POST",
    "/experiments/{experiment_id}/choose",
    CHOOSERS,
    fast_path=True,
    name="choose",
    response_model=Decision,
)
async def choose_variant(
    context: ContextDependency, experiment_id: ExperimentId, body: Choose = _EMPTY_REQUEST
) -> JsonBytesResponse:
    """Return a unit's variant. The assignment is sticky, and the unit is counted once."""
    engine = context.engine
    experiment = await get_visible_experiment(context, experiment_id)
    forced_variants = {experiment_id: body.force} if body.force else None
    [choice] = await engine.decisions.choose_variants(
        [experiment], body, forced_variants, context.user_agent, context.connection
    )
    record_browser_choices(context, (choice,))
    return JsonBytesResponse(orjson.dumps(_serialize_choice(context, choice)))


@router.route("POST", "/choose", CHOOSERS, fast_path=True, name="choose_many", response_model=Decisions)
async def choose_variants(context: ContextDependency, body: ChooseMany) -> JsonBytesResponse:
    """Return a unit's variants in several experiments, in the order requested.

    If one experiment is unknown, no decision is recorded, unless the request is `partial`.
    """
    forced_variants = body.force or {}
    if unrequested_ids := [name for name in forced_variants if name not in body.experiments]:
        raise InvalidInputError(f"{unrequested_ids[0]!r} is not listed in experiments", field="force")
    requested_ids = dict.fromkeys(body.experiments)
    charge_decisions(context, len(requested_ids))
    experiments = [found for name in requested_ids if (found := find_visible_experiment(context, name))]
    errors: list[dict[str, str]] = []
    if forced_variants or len(experiments) < len(requested_ids):
        experiments, errors = await _check_requested_experiments(context, body, experiments)
    choices = await context.engine.decisions.choose_variants(
        experiments, body, forced_variants, context.user_agent, context.connection
    )
    record_browser_choices(context, choices)
    serialized = {choice.experiment.id: _serialize_choice(context, choice) for choice in choices}
    decisions = [serialized[name] for name in body.experiments if name in serialized]
    result = {"decisions": decisions, "errors": errors} if body.partial else {"decisions": decisions}
    return JsonBytesResponse(orjson.dumps(result))


async def _check_requested_experiments(
    context: RequestContext, body: ChooseMany, loaded: list[LoadedExperiment]
) -> tuple[list[LoadedExperiment], list[dict[str, str]]]:
    """Return the experiments that can be served and an error for each other one, or raise if not `partial`.

    `loaded` has the requested experiments that this worker knows. The catalog is refreshed for the rest.
    """
    catalog, forced_variants = context.engine.catalog, body.force or {}
    unknown_ids = set(body.experiments) - {experiment.id for experiment in loaded}
    is_refreshed = True
    if unknown_ids and body.partial and loaded:
        is_refreshed = await catalog.try_refresh()
    elif unknown_ids:
        await catalog.refresh_with_timeout()
    experiments, errors = [], []
    for experiment_id in dict.fromkeys(body.experiments):
        if not is_refreshed and experiment_id in unknown_ids:
            errors.append({"experiment": experiment_id, "detail": str(build_lookup_error(experiment_id))})
            continue
        try:
            experiment = require_visible_experiment(context, experiment_id)
            if experiment_id in forced_variants:  # Raises if the variant is unknown or retired.
                experiment.definition.get_active_variant_index(forced_variants[experiment_id])
            experiments.append(experiment)
        except (NotFoundError, InvalidInputError) as error:
            if not body.partial:
                raise
            errors.append({"experiment": experiment_id, "detail": str(error)})
    return experiments, errors


def _serialize_choice(context: RequestContext, choice: Choice) -> dict[str, Any]:
    """Return the fields of a `Decision` as a dict, which is faster to build and encode than the model."""
    experiment, variant_index = choice.experiment, choice.variant_index
    return {
        "experiment": experiment.id,
        "variant": experiment.variant_ids[variant_index],
        "payload": experiment.payloads[variant_index],
        "decision_id": choice.decision_id,
        "probability": None if context.key.role == "browser" else choice.probability,
        "reason": choice.reason,
    }
