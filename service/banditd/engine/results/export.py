"""Read an experiment's events for an export. Each page is one short query, so no transaction stays open."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import groupby
from operator import itemgetter
from typing import Any, ClassVar, Literal

import numpy as np
import orjson
from numpy.typing import NDArray
from sqlalchemy import Connection, Table

from banditd.database import experiments, exports, tables, write_positions
from banditd.database.backends.base import Database
from banditd.database.backends.sqlite import SQLite
from banditd.database.exports import IdRange, RowFilter
from banditd.database.identity import get_catalog_version
from banditd.domain.experiment import Experiment
from banditd.domain.export_query import ExportCursor, ExportKind, ExportQuery, compute_checksum
from banditd.domain.goal_values import compute_goal_value
from banditd.domain.storage_format import deserialize_definition
from banditd.engine.catalog.loaded_experiment import LoadedExperiment
from banditd.errors import InvalidInputError, NotFoundError, UnavailableError
from banditd.runtime.clock import get_time

ROWS_PER_PAGE = 1_000
"""Formatting a page of this size delays other requests by a millisecond or two."""
PAGE_TIMEOUT_SECONDS = 10
TIME_ROUNDING_SECONDS = 5e-7
"""Times are rounded to microseconds, so a row can be this much earlier than the time that it shows."""

type ColumnType = Literal["identifier", "text", "time", "number", "integer", "boolean"]
"""`text` is written by users, and `identifier` by the service. A `time` is in Unix seconds."""
type Page = dict[str, Sequence[Any]]
"""The values of each column, by name."""

_DECISION_TYPES: dict[str, ColumnType] = {
    "decision_id": "identifier",
    "decided_at": "time",
    "variant": "text",
    "probability": "number",
}


class Export(ABC):
    """The export of one table. A subclass defines its columns, and how a page is read."""

    kind: ClassVar[ExportKind]
    table: ClassVar[Table]
    fixed_column_types: ClassVar[dict[str, ColumnType]]

    def __init__(self, database: Database, experiment: LoadedExperiment) -> None:
        self._database = database
        self._experiment = experiment
        self._row_filter = RowFilter(experiment.key)
        self._closed_before = get_time() - experiment.definition.reward.window
        self._definition = ""
        self._variant_ids: list[str] = []
        self._get_context = cache(lambda segment: tuple(experiment.segments.get_context(segment).values()))
        self._context_names = [f"context.{name}" for name in experiment.segments.values]
        self.column_types = dict(self.fixed_column_types)
        if "decision_id" in self.column_types:
            self.column_types |= dict.fromkeys(self._context_names, "text")
            if experiment.definition.store_unit_ids:
                self.column_types["unit_id"] = "text"

    async def apply_query(self, query: ExportQuery) -> str:
        """Select the rows of `read_pages`, and return the cursor for the next export."""
        previous = ExportCursor.decode(query.cursor) if query.cursor else None
        subject_checksum = compute_checksum(self._experiment.id, self.kind)
        if previous and previous.subject_checksum != subject_checksum:
            raise InvalidInputError(
                f"it is not from the {self.kind} of {self._experiment.id}", field="cursor"
            )
        run = self._experiment.definition.run
        if previous and previous.run != run:
            # Otherwise the rows that were added to that run since the last export would be missed.
            raise InvalidInputError(
                f"it is from run {previous.run} of {self._experiment.id}, and this is run {run}; pass"
                f" run={previous.run} for that run's remaining rows, and export this run without a cursor",
                field="cursor",
            )
        if query.since:
            self._row_filter = self._row_filter._replace(
                since=query.since.timestamp() - TIME_ROUNDING_SECONDS
            )
        if isinstance(self._database, SQLite):
            with suppress(UnavailableError):  # On a full disk, the next export repeats some rows instead.
                await self._database.write(write_positions.raise_write_epoch)

        def read_cursor(connection: Connection) -> ExportCursor:
            position = write_positions.get_write_position(connection)
            version = get_catalog_version(connection)
            origin = compute_checksum(self._experiment.key, version.installation_id)
            incarnation = compute_checksum(version.cache_epoch)
            # After a loss of commits, a position says nothing, so every row is exported again.
            if (
                previous
                and previous.origin_checksum == origin
                and write_positions.is_comparable(connection, previous.position, position)
                and (
                    previous.incarnation_checksum == incarnation
                    or write_positions.has_marker_after(
                        connection, previous.incarnation_checksum, previous.position
                    )
                )
            ):
                self._row_filter = self._row_filter._replace(
                    written_after=previous.position,
                    newly_closed=(previous.closed_before, self._closed_before),
                )
            return ExportCursor(subject_checksum, run, origin, incarnation, position, self._closed_before)

        cursor = await self._database.read(read_cursor, snapshot=True)
        if not isinstance(self._database, SQLite):
            with suppress(UnavailableError):  # Without the marker, a restart repeats every row.
                await self._database.write(
                    partial(write_positions.save_marker, incarnation_checksum=cursor.incarnation_checksum)
                )
        return cursor.encode()

    async def read_pages(self) -> AsyncIterator[Page]:
        """Yield the pages. One without rows is an empty dict, and shows that the export is in progress."""
        after_id: str | None = ""
        while after_id is not None:
            id_range: IdRange | None = None
            last_row = None
            while id_range is None or last_row is not None:
                id_range, page, last_row = await self._database.read(
                    partial(self._read_next_page, after_id, id_range, last_row),
                    snapshot=True,
                    timeout_seconds=PAGE_TIMEOUT_SECONDS,
                )
                yield page
            after_id = id_range.last_id

    def _read_next_page(
        self, after_id: str, id_range: IdRange | None, last_row: Any, connection: Connection
    ) -> tuple[IdRange, Page, Any]:
        definition = experiments.find_definition(connection, self._experiment.key)
        if definition is None:
            raise NotFoundError("the experiment has been deleted")
        if definition != self._definition:  # A variant can be added during an export.
            self._definition = definition
            variants = deserialize_definition(Experiment, definition).variants
            self._variant_ids = [variant.id for variant in variants]
        id_range = id_range or exports.find_next_range(connection, self.table, self._experiment.key, after_id)
        rows = self._list_rows(connection, id_range, last_row)
        if not rows:
            return id_range, {}, None
        columns = dict(zip(rows[0]._fields, zip(*rows, strict=True), strict=True))
        is_full = len(rows) == self._row_limit
        return id_range, self._build_page(connection, columns), rows[-1] if is_full else None

    @property
    def _row_limit(self) -> int:
        return ROWS_PER_PAGE

    @abstractmethod
    def _list_rows(self, connection: Connection, id_range: IdRange, last_row: Any) -> Sequence[Any]:
        """Return up to `_row_limit` rows of `id_range`: the first, or those after `last_row`."""

    @abstractmethod
    def _build_page(self, connection: Connection, columns: dict[str, Any]) -> Page:
        """Return the page for the columns of those rows."""

    def _get_variant_ids(self, variant_indexes: Iterable[int]) -> list[str]:
        # A variant that a failover lost has no id until the next aggregation gives it a placeholder.
        ids, count = self._variant_ids, len(self._variant_ids)
        return [ids[index] if index < count else f"lost-{index - count + 1}" for index in variant_indexes]

    def _describe_decisions(self, columns: dict[str, Any]) -> Page:
        """Return `columns` with the variants' ids and the context."""
        page = columns | {"variant": self._get_variant_ids(columns["variant"])}
        if self._context_names:
            contexts = zip(*map(self._get_context, columns["segment"]), strict=True)
            page |= dict(zip(self._context_names, contexts, strict=True))
        return page


class DecisionExport(Export):
    kind = "decisions"
    table = tables.decisions
    fixed_column_types = {**_DECISION_TYPES, "reward": "number", "converted": "boolean", "closed": "boolean"}

    def __init__(self, database: Database, experiment: LoadedExperiment) -> None:
        super().__init__(database, experiment)
        settings = experiment.definition.reward
        self._goals = {
            f"goal.{goal.id}": goal.build_design(settings.window) for goal in settings.goal_objects
        }
        """By column name."""
        self._goal_ids = [goal.id for goal in self._goals.values()]
        self.column_types |= dict.fromkeys(self._goals, "number")

    def _list_rows(self, connection: Connection, id_range: IdRange, last_row: Any) -> Sequence[Any]:
        id_range = id_range._replace(after_id=last_row.id) if last_row else id_range
        goals = [self._experiment.definition.reward.goal, *self._goal_ids]
        return exports.list_decisions(connection, self._row_filter, id_range, goals, self._row_limit)

    def _build_page(self, connection: Connection, columns: dict[str, Any]) -> Page:
        ids, settings = columns["id"], self._experiment.definition.reward
        balances = exports.get_balances(connection, self._experiment.key, settings.goal, ids[0], ids[-1])
        empty_balance = (None if settings.type == "score" else 0.0), False
        totals, converted = zip(
            *[balances.get(decision_id, empty_balance) for decision_id in ids], strict=True
        )
        return self._describe_decisions(columns) | {
            "decision_id": ids,
            "reward": totals,
            "converted": converted,
            "closed": [decided_at < self._closed_before for decided_at in columns["decided_at"]],
            **(self._build_goal_columns(connection, ids, columns["decided_at"]) if self._goals else {}),
        }

    def _build_goal_columns(self, connection: Connection, ids: Sequence[str], times: Sequence[float]) -> Page:
        rows = exports.list_goal_entries(connection, self._experiment.key, self._goal_ids, ids[0], ids[-1])
        entries = {decision_id: list(group) for decision_id, group in groupby(rows, itemgetter(0))}
        return {
            name: [
                compute_goal_value(goal, decided_at, entries.get(decision_id, ()))
                for decision_id, decided_at in zip(ids, times, strict=True)
            ]
            for name, goal in self._goals.items()
        }


class RewardExport(Export):
    kind = "rewards"
    table = tables.rewards
    fixed_column_types = {
        **_DECISION_TYPES,
        "goal": "text",
        "sequence": "integer",
        "type": "identifier",
        "event_id": "text",
        "value": "number",
        "currency": "identifier",
        "total": "number",
        "occurred_at": "time",
        "received_at": "time",
        "original_value": "number",
        "original_currency": "identifier",
        "exchange_rate": "number",
    }

    def _list_rows(self, connection: Connection, id_range: IdRange, last_row: Any) -> Sequence[Any]:
        after_key = (last_row.decision_id, last_row.goal, last_row.sequence) if last_row else None
        return exports.list_reward_entries(connection, self._row_filter, id_range, after_key, self._row_limit)

    def _build_page(self, connection: Connection, columns: dict[str, Any]) -> Page:
        sent_names = "original_value", "original_currency", "exchange_rate"
        sent_amounts = [
            original if original[1] else (value, currency, 1.0 if currency else None)
            for value, currency, *original in zip(
                *(columns[name] for name in ("value", "currency", *sent_names)), strict=True
            )
        ]
        event_ids = zip(columns["event_id"], columns["order_id"], strict=True)
        return {
            **self._describe_decisions(columns),
            **dict(zip(sent_names, zip(*sent_amounts, strict=True), strict=True)),
            "event_id": [event_id or order_id for event_id, order_id in event_ids],
        }


class RankingExport(Export):
    kind = "rankings"
    table = tables.rankings
    fixed_column_types = {"event_id": "text", "received_at": "time", "rank": "integer", "variant": "text"}

    @property
    def _row_limit(self) -> int:
        return max(1, ROWS_PER_PAGE // len(self._variant_ids))

    def _list_rows(self, connection: Connection, id_range: IdRange, last_row: Any) -> Sequence[Any]:
        id_range = id_range._replace(after_id=last_row.event_id) if last_row else id_range
        return exports.list_rankings(connection, self._row_filter, id_range, self._row_limit)

    def _build_page(self, connection: Connection, columns: dict[str, Any]) -> Page:
        rankings = zip(columns["event_id"], columns["received_at"], columns["ranking"], strict=True)
        rows = (
            (event_id, received_at, rank, variant_id)
            for event_id, received_at, ranking in rankings
            for rank, variant_id in enumerate(self._get_variant_ids(orjson.loads(ranking)), start=1)
        )
        return dict(zip(self.column_types, zip(*rows, strict=True), strict=True))


EXPORTS: dict[ExportKind, type[Export]] = {
    "decisions": DecisionExport,
    "rewards": RewardExport,
    "rankings": RankingExport,
}


def convert_to_milliseconds(unix_seconds: Sequence[float]) -> NDArray[np.datetime64]:
    """Return the times of a column, truncated to milliseconds."""
    microseconds = np.rint(np.multiply(unix_seconds, 1e6)).astype("datetime64[us]")
    milliseconds: NDArray[np.datetime64] = microseconds.astype("datetime64[ms]")
    return milliseconds
