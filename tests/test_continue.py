"""Going on to later times in the same folder, and from a dataset's last states into a new one."""

import random
import re
import shlex
import shutil
import time

import numpy as np
import pytest

import oracle
import psistream as module
from product import TRAINING, digests, flip, psistream

SOLVERS = pytest.mark.parametrize("solver", ["wave", "carrier"])
FIRST, LATER = [0.02, 0.03], [0.02, 0.03, 0.04, 0.05]
# On a grid of 24, either solver stops between the last two.
TOO_LATE = {"wave": [0.01, 0.02, 0.06], "carrier": [0.01, 0.05, 0.135]}


def tables(solver, times, grid=48, **more):
    return {"simulation": {"solver": solver, "grid": grid, "seeds": [0], "scale_factors": times, **more}}


def step_times(job, code=0):
    return [event["fields"]["time"] for event in job.logs("-vv", code=code) if "a step" in event["fields"]["message"]]


def difference(job, other, index):
    found, expected = (each.export("--snapshot", index, "--grid", 64)["psi"] for each in (job, other))
    return max(oracle.density_error(found, expected), oracle.psi_error(found, expected))


@SOLVERS
def test_later_times_go_on_from_the_last_snapshot(job, solver):
    job.write(tables(solver, FIRST)).run()
    shards = {path: stamp for path, stamp in job.times().items() if path.name.endswith(".0.0.0")}
    earlier = job.table("runs").steps[0]
    assert min(step_times(job.write(tables(solver, LATER)))) > FIRST[-1]
    assert shards.items() <= job.times().items()
    (at_once := job.beside("once").write(tables(solver, LATER))).run()
    assert difference(job, at_once, 3) < 1e-4
    run = job.table("runs").iloc[0]
    assert (run.status, run.snapshots, run.continued_from) == ("complete", 4, 0.03) and run.steps > earlier
    assert list(job.open().a.values) == LATER and job.table("snapshots").energy_error.max() < 1e-4
    both = job.table("spectra").merge(at_once.table("spectra"), on=["snapshot", "k"]).dropna()
    assert len(both) > 20 and np.allclose(both.power_x, both.power_y, rtol=0.1)
    psistream("verify", job.out)
    assert "add only later ones" in job.write(tables(solver, [0.02, 0.04, 0.05, 0.06])).run(code=2).stderr


@pytest.mark.parametrize("store", [{"mantissa_bits": 10}, {"fields": ["density"]}, {"keep_snapshots": False}])
def test_a_run_whose_last_snapshot_has_lost_something_is_simulated_again(job, store):
    job.write(tables("wave", FIRST), store=store).run()
    assert min(step_times(job.write(tables("wave", LATER), store=store))) < FIRST[0]
    (at_once := job.beside("once").write(tables("wave", LATER), store=store)).run()
    assert job.table("snapshots").equals(at_once.table("snapshots"))


@SOLVERS
def test_killing_a_continued_run_changes_nothing(job, solver):
    many = FIRST + np.linspace(0.031, 0.05, 30).tolist()
    job.write(tables(solver, FIRST)).run()
    shutil.copytree(job.out, job.folder / "first")
    began = time.monotonic()
    job.write(tables(solver, many)).run()
    took, victim, moments = time.monotonic() - began, job.beside("victim").write(tables(solver, many)), random.Random(0)
    for _ in range(4):
        shutil.rmtree(victim.out, ignore_errors=True)
        shutil.copytree(job.folder / "first", victim.out)
        process = victim.start()
        time.sleep(moments.uniform(0, took))
        process.kill()
        process.wait()
        psistream("verify", victim.out)
        assert all(time > FIRST[-1] for time in step_times(victim))
        assert victim.contents() == job.contents()


def test_runs_that_stopped_or_were_left_out_stay_sound(job):
    job.write(tables("wave", [0.02, 0.064], 32, seeds=list(range(8)))).run(code=3)
    assert set(job.table("runs").status) == {"complete", "unresolved"}
    job.write(tables("wave", [0.02, 0.064, 0.065], 32, seeds=list(range(4)))).run(code=3)
    assert "not finished" in psistream("verify", job.out).stdout
    job.write(tables("wave", [0.02, 0.064, 0.065], 32, seeds=list(range(10)))).run(code=3)
    assert "not finished" not in psistream("verify", job.out).stdout
    assert list(module.open_ensemble(job.out).a) == [0.02]


def test_times_that_no_run_has_reached_can_be_replaced(job):
    job.write(tables("wave", FIRST, 32)).run()
    job.write(tables("wave", [*FIRST, 0.5], 32)).run(code=3)
    job.write(tables("wave", FIRST, 32)).run()
    psistream("verify", job.out)
    job.write(tables("wave", LATER, 32)).run()
    psistream("verify", job.out)
    assert job.table("runs").status[0] == "complete" and list(job.open().a.values) == LATER
    (at_once := job.beside("once").write(tables("wave", LATER, 32))).run()
    assert difference(job, at_once, 3) < 1e-4 and not list(job.out.glob("last_resolved/*"))


def test_a_model_is_trained_again_on_the_later_times(job):
    job.write(TRAINING).run()
    job.write(TRAINING, simulation={"scale_factors": [0.03, 0.035, 0.04, 0.045]}).run()
    assert (job.out / "model-1").exists() and job.table("evaluation").a.max() == 0.045


@SOLVERS
def test_the_advice_goes_on_from_the_last_resolved_state_on_a_finer_grid(job, solver):
    job = job.beside("it's coarse").write(tables(solver, TOO_LATE[solver], 24))
    advice = job.run(code=3).stderr
    parent, before = job.table("runs").iloc[0], digests(job.out)
    assert TOO_LATE[solver][1] < parent.last_resolved <= parent.resolved_until
    flags = shlex.split(re.search(r"--out with (.*?), or end", advice)[1])
    at_once, finer = (job.beside(name).write(tables(solver, TOO_LATE[solver], 24)) for name in ("once", "finer"))
    at_once.run(*flags)
    events = finer.logs("-vv", *shlex.split(re.search(r"last resolved states: (.*)", advice)[1]))
    steps = (event["fields"]["time"] for event in events if "a step" in event["fields"]["message"])
    assert min(steps) > parent.last_resolved
    run = finer.table("runs").iloc[0]
    assert (run.parent, run.continued_from, run.status) == ("../it's coarse", parent.last_resolved, "complete")
    assert difference(finer, job, 1) < 2e-4 and difference(finer, at_once, 2) < 1e-3
    assert digests(job.out) == before
    psistream("run", finer.out / "pipeline.toml", "--out", finer.out)
    shutil.rmtree(job.out)
    expected = finer.export("--snapshot", 2, "--grid", 32)["psi"]
    shutil.rmtree(finer.out / "runs")
    psistream("verify", finer.out, code=1)
    assert "starts from its initial conditions" in finer.run(*flags).stderr
    assert oracle.psi_error(finer.export("--snapshot", 2, "--grid", 32)["psi"], expected) < 1e-3
    psistream("verify", finer.out)
    psistream("report", finer.out)


@pytest.mark.parametrize(("first", "second"), [("wave", "carrier"), ("carrier", "wave")])
def test_one_solver_goes_on_from_the_other(job, first, second):
    job.write(tables(first, FIRST, 32)).run()
    child = job.beside("child").write(tables(second, LATER[2:]), initial={"dataset": "job"})
    assert min(step_times(child)) > FIRST[-1]
    (at_once := job.beside("once").write(tables(second, LATER[2:]))).run()
    assert difference(child, at_once, 1) < 2e-4


def test_a_time_that_the_parent_lacks_is_simulated_from_the_state_before_it(job):
    job.write(tables("wave", LATER)).run()
    child = job.beside("child").write(tables("wave", [0.02, 0.035], 64), initial={"dataset": "job"})
    assert min(step_times(child)) > 0.03 and child.table("runs").continued_from[0] == 0.03


def test_a_snapshot_that_is_barely_resolved_is_made_again_on_the_finer_grid(job):
    """Its error would grow unseen to 2%."""
    times = [0.1, 0.17, 0.22]
    job.write(tables("carrier", times[:2], 24, seeds=[1022])).run()
    assert job.table("snapshots").grid_error[1] > 5e-3
    child = job.beside("child").write(tables("carrier", times, 96, seeds=[1022]), initial={"dataset": "job"})
    (at_once := job.beside("once").write(tables("carrier", times, 96, seeds=[1022]))).run()
    child.run()
    assert child.table("runs").continued_from[0] == 0.1
    assert (
        oracle.worst_error(child.open("seed-1022").envelope[2].values, at_once.open("seed-1022").density[2].values)
        < 2e-3
    )


def test_a_new_case_that_only_has_later_times_is_refused(job):
    job.run()
    longer = job.write(simulation={"scale_factors": LATER}, sweep={"cosmology.omega_m": [0.27]})
    assert "scale_factors" in longer.run(code=2).stderr


def test_a_parent_must_hold_the_same_finished_runs(job):
    job.write(tables("wave", FIRST, seeds=[0, 1])).run("--shard", "0/2")
    child, initial = job.beside("child"), {"dataset": "job"}
    assert (
        "cosmology.omega_m" in child.write(tables("wave", LATER), initial=initial, cosmology={"omega_m": 0.3}).refusal()
    )
    assert "coarser" in child.write(tables("wave", LATER, 32), initial=initial).refusal()
    assert "unfinished" in child.write(tables("wave", LATER, seeds=[1]), initial=initial).refusal()
    assert "no run seed-0002" in child.write(tables("wave", LATER, seeds=[2]), initial=initial).refusal()
    assert "its own" in job.write(tables("wave", FIRST), initial=initial).run(code=2).stderr
    assert "not a psistream folder" in child.write(tables("wave", LATER), initial={"dataset": "none"}).refusal()


@SOLVERS
def test_the_last_resolved_state_is_verified_remade_and_the_same_after_restarts(job, solver):
    job.write(tables(solver, TOO_LATE[solver], 24)).run(code=3)
    expected, state = job.contents(), job.out / "last_resolved/seed-0000.state"
    for damage in (flip, type(state).unlink):
        damage(state)
        assert "last_resolved" in psistream("verify", job.out, code=1).stdout
        job.run(code=3)
        assert job.contents() == expected
    going_on = tables(solver, TOO_LATE[solver], 24, allow_unresolved=True)
    assert min(step_times(job.write(going_on))) > TOO_LATE[solver][1]
    (eager := job.beside("eager").write(going_on, store={"restart_seconds": 0})).run()
    assert eager.table("snapshots").equals(job.table("snapshots"))
    assert eager.table("runs").last_resolved[0] == job.table("runs").last_resolved[0]
