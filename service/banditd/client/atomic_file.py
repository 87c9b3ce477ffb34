"""Write a file so that it is either complete or unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replace_atomically(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield a temporary path with the permissions `mode`, and rename it to `path` if the block succeeds."""
    if path.exists() and not path.is_file():  # A pipe or a device must be written to, not replaced.
        yield path
        return
    temporary_path = Path(f"{path.resolve()}.partial")
    temporary_path.unlink(missing_ok=True)
    temporary_path.touch(mode)
    try:
        yield temporary_path
        temporary_path.replace(path.resolve())
    finally:
        temporary_path.unlink(missing_ok=True)
