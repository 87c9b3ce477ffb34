"""The routes of Segment's HTTP tracking API: their authentication, compression and responses."""

import base64
import gzip
import io
import json
import zlib
from contextlib import suppress
from typing import Any, Literal, get_args

import orjson
from fastapi import Request
from prometheus_client import Counter

from banditd import limits
from banditd.engine.engine import Engine
from banditd.errors import ForbiddenError, MalformedRequestError, UnauthenticatedError
from banditd.integrations.segment.messages import compute_clock_skew
from banditd.integrations.segment.recorder import Message, record_messages, record_unreported_rejections
from banditd.integrations.webhooks import Delivery, log_delivery
from banditd.runtime.clock import get_datetime
from banditd.validation import OutputModel
from banditd.web.auth import Authenticator
from banditd.web.rate_limit import get_client_address
from banditd.web.request_body import check_body_size
from banditd.web.responses import JsonBytesResponse
from banditd.web.routing import SERVERS, EngineDependency, Router

Call = Literal["batch", "track", "identify", "alias", "page", "screen", "group"]

_EXAMPLES: dict[Call, dict[str, Any]] = {
    "batch": {"batch": [{"type": "track", "userId": "user-7", "event": "Signed Up"}]},
    "track": {
        "userId": "user-7",
        "event": "Order Completed",
        "properties": {"order_id": 1001, "total": 59.9},
    },
    "identify": {"userId": "user-7", "anonymousId": "visitor-42"},
    "alias": {"userId": "user-7", "previousId": "visitor-42"},
}
"""The calls that can have an effect. The others are accepted, so that their senders report no failure."""

router = Router("segment")
_message_counter = Counter("banditd_segment_messages_total", "Segment messages, by outcome.", ["outcome"])


class MessageResult(OutputModel):
    index: int
    status: str
    """The status of a reward or a link, or `ignored`."""
    detail: str | None = None


class MessageResults(OutputModel):
    success: bool
    results: list[MessageResult]


def _register_route(call: Call) -> None:
    body = {"content": {"application/json": {"schema": {"type": "object"}, "example": _EXAMPLES.get(call)}}}

    # The dispatcher checks no key for these routes, because the write key may be in a compressed body.
    @router.route(
        "POST",
        f"/v1/{call}",
        (),
        name=f"segment_{call}",
        response_model=MessageResults,
        include_in_schema=call in _EXAMPLES,
        openapi_extra={"requestBody": body, "security": [{"bearer": []}], "x-roles": list(SERVERS)},
    )
    async def receive_messages(engine: EngineDependency, request: Request) -> JsonBytesResponse:
        """Receive Segment's messages. The write key is a server key."""
        has_header_key = await _check_write_key(request, _get_header_key(request))
        fields = _parse_body(await request.body() or b"{}", request.headers.get("content-encoding", ""))
        if not (has_header_key or await _check_write_key(request, fields.get("writeKey"))):
            raise UnauthenticatedError(
                "send a server key as the user name of Basic authentication, or as writeKey in the body"
            )
        raw_messages = fields.get("batch") if call == "batch" else [fields | {"type": call}]
        if not isinstance(raw_messages, list) or len(raw_messages) > limits.MAX_EVENTS_PER_BATCH:
            raise MalformedRequestError(
                f"must be a list of up to {limits.MAX_EVENTS_PER_BATCH:,} messages", field="batch"
            )
        clock_skew = compute_clock_skew(fields.get("sentAt"), get_datetime())
        return _build_response(engine, await record_messages(engine, raw_messages, clock_skew))


def _get_header_key(request: Request) -> str | None:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).decode().removesuffix(":")
    if scheme.lower() == "bearer":
        return credentials
    return request.headers.get("x-api-key")


async def _check_write_key(request: Request, secret: object) -> bool:
    """Return whether there is a key. Raise unless it is a valid server key."""
    if not (secret and isinstance(secret, str)):
        return False
    authenticator: Authenticator = request.state.authenticator
    encoded_secret = secret.strip().encode(errors="replace")
    key = await authenticator.verify_secret(encoded_secret, get_client_address(request.scope))
    if key.role not in SERVERS:
        raise ForbiddenError(f"the write key must have the role {' or '.join(SERVERS)}, not {key.role}")
    return True


def _parse_body(body: bytes, content_encoding: str) -> dict[str, Any]:
    try:
        if content_encoding.strip().lower() == "gzip":
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(limits.MAX_BODY_BYTES + 1)
            check_body_size(len(body), limits.MAX_BODY_BYTES)
        # Unlike the faster parsers, this one accepts a NaN or a lone surrogate, which libraries pass on from
        # any property. One of those must not fail the whole batch.
        fields = json.loads(body)
    except (EOFError, OSError, zlib.error) as error:
        raise MalformedRequestError(f"the body is not valid gzip: {error}") from None
    except (RecursionError, ValueError) as error:
        raise MalformedRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise MalformedRequestError("the body must be a JSON object")
    return fields


def _build_response(engine: Engine, messages: list[Message]) -> JsonBytesResponse:
    """Return 200, or raise if every message was rejected.

    Segment's libraries ignore the body of a 200. After a 400 they report the whole batch as failed, and an
    application that resends it under new message ids would count its valid refunds twice.
    """
    results = []
    for index, message in enumerate(messages):
        status, detail = message.result
        _message_counter.labels(status).inc()
        results.append({"index": index, "status": status, **({"detail": detail} if detail else {})})
        if status in ("rejected", "unconverted"):
            message_id = message.fields.get("messageId") if isinstance(message.fields, dict) else None
            delivery = Delivery(message.event_name, message_id if isinstance(message_id, str) else None)
            log_delivery(engine, "segment", delivery, status, detail)
    if results and all(result["status"] == "rejected" for result in results):
        raise MalformedRequestError(str(results[0]["detail"]))
    record_unreported_rejections(engine, messages)
    return JsonBytesResponse(orjson.dumps({"success": True, "results": results}))


for _call in get_args(Call):
    _register_route(_call)
