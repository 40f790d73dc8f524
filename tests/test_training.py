"""The streaming trainer and its scores."""

import json
import os
import pty
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file

import oracle
from product import BINARY, TRAINING

BASELINES = ["trilinear", "fourier", "carrier", "poisson"]


def test_the_model_beats_its_prior_and_every_baseline_on_seeds_that_it_never_saw(job):
    simulation = {"seeds": list(range(200, 230)), "scale_factors": [0.04]}
    done = job.write(simulation=simulation, train={"channels": 8, "steps": 400}).run()
    assert done.stderr.index("training has begun") < done.stderr.index("simulate: 30/30 runs")
    scores = job.table("evaluation").merge(job.table("runs"), on="run_id")
    means = scores.groupby("method").density_error.mean()
    assert all(means["model"] < 0.9 * means[method] for method in ["prior", *BASELINES])
    card = json.loads((job.out / "model/model.json").read_text())
    assert set(scores.seed) == set(card["held_out_seeds"]) and scores.split_key.max() < 0.2
    assert sorted(card["training_seeds"] + card["validation_seeds"] + card["held_out_seeds"]) == simulation["seeds"]
    history = job.table("training")
    assert list(history.step) == list(range(1, 401)) and history.validation_loss.count() > 5
    assert load_file(job.out / "model/weights.safetensors")["stem.weight"].shape == (8, 8, 3, 3, 3)
    assert "weights.safetensors" in done.stdout and "\x1b" not in done.stderr


def test_the_baselines_and_their_scores_match_the_oracle(job):
    job.write(TRAINING).run()
    scores = job.table("evaluation").query("snapshot == 2")
    run_id = scores.run_id.iloc[0]
    scores = scores[scores.run_id == run_id].set_index("method")
    run, grid, universe = job.open(run_id).isel(time=2), oracle.Grid(32), oracle.Universe()
    truth = run.psi.values.astype(complex)
    psi, potential = truth[::4, ::4, ::4], run.potential.values[::4, ::4, ::4].astype(float)
    trilinear, along = psi, (np.arange(32) % 4 / 4)[:, None, None]
    for _ in range(3):
        below = np.repeat(trilinear, 4, 0)
        trilinear = np.moveaxis((1 - along) * below + along * np.roll(below, -4, 0), 0, 2)
    true_power = oracle.power_spectrum(np.abs(truth) ** 2 - 1, grid)[1]
    for method, estimate in {
        "trilinear": trilinear,
        "fourier": oracle.resample(psi, 32),
        "carrier": oracle.carrier_interpolation(psi, potential, 32, universe, 0.04),
        "poisson": oracle.poisson_interpolation(psi, potential, grid, universe, 0.04),
    }.items():
        ratio = oracle.power_spectrum(np.abs(estimate) ** 2 - 1, grid)[1] / true_power
        power_error = np.abs(ratio - 1)[true_power > 1e-6 * true_power.max()].mean()
        expected = [oracle.density_error(estimate, truth), oracle.psi_error(estimate, truth), power_error]
        assert list(scores.loc[method, ["density_error", "psi_error", "power_error"]]) == pytest.approx(expected, 1e-2)


@pytest.mark.parametrize("replay_mib", [1024, 10])
def test_streaming_following_reading_and_keeping_nothing_give_the_same_weights(job, replay_mib):
    train = {**TRAINING["train"], "replay_mib": replay_mib}
    simulation = {**TRAINING["simulation"], "seeds": list(range(16))}
    job.write(simulation=simulation, train=train).run()

    fleeting = job.beside("fleeting").write(simulation=simulation, train=train, store={"keep_snapshots": False})
    fleeting.run("--threads", 1)
    assert not (fleeting.out / "runs").exists() and len(fleeting.table("snapshots")) == 48
    assert fleeting.table("evaluation").equals(job.table("evaluation"))
    (fleeting.out / "model/weights.safetensors").unlink()
    fleeting.run()

    follower, reader = (job.beside(name).write(base={}, train={**train, "dataset": "made"}) for name in "fr")
    following, made = follower.start(), job.beside("made").write(simulation=simulation)
    made.run("--shard", "1/2")
    assert following.poll() is None
    made.run("--shard", "0/2")
    assert following.wait(timeout=60) == 0
    reader.run("--threads", 3)
    assert job.weights() == fleeting.weights() == follower.weights() == reader.weights()


def test_an_abandoned_dataset_is_named_and_not_waited_for_forever(job):
    job.write(simulation=TRAINING["simulation"]).run("--shard", "0/2")
    learner = job.beside("learner").write(base={}, train={**TRAINING["train"], "dataset": "job", "wait_seconds": 0.3})
    assert "seed-0001" in learner.run(code=1).stderr


def test_other_settings_train_a_new_model_and_keep_the_old_one(job):
    job.write(TRAINING).run()
    first = job.weights()
    job.run("--set", "train.steps=5")
    assert (job.out / "model-1/weights.safetensors").read_bytes() == first != job.weights()
    assert len(job.table("training")) == 5 and (job.out / "model-1/evaluation.parquet").exists()


def test_unresolved_runs_are_trained_around_and_bias_no_mean(job):
    job.write(TRAINING, simulation={"seeds": list(range(20)), "scale_factors": [0.04, 0.064]})
    summary = job.run(code=3).stdout
    scores = job.table("evaluation").query("method == 'poisson'")
    assert 0 < (scores.a == 0.064).sum() < (scores.a == 0.04).sum()
    [line] = [line for line in summary.splitlines() if "poisson" in line]
    assert float(line.split()[1]) == pytest.approx(scores.query("a == 0.04").density_error.mean(), rel=0.01)


def test_a_terminal_gets_a_bar_for_each_stage(job):
    ours, theirs = pty.openpty()
    command = [BINARY, "run", job.write(TRAINING, train={"steps": 300}).file, "--out", job.out]
    with subprocess.Popen(command, stderr=theirs, stdout=theirs, env={**os.environ, "TERM": "xterm"}):
        shown = b""
        while b"Finished" not in shown and b"error:" not in shown:
            shown += os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    assert all(
        word in shown.decode(errors="ignore") for word in ("simulate", "store", "train", "evaluate", "█", "left")
    )
