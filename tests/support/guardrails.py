"""Traffic for tests of goals and guardrails."""

import secrets
import time
from datetime import UTC, datetime

ERROR_GUARDRAIL = {"id": "error", "direction": "minimize", "window": 1, "guardrail": 0.1}


def enroll_units(api, experiment, count, age_seconds=0):
    """Import `count` decisions for each of blue and orange, and return their unit ids by variant."""
    prefix, decided_at = secrets.token_hex(4), datetime.fromtimestamp(time.time() - age_seconds, UTC)
    units = {name: [f"{prefix}-{name}-{index}" for index in range(count)] for name in ("blue", "orange")}
    common = {"experiment": experiment, "probability": 0.5, "decided_at": decided_at.isoformat()}
    decisions = [common | {"unit_id": unit, "variant": name} for name, ids in units.items() for unit in ids]
    api.request_json("POST", "/decisions/batch", {"decisions": decisions})
    return units


def send_rewards(api, experiment, unit_ids, **fields):
    events = [{"experiment": experiment, "unit_id": unit, **fields} for unit in unit_ids]
    results = api.request_json("POST", "/rewards/batch", {"events": events})["results"]
    assert {result["status"] for result in results} == {"counted"}
