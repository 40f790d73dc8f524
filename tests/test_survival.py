"""Kills, signals, full disks, damage and several writers. KILLS=100 makes the first test a long one."""

import fcntl
import os
import random
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest

import oracle
from product import BINARY, BLOCK, TRAINING, flip, psistream, wait_until

EAGER = {"store": {"restart_seconds": 0.02}}
# One run that takes a few seconds, with its only snapshot at the end.
LONG = {"simulation": {"grid": 64, "seeds": [0], "scale_factors": [0.05], "steps": 1500}}


def committed(job):
    """Every row so far, with the time of its shard. Reading the tables shows that they are whole."""
    tables = {path.parent.name for path in job.out.glob("catalog/*/*.parquet")}
    rows = {name: job.table(name) for name in tables}.get("snapshots")
    keys = [] if rows is None else list(zip(rows.run_id, rows.snapshot))
    assert len(keys) == len(set(keys))
    return {key: job.shard(*key).stat().st_mtime_ns for key in keys}


def steps_taken(events):
    return [event["steps"] for event in events if event["message"] == "took a step"]


def test_sigkill_at_any_moment_loses_nothing_and_changes_nothing(job):
    began = time.monotonic()
    job.write(TRAINING, EAGER).run()
    took, expected = time.monotonic() - began, job.contents()
    victim, moments, kills = job.beside("victim").write(TRAINING, EAGER), random.Random(0), 0
    while kills < int(os.environ.get("KILLS", 6)):
        shutil.rmtree(victim.out, ignore_errors=True)
        kept = {}
        # The first rerun is killed too.
        for _ in range(2):
            process = victim.start()
            time.sleep(moments.uniform(0, 0.9 * took))
            process.kill()
            kills += process.wait() == -signal.SIGKILL
            kept = {**committed(victim), **kept}
        victim.run()
        assert kept.items() <= committed(victim).items()
        assert victim.contents() == expected


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_a_restart_point_that_the_rerun_uses(job, stop):
    job.write(LONG).run()
    stopped = job.beside("stopped").write(LONG)
    # If the tests run under `nohup`, the process would inherit an ignored SIGHUP.
    command = ["env", "--default-signal=HUP", BINARY, "run", stopped.file, "--out", stopped.out, "-vv"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any("took a step" in line for line in process.stderr)
        process.send_signal(stop)
        process.communicate(timeout=20)
    assert process.returncode == 1

    damaged = job.beside("damaged").write(LONG)
    shutil.copytree(stopped.out, damaged.out)
    flip(damaged.out / "restart/seed-0000.state")
    afresh, resumed = ([event["fields"] for event in each.logs("-vv")] for each in (damaged, stopped))
    assert any("starts again" in event["message"] for event in afresh) and steps_taken(afresh) == [*range(1, 1501)]
    [saved] = [event["steps"] for event in resumed if event["message"] == "resumed from a restart point"]
    assert saved > 0 and steps_taken(resumed) == [*range(saved + 1, 1501)]
    assert stopped.contents() == damaged.contents() == job.contents()


def test_training_goes_on_from_its_checkpoint(job):
    job.write(TRAINING, EAGER, train={"steps": 150})
    process = job.start()
    wait_until((job.out / "model/checkpoint.state").exists)
    process.terminate()
    assert process.wait(timeout=20) == 1
    before = job.table("training")
    job.run()
    assert 0 < len(before) < 150 and job.table("training")[: len(before)].equals(before)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_stops_every_stage_with_its_cause_and_loses_nothing(job):
    job.write(TRAINING).run()
    full = job.beside("full").write(TRAINING, simulation={"seeds": [0]}, train={"holdout": 0})
    full.run()
    kept = committed(full)
    shard = full.write(TRAINING).shard("seed-0006", 1)
    shard.parent.mkdir(parents=True)
    shard.with_name(f".{shard.name}.tmp").symlink_to("/dev/full")
    message = full.run(code=1).stderr
    assert message.count("error:") == 1 and "No space left" in message and "free some disk space" in message
    assert kept.items() <= committed(full).items() and ("seed-0006", 0) in committed(full)
    psistream("verify", full.out)
    shutil.rmtree(full.out / "model-1")
    full.run()
    assert full.contents() == job.contents()


@pytest.mark.parametrize(
    "damage",
    [
        flip,
        lambda path: os.truncate(path, path.stat().st_size - 100),
        os.unlink,
        lambda path: shutil.copy(path.with_name("c.0.0.0.0"), path),
    ],
    ids=["flipped", "truncated", "deleted", "misplaced"],
)
def test_a_damaged_shard_is_caught_by_verify_and_by_training_and_alone_remade(job, damage):
    job.write(simulation=TRAINING["simulation"]).run()
    expected, before = job.contents(), committed(job)
    damage(job.shard("seed-0002", 1))
    learner = job.beside("learner").write(base={}, train={**TRAINING["train"], "steps": 200, "dataset": "job"})
    assert "psistream verify" in learner.run(code=1).stderr
    assert "seed-0002, snapshot 1" in psistream("verify", job.out, code=1).stdout
    job.run()
    psistream("verify", job.out)
    assert job.contents() == expected
    assert [key for key, _ in committed(job).items() - before.items()] == [("seed-0002", 1)]


@pytest.mark.parametrize("file", [f"catalog/snapshots/{BLOCK}", f"catalog/runs/{BLOCK}", "runs/seed-0001.zarr/a/c.0"])
def test_damaged_tables_and_metadata_are_caught_and_remade(job, file):
    job.run()
    expected = job.contents()
    data = (job.out / file).read_bytes()
    (job.out / file).write_bytes(data[:10] + bytes([data[10] ^ 1]) + data[11:])
    assert file in psistream("verify", job.out, code=1).stdout
    job.run()
    assert job.contents() == expected


def test_shards_and_rival_processes_give_the_dataset_of_one_process(job):
    many = {"seeds": list(range(14))}
    job.write(simulation=many).run()
    sharded, rivals = (job.beside(name).write(simulation=many) for name in ("sharded", "rivals"))
    sharded.run("--shard", "1/4")
    assert list(sharded.table("runs").seed) == [1, 5, 9, 13]
    shutil.rmtree(sharded.out)
    processes = [sharded.start("--shard", f"{i}/4") for i in range(4)] + [rivals.start() for _ in range(3)]
    assert [process.wait() for process in processes] == [0] * 7
    assert sharded.contents() == rivals.contents() == job.contents()


def test_under_nohup_a_hangup_changes_nothing(job):
    command = ["nohup", BINARY, "run", job.write(LONG).file, "--out", job.out]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        wait_until((job.out / "runs/seed-0000.zarr/zarr.json").exists)
        process.send_signal(signal.SIGHUP)
    assert process.returncode == 0


@pytest.mark.parametrize("claim", ["_manifest", "_writers", "seed-0001"])
def test_waiting_for_a_lock_says_so_and_can_be_stopped(job, claim):
    (job.out / ".claims").mkdir(parents=True)
    with open(job.out / ".claims" / claim, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with subprocess.Popen(
            [BINARY, "run", job.file, "--out", job.out], stderr=subprocess.PIPE, text=True
        ) as process:
            assert any("waiting" in line for line in process.stderr)
            process.terminate()
            assert process.wait(timeout=20) == 1


def test_reports_take_turns_and_a_signal_stops_one(job):
    job.write(TRAINING, report={}).run()
    reports = [subprocess.Popen([BINARY, "report", job.out], stdout=subprocess.DEVNULL) for _ in range(6)]
    assert [report.wait() for report in reports] == [0] * 6 and not list(job.out.rglob("*.tmp"))
    psistream("verify", job.out)
    # The report waits for this lock, as it would for another report.
    with open(job.out / ".report.html.tmp", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = job.start()
        wait_until(lambda: list(job.out.glob("report/.*.tmp")))
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=20) == 1


def test_a_process_whose_folder_is_replaced_stops_and_leaves_the_new_one_alone(job):
    first = job.write(LONG, simulation={"seeds": [0, 1, 2]}).start("--threads", "1")
    wait_until((job.out / "runs/seed-0000.zarr/zarr.json").exists)
    first.send_signal(signal.SIGSTOP)
    shutil.rmtree(job.out)
    job.write(cosmology={"omega_m": 0.3}).run()
    before = job.times()
    first.send_signal(signal.SIGCONT)
    assert first.wait(timeout=60) == 1 and job.times() == before


def test_replacing_an_input_midway_reaches_no_run(job):
    array = job.folder / "psi.npy"
    np.save(array, 1 + 0.01 * oracle.resample(np.random.default_rng(0).standard_normal((4, 4, 4)), 32) + 0j)
    tables = {"simulation": {"seeds": None, "scale_factors": [0.01]}, "initial": {"spectrum": None, "file": "psi.npy"}}
    job.write(tables, sweep={"simulation.steps": [1000, 1001, 1002]})
    process = job.start("--threads", "1")
    wait_until((job.out / "runs").exists)
    np.save(array, np.ones((32, 32, 32), complex))
    assert process.wait() == 0
    peaks = job.table("snapshots").max_density
    assert peaks.min() > 1.01 and peaks.max() - peaks.min() < 1e-4
