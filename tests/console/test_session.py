import httpx
import pytest

from tests.console.console_client import ConsoleClient, HtmlPage, get_results_path
from tests.support.process import wait_until
from tests.support.service import ADMIN_KEY


def build_mutating_forms(experiment, key_id):
    """Return valid fields, by path, for every form that changes state."""
    return {
        "/console/new": {"id": f"{experiment}-2", "variants.0.id": "a, b"},
        f"{get_results_path(experiment)}/pause": {},
        f"{get_results_path(experiment)}/resume": {},
        f"{get_results_path(experiment)}/settings": {"policy": "ucb"},
        f"{get_results_path(experiment)}/retire": {"variant": "orange"},
        f"{get_results_path(experiment)}/ship": {"winner": "blue"},
        f"{get_results_path(experiment)}/delete": {"id": experiment},
        "/console/keys": {"role": "admin"},
        f"/console/keys/{key_id}/revoke": {},
    }


def test_sign_in_redirects_to_requested_page(anonymous_client, api):
    experiment = api.create_experiment()
    assert anonymous_client.open_page("/").read_text("h1") == "Sign in"
    assert (
        anonymous_client.submit_form(
            get_results_path(experiment), "Sign in", {"key": f" {ADMIN_KEY}\n"}
        ).read_text("h1")
        == experiment
    )


@pytest.mark.parametrize("next_url", ["https://shop.example", "//shop.example", "/docs"])
def test_sign_in_redirects_to_console_when_next_url_is_outside_it(anonymous_client, next_url):
    fields = {"key": ADMIN_KEY, "next": next_url}
    assert (
        anonymous_client.post("/console/sign-in", data=fields, follow_redirects=False).headers["location"]
        == "/console"
    )


def test_sign_in_shows_field_error_when_key_is_missing_unknown_or_public(anonymous_client, api):
    for key, status, expected_message in [
        ("", 422, "Paste"),
        ("wrông", 401, "unknown"),
        (api.create_key("browser"), 403, "public"),
    ]:
        page = anonymous_client.sign_in(key)
        assert (page.status, expected_message in page.get_field_errors()["key"]) == (status, True)
    assert not anonymous_client.cookies


def test_cookie_has_security_attributes_and_hides_key(anonymous_client):
    def fetch_cookie(origin):
        headers = {"origin": origin, "sec-fetch-site": "same-origin"}
        response = anonymous_client.post(
            "/console/sign-in", data={"key": ADMIN_KEY}, headers=headers, follow_redirects=False
        )
        return response.headers["set-cookie"]

    http_cookie = fetch_cookie("http://banditd.example")
    assert {"HttpOnly", "SameSite=lax", "Path=/console"} <= set(http_cookie.split("; "))
    assert ADMIN_KEY not in http_cookie
    assert "; Secure" not in http_cookie
    assert "; Secure" in fetch_cookie("https://banditd.example")


def test_cookie_is_rejected_when_sent_to_api_or_corrupted(admin_client, anonymous_client):
    [(name, value)] = admin_client.cookies.items()

    def fetch_status(path, cookie):
        return anonymous_client.get(
            path, headers={"cookie": f"{name}={cookie}"}, follow_redirects=False
        ).status_code

    assert (fetch_status("/console", value), fetch_status("/experiments", value)) == (200, 401)
    assert {
        fetch_status("/console", cookie)
        for cookie in (value[:-8], "x." + value, value.partition(".")[0] + ".x")
    } == {303}


@pytest.mark.parametrize("termination", ["revoked", "signed out"])
def test_session_is_valid_on_every_replica_until_terminated(production, replica, termination):
    key = production.api.request_json("POST", "/keys", {"role": "reader"})
    with ConsoleClient(production) as client:
        client.sign_in(key["key"])
        [(name, value)] = client.cookies.items()
        load_balancer_headers = {
            "host": httpx.URL(production.url).netloc.decode(),
            "cookie": f"{name}={value}",
        }
        replica_client = replica.create_client(None)
        assert replica_client.get("/console", headers=load_balancer_headers).status_code == 200
        if termination == "revoked":
            production.api.request_json("DELETE", f"/keys/{key['id']}")
        else:
            client.submit_form("/console", "Sign out")
        assert client.open_page("/console").read_text("h1") == "Sign in"
        wait_until(lambda: replica_client.get("/console", headers=load_balancer_headers).status_code == 303)


def test_sign_out_invalidates_copied_cookie_but_not_other_sessions(admin_client, anonymous_client):
    [(name, value)] = admin_client.cookies.items()
    copied_cookie_headers = {"cookie": f"{name}={value}"}
    assert (
        HtmlPage.from_response(anonymous_client.get("/console", headers=copied_cookie_headers)).read_text(
            "h1"
        )
        == "Experiments"
    )
    anonymous_client.sign_in()
    assert (
        admin_client.submit_form("/console", "Sign out").read_text("[role=status]") == "You are signed out."
    )
    assert admin_client.open_page("/console").read_text("h1") == "Sign in"
    assert (
        HtmlPage.from_response(admin_client.get("/console", headers=copied_cookie_headers)).read_text("h1")
        == "Sign in"
    )
    assert anonymous_client.open_page("/console").read_text("h1") == "Experiments"


@pytest.mark.parametrize("role", ["reader", "server"])
def test_changes_are_forbidden_when_role_is_not_admin(anonymous_client, api, role):
    experiment, key = api.create_experiment(), api.request_json("POST", "/keys", {"role": role})
    anonymous_client.sign_in(key["key"])
    page, changes_before = (
        anonymous_client.open_page(f"{get_results_path(experiment)}/settings"),
        api.request_json("GET", "/changes"),
    )
    assert [button.get_text() for button in page.select("form button:not([type])")] == ["Sign out"]
    for path, fields in build_mutating_forms(experiment, key["id"]).items():
        assert (
            anonymous_client.post(path, data=fields | {"token": page.get_field_value("token")}).status_code
            == 403
        )
    assert {
        anonymous_client.open_page(path).status
        for path in ("/console/keys", "/console/changes", "/console/new")
    } == {403}
    assert api.request_json("GET", "/changes") == changes_before


def test_form_is_rejected_when_origin_token_or_session_is_invalid(admin_client, anonymous_client, api):
    forms = build_mutating_forms(
        api.create_experiment(), api.request_json("POST", "/keys", {"role": "reader"})["id"]
    )
    token, changes_before = (
        {"token": admin_client.open_page("/console").get_field_value("token")},
        api.request_json("GET", "/changes"),
    )
    cross_origin_headers = [
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"sec-fetch-site": "same-site"},
    ]
    for path, fields in forms.items():
        assert {
            admin_client.post(path, data=fields | token, headers=headers).status_code
            for headers in cross_origin_headers
        } == {403}
        assert admin_client.post(path, data=fields).status_code == 403
        assert (
            "Nothing was changed"
            in HtmlPage.from_response(anonymous_client.post(path, data=fields | token)).read_text()
        )
    assert (
        anonymous_client.post(
            "/console/sign-in", data={"key": ADMIN_KEY}, headers=cross_origin_headers[0]
        ).status_code
        == 403
    )
    assert api.request_json("GET", "/changes") == changes_before
    assert {admin_client.post(path, data=fields | token).status_code for path, fields in forms.items()} == {
        200
    }
