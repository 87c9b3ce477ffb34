"""Segment's HTTP tracking API, so that its libraries can send their events to banditd."""

from banditd.integrations.segment.route import router

__all__ = ["router"]
