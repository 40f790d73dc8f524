"""`[sample]`: each seed's own settings, in the dataset and in the models."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import psistream as module
from product import TINY, psistream
from psistream.torch import Snapshots

MASS = {'"cosmology.axion_mass_ev"': {"from": 1e-22, "to": 4e-22, "scale": "log"}}
RANGES = {**MASS, '"cosmology.sigma8"': {"from": 0.6, "to": 1.0}}
TRAIN = {"factor": 2, "channels": 2, "steps": 5}


def seeds(count):
    return {"seeds": {"from": 0, "count": count}}


def with_points(job, text, **tables):
    (job.folder / "points.csv").write_bytes(text.encode())
    return job.write({"simulation": {"seeds": None}}, tables, base=TINY, sample={"file": "points.csv"})


def test_a_sampled_run_is_the_run_of_a_pipeline_with_its_values(job):
    ranges = {**RANGES, "cosmology.h": {"from": 0.6, "to": 0.8}, "simulation.box_mpc_h": {"from": 0.8, "to": 1.2}}
    job.write(base=TINY, sample={**ranges, "initial.redshift": {"from": 120, "to": 200}}).run()
    psistream("verify", job.out)
    row = job.table("runs").iloc[3]
    settings = json.loads(row.settings)
    cosmology = {name: row[name] for name in ("axion_mass_ev", "sigma8", "h")}
    assert cosmology.items() <= settings["cosmology"].items() and job.table("runs").box_mpc_h.is_unique
    alone = job.beside("alone").write(
        base=TINY,
        cosmology=cosmology,
        simulation={"seeds": [3], "box_mpc_h": row.box_mpc_h},
        initial={"redshift": settings["initial"]["redshift"]},
    )
    alone.run()
    assert alone.open("seed-0003").equals(job.open("seed-0003"))
    spectra = job.table("spectra").query("run_id == 'seed-0003'").reset_index(drop=True)
    assert spectra.equals(alone.table("spectra"))
    assert job.export("--snapshot", 0, run_id="seed-0003")["sigma8"] == row.sigma8


def test_more_seeds_extend_the_design_and_each_part_of_the_split_covers_it(job):
    job.write(base=TINY, sample=RANGES, store={"keep_snapshots": False}).run()
    first = job.table("runs")
    job.run("--set", "simulation.seeds={ from = 0, count = 400 }")
    runs = job.table("runs")
    assert runs[:5].equals(first) and not (job.out / "initial").exists()
    shares = np.stack([np.log(runs.axion_mass_ev / 1e-22) / np.log(4), (runs.sigma8 - 0.6) / 0.4], 1)
    for part in (runs.split_key < 0.2, runs.split_key >= 0.3):
        counts = np.histogram2d(*shares[part].T, 3, [[0, 1], [0, 1]])[0]
        assert counts.sum() == part.sum() and np.abs(counts - counts.mean()).max() < 4
    assert "sampled from 0.6 to 1.0" in job.run("--set", "sample.cosmology.sigma8.to=0.9", code=2).stderr
    psistream("run", job.out / "pipeline.toml", "--out", job.out)


@pytest.mark.parametrize(
    "text",
    [
        "axion_mass_ev,sigma8\n1e-22,0.7\n2e-22,0.9\n",
        '\ufeffMy points\r\n\r\n"Sigma8" ; cosmology.axion_mass_ev;\r\n0.7;1.00E-22;\r\n;;\r\n0.9; 2e-22;\r\n',
        ",seed,Axion mass eV,sigma8,note\n0,1.0,2e-22,0.9,heavy\n1,0.0,1e-22,0.7,",
    ],
)
def test_a_file_gives_the_points_however_it_was_saved(job, text):
    with_points(job, text).run()
    assert job.table("runs")[["seed", "axion_mass_ev", "sigma8"]].values.tolist() == [[0, 1e-22, 0.7], [1, 2e-22, 0.9]]


def test_rows_may_be_added_to_the_file_and_not_changed(job):
    with_points(job, "sigma8\n0.7\n0.8\n").run()
    before = job.shard().stat().st_mtime_ns
    with_points(job, "sigma8\n0.7\n0.8\n0.5\n").run()
    assert list(job.table("runs").sigma8) == [0.7, 0.8, 0.5] and job.shard().stat().st_mtime_ns == before
    assert "seed 1 is 0.8 there, and 0.9 here" in with_points(job, "sigma8\n0.7\n0.9\n").run(code=2).stderr
    (job.folder / "points.csv").rename(job.folder / "other.csv")
    assert "seed 1 is 0.8" in job.run("--set", f"sample.file={job.folder}/other.csv", code=2).stderr
    psistream("run", job.out / "pipeline.toml", "--out", job.out)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sigma8;h\n0.7;0.7\n0,8;0,7\n", "line 3 of"),
        ("sigma8\n0,8\n", "more cells"),
        ("sigma8,mass\n0.8,1\n", '"mass" is no setting'),
        ("seed,h\n1,0.7\n1,0.8\n", "seed 1 has a row already"),
        ("h\n0.7\n70\n", "found 70.0"),
        ("0.7,0.8\n", "names a setting"),
    ],
)
def test_a_file_that_is_wrong_or_ambiguous_is_refused(job, text, message):
    assert message in with_points(job, text).refusal()


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"sample": {"simulation.grid": {"from": 16, "to": 32}}}, "no setting that can be sampled"),
        ({"sample": {"cosmology.h": [0.6, 0.7]}}, "expected a range"),
        ({"sample": {"cosmology.h": {"from": 0.7, "to": 0.6}}}, "lower end first"),
        ({"sample": {"cosmology.h": {"from": 0.7, "to": 70}}}, "sample.cosmology.h: expected a value from"),
        ({"sample": RANGES, "sweep": {"cosmology.sigma8": [0.7]}}, "[sample] sets it too"),
    ],
)
def test_a_design_that_cannot_be_drawn_is_refused(job, tables, message):
    assert message in job.write(tables, base=TINY).refusal()


def test_a_fixed_table_cannot_follow_a_sampled_mass(job):
    assert (
        "would not follow" in job.write(sample={"cosmology.axion_mass_ev": {"from": 2.4e-22, "to": 2.6e-22}}).refusal()
    )


@pytest.mark.parametrize("network", ["envelope", "paper"])
def test_a_model_sees_the_parameters_and_takes_any_inside_their_ranges(job, network):
    train = {**TRAIN, "task": "evolution", "network": network}
    job.write(base=TINY, simulation=seeds(30), sample=RANGES, train=train, report={}).run()
    name, inputs = {"envelope": ("stem.weight", 17), "paper": ("stem.hidden.weight", 16)}[network]
    assert load_file(job.out / "model/weights.safetensors")[name].shape[1] == inputs + len(RANGES)

    def other(name, **cosmology):
        simulation = {"seeds": [99], "scale_factors": [1 / 128, 0.011]}
        (made := job.beside(name).write(base=TINY, cosmology=cosmology, simulation=simulation)).run()
        return made

    psistream("evaluate", job.out, "--dataset", (inside := other("inside", axion_mass_ev=1e-22, sigma8=1.0)).out)
    outside = other("outside", axion_mass_ev=5e-22)
    assert "1e-22 to 4e-22" in psistream("evaluate", job.out, "--dataset", outside.out, code=2).stderr

    start = inside.export("--snapshot", 0, run_id="seed-0099")
    del start["sigma8"]
    np.savez(job.folder / "start.npz", **start)

    def predict(name, *flags, code=0):
        out = job.folder / f"{name}.npz"
        done = psistream("predict", job.out, job.folder / "start.npz", "--a", 0.011, "--out", out, *flags, code=code)
        return done.stderr if code else np.load(out)["psi"]

    assert "--set sigma8=" in predict("none", code=2)
    assert not np.array_equal(predict("low", "--set", "sigma8=0.6"), predict("high", "--set", "sigma8=1"))
    psistream("predict", job.out, job.out, "--out", (predicted := job.beside("predicted")).out)
    assert predicted.table("runs").axion_mass_ev.equals(job.table("runs").axion_mass_ev)


def test_a_model_of_some_runs_takes_only_their_part_of_the_range(job):
    job.write(base=TINY, simulation=seeds(120), sample=RANGES).run()
    train = {**TRAIN, "dataset": "job", "runs": "SELECT run_id FROM runs WHERE sigma8 < 0.8"}
    (learner := job.beside("learner").write(base={}, train=train, report={})).run()
    chosen = job.table("runs").query("sigma8 < 0.8")
    assert list(module.runs(learner.out).run_id) == list(learner.table("runs").run_id) == list(chosen.run_id)
    assert set(learner.table("evaluation").run_id) == set(chosen.query("split_key < 0.2").run_id)
    assert "not the model's own" not in psistream("evaluate", learner.out).stdout
    assert "where training had 0.6 to 0.81" in psistream("evaluate", learner.out, "--dataset", job.out, code=2).stderr
    for sql, message in {"SELECT seed FROM runs": "no `run_id`", "SELECT 'x' AS run_id": "no run of"}.items():
        assert message in job.beside("bad").write(base={}, train={**train, "runs": sql}).refusal()


def test_python_samples_carry_their_run_and_parameters(job):
    job.write(base=TINY, sample=RANGES).run()
    runs = job.table("runs").set_index("run_id")
    samples = list(Snapshots(job.out, None))
    for sample in samples:
        assert all(float(sample[name]) == runs[name][sample["run_id"]] for name in ("axion_mass_ev", "sigma8", "h"))
    assert len(samples) == 10 and list(module.open_ensemble(job.out).sigma8) == list(runs.sigma8)


def test_sampled_boxes_that_refine_to_different_grids_are_not_predicted_as_one_case(job):
    sample = {"simulation.box_mpc_h": {"from": 0.7, "to": 1.5}}
    train = {"task": "refine", "cells_per_mpc_h": 6, "channels": 2, "blocks": 1, "steps": 2}
    job.write(base=TINY, sample=sample, train=train).run()
    done = psistream("predict", job.out, job.out, "--out", job.folder / "predicted", "--extrapolate", code=2)
    assert "different grids" in done.stderr
