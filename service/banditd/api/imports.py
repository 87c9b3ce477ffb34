"""The route that records decisions that were made elsewhere."""

import orjson
from pydantic import ConfigDict, Field, SkipValidation, ValidationError

from banditd import limits
from banditd.domain.imports import ImportedDecision, ImportStatus
from banditd.errors import InvalidInputError
from banditd.validation import InputModel, OutputModel, format_validation_errors
from banditd.web.responses import JsonBytesResponse
from banditd.web.routing import SERVERS, ContextDependency, Router

router = Router("choose")


class DecisionBatch(InputModel):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"decisions": [{"experiment": "button", "unit_id": "user-7", "variant": "blue"}]}]
        }
    )

    decisions: list[SkipValidation[ImportedDecision]] = Field(max_length=limits.MAX_EVENTS_PER_BATCH)


class ImportResult(OutputModel):
    index: int
    """The decision's index in the batch, from 0."""
    status: ImportStatus
    detail: str | None = None
    """The reason, for every status except `recorded`."""


class ImportResults(OutputModel):
    results: list[ImportResult]


@router.route("POST", "/decisions/batch", SERVERS, fast_path=True, response_model=ImportResults)
async def import_decisions(context: ContextDependency, body: DecisionBatch) -> JsonBytesResponse:
    """Record assignments that another system made, so that their units keep their variants.

    It is safe to repeat. An invalid decision is `rejected` at its index, and the others are kept.
    """
    outcomes = await context.engine.decisions.imports.import_decisions(
        map(_validate_decision, body.decisions)
    )
    results = [
        {"index": index, "status": status, "detail": detail} if detail else {"index": index, "status": status}
        for index, (status, detail) in enumerate(outcomes)
    ]
    return JsonBytesResponse(orjson.dumps({"results": results}))


def _validate_decision(raw_decision: object) -> ImportedDecision | InvalidInputError:
    try:
        return ImportedDecision.model_validate(raw_decision)
    except ValidationError as error:
        return InvalidInputError(format_validation_errors(error.errors()))
