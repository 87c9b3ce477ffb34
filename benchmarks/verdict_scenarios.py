"""Scenarios for `benchmarks.verdicts` that the simulator's worlds cannot express.

Each function plays one run, and returns its verdicts by the time of the look.
"""

import math

import numpy as np

from banditd import Bandit
from banditd.cli import demo_traffic
from banditd.learning.design import Design, Lifespan, Objective, Segments
from banditd.learning.learner import Learner
from banditd.learning.policies import Thompson
from banditd.simulation.world import START_TIMESTAMP
from banditd.time_units import DAY_SECONDS


def play_refunds(rng):
    """Play a revenue A/A test in which 30% of orders are refunded: A's after an hour, B's after five days."""
    variants = (Lifespan("A", START_TIMESTAMP), Lifespan("B", START_TIMESTAMP))
    learner = Learner(Design(variants, Objective(type="amount"), Segments(), START_TIMESTAMP), Thompson())
    refund_delays = np.array([3_600, 5 * DAY_SECONDS])
    refunds, verdicts = np.empty((4, 0)), {}
    for day in np.arange(0.5, 28.5, 0.5).tolist():
        now = START_TIMESTAMP + day * DAY_SECONDS
        decided_at = now - DAY_SECONDS / 4
        weights = learner.compute_weights(now - DAY_SECONDS / 2)[0]
        counts = rng.multinomial(3_000, weights)
        learner.add_decisions(decided_at, [0, 1], 0, weights, counts, weights[0])
        variant = np.repeat([0, 1], rng.binomial(counts, 0.03))
        value = rng.lognormal(3.3, 0.8, len(variant))
        learner.add_rewards(decided_at, decided_at, variant, 0, math.nan, value, True)
        orders = np.array(
            [np.full(len(value), decided_at), decided_at + refund_delays[variant], variant, value]
        )
        refunds = np.hstack((refunds, orders[:, rng.random(len(value)) < 0.3]))
        due, refunds = refunds[:, refunds[1] <= now], refunds[:, refunds[1] > now]
        learner.add_rewards(*due[:3], 0, due[3], 0, False)
        if day.is_integer():
            verdicts[day] = learner.build_report(now).verdict
    return verdicts


def play_unequal_trials(rng, policy):
    """Play 60 days with a 30-day window. A converts 3% after exactly 7 days, and B 3.6% after exactly 14."""
    bandit, verdicts = Bandit(["A", "B"], policy, {"window": 30 * DAY_SECONDS}), {}
    for day in range(60):
        now = START_TIMESTAMP + day * DAY_SECONDS
        counts = rng.multinomial(3_000, list(bandit.weights(now).values())).tolist()
        bandit.record_decisions(dict(zip("AB", counts, strict=True)), now)
        for name, count, rate, delay_days in zip("AB", counts, (0.03, 0.036), (7, 14), strict=True):
            bandit.record_rewards(name, [1] * rng.binomial(count, rate), now, now + delay_days * DAY_SECONDS)
        verdicts[day + 1] = bandit.report(now + DAY_SECONDS - 1).verdict
    return verdicts


def play_rare_large_orders(rng, policy, hours=168):
    """Play `hours` of 1,000 visitors each, with a look after each hour.

    A sells a plan worth 10 to 5% of visitors. B is better: it sells that to 3%, and one worth 1,000 to 0.1%.
    """
    bandit, verdicts = Bandit(["A", "B"], policy, {"type": "amount", "window": 60}), {}
    for hour in range(hours):
        now = 3_600.0 * hour
        a_count, b_count = rng.multinomial(1_000, list(bandit.weights(now).values())).tolist()
        bandit.record_decisions({"A": a_count, "B": b_count}, now)
        bandit.record_rewards("A", [10] * rng.binomial(a_count, 0.05), at=now)
        orders = [10] * rng.binomial(b_count, 0.03) + [1_000] * rng.binomial(b_count, 0.001)
        bandit.record_rewards("B", orders, at=now)
        verdicts[hour + 1] = bandit.report(now + 3_600).verdict
    return verdicts


def play_demo(rng):
    """Play the first minute of `banditd demo` at 50 shoppers a second, with a look after each second."""
    rates, verdicts = demo_traffic.CONVERSION_RATES, {}
    bandit = Bandit(list(rates), reward={"window": demo_traffic.REWARD_WINDOW_SECONDS})
    for second in range(60):
        now = START_TIMESTAMP + second + 0.5
        counts = rng.multinomial(50, list(bandit.weights(now - 0.5).values())).tolist()
        bandit.record_decisions(dict(zip(rates, counts, strict=True)), now)
        for (name, rate), count in zip(rates.items(), counts, strict=True):
            delays = rng.uniform(0, demo_traffic.MAX_PURCHASE_DELAY_SECONDS, rng.binomial(count, rate))
            bandit.record_rewards(name, [1] * len(delays), now, now + delays)
        verdicts[second + 1] = bandit.report(now + 0.5).verdict
    return verdicts


def play_rankings(rng, strengths):
    """Play 28 days of 100 comparisons each, of pairs drawn by the weights, with Bradley–Terry `strengths`."""
    ids = list("ABCD"[: len(strengths)])
    bandit, verdicts = Bandit(ids, reward={"type": "preference"}), {}
    for day in range(28):
        now = START_TIMESTAMP + day * DAY_SECONDS
        # Sorting by log weight plus Gumbel noise samples without replacement.
        keys = np.log(list(bandit.weights(now).values())) + rng.gumbel(size=(100, len(ids)))
        pairs = np.argsort(-keys)[:, :2]
        order = np.argsort(-(np.take(strengths, pairs) + rng.gumbel(size=pairs.shape)))
        bandit.record_rankings(np.take(ids, np.take_along_axis(pairs, order, axis=1)).tolist(), now)
        verdicts[day + 1] = bandit.report(now + DAY_SECONDS).verdict
    return verdicts
