"""Compare the CPU time of `choose` with an audience, a group or a holdout with that of a plain one.

python -m benchmarks.participation

The two experiments get bursts of requests in turn, so that other load on the machine affects both alike.
It needs Linux, whose /proc has CPU times in nanoseconds.
"""

import asyncio
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median

import click

from benchmarks.identity import start_services
from benchmarks.load import print_markdown_table
from tests.support.service import ADMIN_KEY

AUDIENCE = {
    "country": ["de", "at"],
    "plan": {"not_in": ["staff"]},
    "cart_total": {"gte": 50},
    "app_version": {"version_gte": "2.9"},
}
BODY = (
    '{"unit_id": "%s-%d",'
    ' "context": {"country": "%s", "plan": "pro", "cart_total": 59.9, "app_version": "2.10"}}'
)
SETTINGS_BY_EXPERIMENT = {
    "plain": {},
    "targeted": {"audience": AUDIENCE, "exclusion_group": "page"},
    "holdout": {"policy": {"type": "fixed", "weights": [5, 95]}},
    "held": {"holdout": "holdout"},
}
WORKLOADS = {
    "new units, audience and group": ("targeted", "first", "DE"),
    "returning units, audience and group": ("targeted", "first", "DE"),
    "ineligible units": ("targeted", "second", "FR"),
    "new units, holdout": ("held", "third", "DE"),
}
"""(experiment, prefix of the unit ids, country). The plain experiment gets the same bodies."""
CONNECTION_COUNT = 64
WARM_UP_BURST_COUNT = 20


def list_schedstat_paths(servers):
    processes = (process for server in servers for process in server.list_processes())
    return [path for process in processes for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat")]


def read_cpu_us(schedstat_paths):
    total_ns = 0
    for path in schedstat_paths:
        with suppress(OSError):  # The thread has ended.
            total_ns += int(path.read_text().split()[0])
    return total_ns / 1e3


async def send_choose(connection, experiment, body):
    reader, writer = connection
    headers = f"Host: localhost\r\nAuthorization: Bearer {ADMIN_KEY}\r\nContent-Length: {len(body)}"
    writer.write(f"POST /experiments/{experiment}/choose HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
    response = await reader.readuntil(b"}")
    if b'"reason"' not in response or b"degraded" in response:
        raise click.ClickException(f"choose failed: {response.decode()}")


async def measure_workload(service, stores, workload, burst_count):
    """Return the median CPU microseconds per request in the plain experiment, and in the workload's."""
    experiment, prefix, country = workload
    connections = [await asyncio.open_connection("127.0.0.1", service.port) for _ in range(CONNECTION_COUNT)]
    paths = list_schedstat_paths([service, *stores])
    costs = {"plain": [], experiment: []}
    for burst in range(burst_count):
        for side in sorted(costs, reverse=burst % 2 == 0):
            initial_cpu_us = read_cpu_us(paths)
            await asyncio.gather(
                *(
                    send_choose(connection, side, BODY % (prefix, unit, country))
                    for unit, connection in enumerate(connections, burst * CONNECTION_COUNT)
                )
            )
            costs[side].append((read_cpu_us(paths) - initial_cpu_us) / CONNECTION_COUNT)
    for _, writer in connections:
        writer.close()
    return [median(side_costs[WARM_UP_BURST_COUNT:]) for side_costs in costs.values()]


@click.command(help=__doc__)
@click.option("--bursts", "burst_count", type=click.IntRange(WARM_UP_BURST_COUNT + 1), default=120)
def main(burst_count):
    rows = []
    with ExitStack() as stack:
        for name, (start_service, stores) in start_services(stack).items():
            service = start_service()
            for experiment, settings in SETTINGS_BY_EXPERIMENT.items():
                service.api.create_experiment(id=experiment, **settings)
            for label, workload in WORKLOADS.items():
                plain_us, cost_us = asyncio.run(measure_workload(service, stores, workload, burst_count))
                rows.append([name, label, f"{plain_us:.0f}", f"{cost_us:.0f}", f"{cost_us / plain_us:.2f}"])
    print_markdown_table(["stores", "workload", "CPU µs, plain", "with the settings", "ratio"], rows)


if __name__ == "__main__":
    main()
