"""`POST /units/link`: one person keeps one variant, and counts an order once, under any of their ids."""

import secrets
import time
from datetime import UTC, datetime, timedelta

import pytest

from banditd import limits
from banditd.client import Client
from tests.support.audit import select_rows
from tests.support.cli_runner import invoke_cli

FIXED = {"type": "fixed"}


def generate_ids(count):
    return [f"id-{secrets.token_hex(6)}" for _ in range(count)]


def link(api, unit_id, alias, **fields):
    """Return the status of the link, or else the HTTP status."""
    response = api.post("/units/link", json={"unit_id": unit_id, "alias": alias, **fields})
    return response.json()["status"] if response.is_success else response.status_code


def assign(api, experiment, unit_id, variant, **age):
    decided_at = (datetime.now(UTC) - timedelta(**age)).isoformat()
    decision = {"experiment": experiment, "unit_id": unit_id, "variant": variant, "decided_at": decided_at}
    return api.request_json("POST", "/decisions/batch", {"decisions": [decision]})["results"][0]["status"]


def get_column(api, experiment, field):
    return [variant[field] for variant in api.get_stats(experiment)["variants"]]


def test_linked_ids_share_one_decision_in_present_and_future_experiments(api):
    user, phone, laptop = generate_ids(3)
    present = api.create_experiment()
    first = api.choose(present, phone)
    assert [link(api, user, phone), link(api, user, phone), link(api, phone, user)] == [
        "linked",
        "duplicate",
        "duplicate",
    ]
    future = api.create_experiment()
    second = api.choose(future, phone)
    assert link(api, user, laptop) == "linked"
    for experiment, decision in ((present, first), (future, second)):
        for unit_id in (user, laptop, phone):
            assert api.choose(experiment, unit_id) == decision | {"reason": "sticky"}
        assert api.reward(experiment, unit_id=laptop) == "counted"
        assert api.reward(experiment, decision_id=decision["decision_id"]) == "duplicate"
        assert api.get_total(experiment, "count") == 1


def test_person_gets_the_earliest_variant_when_both_ids_have_decisions(api, service):
    user, visitor = generate_ids(2)
    experiment = api.create_experiment()
    assign(api, experiment, visitor, "orange", hours=2)
    assign(api, experiment, user, "blue", hours=1)
    later = api.choose(experiment, user)
    link(api, user, visitor)
    assert {api.choose(experiment, unit_id)["variant"] for unit_id in (user, visitor)} == {"orange"}
    assert api.reward(experiment, decision_id=later["decision_id"]) == "counted"
    assert get_column(api, experiment, "conversions") == [0, 1]
    assert api.get_stats(experiment)["linking"] == {"two_variant_people": 1, "later_decisions": 1}
    assert "1 person saw two variants" in invoke_cli(service, "stats", experiment).output
    rows = [service.execute_sql(f"SELECT * FROM {table}") for table in ("unit_links", "decision_links")]
    assert user not in str(rows)
    assert visitor not in str(rows)


def test_reward_counts_for_the_later_decision_when_the_earliest_window_has_closed(api):
    user, visitor = generate_ids(2)
    experiment = api.create_experiment()
    assign(api, experiment, visitor, "orange", days=8)
    assign(api, experiment, user, "blue", days=1)
    link(api, user, visitor)
    assert [api.reward(experiment, unit_id=unit_id) for unit_id in (visitor, user)] == [
        "counted",
        "duplicate",
    ]
    assert get_column(api, experiment, "conversions") == [1, 0]
    assert api.choose(experiment, user)["variant"] == "orange"


def test_conversion_is_a_duplicate_when_the_later_decision_converted_before_the_link(api):
    user, visitor = generate_ids(2)
    experiment = api.create_experiment()
    assign(api, experiment, visitor, "orange", hours=2)
    assign(api, experiment, user, "blue", hours=1)
    api.reward(experiment, unit_id=user)
    link(api, user, visitor)
    assert api.reward(experiment, unit_id=visitor) == "duplicate"


def test_order_and_its_refund_count_once_under_any_id(api):
    user, visitor, goal, early_order, late_order = generate_ids(5)
    experiment = api.create_experiment(reward={"type": "amount", "goal": goal})
    assign(api, experiment, visitor, "orange", hours=2)
    assign(api, experiment, user, "blue", hours=1)

    def send_order(event_id, value):
        bodies = [
            {"unit_id": unit, "event_id": event_id, "value": value, "goal": goal} for unit in (user, visitor)
        ]
        return [api.request_json("POST", "/rewards", body)["results"][0]["status"] for body in bodies]

    assert send_order(early_order, 10) == ["counted", "duplicate"]
    link(api, user, visitor)
    assert send_order(early_order, 10) == ["duplicate", "duplicate"]
    assert send_order(late_order, 200) == ["counted", "duplicate"]
    for event_id in (early_order, late_order, late_order):
        api.request_json("POST", "/refunds", {"event_id": event_id, "refunded_total": 3})
    assert get_column(api, experiment, "reward_sum") == [7, 197]


def test_results_warn_when_linking_moves_conversions_to_one_variant(embedded):
    api, experiment = embedded.api, embedded.api.create_experiment()
    for visitor in generate_ids(12):
        assign(api, experiment, visitor, "orange", hours=2)
        assign(api, experiment, f"user-{visitor}", "blue", hours=1)
        link(api, f"user-{visitor}", visitor)
        api.reward(experiment, unit_id=f"user-{visitor}")
    stats = api.get_stats(experiment)
    assert stats["verdict"]["action"] == "wait"
    assert ("linking_bias", True) in [(check["code"], check["affects_result"]) for check in stats["health"]]


def test_link_is_refused_when_it_would_merge_two_accounts(api):
    first_user, second_user, shared, other, renamed = generate_ids(5)
    link(api, first_user, shared)
    assert link(api, second_user, shared) == 409
    link(api, second_user, other)
    assert link(api, second_user, first_user) == 409
    assert link(api, renamed, first_user) == "linked"
    assert link(api, renamed, shared) == "duplicate"
    assert link(api, first_user, "undefined") == 422


def test_link_is_refused_when_the_unit_has_too_many_aliases(embedded):
    user, *aliases = generate_ids(limits.MAX_ALIASES_PER_UNIT + 2)
    statuses = [link(embedded.api, user, alias) for alias in aliases]
    assert statuses == ["linked"] * limits.MAX_ALIASES_PER_UNIT + [409]


def test_erasing_one_id_erases_all(api, service):
    user, phone, laptop = generate_ids(3)
    present = api.create_experiment()
    for unit_id in (phone, laptop):
        api.choose(present, unit_id)
        link(api, user, unit_id)
    future = api.create_experiment()
    api.choose(future, user)
    api.reward(future, unit_id=phone)
    erased = api.request_json("POST", "/units/erase", {"unit_id": laptop})
    assert erased == {"experiments": sorted([present, future]), "rewards": 1}
    for experiment in (present, future):
        assert not select_rows(service, experiment, "decisions", "id")
        assert not select_rows(service, experiment, "decision_links", "person")
        assert api.choose(experiment, user, record=False)["decision_id"] is None
    assert link(api, *generate_ids(1), phone) == "linked"


def test_signing_in_enrols_no_visitor_who_was_excluded(embedded):
    api = embedded.api
    experiment = api.create_experiment(traffic=0.5)
    for visitor in generate_ids(20):
        before = api.choose(experiment, visitor)
        link(api, f"user-{visitor}", visitor)
        assert api.choose(experiment, f"user-{visitor}")["decision_id"] == before["decision_id"]


def test_person_is_in_one_experiment_of_an_exclusion_group(api):
    user, visitor, group = generate_ids(3)
    first, second = (api.create_experiment(exclusion_group=group, traffic=0.5) for _ in range(2))
    assign(api, first, visitor, "orange", hours=2)
    assign(api, second, user, "orange", hours=1)
    link(api, user, visitor)
    for unit_id in (user, visitor):
        assert [api.choose(name, unit_id)["reason"] for name in (first, second)] == ["sticky", "excluded"]
    for visitor in generate_ids(8):
        link(api, f"user-{visitor}", visitor)
        reasons = [api.choose(first, visitor)["reason"], api.choose(second, f"user-{visitor}")["reason"]]
        assert sorted(reasons) == ["assigned", "excluded"]


def test_person_has_the_holdout_status_of_the_earliest_decision(api):
    user, visitor = generate_ids(2)
    holdout = api.create_experiment(["held", "served"], policy=FIXED)
    experiment = api.create_experiment(holdout=holdout)
    assign(api, holdout, visitor, "held", hours=2)
    assign(api, holdout, user, "served", hours=1)
    assert api.choose(experiment, user)["reason"] == "assigned"
    link(api, user, visitor)
    assert {api.choose(experiment, unit_id)["reason"] for unit_id in (user, visitor)} == {"holdout"}


def test_import_compares_with_the_decision_of_a_linked_id(api):
    user, visitor = generate_ids(2)
    link(api, user, visitor)
    experiment = api.create_experiment()
    statuses = [assign(api, experiment, *arguments) for arguments in ((user, "orange"), (visitor, "blue"))]
    assert statuses == ["recorded", "conflict"]
    assert api.choose(experiment, visitor)["variant"] == "orange"


def test_cached_decision_of_a_linked_id_passes_the_check(production):
    user, visitor = generate_ids(2)
    link(production.api, user, visitor)
    experiment = production.api.create_experiment()
    decisions = [production.api.choose(experiment, unit_id) for unit_id in (user, visitor)]
    assert decisions[0]["decision_id"] == decisions[1]["decision_id"]
    invoke_cli(production, "check", experiment)


@pytest.fixture(scope="module")
def signer(embedded):
    with Client(embedded.url, embedded.api.create_key("server")) as client:
        yield client


@pytest.fixture(scope="module")
def browser(embedded):
    return embedded.create_client(embedded.api.create_key("browser"))


def test_browser_key_links_a_generated_id_with_a_token(browser, signer):
    [user], alias = generate_ids(1), secrets.token_hex(16)
    assert link(browser, user, alias, token=signer.create_link_token(user)) == "linked"
    assert [signer.link(user, alias), signer.link("another user", alias)] == ["duplicate", "conflict"]


def test_browser_key_is_refused_without_a_valid_token(browser, signer, embedded):
    [user], alias = generate_ids(1), secrets.token_hex(16)
    with Client(embedded.url, browser.headers["authorization"].split()[1]) as public_signer:
        tokens = [
            None,
            "é",
            signer.create_link_token("another user"),
            signer.create_link_token(user, expires_in=-5),
            signer.create_link_token(user, expires_in=2 * limits.MAX_LINK_TOKEN_SECONDS),
            f"{time.time() + 60:.0f}.{signer.create_link_token(user, expires_in=-5).split('.')[1]}",
            public_signer.create_link_token(user),
        ]
    assert [link(browser, user, alias, token=token) for token in tokens] == [403] * len(tokens)


def test_browser_key_is_refused_when_the_alias_could_be_an_account(browser, signer):
    user, victim = secrets.token_hex(16), secrets.token_hex(16)
    token = signer.create_link_token(user)
    assert [link(browser, user, alias, token=token) for alias in ("user-8", 8, victim)] == [403] * 3
    assert link(browser, user, secrets.token_hex(12) + "ba4d17d0", token=token) == "linked"
    signer.link(victim, *generate_ids(1))
    assert link(browser, "user-9", victim, token=signer.create_link_token("user-9")) == 409
