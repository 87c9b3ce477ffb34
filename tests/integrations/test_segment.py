import gzip
import json
import secrets
from datetime import UTC, datetime, timedelta

import pytest
from segment.analytics import Client
from segment.analytics.request import APIError

from tests.integrations.node import run_node_script
from tests.integrations.outage import set_database_available
from tests.support.process import wait_until
from tests.support.relay import run_relay
from tests.support.service import LongTimeoutService


@pytest.fixture(scope="module")
def write_key(webhook_service):
    return webhook_service.api.create_key("server")


def build_track(shop, event="Order Completed", properties=None, **fields):
    properties = {"order_id": shop.order, "total": 40} if properties is None else properties
    identifiers = {"userId": shop.unit, "messageId": secrets.token_hex(8)}
    return {"type": "track", "event": event, "properties": properties, **identifiers, **fields}


def send_batch(shop, *messages, **fields):
    """Return the status of each message. The body may have a NaN, as those of Segment's libraries can."""
    response = shop.api.post("/v1/batch", content=json.dumps({"batch": messages, **fields}))
    assert response.status_code == 200, response.text
    return [result["status"] for result in response.json()["results"]]


def list_entries(api, experiment):
    """Return the goal and the value of each counted reward."""
    rows = api.get(f"/experiments/{experiment}/export/rewards.csv").text.splitlines()[1:]
    return [(row.split(",")[4], row.split(",")[8]) for row in rows]


@pytest.mark.parametrize("uses_gzip", [False, True])
def test_python_library_reports_purchase_after_sign_in_and_its_refund(service, create_shop, uses_gzip):
    shop, user, errors = create_shop(service), f"user-{secrets.token_hex(4)}", []
    options = {"gzip": uses_gzip, "upload_interval": 0.05, "on_error": lambda error, _: errors.append(error)}
    analytics = Client(shop.api.create_key("server"), host=service.url, **options)
    analytics.identify(user, {"plan": "pro"}, anonymous_id=shop.unit)
    analytics.page(user, name="Checkout")
    analytics.track(user, "Product Viewed", {"price": float("nan"), "name": "\ud83d"})
    for _ in range(2):
        analytics.track(user, "Order Completed", {"order_id": shop.order, "total": 59.9, "currency": "eur"})
        refund = {"order_id": shop.order, "total": 10}
        analytics.track(user, "Order Refunded", refund, message_id=f"refund-{shop.order}")
    analytics.shutdown()
    assert errors == []
    shop.assert_revenue(49.9)


def test_python_library_raises_when_key_or_only_purchase_is_refused(shop, write_key):
    for key, total, status in (("wrong", 1, 401), (write_key, "many", 400)):
        analytics = Client(key, host=shop.service.url, sync_mode=True)
        with pytest.raises(APIError) as error:
            analytics.track(shop.unit, "Order Completed", {"total": total})
        assert error.value.status == status


def test_node_library_counts_once_when_it_retries(shop, write_key):
    user = f"user-{shop.order}"
    calls = [
        ("alias", {"userId": user, "previousId": shop.unit}),
        ("track", {"userId": user, "event": "Order Completed", "properties": {"revenue": "25.50"}}),
        ("track", {"userId": user, "event": "Cart Viewed"}),
    ]
    with run_relay(shop.service.port) as relay:
        relay.faults = ["lose"]
        options = {"host": relay.url, "writeKey": write_key, "calls": calls}
        assert run_node_script("send_segment_calls.js", options) == [200]
        assert len(relay.bodies) == 2
    shop.assert_revenue(25.5)


def test_purchase_is_queued_or_retried_during_an_outage(postgres, redis, create_shop):
    url = postgres.create_database()
    with LongTimeoutService(database_url=url, redis_url=redis.url) as service:
        shop, write_key = create_shop(service, goal="Order Completed"), service.api.create_key("server")
        analytics = Client(write_key, host=service.url, upload_interval=0.05)
        set_database_available(postgres, url, False)
        assert send_batch(shop, build_track(shop)) == ["queued"]
        # The link cannot be queued, and without it the purchase would match no decision.
        analytics.track("user-7", "Order Completed", {"total": 2}, anonymous_id=shop.unit)
        wait_until(lambda: analytics.consumers[0].rate_limit_start_time)
        set_database_available(postgres, url, True)
        analytics.shutdown()
        wait_until(lambda: shop.api.get(f"/experiments/{shop.experiment}/stats").is_success)
        wait_until(lambda: shop.api.get_total(shop.experiment, "reward_sum") == 42)


def test_write_key_is_accepted_in_header_or_body(shop, write_key):
    client, message = shop.service.create_client(None), build_track(shop, "Unused")
    browser_key = shop.api.create_key("browser")
    assert [
        response.status_code
        for response in (
            client.post("/v1/track", json=message, auth=(write_key, "")),
            client.post("/v1/track", json=message, headers={"authorization": f"Bearer {write_key}"}),
            client.post("/v1/page", json={"writeKey": write_key}),
            client.post("/v1/track", json=message),
            client.post("/v1/track", json=message | {"writeKey": "wrong"}),
            client.post("/v1/track", json=message | {"writeKey": browser_key}),
        )
    ] == [200, 200, 200, 401, 401, 403]


@pytest.mark.parametrize(
    ("body", "expected_status", "expected_cause"),
    [
        (gzip.compress(b" " * 50_000_000, 1), 413, "bytes at most"),
        (gzip.compress(b'{"batch": []}')[:-9], 400, "not valid gzip"),
        (b"{}", 400, "not valid gzip"),
        (gzip.compress(b"[" * 1_000_000), 400, "not valid JSON"),
        (gzip.compress(b'{"batch": {}}'), 400, "batch: must be a list"),
    ],
    ids=["large", "truncated", "uncompressed", "nested", "no list"],
)
def test_invalid_body_is_refused_with_cause(webhook_service, body, expected_status, expected_cause):
    response = webhook_service.api.post("/v1/batch", content=body, headers={"content-encoding": "gzip"})
    assert response.status_code == expected_status
    assert expected_cause in response.json()["detail"]


def test_invalid_message_is_logged_and_its_neighbours_count(shop):
    invalid_messages = [
        None,
        {"type": "track", "userId": shop.unit},
        {"type": "alias", "userId": "undefined", "previousId": shop.unit},
        build_track(shop, userId="undefined"),
        build_track(shop, userId="\ud83d"),
        build_track(shop, timestamp="yesterday"),
        build_track(shop, "Order Refunded", {"total": 1}),
        *(build_track(shop, properties={"total": total}) for total in (-1, float("nan"), [1], "12,50 €")),
    ]
    statuses = send_batch(shop, *invalid_messages, build_track(shop, "Vid\ud83deo\x00"), build_track(shop))
    assert statuses == ["rejected"] * len(invalid_messages) + ["ignored", "counted"]
    shop.assert_revenue(40)
    deliveries = shop.api.request_json("GET", "/webhooks/deliveries")["deliveries"]
    [delivery] = (item for item in deliveries if item["event_id"] == invalid_messages[-1]["messageId"])
    assert (delivery["source"], delivery["status"]) == ("segment", "rejected")
    assert delivery["detail"].startswith("properties.total")


@pytest.mark.parametrize("event", ["Order Completed", "Order Refunded"])
def test_one_invalid_event_raises_a_warning_when_its_batch_is_accepted(shop, event):
    valid = build_track(shop, properties={"total": 40, "revenue": "n/a"})
    invalid = build_track(shop, event, {"order_id": shop.order, "total": "12,50"})
    assert send_batch(shop, valid, invalid) == ["counted", "rejected"]
    checks = {check["code"]: check for check in shop.api.get_stats(shop.experiment)["health"]}
    assert "properties.total" in checks["segment_rejected"]["message"]
    assert not checks["segment_rejected"]["affects_result"]


def test_refund_is_no_reward_for_a_refund_goal_of_its_name(shop):
    goal = {"id": "order_refunded", "type": "refund"}
    experiment = shop.api.create_experiment(reward={"type": "amount", "other_goals": [goal]})
    shop.api.choose(experiment, shop.unit)
    order_id = secrets.randbelow(10**12)
    send_batch(shop, build_track(shop, properties={"order_id": float(order_id), "total": 40}))
    assert send_batch(shop, build_track(shop, "Order Refunded", {"order_id": order_id})) == ["counted"]
    assert not shop.api.get_stats(experiment)["outcomes"]["rejected"]
    assert shop.api.get_total(experiment, "reward_sum") == 0


def test_event_counts_for_goals_of_its_name_and_purchase_for_default_goal(shop):
    settings = [
        {},
        {"type": "score"},
        {"type": "amount", "goal": "order_completed"},
        {"other_goals": ["Order Completed", "Signed Up"]},
    ]
    experiments = [shop.api.create_experiment(reward=reward) for reward in settings]
    for experiment in experiments:
        shop.api.choose(experiment, shop.unit)
    messages = (
        build_track(shop),
        build_track(shop, "signed up", {"value": "monthly"}),
        build_track(shop, "Other"),
    )
    assert send_batch(shop, *messages) == ["counted", "counted", "ignored"]
    assert [list_entries(shop.api, experiment) for experiment in experiments] == [
        [("conversion", "1")],
        [],
        [("order_completed", "40")],
        [("Order Completed", "40"), ("Signed Up", "1")],
    ]
    assert "unknown_goal" not in [check["code"] for check in shop.api.get_stats(shop.experiment)["health"]]


@pytest.mark.parametrize("user_id", [None, "undefined", "new"])
def test_purchase_counts_for_anonymous_id(shop, user_id):
    user_id = f"user-{shop.order}" if user_id == "new" else user_id
    assert send_batch(shop, build_track(shop, userId=user_id, anonymousId=shop.unit)) == ["counted"]


def test_shared_computer_links_only_its_first_user(shop):
    messages = [
        {"type": "identify", "userId": f"{name}-{shop.order}", "anonymousId": shop.unit} for name in "ab"
    ]
    assert send_batch(shop, *messages) == ["linked", "conflict"]


def test_refund_without_total_returns_whole_order_even_before_it_arrives(shop):
    send_batch(shop, build_track(shop, "Order Refunded", {"order_id": shop.order}))
    send_batch(shop, build_track(shop))
    shop.assert_revenue(0)


def test_refunds_add_up_when_message_ids_differ(shop):
    refunds = [build_track(shop, "Order Refunded", {"order_id": shop.order, "total": 5}) for _ in range(2)]
    assert send_batch(shop, build_track(shop), *refunds, refunds[0])[1:] == [
        "counted",
        "counted",
        "duplicate",
    ]
    shop.assert_revenue(30)


@pytest.mark.parametrize(
    ("event_hours", "sent_hours", "expected_status"),
    [(-5, -5, "counted"), (5, 5, "counted"), (5, None, "counted"), (-5, 0, "unmatched"), (0, 5, "unmatched")],
)
def test_timestamp_is_corrected_by_senders_clock_skew(shop, event_hours, sent_hours, expected_status):
    def format_time(hours):
        return None if hours is None else (datetime.now(UTC) + timedelta(hours=hours)).isoformat()

    message = build_track(shop, timestamp=format_time(event_hours))
    assert send_batch(shop, message, sentAt=format_time(sent_hours)) == [expected_status]
