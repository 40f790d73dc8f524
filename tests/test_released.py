"""Folders that a release made, as `released/make` describes them, in today's binary and Python module."""

import fcntl
import io
import json
import shutil
import tarfile

import duckdb
import numpy as np
import pandas
import pytest

import oracle
import psistream as module
from product import ROOT, digests, flip, psistream

MODELS = ["finished", "envelope-evolution", "paper-super-resolution", "paper-evolution"]
QUERY = "SELECT * FROM spectra JOIN snapshots USING (run_id, snapshot) ORDER BY run_id, snapshot, k"


@pytest.fixture
def old(tmp_path):
    with tarfile.open(ROOT / "tests/released/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def run(old, name, *flags, code=0):
    return psistream("run", f"{name}.toml", "--out", name, *flags, cwd=old, code=code)


def written(old, *arguments):
    (old / "new.npz").unlink(missing_ok=True)
    psistream(*arguments, "--out", "new.npz", cwd=old)
    return dict(np.load(old / "new.npz"))


def check_answers(old):
    for name in [*MODELS, "checkpointed", "interrupted"]:
        psistream("verify", old / name)
    expected = pandas.read_csv(old / "answers/query.csv")
    found = pandas.read_csv(io.StringIO(psistream("query", old / "finished", QUERY, "--format", "csv").stdout))
    assert found[expected.columns].equals(expected) and found.grid_error.isna().all()
    snapshot = ["finished", "--run", "seed-0001", "--a", 0.02]
    exported = written(old, "export", *snapshot)
    assert all(np.array_equal(exported[name], array) for name, array in np.load(old / "answers/export.npz").items())
    for name in MODELS:
        found, expected = written(old, "predict", name, *snapshot), np.load(old / f"answers/{name}.npz")
        assert np.abs(found["psi"] - expected["psi"]).max() < 1e-5
    assert np.array_equal(module.open_ensemble(old / "finished").psi[1, 1], exported["psi"])
    assert list(module.runs(old / "finished", "held-out").seed) == [1]


def test_they_give_the_same_answers_and_reading_changes_nothing(old):
    before = digests(old / "finished")
    check_answers(old)
    assert digests(old / "finished") == before
    psistream("report", old / "finished")
    assert "held-out snapshots" in psistream("evaluate", old / "paper-evolution", "--dataset", old / "finished").stdout


def test_their_models_are_listed_and_started_from_and_their_runs_copied(old):
    models = psistream(
        "query", old / "finished", "SELECT model, status, density_error > 0 FROM models", "--format", "csv"
    )
    assert models.stdout.splitlines()[1:] == ["model,trained,true"]
    psistream("copy", "finished", "--out", "copy", cwd=old)
    psistream("verify", old / "copy")
    assert psistream("query", old / "copy", QUERY).stdout == psistream("query", old / "finished", QUERY).stdout
    psistream("run", "finished.toml", "--out", "tuned", "--set", "train.start_from=finished", cwd=old)


def test_finished_ones_are_migrated_and_neither_remade_nor_retrained(old):
    def kept():
        files = [*old.glob("*/model/weights.safetensors"), *old.glob("finished/runs/**/*")]
        tables = [pandas.read_parquet(path) for path in old.glob("*/catalog/[te]*[gn]/model.parquet")]
        # A migration adds the newer columns, as nulls.
        values = [table.dropna(axis=1, how="all").to_csv() for table in tables]
        return {path: path.stat().st_mtime_ns for path in files}, values

    before = kept()
    for name in MODELS:
        assert "training has begun" not in run(old, name).stderr
        assert json.loads((old / name / "model/model.json").read_text())["format"] == 2
    assert kept() == before and not list(old.glob("*/model-1"))
    assert json.loads((old / "finished/dataset.json").read_text())["psistream_format"] == 2
    check_answers(old)
    flip(old / "finished/model/weights.safetensors")
    psistream("verify", old / "finished", code=1)


def test_an_interrupted_dataset_resumes_from_the_spectrum_that_it_started_from(old):
    shard = old / "interrupted/runs/seed-0000.zarr/psi/c.0.0.0.0"
    before, done = shard.stat().st_mtime_ns, run(old, "interrupted")
    assert "starts again" not in done.stderr and "earlier version" in done.stderr and shard.stat().st_mtime_ns == before
    for name, snapshot in {"resumed": ("seed-0000", "--a", 0.02), "start": ("seed-0002", "--a", 1 / 128)}.items():
        found, expected = (
            written(old, "export", "interrupted", "--run", *snapshot),
            np.load(old / f"answers/{name}.npz"),
        )
        assert oracle.density_error(found["psi"], expected["psi"]) < 1e-8
    psistream("verify", old / "interrupted")

    psistream("run", "interrupted.toml", "--out", "today", "--set", "simulation.steps=2", cwd=old)
    assert oracle.density_error(written(old, "export", "today", "--run", *snapshot)["psi"], expected["psi"]) > 1e-3
    assert "another way" in run(old, "interrupted", "--set", "sweep.simulation.box_mpc_h=[0.5]", code=2).stderr

    files = f"{old}/interrupted/catalog/snapshots/*.parquet"
    assert duckdb.sql(f"SELECT count(*), count(grid_error) FROM '{files}'").fetchall() == [(6, 5)]


def test_training_resumes_from_its_checkpoint(old):
    before = pandas.read_parquet(old / "checkpointed/catalog/training")
    assert "starts again" not in run(old, "checkpointed").stderr
    after = pandas.read_parquet(old / "checkpointed/catalog/training")
    assert 0 < len(before) < len(after) == 3000 and after[: len(before)].equals(before)


def test_damage_is_still_found_and_remade(old):
    flip(old / "finished/runs/seed-0001.zarr/psi/c.1.0.0.0")
    psistream("verify", old / "finished", code=1)
    run(old, "finished")
    found = written(old, "export", "finished", "--run", "seed-0001", "--a", 0.02)
    assert oracle.density_error(found["psi"], np.load(old / "answers/export.npz")["psi"]) < 2e-4

    shutil.copy(old / "finished/catalog/runs/seed-0002.parquet", old / "interrupted/catalog/runs")
    assert "another dataset" in psistream("verify", old / "interrupted", code=1).stdout


def test_settings_that_no_pipeline_could_give_are_refused(old):
    manifest = old / "finished/dataset.json"
    manifest.write_text(manifest.read_text().replace('"grid":16', '"grid":0'))
    for verb in ("verify", "report", "query"):
        assert "simulation.grid" in psistream(verb, old / "finished", code=1).stderr


def test_a_sweep_goes_on_with_the_cases_that_had_not_begun(old):
    assert "earlier version" in run(old, "sweep").stderr
    cases = json.loads((old / "sweep/dataset.json").read_text())["cases"]
    assert [case["case"]["spectrum_revision"] for case in cases] == [1, 1]
    assert len(module.runs(old / "sweep")) == 2


def test_a_folder_is_not_migrated_under_an_earlier_version_or_around_a_file_that_cannot_be_read(old):
    manifest, table = (old / "finished/dataset.json").read_bytes(), old / "finished/catalog/spectra/seed-0001.parquet"
    with open(old / "finished/.claims/_writers") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        assert "earlier version" in run(old, "finished", code=2).stderr
    table.rename(old / "aside")
    table.mkdir()
    run(old, "finished", code=1)
    assert (old / "finished/dataset.json").read_bytes() == manifest
    table.rmdir()
    (old / "aside").rename(table)
    run(old, "finished")
    psistream("verify", old / "finished")


def test_a_model_does_not_take_a_remade_dataset_for_its_own(old):
    shutil.rmtree(old / "finished")
    run(old, "finished")
    assert "model-1" in run(old, "envelope-evolution").stderr


@pytest.mark.parametrize("name", ["finished", "sweep"])
def test_later_times_are_added_as_a_folder_is_migrated(old, name):
    before = {path: digest for path, digest in digests(old / name / "runs").items() if path.endswith(".0.0.0")}
    run(old, name, "--set", "simulation.scale_factors=[0.015, 0.02, 0.022]")
    assert "not finished" not in psistream("verify", old / name).stdout
    assert before.items() <= digests(old / name / "runs").items() and set(module.runs(old / name).snapshots) == {3}
