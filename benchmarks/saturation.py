"""Measure a saturated worker: calls that span many experiments, and the age of the weights that it serves."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import click

from benchmarks.load import UNIT_BODY, format_ratios, print_markdown_table, run_load
from tests.support.process import wait_until
from tests.support.service import LongTimeoutService
from tests.support.stores import Postgres, Redis

BUSY_EXPERIMENT_COUNT = 100
PROBE_COUNT = 10
BUYER_COUNT = 2_000


def measure_rate(service, path, body, seconds, **options):
    """Return requests per second. Each call has new ids wherever `body` contains `<run>`."""
    body = body.replace("<run>", str(time.monotonic_ns()))
    rate = run_load(service, path, body, duration_seconds=seconds, **options).requests_per_second
    time.sleep(1.5)  # Let the aggregation finish, so that it does not slow down the next case.
    return rate


def compare_page(service, round_count):
    """Return the cost of a page of ten experiments ÷ that of one `choose`, for new units."""
    experiments = [service.api.create_experiment(reward={"goal": "click"}) for _ in range(10)]
    unit = {"unit_id": "<run>-<unit>"}
    return [
        measure_rate(service, f"/experiments/{experiments[0]}/choose", json.dumps(unit), 2)
        / measure_rate(service, "/choose", json.dumps(unit | {"experiments": experiments}), 2)
        for _ in range(round_count)
    ]


def compare_purchase(service, round_count):
    """Return the cost of a purchase that counts in 25 experiments ÷ that of one that counts in one."""
    goals = ["single", *["shared"] * 25]
    experiments = [service.api.create_experiment(reward={"type": "amount", "goal": goal}) for goal in goals]
    page = json.dumps({"unit_id": "buyer-<unit>", "experiments": experiments})
    while service.api.get_total(experiments[0], "count") < BUYER_COUNT:
        measure_rate(service, "/choose", page, 4, unit_count=BUYER_COUNT)

    def measure_purchases(goal):
        body = {"unit_id": "buyer-<unit>", "event_id": "<run>-<request>", "value": 20, "goal": goal}
        return measure_rate(service, "/rewards", json.dumps(body), 2, unit_count=BUYER_COUNT)

    return [measure_purchases("single") / measure_purchases("shared") for _ in range(round_count)]


def measure_weight_ages(service):
    """Return the seconds from decisive rewards until the weights show them, with every experiment busy."""
    api = service.api
    # `thompson` may wait for its delay model to trust new rewards, so the probed experiments follow Q.
    policies = ["epsilon_greedy"] * PROBE_COUNT + ["thompson"] * (BUSY_EXPERIMENT_COUNT - PROBE_COUNT)
    experiments = [
        api.create_experiment(id=f"e{index:03}", policy={"type": policy})
        for index, policy in enumerate(policies)
    ]
    probed = experiments[:PROBE_COUNT]
    events = {experiment: [] for experiment in probed}
    for unit in range(100):
        body = {"unit_id": unit, "experiments": probed}
        for decision in api.request_json("POST", "/choose", body)["decisions"]:
            if decision["variant"] == "orange":
                events[decision["experiment"]].append({"experiment": decision["experiment"], "unit_id": unit})

    def is_orange_preferred(experiment):
        decision = api.choose(experiment)
        probability = decision["probability"] or 0.5
        return (probability if decision["variant"] == "orange" else 1 - probability) > 0.7

    ages = []
    with ThreadPoolExecutor() as executor:
        load = executor.submit(
            measure_rate,
            service,
            "/experiments/e<experiment>/choose",
            UNIT_BODY,
            3 + 2 * PROBE_COUNT,
            experiment_count=BUSY_EXPERIMENT_COUNT,
        )
        time.sleep(3)
        for experiment in probed:
            if load.done():
                break
            assert not is_orange_preferred(experiment)
            api.request_json("POST", "/rewards/batch", {"events": events[experiment]})
            started_at = time.monotonic()
            wait_until(lambda experiment=experiment: is_orange_preferred(experiment), timeout_seconds=60)
            ages.append(time.monotonic() - started_at)
            time.sleep(0.13 * len(ages) % 1)  # Reach each phase of the aggregation cycle.
        load.result()
    return ages


def measure_store(settings, round_count):
    with LongTimeoutService(**settings) as service:
        page_ratios = compare_page(service, round_count)
        purchase_ratios = compare_purchase(service, round_count)
        ages = measure_weight_ages(service)
        return [
            format_ratios(page_ratios),
            format_ratios(purchase_ratios),
            f"{median(ages):.1f} s, at most {max(ages):.1f} s",
            f"{service.list_workers()[0].memory_info().rss / 1e6:.0f} MB",
        ]


@click.command(help=__doc__)
@click.option("--rounds", "round_count", default=3)
def main(round_count):
    with Postgres() as postgres, Redis() as redis:
        stores = {"database_url": postgres.create_database(), "redis_url": redis.url}
        columns = [measure_store(settings, round_count) for settings in (stores, {})]
    names = [
        "a page of ten experiments ÷ one `choose`",
        "a purchase credited to 25 experiments ÷ to one",
        "age of the weights, with 100 busy experiments",
        "the worker's memory at the end",
    ]
    print_markdown_table(["cost", "Postgres and Redis", "SQLite"], zip(names, *columns, strict=True))


if __name__ == "__main__":
    main()
