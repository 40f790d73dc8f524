"""Using a trained model: `evaluate`, `predict`, and its weights in another framework."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import oracle
import torch_peer
from product import START, TRAINING, Job, psistream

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


def test_evaluate_scores_only_seeds_that_the_model_never_saw(job):
    job.write(TRAINING).run()
    own, other = job.contents()["evaluation"], job.beside("other")
    other.write(simulation={**TRAINING["simulation"], "seeds": list(range(5, 13))}).run()
    assert "the solver takes" in psistream("evaluate", job.out, "--dataset", other.out).stdout
    card = json.loads((job.out / "model/model.json").read_text())
    unseen = set(range(5, 13)) - {*card["training_seeds"], *card["validation_seeds"]}
    scores = job.table("evaluation").query("method == 'model'")
    assert sorted(scores.run_id) == sorted(3 * [f"seed-{seed:04}" for seed in unseen]) and len(unseen) < 8
    job.run()
    assert job.contents()["evaluation"] == own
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
