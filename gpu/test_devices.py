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
only_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="only CUDA needs a toolkit, and tells its free memory")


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


def test_rounding_does_not_add_up_with_the_steps(pair):
    simulation = {"seeds": [20], "scale_factors": [0.03], "steps": 5000}
    pair[0].write(simulation=simulation | {"precision": "f64"}).run()
    pair[1].write(simulation=simulation).run("--device", DEVICE)
    expected, found = (job.open("seed-0020").psi[0].values for job in pair)
    assert oracle.density_error(found, expected) < 3e-4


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
    # The coarse side is no multiple of 4, so a field does not fill the 512 bytes to which CUDA rounds a buffer.
    run_both(pair, "--solver-device", "cpu", simulation={"grid": 24, "scale_factors": [0.015, 0.02]}, train=train)
    tolerance = 0.01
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


def refusal(job, environment, *flags):
    command = [BINARY, "run", job.file, "--out", job.out, "--device", DEVICE, *flags]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 2 and not job.out.exists(), done.stderr
    return done.stderr


def test_a_missing_device_is_refused(pair):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "VK_ICD_FILENAMES": "/none", "VK_DRIVER_FILES": "/none"}
    assert f"no {DEVICE} device" in refusal(pair[1], hidden | {"__EGL_VENDOR_LIBRARY_FILENAMES": "/none"})


@only_cuda
def test_a_missing_toolkit_is_refused(pair):
    assert "the CUDA toolkit in /none cannot compile" in refusal(pair[1], {"CUDA_PATH": "/none"})


@only_cuda
def test_a_compiler_that_is_newer_than_the_driver_is_refused(pair, tmp_path):
    source = "int nvrtcVersion(int *major, int *minor) { *major = 99; *minor = 1; return 0; }"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", tmp_path / "libnvrtc.so"], input=source, text=True, check=True)
    libraries = f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    assert "cannot load what NVRTC 99.1 compiles" in refusal(pair[1], {"LD_LIBRARY_PATH": libraries})


@only_cuda
def test_a_network_that_the_gpu_cannot_hold_is_refused(pair):
    train = {"network": "paper", "channels": 64, "batch": 64, "holdout": 0, "validation": 0}
    job = pair[1].write(simulation={"grid": 256}, train=train)
    assert "of the GPU's memory" in refusal(job, {}, "--solver-device", "cpu")
