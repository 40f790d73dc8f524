"""A GPU against the CPU. `gpu/check` runs these with DEVICE set to cuda or wgpu."""

import os
import signal
import subprocess

import numpy as np
import pytest

import oracle
from product import BINARY, TRAINING, Job, psistream, wait_until

DEVICE = os.environ["DEVICE"]
# A software driver is slow, so it gets a small grid.
SIDE = int(os.environ.get("SIDE", 32))


@pytest.fixture
def pair(tmp_path):
    return Job(tmp_path, "cpu"), Job(tmp_path, "gpu")


def run_both(pair, *flags, **tables):
    pair[0].write(**tables).run()
    pair[1].write(**tables).run("--device", DEVICE, *flags)


def gap(pair):
    expected, found = (job.open().psi.values for job in pair)
    return np.abs(found - expected).max()


@pytest.mark.parametrize("side", [SIDE, 18, 70])
def test_steps_on_a_fixed_grid_match(pair, side):
    steps, end = (100, 0.03) if side == SIDE else (5, 0.01)
    run_both(pair, simulation={"grid": side, "seeds": [0], "scale_factors": [end], "steps": steps})
    assert 0 < gap(pair) < 1e-4


@pytest.mark.parametrize(("precision", "bound"), [("f32", 1e-4), ("f64", 1e-10)])
def test_a_growing_grid_takes_the_same_steps(pair, precision, bound):
    simulation = {"seeds": [0], "scale_factors": [0.02, 0.04], "precision": precision}
    tried = pair[1].write(simulation=simulation).start("--device", DEVICE).wait()
    if tried == 2 and precision == "f64":
        assert "no f64" in pair[1].refusal("--device", DEVICE)
        return
    run_both(pair, simulation=simulation)
    assert 0 < gap(pair) < bound and pair[0].table("runs").steps[0] == pair[1].table("runs").steps[0]
    expected, found = (job.table("snapshots").energy_error for job in pair)
    assert np.allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("network", "task", "physics"),
    [
        ("envelope", "super-resolution", "sp"),
        ("envelope", "evolution", "kdk"),
        ("paper", "super-resolution", "kdk"),
        ("paper", "evolution", "sp"),
    ],
)
def test_training_steps_and_answers_match(pair, network, task, physics):
    train = {"network": network, "task": task, "physics": physics, "physics_gap": 1e-4, "channels": 4, "blocks": 1}
    train |= {"steps": 3, "batch": 1, "holdout": 0.3, "validation": 0}
    run_both(pair, "--solver-device", "cpu", simulation={"grid": 16, "scale_factors": [0.015, 0.02]}, train=train)
    # CUDA's convolutions may round to ten bits.
    tolerance = 0.1 if DEVICE == "cuda" else 0.01
    for table, columns in [
        ("training", ["data_loss", "physics_loss", "gradient_norm"]),
        ("evaluation", ["density_error", "sp_residual", "kdk_residual"]),
    ]:
        expected, found = (job.table(table)[columns] for job in pair)
        assert np.allclose(found, expected, rtol=tolerance, atol=1e-6), f"{found}\n{expected}"
    answers = [pair[1].folder / f"{device}.npz" for device in ("cpu", DEVICE)]
    for answer in answers:
        flags = ["--run", "seed-0001", "--a", 0.02, "--out", answer, "--device", answer.stem]
        psistream("predict", pair[1].out, pair[1].out, *flags)
    assert oracle.psi_error(*(np.load(answer)["psi"].astype(complex) for answer in answers)) < tolerance / 100


def test_a_checkpoint_moves_between_devices(pair):
    tables = {"train": {"channels": 4, "blocks": 1, "steps": 40}, "store": {"restart_seconds": 0}}
    pair[0].write(TRAINING, **tables).run()
    process = pair[1].write(TRAINING, **tables).start("--device", DEVICE, "--solver-device", "cpu")
    wait_until((pair[1].out / "model/checkpoint.state").exists)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 1
    begun = pair[1].table("training")
    pair[1].run()
    expected, found = (job.table("training") for job in pair)
    assert found[: len(begun)].equals(begun) and np.allclose(found.data_loss, expected.data_loss, rtol=0.05)


def test_a_missing_device_is_refused(pair):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "VK_ICD_FILENAMES": "/none", "VK_DRIVER_FILES": "/none"}
    hidden |= {"__EGL_VENDOR_LIBRARY_FILENAMES": "/none"}
    command = [BINARY, "run", pair[1].file, "--out", pair[1].out, "--device", DEVICE]
    done = subprocess.run(command, env=os.environ | hidden, capture_output=True, text=True)
    assert done.returncode == 2 and f"no {DEVICE} device" in done.stderr and not pair[1].out.exists()
