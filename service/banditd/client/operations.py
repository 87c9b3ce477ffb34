"""The public methods of `Client` and `AsyncClient`, as generators of I/O steps (see `protocol`)."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from pathlib import Path
from types import EllipsisType
from typing import Any, Literal, Unpack, cast
from urllib.parse import urlencode

from banditd.client.endpoint import build_path
from banditd.client.errors import ClientError, Refused
from banditd.client.exports import save_export
from banditd.client.link_token import sign_link_token
from banditd.client.models import (
    Assignment,
    ChooseOptions,
    Context,
    Decision,
    Event,
    Id,
    ImportResult,
    Judgement,
    LinkStatus,
    Number,
    RewardFields,
    Stats,
    parse_results_by_experiment,
)
from banditd.client.operation_decorator import Operation
from banditd.client.protocol import ClientProtocol, PendingRequest, Steps

MAX_EVENTS_PER_REQUEST = 500
"""A batch of this size fits the service's body size limit, even with ids of the maximum length."""

logger = logging.getLogger("banditd.client")


class BaseClient:
    """Base class of both clients. A subclass defines `_run_steps`, which performs an operation's I/O."""

    def __init_subclass__(cls) -> None:
        if BaseClient in cls.__bases__:
            for name, attribute in vars(BaseClient).items():
                if isinstance(attribute, Operation):
                    setattr(cls, name, attribute.build_method(vars(cls)["_run_steps"]))

    def __init__(
        self, url: str | None = None, key: str | None = None, *, timeout: float = 0.5, patience: float = 10
    ) -> None:
        """`url` and `key` default to BANDITD_URL and BANDITD_KEY.

        `timeout` is the timeout of `choose` and `choose_many`, in seconds. `patience` is the number of
        seconds for which a reward, refund or ranking is retried, and is also the timeout of `stats`.
        """
        self._protocol = ClientProtocol(url, key, timeout, patience)

    @Operation
    def choose(
        self,
        experiment: str,
        unit_id: Id | None = None,
        *,
        fallback: str | None = None,
        force: str | None = None,
        **visit: Unpack[ChooseOptions],
    ) -> Steps[Decision]:
        """Return the unit's decision. With a `fallback` variant, a failure is logged and not raised."""
        body = {"unit_id": unit_id, "force": force, **visit}
        path = build_path("experiments", experiment, "choose")
        response = yield from self._request_decisions(path, body, has_fallback=fallback is not None)
        if not response:
            return Decision(experiment, cast(str, fallback), "fallback")
        return Decision.from_json(response)

    @Operation
    def choose_many(
        self,
        experiments: Mapping[str, str] | Iterable[str],
        unit_id: Id | None = None,
        *,
        force: Mapping[str, str] | None = None,
        **visit: Unpack[ChooseOptions],
    ) -> Steps[dict[str, Decision]]:
        """Return the unit's decisions by experiment id, from one request.

        `experiments` maps each id to its fallback variant, or is a list of ids without fallbacks.
        """
        if isinstance(experiments, str):
            raise TypeError(
                "experiments must be a list or a mapping, not a str; for one experiment, call choose"
            )
        names = list(experiments)
        if not names:
            return {}
        fallbacks = experiments if isinstance(experiments, Mapping) else {}
        body = {"experiments": names, "unit_id": unit_id, "force": force, "partial": bool(fallbacks), **visit}
        response = yield from self._request_decisions("/choose", body, has_fallback=bool(fallbacks))
        for error in response.get("errors", ()):
            logger.warning("serving the fallback: %s", error["detail"])
        decisions = {item["experiment"]: Decision.from_json(item) for item in response.get("decisions", ())}
        return {name: decisions.get(name) or Decision(name, fallbacks[name], "fallback") for name in names}

    @Operation
    def reward(
        self,
        experiment: str,
        unit_id: Id | EllipsisType | None = ...,
        *,
        decision_id: str | EllipsisType | None = ...,
        **report: Unpack[RewardFields],
    ) -> Steps[Judgement]:
        """Reward the decision that `unit_id` or `decision_id` identifies. An id of None is `unmatched`."""
        ids = {"unit_id": unit_id, "decision_id": decision_id}
        body = {name: _normalize_id(value) for name, value in ids.items() if value is not ...}
        path = build_path("experiments", experiment, "reward")
        return (yield from self._deliver_event(path, {**body, **report}))

    @Operation
    def reward_unit(self, unit_id: Id | None, **report: Unpack[RewardFields]) -> Steps[dict[str, Judgement]]:
        """Reward the unit's decision in each experiment that has the goal. Return outcomes by experiment."""
        request = PendingRequest("/rewards", {"unit_id": _normalize_id(unit_id), **report})
        [response] = yield from self._deliver_requests([request])
        return parse_results_by_experiment(response["results"])

    @Operation
    def reward_batch(self, events: Iterable[Event]) -> Steps[list[Judgement]]:
        """Send any number of rewards and return their outcomes in order. An invalid event is `rejected`."""
        event_list = list(events)
        requests = [
            PendingRequest("/rewards/batch", {"events": event_list[start : start + MAX_EVENTS_PER_REQUEST]})
            for start in range(0, len(event_list), MAX_EVENTS_PER_REQUEST)
        ]
        responses = yield from self._deliver_requests(requests)
        return [Judgement.from_json(result) for response in responses for result in response["results"]]

    @Operation
    def refund(
        self,
        event_id: Id,
        refunded_total: Number | None = None,
        *,
        refund_id: Id | None = None,
        amount: Number | None = None,
        currency: str | None = None,
        reversed: bool = False,
    ) -> Steps[Judgement]:
        """Refund the order `event_id`. Pass the cumulative `refunded_total`, or `refund_id` and `amount`.

        `reversed=True` reports that the refund `refund_id` has failed.
        """
        body = {
            "event_id": event_id,
            "refunded_total": refunded_total,
            "refund_id": refund_id,
            "amount": amount,
            "currency": currency,
        }
        if reversed:
            body["reversed"] = True
        return (yield from self._deliver_event("/refunds", body))

    @Operation
    def prefer(self, experiment: str, ranking: Sequence[str], *, event_id: Id) -> Steps[Judgement]:
        """Record a ranking of variant ids, ordered from best to worst."""
        body = {"ranking": ranking, "event_id": event_id}
        return (yield from self._deliver_event(build_path("experiments", experiment, "preferences"), body))

    @Operation
    def link(self, unit_id: Id, alias: Id) -> Steps[LinkStatus]:
        """Make `alias`, such as a visitor id, another id of the unit in every experiment.

        `conflict` means that the alias belongs to another unit, or that the unit has too many aliases.
        """
        request = PendingRequest("/units/link", {"unit_id": unit_id, "alias": alias})
        try:
            [response] = yield from self._deliver_requests([request])
        except Refused as error:
            if error.status != 409:
                raise
            logger.warning("not linked: %s", error)
            return "conflict"
        return cast(LinkStatus, response["status"])

    def create_link_token(self, unit_id: Id, *, expires_in: float = 3600) -> str:
        """Return a token with which a browser key may link its visitor to `unit_id`. No request is sent.

        `expires_in` is in seconds, and at most seven days.
        """
        key = self._protocol.endpoint.headers["authorization"].removeprefix("Bearer ")
        return sign_link_token(
            hashlib.sha256(key.encode()).hexdigest(), str(unit_id), int(time.time() + expires_in)
        )

    @Operation
    def import_decisions(self, decisions: Iterable[Assignment]) -> Steps[list[ImportResult]]:
        """Record any number of assignments that another system made, and return their outcomes in order."""
        items = list(decisions)
        requests = [
            PendingRequest("/decisions/batch", {"decisions": items[start : start + MAX_EVENTS_PER_REQUEST]})
            for start in range(0, len(items), MAX_EVENTS_PER_REQUEST)
        ]
        responses = yield from self._deliver_requests(requests)
        results = (result for response in responses for result in response["results"])
        return [ImportResult(result["status"], result.get("detail")) for result in results]

    @Operation
    def resend(self, pending: str) -> Steps[None]:
        """Send the `pending` of an `Undelivered` error. An event that had already arrived counts once."""
        yield from self._deliver_requests([PendingRequest(path, body) for path, body in json.loads(pending)])

    @Operation
    def stats(self, experiment: str, *, run: int | None = None) -> Steps[Stats]:
        """Return the counts, mean rewards, weights, estimates and verdict of the current run, or of `run`."""
        path = build_path("experiments", experiment, "stats") + ("" if run is None else f"?run={run:d}")
        return cast(Stats, (yield from self._send_once(path)))

    @Operation
    def explain(
        self, experiment: str, unit_id: Id, *, context: Context | None = None, user_agent: str | None = None
    ) -> Steps[dict[str, Any]]:
        """Return the variant that `choose` would give the unit, and why. Nothing is recorded."""
        body = {"unit_id": unit_id, "context": context, "user_agent": user_agent}
        return (yield from self._send_once(build_path("experiments", experiment, "explain"), body))

    @Operation
    def exclusion_groups(self) -> Steps[list[dict[str, Any]]]:
        """Return each exclusion group with its experiments and its `free_share`."""
        return list((yield from self._send_once("/exclusion-groups"))["groups"])

    @Operation
    def programme(self, holdout: str) -> Steps[dict[str, Any]]:
        """Return the lift and the gain of all the experiments that have this holdout."""
        return (yield from self._send_once(build_path("experiments", holdout, "programme")))

    @Operation
    def experiments(
        self, *, owner: str | None = None, tags: str | Iterable[str] = (), state: str | None = None
    ) -> Steps[list[dict[str, Any]]]:
        """Return the settings of the experiments that have this owner, all these tags, and this state."""
        filters = {"owner": owner, "tag": tags if isinstance(tags, str) else list(tags), "state": state}
        query = urlencode({name: value for name, value in filters.items() if value}, doseq=True)
        return list((yield from self._send_once(f"/experiments?{query}"))["experiments"])

    @Operation
    def experiment(self, experiment: str) -> Steps[dict[str, Any]]:
        """Return the experiment's settings, with their `etag`."""
        return (yield from self._protocol.request_experiment("GET", build_path("experiments", experiment)))

    @Operation
    def update(
        self, experiment: str, changes: Mapping[str, Any], *, if_match: str | None = None
    ) -> Steps[dict[str, Any]]:
        """Change settings, and return them. If `if_match` is an outdated `etag`, raise `Refused` with 412."""
        path = build_path("experiments", experiment)
        return (yield from self._protocol.request_experiment("PATCH", path, changes, if_match))

    @Operation
    def start(self, experiment: str, *, if_match: str | None = None) -> Steps[dict[str, Any]]:
        """Start a draft, and return its settings."""
        path = build_path("experiments", experiment, "start")
        return (yield from self._protocol.request_experiment("POST", path, {}, if_match))

    @Operation
    def restart(
        self, experiment: str, *, draft: bool = False, if_match: str | None = None
    ) -> Steps[dict[str, Any]]:
        """Begin a new, empty run, and return its settings. It is not retried: each call begins a run."""
        path, body = (
            build_path("experiments", experiment, "restart"),
            {"state": "draft" if draft else "running"},
        )
        return (yield from self._protocol.request_experiment("POST", path, body, if_match))

    @Operation
    def notifications(self, limit: int = 100) -> Steps[list[dict[str, Any]]]:
        """Return the latest notifications, each with the `status` of its delivery."""
        return list((yield from self._send_once(f"/notifications?limit={limit:d}"))["notifications"])

    @Operation
    def export(
        self,
        experiment: str,
        path: str | os.PathLike[str],
        *,
        table: Literal["decisions", "rewards", "rankings"] = "decisions",
        since: date | str | None = None,
        cursor: str | None = None,
        run: int | None = None,
    ) -> Steps[str]:
        """Save an export as CSV, or as Parquet if `path` ends in .parquet, and return the next `cursor`."""
        options = {"since": since, "cursor": cursor, "run": run}
        return (yield from save_export(self._protocol.endpoint, experiment, table, Path(path), options))

    def _send_once(self, path: str, body: dict[str, Any] | None = None) -> Steps[dict[str, Any]]:
        return (yield from self._protocol.send_request(path, body, self._protocol.retry_timeout_seconds))

    def _request_decisions(
        self, path: str, body: dict[str, Any], *, has_fallback: bool
    ) -> Steps[dict[str, Any]]:
        """Return the response's JSON, or an empty dict if the caller must serve its fallback."""
        if has_fallback and self._protocol.is_circuit_open():
            return {}
        try:
            return (yield from self._protocol.request_decisions(path, body))
        except ClientError as error:
            if not has_fallback:
                raise
            logger.warning("serving the fallback: %s", error)
            return {}

    def _deliver_event(self, path: str, body: dict[str, Any]) -> Steps[Judgement]:
        [response] = yield from self._deliver_requests([PendingRequest(path, body)])
        return Judgement.from_json(response)

    def _deliver_requests(self, requests: list[PendingRequest]) -> Steps[list[dict[str, Any]]]:
        responses = yield from self._protocol.deliver_requests(requests)
        # A rejected event indicates a bug in the caller, and few callers inspect the result, so log it.
        if details := [detail for response in responses for detail in _list_rejection_details(response)]:
            logger.warning("%d rejected; first cause: %s", len(details), details[0])
        return responses


def _list_rejection_details(response: dict[str, Any]) -> list[str]:
    """Return the `detail` of each rejected result. A batch nests per-experiment results in each event's."""
    details: list[str] = []
    for result in response.get("results", ()):
        details += [result["detail"]] if result["status"] == "rejected" else _list_rejection_details(result)
    return details


def _normalize_id(value: object) -> object:
    """Convert "" to None: a form submits an empty field if the page had no id."""
    return None if value == "" else value
