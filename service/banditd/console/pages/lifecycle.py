"""Creating, pausing, resuming, finishing and deleting an experiment."""

from collections.abc import Callable
from datetime import datetime

from starlette.responses import Response

from banditd.console.experiment_form import (
    CREATION_SECTIONS,
    build_creation_fields,
    list_open_sections,
    parse_experiment,
)
from banditd.console.routing import EXPERIMENT_PATH, PageRequest, redirect_to, register_page
from banditd.domain.experiment import Experiment
from banditd.domain.settings import NewExperiment
from banditd.errors import ConflictError


async def update_experiment(
    page: PageRequest, action: str, update: Callable[[Experiment, datetime], Experiment]
) -> Response:
    """Apply `update` to the experiment in the path, log it as `action`, and redirect to the results."""
    experiment_id = (await page.get_experiment()).id
    await page.engine.experiment_admin.update_experiment(page.actor, action, experiment_id, update)
    return redirect_to(EXPERIMENT_PATH.format(experiment_id=experiment_id), done=action)


@register_page("GET", "/console/new", "editor")
async def show_creation_form(page: PageRequest) -> Response:
    page.form.set_defaults(build_creation_fields())
    return await page.render_page(
        "new.html",
        experiment=None,
        decision_count=0,
        form_sections=CREATION_SECTIONS,
        open_sections=list_open_sections(page.form),
    )


@register_page("POST", "/console/new", "editor")
async def create_experiment(page: PageRequest) -> Response:
    form = page.form
    form.set_defaults(build_creation_fields())
    with form.capture_errors(default_field="id"):
        settings = NewExperiment.model_validate(
            parse_experiment(form) | {"state": page.get_query_text("state") or None}
        )
        page.check_can_set(settings, None)
        if not form.errors:
            created = await page.engine.experiment_admin.create_experiment(page.actor, settings)
            action = "create_draft" if created.state == "draft" else "create"
            return redirect_to(EXPERIMENT_PATH.format(experiment_id=settings.id), done=action)
    return await show_creation_form(page)


@register_page("POST", f"{EXPERIMENT_PATH}/pause", "editor")
async def pause_experiment(page: PageRequest) -> Response:
    return await update_experiment(page, "pause", Experiment.pause)


@register_page("GET", f"{EXPERIMENT_PATH}/resume", "editor")
async def show_resume_form(page: PageRequest) -> Response:
    experiment = (await page.get_experiment()).definition
    if not experiment.winner:
        return redirect_to(EXPERIMENT_PATH.format(experiment_id=experiment.id))
    return await page.render_page("resume.html", experiment=experiment)


@register_page("POST", f"{EXPERIMENT_PATH}/resume", "editor")
async def resume_experiment(page: PageRequest) -> Response:
    """Resume, or ask for confirmation if a variant is shipped and the form does not name it."""
    if (await page.get_experiment()).definition.winner not in (None, page.form.values.get("shipped")):
        return await show_resume_form(page)
    return await update_experiment(
        page, "resume", lambda experiment, now: check_shipped_variant(page, experiment).resume(now)
    )


@register_page("GET", f"{EXPERIMENT_PATH}/ship", "editor")
async def show_ship_form(page: PageRequest) -> Response:
    summary = await page.get_summary()
    if summary.has_verdict:
        page.form.set_defaults({"winner": summary.stats.verdict.variant or ""})
    return await page.render_page("ship.html", experiment=summary.experiment, summary=summary)


@register_page("POST", f"{EXPERIMENT_PATH}/ship", "editor")
async def ship_variant(page: PageRequest) -> Response:
    # Read the raw value, because a variant id may start or end with whitespace.
    if winner := page.form.values.get("winner"):
        with page.form.capture_errors(default_field="winner"):
            return await update_experiment(
                page,
                "finish",
                lambda experiment, now: check_shipped_variant(page, experiment).finish(winner, now),
            )
    else:
        page.form.add_error("winner", "pick the variant to ship")
    return await show_ship_form(page)


@register_page("GET", f"{EXPERIMENT_PATH}/delete", "editor")
async def show_delete_form(page: PageRequest) -> Response:
    loaded_experiment = await page.get_experiment()
    return await page.render_page(
        "delete.html",
        experiment=loaded_experiment.definition,
        decision_count=loaded_experiment.decision_count,
    )


@register_page("POST", f"{EXPERIMENT_PATH}/delete", "editor")
async def delete_experiment(page: PageRequest) -> Response:
    experiment_id = (await page.get_experiment()).id
    if page.form["id"] == experiment_id:
        await page.engine.experiment_admin.delete_experiment(page.actor, experiment_id)
        return redirect_to("/console", done="delete")
    page.form.add_error("id", f"type {experiment_id} exactly")
    return await show_delete_form(page)


def check_shipped_variant(page: PageRequest, experiment: Experiment) -> Experiment:
    """Return `experiment`, or raise if it has shipped a variant that the submitted page did not show."""
    if experiment.winner not in (None, page.form.values.get("shipped")):
        raise ConflictError(
            f"someone else shipped {experiment.winner!r} after you opened the page, so nothing was changed"
        )
    return experiment
