"""Endless seeds, large catalogs, and what a pipeline says of its stages while it runs."""

import json
import os
import random
import re
import shutil
import signal
import time

import duckdb
import pytest

import psistream as module
from product import BLOCK, TINY, flip, psistream, wait_until

ENDLESS = {
    "simulation": {"seeds": {"from": 0}},
    "store": {"keep_snapshots": False},
    "train": {"factor": 2, "channels": 2, "steps": 200},
}
MANY = {"simulation": {"seeds": {"from": 0, "count": 2100}}, "store": {"keep_snapshots": False}}


def files(job):
    return sorted(str(path.relative_to(job.out)) for path in job.out.rglob("*") if path.is_file())


def test_training_draws_the_runs_that_it_needs_and_is_scored_on_the_same_few(job):
    cards = []
    for name, reuse, runs in (("default", None, 50), ("fresh", 0.5, 400)):
        (own := job.beside(name).write(ENDLESS, base=TINY, train={"reuse": reuse})).run()
        cards.append(card := json.loads((own.out / "model/model.json").read_text()))
        assert len(card["training_seeds"]) == runs and len(own.table("runs")) == runs + 23
        assert set(own.table("evaluation").merge(own.table("runs")).seed) == set(card["held_out_seeds"])
        assert files(own) == files(job.beside("default"))
    assert all(cards[0][part] == cards[1][part] for part in ("held_out_seeds", "validation_seeds"))
    assert len(cards[0]["held_out_seeds"]) == 15


def test_a_stream_gives_the_same_weights_after_any_kill_and_from_disk(job):
    tables = {"store": {"restart_seconds": 0.02}, "train": {"reuse": 1}}
    began = time.monotonic()
    job.write(ENDLESS, tables, base=TINY).run()
    took, moments, kills = time.monotonic() - began, random.Random(0), 0
    victim = job.beside("victim").write(ENDLESS, tables, base=TINY)
    for _ in range(int(os.environ.get("KILLS", 6))):
        process = victim.start()
        time.sleep(moments.uniform(0, 0.25 * took))
        process.kill()
        kills += process.wait() == -signal.SIGKILL
    victim.run("--threads", 1)
    assert kills > 2 and victim.contents() == job.contents()
    job.beside("kept").write(ENDLESS, tables, base=TINY, store={"keep_snapshots": True}).run()
    (reader := job.beside("reader").write(base={}, train={**ENDLESS["train"], "reuse": 1, "dataset": "kept"})).run()
    assert reader.weights() == job.weights()


def test_with_a_reuse_training_does_not_wait_for_every_listed_seed(job):
    log = job.write(ENDLESS, MANY, base=TINY, train={"reuse": 4}).run().stderr
    assert log.index("train: 200/200") < log.index("simulate: 2100/2100") and "waits for all" not in log


def test_without_a_reuse_training_says_that_it_waits_for_runs_that_it_hardly_uses(job):
    job.write(ENDLESS, base=TINY, simulation={"seeds": {"from": 0, "count": 400}}, train={"steps": 20})
    assert "training waits for all" in job.run().stderr


def test_endless_seeds_need_training_to_end_them(job):
    assert "add a `count`" in job.write(base=TINY, simulation=ENDLESS["simulation"]).refusal()
    assert "raise it" in job.write(ENDLESS, base=TINY, train={"steps": 10_000_000}).refusal()


def test_runs_share_files_and_a_glob_counts_each_row_once_after_any_kill(job):
    def counts():
        keys = {"runs": "run_id", "snapshots": "run_id, snapshot", "spectra": "run_id, snapshot, k"}
        sql = "SELECT count(*), count(DISTINCT ({})) FROM '{}/catalog/{}/*.parquet'"
        found = [duckdb.sql(sql.format(key, job.out, table)).fetchall()[0] for table, key in keys.items()]
        assert all(rows == distinct for rows, distinct in found)
        return [rows for rows, _ in found]

    job.write(MANY, base=TINY)
    for block in (BLOCK, "seeds-1024-2047.parquet"):
        job.kill_once((job.out / "catalog/runs" / block).exists)
        assert 0 < counts()[0] < 2100
    assert [process.wait() for process in [job.start("--shard", f"{i}/3") for i in range(3)]] == [0] * 3
    assert counts() == [2100, 4200, 4200 * 7] and len(files(job)) < 20
    assert len(module.runs(job.out)) == job.query("SELECT count(*) AS n FROM runs").n[0] == 2100


def test_a_damaged_block_is_remade_and_the_others_are_left_alone(job):
    job.write(MANY, base=TINY, simulation={"seeds": [0, 1, 2000]}).run()
    other = job.out / "catalog/spectra/seeds-1024-2047.parquet"
    before = other.stat().st_mtime_ns
    flip(job.out / "catalog/spectra" / BLOCK)
    assert "1 item damaged" in psistream("verify", job.out, code=1).stdout
    assert list(module.runs(job.out).seed) == [2000]
    for _ in range(2):
        job.run("--set", "simulation.seeds=[2]")
    assert [run["seed"] for run in json.loads((job.out / "dataset.json").read_text())["cases"][0]["runs"]] == [
        0,
        1,
        2,
        2000,
    ]
    job.write(MANY, base=TINY, simulation={"seeds": [0, 1, 2, 2000]}).run()
    (whole := job.beside("whole").write(MANY, base=TINY, simulation={"seeds": [0, 1, 2, 2000]})).run()
    assert job.contents() == whole.contents() and other.stat().st_mtime_ns == before


def test_a_block_that_was_restored_is_not_remade(job):
    job.write(base=TINY).run()
    before = job.table("runs")
    flip(job.out / "catalog/runs" / BLOCK)
    psistream("verify", job.out, code=1)
    flip(job.out / "catalog/runs" / BLOCK)
    job.run()
    assert job.table("runs").equals(before) and not list(job.out.glob("damaged/*"))


def test_a_remade_manifest_keeps_the_blocks_that_the_folder_began_with(job):
    job.write(base=TINY, simulation={"seeds": [0], "scale_factors": [0.008]}).run()
    job.write(base=TINY, simulation={"seeds": [600], "scale_factors": {"from": 0.008, "to": 0.009, "count": 40}}).run()
    (job.out / "dataset.json").unlink()
    job.run("--set", "simulation.seeds=[0, 600]", code=1)
    assert [path.name for path in (job.out / "catalog/runs").iterdir()] == [BLOCK]


def test_the_groups_of_a_case_share_their_unchanged_files_and_each_stands_alone(job):
    job.write(base=TINY, simulation={"seeds": list(range(20))}).run("--threads", 1)
    paths = [path for path in (job.out / "runs").rglob("*") if path.is_file()]
    assert len(paths) == 20 * 15 and len({path.stat().st_ino for path in paths}) <= 20 * 5 + 50
    for seed in range(19):
        shutil.rmtree(job.out / f"runs/seed-{seed:04}.zarr")
    assert job.open("seed-0019").x[1] == 1 / 16


@pytest.mark.parametrize(
    ("tables", "stage", "setting"),
    [
        (
            {"simulation": {"grid": 32, "steps": 300, "scale_factors": [0.02]}, "train": {"steps": 10}},
            "simulate",
            "reuse",
        ),
        ({"train": {"channels": 32, "steps": 300, "reuse": 100}}, "train", "--device"),
    ],
)
def test_the_summary_names_the_slowest_stage_and_what_helps(job, tables, stage, setting):
    summary = job.write(ENDLESS, base=TINY, **tables).run().stdout
    times = {
        name: list(map(float, rest)) for name, *rest in re.findall(r"(?m)^  (\w+)" + r" +(\d+\.\d)" * 3 + "$", summary)
    }
    assert list(times) == ["simulate", "store", "load", "train"]
    assert f"The slowest stage is {stage}" in summary and setting in summary.splitlines()[-1]
    assert (times["train"][1] > times["train"][0]) == (stage == "simulate")
    assert "slowest" not in job.run().stdout


def test_the_training_table_is_live_long_before_a_checkpoint(job):
    process = job.write(ENDLESS, base=TINY, train={"steps": 1_000_000, "reuse": 1000}).start()
    try:
        wait_until((job.out / "catalog/training/model.parquet").exists)
        steps = job.query("SELECT count(*) AS n FROM training").n[0]
        wait_until(lambda: job.query("SELECT count(*) AS n FROM all_training").n[0] > steps > 0)
        psistream("report", job.out)
        assert job.query("SELECT status FROM models").status[0] == "unfinished"
        assert "Training" in (job.out / "report.html").read_text() and not (job.out / "model/checkpoint.state").exists()
    finally:
        process.kill()
        process.wait()
