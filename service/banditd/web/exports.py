"""Stream an export as a download, for the API and the console."""

from collections.abc import AsyncGenerator, AsyncIterator

import structlog
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from banditd import limits
from banditd.domain.export_query import ExportFormat, ExportKind, ExportQuery
from banditd.engine.engine import Engine
from banditd.errors import BanditdError, TooManyRequestsError

INCOMPLETE_EXPORT_MARKER = b"EXPORT INCOMPLETE\r\n"
MEDIA_TYPES: dict[ExportFormat, str] = {"csv": "text/csv", "parquet": "application/vnd.apache.parquet"}

log = structlog.get_logger(__name__)


class ExportResponse(StreamingResponse):
    """Create it with `build_export_response`."""

    active_count = 0
    """The number of downloads that this worker is streaming."""

    def __init__(
        self, first_chunk: bytes, chunks: AsyncGenerator[bytes], headers: dict[str, str], media_type: str
    ) -> None:
        self._first_chunk, self._chunks = first_chunk, chunks
        super().__init__(self._iterate_chunks(), headers=headers, media_type=media_type)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ExportResponse.active_count += 1
        try:
            if scope["method"] == "HEAD":
                await StreamingResponse([], headers=self.headers)(scope, receive, send)
            else:
                await super().__call__(scope, receive, send)
        except BanditdError as error:
            # Status 200 is already sent. Omitting the final chunk makes the client report a failed transfer,
            # and the marker shows the failure to anyone who opens the partial file.
            log.warning("an export was cut short", cause=error.format_for_operator())
            await send({"type": "http.response.body", "body": INCOMPLETE_EXPORT_MARKER, "more_body": True})
        finally:
            ExportResponse.active_count -= 1
            await self._chunks.aclose()

    async def _iterate_chunks(self) -> AsyncIterator[bytes]:
        yield self._first_chunk
        async for chunk in self._chunks:
            yield chunk


async def build_export_response(
    engine: Engine, experiment_id: str, kind: ExportKind, file_format: ExportFormat, query: ExportQuery
) -> ExportResponse:
    """Return the download. Its first page is read before the status is sent, so that an outage is a 503."""
    await engine.catalog.try_refresh()
    experiment = await engine.catalog.get_run(experiment_id, query.run)
    chunks, next_cursor = await engine.queries.open_export(experiment, kind, file_format, query)
    first_chunk = await anext(chunks)
    if ExportResponse.active_count >= limits.MAX_CONCURRENT_EXPORTS:
        await chunks.aclose()
        raise TooManyRequestsError(
            f"a worker streams at most {limits.MAX_CONCURRENT_EXPORTS} exports at once;"
            " retry when one has finished"
        )

    run_suffix = f"-run{query.run}" if query.run else ""
    headers = {
        "content-disposition": f'attachment; filename="{experiment.id}{run_suffix}-{kind}.{file_format}"',
        "cache-control": "no-store",
        "x-next-cursor": next_cursor,
    }
    return ExportResponse(first_chunk, chunks, headers, MEDIA_TYPES[file_format])
