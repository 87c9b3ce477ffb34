"""Starting a draft, and beginning a new run."""

from datetime import datetime

from starlette.responses import Response

from banditd.console.pages.lifecycle import check_shipped_variant, update_experiment
from banditd.console.routing import EXPERIMENT_PATH, PageRequest, register_page
from banditd.domain.experiment import Experiment
from banditd.domain.lifecycle import build_next_run, start_draft


@register_page("POST", f"{EXPERIMENT_PATH}/start", "editor")
async def start_experiment(page: PageRequest) -> Response:
    return await update_experiment(page, "start", start_draft)


@register_page("GET", f"{EXPERIMENT_PATH}/restart", "editor")
async def show_restart_form(page: PageRequest) -> Response:
    page.form.set_defaults({"state": "running"})
    return await page.render_page("restart.html", experiment=(await page.get_experiment()).definition)


@register_page("POST", f"{EXPERIMENT_PATH}/restart", "editor")
async def restart_experiment(page: PageRequest) -> Response:
    def begin_next_run(current: Experiment, now: datetime) -> Experiment:
        page.check_form_is_current(current)
        check_shipped_variant(page, current)
        return build_next_run(current, now, "draft" if page.form["state"] == "draft" else "running")

    return await update_experiment(page, "restart", begin_next_run)
