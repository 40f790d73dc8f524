"""Every verb's wall time, on a tiny job and on one with ten times the quickstart's runs.

python benches/verbs.py
"""

from __future__ import annotations

import os
import subprocess
import time
from pathlib import Path

import numpy as np

from harness import BINARY, ROOT, scratch, timed

QUICKSTART = ROOT / "pipelines/quickstart.toml"
JOBS = {
    "tiny": ["simulation.grid=32", "simulation.seeds=[0,1,2,3,4]", "simulation.scale_factors=[0.04]", "train.steps=10"],
    "large": ["simulation.seeds={from=0,count=600}"],
}


def show(name: str, *arguments: object) -> None:
    print(f"  {name:14}{timed(*arguments)[0]:8.2f} s", flush=True)


def every_verb(settings: list[str], a: float) -> None:
    flags = [flag for setting in settings for flag in ("--set", setting)]
    show("plan", "plan", QUICKSTART, *flags)
    for name in ("run", "run again"):
        show(name, "run", QUICKSTART, "--out", "out", *flags)
    show("query", "query", "out", "SELECT k, avg(power) FROM spectra JOIN runs USING (run_id) GROUP BY k")
    for verb in ("verify", "evaluate", "report"):
        show(verb, verb, "out")
    show("export", "export", "out", "--run", "seed-0000", "--a", a, "--out", "fine.npz")
    np.savez("coarse.npz", **{name: np.load("fine.npz")[name][::4, ::4, ::4] for name in ("psi", "potential")})
    show("predict", "predict", "out", "coarse.npz", "--a", a, "--out", "answer.npz")
    runs = len(list(Path("out/runs").iterdir()))
    listed = (f"[[snapshot]]\nfile = 'fine.npz'\nrun = 'run{run}'\na = {a}\n" for run in range(runs))
    Path("import.toml").write_text("box_mpc_h = 1.0\n[cosmology]\n" + "".join(listed))
    show("import", "import", "import.toml", "--out", "imported")


if __name__ == "__main__":
    refused = ["run", str(QUICKSTART), "--set", "simulation.grid=33"]
    for name, arguments in {"--help": ["--help"], "a refusal": refused}.items():
        began = time.perf_counter()
        subprocess.run([BINARY, *arguments], capture_output=True)
        print(f"{name}: {time.perf_counter() - began:.3f} s")
    for job, settings in JOBS.items():
        with scratch() as folder:
            os.chdir(folder)
            print(job)
            every_verb(settings, 0.04 if job == "tiny" else 0.06)
    with scratch() as folder:
        os.chdir(folder)
        many = [
            "simulation.grid=32",
            "simulation.seeds={from=0,count=1000}",
            "simulation.scale_factors=[0.02,0.03,0.04]",
        ]
        timed("run", ROOT / "pipelines/ensemble.toml", "--out", "out", *(f for key in many for f in ("--set", key)))
        print(f"1,000 runs, with a page of {Path('out/report.html').stat().st_size / 1e6:.1f} MB")
        show("report", "report", "out")
