"""`banditd apply`: create and update experiments from a YAML manifest."""

from typing import IO

import click

from banditd.cli.api_client import ApiClient, pass_api_client
from banditd.cli.output import print_line
lazy from banditd.cli.manifest.planner import ExperimentPlan, plan_manifest
lazy from banditd.cli.manifest.yaml_loader import ManifestError

MAX_PRINTED_ERRORS = 20


@click.command("apply")
@click.argument("file", type=click.File("rb"))
@click.option("--dry-run", is_flag=True, help="Print the changes without applying them.")
@click.option("--prune", is_flag=True, help="Permanently retire the variants that the file omits.")
@pass_api_client
def apply_manifest(api: ApiClient, file: IO[bytes], dry_run: bool, prune: bool) -> None:
    """Create or update experiments from a YAML file.

    The whole file is validated before anything is changed. An omitted setting is reset to its default,
    except `control_share`, `visibility` and `store_unit_ids`, which are kept.
    Experiments that are not in the file are not changed, and none is paused, resumed or deleted. A draft
    starts if the file says `state: running`.

    \b
    experiments:
      - id: button
        variants: [blue, orange]
        policy: {type: epsilon_decreasing, decay: 0.999}
    """
    plans, errors = plan_manifest(file, api, prune)
    if errors:
        _print_errors(getattr(file, "name", "-"), errors)
        message = "nothing was changed"
        if len(errors) > MAX_PRINTED_ERRORS:
            message = f"{len(errors) - MAX_PRINTED_ERRORS} more errors are not shown, and {message}"
        raise click.ClickException(message)
    for plan in plans:
        if not dry_run:
            _execute_plan(api, plan)
        print_line(f"{plan.experiment_id}: {_describe_outcome(plan, dry_run)}")
        for note in plan.notes:
            print_line(f"  {note}")


def _print_errors(file_name: str, errors: list[ManifestError]) -> None:
    for error in sorted(errors, key=lambda error: error.line_number or 0)[:MAX_PRINTED_ERRORS]:
        location = f"{file_name}:{error.line_number}" if error.line_number else file_name
        print_line(f"{location}: {error.message}", stderr=True)


def _execute_plan(api: ApiClient, plan: ExperimentPlan) -> None:
    try:
        etag = plan.etag
        for method, path, body in plan.requests:
            etag = api.send_conditional_request(method, *path, body=body, etag=etag)
    except click.ClickException as error:
        message = f"stopped at {plan.experiment_id}: {error.message}. Apply the file again to continue."
        raise type(error)(message) from None  # The type determines the exit code.


def _describe_outcome(plan: ExperimentPlan, dry_run: bool) -> str:
    if not plan.requests:
        return "unchanged"
    outcome = "created" if plan.is_new else "changed"
    return f"would be {outcome}" if dry_run else outcome
