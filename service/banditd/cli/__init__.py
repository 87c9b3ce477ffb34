"""The `banditd` command. Its modules import slow packages lazily, so each command loads only what it uses."""

import atexit
import gc
from typing import Any

import click

from banditd.cli.commands import experiments, lifecycle, maintenance, participation, payments, policy, results
from banditd.cli.commands.apply import apply_manifest
from banditd.cli.commands.demo import run_demo
from banditd.cli.commands.evaluate import evaluate_targets
from banditd.cli.commands.export import export_events
from banditd.cli.commands.keys import manage_keys
from banditd.cli.commands.plan import plan_experiment
from banditd.cli.commands.serve import run_migration_command, start_server
from banditd.cli.commands.simulate import simulate_policies
from banditd.cli.commands.units import import_file, link_unit
from banditd.cli.output import escape_control_characters
from banditd.errors import BanditdError

_HELP_SECTIONS: dict[str, list[click.Command]] = {
    "Run the service": [
        start_server,
        run_demo,
        run_migration_command,
        manage_keys,
        lifecycle.list_notifications,
    ],
    "Manage experiments": [
        *experiments.COMMANDS,
        lifecycle.start_experiment,
        lifecycle.restart_experiment,
        *policy.COMMANDS,
        apply_manifest,
        participation.list_exclusion_groups,
        participation.explain_variant,
    ],
    "Analyse results": [
        *results.COMMANDS,
        participation.show_programme,
        plan_experiment,
        simulate_policies,
        evaluate_targets,
    ],
    "Manage payments": [*payments.COMMANDS],
    "Manage stored data": [import_file, export_events, link_unit, *maintenance.COMMANDS],
}


class _RootGroup(click.Group):
    """Lists the commands in sections, and prints expected errors without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # For example under `| head`. Click exits without a message.
            raise
        except BanditdError as error:
            raise click.ClickException(escape_control_characters(error.format_for_operator())) from None
        except OSError as error:  # For example, standard output on a full disk.
            raise click.ClickException(escape_control_characters(str(error))) from None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _HELP_SECTIONS.items():
            rows = [(f"{command.name:13}", command.get_short_help_str(120)) for command in commands]
            with formatter.section(title):
                formatter.write_dl(rows)


@click.group(
    cls=_RootGroup,
    commands=[command for commands in _HELP_SECTIONS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
    epilog="Exit codes: 0 success, 1 rejected or failed, 2 invalid usage, 3 service unreachable or busy.",
)
@click.version_option(package_name="banditd")
def main() -> None:
    """Run multi-armed bandit experiments, which shift traffic to the best variant.

    To see an example, run `banditd demo`. Commands connect to a running service with BANDITD_URL and
    BANDITD_KEY.
    """
    gc.set_threshold(50_000)  # Imports and recounts allocate many objects but few reference cycles.
    # Skip the interpreter's final garbage collection, which takes a fifth of a short command's run time.
    atexit.register(gc.freeze)
