"""Resume a variant that a guardrail has suspended."""

from starlette.responses import Response

from banditd.console.pages.lifecycle import update_experiment
from banditd.console.routing import EXPERIMENT_PATH, PageRequest, register_page
from banditd.engine.automation.guardrails import prepare_resumption


@register_page("GET", f"{EXPERIMENT_PATH}/resume-variant", "editor")
async def show_resumption_form(page: PageRequest) -> Response:
    experiment = (await page.get_experiment()).definition
    variant = experiment.variants[experiment.get_active_variant_index(page.get_query_text("variant"))]
    return await page.render_page("resume_variant.html", experiment=experiment, variant=variant)


@register_page("POST", f"{EXPERIMENT_PATH}/resume-variant", "editor")
async def resume_variant(page: PageRequest) -> Response:
    variant_id = page.form.values.get("variant", "")
    transition = await prepare_resumption(page.engine.queries, await page.get_experiment(), variant_id)
    return await update_experiment(page, "resume_variant", transition)
