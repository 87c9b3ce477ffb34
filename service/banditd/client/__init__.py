"""The Python client. It imports none of the service's modules apart from `banditd.errors`."""

from banditd.client.errors import ClientError, Refused, Undelivered, Unreachable
from banditd.client.models import Assignment, Decision, Event, ImportResult, Judgement, Stats

# Each client imports its HTTP library, which is most of the import time. A program needs only one of them.
lazy from banditd.client.async_client import AsyncClient
lazy from banditd.client.sync_client import Client

__all__ = [
    "Assignment",
    "AsyncClient",
    "Client",
    "ClientError",
    "Decision",
    "Event",
    "ImportResult",
    "Judgement",
    "Refused",
    "Stats",
    "Undelivered",
    "Unreachable",
]
