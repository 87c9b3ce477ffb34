from decimal import Decimal

from banditd.client import Client
from tests.support.service import ADMIN_KEY


def test_client_sends_any_context_and_reads_explanations_groups_and_programmes(embedded, api):
    holdout = api.create_experiment(policy={"type": "fixed", "weights": [0, 1]})
    audience = {"total": {"gte": 50}, "tags": ["sale"]}
    experiment = api.create_experiment(audience=audience, holdout=holdout, exclusion_group=holdout)
    context = {"total": Decimal("59.90"), "tags": ["new", "SALE"]}

    with Client(embedded.url, ADMIN_KEY, timeout=10) as client:
        assert client.choose(experiment, "ann").reason == "ineligible"
        assert client.explain(experiment, "ann", context=context)["reason"] == "assigned"
        assert client.choose_many([experiment], "ann", context=context)[experiment].reason == "assigned"
        assert {group["name"]: group["free_share"] for group in client.exclusion_groups()}[holdout] == 0
        assert client.programme(holdout)["participant_count"] == 1
