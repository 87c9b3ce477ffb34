"""Sessions and forms on two instances behind an HTTPS proxy, and during a database outage."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

from tests.console.console_client import ConsoleClient, HtmlPage, get_results_path
from tests.support.browser import launch_chromium
from tests.support.caddy import Caddy
from tests.support.process import wait_until
from tests.support.proxy import Proxy
from tests.support.service import ADMIN_KEY, LongTimeoutService


@pytest.fixture(scope="module")
def deployment(postgres):
    """Caddy sends consecutive requests to different instances. Neither instance lists it as trusted."""
    with ExitStack() as stack:
        proxy = stack.enter_context(Proxy(postgres.port))
        url = postgres.create_proxied_database(proxy)
        instances = [stack.enter_context(LongTimeoutService(database_url=url).launch()) for _ in range(2)]
        caddy = stack.enter_context(Caddy(*(instance.wait_until_ready() for instance in instances)))
        yield SimpleNamespace(proxy=proxy, instances=instances, caddy=caddy, api=instances[0].api)
        assert not any("Traceback" in instance.log for instance in instances)


@pytest.fixture
def console(deployment):
    with ConsoleClient(deployment.caddy) as client:
        client.sign_in()
        yield client


@contextmanager
def disconnect_database(deployment):
    def wait_for_status(status):
        for instance in deployment.instances:
            wait_until(lambda instance=instance: instance.api.get("/readyz").json()["ledger"] == status)

    with deployment.proxy.disconnect():
        wait_for_status("down")
        yield
    wait_for_status("up")


def copy_cookie(client):
    [(name, value)] = client.cookies.items()
    return {"cookie": f"{name}={value}"}


def count_accepting_instances(client, cookie_headers):
    responses = [client.get("/console/new", headers=cookie_headers, follow_redirects=False) for _ in range(2)]
    return sum(response.status_code == 200 for response in responses)


def test_browser_signs_in_creates_an_experiment_and_signs_out(deployment):
    with launch_chromium() as browser:
        context = browser.new_context(ignore_https_errors=True)
        page = context.new_page()
        page.goto(f"{deployment.caddy.url}/console/new")
        page.fill("[name=key]", ADMIN_KEY)
        page.get_by_role("button", name="Sign in").click()
        for name, text in {"id": "proxied", "variants.0.id": "blue", "variants.1.id": "orange"}.items():
            page.fill(f"[name='{name}']", text)
        page.get_by_role("button", name="Create and start").click()

        # A page that is served over HTTPS cannot load a script from an http:// address.
        assert f"{deployment.caddy.url}/banditd.js" in page.text_content("#snippet-Browser")
        assert [cookie["secure"] for cookie in context.cookies()] == [True]
        page.get_by_role("button", name="Sign out").click()
        page.get_by_text("You are signed out.").wait_for()
        assert context.cookies() == []


def test_saved_settings_appear_immediately_on_the_other_instance(deployment, console):
    path = f"{get_results_path(deployment.api.create_experiment())}/settings"
    for description in ("first", "second", "third"):
        assert (
            console.submit_form(path, "Save changes", {"description": description}).read_text(".description")
            == description
        )


def test_sign_out_ends_a_copied_cookie_immediately_on_every_instance(console):
    cookie_headers = copy_cookie(console)
    assert count_accepting_instances(console, cookie_headers) == 2
    console.submit_form("/console/new", "Sign out")
    assert count_accepting_instances(console, cookie_headers) == 0


def test_revoked_key_cannot_submit_an_open_form_but_can_sign_out(deployment, console):
    api = deployment.api
    key, experiment = api.request_json("POST", "/keys", {"role": "admin"}), api.create_experiment()
    console.sign_in(key["key"])
    fields = {"token": console.open_page("/console/new").get_field_value("token")}
    api.request_json("DELETE", f"/keys/{key['id']}")

    statuses = [
        console.post(f"{get_results_path(experiment)}/pause", data=fields).status_code for _ in range(2)
    ]
    assert statuses == [401, 401]
    page = HtmlPage.from_response(console.post("/console/sign-out", data=fields))
    assert (page.read_text("[role=status]"), dict(console.cookies)) == ("You are signed out.", {})


def test_forms_report_an_outage_and_keep_their_input(deployment, console):
    key = deployment.api.request_json("POST", "/keys", {"role": "server"})
    path = f"{get_results_path(deployment.api.create_experiment())}/settings"
    for _ in deployment.instances:
        console.open_page(path)
    with disconnect_database(deployment):
        for _ in deployment.instances:
            page = console.submit_form(path, "Save changes", {"description": "typed during the outage"})
            assert (page.status, page.read_text("textarea")) == (503, "typed during the outage")
        fields = {"token": page.get_field_value("token")}
        assert console.post(f"/console/keys/{key['id']}/revoke", data=fields).status_code == 503
        assert deployment.api.delete(f"/keys/{key['id']}").status_code == 503
    assert console.post(f"/console/keys/{key['id']}/revoke", data=fields).status_code == 200
    for instance in deployment.instances:
        client = instance.create_client(key["key"])
        wait_until(lambda client=client: client.get("/experiments").status_code == 401)


def test_sign_out_during_an_outage_ends_a_copied_cookie_after_it(deployment, console):
    cookie_headers = copy_cookie(console)
    with disconnect_database(deployment):
        page = console.submit_form("/console/new", "Sign out")
        assert ("database is unreachable" in page.read_text("[role=status]"), dict(console.cookies)) == (
            True,
            {},
        )
        assert count_accepting_instances(console, cookie_headers) == 1
    wait_until(lambda: count_accepting_instances(console, cookie_headers) == 0)
