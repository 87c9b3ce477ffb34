"""`banditd export`: download an experiment's events as CSV or Parquet."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click
lazy from rich.console import Console
lazy from rich.progress import Progress, TextColumn

from banditd.cli.api_client import ApiClient, pass_api_client
from banditd.cli.arguments import experiment_argument
from banditd.cli.atomic_file import FILE_PATH_TYPE, write_atomically
from banditd.client.exports import get_file_format

type _ChunkCallback = Callable[[bytes], object]

_ID_PREFIX_PATTERN = re.compile(rb"\n([0-9a-f]{4})[0-9a-f]{20},")
_ID_PREFIX_COUNT = 16**4


@click.command("export")
@experiment_argument
@click.option("--decisions", "table", flag_value="decisions", default=True, help="One row per decision.")
@click.option("--rewards", "table", flag_value="rewards", help="One row per reward or refund.")
@click.option("--rankings", "table", flag_value="rankings", help="One row per ranked variant.")
@click.option("-o", "--output", type=FILE_PATH_TYPE, help="Output file. Default: standard output.")
@click.option(
    "--format",
    "file_format",
    type=click.Choice(["csv", "parquet"]),
    help="Default: parquet if the output file's name ends in .parquet, otherwise csv.",
)
@click.option("--since", metavar="TIME", help="Omit earlier rows. ISO 8601; the default time zone is UTC.")
@click.option(
    "--cursor-file",
    type=FILE_PATH_TYPE,
    help="Export only what has changed since the last export with this file, which is then updated.",
)
@click.option("--run", type=click.IntRange(1), help="Run to export. Default: the current one.")
@pass_api_client
def export_events(
    api: ApiClient,
    experiment: str,
    table: str,
    output: Path | None,
    file_format: str | None,
    since: str | None,
    cursor_file: Path | None,
    run: int | None,
) -> None:
    """Export the events of EXPERIMENT, with the probability of each decision.

    \b
    banditd export button -o decisions.csv
    banditd export button --rewards -o new.parquet --cursor-file rewards.cursor
    """
    file_format = file_format or get_file_format(output)
    output = None if str(output) == "-" else output
    writes_to_terminal = output is None and sys.stdout.isatty()
    if writes_to_terminal and file_format == "parquet":
        raise click.UsageError("Parquet is a binary format; name a file with --output")
    with ExitStack() as stack:
        # The cursor file is replaced last, so that a failure repeats rows and never skips any.
        next_cursor_path = stack.enter_context(write_atomically(cursor_file)) if cursor_file else None
        has_cursor = cursor_file is not None and cursor_file.is_file()
        cursor = cursor_file.read_text(errors="replace").strip() if cursor_file and has_cursor else None
        file = sys.stdout.buffer
        if output:
            file = stack.enter_context(stack.enter_context(write_atomically(output)).open("wb"))
        on_chunk: _ChunkCallback = file.write
        if sys.stderr.isatty() and not writes_to_terminal:
            on_chunk = stack.enter_context(_track_progress(on_chunk, is_csv=file_format == "csv"))
        next_cursor = api.download_export(
            experiment, f"{table}.{file_format}", on_chunk, since=since, cursor=cursor, run=run
        )
        file.flush()
        if next_cursor_path:
            next_cursor_path.write_text(f"{next_cursor}\n")


@contextmanager
def _track_progress(on_chunk: _ChunkCallback, *, is_csv: bool) -> Iterator[_ChunkCallback]:
    """Yield a callback that calls `on_chunk`, and draws a progress bar on standard error."""
    columns = *Progress.get_default_columns(), TextColumn("{task.fields[megabytes]:,.1f} MB")
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        task = progress.add_task("Exporting", total=_ID_PREFIX_COUNT if is_csv else None, megabytes=0)
        byte_count = 0

        def track_chunk(chunk: bytes) -> None:
            nonlocal byte_count
            byte_count += len(chunk)
            # Rows are sorted by uniformly distributed decision ids, so an id prefix measures the progress.
            match = _ID_PREFIX_PATTERN.search(chunk) if is_csv else None
            progress.update(task, completed=int(match[1], 16) if match else None, megabytes=byte_count / 1e6)
            on_chunk(chunk)

        yield track_chunk
        progress.update(task, total=_ID_PREFIX_COUNT, completed=_ID_PREFIX_COUNT)
