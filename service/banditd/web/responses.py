"""JSON responses, and the only mapping from exceptions to RFC 9457 problem details."""

from http import HTTPStatus

import orjson
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from banditd import errors
from banditd.validation import format_validation_errors

_STATUS_BY_ERROR: dict[type[errors.BanditdError], int] = {
    errors.MalformedRequestError: 400,
    errors.UnauthenticatedError: 401,
    errors.ForbiddenError: 403,
    errors.NotFoundError: 404,
    errors.RequestTimeoutError: 408,
    errors.ConflictError: 409,
    errors.PreconditionFailedError: 412,
    errors.PayloadTooLargeError: 413,
    errors.InvalidInputError: 422,
    errors.TooManyRequestsError: 429,
    errors.UnavailableError: 503,
}
_HEADER_BY_STATUS = {
    401: (b"www-authenticate", b"Bearer"),
    408: (b"connection", b"close"),
    429: (b"retry-after", b"10"),
    503: (b"retry-after", b"2"),
}
_JSON_CONTENT_TYPE = (b"content-type", b"application/json")
_PROBLEM_CONTENT_TYPE = (b"content-type", b"application/problem+json")
_NO_STORE = (b"cache-control", b"no-store")


class JsonBytesResponse(Response):
    """A response whose JSON body is already encoded. For speed, it skips `Response.__init__`."""

    background = None
    body: bytes

    def __init__(
        self, body: bytes, status: int = 200, content_type: tuple[bytes, bytes] = _JSON_CONTENT_TYPE
    ) -> None:
        self.body = body
        self.status_code = status
        self.raw_headers = [content_type, (b"content-length", b"%d" % len(body)), _NO_STORE]


class Problem(BaseModel):
    """RFC 9457 problem details."""

    type: str
    title: str
    status: int
    detail: str


def get_status_code(error: errors.BanditdError) -> int:
    return next(
        (status for error_type, status in _STATUS_BY_ERROR.items() if isinstance(error, error_type)), 503
    )


def build_problem_response(status: int, detail: str) -> JsonBytesResponse:
    body = {
        "type": "about:blank",
        "title": HTTPStatus(status).phrase,
        "status": status,
        "detail": detail.encode(errors="replace").decode(),  # orjson rejects lone surrogates.
    }
    response = JsonBytesResponse(orjson.dumps(body), status, _PROBLEM_CONTENT_TYPE)
    if status in _HEADER_BY_STATUS:
        response.raw_headers.append(_HEADER_BY_STATUS[status])
    return response


def build_error_response(error: errors.BanditdError) -> JsonBytesResponse:
    return build_problem_response(get_status_code(error), str(error))


def build_internal_error_response() -> JsonBytesResponse:
    return build_problem_response(500, "internal error; see the server log for the cause")


async def handle_exception(request: Request, error: Exception) -> JsonBytesResponse:
    """Convert an exception from a FastAPI route to problem details."""
    match error:
        case errors.BanditdError():
            return build_error_response(error)
        case RequestValidationError():
            # FastAPI starts each location with the part of the request, such as "body" or "query".
            details = ({**detail, "loc": detail["loc"][1:] or detail["loc"]} for detail in error.errors())
            return build_problem_response(422, format_validation_errors(details))
        case HTTPException():
            message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
            response = build_problem_response(error.status_code, message)
            response.headers.update(error.headers or {})
            return response
        case _:
            return build_internal_error_response()
