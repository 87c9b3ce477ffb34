"""The OpenFeature Remote Evaluation Protocol. A flag is an experiment, and a targeting key is a unit id."""

import hashlib
import math
import re
from typing import Annotated, Any, Literal
from weakref import WeakKeyDictionary

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, SkipValidation, ValidationError

from banditd import limits
from banditd.domain.assignment import Reason
from banditd.domain.flag_values import build_substitute_value, compute_flag_values
from banditd.domain.requests import Id, UnitRequest
from banditd.domain.settings import Name
from banditd.engine.catalog.catalog import build_lookup_error
from banditd.engine.catalog.loaded_experiment import LoadedExperiment
from banditd.engine.decisions.choice import Choice
from banditd.errors import (
    BanditdError,
    InvalidInputError,
    MalformedRequestError,
    NotFoundError,
    UnavailableError,
)
from banditd.validation import OutputModel, format_validation_errors
from banditd.web.auth import charge_decisions
from banditd.web.browser_clients import record_browser_choices
from banditd.web.responses import JsonBytesResponse, build_error_response
from banditd.web.routing import CHOOSERS, ContextDependency, ExperimentId, RequestContext, Router
from banditd.web.visibility import (
    find_visible_experiment,
    get_visible_experiment,
    list_visible_ids,
    require_visible_experiment,
)

FlagReason = Literal["STATIC", "TARGETING_MATCH", "SPLIT", "DISABLED", "UNKNOWN"]
_REASONS: dict[Reason, FlagReason] = {
    "assigned": "SPLIT",
    "sticky": "SPLIT",
    "finished": "STATIC",
    "excluded": "STATIC",
    "retired": "STATIC",
    "suspended": "STATIC",
    "forced": "TARGETING_MATCH",
    "bot": "TARGETING_MATCH",
    "ineligible": "TARGETING_MATCH",
    "holdout": "TARGETING_MATCH",
    "invalid_unit": "TARGETING_MATCH",
    "draft": "DISABLED",
    "paused": "DISABLED",
    "degraded": "UNKNOWN",
}
_CODE_DEFAULT_AGENTS = re.compile(rb"python-requests/|Mozilla/")
"""The Python and web providers use the caller's default for a flag without a value, as OFREP 0.3 specifies.
That for Node.js reports an error."""
_GO_AGENT = b"Go-http-client/"
"""The Go provider uses the caller's default without an error only if the reason is DISABLED."""


class _MissingTargetingKeyError(InvalidInputError):
    def __init__(self) -> None:
        super().__init__("the id of the visitor or account is required", field="context.targetingKey")


_ERROR_CODES: dict[type[BanditdError], str] = {
    _MissingTargetingKeyError: "TARGETING_KEY_MISSING",
    InvalidInputError: "INVALID_CONTEXT",
    MalformedRequestError: "PARSE_ERROR",
    NotFoundError: "FLAG_NOT_FOUND",
}


def _split_names(names: object) -> object:
    return names.replace(",", " ").split() if isinstance(names, str) else names


class FlagContext(BaseModel):
    """Any other field is an attribute, for audiences and for the experiments that declare it."""

    model_config = ConfigDict(extra="allow", use_attribute_docstrings=True)

    unit_id: Id | Literal[""] | None = Field(None, alias="targetingKey")
    user_agent: str | None = Field(None, alias="userAgent", max_length=4096)
    experiments: Annotated[
        Annotated[list[Name], Field(max_length=limits.MAX_EXPERIMENTS_PER_CHOOSE)] | None,
        BeforeValidator(_split_names),
    ] = None
    """In a bulk evaluation, the experiments to enrol the unit in."""
    default_value: JsonValue = Field(None, alias="defaultValue")
    """In the evaluation of one flag, the value for a variant without a payload."""

    def build_unit_request(self, record: bool) -> UnitRequest:
        if self.unit_id in (None, ""):
            raise _MissingTargetingKeyError
        return UnitRequest.model_construct(
            unit_id=self.unit_id, context=self.model_extra, record=record, user_agent=self.user_agent
        )


class FlagRequest(BaseModel):
    model_config = ConfigDict(json_schema_extra={"examples": [{"context": {"targetingKey": "visitor-42"}}]})

    # Validated by the endpoint, so that an unknown flag is reported before an invalid context.
    context: SkipValidation[FlagContext | None] = None

    def validate_context(self) -> FlagContext:
        try:
            return FlagContext.model_validate({} if self.context is None else self.context)
        except ValidationError as error:
            details = ({**detail, "loc": ("context", *detail["loc"][:1])} for detail in error.errors())
            raise InvalidInputError(format_validation_errors(details)) from None


class Flag(OutputModel):
    key: str
    variant: str
    value: JsonValue = None
    """The payload, or the variant's id if no variant has one. If omitted, the caller's default applies."""
    reason: FlagReason
    metadata: dict[str, str | float]


class FlagFailure(OutputModel):
    key: str | None = None
    code: str = Field(alias="errorCode")
    details: str = Field(alias="errorDetails")


class Flags(OutputModel):
    flags: list[Flag | FlagFailure]


def _serialize_error(error: BanditdError, **extra_fields: str) -> dict[str, str]:
    return {**extra_fields, "errorCode": _ERROR_CODES.get(type(error), "GENERAL"), "errorDetails": str(error)}


def _build_ofrep_error_response(error: BanditdError, path_parameters: tuple[str, ...]) -> JsonBytesResponse:
    """Return an error in OFREP's format, which uses 400 where the rest of the API uses 422."""
    extra_fields = {"key": path_parameters[0]} if path_parameters else {}
    problem = build_error_response(error)
    status = 400 if isinstance(error, InvalidInputError) else problem.status_code
    response = JsonBytesResponse(orjson.dumps(_serialize_error(error, **extra_fields)), status)
    response.raw_headers += [
        header for header in problem.raw_headers if header[0] in (b"retry-after", b"www-authenticate")
    ]
    return response


def _build_route_options(model: type[OutputModel]) -> dict[str, Any]:
    failures = {status: {"model": FlagFailure} for status in (400, 401, 403, 404, 413, 429, 503)}
    return {"fast_path": True, "response_model": model, "responses": failures}


router = Router("openfeature", error_handler=_build_ofrep_error_response)


# A key with a slash names no experiment, and this route gives it OFREP's error.
@router.route(
    "POST",
    "/ofrep/v1/evaluate/flags/{experiment_id:path}",
    CHOOSERS,
    fast_path=True,
    include_in_schema=False,
    name="evaluate_invalid_flag",
    response_model=None,
)
@router.route("POST", "/ofrep/v1/evaluate/flags/{experiment_id}", CHOOSERS, **_build_route_options(Flag))
async def evaluate_flag(
    context: ContextDependency, experiment_id: ExperimentId, body: FlagRequest
) -> JsonBytesResponse:
    """Evaluate one flag as `choose` does: the unit is enrolled, keeps its variant, and is counted once."""
    experiment = await get_visible_experiment(context, experiment_id)
    flag_context = body.validate_context()
    unit_request = flag_context.build_unit_request(record=True)
    [choice] = await context.engine.decisions.choose_variants(
        [experiment], unit_request, None, context.user_agent, context.connection
    )
    record_browser_choices(context, (choice,))
    return JsonBytesResponse(orjson.dumps(_serialize_flag(context, choice, flag_context.default_value)))


@router.route("POST", "/ofrep/v1/evaluate/flags", CHOOSERS, **_build_route_options(Flags))
async def evaluate_flags(context: ContextDependency, body: FlagRequest) -> JsonBytesResponse:
    """Enrol the unit in `context.experiments`. Without that field, look it up in all experiments instead.

    A look-up enrols nobody. The status is 304 if `If-None-Match` contains the response's `ETag`.
    """
    catalog, flag_context = context.engine.catalog, body.validate_context()
    requested_ids = flag_context.experiments
    is_refreshed = True
    if requested_ids is None or not all(find_visible_experiment(context, name) for name in requested_ids):
        is_refreshed = await catalog.try_refresh()
        if not catalog.is_loaded:  # FLAG_NOT_FOUND would be wrong: the flags may exist.
            raise UnavailableError("the database is unreachable, and this worker has no experiments loaded")
    if requested_ids is None:
        names = list_visible_ids(context)
        # A look-up makes no decision, so each chunk counts as one.
        charge_decisions(context, math.ceil(len(names) / limits.MAX_EXPERIMENTS_PER_CHOOSE))
    else:
        names = list(dict.fromkeys(requested_ids))
        charge_decisions(context, len(names))
    flags: list[dict[str, Any]] = []
    try:
        unit_request = flag_context.build_unit_request(record=requested_ids is not None)
    except _MissingTargetingKeyError as error:
        # A page may initialize its provider before it knows the visitor, and a 400 would fail that.
        flags = [_serialize_error(error, key=name) for name in names]
    else:
        # Evaluate in chunks, so that a look-up in thousands of experiments does not delay other requests.
        for start in range(0, len(names), limits.MAX_EXPERIMENTS_PER_CHOOSE):
            flags += await _evaluate_chunk(
                context, names[start : start + limits.MAX_EXPERIMENTS_PER_CHOOSE], unit_request, is_refreshed
            )
    response = JsonBytesResponse(orjson.dumps({"flags": flags}))
    etag = b'"%s"' % hashlib.blake2b(response.body, digest_size=12).hexdigest().encode()
    if etag in context.headers.get(b"if-none-match", b""):
        response.status_code, response.body, response.raw_headers = (
            304,
            b"",
            [(b"cache-control", b"no-store")],
        )
    response.raw_headers.append((b"etag", etag))
    return response


async def _evaluate_chunk(
    context: RequestContext, names: list[str], unit_request: UnitRequest, is_refreshed: bool
) -> list[dict[str, Any]]:
    experiments, flags = [], {}
    for name in names:
        try:
            experiments.append(require_visible_experiment(context, name))
        except NotFoundError as error:
            flags[name] = _serialize_error(error if is_refreshed else build_lookup_error(name), key=name)
    decisions = context.engine.decisions
    choices = await decisions.choose_variants(
        experiments, unit_request, None, context.user_agent, context.connection
    )
    if any(choice.reason == "degraded" and not choice.experiment.unreadable_reason for choice in choices):
        # The web provider would store the control over the visitor's variant. After an error it keeps that.
        raise UnavailableError("the database is unreachable, so the unit's variants are unknown")
    record_browser_choices(context, choices)
    for choice in choices:
        flags[choice.experiment.id] = _serialize_flag(context, choice)
    return [flags[name] for name in names]


def _serialize_flag(
    context: RequestContext, choice: Choice, default_value: JsonValue = None
) -> dict[str, Any]:
    experiment, variant_index = choice.experiment, choice.variant_index
    reason, decision_id, probability = choice.reason, choice.decision_id, choice.probability
    # The metadata does not distinguish "assigned" from "sticky", so that the ETag is stable between calls.
    metadata: dict[str, Any] = {"decision_id": decision_id} if decision_id else {"reason": reason}
    if decision_id and context.key.role != "browser":
        metadata["probability"] = probability
    if experiment not in _value_cache:
        _value_cache[experiment] = _encode_flag_values(experiment)
    values, substitute = _value_cache[experiment]
    flag = {
        "key": experiment.id,
        "variant": experiment.variant_ids[variant_index],
        "reason": _REASONS[reason],
        "value": values[variant_index],
        "metadata": metadata,
    }
    if flag["value"] is None:
        user_agent = context.headers.get(b"user-agent", b"")
        if default_value is not None:
            flag["value"] = default_value
        elif user_agent.startswith(_GO_AGENT):
            flag["reason"] = "DISABLED"
        elif not _CODE_DEFAULT_AGENTS.match(user_agent):
            flag["value"] = substitute
    return {name: value for name, value in flag.items() if value is not None}


_value_cache: WeakKeyDictionary[LoadedExperiment, tuple[list[object], JsonValue]] = WeakKeyDictionary()


def _encode_flag_values(experiment: LoadedExperiment) -> tuple[list[object], JsonValue]:
    """Return each variant's value, and the value to send in place of None to a provider that needs one."""
    variants = experiment.definition.variants
    initial_count = sum(variant.added_at == variants[0].added_at for variant in variants)
    payloads = [variant.payload for variant in variants]
    values = compute_flag_values(experiment.variant_ids, payloads, initial_count)
    # In a run that banditd 0.1 created, such a provider has been serving the caller's default until now.
    substitute = None if experiment.has_case_sensitive_ids else build_substitute_value(values)
    # The encoded payload is shared with the catalog, and takes far less memory than the parsed one.
    encoded_values: list[object] = [
        encoded_payload if isinstance(value, dict | list) else value
        for value, encoded_payload in zip(values, experiment.payloads, strict=True)
    ]
    return encoded_values, substitute
