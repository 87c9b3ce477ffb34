"""A connection caches its query plans, so they must use indexes even if made while a table was small."""

import psycopg
import pytest

from banditd.database import claims, decisions, linked_decisions, rewards
from banditd.database.backends import postgres_sql
from banditd.database.backends.base import DecisionRow

QUERIES_AND_SCAN_COUNTS = {
    "decisions": (decisions.FIND_DECISIONS, 1),
    "decisions_with_claims": (decisions.FIND_DECISIONS_WITH_CLAIMS, 2),
    "claim_updates": (claims.UPDATE_CLAIMS, 1),
    "accounts": (rewards.FIND_ACCOUNTS, 6),
    "person_decisions": (linked_decisions.FIND_PERSON_DECISIONS, 5),
    "standing_decisions": (linked_decisions.FIND_STANDING_DECISIONS, 5),
    "person_accounts": (linked_decisions.FIND_PERSON_ACCOUNTS, 7),
    "order_rows": (rewards.FIND_ORDER_ROWS, 1),
    "order_credits": (rewards.FIND_ORDER_CREDITS, 1),
}
CONDITIONS_BY_INDEX = {
    "decisions_pkey": "(id = ",
    "claim_watermarks_pkey": "(writer = ",
    "rewards_pkey": "(decision_id = ",
    "rewards_event_id_experiment_goal_idx": "(event_id = ",
    "unit_links_pkey": "(digest = ",
    "unit_links_person_idx": "(person = ",
    "decision_links_pkey": "(person = ",
    "decision_links_experiment_decision_id_person_idx": "(decision_id = ",
    "currencies_pkey": "(goal = ",
    "orders_pkey": "(event_id = ",
}


def iterate_scans(plan):
    if "Relation Name" in plan and plan["Node Type"] not in ("ModifyTable", "Tid Scan"):
        yield plan
    for subplan in plan.get("Plans", ()):
        yield from iterate_scans(subplan)


@pytest.mark.parametrize("event_id", ["NULL", "n::text"])
@pytest.mark.parametrize("row_count", [None, 0, 1, 50, 5000])
def test_key_queries_use_an_index_regardless_of_table_statistics(production, row_count, event_id):
    with psycopg.connect(production.settings["database_url"], autocommit=True) as connection:
        for table in ("decisions", "rewards", "orders", "unit_links", "decision_links"):
            connection.execute(f"CREATE TEMP TABLE {table} (LIKE {table} INCLUDING ALL)")
        if row_count is not None:
            series = f"FROM generate_series(1, {row_count}) n"
            connection.execute(f"INSERT INTO decisions SELECT n % 3, n, 0, 0, 1, 1, 1 {series}")
            reward_columns = f"n % 3, n, 'g', 1, {event_id}, 'amount', 1, NULL, 1, true, 1, 1"
            connection.execute(f"INSERT INTO rewards SELECT {reward_columns} {series}")
            connection.execute(f"INSERT INTO orders SELECT n, 1, NULL, 0, 1, NULL {series}")
            connection.execute(f"INSERT INTO unit_links SELECT n, n / 2, true {series}")
            connection.execute(f"INSERT INTO decision_links SELECT n / 2, n % 3, n, false {series}")
            connection.execute("VACUUM ANALYZE decisions, rewards, orders, unit_links, decision_links")
        connection.execute(postgres_sql.FORCE_INDEX_PLANS)

        for name, (query, scan_count) in QUERIES_AND_SCAN_COUNTS.items():
            connection.execute(f"PREPARE {name} AS {postgres_sql.build_key_query(query)}")
            keys = ", ".join(["'{}'"] * len(query.key_columns))
            [[[explained]]] = connection.execute(f"EXPLAIN (FORMAT JSON) EXECUTE {name}({keys})")
            scans = list(iterate_scans(explained["Plan"]))
            assert len(scans) == scan_count
            for scan in scans:
                assert CONDITIONS_BY_INDEX[scan["Index Name"]] in scan.get("Index Cond", ""), (name, scan)

        connection.execute(f"PREPARE claim AS {postgres_sql.CLAIM_DECISIONS}")
        arguments = ", ".join(["'{}'"] * len(DecisionRow._fields))
        [[[explained]]] = connection.execute(
            f"EXPLAIN (FORMAT JSON) EXECUTE claim({arguments}, 0, '', '', '{{}}', '{{}}')"
        )
        for scan in iterate_scans(explained["Plan"]):
            assert CONDITIONS_BY_INDEX[scan["Index Name"]] in scan.get("Index Cond", ""), scan
