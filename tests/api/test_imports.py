"""`POST /decisions/batch`: units keep the variants, and the results keep the history, of another system."""

import secrets
from datetime import UTC, datetime, timedelta

import pytest

from banditd.client import Client
from tests.support.cli_runner import invoke_cli
from tests.support.service import ADMIN_KEY


def import_decisions(api, decisions):
    results = api.request_json("POST", "/decisions/batch", {"decisions": decisions})["results"]
    assert [result["index"] for result in results] == list(range(len(decisions)))
    return results


def list_statuses(api, decisions):
    return [result["status"] for result in import_decisions(api, decisions)]


def test_imported_unit_keeps_its_variant_and_counts_once(api):
    experiment = api.create_experiment(traffic=0.01, audience={"country": ["de"]})
    decision = {"experiment": experiment, "unit_id": 7, "variant": "orange", "probability": 0.3}
    batch = [decision, decision | {"unit_id": "7"}, decision | {"variant": "blue"}]
    assert list_statuses(api, batch) == ["recorded", "duplicate", "conflict"]
    assert list_statuses(api, batch) == ["duplicate", "duplicate", "conflict"]
    choice = api.choose(experiment, 7)
    assert (choice["variant"], choice["reason"], choice["probability"]) == ("orange", "sticky", 0.3)
    assert api.get_total(experiment, "count") == 1


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("experiment", "missing"),
        ("variant", "green"),
        ("unit_id", "null"),
        ("probability", 0),
        ("probability", 50),
        ("decided_at", "2999-01-01T00:00:00Z"),
        ("decided_at", "0001-01-01T00:00:00+14:00"),
        ("decided_at", "yesterday"),
    ],
)
def test_invalid_decision_is_rejected_by_field_and_the_others_are_kept(embedded, field, value):
    decision = {"experiment": embedded.api.create_experiment(), "unit_id": "a", "variant": "blue"}
    rejected, recorded = import_decisions(embedded.api, [decision | {field: value}, decision])
    assert (rejected["status"], recorded["status"]) == ("rejected", "recorded")
    assert rejected["detail"].startswith(field)


def test_import_is_rejected_when_the_experiment_is_a_draft(embedded):
    experiment = embedded.api.create_experiment(state="draft")
    with Client(embedded.url, ADMIN_KEY) as client:
        [result] = client.import_decisions([{"experiment": experiment, "unit_id": 1, "variant": "blue"}])
    assert result.status == "rejected"
    assert "draft" in result.detail


def test_import_conflicts_when_another_member_of_the_group_has_the_unit(api):
    group = secrets.token_hex(4)
    members = [api.create_experiment(exclusion_group=group, traffic=0.01) for _ in range(2)]
    batch = [{"experiment": member, "unit_id": "a", "variant": "orange"} for member in members]
    assert list_statuses(api, batch) == ["recorded", "conflict"]
    assert list_statuses(api, batch) == ["duplicate", "conflict"]
    api.request_json("DELETE", f"/experiments/{members[0]}")
    assert list_statuses(api, batch) == ["rejected", "recorded"]


def test_imported_history_gives_the_verdict_of_the_original_test(api, service):
    experiment = api.create_experiment()
    now = datetime.now(UTC)
    decisions, rewards = [], []
    for index in range(4_000):
        unit = {"experiment": experiment, "unit_id": index}
        decided_at = now - timedelta(days=20 - index / 201)
        variant = ("blue", "orange")[index % 2]
        decisions.append(
            unit | {"variant": variant, "probability": 0.5, "decided_at": decided_at.isoformat()}
        )
        if index // 2 % (10, 5)[index % 2] == 0:
            rewards.append(unit | {"occurred_at": (decided_at + timedelta(minutes=20)).isoformat()})
    import_decisions(api, decisions)
    # Half-loaded conversions prove the control better, and that advice must not outlast the import.
    for parity in (0, 1):
        events = [reward for reward in rewards if reward["unit_id"] % 2 == parity]
        api.request_json("POST", "/rewards/batch", {"events": events})
        stats = api.get_stats(experiment)
    assert [variant["estimate"] for variant in stats["variants"]] == pytest.approx([0.1, 0.2], rel=0.06)
    assert (stats["verdict"]["action"], stats["health"]) == ("ship", [])
    assert stats["pending"] == pytest.approx(1_400, rel=0.05)
    assert stats["gain"] == pytest.approx(130, rel=0.2)
    invoke_cli(service, "check", experiment)
