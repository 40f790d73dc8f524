"""The errors that time steps make: their length in a collapse, and their rounding in f32.

python benches/time_errors.py
"""

from __future__ import annotations

import sys
from collections.abc import Iterator

import numpy as np

from harness import ROOT, run, scratch

sys.path.append(str(ROOT / "tests"))
from oracle import density_error, near_peak

# The grid, the box, sigma8 and the seeds.
HALOS = [(64, 0.4, 8.0, range(60, 66)), (128, 0.55, 2.0, range(60, 66)), (256, 1.0, 0.8, range(60, 62))]


def peak_errors(folder: str, n: int, box: float, sigma8: float, seed: int) -> Iterator[float]:
    """Within two cells of the peak, against `accuracy = 3`. One snapshot to a run leaves the steps at their longest."""
    amplitude, settings = f"cosmology.sigma8={sigma8}", {"grid": n, "box_mpc_h": box, "seeds": [seed]}
    limit = run(folder, None, False, amplitude, scale_factors=[0.8], **settings).table("runs").resolved_until[0]
    times = (limit * np.linspace(0.93, 0.99, 4)).tolist()
    exact = run(folder, None, True, amplitude, scale_factors=times, accuracy=3, allow_unresolved=True, **settings)
    for a, truth in [(a, exact.psi(a)) for a in times]:
        own = run(folder, None, True, amplitude, scale_factors=[a], allow_unresolved=True, **settings).psi(a)
        peak = near_peak(truth, 2)
        yield density_error(own[peak], truth[peak])


if __name__ == "__main__":
    with scratch() as folder:
        for n, box, sigma8, seeds in HALOS:
            errors = [error for seed in seeds for error in peak_errors(folder, n, box, sigma8, seed)]
            print(f"{n}³, L = {box}: the worst of {len(errors)} peaks is {max(errors):.2%} out", flush=True)
        for n, a in [(32, 0.04), (48, 0.05)]:
            single, double = (
                run(folder, grid=n, seeds=[0], scale_factors=[a], steps=10_000, precision=precision).psi(a)
                for precision in ("f32", "f64")
            )
            print(f"{n}³ to a = {a} in 10,000 steps: f32 is {density_error(single, double):.1e} out", flush=True)
