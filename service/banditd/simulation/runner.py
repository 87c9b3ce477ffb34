"""Run seeded simulations of policies against worlds, in parallel when the workload is large enough."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from joblib import Parallel, cpu_count, delayed
from numpy.typing import NDArray

from banditd.learning.analysis.report import Interval, Report
from banditd.learning.policies import Policy
from banditd.learning.totals import Floats, Integers
from banditd.simulation.agents import BaselineAgent, PolicyAgent
from banditd.simulation.policy_spec import PolicySpec, format_policy, resolve_policy
from banditd.simulation.results import Look, Outcome, Run, Suspension
from banditd.simulation.traffic import TrafficGenerator
from banditd.simulation.world import World

MAX_RESULT_CELLS = 100_000_000
"""The limit on policies × runs × steps × variants. A cell takes 16 bytes, and more while it is summarized."""
MIN_PARALLEL_SECONDS = 1.5
"""The remaining run time below which starting worker processes costs more than it saves."""
TIE_RELATIVE_TOLERANCE = 1e-12
"""Expected rewards that differ by at most this fraction are treated as equal."""


def simulate(
    world: World | Sequence[World],
    policies: Sequence[PolicySpec],
    runs: int = 100,
    *,
    seed: int = 0,
    looks: int = 0,
    jobs: int | None = None,
    on_run: Callable[[], object] = lambda: None,
) -> list[Outcome]:
    """Simulate each policy `runs` times, and return one `Outcome` per policy.

    If `world` is a sequence, the runs cycle through it. `looks` is the number of evenly spaced times at
    which each run's verdict is read. `jobs` is the number of processes, by default one per core for a long
    simulation. The result depends on `seed` and never on `jobs`. `on_run` is called each time all policies
    have completed a run.
    """
    worlds = [world] if isinstance(world, World) else list(world)
    resolved_policies = [resolve_policy(policy, worlds[0]) for policy in policies]
    if runs < 1:
        raise ValueError(f"runs must be at least 1, not {runs}")
    if not resolved_policies:
        raise ValueError("policies must contain at least one policy")
    cell_count = len(resolved_policies) * runs * max(world.steps * len(world.rates) for world in worlds)
    if cell_count > MAX_RESULT_CELLS:
        raise ValueError(
            f"policies × runs × steps × variants must be at most {MAX_RESULT_CELLS:,}, not {cell_count:,}: "
            "use fewer runs or steps"
        )
    tasks = [
        partial(_play_policies, worlds[run_index % len(worlds)], resolved_policies, (seed, run_index), looks)
        for run_index in range(runs)
    ]
    task_results: list[list[Run]] = []
    for policy_runs in _execute_tasks(tasks, jobs):
        task_results.append(policy_runs)
        on_run()
    return [
        Outcome(format_policy(policy), [policy_runs[policy_index] for policy_runs in task_results])
        for policy_index, policy in enumerate(resolved_policies)
    ]


def _execute_tasks(tasks: Sequence[Callable[[], list[Run]]], jobs: int | None) -> Iterator[list[Run]]:
    """Yield the results of `tasks` in order, using `jobs` processes.

    If `jobs` is None, tasks run in this process until the estimated remaining time exceeds
    `MIN_PARALLEL_SECONDS`. The remaining tasks then run on all cores.
    """
    started_at = time.monotonic()
    completed_count = 0
    while jobs is None and completed_count < len(tasks):
        yield tasks[completed_count]()
        completed_count += 1
        elapsed_seconds = time.monotonic() - started_at
        remaining_seconds = elapsed_seconds / completed_count * (len(tasks) - completed_count)
        # An estimate from a very short measurement is unreliable.
        if elapsed_seconds > MIN_PARALLEL_SECONDS / 10 and remaining_seconds > MIN_PARALLEL_SECONDS:
            jobs = cpu_count()
    remaining_tasks = tasks[completed_count:]
    if jobs and remaining_tasks:
        parallel = Parallel(min(jobs, len(remaining_tasks)), return_as="generator")
        yield from parallel(delayed(task)() for task in remaining_tasks)


def _play_policies(world: World, policies: list[Policy | str], seed: Sequence[int], looks: int) -> list[Run]:
    return [play(world, policy, seed, looks) for policy in policies]


def play(world: World, policy: PolicySpec, seed: int | Sequence[int] = 0, looks: int = 0) -> Run:
    """Simulate one run, reading its verdict at `looks` evenly spaced times.

    Runs with the same `seed` use the same random streams for their traffic, whatever the policy.
    """
    traffic_rng, baseline_rng, *goal_rngs = np.random.default_rng(seed).spawn(2 + len(world.goals))
    traffic = TrafficGenerator(world, traffic_rng)
    goal_traffic = dict(
        zip(
            world.goal_worlds,
            map(TrafficGenerator, world.goal_worlds.values(), goal_rngs, strict=True),
            strict=True,
        )
    )
    policy = resolve_policy(policy, world)
    agent = (
        BaselineAgent(world, policy, baseline_rng) if isinstance(policy, str) else PolicyAgent(world, policy)
    )
    look_steps = set(np.ceil(np.linspace(0, world.steps, min(looks, world.steps) + 1)[1:]) - 1)
    decision_counts: Integers = np.zeros(world.effective_rates.shape, dtype=np.int64)
    q_values = np.zeros((world.steps, len(world.rates)))
    rewards = np.zeros(world.steps)
    epsilons = np.zeros(world.steps)
    look_results = []
    for step in range(world.steps):
        weights = agent.compute_weights(step)
        epsilons[step] = agent.compute_epsilon(step)
        events = traffic.generate_step(step, weights)
        decision_counts[step, :, : weights.shape[1]] = events.decision_counts
        rewards[step] = events.total_reward
        step_q_values = agent.record_step(step, weights, events)
        q_values[step, : len(step_q_values)] = step_q_values
        if not isinstance(agent, PolicyAgent):
            continue
        for goal, generator in goal_traffic.items():
            goal_events = generator.generate_rewards(step, events.decision_counts)
            agent.record_goal_rewards(goal, goal_events.received_rewards)
        if step in look_steps:
            look_results.append(_evaluate_report(world, step, agent.build_report(step), decision_counts))

    is_best = world.expected_regrets <= TIE_RELATIVE_TOLERANCE * np.abs(world.expected_rewards)
    return Run(
        decisions=decision_counts.sum(axis=1),
        rewards=rewards,
        regrets=(decision_counts * world.expected_regrets).sum(axis=(1, 2)),
        on_best=(decision_counts * is_best).sum(axis=(1, 2)),
        q=q_values,
        epsilon=epsilons,
        settled_wrong=_has_settled_wrong(decision_counts, is_best[-1]),
        looks=tuple(look_results),
        suspensions=tuple(
            Suspension(
                world.ids[variant],
                day=world.days * step / world.steps,
                exposures=int(decision_counts[:step, :, variant].sum()),
                visitors=int(decision_counts[:step].sum()),
                wrong=not world.is_harmful[variant],
            )
            for variant, step in (agent.suspension_steps.items() if isinstance(agent, PolicyAgent) else ())
        ),
    )


def _has_settled_wrong(decision_counts: Integers, is_best: NDArray[np.bool_]) -> bool:
    """Return whether most visitors in the last tenth of the steps were in wrongly converged segments.

    A segment has converged wrongly if a suboptimal variant has over two thirds of its decisions.
    `decision_counts` is indexed by [step, segment, variant], and `is_best` by [segment, variant].
    """
    final_counts = decision_counts[-math.ceil(len(decision_counts) / 10) :].sum(axis=0)
    is_dominant = 3 * final_counts > 2 * final_counts.sum(axis=1, keepdims=True)
    affected_visitors = final_counts.sum(axis=1) @ (is_dominant & ~is_best).any(axis=1)
    return bool(2 * affected_visitors > final_counts.sum())


def _evaluate_report(world: World, step: int, report: Report, decision_counts: Integers) -> Look:
    """Compare the verdict and the intervals of `report` with the true values of `world` at `step`."""
    verdict, arrivals = report.verdict, world.arrivals[: step + 1]
    values = world.pooled_values[: step + 1, : len(report.variants)]
    utilities = values[-1] if world.direction == "maximize" else -values[-1]
    utilities = np.where(world.is_harmful[: len(utilities)], -np.inf, utilities)
    # The appended -inf is the second best while only the control is active.
    second_best, best = np.sort(np.append(utilities, -np.inf))[-2:]
    if verdict.winner is not None:
        winner_utility = utilities[world.ids.index(verdict.winner)]
        is_wrong = winner_utility <= second_best + TIE_RELATIVE_TOLERANCE * abs(best)
    else:
        is_wrong = verdict.state == "equivalent" and best - second_best > verdict.margin * abs(best)
    if verdict.action == "ship":
        is_wrong |= utilities[world.ids.index(verdict.variant)] <= utilities[
            0
        ] + TIE_RELATIVE_TOLERANCE * abs(best)
    elif verdict.action == "keep_control":
        is_wrong |= best - utilities[0] > verdict.margin * abs(utilities[0])
    true_means, true_lifts = _compute_true_values(world, step, len(report.variants))
    goal_intervals: list[Interval | None] = []
    goal_values: list[float] = []
    for goal, goal_world in world.goal_worlds.items():
        rows = report.goals[goal].values()
        goal_intervals += [row.interval for row in rows] + [row.lift_interval for row in rows]
        goal_values += np.concatenate(_compute_true_values(goal_world, step, len(rows))).tolist()
    return Look(
        visitors=int(arrivals.sum()),
        day=world.days * (step + 1) / world.steps,
        state=verdict.state,
        winner=verdict.winner,
        wrong=bool(is_wrong),
        estimates_covered=_compute_coverage([variant.interval for variant in report.variants], true_means),
        lifts_covered=_compute_coverage([variant.lift_interval for variant in report.variants], true_lifts),
        lifts=tuple(variant.lift for variant in report.variants),
        lift_likelihood=report.lift_likelihood,
        factors=report.factors,
        gain=report.gain,
        gain_interval=report.gain_interval,
        true_gain=_compute_true_gain(world, step, decision_counts),
        action=verdict.action,
        variant=verdict.variant,
        days_remaining=verdict.days_remaining,
        goals_covered=_compute_coverage(goal_intervals, np.array(goal_values)),
    )


def _compute_true_values(world: World, step: int, variant_count: int) -> tuple[Floats, Floats]:
    """Return each variant's mean over the visitors up to the end of `step`, and its lift."""
    values = world.pooled_values[: step + 1, :variant_count]
    means = np.average(values, axis=0, weights=world.arrivals[: step + 1])
    return means, (means - means[0]) / (abs(means[0]) or math.nan)


def _compute_true_gain(world: World, step: int, decision_counts: Integers) -> float:
    """Return `Look.true_gain` at the end of `step`. `decision_counts` is by [step, segment, variant]."""
    window_steps = world.window / (world.get_step_time(1) - world.get_step_time(0))
    closed = slice(max(math.floor(step + 1.5 - window_steps), 0))
    differences = world.expected_rewards[closed] - world.expected_rewards[closed, :, :1]
    return float((decision_counts[closed] * differences).sum()) * (1 if world.direction == "maximize" else -1)


def _compute_coverage(intervals: list[Interval | None], true_values: Floats) -> float:
    """Return the share of `intervals` that contain their true value, ignoring None. NaN if all are None."""
    is_covered = [
        interval[0] <= true_value <= interval[1]
        for interval, true_value in zip(intervals, true_values.tolist(), strict=True)
        if interval
    ]
    return sum(is_covered) / len(is_covered) if is_covered else math.nan
