"""The pages on who takes part: a unit's explanation, the exclusion groups and a holdout's programme."""

from starlette.responses import Response

from banditd.console.routing import EXPERIMENT_PATH, PageRequest, register_page
from banditd.domain.programme import build_programme
from banditd.domain.requests import UnitRequest
from banditd.engine.decisions.explanations import explain_choice
from banditd.presentation.conditions import parse_context_value


@register_page("GET", f"{EXPERIMENT_PATH}/explain", "signed_in")
async def show_explanation_form(page: PageRequest) -> Response:
    experiment = (await page.get_experiment()).definition
    holdout = page.engine.catalog.experiments.get(experiment.holdout or "")
    attributes = experiment.audience | experiment.context | (holdout.definition.audience if holdout else {})
    page.form.set_defaults({f"context.{index}.name": name for index, name in enumerate(attributes)})
    return await page.render_page("explain.html", experiment=experiment, explanation=None)


# A POST keeps the unit's id out of the address, and so out of access logs.
@register_page("POST", f"{EXPERIMENT_PATH}/explain", "signed_in", has_side_effects=False)
async def show_explanation(page: PageRequest) -> Response:
    form, explanation = page.form, None
    await page.engine.catalog.try_refresh()
    experiment = await page.get_experiment()
    context = {
        form[f"{row}.name"]: parse_context_value(form[f"{row}.value"])
        for row in form.compact_rows("context", "name", "value")
        if form[f"{row}.name"] and form[f"{row}.value"]
    }
    request = None
    with form.capture_errors():
        request = UnitRequest(unit_id=form["unit_id"], context=context, user_agent=form["user_agent"] or None)
    if request:
        explanation = await explain_choice(page.engine.decisions, experiment, request)
    return await page.render_page("explain.html", experiment=experiment.definition, explanation=explanation)


@register_page("GET", "/console/groups", "signed_in")
async def show_exclusion_groups(page: PageRequest) -> Response:
    await page.engine.catalog.try_refresh()
    return await page.render_page("groups.html")


@register_page("GET", f"{EXPERIMENT_PATH}/programme", "signed_in")
async def show_programme(page: PageRequest) -> Response:
    summary = await page.get_summary()
    definitions = [experiment.definition for experiment in page.engine.catalog.experiments.values()]
    return await page.render_page(
        "programme.html",
        experiment=summary.experiment,
        stats=summary.stats,
        programme=build_programme(summary.experiment, summary.stats, definitions),
    )
