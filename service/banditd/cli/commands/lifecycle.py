"""`banditd start`, `banditd restart` and `banditd notifications`."""

from typing import Any

import click

from banditd.cli.api_client import ApiClient, pass_api_client
from banditd.cli.arguments import experiment_argument
from banditd.cli.output import format_count, format_local_time, json_option, print_json, print_line


@click.command("start")
@experiment_argument
@pass_api_client
def start_experiment(api: ApiClient, experiment: str) -> None:
    """Start a draft."""
    api.send_request("POST", "experiments", experiment, "start")
    print_line(f"{experiment} is running.")


@click.command("restart")
@experiment_argument
@click.option("--draft", is_flag=True, help="Make the new run a draft, whose settings can all be changed.")
@pass_api_client
def restart_experiment(api: ApiClient, experiment: str, draft: bool) -> None:
    """Begin a new, empty run under the same id. The earlier results are kept."""
    body = {"state": "draft" if draft else "running"}
    run = api.send_request("POST", "experiments", experiment, "restart", body=body)["run"]
    print_line(f"Run {run} of {experiment} is {'a draft' if draft else 'running'}.")
    print_line(f"For the earlier results, run: banditd stats {experiment} --run {run - 1}")


@click.command("notifications")
@click.option("--test", "sends_test", is_flag=True, help="Send a test. The exit code is 1 if it fails.")
@click.option(
    "--limit", default=20, type=click.IntRange(1, 1000), help="The number of notifications to show."
)
@json_option
@pass_api_client
def list_notifications(api: ApiClient, sends_test: bool, limit: int, as_json: bool) -> None:
    """Show the latest notifications, and whether they were delivered."""
    if sends_test:
        response = api.send_request("POST", "notifications", "test")
    else:
        response = api.send_request("GET", "notifications", limit=limit)
    if as_json:
        print_json(response)
    elif sends_test:
        _print_delivery(response)
    else:
        for delivery in response["notifications"]:
            _print_delivery(delivery)
        if not response["enabled"]:
            print_line("Notifications are off. To turn them on, set BANDITD_NOTIFY_URL on the service.")
        elif not response["notifications"]:
            print_line("There are no notifications yet.")
    if sends_test and response["status"] == "failed":
        raise SystemExit(1)


def _print_delivery(delivery: dict[str, Any]) -> None:
    print_line(f"{format_local_time(delivery['created_at'])}  {delivery['status']:9}  {delivery['text']}")
    if delivery["error"]:
        print_line(f"  after {format_count(delivery['attempt_count'], 'attempt')}: {delivery['error']}")
