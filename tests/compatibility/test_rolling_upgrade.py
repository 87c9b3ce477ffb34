"""A released worker that keeps running after the migration fails closed, and loses no purchase."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.compatibility.checkout import STRIPE_SECRET, post_stripe_purchase
from tests.support.process import wait_until
from tests.support.release import ReleasedService
from tests.support.service import LongTimeoutService
from tests.support.stores import Redis

USD_AMOUNTS = {"type": "amount", "currency": "USD"}
UUIDS = {
    name: f"{digit * 8}-aaaa-4bbb-8ccc-dddddddddddd"
    for name, digit in zip(("lower", "upper", "both", "new"), "abcd", strict=True)
}


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def upgrade(request):
    """A released worker with data, and a current worker that has migrated its database."""
    with ExitStack() as stack:
        settings = {"stripe_secret": STRIPE_SECRET}
        redis = None
        if request.param == "postgres":
            redis = stack.enter_context(Redis())
            database_url = request.getfixturevalue("postgres").create_database()
            settings |= {"database_url": database_url, "redis_url": redis.url}
        released = stack.enter_context(ReleasedService(**settings))
        released.api.create_experiment(id="checkout", reward=USD_AMOUNTS)
        for unit_id in ("webhook-buyer", "api-buyer"):
            assert released.api.choose("checkout", unit_id)["reason"] == "assigned"
        released.api.create_experiment(id="app", reward={"goal": "install"})
        stored_ids = UUIDS["lower"], UUIDS["upper"].upper(), UUIDS["both"], UUIDS["both"].upper()
        uuid_decisions = {unit_id: released.api.choose("app", unit_id) for unit_id in stored_ids}
        admin_key = released.api.request_json("POST", "/keys", {"role": "admin"})
        current = stack.enter_context(LongTimeoutService(**released.settings))
        yield SimpleNamespace(
            released=released,
            current=current,
            redis=redis,
            admin_key=admin_key,
            uuid_decisions=uuid_decisions,
        )
        assert "Traceback" not in current.log
        assert current.run_cli("check").returncode == 0


def test_released_worker_enrols_no_unit(upgrade):
    decision = upgrade.released.api.choose("checkout", "new-visitor")
    assert (decision["variant"], decision["reason"], decision["decision_id"]) == ("blue", "degraded", None)
    assert upgrade.current.api.get_total("checkout", "count") == 2


def test_purchase_at_released_worker_is_queued_or_retried_and_counts_once(upgrade):
    released, current = upgrade.released, upgrade.current
    order = {"unit_id": "api-buyer", "value": 30, "event_id": "order-1"}
    response = released.api.post("/experiments/checkout/reward", json=order)
    assert response.status_code == (202 if upgrade.redis else 503)
    if not upgrade.redis:
        assert current.api.reward("checkout", **order) == "counted"
    assert post_stripe_purchase(released, "webhook-buyer", "order-2").is_server_error
    assert post_stripe_purchase(current, "webhook-buyer", "order-2").json() == {"status": "counted"}
    wait_until(lambda: current.api.get_total("checkout", "reward_sum") == 130)
    if upgrade.redis:
        assert not upgrade.redis.client.keys("*:aside")


def test_released_worker_neither_serves_nor_drops_purchases_of_a_new_experiment(upgrade):
    experiment = upgrade.current.api.create_experiment(reward=USD_AMOUNTS)
    upgrade.current.api.choose(experiment, "later-buyer")
    assert upgrade.released.api.post(f"/experiments/{experiment}/choose", json={}).is_server_error
    assert post_stripe_purchase(upgrade.released, "later-buyer", "order-3").is_server_error


def test_released_worker_gives_no_access_to_a_new_or_revoked_key(upgrade):
    released, current = upgrade.released, upgrade.current
    new_client = released.create_client(current.api.create_key("server"))
    assert new_client.post("/experiments/checkout/choose", json={}).is_server_error
    current.api.request_json("DELETE", f"/keys/{upgrade.admin_key['id']}")
    revoked_client = released.create_client(upgrade.admin_key["key"])
    for path in ("stats", "history", "changes", "export/decisions.csv"):
        assert not revoked_client.get(f"/experiments/checkout/{path}").is_success
    assert "checkout" not in revoked_client.get("/metrics").text
    assert not revoked_client.post("/keys", json={"role": "admin"}).is_success
    assert not revoked_client.post("/experiments/checkout/pause").is_success
    assert not revoked_client.delete("/experiments/checkout").is_success
    assert not revoked_client.delete("/units/api-buyer").is_success
    assert current.api.choose("checkout", "api-buyer")["reason"] == "sticky"


def test_released_worker_cannot_restart(upgrade):
    result = upgrade.released.run_cli("serve", "--port", 0)
    assert result.returncode == 1
    assert "newer banditd" in result.stderr


def test_stored_uuid_keeps_its_decision_and_its_rewards_in_any_letter_case(upgrade):
    api = upgrade.current.api
    for stored_id, decision in upgrade.uuid_decisions.items():
        has_one_spelling = stored_id.lower() != UUIDS["both"]
        other_id = stored_id.swapcase() if has_one_spelling else stored_id
        for unit_id in (other_id, stored_id, other_id):
            assert api.choose("app", unit_id) == decision | {"reason": "sticky"}
        assert api.reward("app", unit_id=other_id) == "counted"
        assert api.reward("app", decision_id=decision["decision_id"]) == "duplicate"

    assert [api.choose("app", unit_id)["reason"] for unit_id in (UUIDS["new"].upper(), UUIDS["new"])] == [
        "assigned",
        "sticky",
    ]
    [result] = api.request_json("POST", "/rewards", {"unit_id": UUIDS["new"].upper(), "goal": "install"})[
        "results"
    ]
    assert (result["status"], api.get_total("app", "count")) == ("counted", 5)
