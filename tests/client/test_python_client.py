"""The Python client. A test that uses `create_client` runs with both `Client` and `AsyncClient`."""

import asyncio
import inspect
import pickle
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from email.utils import formatdate
from typing import get_args
from unittest.mock import create_autospec
from uuid import uuid4

import numpy as np
import pytest

from banditd.client import (
    AsyncClient,
    Client,
    Decision,
    Refused,
    Stats,
    Undelivered,
    Unreachable,
    models,
    protocol,
)
from banditd.domain.assignment import Reason
from banditd.domain.reward_rules import Status
from tests.support.process import wait_until


class BlockingAdapter:
    """Wraps an `AsyncClient` so that its methods block until they complete."""

    def __init__(self, client, runner):
        self._client, self._runner = client, runner

    def __getattr__(self, name):
        return lambda *arguments, **options: self._runner.run(
            getattr(self._client, name)(*arguments, **options)
        )


@pytest.fixture(scope="module")
def key(embedded):
    return embedded.api.create_key("server")


@pytest.fixture(params=[Client, AsyncClient])
def create_client(request, embedded, key, monkeypatch):
    monkeypatch.setattr(protocol, "ATTEMPT_TIMEOUT_SECONDS", 60)  # A slow machine must not cause a retry.
    with asyncio.Runner() as runner, ExitStack() as stack:

        def create_and_register(url=embedded.url, key=key, **options):
            client = request.param(url, key, **{"timeout": 60, "patience": 60, **options})
            client = BlockingAdapter(client, runner) if request.param is AsyncClient else client
            stack.callback(client.close)
            return client

        yield create_and_register


@pytest.fixture
def client(create_client):
    return create_client()


@pytest.fixture
def unreachable_url():
    """The URL of a loopback port that refuses connections."""
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}"


@pytest.fixture
def amount_experiment(api):
    """An experiment with amount rewards, in which the unit "ann" has a decision."""
    experiment = api.create_experiment(reward={"type": "amount"})
    api.choose(experiment, "ann")
    return experiment


def wait_for_reward_sum(api, experiment, amount):
    wait_until(lambda: api.get_total(experiment, "reward_sum") == pytest.approx(amount))


def test_decision_is_sticky_and_reward_counts_once(client, api):
    experiment = api.create_experiment([{"id": "blue", "payload": {"text": "Käufer <b>"}}])
    first, second = client.choose(experiment, 123), client.choose(experiment, "123")
    assert first == Decision(experiment, "blue", "assigned", {"text": "Käufer <b>"}, second.decision_id, 1.0)
    assert second.reason == "sticky"
    assert client.reward(experiment, decision_id=first.decision_id).status == "counted"
    duplicate = client.reward(experiment, 123)
    assert (duplicate.status, duplicate.detail) == ("duplicate", "this decision has already converted")
    wait_until(lambda: client.stats(experiment)["variants"][0]["conversions"] == 1)


def test_choose_records_nothing_when_forced_unrecorded_or_crawler(client, api):
    experiment = api.create_experiment()
    assert client.choose(experiment, "ann", force="orange").variant == "orange"
    assert (
        client.choose_many([experiment], "ann", force={experiment: "orange"})[experiment].reason == "forced"
    )
    assert client.choose(experiment, "ann", record=False).reason == "excluded"
    assert client.choose(experiment, "ann", user_agent="Googlebot/2.1").reason == "bot"
    assert client.reward(experiment, "ann").status == "unmatched"


def test_choose_sends_context(client, api):
    experiment = api.create_experiment(context={"device": ["mobile", "desktop"], "member": ["true"]})
    client.choose(experiment, "ann", context={"device": "mobile", "member": True})
    client.choose_many([experiment], "bob", context={"device": "desktop", "member": None})
    wait_until(lambda: api.get_total(experiment, "count") == 2)
    segments = {
        tuple(segment["context"].values()) for segment in client.stats(experiment)["context"]["segments"]
    }
    assert segments == {("mobile", "true"), ("desktop", "other")}


def test_choose_many_falls_back_only_for_unknown_experiment(client, api, caplog):
    experiment = api.create_experiment()
    decisions = client.choose_many({"buton": "grey", experiment: "blue"}, "ann")
    assert list(decisions) == ["buton", experiment]
    assert decisions["buton"] == Decision("buton", "grey", "fallback")
    assert decisions[experiment].reason == "assigned"
    assert "there is no experiment 'buton'" in caplog.text


def test_choose_many_raises_and_records_nothing_without_fallbacks(client, api):
    experiment = api.create_experiment()
    with pytest.raises(Refused, match="there is no experiment 'buton'") as raised:
        client.choose_many([experiment, "buton"], "ann")
    assert pickle.loads(pickle.dumps(raised.value)).status == 404
    assert client.choose(experiment, "ann").reason == "assigned"
    assert client.choose_many([], "ann") == {}
    with pytest.raises(TypeError, match="call choose"):
        client.choose_many(experiment, "ann")


@pytest.mark.parametrize("name", ["a?b", "a#b", "a b", "ü%2F"])
def test_experiment_id_is_percent_encoded(client, name):
    with pytest.raises(Refused) as raised:
        client.choose(name, "ann")
    assert raised.value.detail == f"there is no experiment {name!r}"


@pytest.mark.parametrize("fault", ["drop", 502, 301])
def test_choose_falls_back_after_one_failure(create_client, relay, fault, caplog):
    relay.fault = fault
    client = create_client(relay.url)
    assert client.choose("button", "ann", fallback="blue") == Decision("button", "blue", "fallback")
    assert len(relay.bodies) == 1
    assert relay.url in caplog.text


def test_choose_falls_back_after_one_timeout(create_client, relay, caplog):
    relay.fault = "hold"

    def choose_and_get_bodies():
        """Return the relayed bodies. On a slow machine the timeout can expire before the request is sent."""
        decision = create_client(relay.url, timeout=0.05).choose("button", uuid4(), fallback="blue")
        assert decision == Decision("button", "blue", "fallback")
        return relay.bodies

    units = [body["unit_id"] for body in wait_until(choose_and_get_bodies)]
    assert len(set(units)) == len(units)
    assert relay.url in caplog.text


def test_choose_raises_only_without_fallback(create_client, unreachable_url, caplog):
    with pytest.raises(Unreachable, match=f"cannot reach banditd at {unreachable_url}"):
        create_client(unreachable_url).choose("button", "ann")
    assert create_client(unreachable_url).choose_many({"button": "blue"}, "ann")["button"].variant == "blue"
    assert create_client(key="revoked").choose("button", "ann", fallback="blue").reason == "fallback"
    assert "this key is unknown" in caplog.text


def test_circuit_opens_during_outage_and_closes_afterwards(create_client, relay, api, monkeypatch):
    experiment = api.create_experiment()
    client = create_client(relay.url)
    relay.fault = "drop"
    monkeypatch.setattr(protocol, "CIRCUIT_COOLDOWN_SECONDS", 3600)
    assert {client.choose(experiment, unit, fallback="blue").reason for unit in range(20)} == {"fallback"}
    assert len(relay.bodies) == 3
    relay.fault = None
    monkeypatch.setattr(protocol, "CIRCUIT_COOLDOWN_SECONDS", 0)
    assert client.choose(experiment, "ann", fallback="blue").reason == "assigned"
    monkeypatch.setattr(protocol, "CIRCUIT_COOLDOWN_SECONDS", 3600)
    assert client.choose(experiment, "bob", fallback="blue").reason == "assigned"


@pytest.mark.parametrize("event_id", [None, "order-1"])
def test_reward_counts_once_when_response_is_lost(create_client, relay, api, amount_experiment, event_id):
    relay.faults = ["lose", 503]
    assert (
        create_client(relay.url).reward(amount_experiment, "ann", value=20, event_id=event_id).status
        == "duplicate"
    )
    assert [body["event_id"] for body in relay.bodies] == [event_id] * 3
    wait_for_reward_sum(api, amount_experiment, 20)


def test_retry_sends_time_of_call_as_occurred_at(create_client, relay, amount_experiment):
    relay.faults = ["drop", 404]
    before = datetime.now(UTC)
    assert create_client(relay.url).reward(amount_experiment, "ann", value=20).status == "counted"
    first, second, third = (body.get("occurred_at") for body in relay.bodies)
    assert first is None
    assert second == third
    assert before <= datetime.fromisoformat(second) <= datetime.now(UTC)


def test_reward_failures_do_not_open_circuit(create_client, relay, amount_experiment):
    client = create_client(relay.url)
    relay.fault = "busy"
    for _ in range(3):
        with pytest.raises(Undelivered):
            client.reward(amount_experiment, "ann", value=20)
    assert len(relay.bodies) == 3
    relay.fault = None
    assert client.choose(amount_experiment, "ann", fallback="blue").reason == "sticky"


def test_retry_corrects_occurred_at_for_clock_skew(create_client, relay, amount_experiment):
    client = create_client(relay.url)
    relay.date = formatdate(time.time() - 3600, usegmt=True)
    client.choose(amount_experiment, "ann")
    relay.faults = ["drop"]
    client.reward(amount_experiment, "ann", value=20)
    age = datetime.now(UTC) - datetime.fromisoformat(relay.bodies[-1]["occurred_at"])
    assert age.total_seconds() == pytest.approx(3600, abs=60)


def test_retry_succeeds_when_date_header_is_malformed(create_client, relay, amount_experiment):
    client = create_client(relay.url)
    relay.date = "yesterday"
    client.choose(amount_experiment, "ann")
    relay.faults = ["drop"]
    assert client.reward(amount_experiment, "ann", value=20).status == "counted"


def test_resend_counts_undelivered_reward_after_window_closes(create_client, unreachable_url, api):
    experiment, unit = api.create_experiment(reward={"type": "amount", "window": 1}), uuid4()
    with pytest.raises(Undelivered, match="resend") as raised:
        create_client(unreachable_url, patience=0.01).reward_unit(
            unit, value=Decimal("19.90"), event_id=uuid4()
        )
    # The decision is made after the reward call, so a slow machine cannot move the reward past the window.
    api.choose(experiment, str(unit))
    wait_until(lambda: api.reward(experiment, unit_id=str(unit), value=0, goal="probe") == "expired")
    pending = pickle.loads(pickle.dumps(raised.value)).pending
    create_client().resend(pending)
    create_client().resend(pending)
    wait_for_reward_sum(api, experiment, 19.9)


def test_invalid_reward_is_refused_without_retry(create_client, relay, amount_experiment):
    client = create_client(relay.url)
    invalid_rewards = [
        ("give a decision_id or a unit_id", {"value": 1}),
        ("value: .*finite", {"unit_id": "ann", "value": float("nan")}),
        ("occurred_at: .*timezone", {"unit_id": "ann", "value": 1, "occurred_at": datetime(2020, 1, 1)}),
        ("amount: unknown field", {"unit_id": "ann", "amount": 1}),
    ]
    for cause, fields in invalid_rewards:
        with pytest.raises(Refused, match=cause):
            client.reward(amount_experiment, **fields)
    assert len(relay.bodies) == len(invalid_rewards)


def test_reward_is_unmatched_when_id_is_missing(client, amount_experiment):
    assert client.reward(amount_experiment, decision_id=None, value=5).status == "unmatched"
    assert client.reward(amount_experiment, "", value=5).status == "unmatched"
    assert client.reward_unit("", value=5) == {}


def test_reward_unit_credits_all_experiments_and_refund_subtracts(client, api):
    unit, order = uuid4(), uuid4()
    amount_experiment = api.create_experiment(reward={"type": "amount"})
    binary_experiment = api.create_experiment()
    client.choose_many([amount_experiment, binary_experiment], unit)
    results = client.reward_unit(unit, value=np.float32(100), event_id=order, currency="EUR")
    assert {name: result.status for name, result in results.items()} == {
        amount_experiment: "counted",
        binary_experiment: "counted",
    }
    assert client.refund(order, 15).status == "counted"
    client.refund(order, refund_id="r1", amount=Decimal(10))
    wait_for_reward_sum(api, amount_experiment, 85)


def test_reward_batch_keeps_order_and_rejects_only_invalid_event(client, api, amount_experiment, caplog):
    events = [
        {"experiment": amount_experiment, "unit_id": "ann", "value": 1, "event_id": index}
        for index in range(1200)
    ]
    events[700]["value"] = float("nan")
    results = client.reward_batch(iter(events))
    assert [index for index, result in enumerate(results) if result.status != "counted"] == [700]
    assert (len(results), results[700].status) == (1200, "rejected")
    assert results[0].experiments[amount_experiment].status == "counted"
    assert "1 rejected; first cause: value" in caplog.text
    assert client.reward_batch([]) == []
    wait_for_reward_sum(api, amount_experiment, 1199)


def test_reward_batch_returns_unsent_events_when_interrupted(create_client, relay, api, amount_experiment):
    explicit_time = datetime.now(UTC) + timedelta(seconds=20)
    events = [
        {"experiment": amount_experiment, "unit_id": "ann", "value": 1, "event_id": index}
        for index in range(1100)
    ]
    events[-1]["occurred_at"] = explicit_time
    relay.faults, relay.fault = [None], "busy"
    with pytest.raises(Undelivered) as raised:
        create_client(relay.url).reward_batch(events)
    relay.fault = None
    relay.bodies.clear()
    create_client(relay.url).resend(raised.value.pending)
    resent = [event for body in relay.bodies for event in body["events"]]
    assert [event["event_id"] for event in resent] == list(range(500, 1100))
    assert all(event["occurred_at"] for event in resent)
    assert resent[-1]["occurred_at"] == explicit_time.isoformat()
    assert "occurred_at" not in events[600]
    wait_for_reward_sum(api, amount_experiment, 1100)


def test_ranking_counts_once_when_retried(create_client, relay, api):
    experiment = api.create_experiment(reward={"type": "preference"})
    relay.faults = ["lose"]
    assert create_client(relay.url).prefer(experiment, ("orange", "blue"), event_id=1).status == "duplicate"


def test_client_accepts_url_with_path_prefix(create_client, relay, amount_experiment):
    assert create_client(f"{relay.url}/behind/a/proxy/").choose(amount_experiment, "ann").reason == "sticky"


def test_client_reads_environment_and_rejects_invalid_settings(monkeypatch, embedded, key, amount_experiment):
    monkeypatch.delenv("BANDITD_KEY", raising=False)
    with pytest.raises(ValueError, match="set BANDITD_KEY"):
        Client()
    with pytest.raises(ValueError, match="url must start with"):
        Client("localhost:8000", key)
    with pytest.raises(ValueError, match="port in url"):
        Client("http://127.0.0.1:port", key)
    with pytest.raises(ValueError, match="printable ASCII"):
        Client(embedded.url, "wröng")
    with pytest.raises(ValueError, match="timeout=0"):
        Client(embedded.url, key, timeout=0)
    monkeypatch.setenv("BANDITD_URL", embedded.url)
    monkeypatch.setenv("BANDITD_KEY", f"{key}\n")
    with Client(timeout=60) as client:
        assert client.choose(amount_experiment, "ann").reason == "sticky"


def test_client_can_be_shared_between_threads_and_tasks(embedded, key, api):
    experiment = api.create_experiment()

    async def choose_concurrently():
        async with AsyncClient(embedded.url, key, timeout=60) as client:
            return await asyncio.gather(*(client.choose(experiment, unit) for unit in range(150)))

    with Client(embedded.url, key, timeout=60) as client, ThreadPoolExecutor(16) as executor:
        first = [
            decision.decision_id
            for decision in executor.map(lambda unit: client.choose(experiment, unit), range(150))
        ]
    assert first == [decision.decision_id for decision in asyncio.run(choose_concurrently())]
    assert len(set(first)) == 150


def test_client_is_fork_safe_and_imports_no_service_modules(embedded, key, api):
    program = f"""
import os, sys
from banditd.client import Client
client = Client({embedded.url!r}, {key!r}, timeout=60)
choose = lambda unit: client.choose({api.create_experiment()!r}, unit).decision_id
expected = [choose(0), choose(1)]
unit = int(bool(os.fork()))
assert all(choose(unit) == expected[unit] for _ in range(100))
assert not unit or os.wait()[1] == 0
assert not {{"numpy", "fastapi", "pydantic", "sqlalchemy", "aiohttp", "banditd.engine"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_client_types_match_service_responses(api, amount_experiment):
    stats = api.get_stats(amount_experiment)
    assert Stats.__annotations__.keys() == stats.keys()
    assert models.VariantStats.__annotations__.keys() == stats["variants"][0].keys()
    assert models.Verdict.__annotations__.keys() == stats["verdict"].keys()
    assert set(get_args(models.Reason)) == {*get_args(Reason), "fallback"}
    assert models.Status == Status
    assert inspect.iscoroutinefunction(AsyncClient.choose)


def test_client_supports_create_autospec():
    mock = create_autospec(Client, instance=True)
    mock.choose("button")
    with pytest.raises(TypeError, match="experiment"):
        mock.choose()


def test_export_continues_from_cursor_and_keeps_file_after_failure(api, client, tmp_path):
    experiment, path = api.create_experiment(store_unit_ids=True), tmp_path / "decisions.csv"
    api.choose(experiment, "first")
    cursor = client.export(experiment, path, since=datetime.now(UTC) - timedelta(minutes=1))
    api.choose(experiment, "second")
    client.export(experiment, path, cursor=cursor)
    with pytest.raises(Refused, match="cursor: it is not from the rewards"):
        client.export(experiment, path, table="rewards", cursor=cursor)
    assert [line.split(",")[-1] for line in path.read_text().splitlines()] == ["unit_id", "second"]
    assert list(tmp_path.iterdir()) == [path]
