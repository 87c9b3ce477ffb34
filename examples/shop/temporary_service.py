"""Run banditd for the example. A real shop uses a service that is deployed separately."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click
import urllib3


@contextmanager
def run_temporary_service(admin_key: str) -> Iterator[str]:
    """Run banditd on a temporary database, and yield its URL."""
    # Drop the caller's BANDITD_* variables, which may point to a real database.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("BANDITD_")}
    with (
        tempfile.TemporaryDirectory() as data_directory,
        subprocess.Popen(
            [sys.executable, "-m", "banditd", "serve", "--port", "0"],
            env=environment | {"BANDITD_DATA_DIR": data_directory, "BANDITD_ADMIN_KEY": admin_key},
            stdout=subprocess.PIPE,
            text=True,
        ) as process,
    ):
        try:
            assert process.stdout
            url_match = re.search(r"http://\S+", process.stdout.readline())
            if not url_match:
                raise click.ClickException("banditd did not start")
            yield url_match[0]
        finally:
            process.terminate()


def create_resource(url: str, admin_key: str, settings: object) -> Any:
    """POST `settings` to `url`, and return the experiment or key that was created."""
    response = urllib3.request("POST", url, json=settings, headers={"x-api-key": admin_key}, timeout=60)
    if response.status != 201:
        raise click.ClickException(response.json()["detail"])
    return response.json()
