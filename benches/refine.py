"""A model for refine against waves that it has never seen.

python benches/refine.py small-box [--seeds 0 1 ...] [--grid 384] [--model models/refine]
python benches/refine.py twice-the-box [--seeds 100 101 ...]
python benches/refine.py generative --model out/generative/model [--seeds 0 1 ...] [--sigma8 2]
"""

from __future__ import annotations

import argparse
import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from harness import BINARY, ROOT, Finished, measured, pipeline, run, scratch, timed

sys.path.append(str(ROOT / "tests"))
import oracle

CELLS_PER_MPC_H = 64
PEAKS = (100, 1000)
ERRORS = ["density_error", "void_error", "filament_error", "halo_error", "seconds"]
DENSITY = 'store.fields=["density"]'
# The particles' peaks at about the times when the wave's is 100 to 300.
PARTICLE_PEAKS = (36, 46, 58)


def collapse_time(folder: str, seed: int, sigma8: float | None, *settings: str) -> float:
    """When a coarse wave run first has a peak of 100. That run is unresolved, and only says when to look."""
    times = (np.geomspace(0.1, 0.5, 54) * (0.8 / sigma8 if sigma8 else 1)).round(5).tolist()
    rough = run(folder, None, False, *settings, grid=96, seeds=[seed], scale_factors=times, allow_unresolved=True)
    snapshots = rough.table("snapshots")
    return float(snapshots.a[snapshots.max_density > PEAKS[0]].min())


def scored_waves(folder: str, model: Path, seeds: list[int], grid: int, sigma8: float | None) -> Iterator[Finished]:
    """Each seed's wave run with the model's scores, if it has a resolved snapshot whose peak is in range."""
    settings = [f"cosmology.sigma8={sigma8}"] if sigma8 else []
    for seed in seeds:
        times = (collapse_time(folder, seed, sigma8, *settings) * np.array([0.96, 1.0, 1.04])).round(5).tolist()
        if not np.isnan(times[0]):
            wave = run(folder, None, True, DENSITY, *settings, grid=grid, seeds=[seed], scale_factors=times)
            if wave.table("runs").snapshots[0] and wave.table("snapshots").max_density.between(*PEAKS).any():
                # Scores are saved only for a folder's own model.
                shutil.copytree(model, wave.out / "model", ignore=shutil.ignore_patterns("*.parquet"))
                timed("evaluate", wave.out, "--dataset", wave.out, "--extrapolate")
                yield wave
                continue
        print(f"seed {seed} has no resolved snapshot with such a peak", flush=True)


def in_range(wave: Finished, table: str) -> pd.DataFrame:
    rows = wave.table(table).merge(wave.table("snapshots")[["snapshot", "max_density"]])
    return rows[rows.max_density.between(*PEAKS)].assign(seed=wave.table("runs").seed[0], wave_seconds=wave.seconds)


def small_box(folder: str, model: Path, seeds: list[int], grid: int) -> None:
    rows = pd.concat(in_range(wave, "evaluation") for wave in scored_waves(folder, model, seeds, grid, None))
    print(rows.pivot(index=["seed", "max_density"], columns="method", values="density_error").to_string())
    print(f"{rows.seed.nunique()} seeds; a wave run takes {rows.wave_seconds.mean():.0f} s")
    print(rows.groupby(["method", "seed"])[ERRORS].mean().groupby("method").mean())


def generative(folder: str, model: Path, seeds: list[int], sigma8: float) -> None:
    spectra, bins = [], []
    for wave in scored_waves(folder, model, seeds, 256, sigma8):
        # The wave's own `spectra` is null where it cannot be trusted, so no such shell is compared.
        spectra.append(in_range(wave, "evaluation_spectra").merge(wave.table("spectra"), on=["snapshot", "k"]))
        bins.append(in_range(wave, "evaluation_pdf"))
    shells, cells = pd.concat(spectra), pd.concat(bins)
    truth = shells.query("method == 'model'").groupby("k").power.mean()
    last = truth.index[truth < 1e-3 * truth.max()].min()
    shells = shells.assign(found=shells.power * shells.power_ratio)
    sums = shells.groupby(["k", "method"])[["found", "power"]].sum()
    snapshots = shells.groupby(["seed", "snapshot"]).ngroups
    print(f"{shells.seed.nunique()} seeds and {snapshots} snapshots; P(k) has fallen a thousandfold at k = {last:.0f}")
    print(f"The mean P(k) over the wave's:\n{(sums.found / sums.power).unstack().round(3).to_string()}")
    shells = shells[shells.k <= last]
    worst = (shells.power_ratio - 1).abs().groupby([shells.method, shells.seed, shells.snapshot]).max()
    print(f"Each snapshot's worst shell:\n{worst.groupby('method').describe().round(3)}")
    shares = cells.pivot_table(index="density", columns="method", values="share", aggfunc="sum").fillna(0) / snapshots
    masses = shares[shares.index > PEAKS[0]].mul(shares.index[shares.index > PEAKS[0]], axis=0).sum()
    print(f"The mass above a density of {PEAKS[0]}, over the wave's:\n{(masses / masses.truth).round(3)}")
    shares = shares[shares.truth > 1e-4]
    print(f"The share of the cells in each bin, over the wave's:\n{shares.div(shares.truth, axis=0).round(3)}")


def fitting_times(folder: str, seed: int, grid: int) -> list[float]:
    """The times of the `PARTICLE_PEAKS` in 2 Mpc/h, or none unless `plan` expects the grid to hold until the second."""
    file = pipeline(folder, box_mpc_h=2.0, grid=grid, seeds=[seed], scale_factors=[0.235])
    holds = min(json.loads(measured(BINARY, "plan", file, "--json")[2])["runs"][0]["resolved_until"], 0.235)

    def peaks(times: list[float]) -> pd.Series:
        particles = {"solver": "particle-mesh", "box_mpc_h": 2.0, "grid": 2 * CELLS_PER_MPC_H, "seeds": [seed]}
        return run(folder, None, False, DENSITY, **particles, scale_factors=times).table("snapshots").max_density

    if peaks([holds])[0] < PARTICLE_PEAKS[1]:
        return []
    times = (holds * np.linspace(0.6, 1, 11)).tolist()
    return sorted(set(np.interp(np.log(PARTICLE_PEAKS), np.log(peaks(times).cummax()), times).round(5).tolist()))


def twice_the_box(folder: str, model: Path, seeds: list[int], count: int = 4, grid: int = 640) -> None:
    """The first `count` seeds that fit, each at its last resolved snapshot with a peak of 100 to 300."""
    for seed in seeds:
        if not count or not (times := fitting_times(folder, seed, grid)):
            continue
        box = {"box_mpc_h": 2.0, "seeds": [seed]}
        wave = run(folder, None, True, DENSITY, "store.restart_seconds=3600", **box, grid=grid, scale_factors=times)
        snapshots = wave.table("snapshots") if wave.table("runs").snapshots[0] else pd.DataFrame({"max_density": []})
        print(f"seed {seed}: peaks of {snapshots.max_density.round().tolist()} in {wave.seconds:.0f} s", flush=True)
        if (chosen := snapshots[snapshots.max_density.between(100, 300)]).empty:
            continue
        count, last = count - 1, chosen.iloc[-1]
        side = 2 * CELLS_PER_MPC_H
        truth = oracle.smooth_to_mesh(wave.snapshot(last.snapshot).density.values, side)

        def error(density: np.ndarray, truth: np.ndarray = truth) -> float:
            return float(np.linalg.norm(density - truth) / np.linalg.norm(truth - 1))

        cheap = run(folder, None, True, solver="particle-mesh", **box, grid=side, scale_factors=[last.a])
        refined = cheap.predicted(model)
        own, seconds = error(refined.snapshot().density.values), cheap.seconds + refined.seconds
        print(f"  a = {last.a}: particles {error(cheap.snapshot().density.values):.2%}, refined {own:.2%}", end="")
        print(f" in {cheap.seconds:.2f} + {refined.seconds:.2f} s", flush=True)
        for coarser in range(256, grid, 64):
            settings = {"grid": coarser, "scale_factors": [last.a], "allow_unresolved": True}
            other = run(folder, None, True, DENSITY, "store.restart_seconds=3600", **box, **settings)
            gap = error(oracle.smooth_to_mesh(other.snapshot().density.values, side))
            print(f"  {coarser}³: {gap:.2%} in {other.seconds:.0f} s, or {other.seconds / seconds:.0f}×", flush=True)
            if gap <= own:
                break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["small-box", "twice-the-box", "generative"])
    parser.add_argument("--model", type=Path, default=ROOT / "models/refine")
    parser.add_argument("--seeds", nargs="*", type=int)
    parser.add_argument("--grid", type=int, default=384)
    parser.add_argument("--sigma8", type=float, default=2.0)
    args = parser.parse_args()
    with scratch() as folder:
        if args.job == "small-box":
            small_box(folder, args.model, args.seeds or list(range(18)), args.grid)
        elif args.job == "twice-the-box":
            twice_the_box(folder, args.model, args.seeds or list(range(100, 1000)))
        else:
            generative(folder, args.model, args.seeds or list(range(18)), args.sigma8)
