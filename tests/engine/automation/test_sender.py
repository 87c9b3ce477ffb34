"""Receivers that are slow, absent or misconfigured."""

import asyncio

import pytest
from pydantic import ValidationError

from banditd.config import Config
from tests.support.notification_receiver import NotificationReceiver
from tests.support.process import find_free_port


def test_slow_receiver_delays_no_change(run_with_engine):
    async def test(engine):
        await engine.create_experiment("first")
        delivery = asyncio.create_task(engine.notification_sender.deliver_due_notifications())
        await engine.create_experiment("second")
        assert not delivery.done()
        receiver.may_respond.set()
        await delivery
        assert [body["data"]["experiment"] for body in receiver.list_bodies()] == ["first", "second"]

    with NotificationReceiver() as receiver:
        receiver.may_respond.clear()
        run_with_engine(test, **receiver.settings)


def test_delivery_error_names_cause_and_not_address(run_with_engine):
    async def test(engine):
        await engine.create_experiment("shop")
        await engine.notification_sender.deliver_due_notifications()
        [delivery] = await engine.outbox.list_deliveries(10)
        assert delivery.error == "the connection to the receiver failed: Connection refused"

    run_with_engine(test, notify_url=f"http://127.0.0.1:{find_free_port()}/private-token")


@pytest.mark.parametrize(
    ("name", "value", "expected_message"),
    [("notify_url", "127.0.0.1/hook", "https://"), ("notify_secret", "not base64!", "whsec_")],
)
def test_config_refuses_invalid_notification_setting(name, value, expected_message):
    with pytest.raises(ValidationError, match=expected_message):
        Config(**{name: value})
