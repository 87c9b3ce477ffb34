import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import permutations
from uuid import uuid4

import pytest

AMOUNT = {"type": "amount"}


def format_past_time(seconds):
    return (datetime.now(UTC) - timedelta(seconds=seconds)).isoformat()


def generate_id():
    return uuid4().hex


def test_conversion_counts_once_by_unit_id_or_decision_id(api):
    experiment = api.create_experiment()
    decision = api.choose(experiment, 7)

    assert api.request_json("POST", f"/experiments/{experiment}/reward", {"unit_id": "7"}) == {
        "status": "counted"
    }
    repeated = api.request_json(
        "POST", f"/experiments/{experiment}/reward", {"decision_id": decision["decision_id"]}
    )

    assert repeated == {"status": "duplicate", "detail": "this decision has already converted"}
    [served] = [
        variant for variant in api.get_stats(experiment)["variants"] if variant["id"] == decision["variant"]
    ]
    assert (served["count"], served["conversions"], served["reward_sum"], served["q"]) == (1, 1, 1, 1)


def test_zero_reward_does_not_block_a_later_conversion(api):
    experiment = api.create_experiment()
    api.choose(experiment, "u")
    statuses = [api.reward(experiment, unit_id="u", value=value) for value in (0, 0, 1, 0)]
    assert statuses == ["counted", "counted", "counted", "duplicate"]
    assert (api.get_total(experiment, "conversions"), api.get_total(experiment, "reward_sum")) == (1, 1)


def test_orders_add_up_by_event_id(api):
    experiment, first, second = api.create_experiment(reward=AMOUNT), generate_id(), generate_id()
    api.choose(experiment, "u")
    api.choose(experiment, "v")

    assert api.reward(experiment, unit_id="u", value=20, event_id=first) == "counted"
    assert api.reward(experiment, unit_id="u", value=30.5, event_id=second) == "counted"
    assert api.reward(experiment, unit_id="v", value=99, event_id=first) == "duplicate"
    assert api.reward(experiment, unit_id="nobody", value=99, event_id=first) == "duplicate"
    assert api.reward(experiment, unit_id="u", value=99) == "duplicate"
    assert (api.get_total(experiment, "conversions"), api.get_total(experiment, "reward_sum")) == (1, 50.5)


def test_score_q_averages_only_the_received_scores(api):
    experiment = api.create_experiment(["only"], reward={"type": "score", "direction": "minimize"})
    for unit in "abc":
        api.choose(experiment, unit)

    assert api.reward(experiment, unit_id="a", value=-3) == "counted"
    assert api.reward(experiment, unit_id="b", value=0) == "counted"
    assert api.reward(experiment, unit_id="b", value=8, event_id=generate_id()) == "duplicate"
    assert (api.get_total(experiment, "count"), api.get_total(experiment, "q")) == (3, -1.5)


def test_reward_without_a_decision_is_unmatched_and_can_be_retried(api):
    experiment, other, order = api.create_experiment(), api.create_experiment(), generate_id()
    foreign = api.choose(other, "u")["decision_id"]

    for name in ({"unit_id": "u"}, {"decision_id": None}, {"decision_id": "?"}, {"decision_id": foreign}):
        assert api.reward(experiment, **name, event_id=order) == "unmatched"
    assert api.get_total(experiment, "conversions") == 0
    assert api.get_stats(experiment)["outcomes"]["unmatched"] == 4

    api.choose(experiment, "u")
    assert api.reward(experiment, unit_id="u", event_id=order) == "counted"


def test_reward_window_uses_occurred_at(api):
    experiment = api.create_experiment(reward={"window": "PT1S"})
    api.choose(experiment, "u")
    time.sleep(1.05)

    assert api.reward(experiment, unit_id="u") == "expired"
    assert api.reward(experiment, unit_id="u", occurred_at=format_past_time(90)) == "unmatched"
    assert api.reward(experiment, unit_id="u", occurred_at=format_past_time(45)) == "counted"
    assert api.reward(experiment, unit_id="u") == "expired"


@pytest.mark.parametrize("stop_action", [("pause", None), ("finish", {"winner": "orange"})])
def test_rewards_count_when_experiment_is_stopped(api, stop_action):
    experiment = api.create_experiment()
    api.choose(experiment, "u")
    api.request_json("POST", f"/experiments/{experiment}/{stop_action[0]}", stop_action[1])

    assert api.reward(experiment, decision_id=api.choose(experiment, "v")["decision_id"]) == "unmatched"
    assert api.reward(experiment, unit_id="u") == "counted"
    assert api.get_stats(experiment)["outcomes"]["unmatched"] == 0


def test_concurrent_duplicate_rewards_count_once(api):
    experiment, order = api.create_experiment(reward=AMOUNT), generate_id()
    api.choose(experiment, "u")
    with ThreadPoolExecutor(20) as pool:
        statuses = list(
            pool.map(lambda _: api.reward(experiment, unit_id="u", value=5, event_id=order), range(20))
        )
    assert sorted(statuses) == ["counted"] + ["duplicate"] * 19
    assert api.get_total(experiment, "reward_sum") == 5


def test_unit_reward_goes_to_each_experiment_that_tracks_the_goal(api):
    goal, unit = generate_id(), generate_id()
    binary, revenue = (
        api.create_experiment(reward={"goal": goal}),
        api.create_experiment(reward={**AMOUNT, "goal": goal}),
    )
    reporting = api.create_experiment(reward={"goal": "signup", "other_goals": [goal]})
    euros = api.create_experiment(reward={**AMOUNT, "goal": goal, "currency": "eur"})
    unrelated, unvisited = (
        api.create_experiment(reward={"goal": "signup"}),
        api.create_experiment(reward={"goal": goal}),
    )
    api.request_json(
        "POST", "/choose", {"experiments": [binary, revenue, reporting, euros, unrelated], "unit_id": unit}
    )
    purchase = {"unit_id": unit, "goal": goal, "value": 59.9, "event_id": generate_id(), "currency": "usd"}

    for status in ("counted", "duplicate"):
        results = {
            result["experiment"]: result["status"]
            for result in api.request_json("POST", "/rewards", purchase)["results"]
        }
        assert results == {binary: status, revenue: status, reporting: status, euros: status}

    assert [api.get_total(name, "reward_sum") for name in (binary, revenue, reporting, euros, unrelated)] == [
        1,
        59.9,
        0,
        pytest.approx(59.9 / api.request_json("GET", "/exchange-rates")["rates"]["USD"]),
        0,
    ]
    assert sum(row["reward_sum"] for row in api.get_stats(reporting)["goals"][goal].values()) == 59.9
    assert api.get_stats(unvisited)["outcomes"]["unmatched"] == 0

    assert (
        api.request_json("POST", "/rewards", {**purchase, "unit_id": "stranger", "event_id": generate_id()})[
            "results"
        ]
        == []
    )
    assert api.get_stats(unvisited)["outcomes"]["unmatched"] == 1


def test_secondary_goal_is_reported_separately(api):
    experiment = api.create_experiment(["only"], reward={**AMOUNT, "goal": "purchase"})
    api.choose(experiment, "u")
    api.choose(experiment, "v")

    assert [api.reward(experiment, unit_id="u", goal="signup") for _ in "12"] == ["counted", "duplicate"]
    assert api.reward(experiment, unit_id="u", value=40) == "counted"

    stats = api.get_stats(experiment)
    assert list(stats["goals"]) == ["signup"]
    assert stats["goals"]["signup"]["only"].items() >= {"conversions": 1, "reward_sum": 1, "q": 0.5}.items()
    assert stats["variants"][0]["reward_sum"] == 40


def test_refund_total_is_independent_of_order_and_repeats(api):
    experiment = api.create_experiment(reward=AMOUNT)
    orders = list(permutations(["order", 10, 15]))
    for steps in orders:
        unit = order = generate_id()
        api.choose(experiment, unit)
        for step in steps * 2:
            if step == "order":
                api.reward(experiment, unit_id=unit, value=100, event_id=order)
            else:
                api.request_json("POST", "/refunds", {"event_id": order, "refunded_total": step})
    assert api.get_total(experiment, "reward_sum") == 85 * len(orders)


def test_refund_is_capped_by_its_order_and_keeps_the_conversion(api):
    experiment, binary, kept, returned = (
        api.create_experiment(reward=AMOUNT),
        api.create_experiment(),
        generate_id(),
        generate_id(),
    )
    api.request_json("POST", "/choose", {"experiments": [experiment, binary], "unit_id": "u"})
    api.reward(experiment, unit_id="u", value=30, event_id=kept)
    api.reward(experiment, unit_id="u", value=20, event_id=returned)
    api.reward(binary, unit_id="u", event_id=returned)

    for part, amount, remaining in (("a", 5, 45), ("a", 5, 45), ("b", 5, 40), ("c", 500, 30)):
        api.request_json("POST", "/refunds", {"event_id": returned, "refund_id": part, "amount": amount})
        assert api.get_total(experiment, "reward_sum") == remaining
    assert api.get_total(experiment, "conversions") == api.get_total(binary, "reward_sum") == 1


@pytest.mark.parametrize("order_index", [0, 1, 2])
def test_refund_in_another_currency_is_converted(api, order_index):
    experiment, order = api.create_experiment(reward=AMOUNT), generate_id()
    api.choose(experiment, "u")
    calls = [
        ("/refunds", {"event_id": order, "refund_id": currency, "amount": amount, "currency": currency})
        for amount, currency in ((1500, "JPY"), (10, "USD"))
    ]
    sale = {"unit_id": "u", "value": 100, "event_id": order, "currency": "USD"}
    calls.insert(order_index, (f"/experiments/{experiment}/reward", sale))

    statuses = [api.request_json("POST", *call)["status"] for call in calls]

    assert statuses == ["counted"] * 3
    yen_per_dollar = api.request_json("GET", "/exchange-rates?base=USD")["rates"]["JPY"]
    assert api.get_total(experiment, "reward_sum") == pytest.approx(90 - 1500 / yen_per_dollar)


def test_unit_reward_is_rejected_when_no_experiment_accepts_it(embedded):
    api, goal = embedded.api, generate_id()
    api.choose(api.create_experiment(reward={**AMOUNT, "goal": goal}), "u")
    api.create_experiment(reward={"type": "score", "goal": goal})

    for invalid_fields in ({"value": -5}, {"goal": "unheard-of", "occurred_at": format_past_time(-3600)}):
        assert api.post("/rewards", json={"unit_id": "u", "goal": goal, **invalid_fields}).status_code == 422


def test_batch_reports_invalid_events_by_index_and_keeps_the_rest(api):
    goal = generate_id()
    experiment = api.create_experiment(reward={**AMOUNT, "goal": goal})
    api.choose(experiment, "u")
    valid_events = [
        {"experiment": experiment, "unit_id": "u", "value": 1, "event_id": generate_id()} for _ in range(1200)
    ]
    events = [
        {"unit_id": "u", "goal": goal, "value": 2, "event_id": generate_id()},
        {"experiment": experiment, "unit_id": "u", "value": -1},
        {"experiment": "absent", "unit_id": "u"},
        {"experiment": experiment, "unit_id": "\0", "value": 1},
        17,
        {"experiment": experiment, "unit_id": "stranger", "value": 1},
        *valid_events,
        valid_events[0],
    ]

    results = api.request_json("POST", "/rewards/batch", {"events": events})["results"]

    statuses = ["counted", *["rejected"] * 4, "unmatched", *["counted"] * 1200, "duplicate"]
    assert [(result["index"], result["status"]) for result in results] == list(enumerate(statuses))
    assert "negative" in results[1]["detail"]
    assert "absent" in results[2]["detail"]
    assert api.get_total(experiment, "reward_sum") == 1202


def test_unmatched_warning_ignores_units_outside_the_traffic_share(embedded):
    api = embedded.api
    correct, misconfigured = api.create_experiment(traffic=0.3), api.create_experiment(traffic=0.3)
    for unit in range(200):
        api.request_json("POST", "/choose", {"experiments": [correct, misconfigured], "unit_id": unit})
    events = [{"experiment": correct, "unit_id": unit} for unit in range(200)]
    events += [{"experiment": misconfigured, "unit_id": f"customer-{unit}"} for unit in range(200)]
    api.request_json("POST", "/rewards/batch", {"events": events})

    warnings = [
        {check["code"] for check in api.get_stats(name)["health"]} for name in (correct, misconfigured)
    ]
    assert ["unmatched_rewards" in codes for codes in warnings] == [False, True]


def test_concurrent_first_sales_agree_on_one_currency(api):
    experiment = api.create_experiment(reward=AMOUNT)
    path = f"/experiments/{experiment}"
    api.choose(experiment, "u")
    assert api.reward(experiment, unit_id="stranger", value=5, currency="GBP") == "unmatched"

    def send_order(currency):
        order = {"unit_id": "u", "value": 10, "currency": currency, "event_id": generate_id()}
        return api.post(f"{path}/reward", json=order)

    with ThreadPoolExecutor() as threads:
        assert [response.status_code for response in threads.map(send_order, ("usd", "JPY"))] == [200, 200]

    currency = api.get_stats(experiment)["revenue"]["conversion"]["currency"]
    rates = api.request_json("GET", f"/exchange-rates?base={currency}")["rates"]
    assert api.get_total(experiment, "reward_sum") == pytest.approx(10 / rates["USD"] + 10 / rates["JPY"])


@pytest.mark.parametrize(
    ("settings", "body", "cause"),
    [
        ({}, "{}", "decision_id or a unit_id"),
        ({}, '{"unit_id": "u", "value": 2}', "0 or 1"),
        ({}, '{"unit_id": "u", "value": true}', "value"),
        ({}, '{"unit_id": "u", "occurred_at": "2999-01-01T00:00:00Z"}', "future"),
        ({}, '{"unit_id": "u", "occurred_at": "2020-01-01T00:00:00"}', "timezone"),
        ({}, '{"unit_id": "u", "amount": 3}', "amount: unknown field"),
        (AMOUNT, '{"unit_id": "u"}', "value: required"),
        (AMOUNT, '{"unit_id": "u", "value": NaN}', "value"),
        (AMOUNT, '{"unit_id": "u", "value": -0.01}', "negative"),
        (AMOUNT, '{"unit_id": "u", "value": 1e200}', "less than"),
        (AMOUNT, '{"unit_id": "u", "value": 1, "event_id": "a\\u0000b"}', "event_id"),
        (AMOUNT, '{"unit_id": "u", "value": 1, "currency": "dollar"}', "currency"),
        ({"type": "score"}, '{"unit_id": "u"}', "value: required"),
    ],
)
def test_invalid_reward_is_rejected_with_its_cause(embedded, settings, body, cause):
    experiment = embedded.api.create_experiment(reward=settings)
    response = embedded.api.post(f"/experiments/{experiment}/reward", content=body)
    assert response.status_code == 422
    assert cause in response.json()["detail"]
