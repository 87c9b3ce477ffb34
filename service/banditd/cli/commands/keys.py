"""`banditd keys`: manage API keys."""

import click

from banditd.cli.api_client import ApiClient, pass_api_client
from banditd.cli.arguments import validate_id
from banditd.cli.lifecycle_options import parse_time
from banditd.cli.local_engine import run_with_engine
from banditd.cli.output import (
    build_table,
    format_local_time,
    json_option,
    print_json,
    print_line,
    print_renderables,
)
lazy from banditd.domain.keys import IssuedKey, NewKey
lazy from banditd.engine.engine import Engine


@click.group("keys")
def manage_keys() -> None:
    """List, create, revoke and recover API keys."""


@manage_keys.command("list")
@json_option
@pass_api_client
def list_keys(api: ApiClient, as_json: bool) -> None:
    """List the issued keys, without their secrets."""
    response = api.send_request("GET", "keys")
    if as_json:
        print_json(response)
        return
    rows = (
        (
            key["id"],
            key["role"],
            key["name"],
            " ".join(key["experiments"] or key["origins"]),
            format_local_time(key["created_at"]),
            format_local_time(key["expires_at"]) if key["expires_at"] else "",
        )
        for key in response["keys"]
    )
    print_renderables(build_table(("id", "role", "name", "limited to", "created", "expires"), rows))


@manage_keys.command("create")
@click.argument("role")
@click.option("--name", default="", show_default=False, help="Label that describes the key.")
@click.option(
    "--origin", "origins", multiple=True, metavar="URL", help="Origin that may use a browser key. Repeatable."
)
@click.option(
    "--experiment",
    "experiments",
    multiple=True,
    metavar="PATTERN",
    help="Ids that an editor key may change, such as 'checkout.*'. Repeatable.",
)
@click.option(
    "--expires-at",
    metavar="TIME",
    type=parse_time,
    help="Such as '2030-03-01 09:00'. Local time, unless it has an offset.",
)
@json_option
@pass_api_client
def create_key(api: ApiClient, as_json: bool, **body: object) -> None:
    """Create a key and print its secret, which cannot be retrieved later.

    \b
    ROLE is one of:
      admin    all operations
      editor   read, and create and change experiments
      server   choose, reward and read
      reader   read results and metrics
      browser  choose; safe to publish in a page
    """
    issued_key = api.send_request(
        "POST", "keys", body={name: value for name, value in body.items() if value or name == "role"}
    )
    if as_json:
        print_json(issued_key)
    else:
        print_line(
            f"Issued the {issued_key['role']} key {issued_key['id']}. It is not shown again:", stderr=True
        )
        print_line(issued_key["key"])


@manage_keys.command("revoke")
@click.argument("key_id", metavar="ID", callback=validate_id)
@pass_api_client
def revoke_key(api: ApiClient, key_id: str) -> None:
    """Revoke a key, by the id that `keys list` shows."""
    if key_id.startswith("bd_"):
        raise click.UsageError("ID is a key's secret; specify the id that `banditd keys list` shows")
    api.send_request("DELETE", "keys", key_id)
    print_line(f"Revoked {key_id}.")


@manage_keys.command("recover")
def recover_admin_key() -> None:
    """Create an admin key without an existing key.

    Run this command on the server, with the server's BANDITD_* variables. It writes directly to the
    database, so the service need not be running. Revoke the lost key afterwards.
    """

    async def create_admin_key(engine: Engine) -> tuple[IssuedKey, str]:
        new_key = NewKey(role="admin", name="recovered")
        return await engine.key_admin.create_key("the server's shell", new_key), engine.database.description

    issued_key, database_description = run_with_engine(create_admin_key)
    print_line(
        f"Issued the admin key {issued_key.id} in {database_description}. It is not shown again:", stderr=True
    )
    print_line(issued_key.key)
