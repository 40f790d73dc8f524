"""Zooms against whole boxes of waves, and two zooms on one halo in a large box.

python benches/zoom.py whole-box [--seeds 60 61 62 63 64 65] [--grid 256] [--radius 0.25]
python benches/zoom.py soliton [--radii 0.08 0.1] [--grid 384]
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np

from harness import ROOT, Finished, run, scratch, timed

sys.path.append(str(ROOT / "tests"))
import oracle

TRUE_GRID = 432
# The comparison is made at the last snapshot whose peak density is in this range.
PEAKS = (300, 1000)
TIMES = np.geomspace(0.1, 0.5, 108).round(5).tolist()


def origin_of_peak(folder: str, seed: int, a: float, density: np.ndarray) -> list[float]:
    """Where the particles that end within 0.1 Mpc/h of the peak began."""
    peak = np.array(np.unravel_index(density.argmax(), density.shape))[:, None] / len(density)
    settings = 'store.fields=["particles"]'
    particles = run(
        folder, None, True, settings, solver="particle-mesh", grid=32, seeds=[seed], scale_factors=[a]
    ).snapshot()
    moved = np.array([particles[f"displacement_{axis}"].values.ravel() for axis in "xyz"])
    offsets = (np.indices((32,) * 3).reshape(3, -1) / 32 + moved - peak + 0.5) % 1 - 0.5
    return ((peak + offsets - moved)[:, np.linalg.norm(offsets, axis=0) < 0.1].mean(1) % 1).tolist()


def whole_box(folder: str, seed: int, grid: int, radius: float) -> str:
    rough = run(folder, keep=False, grid=128, seeds=[seed], scale_factors=TIMES, allow_unresolved=True).table(
        "snapshots"
    )
    # A coarse run finds roughly when to look. It is late for a narrow peak.
    times = (rough.a[rough.max_density > PEAKS[0]].iloc[0] * np.linspace(0.95, 1, 4)).round(5).tolist()
    whole = run(folder, None, True, 'store.fields=["density"]', grid=TRUE_GRID, seeds=[seed], scale_factors=times)
    if not whole.table("runs").snapshots[0] or not whole.table("snapshots").max_density.between(*PEAKS).any():
        return f"seed {seed}: the whole box has no resolved snapshot with such a peak"
    truth = whole.table("snapshots").query("@PEAKS[0] <= max_density <= @PEAKS[1]").iloc[-1]
    density = whole.snapshot(truth.snapshot).density.values
    region = f"zoom={{ centre_mpc_h = {origin_of_peak(folder, seed, truth.a, density)}, radius_mpc_h = {radius} }}"
    zoom = run(folder, None, True, region, grid=grid, seeds=[seed], scale_factors=[truth.a], allow_unresolved=True)
    error = oracle.zoom_error(zoom.snapshot(), density, 1.0, 0.1)
    return (
        f"seed {seed}: a = {truth.a}, peak {truth.max_density:.0f}, error {error:.2%}, "
        f"{zoom.table('runs').status[0]}; the whole box has a grid error of {truth.grid_error:.2%}"
    )


def soliton(folder: str, grid: int, radius: float) -> str:
    out = Path(folder, "out")
    settings = [f"--set=zoom.radius_mpc_h={radius}", f"--set=simulation.grid={grid}"]
    finished = Finished(out, *timed("run", ROOT / "pipelines/zoom.toml", "--out", out, *settings))
    halos = finished.table("halos").merge(finished.table("snapshots"))
    # Schive et al. (2014), for 1e-22 eV and h = 1, where Bryan and Norman's overdensity is 360 today.
    least = 4.4e7 * halos.a**-0.75 * (halos.overdensity / 360) ** 0.25
    halos["over_relation"] = halos.core_mass / (0.25 * least ** (2 / 3) * halos.mass ** (1 / 3))
    columns = ["a", "mass", "core_radius", "core_density", "over_relation", "grid_error", "particle_share"]
    status = finished.table("runs").status[0]
    cost = f"{finished.seconds:.0f} s and {finished.peak_bytes / 1e9:.1f} GB"
    return f"radius {radius}: {status} in {cost}\n{halos[columns].to_string()}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["whole-box", "soliton"])
    parser.add_argument("--seeds", nargs="*", type=int, default=[60, 61, 62, 63, 64, 65])
    parser.add_argument("--grid", type=int)
    parser.add_argument("--radius", type=float, default=0.25)
    parser.add_argument("--radii", nargs="*", type=float, default=[0.08, 0.1])
    args = parser.parse_args()
    for seed in args.seeds if args.case == "whole-box" else []:
        with scratch() as folder:
            print(whole_box(folder, seed, args.grid or 256, args.radius), flush=True)
    for radius in args.radii if args.case == "soliton" else []:
        with scratch() as folder:
            print(soliton(folder, args.grid or 384, radius), flush=True)
