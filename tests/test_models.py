"""Using a trained model: `evaluate`, `predict`, and its weights in another framework."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import oracle
import torch_peer
from product import BINARY, START, TRAINING, Job, psistream

COARSE = np.s_[::4, ::4, ::4]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("trained")).write(TRAINING)
    job.run()
    return job


def exported(job, folder, a=0.04, run="seed-0001"):
    psistream("export", job.out, "--run", run, "--a", a, "--out", folder / f"fine{a}.npz")
    return dict(np.load(folder / f"fine{a}.npz"))


def coarsened(fine):
    return {name: array[COARSE] if array.ndim else array for name, array in fine.items()}


def predict(model, folder, arrays, *flags, code=0):
    """The answer, or the message of a refusal."""
    source, answer = folder / "in.npz", folder / "answer.npz"
    np.savez(source, **arrays)
    answer.unlink(missing_ok=True)
    done = psistream("predict", *([model.out] if model else []), source, "--out", answer, *flags, code=code)
    assert answer.exists() == (code == 0)
    return dict(np.load(answer)) if code == 0 else done.stderr


def test_a_prediction_is_what_was_scored_and_obeys_poisson(trained, tmp_path):
    row = trained.table("evaluation").query("method == 'model' and a == 0.04").iloc[0]
    fine = exported(trained, tmp_path, run=row.run_id)
    answer = predict(trained, tmp_path, coarsened(fine), "--a", 0.04)
    psi = answer["psi"].astype(complex)
    assert oracle.density_error(psi, fine["psi"].astype(complex)) == pytest.approx(row.density_error, rel=1e-3)
    assert np.mean(np.abs(psi) ** 2) == pytest.approx(1, abs=1e-6) and answer["box_mpc_h"] == 1 and answer["a"] == 0.04
    potential = oracle.potential(psi, oracle.Grid(32), oracle.Universe())
    assert np.abs(answer["potential"] - potential).max() < 1e-4 * potential.std()
    psistream("predict", trained.out, trained.out, "--run", row.run_id, "--a", 0.04, "--out", tmp_path / "stored.npz")
    assert np.allclose(np.load(tmp_path / "stored.npz")["psi"], psi, atol=1e-5)


def test_a_file_as_people_save_it_gives_the_same_answer(trained, tmp_path):
    coarse = coarsened(exported(trained, tmp_path))
    psi, potential, expected = coarse["psi"], coarse["potential"], predict(trained, tmp_path, coarse)["psi"]
    for arrays in [
        {"psi": psi, "potential": potential},
        {"psi": np.asfortranarray(psi), "potential": np.asfortranarray(potential), "h": 1, "a": np.float32(0.04)},
        {"psi": 1e5 * psi.astype(">c16"), "potential": potential.astype(float) + 300, "box_mpc_h": [1.0]},
    ]:
        assert np.allclose(predict(trained, tmp_path, arrays, "--a", 0.04)["psi"], expected, atol=2e-3)


@pytest.mark.parametrize(
    ("change", "flags", "words", "can_extrapolate"),
    [
        ({"a": 0.05}, [], "training had 0.03 to 0.04", True),
        ({"box_mpc_h": 1.05}, [], "box_mpc_h is 1.05", True),
        ({"axion_mass_ev": 2.4e-22}, [], "axion_mass_ev", True),
        ({"psi": np.ones((4, 4, 4), complex), "potential": np.zeros((4, 4, 4))}, [], "grid's side is 16", True),
        ({"potential": np.random.default_rng(0).normal(size=(8, 8, 8))}, [], "(km/s)²", True),
        ({}, ["--a", 0.035], "its a is 0.04", False),
        ({"potential": None}, [], "no `potential`", False),
        ({"potential": np.full((8, 8, 8), np.nan)}, [], "finite", False),
        ({"psi": np.ones((8, 8, 8))}, [], "complex", False),
        ({"h": "one"}, [], "`h`", False),
        ({"a": None}, [], "--a", False),
    ],
)
def test_what_the_model_cannot_answer_is_refused(trained, tmp_path, change, flags, words, can_extrapolate):
    arrays = {**coarsened(exported(trained, tmp_path)), **change}
    arrays = {name: array for name, array in arrays.items() if array is not None}
    assert words in predict(trained, tmp_path, arrays, *flags, code=2)
    predict(trained, tmp_path, arrays, *flags, "--extrapolate", code=0 if can_extrapolate else 2)


def test_a_scale_factor_that_too_few_runs_reached_is_refused(job):
    job.write(TRAINING, simulation={"seeds": list(range(20)), "scale_factors": [0.04, 0.064]}).run(code=3)
    coarse = coarsened(exported(job, job.folder))
    predict(job, job.folder, coarse)
    assert "under 95%" in predict(job, job.folder, {**coarse, "a": 0.064}, code=2)


def test_without_a_model_the_prior_interpolates(trained, tmp_path):
    row = trained.table("evaluation").query("method == 'prior' and a == 0.04").iloc[0]
    fine = exported(trained, tmp_path, run=row.run_id)
    answer = predict(None, tmp_path, coarsened(fine), "--factor", 4)
    assert oracle.density_error(answer["psi"], fine["psi"]) == pytest.approx(row.density_error, rel=1e-2)
    bare = {name: fine[name][COARSE] for name in ("psi", "potential")}
    assert "--set box_mpc_h=" in predict(None, tmp_path, bare, "--factor", 4, "--a", 0.04, code=2)


def test_an_evolution_model_answers_from_the_initial_conditions(job):
    job.write(TRAINING, simulation={"scale_factors": [START, 0.03, 0.04]}, train={"task": "evolution"}).run()
    row = job.table("evaluation").query("method == 'model'").iloc[0]
    start, truth = (exported(job, job.folder, a, row.run_id) for a in (START, row.a))
    answer = predict(job, job.folder, {"psi": 3 * start["psi"]}, "--a", 0.03)
    assert oracle.density_error(answer["psi"], truth["psi"]) == pytest.approx(row.density_error, rel=1e-2)
    assert "the starting a" in predict(job, job.folder, truth, "--a", 0.04, code=2)
    for late in ({"psi": truth["psi"]}, {"psi": truth["psi"], "a": START}):
        assert "its flow is that of a = 0.03" in predict(job, job.folder, late, "--a", 0.04, code=2)


def test_evaluate_scores_only_seeds_that_the_model_never_saw(job):
    job.write(TRAINING).run()
    own, other = job.table("evaluation"), job.beside("other")
    other.write(simulation={**TRAINING["simulation"], "seeds": list(range(5, 13))}).run()
    assert "the solver takes" in psistream("evaluate", job.out, "--dataset", other.out).stdout
    card = json.loads((job.out / "model/model.json").read_text())
    unseen = set(range(5, 13)) - {*card["training_seeds"], *card["validation_seeds"]}
    scores = job.table("evaluation").query("method == 'model' and dataset == '../other'")
    assert sorted(scores.run_id) == sorted(3 * [f"seed-{seed:04}" for seed in unseen]) and len(unseen) < 8
    assert "other" not in job.run().stdout and job.table("evaluation").query("dataset == ''").equals(own)
    wide = job.beside("wide").write(simulation={"box_mpc_h": 1.1, "seeds": [50]})
    wide.run()
    assert "box_mpc_h" in psistream("evaluate", job.out, "--dataset", wide.out, code=2).stderr
    assert "no trained model" in psistream("evaluate", wide.out, code=2).stderr


def test_spectra_and_distributions_match_numpy(trained):
    def own(table):
        return trained.table(table).query(f"run_id == '{run_id}' and snapshot == 2 and method == 'fourier'")

    run_id, grid = trained.table("evaluation").run_id[0], oracle.Grid(32)
    truth = trained.open(run_id).psi[2].values.astype(complex)
    found, true = (np.abs(psi) ** 2 - 1 for psi in (oracle.resample(truth[COARSE], 32), truth))
    power, true_power, both = (oracle.power_spectrum(delta, grid)[1][:3] for delta in (found, true, found + true))
    shells = own("evaluation_spectra")[:3]
    assert np.allclose(shells.power_ratio, power / true_power, rtol=1e-3)
    assert np.allclose(shells.correlation, (both - power - true_power) / 2 / np.sqrt(power * true_power), atol=1e-3)
    counts = np.histogram(np.log10(found + 1).clip(-4, 4), 80, (-4, 4))[0]
    assert np.allclose(own("evaluation_pdf").share, counts[counts > 0] / 32**3, atol=1e-4)


@pytest.mark.parametrize("task", ["super-resolution", "evolution"])
def test_the_papers_weights_give_the_same_answer_in_pytorch(job, task):
    simulation = {"grid": 16, "scale_factors": [START, 0.015, 0.02]}
    job.write(TRAINING, simulation=simulation, train={"task": task, "network": "paper", "channels": 3}).run()
    card, is_evolution = json.loads((job.out / "model/model.json").read_text()), task == "evolution"
    mu, sigma = (np.array(card["scaling"][name])[:, None, None, None] for name in ("mu", "sigma"))

    def scaled(arrays):
        return 2 * (np.arcsinh([arrays["psi"].real, arrays["psi"].imag, arrays["potential"]]) - mu) / sigma - 1

    source = exported(job, job.folder, START) if is_evolution else coarsened(exported(job, job.folder, 0.015))
    a, (first, last) = 0.017 if is_evolution else 0.015, card["condition_range"]
    network = (torch_peer.Evolution if is_evolution else torch_peer.SuperResolution)(3).double()
    network.load_state_dict(load_file(job.out / "model/weights.safetensors"))
    fields, s = scaled(source), torch.tensor([2 * np.log(a / first) / np.log(last / first) - 1])
    expected = network(torch.tensor(fields)[None], s)[0].detach().numpy()
    if is_evolution:
        # The peer has the gain for one realization.
        expected = fields + (expected - fields) * card["output_gain"] / 0.1
    assert np.abs(scaled(predict(job, job.folder, source, "--a", a)) - expected).max() < 1e-4


@pytest.mark.parametrize("factor", [0.95, 1.02, 1.15])
def test_a_potential_that_is_too_large_or_small_is_refused(trained, tmp_path, factor):
    coarse = coarsened(exported(trained, tmp_path))
    message = predict(trained, tmp_path, coarse | {"potential": factor * coarse["potential"]}, code=2)
    assert float(message.split("factor of about ")[1].split()[0]) == pytest.approx(factor, abs=0.005)


@pytest.mark.parametrize("downsample", ["mean", "spectral"])
def test_so_is_one_that_was_averaged_or_truncated(trained, tmp_path, downsample):
    def coarsen(array):
        return array.reshape([8, 4] * 3).mean((1, 3, 5)) if downsample == "mean" else oracle.resample(array, 8)

    coarse = {name: coarsen(array) if array.ndim else array for name, array in exported(trained, tmp_path).items()}
    flags = ["--factor", 4, "--downsample", downsample]
    assert predict(None, tmp_path, coarse, *flags)["seed"] == 1
    assert "factor" in predict(None, tmp_path, coarse | {"potential": 1.15 * coarse["potential"]}, *flags, code=2)


def test_unresolved_snapshots_are_not_trained_on_scored_or_taken_as_input(job):
    simulation = {"seeds": list(range(20)), "scale_factors": [0.04, 0.06]}
    (stopping := job.beside("stopping").write(TRAINING, simulation=simulation)).run(code=3)
    job.write(TRAINING, simulation=simulation | {"allow_unresolved": True}).run()
    assert len(job.table("snapshots")) == 40 > len(stopping.table("snapshots"))
    assert job.weights() == stopping.weights() and job.contents()["evaluation"] == stopping.contents()["evaluation"]
    run_id = job.table("runs").query("status == 'unresolved'").run_id.iloc[0]
    command = ["predict", job.out, job.out, "--run", run_id, "--a", 0.06, "--out", job.folder / "answer.npz"]
    assert "unresolved" in psistream(*command, code=2).stderr
    assert "unresolved" in predict(job, job.folder, coarsened(exported(job, job.folder, 0.06, run_id)), code=2)


def test_the_range_is_that_of_the_cases_that_were_trained_on(job):
    # Seeds 0 and 2 are trained on, and seed 4 is held out.
    job.write(TRAINING, simulation={"seeds": None}, initial={"spectrum": None}, train={"steps": 2})
    cases = [("light", 1e-22, 0), ("middle", 2e-22, 2), ("heavy", 3e-22, 4)]
    text = "[[case]]\nname = '{}'\ncosmology.axion_mass_ev = {}\nsimulation.seeds = [{}]\n"
    job.file.write_text(job.file.read_text() + "".join(text.format(*case) for case in cases))
    job.run()
    coarse = coarsened(exported(job, job.folder, run="light_seed-0000"))
    predict(job, job.folder, coarse | {"axion_mass_ev": 1.5e-22})
    assert "training had 1e-22 to 2e-22" in predict(job, job.folder, coarse | {"axion_mass_ev": 3e-22}, code=2)


def test_a_models_own_folder_and_an_earlier_one_predict(job):
    job.write(TRAINING, train={"steps": 5}).run()
    coarse = coarsened(exported(job, job.folder))
    first = predict(job, job.folder, coarse)["psi"]
    job.write(TRAINING).run()
    second = predict(job, job.folder, coarse)["psi"]
    shutil.copytree(job.out / "model", job.folder / "passed on")
    for path, expected in {"job/model-1": first, "job/model": second, "passed on": second}.items():
        assert np.array_equal(predict(SimpleNamespace(out=job.folder / path), job.folder, coarse)["psi"], expected)
    before = job.table("evaluation")
    assert "not saved" not in psistream("evaluate", job.out / "model-1").stdout
    assert job.table("evaluation").equals(before)


def test_a_model_that_is_worse_than_a_baseline_says_so_everywhere(job):
    summary = job.write(TRAINING, train={"network": "paper", "steps": 1}, report={}).run().stdout
    answer = ["predict", job.out, job.out, "--run", "seed-0001", "--a", 0.04, "--out", job.folder / "answer.npz"]
    texts = [
        summary,
        (job.out / "report.html").read_text(),
        psistream("evaluate", job.out).stdout,
        psistream(*answer).stdout,
    ]
    assert all("worse than the" in text for text in texts)


def test_a_from_disk_model_joins_its_runs_and_keeps_its_scores_when_the_dataset_is_remade(job):
    job.write(simulation=TRAINING["simulation"]).run()
    (learner := job.beside("learner").write(base={}, train={**TRAINING["train"], "dataset": "job"})).run()
    own = learner.table("evaluation")
    sql = "SELECT count(*) FROM evaluation JOIN runs USING (run_id) JOIN snapshots USING (run_id, snapshot)"
    assert psistream("query", learner.out, sql, "--format", "csv").stdout.split()[-1] == str(len(own))
    psistream("verify", learner.out)

    shutil.rmtree(job.out)
    job.write(simulation=TRAINING["simulation"], initial={"fixed_amplitude": True}).run()
    assert "in ../job, which is not the model's own" in psistream("evaluate", learner.out).stdout
    scores = learner.table("evaluation")
    assert scores.query("dataset == ''").equals(own) and set(scores.dataset) == {"", "../job"}
    assert psistream("query", learner.out, sql, "--format", "csv").stdout.split()[-1] == str(len(own))
    (third := job.beside("third")).run()
    assert "runs of its own" in psistream("run", learner.file, "--out", third.out, code=2).stderr
    psistream("report", learner.out)
    page = (learner.out / "report.html").read_text()
    assert "Scores on ../job" in page and "has been moved or remade" in page


def test_a_read_only_folder_is_evaluated_and_reported_on(trained):
    # Root may write anywhere, so it runs these as a user who may not.
    with tempfile.TemporaryDirectory() as name:
        folder, user = Path(name), {"user": 65534, "group": 65534} if os.geteuid() == 0 else {}
        shutil.copytree(trained.out, folder / "theirs")
        binary = shutil.copy(BINARY, folder)
        subprocess.run(["chmod", "-R", "a+rX,a-w", folder / "theirs"], check=True)
        folder.chmod(0o777)
        for verb in ("verify", "report", "evaluate"):
            done = subprocess.run([binary, verb, "theirs"], cwd=folder, capture_output=True, text=True, **user)
            assert done.returncode == 0, done.stderr
        assert "not saved" in done.stdout and (folder / "theirs-report/report.html").exists()
        subprocess.run(["chmod", "-R", "u+w", folder], check=True)
