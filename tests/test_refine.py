"""Networks that turn a particle run into the wave's density, and datasets that models predict."""

import json
import shutil
import subprocess

import numpy as np
import pytest

import oracle
from product import BINARY, ROOT, TRAINING, Job, digests, flip, psistream, wait_until
from psistream.torch import Snapshots

SHIPPED = ROOT / "models/refine"
# A high σ8 collapses a small box within what its grid holds.
REFINE = {
    "cosmology": {"sigma8": 8.0},
    "simulation": {"box_mpc_h": 0.4, "grid": 64, "seeds": list(range(12)), "scale_factors": [0.03, 0.04, 0.05, 0.2]},
    "store": {"fields": ["density"]},
    "train": {"task": "refine", "channels": 8, "blocks": 1, "steps": 150, "learning_rate": 0.01},
}
GENERATIVE = {"train": {"network": "generative", "steps": 20, "batch": 1}}
# Twice the box, with the same cells.
PARTICLES = {
    "cosmology": {"sigma8": 8.0},
    "simulation": {
        "solver": "particle-mesh",
        "box_mpc_h": 0.8,
        "grid": 32,
        "seeds": [50, 51],
        "scale_factors": [0.01, 0.03, 0.04],
    },
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("refine")).write(REFINE, report={})
    job.summary = job.run().stdout
    return job


@pytest.fixture(scope="module")
def particles(trained):
    job = trained.beside("particles").write(PARTICLES)
    job.run()
    return job


def predict(model, source, out, *flags, code=0):
    return psistream("predict", model, source.out, "--out", out.out, *flags, code=code)


def test_the_model_corrects_the_cheap_run_and_unresolved_ends_are_no_failure(trained):
    assert "unresolved" in set(trained.table("runs").status) and "rerun" not in trained.summary
    scores = trained.table("evaluation")
    means = scores.groupby("method").density_error.mean()
    assert set(means.index) == {"model", "input", "filtered", "solver"}
    assert max(means.model, means.filtered) < 0.5 * means.input
    assert scores.psi_error.isna().all() and scores.mass_error.max() < 1e-5
    seconds = scores.pivot(index=["run_id", "snapshot"], columns="method", values="seconds")
    assert (seconds.model > seconds.input).all() and "filaments" in trained.summary
    assert "error in halos" in (trained.out / "report.html").read_text()


def test_the_scores_are_those_of_the_predicted_dataset_against_the_smoothed_wave(trained, job):
    row = trained.table("evaluation").query("method == 'model'").iloc[-1]
    predict(trained.out, trained, job, "--run", row.run_id)
    found = job.open(row.run_id).density[row.snapshot].values
    truth = oracle.smooth_to_mesh(trained.open(row.run_id).density[row.snapshot].values, 16)
    assert np.isclose(np.linalg.norm(found - truth) / np.linalg.norm(truth - 1), row.density_error, rtol=1e-3)
    void = truth <= 1
    assert np.isclose(np.linalg.norm((found - truth)[void]) / np.linalg.norm(truth[void]), row.void_error, rtol=1e-3)


def test_streaming_resuming_and_training_from_disk_give_the_same_weights(trained, job):
    job.write(base={}, train=REFINE["train"] | {"dataset": str(trained.out)}).run()
    unkept = job.beside("unkept").write(REFINE, store={"keep_snapshots": False, "restart_seconds": 0})
    unkept.kill_once((unkept.out / "model/checkpoint.state").exists)
    unkept.run("--threads", 3)
    assert job.weights() == unkept.weights() == trained.weights()


def test_a_larger_box_becomes_an_ordinary_dataset_that_is_marked_as_predicted(trained, particles, job):
    assert "Left out: 2 snapshots" in predict(trained.out, particles, job).stdout
    weights = json.loads((trained.out / "model/model.json").read_text())["weights_sha256"]
    runs, snapshots, arrays = job.table("runs"), job.table("snapshots"), job.open("seed-0050")
    assert list(runs.seed) == [50, 51] and set(runs.predicted_by) == {weights} == {arrays.attrs["predicted_by"]}
    assert list(arrays.a) == [0.03, 0.04] and arrays.density.min() > 0
    assert np.allclose(arrays.density.astype(float).mean(["x", "y", "z"]), 1, atol=1e-6)
    assert snapshots.halos.notna().all() and job.table("spectra").linear_power.notna().all()
    marked = (arrays.density * arrays.out_of_range).astype(float).mean(["x", "y", "z"])
    assert np.allclose(marked, snapshots.query("run_id == 'seed-0050'").out_of_range_share, atol=1e-6)
    psistream("verify", job.out)
    psistream("report", job.out)
    assert "These runs were not simulated" in (job.out / "report.html").read_text()
    one = job.folder / "one.npz"
    psistream("predict", trained.out, particles.out, "--run", "seed-0050", "--a", 0.04, "--out", one)
    assert np.array_equal(np.load(one)["density"], arrays.density[1])
    assert np.array_equal(job.export("--a", 0.04, run_id="seed-0050")["out_of_range"], arrays.out_of_range[1])


def test_the_cells_beyond_the_training_set_are_marked(trained, job):
    source = job.beside("source").write(PARTICLES, simulation={"scale_factors": [0.05]})
    source.run()
    predict(trained.out, source, job)
    largest = json.loads((trained.out / "model/model.json").read_text())["input_range"]["max_density"]
    too_dense = source.open("seed-0050").density[-1].values > largest
    marks = job.open("seed-0050").out_of_range[-1].values
    assert too_dense.any() and marks[too_dense].all() and not marks.all()


def test_a_prediction_resumes_and_repairs_and_takes_no_other_model(trained, job):
    source = job.beside("source").write(PARTICLES, simulation={"seeds": list(range(50, 80))})
    source.run()
    predict(trained.out, source, whole := job.beside("whole"))
    process = subprocess.Popen([BINARY, "predict", trained.out, source.out, "--out", job.out])
    wait_until(job.shard("seed-0052", field="density").exists)
    process.kill()
    assert process.wait() < 0
    predict(trained.out, source, job)
    flip(job.shard("seed-0050", field="density"))
    psistream("verify", job.out, code=1)
    predict(trained.out, source, job)
    assert job.contents() == whole.contents()
    before = digests(job.out)
    assert "weights_sha256" in predict(SHIPPED, source, job, "--extrapolate", code=2).stderr
    assert "runs that are no predictions" in predict(trained.out, source, source, code=2).stderr
    assert "predictions of another dataset" in predict(trained.out, trained, job, code=2).stderr
    assert digests(job.out) == before


@pytest.mark.parametrize(
    ("tables", "message", "can_extrapolate"),
    [
        ({"simulation": {"grid": 48}}, "`simulation.grid` of 32, and not 48", True),
        ({"simulation": {"scale_factors": [0.5]}}, "a is 0.5", True),
        ({"initial": {"method": "particles"}}, 'initial.method = "field"', True),
        ({"initial": {"redshift": 200}}, "initial.redshift = 127", True),
        ({"initial": {"spectrum": None, "cold": True, "redshift": 999}}, "cold matter has no wave", False),
        ({"store": {"fields": ["density"]}}, "lack `density` or `dispersion`", False),
        ({"store": {"keep_snapshots": False}}, "keep no snapshots", False),
    ],
)
def test_runs_that_the_model_was_not_made_for_are_refused(trained, job, tables, message, can_extrapolate):
    source = job.beside("source").write(PARTICLES, tables)
    source.run()
    assert message in predict(trained.out, source, job, code=2).stderr and not job.out.exists()
    predict(trained.out, source, job, "--extrapolate", code=0 if can_extrapolate else 2)


def test_a_refusal_names_its_case_and_the_other_cases_can_be_predicted(trained, job):
    source = job.beside("source").write(PARTICLES, sweep={'"simulation.grid"': [16, 32]})
    source.run()
    assert "in the case grid-16" in predict(trained.out, source, job, code=2).stderr
    predict(trained.out, source, job, "--case", "grid-32")
    assert Snapshots(job.out, None)[0]["out_of_range"].shape == (32,) * 3
    assert "not a psistream folder" in predict(trained.out, job.beside("mistyped"), job, code=2).stderr
    assert "not a psistream folder" in psistream("predict", trained.out, source.file, "--out", job.out, code=2).stderr
    assert "a model's own" in predict(trained.out / "model/weights.safetensors", source, job, code=2).stderr


def test_plan_warns_only_of_runs_that_should_make_no_snapshot(job):
    assert "should become unresolved" not in psistream("plan", job.write(REFINE).file).stdout
    late = job.write(REFINE, simulation={"scale_factors": [0.9]})
    assert "unresolved before any snapshot" in psistream("plan", late.file).stdout


def test_a_lighter_particle_in_a_larger_box_is_the_same_problem(trained, job):
    """(m, L) → (m/4, 2L) leaves the equations as they are, so the model takes it on the same grid."""
    scaled = {
        "cosmology": {"axion_mass_ev": 2.5e-22 / 4},
        "simulation": {"box_mpc_h": 1.6},
        "initial": {"spectrum": None},
    }
    source = job.beside("source").write(PARTICLES, scaled)
    source.run()
    assert "4 snapshots" in predict(trained.out, source, job).stdout


def test_predictions_are_never_taken_for_the_truth(trained, particles, job):
    predict(trained.out, particles, job)
    student = job.beside("student").write(base={}, train={"task": "refine", "dataset": str(job.out)})
    assert "a model's predictions" in student.refusal()
    assert "a model's predictions" in psistream("evaluate", trained.out, "--dataset", job.out, code=2).stderr
    assert "a model's predictions" in predict(trained.out, job, student, code=2).stderr


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"train": {"network": "envelope"}}, "does not refine"),
        ({"train": {"task": "evolution", "network": "generative"}}, "only refines"),
        ({"train": {"physics": "sp"}}, "needs ψ"),
        ({"train": {"cells_per_mpc_h": 200}}, "a grid finer than 80"),
        ({"train": {"network": "generative"}, "store": {"keep_snapshots": False}}, "reads snapshots back"),
        ({"simulation": {"solver": "particle-mesh"}}, "these are particles"),
        ({"store": {"fields": ["potential"]}}, "lack a density"),
    ],
)
def test_settings_that_cannot_refine_are_refused(job, tables, message):
    assert message in job.write(REFINE, tables).refusal()


def test_cases_may_differ_in_their_grids_and_in_having_a_table(job):
    job.write(REFINE, initial={"spectrum": None}, train={"steps": 2, "cells_per_mpc_h": 40})
    table = f'{{ file = "{ROOT}/data/axioncamb_m2.5e-22_matterpower_z127.dat", redshift = 127 }}'
    cases = f'[[case]]\nname = "a"\nsimulation.grid = 48\n[[case]]\nname = "b"\ninitial.spectrum = {table}\n'
    job.file.write_text(job.file.read_text() + cases)
    job.run("--set", "simulation.scale_factors=[0.03]")
    assert set(job.table("evaluation").run_id.str[0]) == {"a", "b"}


def test_a_generative_model_draws_the_full_grid_from_a_seed(trained, particles, job):
    job.write(base={}, train=REFINE["train"] | GENERATIVE["train"] | {"dataset": str(trained.out)}).run()
    draws = [job.beside(name) for name in ("first", "again", "other")]
    for out, draw in zip(draws, [3, 3, 4]):
        predict(job.out, particles, out, "--draw", draw, "--run", "seed-0050")
    first, again, other = (out.open("seed-0050").density[-1].values for out in draws)
    assert first.shape == (128,) * 3 and np.array_equal(first, again) and not np.array_equal(first, other)
    assert np.isclose(first.mean(dtype=float), 1, atol=1e-6)
    dense = job.beside("dense").write(PARTICLES, simulation={"seeds": [50], "scale_factors": [0.05, 0.1]})
    dense.run()
    predict(job.out, dense, searched := job.beside("searched"), "--extrapolate")
    assert searched.table("snapshots").max_density.max() > 1000
    # Detail within a cell of the particles is random, and makes no halo.
    assert (searched.table("halos").radius >= 2 * 0.8 / 32).all()
    assert "prediction.draw" in predict(job.out, particles, draws[0], "--draw", 4, code=2).stderr
    assert "only a generative model" in predict(trained.out, particles, job.beside("no"), "--draw", 1, code=2).stderr


@pytest.mark.parametrize("task", ["super-resolution", "evolution"])
def test_every_task_predicts_a_dataset(job, task):
    job.write(TRAINING, train={"task": task, "steps": 5}).run()
    predict(job.out, job, out := job.beside("predicted"))
    assert out.table("runs").predicted_by.notna().all() and len(out.table("spectra"))
    one = job.folder / "one.npz"
    psistream("predict", job.out, job.out, "--run", "seed-0001", "--a", 0.03, "--out", one)
    assert np.array_equal(np.load(one)["psi"], out.open("seed-0001").psi[0])
    psistream("verify", out.out)
    again = ["--run", "seed-0001", "--a", 0.03, "--out", job.folder / "again.npz"]
    assert "a model's predictions" in psistream("predict", job.out, out.out, *again, code=2).stderr
    assert "only a generative" in psistream("predict", job.out, job.out, *again, "--draw", 1, code=2).stderr
    assert out.export("--a", 0.03)["predicted"] == np.load(one)["predicted"] == 1
    manifest = job.folder / "import.toml"
    manifest.write_text('box_mpc_h = 1.0\n[cosmology]\n[[snapshot]]\nfile = "one.npz"\nrun = "a"\na = 0.03\n')
    assert "a model's prediction" in psistream("import", manifest, "--out", job.folder / "imported", code=2).stderr


def test_the_shipped_model_predicts_a_wave_that_it_has_never_seen(job):
    psistream("init", "refine-large-box", cwd=job.folder)
    assert digests(job.folder / "models/refine") == digests(SHIPPED)
    assert sum(path.stat().st_size for path in SHIPPED.iterdir()) < 5e6
    shutil.copytree(SHIPPED, model := job.folder / "model")
    job.write(simulation={"grid": 160, "seeds": [0], "scale_factors": [0.15]}, store={"fields": ["density"]}).run()
    predict(model, job, out := job.beside("predicted"))
    cheap = job.beside("cheap").write(simulation={"solver": "particle-mesh", "grid": 64, "scale_factors": [0.15]})
    cheap.run()
    truth = oracle.smooth_to_mesh(job.open().density[0].values, 64)
    refined, unrefined = (np.linalg.norm(each.open().density[0].values - truth) for each in (out, cheap))
    assert refined < 0.4 * unrefined
