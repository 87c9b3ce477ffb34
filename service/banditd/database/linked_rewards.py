"""Redirect the rewards of linked ids to the decision that they count for. See `domain.links`."""

from collections.abc import Iterable, MutableMapping, Sequence

from banditd.database.backends.base import Database
from banditd.database.linked_decisions import find_person_accounts
from banditd.domain.deltas import CrossDeviceConversion, ResultDelta
from banditd.domain.links import find_cross_device_conversion, select_account
from banditd.domain.orders import OrderEvent
from banditd.domain.reward_batch import RewardEvent
from banditd.runtime.clock import get_time

type CrossDeviceConversions = dict[tuple[int, str, str], CrossDeviceConversion]
"""By (experiment key, decision id, goal)."""


async def redirect_rewards(
    database: Database, events: Sequence[RewardEvent]
) -> tuple[list[RewardEvent], CrossDeviceConversions]:
    """Return the events with their persons' decision ids, and the cross-device conversions among them."""
    candidates = [candidate for event in events if not isinstance(event, OrderEvent) for candidate in event]
    conversions: CrossDeviceConversions = {}
    now = get_time()
    for index, (accounts, id_count) in (await find_person_accounts(database, candidates)).items():
        account = select_account(candidate := candidates[index], accounts, now)
        candidates[index] = candidate._replace(decision_id=account.decision_id)
        if conversion := find_cross_device_conversion(candidate, account, accounts, id_count):
            conversions[candidate.experiment_key, account.decision_id, candidate.goal] = conversion
    remaining = iter(candidates)
    redirected = [
        event if isinstance(event, OrderEvent) else [next(remaining) for _ in event] for event in events
    ]
    return redirected, conversions


def add_conversions_to_deltas(
    conversions: CrossDeviceConversions,
    rewarded_accounts: Iterable[tuple[int, str, str]],
    deltas: MutableMapping[int, ResultDelta],
) -> None:
    """Add the conversions that have counted, which are those of the accounts that got an entry."""
    for account_key in conversions.keys() & rewarded_accounts:
        deltas[account_key[0]].setdefault("cross_device", []).append(conversions[account_key])
