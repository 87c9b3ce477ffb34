"""The evidence of one secondary goal, which is decoded and updated only when it is read."""

from dataclasses import replace

import numpy as np

from banditd.learning.design import Design, GoalDesign
from banditd.learning.evidence.evidence import Evidence
from banditd.learning.evidence.serialization import deserialize_evidence, serialize_evidence
from banditd.learning.totals import Floats

MAX_QUEUED_COLUMNS = 20_000
"""The queued decisions and rewards from which they are applied, so that a recount has bounded memory."""


class GoalEvidence:
    """By default it holds only rewards, and reads the decisions from the primary goal's evidence.

    A guardrail has its own decisions, in shorter periods. So has a goal whose earliest rewards were deleted,
    because it must leave out their decisions too.
    """

    def __init__(
        self,
        design: Design,
        goal: GoalDesign,
        primary: Evidence,
        stored: bytes = b"",
        has_own_decisions: bool = False,
    ) -> None:
        self.goal = goal
        self.has_own_decisions = has_own_decisions or goal.tolerance is not None
        self._primary = primary
        self._experiment_design = design
        self._stored: bytes | None = stored
        """None once it is out of date."""
        self._evidence: Evidence | None = None
        self._queued_decisions: list[Floats] = []
        self._queued_rewards: list[Floats] = []
        self._queued_count = 0

    def build_design(self) -> Design:
        is_guardrail = self.goal.tolerance is not None
        return replace(
            self._experiment_design,
            objective=self.goal.objective,
            goals=(),
            tracks_window_closing=is_guardrail,
        )

    def add_decisions(self, columns: Floats) -> None:
        if self.has_own_decisions:
            self._queue_columns(self._queued_decisions, columns)

    def add_rewards(self, columns: Floats) -> None:
        """`columns` holds the first seven arguments of `Learner.add_rewards`, and then `occurred_at`."""
        self._queue_columns(self._queued_rewards, columns)

    def subtract(self, other: GoalEvidence) -> None:
        """Remove the events of `other`, which has the same goal."""
        arrays = other.load_evidence().to_arrays(with_decisions=self.has_own_decisions)
        self.load_evidence().subtract(Evidence(self.build_design(), arrays))
        self._stored = None

    def scale_rewards(self, factor: float) -> None:
        if self.goal.type == "amount":
            self.load_evidence().scale_rewards(factor)
            self._stored = None

    def load_evidence(self) -> Evidence:
        """Return the evidence with everything that has been added."""
        if self._evidence is None:
            arrays = deserialize_evidence(self._stored)[1] if self._stored else None
            self._evidence = Evidence(self.build_design(), arrays)
        if not self.has_own_decisions:
            self._evidence.share_decisions(self._primary)
        if self._queued_count:
            self._apply_queues(self._evidence)
            self._stored = None
        return self._evidence

    def serialize(self) -> bytes:
        if self._queued_count or self._stored is None:
            arrays = self.load_evidence().to_arrays(with_decisions=self.has_own_decisions)
            self._stored = serialize_evidence({}, arrays)
        return self._stored

    def _queue_columns(self, queue: list[Floats], columns: Floats) -> None:
        queue.append(columns)
        self._queued_count += columns.shape[1]
        if self._queued_count > MAX_QUEUED_COLUMNS:
            self.load_evidence()

    def _apply_queues(self, evidence: Evidence) -> None:
        # Without the control's probability, the evidence keeps no sums for the gain, which a goal lacks.
        if self._queued_decisions:
            columns = np.concatenate(self._queued_decisions, axis=1)
            columns[-1] = np.nan
            evidence.add_decisions(columns)
        if self._queued_rewards:
            columns = self._interpret_rewards(np.concatenate(self._queued_rewards, axis=1))
            columns[-1] = np.nan
            evidence.add_rewards(columns)
        self._queued_decisions, self._queued_rewards, self._queued_count = [], [], 0

    def _interpret_rewards(self, columns: Floats) -> Floats:
        """Apply the goal's type and window, which may have been others when the rewards were accepted."""
        if self.goal.type == "amount":
            return columns  # Each total builds on the previous one, so no change can be left out.
        decided_at, received_at, _, _, old_total, new_total, is_first_conversion, occurred_at = columns
        is_counted = (
            np.where(np.isnan(occurred_at), received_at, occurred_at) <= decided_at + self.goal.window
        )
        if self.goal.type == "binary":
            is_counted &= is_first_conversion > 0
            old_total[:], new_total[:] = np.nan, 1
        elif self.goal.type == "score":
            is_counted &= np.isnan(old_total)
        return columns.compress(is_counted, axis=1)
