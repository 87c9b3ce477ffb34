"""Routes that show who takes part: a unit's explanation, the exclusion groups and a holdout's programme."""

from pydantic import ConfigDict

from banditd.domain.exclusion_groups import ExclusionGroup, list_exclusion_groups
from banditd.domain.explanation import Explanation
from banditd.domain.programme import Programme, build_programme
from banditd.domain.requests import Id, UnitRequest
from banditd.domain.stats import Stats
from banditd.engine.decisions.explanations import explain_choice
from banditd.validation import OutputModel
from banditd.web.routing import READERS, ContextDependency, ExperimentId, Router

router = Router("participation")


class Explain(UnitRequest):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"unit_id": "visitor-42", "context": {"country": "de"}}]}
    )

    unit_id: Id


class ExclusionGroups(OutputModel):
    groups: list[ExclusionGroup]


@router.route("POST", "/experiments/{experiment_id}/explain", READERS, name="explain")
async def explain_variant(
    context: ContextDependency, experiment_id: ExperimentId, body: Explain
) -> Explanation:
    """Return the variant that `choose` would give this unit and context, and why. Nothing is recorded."""
    engine = context.engine
    await engine.catalog.try_refresh()
    return await explain_choice(engine.decisions, await engine.catalog.get_experiment(experiment_id), body)


@router.route("GET", "/exclusion-groups", READERS, name="exclusion_groups")
async def get_exclusion_groups(context: ContextDependency) -> ExclusionGroups:
    """List the exclusion groups, each with its experiments and its free share."""
    catalog = context.engine.catalog
    await catalog.try_refresh()
    definitions = (experiment.definition for experiment in catalog.experiments.values())
    return ExclusionGroups(groups=list_exclusion_groups(definitions))


@router.route("GET", "/experiments/{experiment_id}/programme", READERS, name="programme")
async def get_programme(context: ContextDependency, experiment_id: ExperimentId) -> Programme:
    """Return the lift and the gain of all the experiments that have this one as their holdout."""
    catalog = context.engine.catalog
    await catalog.try_refresh()
    holdout = await catalog.get_experiment(experiment_id)
    stats = Stats.model_validate_json(await context.engine.queries.get_stats_json(holdout))
    return build_programme(
        holdout.definition, stats, [other.definition for other in catalog.experiments.values()]
    )
