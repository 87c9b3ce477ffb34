"""Measure the cost of linked units and of imports, for docs/benchmarks.md.

python -m benchmarks.identity choose
python -m benchmarks.identity import --rows 1000000
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median

import click

from benchmarks.load import format_ratios, get_cpu_seconds, print_markdown_table, run_load
from tests.support.service import LongTimeoutService
from tests.support.stores import Postgres, Redis

UNIT_COUNT = 1_000
main = click.Group(help=__doc__)


def start_services(stack):
    """Return a factory of services by the name of their stores, and those stores."""
    postgres, redis = stack.enter_context(Postgres()), stack.enter_context(Redis())

    def start_production():
        service = LongTimeoutService(database_url=postgres.create_database(), redis_url=redis.url)
        return stack.enter_context(service)

    return {
        "Postgres and Redis": (start_production, [postgres, redis]),
        "embedded": (lambda: stack.enter_context(LongTimeoutService()), []),
    }


def measure_cpu_us(service, stores, prefix, unit_count):
    body = f'{{"unit_id": "{prefix}-<unit>"}}'
    result = run_load(
        service, "/experiments/button/choose", body, duration_seconds=1, unit_count=unit_count, stores=stores
    )
    return result.server_cpu_us + result.store_cpu_us


@main.command("choose")
@click.option("--rounds", "round_count", default=3)
def measure_choose(round_count):
    """Compare the CPU time of `choose` with that in an installation without links."""
    rows = []
    with ExitStack() as stack:
        for name, (start_service, stores) in start_services(stack).items():
            plain, linked = start_service(), start_service()
            for service in (plain, linked):
                service.api.create_experiment(id="button")
                measure_cpu_us(service, stores, "visitor", UNIT_COUNT)

            def link_unit(index, api=linked.api):
                body = {"unit_id": f"account-{index:09}", "alias": f"visitor-{index:09}"}
                api.request_json("POST", "/units/link", body)

            with ThreadPoolExecutor(16) as pool:
                list(pool.map(link_unit, range(UNIT_COUNT)))
            time.sleep(3)  # A link keeps its units out of the cache for a moment.
            measure_cpu_us(linked, stores, "account", UNIT_COUNT)
            for workload, prefixes, unit_count in (
                ("a returning linked unit", ("visitor", "account"), UNIT_COUNT),
                ("a new unit without links", ("new{}", "new{}"), 0),
            ):
                rounds = [
                    [
                        measure_cpu_us(service, stores, prefix.format(index), unit_count)
                        for service, prefix in zip((plain, linked), prefixes, strict=True)
                    ]
                    for index in range(round_count)
                ]
                costs = (f"{median(column):.0f}" for column in zip(*rounds, strict=True))
                rows.append(
                    [name, workload, *costs, format_ratios([after / before for before, after in rounds])]
                )
    print_markdown_table(["stores", "workload", "CPU µs, no links", "with links", "ratio"], rows)


def write_assignments(path, row_count):
    started_at = int(time.time()) - 14 * 86_400
    with path.open("w") as file:
        file.write("user_id,variant,timestamp,converted\n")
        for index in range(row_count):
            decided_at = started_at + index * 7_919 % (14 * 86_400)
            file.write(f"user-{index},{('blue', 'orange')[index % 2]},{decided_at},{int(index % 41 == 0)}\n")


@main.command("import")
@click.option("--rows", "row_counts", multiple=True, default=[100_000, 200_000])
@click.option("--only", type=click.Choice(["Postgres and Redis", "embedded"]))
def measure_import(row_counts, only):
    """Time `banditd import`, and report the memory of the command and of the worker."""
    rows = []
    with ExitStack() as stack:
        for name, (start_service, stores) in start_services(stack).items():
            for row_count in row_counts if only in (None, name) else ():
                service = start_service()
                experiment, path = service.api.create_experiment(), service.directory / "assignments.csv"
                write_assignments(path, row_count)
                initial_cpu_seconds, started_at = get_cpu_seconds(service, *stores), time.monotonic()
                command = [sys.executable, "-m", "banditd", "import", experiment, path]
                environment = service.environment | {"BANDITD_URL": service.url}
                with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
                    _, _, usage = os.wait4(process.pid, 0)
                seconds = time.monotonic() - started_at
                cpu_seconds = get_cpu_seconds(service, *stores) - initial_cpu_seconds
                if service.api.get_total(experiment, "count") != row_count:
                    sys.exit(f"the import of {row_count} rows is incomplete")
                cpu_text = f"{usage.ru_utime + usage.ru_stime:.1f} + {cpu_seconds:.1f}"
                worker_mb = service.list_workers()[0].memory_info().rss / 1e6
                memory_text = f"{usage.ru_maxrss / 1e3:.0f}, {worker_mb:.0f}"
                rows.append([name, f"{row_count:,}", f"{seconds:.1f}", cpu_text, memory_text])
    header = ["stores", "rows", "seconds", "CPU seconds: command + service", "MB: command, worker"]
    print_markdown_table(header, rows)


if __name__ == "__main__":
    main()
