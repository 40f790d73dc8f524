"""The Python module, and the manual's recipes as they are written."""

import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import psistream as module
from product import BINARY, ROOT, SMALL_ZOOM, TRAINING, psistream
from psistream.torch import Snapshots


def test_every_recipe_in_the_manual_runs(tmp_path):
    psistream("init", "quickstart", cwd=tmp_path)
    small = ["simulation.grid=32", "simulation.seeds=[0,1,2,3,4,5]", "simulation.scale_factors=[0.03]", "train.steps=5"]
    psistream("run", "quickstart.toml", *(flag for setting in small for flag in ("--set", setting)), cwd=tmp_path)
    psistream("init", "large-box", cwd=tmp_path)
    psistream("run", "large-box.toml", "--set=simulation.box_mpc_h=1", "--set=simulation.grid=32", cwd=tmp_path)
    psistream("init", "zoom", cwd=tmp_path)
    psistream("run", "zoom.toml", *SMALL_ZOOM, cwd=tmp_path)
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    recipes = [recipe for page in pages for recipe in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)]
    paths = {"PATH": f"{Path(BINARY).parent}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT / "python")}
    assert len(recipes) >= 6
    # As on macOS and in later Pythons, where a loader's workers import the script afresh.
    spawn = 'import multiprocessing\nmultiprocessing.set_start_method("spawn", force=True)\n'
    for recipe in recipes:
        (tmp_path / "recipe.py").write_text(spawn + recipe)
        command = [sys.executable, "recipe.py"]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | paths, capture_output=True, text=True)
        assert done.returncode == 0 and "nan" not in done.stdout.lower(), recipe + done.stdout + done.stderr


def test_unfinished_and_unresolved_slots_are_never_given(job):
    job.write(simulation={"seeds": list(range(20)), "scale_factors": [0.04, 0.064]}).run("--shard", "0/2", code=3)
    ensemble, samples = module.open_ensemble(job.out), Snapshots(job.out, None)
    assert list(ensemble.seed) == list(range(0, 20, 2)) and list(ensemble.a) == [0.04]
    assert np.isfinite(ensemble.psi).all() and np.array_equal(ensemble.psi[1, 0], job.open("seed-0002").psi[0])
    assert 10 < len(samples) == len(job.table("snapshots")) < 20
    assert all(sample["psi"].isfinite().all() for sample in samples)
    job.shard().unlink()
    with pytest.raises(OSError, match="psistream verify"):
        samples[0]
    psistream("verify", job.out, code=1)
    assert list(module.open_ensemble(job.out).seed) == list(range(2, 20, 2))


def test_the_split_is_the_models(job):
    train = {"steps": 1, "holdout": 0.4, "validation": 0.25}
    job.write(TRAINING, simulation={"seeds": list(range(20))}, train=train).run()
    (learner := job.beside("learner").write(base={}, train={**train, "holdout": 0.1, "dataset": "job"})).run()
    for own, part in itertools.product((job, learner), ("training", "validation", "held-out")):
        card = json.loads((own.out / "model/model.json").read_text())
        seeds = {int(sample["seed"]) for sample in Snapshots(own.out, part)}
        assert sorted(seeds) == list(module.runs(own.out, part).seed) == card[f"{part.replace('-', '_')}_seeds"]
    assert len(module.runs(job.out, "held-out", holdout=0.1)) < len(module.runs(job.out, "held-out"))


@pytest.mark.parametrize("task", ["super-resolution", "evolution"])
def test_so_is_a_split_by_time(job, task):
    simulation = {"grid": 16, "seeds": [0], "scale_factors": {"from": 1 / 128, "to": 0.012, "count": 20}}
    job.write(simulation=simulation, train={"task": task, "steps": 1, "channels": 2, "split": "time"}).run()
    scored = sorted(job.table("evaluation").a.unique())
    assert list(Snapshots(job.out, "held-out").rows.a) == list(module.open_ensemble(job.out, "held-out").a) == scored
    assert not set(Snapshots(job.out).rows.a) & set(scored)
    with pytest.raises(ValueError, match="holds out times"):
        module.runs(job.out, "held-out")


def test_odd_folder_names_and_the_files_that_macos_leaves_change_nothing(job):
    job.out = job.folder / "seed=7" / "a::b [1]"
    job.run()
    for path in list(job.out.rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
    assert list(module.open_ensemble(job.out).load().seed) == [0, 1] and len(list(Snapshots(job.out, None))) == 4
    psistream("verify", job.out)


def test_a_sweep_needs_its_case_only_where_coordinates_differ(job):
    job.write(sweep={'"simulation.box_mpc_h"': [1.0, 1.1]}).run()
    with pytest.raises(ValueError, match="box_mpc_h-1.1"):
        module.open_ensemble(job.out)
    assert module.open_ensemble(job.out, case="box_mpc_h-1.1").sizes["run"] == 2
