"""Match payments with the units that other events name, in whichever order the two arrive.

A renewal must reach experiments that did not exist at the checkout, so the unit's id is needed. It is stored
encrypted, with a key that is derived from the provider's reference, of which only a hash is stored. The id
can therefore be read only while an event with that reference is being handled.
"""

import hmac
from base64 import urlsafe_b64encode
from collections.abc import Awaitable, Callable, Sequence

from cryptography.fernet import Fernet
from sqlalchemy import Connection

from banditd.database import payment_links
from banditd.database.backends.base import Database
from banditd.database.properties import find_property
from banditd.database.revisions import UNIT_HASH_KEY_PROPERTY
from banditd.domain.links import compute_unit_digest
from banditd.domain.payments import UnattributedPayment, UnitLink
from banditd.domain.requests import UnitReward
from banditd.domain.reward_rules import DUPLICATE_EVENT_ID, RewardOutcome
from banditd.runtime.clock import get_time
from banditd.time_units import DAY_SECONDS

PAYMENT_TTL_SECONDS = 60 * DAY_SECONDS
"""How long a payment waits for its unit, and a checkout for its payment."""
SUBSCRIPTION_TTL_SECONDS = 1_200 * DAY_SECONDS
"""How long a subscription is remembered after its last invoice.

It exceeds a billing period of three years.
"""

_LINK_NAME = ""
"""The name of a reference's link. Its waiting payments are named by the hashes of their event ids."""

type RecordPurchase = Callable[[UnitReward], Awaitable[RewardOutcome]]


class PaymentLinkService:
    """Each method stores its record before it reads others, so one of two concurrent events sees both."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def link_unit(self, link: UnitLink, record_purchase: RecordPurchase) -> list[RewardOutcome]:
        """Store a link, and return the outcomes of the payments that were waiting for it."""
        await self._database.write(lambda connection: _save_link(connection, link))
        return await self._record_waiting_payments(link.reference, record_purchase)

    async def add_payment(
        self, payment: UnattributedPayment, record_purchase: RecordPurchase
    ) -> list[RewardOutcome]:
        """Record a payment if its unit is known. Otherwise keep it, and return no outcome."""

        def save_unless_counted(connection: Connection) -> bool:
            if payment.reference == payment.event_id and payment_links.is_event_counted(
                connection, payment.event_id
            ):
                _delete_single_payment(connection, payment.reference)
                return False
            _save_record(connection, payment, _hash_reference(payment.event_id), None, PAYMENT_TTL_SECONDS)
            return True

        if not await self._database.write(save_unless_counted):
            return [DUPLICATE_EVENT_ID]
        return await self._record_waiting_payments(payment.reference, record_purchase)

    async def erase_unit(self, unit_id: str | int, linked_digests: Sequence[str]) -> None:
        def delete_records(connection: Connection) -> None:
            for digest in {_hash_unit(connection, unit_id), *linked_digests}:
                payment_links.delete_unit_records(connection, digest)

        await self._database.write(delete_records)

    async def delete_expired_records(self) -> None:
        await self._database.write(
            lambda connection: payment_links.delete_expired_records(connection, get_time()),
            timeout_seconds=30,
        )

    async def _record_waiting_payments(
        self, reference: str, record_purchase: RecordPurchase
    ) -> list[RewardOutcome]:
        digest, cipher = _hash_reference(reference), _create_cipher(reference)
        records = await self._database.read(lambda connection: payment_links.get_records(connection, digest))
        if _LINK_NAME not in records or len(records) == 1:
            return []
        link = UnitLink.model_validate_json(cipher.decrypt(records.pop(_LINK_NAME)))
        payments = [
            UnattributedPayment.model_validate_json(cipher.decrypt(text)) for text in records.values()
        ]
        outcomes = [
            await record_purchase(payment.attribute_to_unit(link.unit_id, link.checkout_at))
            for payment in payments
        ]

        def release_records(connection: Connection) -> None:
            if link.is_subscription:
                payment_links.delete_records(connection, digest, list(records))
                payment_links.extend_record(
                    connection, digest, _LINK_NAME, get_time() + SUBSCRIPTION_TTL_SECONDS
                )
            else:
                _delete_single_payment(connection, reference)

        await self._database.write(release_records)
        return outcomes


def _save_link(connection: Connection, link: UnitLink) -> None:
    if not link.is_subscription and payment_links.is_event_counted(connection, link.reference):
        _delete_single_payment(connection, link.reference)
    else:
        ttl_seconds = SUBSCRIPTION_TTL_SECONDS if link.is_subscription else PAYMENT_TTL_SECONDS
        _save_record(connection, link, _LINK_NAME, _hash_unit(connection, link.unit_id), ttl_seconds)


def _delete_single_payment(connection: Connection, reference: str) -> None:
    """Delete a counted payment's records.

    Its reference is stored as an order's id, and would decrypt them.
    """
    digest = _hash_reference(reference)
    payment_links.delete_records(connection, digest, [_LINK_NAME, digest])


def _save_record(
    connection: Connection,
    record: UnitLink | UnattributedPayment,
    name: str,
    unit_digest: str | None,
    ttl_seconds: float,
) -> None:
    ciphertext = _create_cipher(record.reference).encrypt(record.model_dump_json().encode()).decode()
    digest = _hash_reference(record.reference)
    payment_links.save_record(connection, digest, name, ciphertext, unit_digest, get_time() + ttl_seconds)


def _hash_reference(reference: str) -> str:
    return hmac.digest(reference.encode(), b"payment link lookup", "sha256").hex()[:32]


def _create_cipher(reference: str) -> Fernet:
    return Fernet(urlsafe_b64encode(hmac.digest(reference.encode(), b"payment link encryption", "sha256")))


def _hash_unit(connection: Connection, unit_id: str | int) -> str:
    """Return the keyed hash by which erasure finds a unit's links."""
    return compute_unit_digest(find_property(connection, UNIT_HASH_KEY_PROPERTY) or "", unit_id)
