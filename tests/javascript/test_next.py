"""The React bindings and the server client in a production build of a Next.js app."""

import json
import os
import secrets
import shutil
import subprocess
from contextlib import closing
from pathlib import Path
from urllib.parse import urlencode

import pytest

from banditd.client import Client
from tests.javascript.visitor import BROWSER_REWARD, Visitor, report_purchase, wait_for_conversion
from tests.support.process import Server, wait_until
from tests.support.programs import ROOT
from tests.support.relay import run_relay

NEXT = ROOT / "node_modules/.bin/next"
NEXT_ENVIRONMENT = {"NEXT_TELEMETRY_DISABLED": "1"}
READ_INPUT = "document.querySelector('input')?.value"
READ_BUTTON = "document.querySelector('#buy')?.textContent"


class NextApp(Server):
    def __init__(self, app_directory, **environment):
        super().__init__()
        self.app_directory, self.extra_environment = app_directory, NEXT_ENVIRONMENT | environment

    def build_command(self):
        return [NEXT, "start", self.app_directory, "--hostname", "127.0.0.1", "--port", self.port]


@pytest.fixture(scope="module")
def shared_relay(embedded):
    with run_relay(embedded.port) as relay:
        yield relay


@pytest.fixture
def relay(shared_relay):
    shared_relay.fault = None
    shared_relay.bodies.clear()
    shared_relay.release.clear()
    yield shared_relay
    shared_relay.release.set()


@pytest.fixture(scope="module")
def app(project_directory, shared_relay, server_key, key):
    directory = shutil.copytree(Path(__file__).parent / "next", project_directory / "next")
    build = subprocess.run(
        [NEXT, "build"], cwd=directory, env=os.environ | NEXT_ENVIRONMENT, capture_output=True, text=True
    )
    assert build.returncode == 0, build.stdout + build.stderr
    with NextApp(directory, BANDITD_URL=shared_relay.url, BANDITD_KEY=server_key, BROWSER_KEY=key) as app:
        yield app
        app.kill()


class AppVisitor(Visitor):
    def open_route(self, path, **query):
        self.assert_no_errors()
        self.page.goto(f"{self.origin}{path}?{urlencode(query)}")

    def wait_for_hydration(self):
        """Return the unit id, which the page has only once it is hydrated."""
        return self.wait_for(READ_INPUT)

    def assert_frames(self, expected):
        wait_until(lambda: self.evaluate("messages.frames")[-1:] == expected[-1:])
        assert self.evaluate("messages.frames") == expected


@pytest.fixture
def visitor(page, app, relay, key):
    """Each visitor has its own host name, and so its own cookies and storage."""
    visitor = AppVisitor(page, f"http://v{secrets.token_hex(4)}.localhost:{app.port}", {}, relay, key)
    yield visitor
    visitor.assert_no_errors()


@pytest.fixture(scope="module")
def second_key(embedded):
    """A page has one client per key, and the layout's client has the first."""
    return embedded.api.create_key("browser")


@pytest.fixture
def open_client_route(visitor, relay, second_key):
    def open_route(experiment, **options):
        options = {"url": relay.url, "key": second_key, "timeout": 15_000, **options}
        visitor.open_route("/client", experiment=experiment, options=json.dumps(options))

    return open_route


def test_server_decision_hydrates_without_flicker_or_request(visitor, relay, api):
    experiment, relay.fault = api.create_experiment(reward=BROWSER_REWARD), "slow"
    for _ in range(2):
        visitor.open_route("/", experiment=experiment)
        unit_id = visitor.wait_for_hydration()
        visitor.assert_frames([api.choose(experiment, unit_id, record=False)["variant"]])
    assert [body["unit_id"] for body in relay.bodies] == [unit_id] * 2
    visitor.page.click("#buy")
    wait_for_conversion(api, experiment)


@pytest.mark.parametrize("fault", ["hold", "drop"])
def test_server_fallback_stays_when_the_service_fails(visitor, relay, api, fault):
    experiment, relay.fault = api.create_experiment(reward=BROWSER_REWARD), fault
    visitor.open_route("/", experiment=experiment, timeout=100)
    visitor.wait_for_hydration()
    visitor.page.click("#buy")
    visitor.assert_frames(["fallback"])
    assert all("experiments" in body for body in relay.bodies)


def test_preview_is_rendered_on_the_server_and_not_counted(visitor, api):
    experiment = api.create_experiment()
    visitor.open_route("/", **{"experiment": experiment, f"banditd.{experiment}": "orange"})
    assert report_purchase(api, visitor.wait_for_hydration()) == {}
    visitor.assert_frames(["orange"])
    assert visitor.evaluate("!!document.querySelector('#banditd-preview')")
    assert api.get_total(experiment, "count") == 0


def test_hook_shows_only_its_variant_and_follows_the_context(open_client_route, visitor, relay, api):
    audience = {"cartTotal": {"gte": 50}}
    experiment, relay.fault = api.create_experiment(["only"], audience=audience), "slow"
    open_client_route(experiment)
    visitor.assert_frames(["only"])
    assert api.get_total(experiment, "count") == 0
    visitor.page.click("#add")
    wait_until(lambda: api.get_total(experiment, "count") == 1)
    visitor.page.click("#remount")
    visitor.wait_for("!!document.querySelector('[data-mount-count=\"2\"]')")
    visitor.assert_frames(["only"])
    assert len(relay.bodies) == 2


def test_hook_keeps_its_fallback_until_it_mounts_again(open_client_route, visitor, relay, api):
    experiment, relay.fault = api.create_experiment(["only"]), "late"
    open_client_route(experiment, timeout=800)
    visitor.assert_frames(["fallback"])
    relay.release.set()
    visitor.wait_for(f"localStorage['banditd.last.{experiment}']")
    assert visitor.evaluate(READ_BUTTON) == "fallback"
    visitor.page.click("#remount")
    visitor.assert_frames(["fallback", "only"])


def test_provider_passes_on_consent_and_sign_in(open_client_route, visitor, embedded, api, server_key):
    experiment = api.create_experiment([f"v{index}" for index in range(20)])
    open_client_route(experiment, consent="pending")
    variant = visitor.wait_for("messages.frames[0]")
    assert visitor.evaluate("localStorage.length") == 0
    with closing(Client(embedded.url, server_key)) as client:
        account = {"unitId": experiment, "token": client.create_link_token(experiment)}
    visitor.evaluate("options => setOptions(options)", account | {"consent": True})
    visitor.wait_for("localStorage['banditd.linked']")
    assert visitor.evaluate(READ_INPUT) == experiment
    assert api.choose(experiment, experiment, record=False)["variant"] == variant
    visitor.assert_frames([variant])


def test_text_payload_survives_react_updates(visitor, relay, api, key):
    experiment = api.create_experiment([{"id": "new", "payload": {"text": "New"}}], visibility="browser")
    visitor.open_route("/text", experiment=experiment)
    read_count = "document.querySelector('#label').dataset.count"
    wait_until(lambda: visitor.page.click("#label") or visitor.evaluate(read_count) != "0")
    add_script = """([src, key]) => {
      const script = Object.assign(document.createElement("script"), { src });
      Object.assign(script.dataset, { key, timeout: 15000 });
      document.head.append(script);
    }"""
    visitor.evaluate(add_script, [f"{relay.url}/banditd.js", key])
    visitor.wait_for_variant()
    for _ in range(3):
        count = int(visitor.evaluate(read_count)) + 1
        visitor.page.click("#label")
        visitor.wait_for(f"{read_count} == {count}")
        assert visitor.evaluate("document.querySelector('#label').textContent").strip() == "New"
        assert visitor.evaluate("!!document.querySelector('#label svg')") == (count % 2 == 0)
