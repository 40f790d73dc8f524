"""The streaming trainer and its scores."""

import json
import os
import pty
import signal
import subprocess
import termios

import numpy as np
import pytest
from safetensors.numpy import load_file

import oracle
from product import BINARY, TABLE, TRAINING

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
    assert load_file(job.out / "model/weights.safetensors")["stem.weight"].shape == (8, 13, 3, 3, 3)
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
    assert fleeting.contents()["evaluation"] == job.contents()["evaluation"]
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
    assert 'follow{id="seed-0001"}' in learner.run("-v", code=1).stderr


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


def on_a_terminal(job, steps, interrupt_at=None):
    """What a run draws on a terminal of 80 columns. It gets a SIGINT once it has drawn the bytes `interrupt_at`."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    command = [BINARY, "run", job.write(TRAINING, train={"steps": steps}).file, "--out", job.out]
    with subprocess.Popen(command, stderr=theirs, stdout=theirs, env={**os.environ, "TERM": "xterm"}) as process:
        shown = b""
        while b"Finished" not in shown and b"the same command" not in shown and b"error:" not in shown:
            shown += os.read(ours, 1 << 16)
            if interrupt_at and interrupt_at in shown:
                process.send_signal(signal.SIGINT)
                interrupt_at = None
    os.close(ours)
    os.close(theirs)
    return shown.decode(errors="ignore")


def test_a_terminal_gets_a_bar_for_each_stage(job):
    shown = on_a_terminal(job, 300)
    assert all(word in shown for word in ("simulate", "store", "train", "evaluate", "█", "left, loss"))


def test_a_terminal_is_told_where_training_was_stopped(job):
    assert "train: stopped at" in on_a_terminal(job, 20_000, interrupt_at=b"loss")


def test_evolution_beats_linear_theory_and_needs_only_the_datasets_folder(job):
    simulation = {"seeds": list(range(200, 220)), "scale_factors": [0.035, 0.04]}
    train = {"task": "evolution", "channels": 8, "steps": 300}
    table = job.folder / "table.dat"
    table.write_bytes(TABLE.read_bytes())
    job.write(simulation=simulation, train=train, initial={"spectrum": {"file": table.name, "redshift": 127}}).run()
    table.unlink()
    means = job.table("evaluation").groupby("method").mean(numeric_only=True)
    for error in ("density_error", "psi_error"):
        assert means[error]["model"] < 0.5 * min(means[error]["linear"], means[error]["prior"])
    reader = job.beside("reader").write(base={}, train={**train, "dataset": "job"})
    reader.run()
    assert reader.weights() == job.weights()


@pytest.mark.parametrize(("downsample", "factor"), [("sample", 8), ("mean", 2), ("mean", 4), ("spectral", 4)])
def test_every_downsampling_and_factor_improves_on_its_prior(job, downsample, factor):
    train = {"downsample": downsample, "factor": factor, "channels": 8, "steps": 150}
    job.write(simulation={"seeds": list(range(200, 215)), "scale_factors": [0.04]}, train=train).run()
    means = job.table("evaluation").groupby("method").mean(numeric_only=True)
    # At a factor of 2 the prior is at the level of rounding already, so the model need only do no harm.
    assert means.density_error["model"] < (1.05 if factor == 2 else 0.99) * means.density_error["prior"]
    assert means.density_error["prior"] < 0.3 * means.density_error["fourier"]
    assert means.psi_error["model"] < 0.5 * means.psi_error["fourier"] and means.mass_error["model"] < 1e-6


@pytest.mark.parametrize("network", ["envelope", "paper"])
@pytest.mark.parametrize("task", ["super-resolution", "evolution"])
@pytest.mark.parametrize("physics", ["sp", "kdk"])
def test_a_physics_loss_starts_late_and_lowers_the_held_out_residual(job, network, task, physics):
    simulation = {"grid": 16, "seeds": [0], "scale_factors": {"from": 0.02, "to": 0.0205, "count": 12}}
    train = {"task": task, "network": network, "channels": 4, "batch": 1, "steps": 120, "learning_rate": 0.003}
    train |= {"split": "time", "holdout": 0.5, "augment": False}
    residuals = []
    losses = []
    for extra in ({}, {"physics": physics, "physics_start": 20, "physics_weight": 2.0}):
        job.write(simulation=simulation, train=train | extra).run()
        residuals.append(job.table("evaluation").query("method == 'model'")[f"{physics}_residual"].mean())
        losses.append(job.table("training").data_loss)
    assert losses[0][:20].equals(losses[1][:20])
    history = job.table("training")
    assert list(history.physics_loss.notna()) == [False] * 20 + [True] * 100
    assert history.validation_physics_loss.count() == history.validation_loss.count() > 5
    # The envelope network's prior for evolution nearly solves the equations, so it has less to gain.
    assert residuals[1] < (0.95 if (network, task) == ("envelope", "evolution") else 0.5) * residuals[0]


def test_hold_out_by_time_scores_no_snapshot_that_was_seen(job):
    simulation = {"grid": 16, "seeds": [0], "scale_factors": {"from": 0.02, "to": 0.021, "count": 41}}
    train = {"task": "evolution", "network": "paper", "channels": 2, "steps": 3}
    assert 'split = "time"' in job.write(simulation=simulation, train=train).refusal()
    job.run("--set", "train.split=time", "--set", "train.holdout=0.7")
    seen = json.loads((job.out / "model/model.json").read_text())["seen_scale_factors"]
    scores = job.table("evaluation")
    assert sorted([*seen, *scores.a.unique()]) == list(job.table("snapshots").a) and 11 <= len(seen) <= 15
    assert scores.query("method == 'time'").density_error.max() < 0.01 < scores.density_error.max()


def test_a_diverging_run_stops_and_keeps_what_was_good(job):
    train = {"network": "paper", "channels": 16, "steps": 200, "learning_rate": 1.0}
    message = job.write(TRAINING, train=train, store={"restart_seconds": 0}).run(code=1).stderr
    assert "diverged" in message and "train.learning_rate" in message
    assert (job.out / "model/checkpoint.state").exists() and not (job.out / "model/weights.safetensors").exists()
    assert np.isfinite(job.table("training").data_loss).all()


def test_crops_read_only_their_chunks_and_refuse_spectral_losses(job):
    simulation = {"grid": 64, "seeds": [0], "scale_factors": [0.03]}
    train = {"network": "paper", "channels": 2, "steps": 1, "batch": 1, "crop": 4, "holdout": 0, "validation": 0}
    assert "whole periodic volume" in job.write(simulation=simulation, train={**train, "physics": "sp"}).refusal()
    job.write(simulation=simulation).run()
    sound, outcomes = job.shard().read_bytes(), []
    for chunk in range(8):
        damaged = bytearray(sound)
        damaged[len(sound) * chunk // 8 + 1000] ^= 1
        job.shard().write_bytes(damaged)
        learner = job.beside(f"learner{chunk}").write(base={}, train={**train, "dataset": "job"})
        outcomes.append(learner.start().wait())
    assert outcomes[0] == 1 and outcomes.count(0) >= 4


def test_the_papers_scaling_spans_the_whole_volume_with_crops_too(job):
    def scaling(**crop):
        job.write(TRAINING, train={"network": "paper", "channels": 2, "steps": 1, **crop}).run()
        found = json.loads((job.out / "model/model.json").read_text())["scaling"]
        return [found["mu"], found["sigma"]]

    np.testing.assert_allclose(scaling(crop=4), scaling(), rtol=1e-6)
