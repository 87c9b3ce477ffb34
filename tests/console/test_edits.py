"""Edits of several sections, of outdated pages, and repeated submissions."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.console.console_client import ConsoleClient, HtmlPage, get_results_path
from tests.support.process import wait_until

SAVE_LABEL = "Save changes"


@pytest.fixture
def experiment(api):
    return api.create_experiment(context={"device": ["mobile"]})


@pytest.fixture
def settings_page(admin_client, experiment):
    return admin_client.open_page(f"{get_results_path(experiment)}/settings")


def test_settings_form_saves_edits_of_all_sections_in_one_change(
    admin_client, api, experiment, settings_page
):
    inputs = {"traffic": "40", "policy": "ucb", "reward.margin": "3", "variant.id": "green"}
    admin_client.submit_html(
        settings_page, SAVE_LABEL, inputs | {"context.0.name": "", "context.0.values": ""}
    )
    change, _ = api.request_json("GET", f"/experiments/{experiment}/changes")["changes"]
    assert set(change["detail"]) == {"traffic", "policy", "reward", "variants", "context"}


def test_settings_form_keeps_concurrent_changes_to_other_fields(admin_client, api, experiment, settings_page):
    concurrent_change = {"traffic": 0.05, "reward": {"margin": 0.2}, "context": {"a": ["b"], "c": ["d"]}}
    expected = api.request_json("PATCH", f"/experiments/{experiment}", concurrent_change)
    admin_client.submit_html(settings_page, SAVE_LABEL, {"description": "ours", "reward.goal": "sale"})
    expected |= {"description": "ours", "reward": expected["reward"] | {"goal": "sale"}}
    assert api.request_json("GET", f"/experiments/{experiment}") == expected


@pytest.mark.parametrize(
    ("concurrent_change", "inputs", "field"),
    [
        ({"traffic": 0.05}, {"traffic": "40"}, "traffic"),
        ({"context": {}}, {"context.0.values": "desktop"}, "context"),
        ({"policy": {"type": "ucb"}}, {"policy.thompson.control_share": "10"}, "policy"),
        ({"policy": {"type": "thompson", "control_share": 0.1}}, {"policy": "ucb"}, "policy"),
    ],
)
def test_settings_form_shows_conflict_before_it_overwrites(
    admin_client, api, experiment, settings_page, concurrent_change, inputs, field
):
    expected = api.request_json("PATCH", f"/experiments/{experiment}", concurrent_change)
    page = admin_client.submit_html(settings_page, SAVE_LABEL, inputs | {"description": "ours"})
    assert (page.status, list(page.get_field_errors())) == (409, [field])
    assert api.request_json("GET", f"/experiments/{experiment}") == expected
    assert "Settings saved" in admin_client.submit_html(page, SAVE_LABEL).read_text(".toasts")
    change = api.request_json("GET", f"/experiments/{experiment}/changes")["changes"][0]
    assert set(change["detail"]) == {field, "description"}


@pytest.mark.parametrize("state", ["running", "draft"])
def test_settings_form_changes_only_the_edited_field_whatever_else_is_set(admin_client, api, state):
    experiment = api.create_experiment(state=state, visibility="server")
    outdated_page = admin_client.open_page(f"{get_results_path(experiment)}/settings")
    goal = {"id": "error", "type": "binary", "direction": "minimize", "window": 90, "guardrail": 0.125}
    settings = {
        "variants": [{"id": "blue", "payload": " a\n"}, {"id": "orange", "payload": {"b": [1.0, None]}}],
        "traffic": 1 / 3,
        "store_unit_ids": True,
        "audience": {"plan": {"not_in": ["a, b", "7"]}, "total": {"gte": 5, "lt": 9.5}, "beta": [True]},
        "exclusion_group": experiment,
        "holdout": api.create_experiment(policy={"type": "fixed"}),
        "reward": {"type": "score", "direction": "minimize", "other_goals": ["cart", goal]},
        "policy": {"type": "fixed", "weights": {"blue": 1, "orange": 2}},
        "context": {"city": ['"a"', "b;c"]},
        "ends_at": "2099-01-01T09:30:15.5+01:00",
        "auto_finish": True,
        "owner": "Ada",
        "tags": ["a", "b"],
    }
    expected = api.request_json("PATCH", f"/experiments/{experiment}", settings)
    current_page = admin_client.open_page(outdated_page.url)
    for page, inputs in ((outdated_page, {"description": "ours"}), (current_page, {"owner": "Bob"})):
        assert admin_client.submit_html(page, SAVE_LABEL, inputs).status == 200
        expected |= inputs
        assert api.request_json("GET", f"/experiments/{experiment}") == expected


def test_creation_form_shows_only_id_variants_and_sections_that_were_edited(admin_client):
    page = admin_client.open_page("/console/new")
    fields = page.select("main :is(input, select, textarea):not([type=hidden], details:not([open]) *)")
    assert [field["name"].rpartition(".")[2] for field in fields] == ["id", "id", "payload", "id", "payload"]
    page = admin_client.submit_html(page, "Create and start", {"traffic": "50", "reward.window": "7"})
    assert [details["id"] for details in page.select(".disclosures > details[open]")] == ["general", "reward"]


def test_refused_change_is_refused_again_when_resubmitted(admin_client, api, experiment, settings_page):
    api.choose(experiment)
    wait_until(lambda: admin_client.open_page(settings_page.url).select("[name='reward.goal'][disabled]"))
    page = admin_client.submit_html(settings_page, SAVE_LABEL, {"reward.window": "1 day"})
    assert (page.status, admin_client.submit_html(page, SAVE_LABEL).status) == (409, 409)


def test_form_is_refused_when_its_experiment_was_replaced(admin_client, api, experiment, settings_page):
    api.request_json("DELETE", f"/experiments/{experiment}")
    api.create_experiment(id=experiment)
    page = admin_client.submit_html(settings_page, SAVE_LABEL, {"traffic": "40"})
    assert (page.status, "was replaced" in page.read_text()) == (409, True)


def test_repeated_submission_acts_once_and_repeats_its_response_on_every_worker(production, replica):
    api = production.api
    with ConsoleClient(production) as client, ConsoleClient(replica) as other_client:
        client.sign_in()
        other_client.cookies.set(f"banditd_{replica.port}", client.cookies[f"banditd_{production.port}"])

        def submit_concurrently(path, label, inputs=None):
            html = client.get(path).text
            with ThreadPoolExecutor() as pool:
                clients = [client, other_client, client]
                return list(pool.map(lambda sender: sender.submit_html(html, label, inputs), clients))

        def assert_same_notice(pages: list[HtmlPage], expected):
            assert {page.read_text(".toasts") for page in pages} == {expected}

        pages = submit_concurrently("/console/keys", "Create key", {"name": "double click"})
        [key] = [key for key in api.request_json("GET", "/keys")["keys"] if key["name"] == "double click"]
        assert len({page.read_text("#secret") for page in pages}) == 1
        assert_same_notice(
            submit_concurrently(f"/console/keys/{key['id']}/revoke", "Revoke key"), "Key revoked."
        )

        inputs = {"id": "double-click", "variants.0.id": "a", "variants.1.id": "b"}
        path = get_results_path("double-click")
        assert_same_notice(
            submit_concurrently("/console/new", "Create and start", inputs), "The experiment is running."
        )
        assert_same_notice(
            submit_concurrently(f"{path}/settings", SAVE_LABEL, {"variant.id": "c"}), "Variant added."
        )
        pages = submit_concurrently(f"{path}/delete", "Delete permanently", {"id": "double-click"})
        assert_same_notice(pages, "Experiment deleted.")


def test_refusal_quotes_edited_variants_when_draft_has_started(admin_client, api):
    experiment = api.create_experiment(state="draft")
    page = admin_client.open_page(f"{get_results_path(experiment)}/settings")
    api.request_json("POST", f"/experiments/{experiment}/start")

    page = admin_client.submit_html(page, SAVE_LABEL, {"variants.1.id": "green", "description": "Mine"})
    assert (page.status, page.get_field_errors()) == (409, {})
    assert "the experiment started" in page.read_text("[role=alert]")
    assert "“blue, green”" in page.read_text("[role=alert]")

    admin_client.submit_html(page, SAVE_LABEL)
    stored = api.request_json("GET", f"/experiments/{experiment}")
    assert (stored["description"], stored["variants"][1]["id"]) == ("Mine", "orange")
