"""Resolve a unit's choice in a holdout first, and then its choices in the experiments that name that one."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from banditd.domain.assignment import CONTROL_INDEX
from banditd.domain.eligibility import UNKNOWN_HOLDOUT
from banditd.engine.catalog.catalog import Catalog
from banditd.engine.decisions.choice import Choice
from banditd.runtime.timeouts import StallTolerantTimer

_MEMBER_REASONS = frozenset({"assigned", "sticky", "retired", "suspended", "holdout"})
"""With any other reason, the control is what a unit gets for not being in the holdout experiment."""


class HoldoutResolver:
    def __init__(
        self,
        catalog: Catalog,
        resolve_choices: Callable[[list[Choice]], Awaitable[None]],
        timeout_seconds: float,
    ) -> None:
        """`timeout_seconds` bounds all of a request's calls to `resolve_choices` together."""
        self._catalog = catalog
        self._resolve_choices = resolve_choices
        self._timeout_seconds = timeout_seconds
        self._timers: set[StallTolerantTimer] = set()

    async def resolve_in_order(self, choices: Sequence[Choice]) -> None:
        """Resolve as many of one request's unresolved choices as the stores allow within the timeout."""
        pending = self._add_holdout_choices(choices)
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                timer = StallTolerantTimer(self._timeout_seconds, lambda: timeout.reschedule(0))
                self._timers.add(timer)
                try:
                    await self._resolve_by_level(pending)
                finally:
                    timer.cancel()
                    self._timers.remove(timer)
        for choice in pending:
            if choice not in choices:  # A decision that is committed after this is retracted.
                choice.set_result(CONTROL_INDEX, "degraded")

    def reset_timeouts(self) -> None:
        for timer in self._timers:
            timer.reset()

    def _add_holdout_choices(self, choices: Sequence[Choice]) -> list[Choice]:
        """Return `choices`, followed by one choice for each further holdout that they depend on."""
        all_choices = list(choices)
        choices_by_id = {choice.experiment.id: choice for choice in choices}
        for choice in all_choices:  # The list grows, since a holdout can have a holdout.
            holdout_id = choice.experiment.definition.holdout or ""
            if choice.exclusion is not UNKNOWN_HOLDOUT or holdout_id not in self._catalog.experiments:
                continue
            if holdout_id not in choices_by_id:
                holdout = Choice(self._catalog.experiments[holdout_id], choice.visit, choice.connection)
                holdout.update_eligibility()
                # A pause stops enrolment. Releasing the held-out units too would spoil the comparison.
                if not (holdout.exclusion and holdout.exclusion.reason == "paused"):
                    holdout.resolve_if_excluded()
                all_choices.append(holdout)
                choices_by_id[holdout_id] = holdout
            choice.holdout = choices_by_id[holdout_id]
        return all_choices

    async def _resolve_by_level(self, choices: list[Choice]) -> None:
        ready = [choice for choice in choices if choice.exclusion is not UNKNOWN_HOLDOUT]
        while ready:
            if unresolved := [choice for choice in ready if not choice.is_resolved]:
                await self._resolve_choices(unresolved)
            resolved = {choice for choice in ready if choice.is_resolved and choice.reason != "degraded"}
            ready = []
            for choice in choices:
                if choice.holdout and choice.holdout in resolved:
                    choice.is_held_out = _is_held_out(choice.holdout)
                    choice.update_eligibility()
                    choice.resolve_if_excluded()
                    ready.append(choice)


def _is_held_out(holdout: Choice) -> bool:
    if holdout.reason == "excluded" and holdout.exclusion is None:
        # The request records nothing, so it gets the status that enrolment would give.
        return holdout.draw_variant()[0] == CONTROL_INDEX
    return holdout.variant_index == CONTROL_INDEX and holdout.reason in _MEMBER_REASONS
