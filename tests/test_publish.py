"""`psistream copy`, and the dataset card."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from product import ROOT, TINY, digests, flip, psistream

ODD = "SELECT run_id FROM runs WHERE seed % 2 = 1"
PUBLISH = {
    "title": "Boxes <b>| and * stars",
    "authors": ["A group", "[x](http://example.org)"],
    "license": "CC-BY-4.0",
    "doi": "https://doi.org/10.5281/zenodo.0000000",
}


def copy(job, *flags, code=0):
    return psistream("copy", job.out, "--out", job.folder / "part", *flags, code=code)


def test_a_copy_is_the_dataset_that_those_runs_would_make_and_needs_no_other(job):
    tables = {"simulation": {"seeds": list(range(6)), "scale_factors": [0.03, 0.06]}, "halos": {}}
    job.write(tables).run(code=3)
    copy(job, "--runs", ODD)
    shutil.rmtree(job.out)
    part, odd = job.beside("part"), job.beside("odd").write(tables, simulation={"seeds": [1, 3, 5]})
    odd.run(code=3)
    assert part.contents() == odd.contents() and list(part.out.glob("last_resolved/*"))
    assert "not finished" not in psistream("verify", part.out).stdout
    job.beside("learner").write(base={}, train={"task": "evolution", "dataset": "part", "steps": 2, "holdout": 0}).run()


def test_a_copy_resumes_mends_and_takes_no_damage_along(job):
    job.write(base=TINY, sample={"cosmology.sigma8": {"from": 0.6, "to": 1.0}}).run()
    copy(job, "--runs", ODD)
    part = job.beside("part")
    before, kept = digests(part.out), part.shard("seed-0003").stat().st_mtime_ns
    flip(part.shard("seed-0001"))
    psistream("verify", part.out, code=1)
    copy(job, "--runs", ODD)
    assert digests(part.out) == before and part.shard("seed-0003").stat().st_mtime_ns == kept
    assert list(part.table("runs").sigma8) == list(job.table("runs").sigma8[1::2])
    psistream("halos", job.out)
    copy(job, "--runs", ODD)
    assert part.table("snapshots").halos.notna().all()
    flip(job.shard("seed-0002"))
    assert "psistream verify" in copy(job, code=1).stderr and "seed-0002" not in set(part.table("runs").run_id)


@pytest.mark.parametrize(
    ("sql", "message"),
    [(f"{ODD} AND false", "returns no run"), ("SELECT * FROM rnus", "rnus"), ("SELECT run_id FROM runs", "itself")],
)
def test_a_copy_that_would_make_no_dataset_is_refused(job, sql, message):
    job.write(base=TINY).run()
    out = job.out if message == "itself" else job.folder / "part"
    assert message in psistream("copy", job.out, "--runs", sql, "--out", out, code=2).stderr
    assert not (job.folder / "part").exists()


@pytest.mark.parametrize("keep", [True, False])
def test_the_card_describes_the_dataset_and_its_recipe_runs(job, keep):
    sample = {"cosmology.sigma8": {"from": 0.6, "to": 1.0}}
    simulation = {"seeds": list(range(20))}
    job.write(base=TINY, simulation=simulation, sample=sample, publish=PUBLISH, store={"keep_snapshots": keep}).run()
    card = (job.out / "README.md").read_text()
    assert r"# Boxes \<b\>\| and \* stars" in card and r"\[x\]" in card and "<b>" not in card
    assert "- DOI: 10.5281/zenodo.0000000" in card and "Runs: 20. Snapshots: 40." in card
    assert f"| held-out | below 0.2 | {(job.table('runs').split_key < 0.2).sum()} |" in card
    assert ("km2 s-2" in card) == keep and "sampled evenly" in card
    [recipe] = re.findall(r"```python\n(.*?)```", card, re.S)
    subprocess.run(
        [sys.executable, "-c", recipe], cwd=job.out, env=os.environ | {"PYTHONPATH": str(ROOT / "python")}, check=True
    )

    copy(job, "--runs", ODD)
    part = (job.folder / "part/README.md").read_text()
    assert "Runs: 10." in part and "- DOI" not in part and "Part of the dataset with the DOI: 10.5281" in part
    (job.out / "README.md").write_text("Mine.")
    assert "left alone" in job.run().stderr and (job.out / "README.md").read_text() == "Mine."
