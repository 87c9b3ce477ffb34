"""Subscriptions, PaymentIntents, delayed payments and reversals, in every order of delivery."""

import itertools
import secrets
import time

import pytest

from tests.integrations.stripe_events import (
    build_event,
    build_refund,
    build_reversal,
    build_session,
    send_event,
)


def build_subscription_session(shop, amount):
    fields = {"subscription": f"sub_{shop.order}", "invoice": f"in_{shop.order}_0", "amount_total": amount}
    return build_session(shop, mode="subscription", payment_intent=None, **fields)


def build_invoice(shop, number, amount, metadata=None):
    details = {"subscription": f"sub_{shop.order}", "metadata": metadata or {}}
    invoice = {"id": f"in_{shop.order}_{number}", "amount_paid": amount, "currency": "usd"}
    return build_event("invoice.paid", invoice | {"parent": {"subscription_details": details}})


def build_invoice_payment(shop, number):
    payment = {"type": "payment_intent", "payment_intent": f"pi_{shop.order}"}
    return build_event("invoice_payment.paid", {"invoice": f"in_{shop.order}_{number}", "payment": payment})


def build_intent(shop, amount=10000, **fields):
    intent = {"id": f"pi_{shop.order}", "amount": amount, "amount_received": amount, "currency": "usd"}
    return build_event("payment_intent.succeeded", intent | fields)


def assert_every_order_gives(shop, build_events, revenue, order_count=1):
    """Deliver each permutation of the events twice, for a new order and unit each time."""
    permutations = list(itertools.permutations(range(len(build_events()))))
    for permutation in permutations:
        shop.order, shop.unit = shop.order + 1, shop.enrol_unit()
        events = build_events()
        for index in permutation * 2:
            assert send_event(shop, events[index])["status"] != "unusable"
    variants = shop.api.get_stats(shop.experiment)["revenue"]["conversion"]["variants"].values()
    assert sum(variant["net"] for variant in variants) == pytest.approx(revenue * len(permutations))
    assert sum(variant["orders"] for variant in variants) == order_count * len(permutations)


def test_trial_counts_nothing_until_its_first_invoice_is_paid(shop):
    conversions = shop.api.create_experiment()
    shop.api.choose(conversions, shop.unit)
    assert send_event(shop, build_subscription_session(shop, 0))["status"] == "ignored"
    assert send_event(shop, build_invoice(shop, 0, 0))["status"] == "ignored"
    assert shop.api.get_total(conversions, "conversions") == 0
    assert send_event(shop, build_invoice(shop, 1, 4900))["status"] == "counted"
    assert shop.api.get_total(conversions, "conversions") == 1
    shop.assert_revenue(49)


def test_invoice_waits_for_the_session_that_names_its_unit(shop):
    assert send_event(shop, build_invoice(shop, 1, 4900))["status"] == "pending"
    assert send_event(shop, build_subscription_session(shop, 0))["status"] == "counted"
    shop.assert_revenue(49)


def test_first_payment_counts_once_and_its_refund_is_subtracted(shop):
    def build_events():
        return [
            build_subscription_session(shop, 10000),
            build_invoice(shop, 0, 10000),
            build_invoice_payment(shop, 0),
            build_refund(shop, 4000),
        ]

    assert_every_order_gives(shop, build_events, 60)


def test_first_payment_counts_once_when_its_session_names_no_invoice(shop):
    def build_events():
        session, invoice = build_subscription_session(shop, 10000), build_invoice(shop, 0, 10000)
        session["data"]["object"]["invoice"] = None
        invoice["data"]["object"] |= {
            "billing_reason": "subscription_create",
            "payment_intent": f"pi_{shop.order}",
        }
        return [session, invoice, build_refund(shop, 4000)]

    assert_every_order_gives(shop, build_events, 60)
    link_query = "SELECT * FROM orders WHERE event_id LIKE 'first-payment-%'"
    row_count = len(shop.service.execute_sql(link_query))
    shop.api.request_json("POST", "/units/erase", {"unit_id": shop.unit})
    assert len(shop.service.execute_sql(link_query)) < row_count
    assert shop.service.execute_sql(f"SELECT * FROM orders WHERE event_id LIKE '%{shop.order}%'") == []


def test_invoice_and_its_payment_intent_count_once_when_both_name_the_unit(shop):
    def build_events():
        metadata = {"banditd_unit_id": shop.unit}
        return [
            build_invoice(shop, 1, 10000, metadata),
            build_intent(shop, metadata=metadata),
            build_invoice_payment(shop, 1),
            build_refund(shop, 2500),
        ]

    assert_every_order_gives(shop, build_events, 75)


def test_renewals_add_up_with_the_fields_of_older_api_versions(shop):
    def build_events():
        renewal = {"id": f"in_{shop.order}_1", "amount_paid": 3000, "currency": "usd"}
        renewal |= {"subscription": f"sub_{shop.order}", "payment_intent": f"pi_{shop.order}"}
        return [
            build_subscription_session(shop, 10000),
            build_event("invoice.paid", renewal),
            build_refund(shop, 1000),
        ]

    assert_every_order_gives(shop, build_events, 120, order_count=2)


def test_refund_is_subtracted_when_only_its_charge_names_the_invoice(shop):
    def build_events():
        refund = build_refund(shop, 4000, invoice=f"in_{shop.order}_0")
        return [build_subscription_session(shop, 10000), refund]

    assert_every_order_gives(shop, build_events, 60)


@pytest.mark.parametrize("amount_paid", [7000, 0])
def test_first_payment_excludes_the_customer_credit_balance(shop, amount_paid):
    def build_events():
        invoice = build_invoice(shop, 0, amount_paid)
        invoice["data"]["object"] |= {"total": 10000, "billing_reason": "subscription_create"}
        return [build_subscription_session(shop, 10000), invoice]

    assert_every_order_gives(shop, build_events, amount_paid / 100)


def test_invoice_counts_when_the_unit_is_added_to_its_subscription_later(shop):
    def build_events():
        subscription = {"id": f"sub_{shop.order}", "metadata": {"banditd_unit_id": shop.unit}}
        return [build_invoice(shop, 0, 4900), build_event("customer.subscription.updated", subscription)]

    assert_every_order_gives(shop, build_events, 49)


def test_renewal_reaches_an_experiment_that_started_after_the_checkout(shop):
    send_event(shop, build_subscription_session(shop, 10000))
    later_experiment = shop.api.create_experiment(reward={"type": "amount"})
    shop.api.choose(later_experiment, shop.unit)
    send_event(shop, build_invoice(shop, 1, 3000))
    assert shop.api.get_total(later_experiment, "reward_sum") == 30


def test_subscription_link_is_unreadable_in_the_database_and_is_erased_with_its_unit(shop):
    send_event(shop, build_subscription_session(shop, 10000))
    send_event(shop, build_invoice_payment(shop, 0))
    send_event(shop, build_refund(shop, 100))
    shop.api.get("/webhooks/deliveries")
    for table in ("payment_links", "webhook_deliveries", "orders", "rewards"):
        rows = str(shop.service.execute_sql(f"SELECT * FROM {table}"))
        assert shop.unit not in rows
        assert f"sub_{shop.order}" not in rows
    shop.api.request_json("POST", "/units/erase", {"unit_id": shop.unit})
    assert shop.service.execute_sql(f"SELECT * FROM orders WHERE event_id LIKE '%{shop.order}%'") == []
    shop.enrol_unit(shop.unit)
    assert send_event(shop, build_invoice(shop, 1, 3000))["status"] == "pending"


def test_subscription_of_a_linked_id_counts_and_is_erased_with_any_id(shop):
    visitor, shop.unit = shop.unit, f"user-{shop.order}"
    shop.api.request_json("POST", "/units/link", {"unit_id": shop.unit, "alias": visitor})
    send_event(shop, build_subscription_session(shop, 10000))
    send_event(shop, build_invoice(shop, 1, 3000))
    shop.assert_revenue(130)
    shop.api.request_json("POST", "/units/erase", {"unit_id": visitor})
    shop.enrol_unit(shop.unit)
    assert send_event(shop, build_invoice(shop, 2, 3000))["status"] == "pending"


def test_session_and_its_payment_intent_count_once(shop):
    assert_every_order_gives(
        shop,
        lambda: [
            build_session(shop),
            build_intent(shop, metadata={"banditd_unit_id": shop.unit}),
            build_intent(shop),
        ],
        100,
    )


@pytest.mark.parametrize("payment_status", ["unpaid", "paid"])
def test_manual_capture_counts_the_captured_amount(shop, payment_status):
    def build_events():
        capture = build_intent(shop, amount_received=8000, capture_method="manual")
        return [build_session(shop, payment_status=payment_status), capture]

    assert_every_order_gives(shop, build_events, 80)


@pytest.mark.parametrize(("refunded_totals", "revenue"), [([], 80), ([2000], 80), ([2000, 3000], 70)])
def test_partial_capture_counts_the_captured_amount_in_older_api_versions(shop, refunded_totals, revenue):
    def build_events():
        capture = build_intent(shop, amount_received=8000, metadata={"banditd_unit_id": shop.unit})
        refunds = [build_refund(shop, total) for total in refunded_totals]
        return [capture | {"api_version": "2024-06-20"}, *refunds]

    assert_every_order_gives(shop, build_events, revenue)


def test_bank_debit_is_dated_by_its_checkout(shop):
    checkout_at = int(time.time()) - 7200
    session = build_session(shop, "async_payment_succeeded")
    session["data"]["object"] |= {"created": checkout_at, "expires_at": checkout_at + 86_400}
    assert send_event(shop, session)["status"] == "unmatched"
    metadata = {"banditd_unit_id": shop.unit}
    debit = build_intent(shop, created=checkout_at, payment_method_types=["sepa_debit"], metadata=metadata)
    assert send_event(shop, debit)["status"] == "unmatched"
    shop.order += 1
    card = build_intent(shop, created=checkout_at, payment_method_types=["card"], metadata=metadata)
    assert send_event(shop, card)["status"] == "counted"


@pytest.mark.parametrize("final_status", ["failed", "canceled"])
def test_refund_that_is_reversed_and_issued_again_is_subtracted_once(shop, final_status):
    def build_events():
        return [
            build_session(shop),
            build_reversal(shop, "refund.created", "re_1", 3000, "succeeded"),
            build_reversal(shop, "refund.updated", "re_1", 3000, final_status),
            build_reversal(shop, "refund.created", "re_2", 3000, "succeeded"),
        ]

    assert_every_order_gives(shop, build_events, 70)


@pytest.mark.parametrize(("is_issued_again", "revenue"), [(False, 100), (True, 70)])
def test_running_total_excludes_a_refund_that_failed_after_it(shop, is_issued_again, revenue):
    now = int(time.time())

    def build_events():
        failure = build_reversal(shop, "refund.failed", "re_1", 3000, "failed") | {"created": now - 20}
        failure["data"]["object"]["created"] = now - 30
        totals = [build_refund(shop, 3000) | {"created": at} for at in (now - 30, now - 10)]
        return [build_session(shop), failure, *totals[: 1 + is_issued_again]]

    assert_every_order_gives(shop, build_events, revenue)


def test_dispute_that_is_won_after_it_was_lost_is_restored(shop):
    def build_events():
        disputes = [
            build_reversal(shop, "charge.dispute.closed", "du_1", 7000, status) for status in ("lost", "won")
        ]
        return [build_session(shop), build_refund(shop, 3000), *disputes]

    assert_every_order_gives(shop, build_events, 70)


@pytest.mark.parametrize("event_type", ["charge.dispute.closed", "charge.dispute.created"])
def test_lost_dispute_adds_to_a_running_total(shop, event_type):
    for event in (
        build_session(shop),
        build_refund(shop, 3000),
        build_reversal(shop, event_type, "du_1", 5000, "lost"),
    ):
        send_event(shop, event)
    shop.assert_revenue(20)


def test_adaptive_pricing_session_and_its_refund_count_in_the_shops_currency(shop):
    def build_events():
        conversion = {"amount_total": 10000, "source_currency": "usd", "fx_rate": "1.4"}
        session = build_session(shop, amount_total=14000, currency="cad", currency_conversion=conversion)
        return [session, build_refund(shop, 7000, currency="cad")]

    assert_every_order_gives(shop, build_events, 50)


def test_purchase_is_never_a_score(shop):
    ratings = shop.api.create_experiment(reward={"type": "score"})
    shop.api.choose(ratings, shop.unit)
    assert send_event(shop, build_session(shop))["status"] == "counted"
    assert shop.api.get_total(ratings, "reward_sum") == 0


def test_delivery_log_says_why_an_event_earned_nothing(shop):
    event_id = f"evt_{secrets.token_hex(4)}"
    send_event(shop, build_session(shop, client_reference_id=None) | {"id": event_id})
    [latest] = shop.api.request_json("GET", "/webhooks/deliveries?limit=1")["deliveries"]
    assert (latest["source"], latest["event_id"], latest["status"]) == ("stripe", event_id, "unusable")
    assert "has no client_reference_id" in latest["detail"]
    assert "checkout.session.completed  unusable: the session" in shop.service.run_cli("webhooks").stdout
