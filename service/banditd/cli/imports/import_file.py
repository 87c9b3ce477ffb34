"""Validate every row of an import file, and stage it. Nothing is sent until the whole file has passed."""

import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from banditd import limits
from banditd.cli.imports.columns import list_columns
from banditd.csv_input.chunk_parser import ChunkParser
from banditd.csv_input.column import Column, fold_text
from banditd.csv_input.errors import CsvInputError, MissingColumnError
from banditd.csv_input.header import normalize_column_name
from banditd.csv_input.reader import stream_columns
from banditd.database.import_staging import ImportStaging, StagedRow
from banditd.domain.unit_ids import is_placeholder_id
from banditd.time_units import DAY_SECONDS

ROWS_PER_CHUNK = 10_000
MAX_EXPERIMENTS = 100
_MANGLED_ID_PATTERN = re.compile(r"\d+\.0|\d([.,]\d+)?[eE]\+\d+")
_NAME_PATTERN = re.compile(r"[^/\x00-\x1f]{1,100}")

type _Chunk = dict[str, Column]
"""By field."""
type _Floats = NDArray[np.float64]


class ImportFile:
    def __init__(
        self,
        path: Path,
        open_file: Callable[[Path, str], BinaryIO],
        column_overrides: Mapping[str, str],
        *,
        is_rewards_file: bool,
    ) -> None:
        """`open_file` takes the path and a description of the pass. An empty override ignores its field."""
        self._path = path
        self._open_file = open_file
        self._overrides = column_overrides
        self._is_rewards_file = is_rewards_file
        self._parsers = {field: ChunkParser("time") for field in ("decided_at", "occurred_at")}
        self._parsers |= {field: ChunkParser("number") for field in ("probability", "reward")}
        self._experiments: Mapping[str, Any] = {}
        self.header_names: dict[str, str] = {}
        """The column that each field is read from."""
        self.skipped_row_count = 0

    def select_experiments(self, experiment_id: str | None) -> dict[str, str]:
        """Return the id of each experiment to import, by its name in the file, or by "" for every row."""
        names: set[str] = set()
        for chunk in self._read_chunks("Reading", ("experiment",)):
            if "experiment" not in chunk:
                break
            if not experiment_id:
                column = chunk["experiment"]
                column.check_cells(column.match_texts(_NAME_PATTERN.fullmatch), "is not an experiment's id")
            names.update(chunk["experiment"].texts)
            if len(names) > MAX_EXPERIMENTS:
                raise CsvInputError(f"the file names more than {MAX_EXPERIMENTS} experiments; split it")
        if not (names or experiment_id):
            raise CsvInputError("the file has no column 'experiment': name the experiment before the file")
        if not experiment_id:
            return {name: name for name in sorted(names)}
        if len(names) <= 1:
            return {"": experiment_id}
        if matches := [name for name in names if fold_text(name) == fold_text(experiment_id)]:
            return dict.fromkeys(matches, experiment_id)
        raise CsvInputError(
            f"the file has rows of {', '.join(sorted(names))[:300]}, and none of {experiment_id}; rename the"
            " experiment in the file, or pass --column experiment= to import every row"
        )

    def stage_rows(
        self, experiments: Mapping[str, Any], variant_aliases: Mapping[str, str], staging: ImportStaging
    ) -> None:
        """`experiments` has the settings under the keys of `select_experiments`."""
        self._experiments = experiments
        for chunk in self._read_chunks("Detecting formats", tuple(self._parsers)):
            for field in chunk.keys() & self._parsers.keys():
                self._parsers[field].scan_chunk(chunk[field])
        for chunk in self._read_chunks("Checking"):
            self.header_names = {field: column.name for field, column in chunk.items()}
            self.skipped_row_count += len(chunk["unit_id"].codes)
            for name, experiment in experiments.items():
                selected = chunk
                if name:
                    is_selected = chunk["experiment"].match_texts(name.__eq__)
                    if not is_selected.any():
                        continue
                    selected = {field: column.select_rows(is_selected) for field, column in chunk.items()}
                staging.add_rows(self._build_rows(selected, experiment, variant_aliases))
        self.skipped_row_count -= staging.row_count

    def _read_chunks(self, description: str, fields: tuple[str, ...] | None = None) -> Iterator[_Chunk]:
        """Yield the columns of `fields`, or of all fields and context attributes."""
        reward_types = {experiment["reward"]["type"] for experiment in self._experiments.values()}
        synonyms = list_columns(reward_types, is_rewards_file=self._is_rewards_file)
        if unknown := self._overrides.keys() - synonyms.keys():
            raise CsvInputError(f"--column {min(unknown)}: the fields are {', '.join(synonyms)}")
        names = {field: normalize_column_name(self._overrides.get(field, field)) for field in synonyms}
        required = [
            name
            for field, name in names.items()
            if field in ("unit_id", "variant") or (name and field in self._overrides)
        ]
        synonyms_by_name = {
            name: () if field in self._overrides else synonyms[field] for field, name in names.items() if name
        }
        if not self._is_rewards_file:
            for experiment in self._experiments.values():
                names |= {f"context.{name}": normalize_column_name(name) for name in experiment["context"]}
        synonyms_by_name |= {name: () for name in names.values() if name and name not in synonyms_by_name}
        fields_by_name = {name: field for field, name in names.items() if fields is None or field in fields}
        try:
            for columns in stream_columns(
                self._open_file(self._path, description),
                required,
                fields_by_name.keys(),
                synonyms=synonyms_by_name,
                row_count=ROWS_PER_CHUNK,
            ):
                yield {fields_by_name[name]: column for name, column in columns.items()}
        except MissingColumnError as error:
            raise MissingColumnError(f"{error}; name a column with --column FIELD=NAME") from None

    def _build_rows(
        self, chunk: _Chunk, experiment: Any, variant_aliases: Mapping[str, str]
    ) -> Iterator[StagedRow]:
        units = chunk["unit_id"]
        _check_ids(units)
        units.check_cells(~units.match_texts(is_placeholder_id), "is not a unit's id")
        row_count = len(units.codes)
        numbers: dict[str, _Floats] = {
            field: parser.parse_chunk(chunk[field]) if field in chunk else np.full(row_count, np.nan)
            for field, parser in self._parsers.items()
        }
        for field in chunk.keys() & {"decided_at", "occurred_at"}:
            is_invalid = (numbers[field] > time.time() + limits.MAX_CLOCK_SKEW_SECONDS) | (
                numbers[field] < limits.EARLIEST_IMPORT_TIME
            )
            chunk[field].check_cells(~is_invalid, "is not between the year 2000 and now, in UTC")
        if "decided_at" not in chunk and "occurred_at" in chunk and not self._is_rewards_file:
            raise MissingColumnError(
                "the conversions have times, so the assignments need them too; name that column with"
                " --column decided_at=NAME, or ignore the times with --column occurred_at="
            )
        if "decided_at" in chunk:
            chunk["decided_at"].check_cells(chunk["decided_at"].is_filled, "is not a time")
        if "probability" in chunk:
            is_valid = (numbers["probability"] > 0) & (numbers["probability"] <= 1)
            chunk["probability"].check_cells(is_valid, "is not a probability above 0 and up to 1")
        if "event_id" in chunk:
            _check_ids(chunk["event_id"])
        if currencies := chunk.get("currency"):
            has_code = currencies.match_texts(re.compile("([A-Za-z]{3})?").fullmatch)
            currencies.check_cells(has_code, "is not a currency code such as EUR")
        if goals := chunk.get("goal"):
            has_name = goals.match_texts(re.compile(r"[\w.-]{0,100}").fullmatch)
            goals.check_cells(has_name, "is not a goal's name")
        values = self._get_reward_values(chunk, experiment["reward"]["type"], numbers)
        if self._is_rewards_file and "occurred_at" in chunk:
            chunk["occurred_at"].check_cells(
                chunk["occurred_at"].is_filled | np.isnan(values), "is not a time"
            )
        missing = [None] * row_count
        texts = {field: _list_cells(column) for field, column in chunk.items() if field not in numbers}
        attributes = {
            name: texts[key] for name in experiment["context"] if (key := f"context.{name}") in texts
        }
        contexts = (
            json.dumps(dict(zip(attributes, row, strict=True)))
            for row in zip(*attributes.values(), strict=True)
        )
        # SQLite stores NaN as null.
        return map(
            StagedRow,
            units.row_numbers.tolist(),
            [experiment["id"]] * row_count,
            texts["unit_id"],
            _match_variants(chunk["variant"], experiment, variant_aliases) if "variant" in chunk else missing,
            numbers["decided_at"].tolist(),
            numbers["probability"].tolist(),
            contexts if attributes else missing,
            values.tolist(),
            _get_occurrence_times(numbers["decided_at"], numbers["occurred_at"]).tolist(),
            *(texts.get(field, missing) for field in ("event_id", "currency", "goal")),
            strict=True,
        )

    def _get_reward_values(self, chunk: _Chunk, reward_type: str, numbers: Mapping[str, _Floats]) -> _Floats:
        """Return each row's reward, or NaN if it has none."""
        values = numbers["reward"]
        if "reward" not in chunk:
            # A conversion needs no value: the row or its time states it.
            is_event = np.isfinite(numbers["occurred_at"]) | self._is_rewards_file
            if reward_type != "binary" and is_event.any() and self._overrides.get("reward") != "":
                raise MissingColumnError(
                    f"a reward of type {reward_type} needs a value; name its column with --column reward=NAME"
                )
            return np.where(is_event & (reward_type == "binary"), 1.0, np.nan)
        column = chunk["reward"]
        column.check_cells(~(abs(values) >= limits.MAX_REWARD_VALUE), "is too large")
        if reward_type == "score":
            return values
        column.check_cells(~(values < 0), "is negative; send refunds to /refunds")
        values = np.where(values > 0, values, np.nan)
        return np.sign(values) if reward_type == "binary" and "goal" not in chunk else values


def _list_cells(column: Column) -> list[Any]:
    """Return the text of each cell, or None for an empty one."""
    return [column.texts[code] or None for code in column.codes.tolist()]


def _check_ids(column: Column) -> None:
    is_valid = column.match_texts(lambda text: len(text) <= limits.MAX_ID_LENGTH and "\0" not in text)
    column.check_cells(is_valid, f"is not an id of at most {limits.MAX_ID_LENGTH} characters")
    column.check_cells(
        ~column.match_texts(_MANGLED_ID_PATTERN.fullmatch),
        "looks like an id that was reformatted as a number; export the column as text",
    )


def _match_variants(column: Column, experiment: Any, aliases: Mapping[str, str]) -> list[str]:
    """Return each cell's variant id. Letter case matters only between ids that differ in nothing else."""
    ids = [variant["id"] for variant in experiment["variants"]]
    by_folded_name = {fold_text(variant_id): variant_id for variant_id in ids}
    folded_aliases = {fold_text(name): variant_id for name, variant_id in aliases.items()}
    names = [folded_aliases.get(fold_text(text), text) for text in column.texts]
    matches = [name if name in ids else by_folded_name.get(fold_text(name), "") for name in names]
    column.check_cells(
        np.array([bool(match) for match in matches])[column.codes],
        f"is not one of the variants {', '.join(ids)}; rename it with --variant OLD=NEW",
    )
    return [matches[code] for code in column.codes.tolist()]


def _get_occurrence_times(decided_at: _Floats, occurred_at: _Floats) -> _Floats:
    """A reward without a time, or with only the date of its decision, is dated at that decision."""
    is_same_date = occurred_at == decided_at // DAY_SECONDS * DAY_SECONDS
    return np.where(np.isnan(occurred_at) | is_same_date, decided_at, occurred_at)
