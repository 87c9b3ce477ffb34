"""The interface of the Postgres and SQLite backends. All other SQL is written once, for a `Connection`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from sqlalchemy import Connection, Table

from banditd.database.backends.latency import Latency
from banditd.errors import UnavailableError
from banditd.runtime.circuit_breaker import CircuitBreaker

type Operation[Result] = Callable[[Connection], Result]
type InputRows = Sequence[tuple[Any, ...]]
type ResultRows = Sequence[Sequence[Any]]

CALL_TIMEOUT_SECONDS = 2.0
"""The time after which a call counts as failed. Requests have shorter timeouts of their own."""


class WriteConflictError(Exception):
    """A concurrent transaction wrote the same key first. Nothing was written, so read again and retry."""


class CommitInDoubtError(UnavailableError):
    """A statement was sent and got no response. It may have committed, and may yet commit."""


class DecisionRow(NamedTuple):
    experiment_key: int
    id: str
    variant_index: int
    segment: int
    probability: float
    control_probability: float | None = None
    exclusion_key: int | None = None
    unit_id: str | None = None


NO_CANDIDATE = -1
"""The `variant_index` of a `DecisionRow` that only looks a decision up."""


class ClaimResult(NamedTuple):
    """`assigned` means that the claim is the decision's only one, and `claimed` that it has others."""

    id: str
    status: Literal["assigned", "claimed", "settled", "absent"]
    variant_index: int
    probability: float


class KeyQuery(NamedTuple):
    """A query for many keys at once.

    `sql` joins the keys as `{requested}`: a table with `key_columns`, and `position` counting from 0.
    """

    key_columns: tuple[tuple[str, type], ...]
    sql: str
    postgres_sql: str | None = None
    """Replaces `sql` on Postgres."""


class Database(ABC):
    """Every method raises `UnavailableError` when the database cannot serve it."""

    max_concurrent_writes: int
    """The number of batches that are worth committing concurrently, unless the database is distant."""
    description: str
    """The location of the database, without its password."""

    def __init__(self) -> None:
        self.breaker = CircuitBreaker("ledger", self.probe)
        self.commit_callbacks: list[Callable[[], None]] = []
        """Invoked after each SQLite commit. They reset batch timeouts, so that time in the worker's own
        write queue does not count as database latency."""
        self.write_block_reason: str | None = None
        """While this is set, every write fails with it."""
        self.is_read_only = False
        """True while the database serves reads and refuses writes, as a standby does."""
        self.latency = Latency()

    def raise_if_writes_blocked(self) -> None:
        if self.write_block_reason:
            raise UnavailableError(self.write_block_reason)

    @abstractmethod
    async def probe(self) -> None:
        """Check that the database responds, bypassing the circuit breaker.

        Raises `ConfigurationError` if it rejects the connection settings.
        """

    async def warm_up(self) -> None:  # noqa: B027
        """Open a worker's connections, so that its first requests do not spend their timeout on that."""

    async def monitor_connections(self) -> None:  # noqa: B027
        """Update `latency` and `is_read_only`, and keep the connections that they call for."""

    @abstractmethod
    async def read[Result](
        self,
        operation: Operation[Result],
        *,
        snapshot: bool = False,
        timeout_seconds: float = CALL_TIMEOUT_SECONDS,
    ) -> Result:
        """Run read-only queries. With `snapshot`, they all see the same committed state."""

    @abstractmethod
    async def write[Result](
        self, operation: Operation[Result], *, timeout_seconds: float = CALL_TIMEOUT_SECONDS
    ) -> Result:
        """Run `operation` in one transaction."""

    @abstractmethod
    def run_cpu_bound[Result](self, function: Callable[[], Result]) -> Result:
        """From inside a `read` or `write` operation, run a long computation off the event loop."""

    @abstractmethod
    async def fetch_by_keys(self, query: KeyQuery, keys: InputRows) -> ResultRows: ...

    @abstractmethod
    async def write_by_keys(self, query: KeyQuery, keys: InputRows) -> ResultRows:
        """Like `fetch_by_keys`, for one statement that writes."""

    @abstractmethod
    async def insert_rows(self, rows_by_table: Mapping[Table, InputRows]) -> None:
        """Insert complete rows atomically. Raises `WriteConflictError` if a key already exists."""

    @abstractmethod
    async def insert_decisions(
        self, decisions: Sequence[DecisionRow], now: float, claim: str | None = None
    ) -> set[str]:
        """Insert the decisions that do not exist yet, with their deltas, and return the inserted ids.

        A row whose `exclusion_key` another decision has is skipped too.
        """

    @abstractmethod
    async def claim_decisions(
        self,
        decisions: Sequence[DecisionRow],
        now: float,
        claim: str,
        own_watermark: str,
        unit_digests: Mapping[str, str],
    ) -> list[ClaimResult]:
        """Add `claim` to the stored decisions, and return them. One without a result must be tried again.

        Postgres also inserts the missing candidates, so that a batch needs only this one round trip. It skips
        the decision ids in `unit_digests` whose digest is linked. SQLite is never distant, and is given none.
        """

    @abstractmethod
    async def end_abandoned_transactions(self) -> None:
        """Release the locks of workers that froze in the middle of a transaction."""

    @abstractmethod
    async def close(self) -> None: ...
