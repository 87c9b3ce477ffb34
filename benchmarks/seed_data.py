"""Seed a service with historical data, and send it requests with minimal client overhead."""

import json
import time

import urllib3

from tests.support.service import ADMIN_KEY

HISTORY_DAYS = 28
_SERIES_SQL = "WITH RECURSIVE series(n) AS (SELECT {} UNION ALL SELECT n + 1 FROM series WHERE n < {})"


def seed_history(service, experiment, variant_count, decision_count):
    """Insert decisions spread over `HISTORY_DAYS` directly with SQL, and a conversion for one in 30."""
    experiment_key = service.get_experiment_key(experiment)
    is_postgres = "database_url" in service.settings
    random_id_sql = "substr(md5(n::text), 1, 24)" if is_postgres else "lower(hex(randomblob(12)))"
    start_time, interval_seconds = time.time() - HISTORY_DAYS * 86_400, HISTORY_DAYS * 86_400 / decision_count
    service.execute_sql(
        f"{_SERIES_SQL.format(0, decision_count - 1)} INSERT INTO decisions"
        " (experiment, id, variant, segment, probability, decided_at, control_probability)"
        f" SELECT {experiment_key}, {random_id_sql} AS id, n % {variant_count}, 0, {1 / variant_count},"
        f" {start_time} + n * {interval_seconds}, {1 / variant_count} FROM series ORDER BY id"
    )
    # Ids are uniform hexadecimal strings, and 0x0888 / 0x10000 is 1/30.
    service.execute_sql(
        "INSERT INTO rewards"
        " (experiment, decision_id, goal, sequence, type, value, total, converted, occurred_at, received_at)"
        " SELECT experiment, id, 'conversion', 1, 'binary', 1, 1, true, decided_at + 600, decided_at + 600"
        f" FROM decisions WHERE experiment = {experiment_key} AND id < '0888'"
    )
    service.run_cli("check", "--repair", timeout=1200)  # Rebuild the aggregates from the new rows.
    assert service.api.get_total(experiment, "count") == decision_count
    if is_postgres:
        service.execute_sql("VACUUM ANALYZE")
        service.execute_sql("CHECKPOINT")


class BenchmarkClient:
    """A single urllib3 connection that sends the admin key and a console session cookie."""

    def __init__(self, service):
        self._pool = urllib3.connection_from_url(service.url, retries=False)
        response = self._pool.request(
            "POST", "/console/sign-in", fields={"key": ADMIN_KEY}, encode_multipart=False
        )
        self._headers = {"x-api-key": ADMIN_KEY, "cookie": response.headers["set-cookie"].partition(";")[0]}

    def send_request(self, method, path, body=None, headers=None):
        content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        response = self._pool.urlopen(method, path, content, self._headers | (headers or {}))
        assert response.status < 300, f"{method} {path}: {response.status} {response.data[:300]}"
        return response.data
