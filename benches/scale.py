"""Memory on a large grid, many snapshots, and how well `plan` foresees a run.

python benches/scale.py [memory] [snapshots] [plan]
"""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from harness import BINARY, pipeline, run, scratch, timed


def memory(folder: str) -> None:
    n = 512
    file = pipeline(folder, grid=n, seeds=[0], scale_factors=[0.00782, 0.00783, 0.00784], grow_grid=False)
    peak = timed("run", file, "--out", Path(folder, "large"), "--set", "store.restart_seconds=0")[1]
    print(f"{n}³ on its full grid, with restart points: peak {peak / 1e6:.0f} MB, {peak / n**3:.1f} B a cell")


def snapshots(folder: str) -> None:
    for seeds, count in [(2, 4), (8, 10), (80, 10), (8, 100)]:
        close = np.linspace(0.0798, 0.0803, count).tolist()
        finished = run(folder, grid=128, seeds=list(range(seeds)), scale_factors=close)
        print(f"{seeds} runs of {count} snapshots: {finished.seconds:.1f} s, peak {finished.peak_bytes / 1e6:.0f} MB")


def plan(folder: str) -> None:
    def foreseen() -> dict:
        return json.loads(subprocess.check_output([BINARY, "plan", Path(folder, "bench.toml"), "--json"]))

    for n, box, count in [(64, 1.0, 20), (128, 1.0, 20), (96, 2.0, 20), (256, 1.0, 3)]:
        found = run(folder, keep=False, grid=n, box_mpc_h=box, seeds=list(range(count)), scale_factors=[0.5])
        expected = np.array([row["resolved_until"] for row in foreseen()["runs"]])
        errors = np.abs(expected / found.table("runs").sort_values("seed").resolved_until - 1)
        print(f"{n}³, L = {box}: {(errors < 0.1).sum()} of {count} within 10% on a, the worst by {errors.max():.0%}")
    for n, count, ends in [(64, 20, [0.06]), (128, 1, [0.12]), (128, 8, [0.08, 0.09, 0.1]), (256, 1, [0.18])]:
        took = run(folder, grid=n, seeds=list(range(count)), scale_factors=ends).seconds
        planning = timed("plan", pipeline(folder, grid=n, seeds=list(range(count)), scale_factors=ends))[0]
        print(f"{count} at {n}³: planned {foreseen()['total']['seconds']:.2f} s in {planning:.2f} s, took {took:.2f} s")


if __name__ == "__main__":
    with scratch() as scratch_folder:
        for part in (memory, snapshots, plan):
            if part.__name__ in sys.argv or len(sys.argv) == 1:
                part(scratch_folder)
