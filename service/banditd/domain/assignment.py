"""Assign a variant to a unit, as pure functions of the experiment, the weights and a hash of the unit's id.

The hash is keyed with the experiment's secret salt. Separate byte ranges of it are the decision id, the draw
for the traffic share and the draw for the variant. A unit id need not be stored, and a decision is
found by one primary key, whether the caller sends its `decision_id` or its `unit_id`.
"""

import hashlib
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

from banditd.domain.unit_ids import normalize_unit_id

Reason = Literal[
    "forced",
    "draft",
    "finished",
    "paused",
    "bot",
    "invalid_unit",
    "holdout",
    "ineligible",
    "retired",
    "suspended",
    "sticky",
    "excluded",
    "assigned",
    "degraded",
]

CONTROL_INDEX = 0

_DECISION_ID_BYTES = slice(0, 12)
_TRAFFIC_DRAW_BYTES = slice(12, 18)
_VARIANT_DRAW_BYTES = slice(18, 24)
_HASH_SIZE = 24
_DRAW_SCALE = 2.0**-48
"""Maps the six bytes of a draw to [0, 1)."""


class SamplingTable(NamedTuple):
    probabilities: list[float]
    cumulative_probabilities: list[float]


class UnitHasher:
    def __init__(self, salt: str) -> None:
        self._keyed_state = hashlib.blake2b(key=bytes.fromhex(salt), digest_size=_HASH_SIZE)

    def hash_unit(self, unit_id: str | int) -> bytes:
        return self.hash_spelling(normalize_unit_id(unit_id).encode())

    def hash_spelling(self, encoded_id: bytes) -> bytes:
        """Return the hash of an id exactly as it is spelled."""
        state = self._keyed_state.copy()
        state.update(encoded_id)
        return state.digest()


def get_decision_id(unit_hash: bytes) -> str:
    return unit_hash[_DECISION_ID_BYTES].hex()


def is_in_traffic_share(unit_hash: bytes, traffic_share: float) -> bool:
    return traffic_share == 1 or int.from_bytes(unit_hash[_TRAFFIC_DRAW_BYTES]) * _DRAW_SCALE < traffic_share


def build_sampling_table(weights: Sequence[float], active_flags: Sequence[bool]) -> SamplingTable:
    """Normalise `weights` over the active variants. Without `weights`, split evenly.

    Just after a variant is added or retired, `weights` may still be those of the previous variants. If they
    then give no active variant any weight, the control gets all of it.
    """
    probabilities = [weight * is_active for weight, is_active in zip(weights, active_flags, strict=False)]
    if not probabilities:
        probabilities = [float(is_active) for is_active in active_flags]
    elif not any(probabilities):
        probabilities[CONTROL_INDEX] = 1.0
    total = sum(probabilities)
    if abs(total - 1) > 1e-9:
        probabilities = [probability / total for probability in probabilities]
    return SamplingTable(probabilities, list(accumulate(probabilities)))


def sample_variant(unit_hash: bytes, table: SamplingTable) -> tuple[int, float]:
    """Return the index of the unit's variant, and the probability with which it was drawn."""
    probabilities, cumulative = table
    draw = int.from_bytes(unit_hash[_VARIANT_DRAW_BYTES]) * _DRAW_SCALE
    variant_index = bisect_right(cumulative, draw * cumulative[-1])
    return variant_index, probabilities[variant_index]
