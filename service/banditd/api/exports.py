"""Routes that stream an experiment's events as CSV or Parquet."""

from typing import Annotated

from fastapi import Query

from banditd.domain.export_query import ExportFormat, ExportKind, ExportQuery
from banditd.web.exports import MEDIA_TYPES, ExportResponse, build_export_response
from banditd.web.routing import READERS, ContextDependency, ExperimentId, Router

router = Router("results")

_DESCRIPTIONS: dict[ExportKind, str] = {
    "decisions": "Export every decision with its probability, its context, and its net primary reward.",
    "rewards": "Export every counted reward and refund, for all goals, with its decision.",
    "rankings": "Export one row for each variant of each ranking. Rank 1 is the best.",
}
_CURSOR_HEADER = {
    "description": "Pass it as `cursor` to get only the rows that are added or changed after this export.",
    "schema": {"type": "string"},
}


def _register_route(kind: ExportKind, file_format: ExportFormat) -> None:
    @router.route(
        "GET",
        f"/experiments/{{experiment_id}}/export/{kind}.{file_format}",
        READERS,
        name=f"export_{kind}" if file_format == "csv" else f"export_{kind}_{file_format}",
        description=_DESCRIPTIONS[kind],
        response_class=ExportResponse,
        status_code=200,
        responses={
            200: {
                "content": {MEDIA_TYPES[file_format]: {"schema": {"type": "string"}}},
                "headers": {"X-Next-Cursor": _CURSOR_HEADER},
            }
        },
    )
    async def export_events(
        context: ContextDependency, experiment_id: ExperimentId, query: Annotated[ExportQuery, Query()]
    ) -> ExportResponse:
        return await build_export_response(context.engine, experiment_id, kind, file_format, query)


for _kind in _DESCRIPTIONS:
    for _file_format in MEDIA_TYPES:
        _register_route(_kind, _file_format)
