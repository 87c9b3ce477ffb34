"""An experiment's settings and variants. The page is one form, which saves the edits of all sections."""

from datetime import datetime

from starlette.responses import Response

from banditd.console.edits import rebase_edits
from banditd.console.experiment_form import SECTIONS, build_settings_fields, parse_changes
from banditd.console.pages.lifecycle import update_experiment
from banditd.console.routing import EXPERIMENT_PATH, PageRequest, redirect_to, register_page
from banditd.domain.changes import apply_change
from banditd.domain.differences import diff_settings
from banditd.domain.experiment import Experiment
from banditd.domain.settings import Change


@register_page("GET", f"{EXPERIMENT_PATH}/settings", "signed_in")
async def show_settings(page: PageRequest) -> Response:
    loaded_experiment = await page.get_experiment()
    experiment = loaded_experiment.definition
    rebase_edits(page.form, build_settings_fields(experiment))
    return await page.render_page(
        "settings.html",
        experiment=experiment,
        decision_count=loaded_experiment.decision_count,
        form_sections=[
            section
            for section in SECTIONS
            if section.is_on_settings_page(experiment) or section.id in page.form.edited_settings
        ],
    )


@register_page("POST", f"{EXPERIMENT_PATH}/settings", "editor")
async def save_settings(page: PageRequest) -> Response:
    """Apply the operator's edits, or render the page again with their errors and conflicts."""
    form = page.form
    experiment_id = (await page.get_experiment()).id
    action = "add_variant" if form["variant.id"] else "change"
    has_changed = False

    def apply_edits(current: Experiment, now: datetime) -> Experiment:
        """Runs in the transaction, so that no other change can intervene after the check for conflicts."""
        nonlocal has_changed
        rebase_edits(form, build_settings_fields(current))
        change = Change.model_validate(parse_changes(form, current))
        updated = current if form.errors else apply_change(current, change, now)
        page.check_can_set(updated, current)
        has_changed = bool(diff_settings(updated, current))
        return updated

    with form.capture_errors():
        await page.engine.experiment_admin.update_experiment(page.actor, action, experiment_id, apply_edits)
    if form.errors:
        return await show_settings(page)
    results_path = EXPERIMENT_PATH.format(experiment_id=experiment_id)
    return redirect_to(results_path, done=action if has_changed else "no_change")


@register_page("GET", f"{EXPERIMENT_PATH}/retire", "editor")
async def show_retire_form(page: PageRequest) -> Response:
    experiment = (await page.get_experiment()).definition
    variant = experiment.variants[experiment.get_active_variant_index(page.get_query_text("variant"))]
    return await page.render_page("retire.html", experiment=experiment, variant=variant)


@register_page("POST", f"{EXPERIMENT_PATH}/retire", "editor")
async def retire_variant(page: PageRequest) -> Response:
    variant_id = page.form.values.get("variant", "")
    return await update_experiment(
        page, "retire_variant", lambda experiment, now: experiment.retire_variant(variant_id, now)
    )
