"""The OpenAPI schema: FastAPI's, plus the security schemes and error responses of the dispatcher."""

from http import HTTPStatus
from typing import Any

from fastapi import FastAPI

from banditd.web.responses import Problem
from banditd.web.routing import ADMINS, EDITORS

DESCRIPTION = """
Call `choose` to get a variant and `reward` to report its outcome. Traffic shifts to the best variant.
Press **Authorize** and enter a key to try the routes. Errors are RFC 9457 problem details.
"""
_SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
    "query": {"type": "apiKey", "in": "query", "name": "key", "description": "For browser keys only."},
}


def install_schema_generator(app: FastAPI) -> None:
    """Make `app.openapi` extend the schema once, at its first call. FastAPI caches the result."""
    generate_base_schema = app.openapi

    def get_schema() -> dict[str, Any]:
        if not app.openapi_schema:
            _extend_schema(generate_base_schema())
        return generate_base_schema()

    app.openapi = get_schema  # type: ignore[method-assign]


def _extend_schema(schema: dict[str, Any]) -> None:
    components = schema["components"]
    components["securitySchemes"] = _SECURITY_SCHEMES
    components["schemas"]["Problem"] = Problem.model_json_schema()
    for unused_name in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(unused_name, None)
    content = {"application/problem+json": {"schema": {"$ref": "#/components/schemas/Problem"}}}
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            responses, roles = operation["responses"], operation["x-roles"]
            statuses = {408, 413, 503}
            if roles:
                statuses |= {400, 401, 403, 429}
                operation["description"] = f"{operation.get('description', '')}\n\nRoles: {', '.join(roles)}."
            if "{" in path or path == "/choose":
                statuses.add(404)
            if method != "get" and tuple(roles) in (ADMINS, EDITORS):
                statuses.add(409)
            if "{" in path and tuple(roles) == EDITORS:
                statuses.add(412)
                operation["description"] += " It gets a 412 if the header `If-Match` has an outdated `ETag`."
            if responses.pop("422", None):
                statuses.add(422)
            for status in sorted(statuses):
                responses.setdefault(
                    str(status), {"description": HTTPStatus(status).phrase, "content": content}
                )
