"""Drafts, the validation of schedules, and runs."""

import secrets
from datetime import UTC, datetime, timedelta

import pytest

from banditd.client import Client
from tests.support.cli_runner import invoke_cli
from tests.support.service import ADMIN_KEY


def format_time_in(**offset):
    return (datetime.now(UTC) + timedelta(**offset)).isoformat()


def update(api, experiment, **fields):
    return api.request_json("PATCH", f"/experiments/{experiment}", fields)


def list_variant_ids(body):
    return [variant["id"] for variant in body["variants"]]


def test_draft_serves_control_and_is_fully_editable_until_started(api):
    experiment = api.create_experiment(["blue", "ornage", "green"], state="draft")
    decision = api.choose(experiment, "u")
    assert (decision["variant"], decision["reason"], decision["decision_id"]) == ("blue", "draft", None)
    assert api.choose(experiment, "u", force="ornage")["variant"] == "ornage"
    assert api.reward(experiment, unit_id="u") == "unmatched"

    update(api, experiment, variants=["orange", "green", "blue"], replace_variants=True)
    update(api, experiment, context={"device": ["phone"]}, reward={"type": "amount"})
    api.request_json("DELETE", f"/experiments/{experiment}/variants/green")
    assert api.choose(experiment, "u")["variant"] == "orange"

    started = api.request_json("POST", f"/experiments/{experiment}/start")
    assert (started["state"], list_variant_ids(started)) == ("running", ["orange", "blue"])
    assert api.request_json("POST", f"/experiments/{experiment}/start") == started
    assert {api.choose(experiment, unit)["variant"] for unit in range(30)} == {"orange", "blue"}
    stats = api.get_stats(experiment)
    assert (stats["count"], list_variant_ids(stats), stats["health"]) == (30, ["orange", "blue"], [])
    points = api.request_json("GET", f"/experiments/{experiment}/history")["points"]
    assert all(list_variant_ids(point) == ["orange", "blue"] for point in points)
    changes = api.request_json("GET", f"/experiments/{experiment}/changes")["changes"]
    assert [change["action"] for change in changes] == [
        "start",
        "retire_variant",
        "change",
        "change",
        "create",
    ]


def test_draft_keeps_variants_that_change_omits(embedded):
    experiment = embedded.api.create_experiment(state="draft", visibility="server")
    changed = update(embedded.api, experiment, variants=[{"id": "orange", "payload": 1}])
    assert [(item["id"], item["payload"]) for item in changed["variants"]] == [("blue", None), ("orange", 1)]
    changed = update(embedded.api, experiment, variants=["green", "red"])
    assert list_variant_ids(changed) == ["blue", "orange", "green", "red"]


def test_draft_takes_back_variant_that_earlier_run_retired(embedded):
    api = embedded.api
    path = f"/experiments/{api.create_experiment()}"
    api.request_json("DELETE", f"{path}/variants/orange")
    assert api.post(f"{path}/variants", json={"id": "orange"}).status_code == 409
    api.request_json("POST", f"{path}/restart", {"state": "draft"})
    changed = api.request_json("POST", f"{path}/variants", {"id": "orange"})
    assert [variant["retired_at"] for variant in changed["variants"]] == [None, None]


def test_replace_variants_is_refused_without_draft_or_list(embedded):
    path = f"/experiments/{embedded.api.create_experiment()}"
    assert embedded.api.patch(path, json={"replace_variants": True}).status_code == 422
    response = embedded.api.patch(path, json={"variants": ["blue", "red"], "replace_variants": True})
    assert (response.status_code, "only a draft" in response.text) == (409, True)


@pytest.mark.parametrize("action", ["pause", "resume", "finish", "restart"])
def test_draft_refuses_transition_other_than_start(embedded, action):
    experiment = embedded.api.create_experiment(state="draft")
    body = {"winner": "blue"} if action == "finish" else None
    response = embedded.api.post(f"/experiments/{experiment}/{action}", json=body)
    assert response.status_code == 409
    assert "is a draft" in response.text


@pytest.mark.parametrize(
    ("settings", "expected_pattern"),
    [
        ({"starts_at": "2020-01-01T01:00:00+01:00"}, "starts_at: 2020-01-01 00:00:00 UTC is in the past"),
        ({"ends_at": "2020-01-01T00:00:00Z"}, "ends_at: 2020-01-01 00:00:00 UTC is in the past"),
        ({"starts_at": "2900-01-02T00:00Z", "ends_at": "2900-01-01T00:00Z"}, "must be after starts_at"),
        ({"ends_at": "2020-01-01 01:00:00 +01:00"}, "2020-01-01 00:00:00 UTC is in the past"),
        ({"ends_at": "2020-01-01 00:00 utc"}, "2020-01-01 00:00:00 UTC is in the past"),
        ({"ends_at": "01.03.2900"}, "write the year first"),
        ({"ends_at": "2900-01-01T00:00"}, "has no time zone"),
        ({"ends_at": "9999-12-31T23:59:59-12:00"}, "the year must be"),
        ({"starts_at": "2900-01-01T00:00Z", "state": "running"}, "only a draft"),
        ({"preview_url": "javascript:alert(1)"}, "preview_url"),
    ],
)
def test_create_names_invalid_setting(embedded, settings, expected_pattern):
    response = embedded.api.post("/experiments", json={"id": "refused", "variants": ["a", "b"], **settings})
    assert response.status_code == 422
    assert expected_pattern in response.text


def test_schedule_is_kept_when_omitted_and_cleared_by_null(embedded):
    api = embedded.api
    experiment = api.create_experiment(starts_at=format_time_in(days=1), ends_at=format_time_in(days=2))
    kept = update(api, experiment, owner="growth")
    assert (kept["state"], bool(kept["starts_at"]), bool(kept["ends_at"])) == ("draft", True, True)
    assert (
        api.patch(f"/experiments/{experiment}", json={"starts_at": format_time_in(days=3)}).status_code == 422
    )
    cleared = update(api, experiment, starts_at=None, ends_at=None, owner=None)
    assert (cleared["starts_at"], cleared["ends_at"], cleared["owner"]) == (None, None, None)


def test_restart_begins_empty_run_and_keeps_earlier_results(api):
    experiment = api.create_experiment()
    path = f"/experiments/{experiment}"
    api.choose(experiment, "u")
    api.reward(experiment, unit_id="u")
    api.request_json("POST", f"{path}/finish", {"winner": "orange"})

    restarted = api.request_json("POST", f"{path}/restart")
    assert (restarted["run"], restarted["state"], restarted["winner"]) == (2, "running", None)
    assert api.get_stats(experiment)["count"] == 0
    assert api.choose(experiment, "u")["reason"] == "assigned"
    earlier = api.request_json("GET", f"{path}/stats?run=1")
    assert (earlier["experiment"], earlier["state"], earlier["count"]) == (experiment, "finished", 1)
    assert api.request_json("GET", f"{path}/history?run=1")["points"][-1]["count"] == 1
    assert api.get(f"{path}/stats?run=3").status_code == 404

    assert api.post(f"{path}@1/resume").status_code == 404
    listed = api.request_json("GET", "/experiments")["experiments"]
    assert [item["run"] for item in listed if item["id"] == experiment] == [2]
    overview = api.request_json("GET", "/stats")["experiments"]
    assert [item["state"] for item in overview if item["experiment"] == experiment] == ["running"]
    assert api.get("/metrics").text.count(f'banditd_experiment_info{{experiment="{experiment}"') == 1


def test_restart_is_refused_when_if_match_is_outdated(embedded):
    path = f"/experiments/{embedded.api.create_experiment()}"
    headers = {"if-match": embedded.api.get(path).headers["etag"]}
    assert [embedded.api.post(f"{path}/restart", headers=headers).status_code for _ in range(2)] == [200, 412]


def test_list_is_filtered_by_owner_tags_state_and_words(embedded):
    api, owner = embedded.api, f"Team {secrets.token_hex(4)}"
    draft = api.create_experiment(owner=owner, tags=["Web", "q1"], state="draft")
    running = api.create_experiment(owner=owner, tags=["web"], description="Free shipping banner")

    def list_ids(**query):
        response = api.get("/experiments", params={"owner": owner.upper(), **query})
        return {experiment["id"] for experiment in response.json()["experiments"]}

    assert list_ids(tag="WEB") == {draft, running}
    assert list_ids(tag=["web", "q1"]) == list_ids(state="draft") == {draft}
    assert list_ids(q="banner free") == {running}
    assert api.get("/experiments?state=live").status_code == 422
    assert running not in invoke_cli(embedded, "list", "--owner", owner, "--tag", "q1").output

    with Client(embedded.url, ADMIN_KEY) as client:
        assert [item["id"] for item in client.experiments(owner=owner, tags="q1")] == [draft]
        assert client.start(draft)["state"] == "running"
        assert client.restart(draft, draft=True)["run"] == 2
        assert [client.stats(draft, run=run)["state"] for run in (1, None)] == ["finished", "draft"]
        assert client.notifications() == []
