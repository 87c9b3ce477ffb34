"""Run the learning code of the service against simulated worlds with known reward distributions."""

from banditd.simulation.ab_test_import import past_test
from banditd.simulation.goals import WorldGoal
from banditd.simulation.presets import PRESETS
from banditd.simulation.results import Look, Outcome, Run, Summary
from banditd.simulation.runner import play, simulate
from banditd.simulation.world import Drift, World

__all__ = [
    "PRESETS",
    "Drift",
    "Look",
    "Outcome",
    "Run",
    "Summary",
    "World",
    "WorldGoal",
    "past_test",
    "play",
    "simulate",
]
