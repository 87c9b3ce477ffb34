"""Time every feature through every interface, on both databases, at a base size and at ten times that.

The base size is 10 experiments, of which one has 4 variants and 20,000 decisions; 3 experiments in a call;
100 events in a batch; and 10,000 simulated visitors. Each result is the median latency in ms for one client.
"""

import asyncio
import base64
import hmac
import json
import re
import subprocess
import sys
import time
from contextlib import ExitStack

import click

from banditd import Bandit
from banditd.client import AsyncClient, Client
from benchmarks.load import measure_median_ms, print_markdown_table
from benchmarks.seed_data import BenchmarkClient, seed_history
from tests.console.console_client import ConsoleClient
from tests.support.browser import launch_chromium, serve_site
from tests.support.notification_receiver import NotificationReceiver
from tests.support.service import ADMIN_KEY, Service
from tests.support.stores import Postgres, Redis

WEBHOOK_SECRET = "a-webhook-secret"
MAIN_PATH = "/experiments/main"


def generate_hot_path_cases(client, experiments):
    """Yield (name, operation) pairs, as every `generate_*_cases` does, for `measure_median_ms`."""

    def build_order(index):
        return {"unit_id": "buyer", "value": 20, "event_id": f"order-{index}"}

    def build_batch(index):
        orders = [build_order(f"{index}-{offset}") for offset in range(len(experiments) * 100 // 3)]
        return {"events": [order | {"experiment": experiments[0]} for order in orders]}

    def build_flag_request(index):
        return {"context": {"targetingKey": f"flag-{index}", "experiments": experiments}}

    requests = {
        "choose, new": (f"{MAIN_PATH}/choose", lambda index: {"unit_id": index}),
        "choose, returning": (f"{MAIN_PATH}/choose", lambda _: {"unit_id": "buyer"}),
        "choose, user agent": (
            f"{MAIN_PATH}/choose",
            lambda index: {"user_agent": f"Mozilla/5.0 Safari/{index}"},
        ),
        "choose, several": ("/choose", lambda index: {"unit_id": index, "experiments": experiments}),
        "reward": (f"/experiments/{experiments[0]}/reward", build_order),
        "reward, all experiments": ("/rewards", build_order),
        "reward, batch": ("/rewards/batch", build_batch),
        "refund": ("/refunds", lambda index: {"event_id": "order-0", "refunded_total": index / 1e6}),
        "preference": (
            "/experiments/ranked/preferences",
            lambda index: {"ranking": ["v1", "v0"], "event_id": index},
        ),
        "import, batch": (
            "/decisions/batch",
            lambda index: {
                "decisions": [
                    {"experiment": experiments[0], "unit_id": f"old-{index}-{offset}", "variant": "v0"}
                    for offset in range(100)
                ]
            },
        ),
        "OFREP, one flag": ("/ofrep/v1/evaluate/flags/main", build_flag_request),
        "OFREP, all flags": ("/ofrep/v1/evaluate/flags", build_flag_request),
    }
    client.send_request("POST", "/choose", {"unit_id": "buyer", "experiments": experiments})
    client.send_request("POST", "/rewards", build_order(0))
    for name, (path, build_body) in requests.items():
        yield (
            name,
            lambda index, path=path, build_body=build_body: client.send_request(
                "POST", path, build_body(index)
            ),
        )


def generate_webhook_cases(client):
    def send_stripe_event(index):
        session = {"id": f"cs_{index}", "client_reference_id": "buyer", "payment_status": "paid"}
        event_data = {"object": session | {"amount_total": 2000, "currency": "eur"}}
        body = json.dumps({"type": "checkout.session.completed", "data": event_data}).encode()
        now = int(time.time())
        signature = hmac.new(WEBHOOK_SECRET.encode(), b"%d.%s" % (now, body), "sha256").hexdigest()
        assert b"counted" in client.send_request(
            "POST", "/webhooks/stripe", body, {"stripe-signature": f"t={now},v1={signature}"}
        )

    def send_shopify_event(index):
        order = {"id": index, "total_price": "20.00", "currency": "EUR", "customer": {"id": "buyer"}}
        body = json.dumps(order).encode()
        signature = base64.b64encode(hmac.digest(WEBHOOK_SECRET.encode(), body, "sha256")).decode()
        headers = {"x-shopify-topic": "orders/paid", "x-shopify-hmac-sha256": signature}
        assert b"counted" in client.send_request("POST", "/webhooks/shopify", body, headers)

    yield "Stripe webhook", send_stripe_event
    yield "Shopify webhook", send_shopify_event

    def send_segment_call(call, index):
        ids = {"userId": f"member-{index}", "anonymousId": f"guest-{index}", "previousId": f"old-{index}"}
        purchase = {
            "type": "track",
            "userId": "buyer",
            "event": "Order Completed",
            "messageId": f"{call}-{index}",
        }
        purchase["properties"] = {"total": 20}
        body = {"track": purchase, "batch": {"batch": [purchase]}}.get(call, ids)
        client.send_request("POST", f"/v1/{call}", body)

    for call in ("track", "batch", "identify", "alias"):
        yield f"Segment {call}", lambda index, call=call: send_segment_call(call, index)


def generate_admin_cases(client, variants):
    def run_lifecycle(index):
        client.send_request("POST", "/experiments", {"id": f"brief-{index}", "variants": variants})
        client.send_request("POST", f"/experiments/brief-{index}/variants", {"id": "late"})
        client.send_request("POST", f"/experiments/brief-{index}/variants/late/resume")
        client.send_request("DELETE", f"/experiments/brief-{index}/variants/late")
        client.send_request("POST", f"/experiments/brief-{index}/finish", {"winner": "v1"})
        client.send_request("DELETE", f"/experiments/brief-{index}")

    def run_twice(index):
        client.send_request(
            "POST", "/experiments", {"id": f"draft-{index}", "variants": variants, "state": "draft"}
        )
        client.send_request("POST", f"/experiments/draft-{index}/start")
        client.send_request("POST", f"/experiments/draft-{index}/restart")
        client.send_request("DELETE", f"/experiments/draft-{index}")

    def send_test_notification(_):
        delivery = json.loads(client.send_request("POST", "/notifications/test"))
        client.send_request("POST", f"/notifications/{delivery['id']}/retry")

    def erase_unit(index):
        client.send_request("POST", f"{MAIN_PATH}/choose", {"unit_id": f"gone-{index}"})
        client.send_request("DELETE", f"/units/gone-{index}")

    read_paths = [
        "/experiments",
        MAIN_PATH,
        "/keys",
        "/changes",
        "/metrics",
        "/healthz",
        "/readyz",
        "/banditd.js",
    ]
    read_paths += ["/stats", "/exchange-rates", "/webhooks/deliveries", "/notifications"]
    read_paths += [f"{MAIN_PATH}/{part}" for part in ("stats", "history", "changes")]
    for extension in ("csv", "parquet"):
        read_paths += [f"{MAIN_PATH}/export/{table}.{extension}" for table in ("decisions", "rewards")]
        read_paths += [f"/experiments/ranked/export/rankings.{extension}"]
    read_paths += ["/openapi.json"]
    read_paths += ["/exclusion-groups", f"{MAIN_PATH}/programme"]
    read_paths += [
        f"/console{suffix}"
        for suffix in ("", MAIN_PATH, f"{MAIN_PATH}/settings", "/new", "/keys", "/changes", "/payments")
    ]
    for path in read_paths:
        yield f"GET {path}", lambda _, path=path: client.send_request("GET", path)
    yield "explain", lambda index: client.send_request("POST", f"{MAIN_PATH}/explain", {"unit_id": index})
    yield (
        "choose, then stats",
        lambda _: (
            client.send_request("POST", f"{MAIN_PATH}/choose"),
            client.send_request("GET", f"{MAIN_PATH}/stats"),
        ),
    )
    yield (
        "change an experiment",
        lambda index: client.send_request("PATCH", MAIN_PATH, {"description": str(index)}),
    )
    yield "draft, start, restart and delete (waits twice for the other workers)", run_twice
    yield (
        "pause, then resume",
        lambda _: (
            client.send_request("POST", f"{MAIN_PATH}/pause"),
            client.send_request("POST", f"{MAIN_PATH}/resume"),
        ),
    )
    yield (
        "set an exchange rate",
        lambda index: client.send_request("PUT", "/exchange-rates", {"rates": {"AED": 4 + index / 1000}}),
    )
    yield (
        "plan",
        lambda _: client.send_request(
            "POST", "/plan", {"daily_visitors": 5000, "base_rate": 0.03, "lift": 0.1}
        ),
    )
    yield "send a test notification, then retry it", send_test_notification
    yield "create, add, retire, finish, delete", run_lifecycle
    yield (
        "issue and revoke a key",
        lambda _: client.send_request(
            "DELETE", "/keys/" + json.loads(client.send_request("POST", "/keys", {"role": "reader"}))["id"]
        ),
    )
    yield (
        "link",
        lambda index: client.send_request(
            "POST", "/units/link", {"unit_id": f"u-{index}", "alias": f"v-{index}"}
        ),
    )
    yield "choose, then erase", erase_unit
    yield (
        "erase an unknown unit",
        lambda index: client.send_request("POST", "/units/erase", {"unit_id": f"no-{index}"}),
    )


def generate_browser_cases(service, experiments):
    """Use Chromium on another origin. Each latency includes Playwright's round trip to the page."""
    key = service.api.create_key("browser")
    html = f'<script src="{service.url}/banditd.js" data-key="{key}"></script>'
    choose_script = """async ([names, unit]) => {
        banditd.unitId = unit;
        return (await Promise.all(names.map((name) => banditd.choose(name)))).map((item) => item.reason);
    }"""

    def load_page(index):
        page.goto(origin)
        assert set(page.evaluate(choose_script, [experiments, f"tab-{index}"])) == {"assigned"}

    with launch_chromium() as browser, serve_site({"/": html}) as origin:
        page = browser.new_page(user_agent="Mozilla/5.0 Safari/605")
        yield "browser client: load a page, and choose several", load_page


def generate_form_cases(service):
    with ConsoleClient(service) as console:
        console.sign_in()
        experiment_path = f"/console{MAIN_PATH}"
        form = {"token": console.open_page(experiment_path).get_field_value("token")}
        yield (
            "console: pause, then resume",
            lambda _: [
                console.post(f"{experiment_path}/{action}", data=form).raise_for_status()
                for action in ("pause", "resume")
            ],
        )


def generate_client_cases(service, experiments):
    def generate_method_cases(client, resolve):
        name = type(client).__name__
        yield f"{name}.choose", lambda index: resolve(client.choose("main", index))
        yield f"{name}.choose_many", lambda index: resolve(client.choose_many(experiments, index))
        yield (
            f"{name}.reward_unit",
            lambda index: resolve(client.reward_unit("buyer", value=5, event_id=index)),
        )

    with Client(service.url, ADMIN_KEY) as client, asyncio.Runner() as runner:
        async_client = AsyncClient(service.url, ADMIN_KEY)
        yield from generate_method_cases(client, lambda result: result)
        yield from generate_method_cases(async_client, runner.run)
        runner.run(async_client.close())


def generate_command_cases(service):
    def restart_service(_):
        service.kill()
        service.start()

    for command in (
        "--help",
        "list",
        "stats main",
        "export main",
        "evaluate main",
        "changes",
        "pause main",
        "keys list",
        "check",
    ):
        yield f"banditd {command}", lambda _, command=command: service.run_cli(*command.split(), check=True)
    yield "start-up", restart_service


def generate_library_cases(scale):
    bandit = Bandit([f"v{index}" for index in range(4 * scale)])

    def run_step(index):
        now = 1.8e9 + 600 * index
        bandit.record_decisions(
            {name: round(500 * weight) for name, weight in bandit.weights(now).items()}, now
        )
        bandit.record_rewards(bandit.choose(now), [1], decided_at=now, at=now + 60)

    simulate_command = [sys.executable, "-m", "banditd", "simulate", "--rates", "0.03,0.04", "--runs", "10"]
    yield "Bandit: weights, decisions and a reward", run_step
    yield (
        "Bandit: that, and a report",
        lambda index: (run_step(index), bandit.report(1.8e9 + 600 * index + 60)),
    )
    yield (
        "banditd simulate",
        lambda _: subprocess.run(
            [*simulate_command, "--visitors", str(10_000 * scale)], capture_output=True, check=True
        ),
    )


def measure_all_cases(settings, scale):
    secrets = {"stripe_secret": WEBHOOK_SECRET, "shopify_secret": WEBHOOK_SECRET}
    with NotificationReceiver() as receiver, Service(**settings, **secrets, **receiver.settings) as service:
        variants = [f"v{index}" for index in range(4 * scale)]
        amount_experiments = [
            service.api.create_experiment(reward={"type": "amount"}) for _ in range(10 * scale - 2)
        ]
        service.api.create_experiment(variants, id="ranked", reward={"type": "preference", "goal": "ranking"})
        seed_history(
            service, service.api.create_experiment(variants, id="main"), len(variants), 20_000 * scale
        )
        client, experiments = BenchmarkClient(service), amount_experiments[: 3 * scale]
        groups = (
            generate_hot_path_cases(client, experiments),
            generate_webhook_cases(client),
            generate_admin_cases(client, variants),
            generate_form_cases(service),
            generate_client_cases(service, experiments),
            generate_browser_cases(service, experiments),
        )
        results = _measure_cases(groups)
        if uncovered_routes := _list_uncalled_routes(service):
            sys.exit(f"no benchmark case covers these routes: {uncovered_routes}")
        return results | _measure_cases([generate_command_cases(service), generate_library_cases(scale)])


def _measure_cases(groups):
    return {name: measure_median_ms(operation) for group in groups for name, operation in group}


def _list_uncalled_routes(service):
    time.sleep(0.5)  # Workers flush their request counters periodically.
    counter_pattern = r'banditd_requests_total{route="([^"]+)",status="2\d\d"} [1-9]'
    called_routes = {
        route.replace(":path", "") for route in re.findall(counter_pattern, service.api.get("/metrics").text)
    }
    return set(service.api.get("/openapi.json").json()["paths"]) - called_routes


def format_ms(value):
    return f"{value:,.2f}" if value < 10 else f"{value:,.0f}"


@click.command(help=__doc__)
def main():
    with ExitStack() as stack:
        postgres, redis = stack.enter_context(Postgres()), stack.enter_context(Redis())
        columns = [
            measure_all_cases({"database_url": postgres.create_database(), "redis_url": redis.url}, scale)
            for scale in (1, 10)
        ]
    columns += [measure_all_cases({}, scale) for scale in (1, 10)]

    def compute_growth(name):
        return max(columns[1][name] / columns[0][name], columns[3][name] / columns[2][name])

    rows = [
        [
            name,
            *(format_ms(column[name]) for column in columns),
            f"{compute_growth(name):.1f}×",
        ]
        for name in sorted(columns[0], key=compute_growth, reverse=True)
    ]
    print_markdown_table(["ms", "Postgres and Redis", "at 10×", "SQLite", "at 10×", "growth"], rows)


if __name__ == "__main__":
    main()
