"""Commands that show who takes part: a unit's explanation, the exclusion groups and a holdout's programme."""

import click

from banditd.cli.api_client import ApiClient, pass_api_client
from banditd.cli.arguments import drop_unset_fields, experiment_argument, parse_assignments, validate_id
from banditd.cli.output import (
    build_table,
    build_text,
    format_count,
    json_option,
    print_json,
    print_line,
    print_renderables,
)
from banditd.presentation.conditions import parse_context_value
from banditd.presentation.numbers import format_gain, format_interval, format_lift


@click.command("explain")
@experiment_argument
@click.argument("unit_id")
@click.option("--context", multiple=True, metavar="NAME=VALUE", help="Attribute of the visit. Repeatable.")
@click.option("--user-agent", metavar="TEXT", help="User-Agent header of the visitor.")
@json_option
@pass_api_client
def explain_variant(
    api: ApiClient,
    experiment: str,
    unit_id: str,
    context: tuple[str, ...],
    user_agent: str | None,
    as_json: bool,
) -> None:
    """Show which variant a unit gets, and why. Nothing is recorded."""
    attributes = {name: parse_context_value(text) for name, text in parse_assignments(context).items()}
    body = drop_unset_fields(unit_id=unit_id, context=attributes, user_agent=user_agent)
    explanation = api.send_request("POST", "experiments", experiment, "explain", body=body)
    if as_json:
        print_json(explanation)
        return
    rows = ((step["check"], step["result"], step["detail"]) for step in explanation["steps"])
    print_renderables(
        build_text(f"{explanation['variant']} ({explanation['reason']})", "bold"),
        "",
        build_table(("check", "result", "detail"), rows),
    )


@click.command("groups")
@json_option
@pass_api_client
def list_exclusion_groups(api: ApiClient, as_json: bool) -> None:
    """List the exclusion groups, with each experiment's share and the free share."""
    response = api.send_request("GET", "exclusion-groups")
    if as_json:
        print_json(response)
    elif not response["groups"]:
        print_line("No experiment is in an exclusion group. To add one, use --exclusion-group.")
    else:
        rows = []
        for group in response["groups"]:
            shares = [(member["id"], member["state"], member["share"]) for member in group["experiments"]]
            rows += [
                (group["name"], name, state, f"{100 * share:g}%")
                for name, state, share in (*shares, ("(free)", "", group["free_share"]))
            ]
        print_renderables(
            build_table(("group", "experiment", "state", "share"), rows, numeric_columns={"share"})
        )


@click.command("programme")
@click.argument("experiment", metavar="HOLDOUT", callback=validate_id)
@json_option
@pass_api_client
def show_programme(api: ApiClient, experiment: str, as_json: bool) -> None:
    """Show what all the experiments under a holdout have earned together."""
    programme = api.send_request("GET", "experiments", experiment, "programme")
    if as_json:
        print_json(programme)
        return
    member_ids = [member["id"] for member in programme["experiments"]]
    count_text = format_count(len(member_ids), "experiment")
    print_line(f"{experiment} is the holdout of {count_text}: {', '.join(member_ids) or '-'}")
    print_line(
        f"Units held out: {programme['held_out_count']:,}. Taking part: {programme['participant_count']:,}."
    )
    if programme["lift_interval"]:
        interval = format_interval(programme["lift_interval"])
        label = ", provisional" if programme["lift_provisional"] else ""
        print_line(f"Lift: {format_lift(programme['lift'])} (95% interval {interval}){label}.")
    else:
        print_line("Lift: not known until both groups have rewards.")
    if interval := programme["gain_interval"]:
        print_line(f"Gain: {format_gain(programme['gain'], interval, programme['currency'] or '')}.")
    else:
        print_line("Gain: not known until reward windows have closed in both groups.")
