"""A model for refine in a box of 10 Mpc/h, against zooms on three of its peaks.

python benches/refine_large.py [--a 0.12] [--peaks 60 90 200] [--model models/refine]
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np
import xarray

from harness import ROOT, run, scratch

sys.path.append(str(ROOT / "tests"))
import oracle

BOX, SIDE = 10.0, 640
CELL = BOX / SIDE
# The densities are compared within this many cells of a peak. The zoom's wave is whole over the spline's reach beyond.
RADIUS = 5
ZOOM_RADIUS = (RADIUS + 3) * CELL


def cube(density: np.ndarray, node: np.ndarray, radius: int = RADIUS) -> np.ndarray:
    return density[np.ix_(*((first + np.arange(-radius, radius + 1)) % SIDE for first in node))]


def nearest_peaks(density: np.ndarray, heights: list[float]) -> list[np.ndarray]:
    """For each height, the nearest peak that is the highest within 0.4 Mpc/h, so that a zoom there follows it."""
    nodes = list(np.argwhere(density > min(heights) / 2))
    for radius in (1, 26):
        nodes = [node for node in nodes if cube(density, node, radius).max() == density[tuple(node)]]
    return [min(nodes, key=lambda node: abs(np.log(density[tuple(node)] / height))) for height in heights]


def smoothed_zoom(zoom: xarray.Dataset, node: np.ndarray) -> np.ndarray:
    """The zoom's wave, deposited on the mesh's nodes round `node`."""
    density = np.abs(zoom.psi.values) ** 2
    spacing = float(zoom.patch_side) / len(density)
    weights = []
    for corner, first in zip(zoom.corner.values, node, strict=True):
        offsets = (corner + spacing * np.arange(len(density))) / CELL - first - np.arange(-RADIUS, RADIUS + 1)[:, None]
        weights.append(oracle.spline((offsets + SIDE / 2) % SIDE - SIDE / 2) * spacing / CELL)
    return np.einsum("ai,bj,ck,ijk->abc", *weights, density, optimize=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=ROOT / "models/refine")
    parser.add_argument("--a", type=float, default=0.12)
    parser.add_argument("--peaks", nargs="*", type=float, default=[60, 90, 200], help="of the particles")
    parser.add_argument("--grid", type=int, default=320, help="the zoom's largest")
    args = parser.parse_args()
    box = {"box_mpc_h": BOX, "seeds": [0], "scale_factors": [args.a]}
    inside = np.linalg.norm(np.indices((2 * RADIUS + 1,) * 3) - RADIUS, axis=0) <= RADIUS
    with scratch() as folder:
        # A restart point would copy the particles.
        cheap = run(folder, None, True, "store.restart_seconds=3600", solver="particle-mesh", grid=SIDE, **box)
        refined = cheap.predicted(args.model)
        for name, step in [("particles", cheap), ("predict", refined)]:
            peak = step.table("snapshots").max_density[0]
            print(f"{name}: {step.seconds:.0f} s, {step.peak_bytes / 1e9:.1f} GB, a peak of {peak:.0f}")
        row = refined.table("snapshots").iloc[0]
        print(f"{row.halos} halos; {row.out_of_range_share:.2%} of the mass is marked", flush=True)
        particles, prediction = cheap.snapshot().density.values, refined.snapshot()
        fields = particles, prediction.density.values, prediction.out_of_range.values
        places = [(node, *(cube(field, node) for field in fields)) for node in nearest_peaks(particles, args.peaks)]
        del particles, prediction, fields
        for node, *estimates, marks in places:
            region = f"centre_mpc_h = {(node * CELL).tolist()}, scale_factor = {args.a}, radius_mpc_h = {ZOOM_RADIUS}"
            settings = [f"zoom={{ {region}, mesh = 256 }}", "halos={}"]
            zoom = run(folder, None, True, *settings, grid=args.grid, allow_unresolved=True, **box)
            truth, row = smoothed_zoom(zoom.snapshot(), node)[inside], zoom.table("snapshots").iloc[0]
            errors = [np.linalg.norm(estimate[inside] - truth) / np.linalg.norm(truth) for estimate in estimates]
            print(
                f"{node}: the particles' peak is {estimates[0].max():.0f}, and the zoom's {row.max_density:.0f}, or "
                f"{truth.max():.0f} smoothed. It is {zoom.table('runs').status[0]} in {zoom.seconds:.0f} s, with "
                f"{row.halos} halos. Particles {errors[0]:.1%}, refined {errors[1]:.1%}; "
                f"{marks[inside].mean():.0%} of the cells are marked",
                flush=True,
            )
