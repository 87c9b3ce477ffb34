"""Measure what it costs to move data in and out, at a small and a large size.

python -m benchmarks.transfer files      `banditd simulate --from` on one row per user
python -m benchmarks.transfer exports    CSV, Parquet and an export from a cursor, on both databases
python -m benchmarks.transfer segment    batches of Segment purchases
"""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks.seed_data import seed_history
from tests.support.service import LongTimeoutService
from tests.support.stores import Postgres


@click.group(help=__doc__)
def main():
    pass


def iterate_services():
    with LongTimeoutService() as service:
        yield "SQLite", service
    with Postgres() as postgres, LongTimeoutService(database_url=postgres.create_database()) as service:
        yield "Postgres", service


@contextmanager
def print_cost(service, *labels):
    """Print a table row with the block's duration, and the worker's CPU time and memory."""
    [worker] = service.list_workers()
    started_at, cpu_seconds = time.perf_counter(), sum(worker.cpu_times()[:2])
    yield
    figures = (
        1000 * (time.perf_counter() - started_at),
        1000 * (sum(worker.cpu_times()[:2]) - cpu_seconds),
        worker.memory_info().rss / 2**20,
    )
    print(f"| {' | '.join([*labels, *(f'{figure:,.0f}' for figure in figures)])} |", flush=True)


@main.command("files")
def measure_files():
    print("| rows | CPU seconds | peak MB |\n| --- | --- | --- |")
    for row_count in (1_000, 250_000, 1_000_000):
        with TemporaryDirectory() as directory:
            path = Path(directory) / "users.csv"
            with path.open("w") as file:
                file.write("user_id,timestamp,group,country,converted\n")
                file.writelines(
                    f"{index},{1.8e9 + index:.0f},{'ab'[index % 2]},c{index % 7},{index % 31 == 0:d}\n"
                    for index in range(row_count)
                )
            command = [sys.executable, "-m", "banditd", "simulate", "--from", path]
            command += ["--policy", "even", "--runs", "1", "--steps", "10", "--looks", "0"]
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            _, process.returncode, usage = os.wait4(process.pid, 0)
            if process.returncode:
                raise click.ClickException("banditd simulate failed")
        print(f"| {row_count:,} | {usage.ru_utime + usage.ru_stime:.1f} | {usage.ru_maxrss / 1024:.0f} |")


@main.command("exports")
@click.option("--decisions", "large_count", default=400_000, show_default=True)
def measure_exports(large_count):
    print("| database | decisions | export | ms | worker's CPU ms | worker's MB |\n" + "| --- " * 6 + "|")
    for database_name, service in iterate_services():
        experiments = {count: service.api.create_experiment() for count in (1_000, large_count)}
        for count, experiment in experiments.items():
            seed_history(service, experiment, 2, count)
        for file_format in ("csv", "parquet"):
            for count, experiment in experiments.items():
                path = f"/experiments/{experiment}/export/decisions.{file_format}"
                with print_cost(service, database_name, f"{count:,}", file_format):
                    cursor = service.api.get(path).raise_for_status().headers["x-next-cursor"]
                if file_format == "csv":
                    for unit in range(100):
                        service.api.choose(experiment, unit)
                    with print_cost(service, database_name, f"{count:,}", "100 new, from the cursor"):
                        service.api.get(path, params={"cursor": cursor}).raise_for_status()


@main.command("segment")
def measure_segment():
    print("| database | purchases | ms | worker's CPU ms | worker's MB |\n" + "| --- " * 5 + "|")
    for database_name, service in iterate_services():
        experiment = service.api.create_experiment(reward={"type": "amount"})
        for unit in range(100):
            service.api.choose(experiment, unit)
        for count in (1, 100, 2_500):
            purchase = {"type": "track", "event": "Order Completed", "properties": {"total": 10}}
            batch = [
                purchase | {"userId": index % 100, "messageId": f"{count}-{index}"} for index in range(count)
            ]
            with print_cost(service, database_name, f"{count:,}"):
                results = service.api.request_json("POST", "/v1/batch", {"batch": batch})["results"]
            assert {result["status"] for result in results} == {"counted"}


if __name__ == "__main__":
    main()
