"""The results page of an experiment, the history that its charts load, and its exports."""

from pydantic import ValidationError
from starlette.responses import Response

from banditd.console.previews import build_preview_links
from banditd.console.rendering import build_json_response
from banditd.console.routing import EXPERIMENT_PATH, PageRequest, register_page
from banditd.console.snippets import render_snippets
from banditd.domain.export_query import ExportQuery
from banditd.engine.results.export import EXPORTS
from banditd.errors import NotFoundError
from banditd.validation import convert_validation_error
from banditd.web.exports import MEDIA_TYPES, build_export_response

CHART_POINT_COUNT = 120
RECENT_CHANGE_COUNT = 3


@register_page("GET", EXPERIMENT_PATH, "signed_in")
async def show_results(page: PageRequest) -> Response:
    summary = await page.get_summary(await page.get_run())
    experiment = summary.experiment
    return await page.render_page(
        "results.html",
        experiment=experiment,
        stats=summary.stats,
        summary=summary,
        latest_run=(await page.get_experiment()).definition.run,
        preview_links=build_preview_links(experiment),
        snippets=render_snippets(experiment, page.origin),
        changes=await page.engine.change_log.list_changes(experiment.id, None, RECENT_CHANGE_COUNT),
    )


@register_page("GET", f"{EXPERIMENT_PATH}/history", "signed_in")
async def get_history(page: PageRequest) -> Response:
    history_json = await page.engine.queries.get_history_json(await page.get_run(), CHART_POINT_COUNT)
    return await build_json_response(page.request, history_json)


@register_page("GET", f"{EXPERIMENT_PATH}/export/{{kind}}.{{file_format}}", "signed_in")
async def download_export(page: PageRequest) -> Response:
    """Stream the same file as the API. A page cannot link to the API, which does not accept the cookie."""
    parameters = page.request.path_params
    kind, file_format = parameters["kind"], parameters["file_format"]
    if kind not in EXPORTS or file_format not in MEDIA_TYPES:
        raise NotFoundError(
            f"there is no export {f'{kind}.{file_format}'[:100]!r}; the exports are {', '.join(EXPORTS)},"
            f" as {' or '.join(MEDIA_TYPES)}"
        )
    try:
        query = ExportQuery.model_validate(dict(page.request.query_params))
    except ValidationError as error:
        raise convert_validation_error(error) from None
    return await build_export_response(page.engine, parameters["experiment_id"], kind, file_format, query)
