"""The shop's orders, and the outbox that reports them to banditd."""

import logging
import sqlite3
import threading
from contextlib import closing
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Self

from banditd.client import Client, ClientError, Event

BATCH_SIZE = 500
RETRY_INTERVAL_SECONDS = 1
SCHEMA = """
    CREATE TABLE IF NOT EXISTS orders (id TEXT PRIMARY KEY, total TEXT, unit_id TEXT, placed_at TEXT);
    CREATE TABLE IF NOT EXISTS outbox (order_id TEXT PRIMARY KEY REFERENCES orders);
"""

logger = logging.getLogger("shop")


class OrderStore:
    """A context manager that reports the stored orders on a background thread.

    An order leaves the outbox only when banditd has acknowledged it, so no outage or restart loses one.
    banditd counts a repeated `event_id` once, so several processes can share the outbox.
    """

    def __init__(self, database_path: Path, bandit: Client) -> None:
        self._database_path = database_path
        self._bandit = bandit
        self._has_new_orders = threading.Event()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._report_until_stopped)

    def __enter__(self) -> Self:
        with self._connect() as database:
            database.executescript(SCHEMA)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_stopping = True
        self._has_new_orders.set()
        self._thread.join()

    def add_order(self, order_id: str, total: Decimal, unit_id: str | None) -> Decimal:
        """Store an order and its outbox row in one transaction, unless it exists. Return the stored total."""
        row = order_id, str(total), unit_id or None, datetime.now(UTC).isoformat()
        with self._connect() as database, database:
            if database.execute("INSERT OR IGNORE INTO orders VALUES (?, ?, ?, ?)", row).rowcount:
                database.execute("INSERT INTO outbox VALUES (?)", [order_id])
            [stored_total] = database.execute("SELECT total FROM orders WHERE id = ?", [order_id]).fetchone()
        self._has_new_orders.set()
        return Decimal(stored_total)

    def _connect(self) -> closing[sqlite3.Connection]:
        return closing(sqlite3.connect(self._database_path))

    def _report_until_stopped(self) -> None:
        while not self._is_stopping:
            self._has_new_orders.wait(RETRY_INTERVAL_SECONDS)
            self._has_new_orders.clear()
            try:
                self._report_batch()
            except (ClientError, sqlite3.Error) as error:
                logger.warning("orders stay in the outbox: %s", error)

    def _report_batch(self) -> None:
        query = "SELECT id, total, unit_id, placed_at FROM outbox JOIN orders ON id = order_id LIMIT ?"
        with self._connect() as database, database:
            rows = database.execute(query, [BATCH_SIZE]).fetchall()
            # With `occurred_at`, a late report still falls within the reward window. The client logs an event
            # that is rejected, and a retry could not fix it.
            self._bandit.reward_batch(
                Event(
                    unit_id=unit_id,
                    value=Decimal(total),
                    currency="EUR",
                    event_id=order_id,
                    occurred_at=placed_at,
                )
                for order_id, total, unit_id, placed_at in rows
            )
            database.executemany("DELETE FROM outbox WHERE order_id = ?", [row[:1] for row in rows])
