"""The route that links two unit ids."""

from typing import Literal

import orjson
from pydantic import ConfigDict, Field

from banditd import limits
from banditd.domain.link_tokens import check_generated_alias, check_link_token
from banditd.domain.requests import Id
from banditd.domain.unit_ids import is_placeholder_id
from banditd.errors import ConflictError, ForbiddenError, InvalidInputError
from banditd.runtime.clock import get_datetime, get_time
from banditd.validation import InputModel, OutputModel
from banditd.web.responses import JsonBytesResponse
from banditd.web.routing import CHOOSERS, SERVERS, ContextDependency, Router

router = Router("units")


class Link(InputModel):
    model_config = ConfigDict(json_schema_extra={"examples": [{"unit_id": "user-7", "alias": "visitor-42"}]})

    unit_id: Id
    """The lasting id, such as that of an account."""
    alias: Id
    """Another id of the same person, such as the visitor id of one device."""
    token: str | None = Field(None, max_length=200)
    """Required with a browser key. The back end signs it for `unit_id`."""


class Linked(OutputModel):
    status: Literal["linked", "duplicate"]
    """`duplicate` if the ids already were one unit."""


@router.route("POST", "/units/link", CHOOSERS, fast_path=True, response_model=Linked)
async def link_unit(context: ContextDependency, body: Link) -> JsonBytesResponse:
    """Make two ids one unit, in present and future experiments. It is safe to repeat.

    An alias that belongs to another unit gets a 409.
    """
    for field in ("unit_id", "alias"):
        if is_placeholder_id(getattr(body, field)):
            raise InvalidInputError('is a placeholder such as "undefined"; send a real id', field=field)
    is_trusted = context.key.role != "browser"
    if not is_trusted:
        await _check_browser_link(context, body)
    [status] = await context.engine.links.link_units([(body.unit_id, body.alias)], is_trusted=is_trusted)
    if status == "conflict":
        raise ConflictError(
            "belongs to another unit; give this device a new id, and link that", field="alias"
        )
    if status == "limit":
        raise ConflictError(
            f"already has {limits.MAX_ALIASES_PER_UNIT} aliases, which is the limit", field="unit_id"
        )
    return JsonBytesResponse(orjson.dumps({"status": status}))


async def _check_browser_link(context: ContextDependency, body: Link) -> None:
    catalog = context.engine.catalog

    def check_token() -> None:
        digests = (
            digest
            for digest, key in catalog.keys.items()
            if key.role in SERVERS and not key.has_expired(get_datetime())
        )
        check_link_token(body.token, body.unit_id, digests, get_time())

    try:
        check_token()
    except ForbiddenError:
        await catalog.try_refresh()  # Another worker may just have created the key that signed it.
        check_token()
    check_generated_alias(body.unit_id, body.alias)
