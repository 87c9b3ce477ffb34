"""Commands that create, inspect, update and delete experiments."""

from contextlib import suppress
from typing import Any

import click

from banditd.cli.api_client import ApiClient, ServiceUnavailableError, pass_api_client
from banditd.cli.arguments import (
    build_policy,
    control_share_option,
    description_option,
    drop_unset_fields,
    experiment_argument,
    parse_variant,
    policy_option,
    policy_parameters_option,
    traffic_option,
    visibility_option,
)
from banditd.cli.goal_options import merge_goals, other_goals_option
from banditd.cli.lifecycle_options import add_lifecycle_options, format_lifecycle_settings
from banditd.cli.output import (
    build_table,
    build_text,
    escape_control_characters,
    format_challenger_lift,
    format_literal,
    format_local_time,
    format_settings,
    json_option,
    print_json,
    print_line,
    print_renderables,
)
from banditd.cli.participation_options import add_participation_options, format_participation_settings
from banditd.cli.reward_options import add_reward_options
from banditd.presentation.advice import Advice
from banditd.presentation.goals import format_goal_settings

_store_unit_ids_option = click.option(
    "--store-unit-ids/--no-store-unit-ids",
    default=None,
    help="Keep new units' ids for exports. Turning it off deletes the stored ones.",
)


@click.command("create")
@experiment_argument
@click.argument("variants", metavar="[VARIANT[=PAYLOAD]]...", nargs=-1)
@policy_option
@policy_parameters_option
@control_share_option
@add_reward_options
@other_goals_option
@traffic_option
@visibility_option
@description_option
@_store_unit_ids_option
@click.option("--draft", "state", flag_value="draft", help="Do not start it yet. --starts-at implies this.")
@add_participation_options
@add_lifecycle_options
@json_option
@pass_api_client
def create_experiment(
    api: ApiClient,
    experiment: str,
    variants: tuple[str, ...],
    policy: str | None,
    parameters: tuple[str, ...],
    control_share: float | None,
    reward: dict[str, object],
    other_goals: tuple[str | dict[str, Any], ...],
    context: dict[str, list[str]],
    traffic: float | None,
    visibility: str | None,
    description: str | None,
    store_unit_ids: bool | None,
    state: str | None,
    participation_fields: dict[str, object],
    lifecycle_fields: dict[str, object],
    as_json: bool,
) -> None:
    """Create an experiment, and start it unless it is a draft.

    The first variant is the control. A payload that is not JSON is sent as a string.

    \b
    banditd create button blue orange
    banditd create price 'low={"eur": 9}' 'high={"eur": 12}' --reward amount
    banditd create title a b --policy epsilon_decreasing --set decay=0.999
    banditd create hero --factor headline=short,long --factor image=cat,dog
    """
    if bool(variants) == ("factors" in participation_fields):
        raise click.UsageError("give either the variants, such as `blue orange`, or --factor")
    if len(variants) == 1 and "," in variants[0].partition("=")[0]:
        raise click.UsageError("separate the variants with spaces, not commas")
    body = drop_unset_fields(
        id=experiment,
        variants=tuple(map(parse_variant, variants)),
        policy=build_policy(policy, parameters, control_share),
        reward=reward | drop_unset_fields(other_goals=other_goals),
        context=context,
        traffic=traffic,
        visibility=visibility,
        description=description,
        store_unit_ids=store_unit_ids,
        state=state,
        **participation_fields,
        **lifecycle_fields,
    )
    _print_experiment(api.send_request("POST", "experiments", body=body), as_json)


@click.command("list")
@click.argument("words", nargs=-1)
@click.option("--owner", metavar="NAME", default="", show_default=False, help="Only those with this owner.")
@click.option("--tag", "tags", multiple=True, metavar="TAG", help="Only those with this tag. Repeatable.")
@click.option(
    "--state", type=click.Choice(["draft", "running", "paused", "finished"]), help="Only this state."
)
@json_option
@pass_api_client
def list_experiments(
    api: ApiClient,
    words: tuple[str, ...],
    owner: str,
    tags: tuple[str, ...],
    state: str | None,
    as_json: bool,
) -> None:
    """List the experiments, each with its advice and lift.

    With WORDS, list those that have each word in their id, description, owner or tags.
    """
    filters = {"q": " ".join(words), "owner": owner, "tag": tags, "state": state}
    query = {name: value for name, value in filters.items() if value}
    response = api.send_request("GET", "experiments", **query)
    if as_json:
        print_json(response)
    elif query and not response["experiments"]:
        print_line("No experiment matches.")
    elif not response["experiments"]:
        print_line("There are no experiments. To create one, run: banditd create button blue orange")
    else:
        stats_by_id = {}
        with suppress(ServiceUnavailableError):  # The settings are served during a database outage.
            stats_by_id = {
                stats["experiment"]: stats for stats in api.send_request("GET", "stats")["experiments"]
            }
        has_labels = any(experiment["owner"] or experiment["tags"] for experiment in response["experiments"])
        rows = (
            (
                experiment["id"],
                _format_state(experiment),
                experiment["policy"]["type"],
                experiment["reward"]["type"],
                str(sum(not variant["retired_at"] for variant in experiment["variants"])),
                *_format_advice_cells(experiment, stats_by_id.get(experiment["id"])),
                format_local_time(experiment["created_at"]),
                *((experiment["owner"] or "", ", ".join(experiment["tags"])) if has_labels else ()),
            )
            for experiment in response["experiments"]
        )
        headings = ("experiment", "state", "policy", "reward", "variants", "advice", "lift", "created")
        print_renderables(
            build_table(headings + ("owner", "tags") * has_labels, rows, numeric_columns={"variants"})
        )


@click.command("show")
@experiment_argument
@json_option
@pass_api_client
def show_experiment(api: ApiClient, experiment: str, as_json: bool) -> None:
    """Show an experiment's settings."""
    _print_experiment(api.send_request("GET", "experiments", experiment), as_json)


@click.command("update")
@experiment_argument
@add_reward_options
@other_goals_option
@click.option(
    "--remove-goal", "removed_goals", multiple=True, metavar="NAME", help="Secondary goal to remove."
)
@traffic_option
@visibility_option
@description_option
@_store_unit_ids_option
@add_participation_options
@add_lifecycle_options
@pass_api_client
def update_experiment(
    api: ApiClient,
    experiment: str,
    reward: dict[str, object],
    other_goals: tuple[str | dict[str, Any], ...],
    removed_goals: tuple[str, ...],
    participation_fields: dict[str, object],
    lifecycle_fields: dict[str, object],
    **fields: object,
) -> None:
    """Change an experiment's settings. --other-goal adds a goal, or replaces the one with its name."""
    if other_goals or removed_goals:
        current = api.send_request("GET", "experiments", experiment)["reward"]["other_goals"]
        reward["other_goals"] = merge_goals(current, other_goals, removed_goals)
    if not (body := drop_unset_fields(reward=reward, **fields) | participation_fields | lifecycle_fields):
        raise click.UsageError("specify a setting to change, such as --traffic; --help lists them")
    _print_experiment(api.send_request("PATCH", "experiments", experiment, body=body), as_json=False)


@click.group("variant")
def manage_variants() -> None:
    """Add, retire, resume or replace the variants of an existing experiment."""


@manage_variants.command("add")
@experiment_argument
@click.argument("name", metavar="VARIANT[=PAYLOAD]")
@pass_api_client
def add_variant(api: ApiClient, experiment: str, name: str) -> None:
    """Add a variant. A payload that is not JSON is sent as a string."""
    variant = parse_variant(name)
    api.send_request("POST", "experiments", experiment, "variants", body=variant)
    print_line(f"Added {variant['id']} to {experiment}.")


@manage_variants.command("set")
@experiment_argument
@click.argument("variants", metavar="VARIANT[=PAYLOAD]...", nargs=-1, required=True)
@pass_api_client
def replace_variants(api: ApiClient, experiment: str, variants: tuple[str, ...]) -> None:
    """Replace the variants of a draft. The first is the control, and an omitted payload is kept."""
    if len(variants) < 2:
        raise click.UsageError(f"give at least two variants, got {len(variants)}")
    body = {"variants": [parse_variant(text) for text in variants], "replace_variants": True}
    _print_experiment(api.send_request("PATCH", "experiments", experiment, body=body), as_json=False)


@manage_variants.command("retire")
@experiment_argument
@click.argument("name", metavar="VARIANT")
@pass_api_client
def retire_variant(api: ApiClient, experiment: str, name: str) -> None:
    """Permanently stop serving a variant. Its results are kept. From a draft, it is removed."""
    if api.send_request("DELETE", "experiments", experiment, "variants", name)["state"] == "draft":
        print_line(f"Removed {name} from {experiment}.")
    else:
        print_line(f"Retired {name} from {experiment}. Its units now get the control.")


@manage_variants.command("resume")
@experiment_argument
@click.argument("name", metavar="VARIANT")
@pass_api_client
def resume_variant(api: ApiClient, experiment: str, name: str) -> None:
    """Serve a suspended variant again. The guardrails that it has breached no longer suspend it."""
    api.send_request("POST", "experiments", experiment, "variants", name, "resume")
    print_line(f"{name} is active in {experiment}.")


@click.command("pause")
@experiment_argument
@pass_api_client
def pause_experiment(api: ApiClient, experiment: str) -> None:
    """Serve the control to all units and stop enrolling."""
    control = api.send_request("POST", "experiments", experiment, "pause")["variants"][0]["id"]
    print_line(f"Paused {experiment}. Everyone gets {control}.")


@click.command("resume")
@experiment_argument
@pass_api_client
def resume_experiment(api: ApiClient, experiment: str) -> None:
    """Resume a paused or finished experiment."""
    api.send_request("POST", "experiments", experiment, "resume")
    print_line(f"{experiment} is running.")


@click.command("finish")
@experiment_argument
@click.option("--winner", metavar="VARIANT", help="Variant to serve. Default: the advised one.")
@pass_api_client
def finish_experiment(api: ApiClient, experiment: str, winner: str | None) -> None:
    """Finish an experiment and serve one variant to all units."""
    objection = None
    if winner is None:
        stats = api.send_request("GET", "experiments", experiment, "stats")
        winner, advice = stats["verdict"]["variant"], Advice.from_stats(stats)
        if winner is None or advice.status == "unhealthy":
            warnings = [
                f"Warning: {check['message']}" for check in stats["health"] if check["affects_result"]
            ]
            message = f"{experiment} has no proven winner; specify one with --winner."
            raise click.ClickException(
                escape_control_characters(" ".join([message, *warnings, advice.summary]))
            )
    else:
        with suppress(ServiceUnavailableError):  # Unavailable results must not prevent finishing.
            stats = api.send_request("GET", "experiments", experiment, "stats")
            objection = Advice.from_stats(stats).explain_objection(winner)
    api.send_request("POST", "experiments", experiment, "finish", body={"winner": winner})
    print_line(f"Finished {experiment}. Everyone gets {winner}.")
    if objection:
        print_line(objection, stderr=True)


@click.command("delete")
@experiment_argument
@click.option("--yes", "-y", is_flag=True, help="Skip the confirmation prompt.")
@pass_api_client
def delete_experiment(api: ApiClient, experiment: str, yes: bool) -> None:
    """Delete an experiment with all its data."""
    if not yes:
        stats = api.send_request("GET", "experiments", experiment, "stats")
        runs = ", with all its earlier runs" if stats.get("run", 1) > 1 else ""
        click.confirm(
            f"Permanently delete {experiment} and its {stats['count']:,} decisions{runs}?",
            abort=True,
            err=True,
        )
    api.send_request("DELETE", "experiments", experiment)
    print_line(f"Deleted {experiment}.")


def _format_state(experiment: dict[str, Any]) -> str:
    return f"{experiment['state']}: {experiment['winner']}" if experiment["winner"] else experiment["state"]


def _format_advice_cells(experiment: dict[str, Any], stats: dict[str, Any] | None) -> tuple[str, str]:
    if stats is None:
        return "-", "-"
    advice = Advice(stats, experiment["state"], experiment["winner"])
    return advice.action.headline, format_challenger_lift(advice) or "-"


def _get_variant_status(variant: dict[str, Any]) -> str:
    return "retired" if variant["retired_at"] else "suspended" if variant["suspended"] else "active"


def _print_experiment(experiment: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(experiment)
        return
    settings = {
        "description": experiment["description"],
        "policy": format_settings(experiment["policy"]),
        "reward": format_settings(experiment["reward"] | {"other_goals": None}),
        "other goals": ", ".join(map(format_goal_settings, experiment["reward"]["other_goals"])),
        "traffic": f"{experiment['traffic'] * 100:g}%",
        "visibility": experiment["visibility"],
        "context": " ".join(f"{name}={','.join(values)}" for name, values in experiment["context"].items()),
        **format_participation_settings(experiment),
        "unit ids": "stored" if experiment["store_unit_ids"] else None,
        "created": format_local_time(experiment["created_at"]),
        **format_lifecycle_settings(experiment),
    }
    variants = (
        (
            variant["id"],
            "control" if index == 0 else _get_variant_status(variant),
            "" if variant["payload"] is None else format_literal(variant["payload"]),
        )
        for index, variant in enumerate(experiment["variants"])
    )
    print_renderables(
        build_text(f"{experiment['id']} ({_format_state(experiment)})", "bold"),
        build_table(("", ""), (row for row in settings.items() if row[1])),
        "",
        build_table(("variant", "status", "payload"), variants),
    )


COMMANDS: list[click.Command] = [
    create_experiment,
    list_experiments,
    show_experiment,
    update_experiment,
    manage_variants,
    pause_experiment,
    resume_experiment,
    finish_experiment,
    delete_experiment,
]
