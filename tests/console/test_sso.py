"""Single sign-on against a real provider, and every console route against every kind of session."""

import re
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from playwright.sync_api import expect

from banditd.console import router
from tests.console.console_client import ConsoleClient, HtmlPage, get_results_path
from tests.support.browser import launch_chromium
from tests.support.oidc_provider import OidcProvider
from tests.support.process import wait_until
from tests.support.service import LongTimeoutService

ROLE_MAPPING = "ops=admin, shop=editor:checkout.*, cart=editor:cart.*, staff=reader"
PUBLIC_PATH_PATTERN = r"/|/console/(experiments|sign-in|sign-out|sso.*|assets/.*)?"
ADMIN_PATH_PATTERN = r"/console/(keys.*|changes)"


@pytest.fixture(scope="module")
def servers():
    provider = OidcProvider()
    service = LongTimeoutService(workers=2, oidc_roles=ROLE_MAPPING, **provider.service_settings)
    provider.redirect_uri = f"{service.url}/console/sso/callback"
    with provider, service:
        yield provider, service
        assert "Traceback" not in service.log


@pytest.fixture
def service(servers):
    return servers[1]


@pytest.fixture
def create_client(service):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(ConsoleClient(service))


def fetch_callback_url(client, login):
    """Complete the provider's login and consent forms, and return the URL to which it redirects."""
    response = client.get("/console/sso")
    response = client.post(response.url, data={"prompt": "login", "login": login, "password": "any"})
    response = client.post(response.url, data={"prompt": "consent"}, follow_redirects=False)
    return client.get(response.headers["location"], follow_redirects=False).headers["location"]


def sign_in_with_sso(client, login):
    return client.open_page(fetch_callback_url(client, login))


def list_refused_routes(client, token, statuses=(403,)):
    """Request every console route for an experiment that no editor's patterns match."""
    return {
        f"{method} {path}"
        for method, path in list_private_routes()
        if client.request(
            method, re.sub(r"{[^}]*}", "absent", path), data={"token": token}, follow_redirects=False
        ).status_code
        in statuses
    }


def list_private_routes():
    routes = router.api_router.routes
    pairs = [(method, route.path) for route in routes for method in route.methods]
    return [(method, path) for method, path in pairs if not re.fullmatch(PUBLIC_PATH_PATTERN, path)]


def test_person_signs_in_with_browser_and_is_named_in_the_log(service):
    experiment = service.api.create_experiment(id="checkout.button")
    with launch_chromium() as browser, browser.new_page() as page:
        page.goto(service.url + get_results_path(experiment))
        page.get_by_role("link", name="Continue with single sign-on").click()
        page.locator("[name=login]").fill("ada+staff+shop")
        page.locator("[name=password]").fill("any")
        page.get_by_role("button", name="Sign-in").click()
        page.get_by_role("button", name="Continue").click()
        page.get_by_role("button", name="Pause").click()
        expect(page.locator("#changes li").first).to_contain_text("ADA (ada@shop.example)")
        cookies = [
            cookie for cookie in page.context.cookies(page.url) if cookie["name"].startswith("banditd")
        ]
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_role("status")).to_contain_text("signed out")
        page.context.add_cookies(cookies)
        page.goto(f"{service.url}/console")
        expect(page.locator("h1")).to_have_text("Sign in")


@pytest.mark.parametrize(
    ("role", "login"), [("admin", "a+staff+ops"), ("editor", "b+shop"), ("reader", "c+staff")]
)
def test_session_gets_403_on_all_routes_beyond_its_role(service, create_client, role, login):
    sso_client, key_client = create_client(), create_client()
    sso_token = sign_in_with_sso(sso_client, login).get_field_value("token")
    key = service.api.create_key(role, experiments=["checkout.*"] if role == "editor" else None)
    refused_routes = list_refused_routes(key_client, key_client.sign_in(key).get_field_value("token"))
    assert list_refused_routes(sso_client, sso_token) == refused_routes
    restricted_routes = {
        f"{method} {path}"
        for method, path in list_private_routes()
        if (method == "POST" or re.fullmatch(ADMIN_PATH_PATTERN, path))
        and not path.endswith("/explain")  # It changes nothing, and uses POST to keep unit ids out of URLs.
        and not (role == "editor" and path.startswith("/console/new"))
    }
    assert refused_routes == set() if role == "admin" else refused_routes >= restricted_routes
    assert not refused_routes & {"GET /console", "GET /console/experiments/{experiment_id}/settings"}
    assert sso_client.get("/experiments").status_code == 401


def test_session_ends_on_all_routes_when_its_key_expires(service, create_client):
    client, expires_at = create_client(), datetime.now(UTC) + timedelta(seconds=3)
    key = service.api.create_key("admin", expires_at=expires_at.isoformat())
    token = client.sign_in(key).get_field_value("token")
    wait_until(lambda: client.open_page("/console").read_text("h1") == "Sign in")
    assert len(list_refused_routes(client, token, (303, 401))) == len(list_private_routes())
    assert "expired at" in client.sign_in(key).get_field_errors()["key"]


@pytest.mark.parametrize(
    ("login", "expected"), [("eve+Ops+guests", "(Ops, guests)"), ("eve", "no 'groups' claim")]
)
def test_person_gets_no_session_when_no_group_has_a_role(create_client, login, expected):
    client = create_client()
    page = sign_in_with_sso(client, login)
    assert (page.status, expected in page.read_text("[role=alert]")) == (403, True)
    assert client.open_page("/console").read_text("h1") == "Sign in"


def test_callback_is_refused_when_it_is_repeated_or_opened_in_another_browser(create_client):
    client = create_client()
    callback_url = fetch_callback_url(client, "ada+ops")
    assert "began in another browser" in create_client().open_page(callback_url).read_text("[role=alert]")
    assert client.open_page(callback_url).read_text("h1") == "Experiments"
    assert client.open_page(callback_url).status == 401


def test_callback_shows_provider_error_only_when_state_matches(create_client):
    client = create_client()
    state = httpx.URL(client.get("/console/sso", follow_redirects=False).headers["location"]).params["state"]
    path = "/console/sso/callback?error=access_denied&state="
    assert "access_denied" not in client.open_page(f"{path}other").read_text("[role=alert]")
    assert "access_denied" in client.open_page(path + state).read_text("[role=alert]")


def test_provider_outage_is_explained_while_keys_and_sessions_keep_working(servers, create_client):
    provider, service = servers
    signed_in_client, returning_client, new_client = create_client(), create_client(), create_client()
    sign_in_with_sso(signed_in_client, "ada+ops")
    callback_url = fetch_callback_url(returning_client, "bob+ops")
    provider.kill()
    try:
        for page in (returning_client.open_page(callback_url), new_client.open_page("/console/sso")):
            assert (page.status, f"{provider.url} is unreachable" in page.read_text("[role=alert]")) == (
                503,
                True,
            )
        page = new_client.submit_html(page, "Sign in", {"key": service.api.create_key("reader")})
        assert page.read_text("h1") == "Experiments"
        assert HtmlPage.from_response(signed_in_client.get("/console/keys")).status == 200
    finally:
        provider.start()
