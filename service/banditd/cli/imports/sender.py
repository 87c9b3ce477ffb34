"""Send staged rows to the service in batches, and count their outcomes."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from banditd.cli.api_client import ApiClient, ServiceUnavailableError
from banditd.database.import_staging import StagedRow

ROWS_PER_REQUEST = 1_000
"""A batch of this size fits the service's body size limit, even with ids of the maximum length."""
RETRY_DELAYS_SECONDS = (0.5, 2)


class Outcomes:
    def __init__(self) -> None:
        self.counts = Counter[str]()
        self.first_details: dict[str, str] = {}
        """The row number and the cause of each status, as it first occurred."""

    def add_results(self, rows: Sequence[StagedRow], results: Sequence[Any]) -> None:
        for row, result in zip(rows, results, strict=True):
            self.counts[status := result["status"]] += 1
            if result.get("detail") and status not in self.first_details:
                self.first_details[status] = f"row {row.row_number}: {result['detail']}"


class ImportSender:
    def __init__(
        self, api: ApiClient, experiments: Mapping[str, Any], unit_counts: Mapping[tuple[str, str], int]
    ) -> None:
        """`experiments` has the settings by id. `unit_counts` is by (experiment, variant)."""
        self._api = api
        self._experiments = experiments
        counts: dict[str, dict[str, int]] = defaultdict(dict)
        for (experiment, variant), count in unit_counts.items():
            counts[experiment][variant] = count
        # A file with one variant is a part of a test, and says nothing about its split.
        self._shares = {
            experiment: {variant: count / sum(by_variant.values()) for variant, count in by_variant.items()}
            for experiment, by_variant in counts.items()
            if len(by_variant) > 1
        }
        self._started_at = time.time()
        """The time of all undated decisions, so that a file sorted by variant puts them in one period."""
        self.decisions = Outcomes()
        self.rewards = Outcomes()

    def send_rows(self, rows: Sequence[StagedRow]) -> None:
        """Send the rows' decisions, and then their rewards."""
        if decided := [row for row in rows if row.variant]:
            body = {"decisions": [self._build_decision(row) for row in decided]}
            self.decisions.add_results(decided, self._send_batch("decisions", body))
        if rewarded := [row for row in rows if row.value is not None]:
            body = {"events": [self._build_reward(row) for row in rewarded]}
            self.rewards.add_results(rewarded, self._send_batch("rewards", body))

    def _build_decision(self, row: StagedRow) -> dict[str, Any]:
        decision: dict[str, Any] = {
            "experiment": row.experiment,
            "unit_id": row.unit_id,
            "variant": row.variant,
        }
        decision["decided_at"] = _format_time(row.decided_at or self._started_at)
        if row.context_json:
            decision["context"] = json.loads(row.context_json)
        if row.probability:
            decision["probability"] = row.probability
        elif shares := self._shares.get(row.experiment):
            decision["probability"] = shares[row.variant or ""]
            decision["control_probability"] = shares.get(
                self._experiments[row.experiment]["variants"][0]["id"], 0
            )
        return decision

    def _build_reward(self, row: StagedRow) -> dict[str, Any]:
        settings = self._experiments[row.experiment]["reward"]
        goal = row.goal or settings["goal"]
        types = {item["id"]: item["type"] for item in settings["other_goals"] if isinstance(item, dict)}
        reward_type = settings["type"] if goal == settings["goal"] else types.get(goal, "amount")
        return {
            "experiment": row.experiment,
            "unit_id": row.unit_id,
            "goal": row.goal,
            "value": 1 if reward_type == "binary" else row.value,
            "currency": row.currency if reward_type == "amount" else None,
            "event_id": row.event_id,
            "occurred_at": row.occurred_at and _format_time(row.occurred_at),
        }

    def _send_batch(self, route: str, body: object) -> Any:
        for delay_seconds in RETRY_DELAYS_SECONDS:
            try:
                return self._api.send_request("POST", route, "batch", body=body)["results"]
            except ServiceUnavailableError:
                time.sleep(delay_seconds)
        return self._api.send_request("POST", route, "batch", body=body)["results"]


def _format_time(unix_seconds: float) -> str:
    return datetime.fromtimestamp(unix_seconds, UTC).isoformat()
