"""Let a running banditd service learn which prompt makes GPT-2 write the most positive film reviews."""

import secrets
from pathlib import Path

import click
import numpy as np
import urllib3
from matplotlib.figure import Figure
from review_models import ReviewModels
from rich.progress import track

from banditd.client import Client

PROMPTS = {
    "plain": "This film is",
    "plot": "The plot of the film",
    "verdict": "My verdict on the film:",
    "actors": "The actors in this film are",
    "friends": "I told my friends that this film is",
    "stars": "Five stars. This film is",
}
POLICIES: dict[str, dict[str, object]] = {
    "ppo": {"type": "ppo"},
    "thompson": {"type": "thompson", "control_share": 0},  # No traffic is reserved for a proof.
    "even split": {"type": "fixed"},
}
BATCH_SIZE = 20
MOVING_AVERAGE_LENGTH = 100


def create_experiment(url: str, key: str, policy: dict[str, object]) -> str:
    """Create an experiment whose payloads are the prompts, and return its id."""
    experiment_id = f"prompts-{policy['type']}-{secrets.token_hex(3)}"
    settings = {
        "id": experiment_id,
        "variants": [{"id": name, "payload": prompt} for name, prompt in PROMPTS.items()],
        "policy": policy,
        "reward": {"type": "score"},
    }
    try:
        response = urllib3.request("POST", f"{url}/experiments", json=settings, headers={"x-api-key": key})
    except urllib3.exceptions.HTTPError as error:
        raise click.ClickException(f"banditd is unreachable at {url}: {error}") from None
    if response.status != 201:
        raise click.ClickException(response.json()["detail"])
    return experiment_id


def run_batch(client: Client, models: ReviewModels, experiment: str) -> list[float]:
    """Choose a prompt for each review of a batch, and report and return the reviews' scores."""
    decisions = [client.choose(experiment) for _ in range(BATCH_SIZE)]
    scores = models.score_texts(models.continue_prompts([decision.payload for decision in decisions]))
    client.reward_batch(
        {"experiment": experiment, "decision_id": decision.decision_id, "value": score}
        for decision, score in zip(decisions, scores, strict=True)
    )
    return scores


def plot_scores(scores_by_policy: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for name, scores in scores_by_policy.items():
        means = np.lib.stride_tricks.sliding_window_view(scores, MOVING_AVERAGE_LENGTH).mean(axis=1)
        axes.plot(range(MOVING_AVERAGE_LENGTH, len(scores) + 1), means, label=name)
    axes.set(
        title="Model-labelled sentiment of GPT-2's film reviews",
        xlabel="reviews",
        ylabel=f"positive probability, mean of the last {MOVING_AVERAGE_LENGTH}",
    )
    axes.legend()
    figure.savefig(path, dpi=100)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--url", envvar="BANDITD_URL", default="http://127.0.0.1:8000", show_envvar=True)
@click.option("--key", envvar="BANDITD_KEY", required=True, show_envvar=True, help="An admin key.")
@click.option("--batches", "batch_count", default=40, type=click.IntRange(10), help="Batches of 20 reviews.")
@click.option("--seed", default=0, help="The seed of GPT-2's sampling.")
@click.option("--plot", "plot_path", default="rewards.png", type=click.Path(dir_okay=False, path_type=Path))
def main(url: str, key: str, batch_count: int, seed: int, plot_path: Path) -> None:
    experiments = {name: create_experiment(url, key, policy) for name, policy in POLICIES.items()}
    models = ReviewModels(seed)
    scores_by_policy: dict[str, list[float]] = {name: [] for name in POLICIES}
    with Client(url, key, timeout=10) as client:
        for _ in track(range(batch_count), description="Writing reviews"):
            for name, experiment in experiments.items():
                scores_by_policy[name] += run_batch(client, models, experiment)
        for name, scores in scores_by_policy.items():
            standard_error = np.std(scores, ddof=1) / np.sqrt(len(scores))
            click.echo(f"\n{name}: mean model-labelled score {np.mean(scores):.3f} ± {standard_error:.3f}")
            for variant in client.stats(experiments[name])["variants"]:
                click.echo(f"  {PROMPTS[variant['id']]:38}{variant['count']:5} reviews  {variant['q']:.2f}")
    plot_scores(scores_by_policy, plot_path)


if __name__ == "__main__":
    main()
