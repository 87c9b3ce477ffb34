"""Write an output file atomically."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from banditd.client.atomic_file import replace_atomically

FILE_PATH_TYPE = click.Path(dir_okay=False, path_type=Path)


@contextmanager
def write_atomically(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Like `replace_atomically`, but report a failure to write as an error of the command."""
    try:
        with replace_atomically(path, mode) as temporary_path:
            yield temporary_path
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror}") from None
