"""Limits on all experiments together, and the memory that large experiments take."""

import asyncio
import gc
import tracemalloc

import pytest

from banditd import limits
from banditd.config import Config
from banditd.database.migrate import migrate_database
from banditd.domain.changes import apply_change
from banditd.domain.experiment import Experiment
from banditd.domain.settings import Change, NewExperiment
from banditd.engine.engine import Engine
from banditd.errors import InvalidInputError


def run_with_experiment(tmp_path, test, variants):
    async def run_test():
        engine = Engine(Config(data_dir=tmp_path))
        try:
            await migrate_database(engine.database)
            await engine.experiment_admin.create_experiment(
                "a test", NewExperiment(id="one", variants=variants)
            )
            await test(engine)
        finally:
            await engine.close()

    asyncio.run(run_test())


@pytest.mark.parametrize("limit", ["MAX_TOTAL_VARIANTS", "MAX_TOTAL_CELLS", "MAX_TOTAL_SETTINGS_BYTES"])
def test_experiments_above_a_total_keep_working_but_cannot_grow(tmp_path, monkeypatch, limit):
    async def test(engine):
        admin = engine.experiment_admin
        monkeypatch.setattr(limits, limit, 1)
        with pytest.raises(InvalidInputError, match="all experiments together may have 1 "):
            await admin.create_experiment("a test", NewExperiment(id="two", variants=["a"]))
        with pytest.raises(InvalidInputError, match="all experiments together"):
            await admin.update_experiment(
                "a test", "change", "one", lambda old, now: apply_change(old, Change(variants=["c"]), now)
            )
        assert (await admin.update_experiment("a test", "pause", "one", Experiment.pause)).state == "paused"

    run_with_experiment(tmp_path, test, ["a", "b"])


def test_catalog_holds_each_payload_once_and_unparsed(tmp_path):
    payload = [{}] * 5000

    async def test(engine):
        snapshot = engine.catalog.export_snapshot()
        tracemalloc.start()
        engine.catalog.load_snapshot(snapshot)
        gc.collect()
        held_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert held_bytes < 1.5 * 10 * 15_000
        assert engine.catalog.experiments["one"].definition.variants[0].payload == payload

    run_with_experiment(tmp_path, test, [{"id": str(index), "payload": payload} for index in range(10)])


def test_large_experiment_is_listed_whole_and_its_change_is_omitted_from_a_full_page(api):
    variants = [{"id": str(index), "payload": {"text": "é" * 8000}} for index in range(70)]
    experiment = api.create_experiment(variants)
    replacements = [variant | {"payload": "x" * 16_000} for variant in variants]
    [listed] = [item for item in api.get("/experiments").json()["experiments"] if item["id"] == experiment]
    assert [variant["payload"] for variant in listed["variants"]] == [variants[0]["payload"]] * 70

    api.request_json("PATCH", f"/experiments/{experiment}", {"variants": replacements})
    path = f"/experiments/{experiment}/changes"
    latest, creation = api.get(path).json()["changes"]
    assert (list(latest["detail"]), list(creation["detail"])) == (["variants"], ["omitted"])
    [creation] = api.get(path, params={"before": latest["revision"]}).json()["changes"]
    assert creation["detail"]["variants"] == variants
    api.request_json("DELETE", f"/experiments/{experiment}")
