"""Hold the rows of an import in a temporary SQLite file, so that sorting them takes constant memory."""

import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class StagedRow(NamedTuple):
    row_number: int
    experiment: str
    unit_id: str
    variant: str | None
    decided_at: float | None
    probability: float | None
    context_json: str | None
    value: float | None
    """None if the row has no reward."""
    occurred_at: float | None
    event_id: str | None
    currency: str | None
    goal: str | None


class ImportStaging:
    """SQLite deletes the file when it is closed, or when the process ends."""

    def __init__(self) -> None:
        self._connection = sqlite3.connect("")
        self._connection.execute(f"CREATE TABLE staged ({', '.join(StagedRow._fields)})")
        self.row_count = 0

    def add_rows(self, rows: Iterable[StagedRow]) -> None:
        statement = f"INSERT INTO staged VALUES ({', '.join('?' * len(StagedRow._fields))})"
        self.row_count += self._connection.executemany(statement, rows).rowcount

    def count_units(self) -> dict[tuple[str, str], int]:
        """Return the number of distinct units by (experiment, variant)."""
        query = "SELECT experiment, variant, count(DISTINCT unit_id) FROM staged GROUP BY 1, 2"
        return {
            (experiment, variant): count for experiment, variant, count in self._connection.execute(query)
        }

    def find_repeated_reward(self, experiment: str, primary_goal: str) -> tuple[int, int] | None:
        """Return the numbers of two rows that reward one unit for one goal, where either has no event id."""
        query = """
        SELECT min(row_number), max(row_number) FROM staged WHERE experiment = ? AND value IS NOT NULL
        GROUP BY unit_id, coalesce(goal, ?) HAVING count(*) > 1 AND count(event_id) < count(*) LIMIT 1
        """
        rows: tuple[int, int] | None = self._connection.execute(query, (experiment, primary_goal)).fetchone()
        return rows

    def stream_rows(self) -> Iterator[StagedRow]:
        """Yield the rows, the earliest first."""
        query = "SELECT * FROM staged ORDER BY decided_at, occurred_at, row_number"
        return map(StagedRow._make, self._connection.execute(query))

    def close(self) -> None:
        self._connection.close()
