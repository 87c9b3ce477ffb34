"""Every route against every role. The table is a fixed copy, so any change to a route's roles fails."""

import re
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.process import wait_until

ADMINS, EDITORS, SERVERS = "admin", "admin editor", "admin server"
READERS, CHOOSERS = "admin editor server reader", "admin server browser"
NO_KEY = ""
ROLES_BY_ROUTE = {
    "POST /experiments/{}/choose": CHOOSERS,
    "POST /choose": CHOOSERS,
    "POST /ofrep/v1/evaluate/flags": CHOOSERS,
    "POST /ofrep/v1/evaluate/flags/{}": CHOOSERS,
    "POST /experiments/{}/reward": CHOOSERS,
    "POST /rewards": SERVERS,
    "POST /rewards/batch": SERVERS,
    "POST /refunds": SERVERS,
    "POST /experiments/{}/preferences": SERVERS,
    "DELETE /units/{}": ADMINS,
    "POST /units/erase": ADMINS,
    "POST /units/link": CHOOSERS,
    "POST /experiments/{}/variants/{}/resume": EDITORS,
    "GET /experiments/{}/export/decisions.parquet": READERS,
    "GET /experiments/{}/export/rewards.parquet": READERS,
    "GET /experiments/{}/export/rankings.parquet": READERS,
    "POST /decisions/batch": SERVERS,
    "GET /experiments": READERS,
    "POST /experiments/{}/explain": READERS,
    "GET /experiments/{}/programme": READERS,
    "GET /exclusion-groups": READERS,
    "GET /experiments/{}": READERS,
    "GET /experiments/{}/stats": READERS,
    "GET /experiments/{}/history": READERS,
    "GET /experiments/{}/changes": READERS,
    "GET /experiments/{}/export/decisions.csv": READERS,
    "GET /experiments/{}/export/rewards.csv": READERS,
    "GET /experiments/{}/export/rankings.csv": READERS,
    "POST /v1/batch": SERVERS,
    "POST /v1/track": SERVERS,
    "POST /v1/identify": SERVERS,
    "POST /v1/alias": SERVERS,
    "GET /metrics": READERS,
    "GET /stats": READERS,
    "POST /plan": READERS,
    "GET /webhooks/deliveries": READERS,
    "GET /exchange-rates": READERS,
    "PUT /exchange-rates": ADMINS,
    "POST /experiments": EDITORS,
    "PATCH /experiments/{}": EDITORS,
    "DELETE /experiments/{}": EDITORS,
    "POST /experiments/{}/variants": EDITORS,
    "DELETE /experiments/{}/variants/{}": EDITORS,
    "GET /notifications": READERS,
    "POST /notifications/test": ADMINS,
    "POST /notifications/{}/retry": ADMINS,
    "POST /experiments/{}/start": EDITORS,
    "POST /experiments/{}/restart": EDITORS,
    "POST /experiments/{}/pause": EDITORS,
    "POST /experiments/{}/resume": EDITORS,
    "POST /experiments/{}/finish": EDITORS,
    "GET /changes": ADMINS,
    "GET /keys": ADMINS,
    "POST /keys": ADMINS,
    "DELETE /keys/{}": ADMINS,
    "GET /healthz": NO_KEY,
    "GET /readyz": NO_KEY,
    "POST /webhooks/stripe": NO_KEY,
    "POST /webhooks/shopify": NO_KEY,
}


def get_statuses(client, **options):
    """Return each route's status for a request whose path parameters name no existing resource."""
    return {
        route: client.request(*route.replace("{}", "absent").split(), **options).status_code
        for route in ROLES_BY_ROUTE
    }


def test_role_table_matches_the_openapi_schema(embedded):
    documented = {
        f"{method.upper()} {re.sub(r'{[^}]*}', '{}', path)}": " ".join(operation["x-roles"])
        for path, operations in embedded.api.get("/openapi.json").json()["paths"].items()
        for method, operation in operations.items()
    }
    assert documented == ROLES_BY_ROUTE


@pytest.mark.parametrize("role", ["admin", "editor", "server", "reader", "browser"])
def test_role_gets_403_on_all_routes_but_its_own(embedded, role):
    statuses = get_statuses(embedded.create_client(embedded.api.create_key(role)))
    forbidden_routes = {
        route for route, roles in ROLES_BY_ROUTE.items() if roles and role not in roles.split()
    }
    assert {route for route, status in statuses.items() if status == 403} == forbidden_routes
    assert not [route for route, status in statuses.items() if status == 401 or status >= 500]


def test_editor_gets_403_on_every_change_when_experiment_is_outside_its_patterns(embedded):
    statuses = get_statuses(embedded.create_client(embedded.api.create_key("editor", experiments=["shop.*"])))
    assert statuses.pop("POST /experiments") == 422  # Its id is in the body.
    assert {route for route, status in statuses.items() if status != 403} == {
        route for route, roles in ROLES_BY_ROUTE.items() if roles in (READERS, NO_KEY)
    }


def test_key_gets_401_on_all_routes_when_it_has_expired(embedded):
    expires_at = (datetime.now(UTC) + timedelta(seconds=1.5)).isoformat()
    roles = ("admin", "browser")
    admin_key, browser_key = (embedded.api.create_key(role, expires_at=expires_at) for role in roles)
    client = embedded.create_client(admin_key)
    wait_until(lambda: "expired at" in client.get("/stats").text)
    for statuses in (
        get_statuses(client),
        get_statuses(embedded.create_client(None), params={"key": browser_key}),
    ):
        assert {statuses[route] for route, roles in ROLES_BY_ROUTE.items() if roles} == {401}


def test_only_probes_and_webhooks_need_no_key(embedded):
    statuses = get_statuses(embedded.create_client(None))
    assert {route for route, status in statuses.items() if status != 401} == {
        route for route, roles in ROLES_BY_ROUTE.items() if not roles
    }


def test_head_requires_the_same_role_as_get(embedded):
    clients = (
        embedded.create_client(None),
        embedded.create_client(embedded.api.create_key("reader")),
        embedded.api,
    )
    assert [client.head("/keys").status_code for client in clients] == [401, 403, 200]


def test_secret_key_in_the_query_string_gets_401(embedded):
    statuses = get_statuses(embedded.create_client(None), params={"key": embedded.api.create_key("admin")})
    assert {statuses[route] for route, roles in ROLES_BY_ROUTE.items() if roles} == {401}


@pytest.mark.parametrize(
    "path", ["/keys/", "//keys", "/%6beys", "/keys%0a", "/KEYS", "/keys;", "/healthz/%2e%2e/keys"]
)
def test_alternative_path_spelling_does_not_bypass_authentication(embedded, path):
    for method in ("GET", "HEAD", "OPTIONS"):
        assert embedded.create_client(None).request(method, embedded.url + path).status_code in (
            401,
            404,
            405,
        )


def test_keys_never_appear_in_logs(service, api):
    experiment, keys = api.create_experiment(), [api.create_key(role) for role in ("server", "browser")]
    keys += ["bd_server_a_key_with_a_typo", service.settings["admin_key"]]
    for key in keys:
        for body in (b"{}", b"{"):
            service.create_client(key).post(f"/experiments/{experiment}/choose", content=body)
            service.create_client(None).post(f"/experiments/{experiment}/choose?key={key}", content=body)
        service.create_client(None).get(f"/nowhere?key={key}", headers={"x-api-key": key})
    output = service.log + api.get("/changes").text + api.get("/metrics").text
    assert [key for key in keys if key in output] == []
