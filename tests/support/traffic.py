"""Generate background traffic during fault injection, and record every response for the audit."""

import http.client
import itertools
import json
import random
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.support.process import wait_until
from tests.support.service import ADMIN_KEY

VARIANTS = ("blue", "orange", "green")
CONNECTION_FAILURES = ("disconnected", "refused")
RETRYABLE_FAILURES = ("503", *CONNECTION_FAILURES)
PROBE_INTERVAL_SECONDS = 0.01


def enroll_unit(api, experiment, unit_id):
    """Return the unit's decision, retrying while a slow commit makes the response `degraded`."""

    def try_choose():
        decision = api.choose(experiment, unit_id)
        return decision if decision["decision_id"] else None

    return wait_until(try_choose)


class FailoverConnection:
    """A keep-alive HTTP connection that moves to the next port after a failure, like a load balancer."""

    def __init__(self, ports, timeout_seconds):
        self._ports = itertools.cycle(ports)
        self._timeout_seconds = timeout_seconds
        self._connection = None

    def post(self, path, body):
        """Return the status code and the JSON body, or one of `CONNECTION_FAILURES` and None."""
        if self._connection is None:
            self._connection = http.client.HTTPConnection(
                "127.0.0.1", next(self._ports), timeout=self._timeout_seconds
            )
        try:
            self._connection.request("POST", path, json.dumps(body).encode(), {"x-api-key": ADMIN_KEY})
            response = self._connection.getresponse()
            return response.status, json.loads(response.read())
        except ConnectionRefusedError:
            self.close()
            time.sleep(0.1)  # Back off, so that retries do not take the CPU from a starting instance.
            return "refused", None
        except OSError, http.client.HTTPException:
            self.close()
            return "disconnected", None

    def close(self):
        if self._connection:
            self._connection.close()
        self._connection = None


@dataclass
class Unit:
    experiment: str
    id: str
    decisions: set = field(default_factory=set)
    """Every distinct (decision id, variant) returned for this unit. The audit expects exactly one."""
    outcomes: list = field(default_factory=list)

    @property
    def decision_id(self):
        return min(self.decisions)[0]


@dataclass
class Event:
    """A conversion, an order or a refund."""

    unit: Unit
    path: str
    body: dict
    outcomes: list = field(default_factory=list)

    @property
    def is_acknowledged(self):
        return not {"counted", "duplicate", "queued"}.isdisjoint(self.outcomes)


class RequestRecord(NamedTuple):
    kind: str
    """`choose` or `reward`."""
    outcome: str
    """The `reason` or `status` of a successful response, the HTTP error code, or a connection failure."""
    started_at: float
    duration_seconds: float

    @property
    def ended_at(self):
        return self.started_at + self.duration_seconds

    @property
    def is_completed_choose(self):
        return self.kind == "choose" and self.outcome not in CONNECTION_FAILURES


class Traffic:
    """A context manager whose threads send decisions, conversions, orders and refunds, with many repeats.

    Each of `client_count` threads waits `delay_seconds` between requests. All times are `time.monotonic()`.
    """

    def __init__(self, *services, client_count=4, delay_seconds=0.02, timeout_seconds=10, seed=0):
        self.service = services[0]
        self.binary_experiment = self.service.api.create_experiment(VARIANTS)
        self.amount_experiment = self.service.api.create_experiment(VARIANTS, reward={"type": "amount"})
        self.units, self.events, self.requests = [], [], []
        self.stalls = []
        """The (start, end) of each interval in which a probe request that uses no store was delayed."""
        self._ports = [service.port for service in services]
        self._delay_seconds, self._timeout_seconds = delay_seconds, timeout_seconds
        self._enrolled_units, self._refundable_orders, self._conversions_by_unit = [], [], {}
        self._id_counter = itertools.count()
        self._stopped = threading.Event()
        self._threads = [
            threading.Thread(target=self._run_client, args=(seed, index)) for index in range(client_count)
        ]
        self._threads.append(threading.Thread(target=self._run_stall_probe))

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        try:
            self.wait_for_outcomes("assigned", "sticky", "counted", min_count=10)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._stopped.set()
        for thread in self._threads:
            thread.join()

    def count_outcomes(self, since=0.0, kind=None):
        """Count the outcomes of the requests that started at or after `since`, optionally of one `kind`."""
        return Counter(
            request.outcome
            for request in self.requests.copy()
            if request.started_at >= since and kind in (None, request.kind)
        )

    def wait_for_outcomes(self, *expected_outcomes, min_count=5):
        """Wait until new requests have had each outcome `min_count` times, and return all their outcomes."""
        since = time.monotonic()

        def assert_outcomes_reached():
            counts = self.count_outcomes(since)
            assert all(counts[outcome] >= min_count for outcome in expected_outcomes), (
                f"expected at least {min_count} each of {expected_outcomes}, got {counts}"
            )
            return counts

        return wait_until(assert_outcomes_reached, timeout_seconds=40)

    def wait_for_recovery(self):
        """Wait for a run of requests of which none is degraded, queued or failed."""
        abnormal_outcomes = {"degraded", "queued", *RETRYABLE_FAILURES}
        self.wait_for_outcomes("assigned", "counted")
        wait_until(lambda: abnormal_outcomes.isdisjoint(self.wait_for_outcomes("assigned", "counted")))

    def compute_choose_latencies(self):
        """Return the sorted latencies of `choose` in seconds, excluding the time that overlaps `stalls`."""
        return sorted(
            request.duration_seconds - self._compute_stalled_seconds(request)
            for request in self.requests
            if request.is_completed_choose
        )

    def retry_unacknowledged_requests(self):
        """Retry, as a client would, until every unit has a decision and every event is acknowledged."""
        connection = FailoverConnection(self._ports, self._timeout_seconds)
        for unit in self.units:
            wait_until(lambda unit=unit: unit.decisions or self._send_choose(connection, unit))
        for event in self.events:
            wait_until(lambda event=event: event.is_acknowledged or self._send_event(connection, event))
        connection.close()

    def _compute_stalled_seconds(self, request):
        return sum(
            max(0, min(end, request.ended_at) - max(start, request.started_at)) for start, end in self.stalls
        )

    def _run_client(self, seed, client_index):
        rng = random.Random(f"{seed} {client_index}")
        offset = client_index % len(self._ports)
        connection = FailoverConnection(self._ports[offset:] + self._ports[:offset], self._timeout_seconds)
        while not self._stopped.wait(self._delay_seconds):
            sample = rng.random()
            if sample < 0.35 or not self._enrolled_units:
                experiment = rng.choice((self.binary_experiment, self.amount_experiment))
                unit = Unit(experiment, f"unit-{next(self._id_counter)}")
                self.units.append(unit)
                self._send_choose(connection, unit)
            elif sample < 0.45:  # The newest unit, whose first request may still be in flight.
                self._send_choose(connection, self.units[-1])
            elif sample < 0.6:
                self._send_choose(connection, rng.choice(self._enrolled_units))
            elif sample < 0.7 and self.events:
                self._send_event(connection, rng.choice(self.events[-3:]))
            else:
                self._send_event(connection, self._generate_event(rng))
        connection.close()

    def _generate_event(self, rng):
        unit = rng.choice(self._enrolled_units[-50:])
        path = f"/experiments/{unit.experiment}/reward"
        identifier = rng.choice([{"unit_id": unit.id}, {"decision_id": unit.decision_id}])
        if unit.experiment == self.binary_experiment:
            event = Event(unit, path, identifier)
            # A unit converts once, so a second conversion repeats the first. `setdefault` is atomic.
            first_conversion = self._conversions_by_unit.setdefault(unit.id, event)
            if first_conversion is not event:
                return first_conversion
        elif rng.random() < 0.2 and len(self._refundable_orders) > 50:
            order = self._refundable_orders.pop()
            event = Event(order.unit, "/refunds", {"event_id": order.body["event_id"], "refunded_total": 1})
        else:
            event_id = f"{self.amount_experiment}-{next(self._id_counter)}"
            event = Event(unit, path, identifier | {"event_id": event_id, "value": rng.randint(2, 99)})
            self._refundable_orders.append(event)
        self.events.append(event)
        return event

    def _send_choose(self, connection, unit):
        path = f"/experiments/{unit.experiment}/choose"
        outcome, body = self._send_request(connection, "choose", path, {"unit_id": unit.id})
        unit.outcomes.append(outcome)
        if outcome == "degraded" and (body["variant"], body["decision_id"]) != (VARIANTS[0], None):
            # The audit rejects this unknown outcome. An assertion here would only end this thread.
            unit.outcomes.append(f"degraded response is not the control without a decision id: {body}")
        if outcome in ("assigned", "sticky"):
            is_first_decision = not unit.decisions
            unit.decisions.add((body["decision_id"], body["variant"]))
            if is_first_decision:
                self._enrolled_units.append(unit)
        return unit.decisions

    def _send_event(self, connection, event):
        outcome, _ = self._send_request(connection, "reward", event.path, event.body)
        event.outcomes.append(outcome)
        return event.is_acknowledged

    def _send_request(self, connection, kind, path, request_body):
        started_at = time.monotonic()
        status, body = connection.post(path, request_body)
        outcome = (body.get("reason") or body["status"]) if status in (200, 202) else str(status)
        self.requests.append(RequestRecord(kind, outcome, started_at, time.monotonic() - started_at))
        return outcome, body

    def _run_stall_probe(self):
        """Record `stalls`. A forced variant uses no store, so any delay is in the host or the event loop."""
        connection = FailoverConnection(self._ports, self._timeout_seconds)
        path = f"/experiments/{self.binary_experiment}/choose"
        previous_response_at = time.monotonic()
        while not self._stopped.wait(PROBE_INTERVAL_SECONDS):
            status, _ = connection.post(path, {"force": VARIANTS[0]})
            now = time.monotonic()
            if status == 200 and now > previous_response_at + 1.5 * PROBE_INTERVAL_SECONDS:
                self.stalls.append((previous_response_at + PROBE_INTERVAL_SECONDS, now))
            previous_response_at = now
        connection.close()
