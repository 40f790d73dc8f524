"""A model for refine against waves that it has never seen, and in a large box.

python benches/refine.py small-box [--seeds 0 1 ...] [--grid 384] [--model models/refine]
python benches/refine.py large-box [--box 10] [--a 0.1] [--model models/refine]
"""

from __future__ import annotations

import argparse
import shutil
from pathlib import Path

import numpy as np
import pandas as pd

from harness import BINARY, ROOT, Finished, measured, run, scratch, timed

CELLS_PER_MPC_H = 64
PEAKS = (100, 1000)
ERRORS = ["density_error", "void_error", "filament_error", "halo_error", "seconds"]


def collapse_time(folder: str, seed: int) -> float:
    """When a coarse wave run first has a peak of 100. That run is unresolved, and only says when to look."""
    times = np.geomspace(0.1, 0.5, 54).round(5).tolist()
    rough = run(folder, keep=False, grid=96, seeds=[seed], scale_factors=times, allow_unresolved=True)
    snapshots = rough.table("snapshots")
    return float(snapshots.a[snapshots.max_density > PEAKS[0]].min())


def scores(folder: str, model: Path, seed: int, grid: int) -> pd.DataFrame:
    """The rows of `evaluation` for each resolved snapshot of one seed whose peak is in range."""
    times = (collapse_time(folder, seed) * np.array([0.96, 1.0, 1.04])).round(5).tolist()
    if np.isnan(times[0]):
        return pd.DataFrame()
    wave = run(folder, None, True, 'store.fields=["density"]', grid=grid, seeds=[seed], scale_factors=times)
    if not wave.table("runs").snapshots[0] or not wave.table("snapshots").max_density.between(*PEAKS).any():
        return pd.DataFrame()
    # Scores are saved only for a folder's own model.
    shutil.copytree(model, wave.out / "model", ignore=shutil.ignore_patterns("*.parquet"))
    timed("evaluate", wave.out, "--dataset", wave.out, "--extrapolate")
    rows = wave.table("evaluation").merge(wave.table("snapshots")[["snapshot", "max_density"]])
    return rows[rows.max_density.between(*PEAKS)].assign(seed=seed, wave_seconds=wave.seconds)


def small_box(folder: str, model: Path, seeds: list[int], grid: int) -> None:
    found = []
    for seed in seeds:
        found.append(rows := scores(folder, model, seed, grid))
        table = rows.pivot(index="max_density", columns="method", values="density_error") if len(rows) else "no peak"
        print(f"seed {seed}\n{table}", flush=True)
    rows = pd.concat(found)
    print(f"{rows.seed.nunique()} seeds; a wave run takes {rows.wave_seconds.mean():.0f} s")
    print(rows.groupby(["method", "seed"])[ERRORS].mean().groupby("method").mean())


def large_box(folder: str, model: Path, box: float, a: float) -> None:
    settings = {"solver": "particle-mesh", "box_mpc_h": box, "grid": round(CELLS_PER_MPC_H * box), "seeds": [0]}
    # A restart point would copy the particles.
    cheap = run(folder, None, True, "store.restart_seconds=3600", **settings, scale_factors=[a])
    out = Path(folder, "refined")
    seconds, peak_bytes, output = measured(BINARY, "predict", model, cheap.out, "--out", out)
    for name, step in [("particles", cheap), ("predict", Finished(out, seconds, peak_bytes))]:
        peak = step.table("snapshots").max_density[0]
        print(f"{name}: {step.seconds:.0f} s, {step.peak_bytes / 1e9:.1f} GB, a peak of {peak:.0f}")
    print(output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["small-box", "large-box"])
    parser.add_argument("--model", type=Path, default=ROOT / "models/refine")
    parser.add_argument("--seeds", nargs="*", type=int, default=list(range(18)))
    parser.add_argument("--grid", type=int, default=384)
    parser.add_argument("--box", type=float, default=10.0)
    parser.add_argument("--a", type=float, default=0.1)
    args = parser.parse_args()
    with scratch() as folder:
        if args.job == "small-box":
            small_box(folder, args.model, args.seeds, args.grid)
        else:
            large_box(folder, args.model, args.box, args.a)
