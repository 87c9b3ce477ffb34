"""To a browser key, a `server` experiment is indistinguishable from one that does not exist."""

import secrets

import pytest

from tests.compatibility.test_later_releases import add_stored_fields
from tests.console.console_client import ConsoleClient, get_results_path
from tests.support.cli_runner import invoke_cli
from tests.support.process import wait_until
from tests.support.proxy import Proxy
from tests.support.service import Service

SECRET_PAYLOAD = "DISCOUNT-50"
VARIANTS = [{"id": "plain", "payload": SECRET_PAYLOAD}, {"id": "offer", "payload": SECRET_PAYLOAD}]
BULK_PATH = "/ofrep/v1/evaluate/flags"


@pytest.fixture
def api(embedded):
    return embedded.api


@pytest.fixture(scope="module")
def browser(embedded):
    return embedded.create_client(embedded.api.create_key("browser"))


def collect_responses(client, experiment):
    """Return the status, header names and body of each request that can name `experiment`, without its id."""
    context = {"targetingKey": "visitor"}
    requests = [
        *((f"/experiments/{experiment}/choose", {"force": force}) for force in (None, "offer", "wrong")),
        *(
            ("/choose", {"experiments": [experiment], "force": force, "partial": partial})
            for force in (None, {experiment: "offer"}, {experiment: "wrong"})
            for partial in (False, True)
        ),
        *(
            (f"/experiments/{experiment}/reward", {"unit_id": "visitor", **fields})
            for fields in ({}, {"goal": "undeclared"}, {"value": 5}, {"event_id": "order"})
        ),
        *((f"{BULK_PATH}/{experiment}", {"context": fields}) for fields in (context, {})),
        *((BULK_PATH, {"context": {**fields, "experiments": [experiment]}}) for fields in (context, {})),
    ]
    responses = [client.post(path, json=body) for path, body in requests]
    return [
        (response.status_code, sorted(response.headers), response.text.replace(experiment, "ID"))
        for response in responses
    ]


def assert_hidden(client, experiment):
    assert collect_responses(client, experiment) == collect_responses(client, f"test-{secrets.token_hex(4)}")
    for context in ({"targetingKey": "visitor"}, {}):
        assert experiment not in client.post(BULK_PATH, json={"context": context}).text


def get_visibility(api, experiment):
    return api.request_json("GET", f"/experiments/{experiment}")["visibility"]


@pytest.mark.parametrize(
    ("variants", "settings", "expected"),
    [
        (["a", "b"], {}, "browser"),
        (["a", {"id": "b", "payload": False}], {}, "server"),
        (VARIANTS, {"reward": {"source": "browser"}}, "browser"),
        (VARIANTS, {"visibility": "browser"}, "browser"),
        (["a", "b"], {"visibility": "server"}, "server"),
    ],
)
def test_visibility_follows_payloads_and_source_unless_stated(api, browser, variants, settings, expected):
    experiment = api.create_experiment(variants, **settings)
    assert get_visibility(api, experiment) == expected
    status = browser.post(f"/experiments/{experiment}/choose").status_code
    assert status == {"browser": 200, "server": 404}[expected]


def test_hidden_experiment_looks_missing_in_every_state(embedded, api, browser):
    experiment = api.create_experiment(VARIANTS)
    assert embedded.create_client(api.create_key("server")).choose(experiment)["payload"] == SECRET_PAYLOAD
    for action, body in (("resume", None), ("pause", None), ("finish", {"winner": "offer"})):
        api.request_json("POST", f"/experiments/{experiment}/{action}", body)
        assert_hidden(browser, experiment)
    assert api.get_stats(experiment)["count"] == 1


def test_hidden_attempt_raises_a_warning_that_names_the_setting(api, browser):
    experiment = api.create_experiment(VARIANTS)
    browser.post(BULK_PATH, json={"context": {"targetingKey": "visitor"}})
    assert api.get_stats(experiment)["health"] == []
    browser.post(f"/experiments/{experiment}/choose")
    [warning] = wait_until(lambda: api.get_stats(experiment)["health"])
    assert (warning["code"], "visibility" in warning["message"]) == ("hidden_experiment", True)


@pytest.mark.parametrize(
    "fields",
    [{"later_setting": 1}, {"visibility": "later_value"}, {"variants": "later_encoding"}],
    ids=lambda fields: next(iter(fields)),
)
def test_hidden_experiment_looks_missing_when_unreadable(embedded, api, browser, fields):
    experiment = api.create_experiment(VARIANTS)
    with add_stored_fields(embedded, "experiments", experiment, fields):
        assert_hidden(browser, experiment)


def test_visible_experiment_serves_its_control_when_unreadable(embedded, api, browser):
    experiment = api.create_experiment(VARIANTS, visibility="browser")
    with add_stored_fields(embedded, "experiments", experiment, {"later_setting": 1}):
        assert browser.choose(experiment)["reason"] == "degraded"


def test_hidden_experiment_looks_missing_during_an_outage(postgres):
    with (
        Proxy(postgres.port) as proxy,
        Service(database_url=postgres.create_proxied_database(proxy)) as service,
    ):
        experiment = service.api.create_experiment(VARIANTS)
        browser = service.create_client(service.api.create_key("browser"))
        with proxy.disconnect():
            wait_until(lambda: service.api.get("/readyz").json()["ledger"] == "down")
            assert_hidden(browser, experiment)


def test_hidden_experiment_takes_only_its_declared_browser_goals(embedded, api, browser):
    reward = {"source": "browser", "other_goals": ["click"]}
    experiment = api.create_experiment(VARIANTS, visibility="server", reward=reward)
    api.choose(experiment, "visitor")
    path = f"/experiments/{experiment}/reward"
    with add_stored_fields(embedded, "experiments", experiment, {"later_setting": 1}):
        assert browser.post(path, json={"unit_id": "visitor"}).status_code == 503
    assert browser.reward(experiment, unit_id="visitor") == "counted"
    assert browser.reward(experiment, unit_id="visitor", goal="click") == "counted"
    assert browser.post(path, json={"unit_id": "visitor", "goal": "undeclared"}).status_code == 404
    assert browser.post(f"/experiments/{experiment}/choose").status_code == 404


@pytest.mark.parametrize(
    ("variants", "change"),
    [
        (["plain"], {"variants": VARIANTS}),
        (VARIANTS, {"reward": {"source": "browser"}}),
        (VARIANTS[:1], {"variants": [{"id": "plain", "payload": None}]}),
    ],
)
def test_change_gets_422_when_it_would_flip_an_unstated_visibility(api, variants, change):
    experiment = api.create_experiment(variants)
    visibility = get_visibility(api, experiment)
    response = api.patch(f"/experiments/{experiment}", json=change)
    assert (response.status_code, response.json()["detail"].partition(":")[0]) == (422, "visibility")
    api.request_json("PATCH", f"/experiments/{experiment}", change | {"visibility": visibility})
    assert get_visibility(api, experiment) == visibility


def test_first_payload_is_accepted_after_the_default_is_stated(api):
    experiment = api.create_experiment()
    assert api.post(f"/experiments/{experiment}/variants", json=VARIANTS[1]).status_code == 422
    api.request_json("PATCH", f"/experiments/{experiment}", {"visibility": "browser"})
    assert api.post(f"/experiments/{experiment}/variants", json=VARIANTS[1]).status_code == 201


def test_browser_reward_of_zero_does_not_block_a_secondary_conversion(api, browser):
    experiment = api.create_experiment(["plain"], reward={"source": "browser", "other_goals": ["click"]})
    api.choose(experiment, "visitor")
    statuses = [
        browser.reward(experiment, unit_id="visitor", goal="click", value=value) for value in (0, 0, 1, 1, 0)
    ]
    assert statuses == ["counted", "duplicate", "counted", "duplicate", "duplicate"]
    assert api.get_stats(experiment)["goals"]["click"]["plain"]["conversions"] == 1


def test_cli_sets_visibility_and_apply_keeps_it_when_omitted(embedded, api, tmp_path):
    experiment, manifest = f"test-{secrets.token_hex(4)}", tmp_path / "experiments.yaml"
    invoke_cli(embedded, "create", experiment, "a=1", "--visibility", "browser")
    manifest.write_text(f"id: {experiment}\nvariants: [{{id: a, payload: 1}}]\n")
    assert "unchanged" in invoke_cli(embedded, "apply", manifest).output
    assert get_visibility(api, experiment) == "browser"
    manifest.write_text(manifest.read_text() + "visibility: server\n")
    assert "visibility" in invoke_cli(embedded, "apply", manifest).output
    assert "unchanged" in invoke_cli(embedded, "apply", manifest).output
    assert get_visibility(api, experiment) == "server"
    invoke_cli(embedded, "update", experiment, "--visibility", "browser")
    assert get_visibility(api, experiment) == "browser"


def test_console_asks_for_visibility_and_marks_public_payloads(embedded, api):
    experiment = api.create_experiment()
    results_path = get_results_path(experiment)
    settings_path, variant = f"{results_path}/settings", {"variant.id": "offer", "variant.payload": "1"}
    with ConsoleClient(embedded) as console:
        console.sign_in()
        assert "Public payloads" not in console.open_page(results_path).read_text()
        console.submit_form(settings_path, "Save changes", {"description": "states no visibility"})
        page = console.submit_form(settings_path, "Save changes", variant)
        assert (page.status, list(page.get_field_errors())) == (422, ["visibility"])

        console.submit_form(settings_path, "Save changes", {"visibility": "browser"})
        assert "Public payloads" in console.submit_form(settings_path, "Save changes", variant).read_text()
        assert "Public payloads" in console.open_page(f"/console?q={experiment}").read_text()

        text = console.submit_form(settings_path, "Save changes", {"visibility": "server"}).read_text()
        assert ("Hidden from browser keys" in text, "BROWSER_KEY" in text) == (True, False)
