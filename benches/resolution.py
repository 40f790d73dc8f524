"""What "resolved" and a value in `spectra` are worth, against a grid twice as fine.

python benches/resolution.py [SEED ...]

The estimate's margins were set on seeds from 1000. A high sigma8 in a small box makes a halo on a small grid.
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from harness import ROOT, run, scratch

sys.path.append(str(ROOT / "tests"))
from oracle import Universe, grid_errors, interpolate

# The grid, the box and sigma8.
CASES = [(16, 1.0, 0.8), (32, 1.0, 0.8), (64, 1.0, 0.8), (96, 2.0, 0.8), (128, 1.0, 0.8)]
CASES += [(32, 0.4, 8.0), (64, 0.4, 8.0), (128, 0.55, 2.0)]


def over_a_dynamical_time(folder: str, n: int, box: float, psi: np.ndarray, start: float, end: float) -> float:
    """The error at `end`, when both grids go on from one state."""
    ends, file = [], Path(folder, "state.npy")
    for state in (psi, interpolate(psi, 2 * n)):
        np.save(file, state)
        settings = {"grid": len(state), "box_mpc_h": box, "scale_factors": [end], "allow_unresolved": True}
        ends.append(run(folder, file, True, f"initial.redshift={1 / start - 1}", **settings).psi(end))
    return max(grid_errors(*ends))


def measure(folder: str, n: int, box: float, sigma8: float, seed: int) -> dict[str, float] | None:
    settings, amplitude = {"box_mpc_h": box, "seeds": [seed], "allow_unresolved": True}, f"cosmology.sigma8={sigma8}"
    probe = run(folder, None, False, amplitude, grid=n, box_mpc_h=box, seeds=[seed], scale_factors=[1.0])
    limit = probe.table("runs").resolved_until[0]
    if limit > 0.8:
        return None
    times = (limit * np.geomspace(0.88, 1.24, 13)).tolist()
    own = run(folder, None, True, amplitude, grid=n, scale_factors=times, **settings)
    limit, fields, spectra = own.table("runs").resolved_until[0], [own.psi(a) for a in times], own.table("spectra")
    last = np.searchsorted(times, limit, "right") - 1
    fine = run(folder, None, True, amplitude, grid=2 * n, scale_factors=times, **settings)
    errors = np.array([max(grid_errors(psi, fine.psi(a))) for psi, a in zip(fields, times)])
    shells = spectra.merge(fine.table("spectra"), on=["snapshot", "k"], suffixes=("", "_true"))
    peak, universe = float(np.abs(fields[last]).max() ** 2), Universe()
    # That of the halo round the peak, at a quarter of its density.
    before = universe.advance(times[last], -1 / np.sqrt(universe.poisson * times[last] * max(peak / 4, 10)))
    state = run(folder, None, True, amplitude, grid=n, scale_factors=[before], **settings).psi(before)
    return {
        "peak": peak,
        "error": errors[: last + 1].max(),
        "restarted": over_a_dynamical_time(folder, n, box, state, before, times[last]),
        "early": 1 - limit / np.interp(np.log(0.01), np.log(np.maximum.accumulate(errors)), times),
        "shell": (shells.power / shells.power_true - 1).abs().max(),
    }


if __name__ == "__main__":
    with scratch() as scratch_folder:
        for case in CASES:
            found = (measure(scratch_folder, *case, int(seed)) for seed in sys.argv[1:] or range(50, 56))
            rows = pd.DataFrame([row for row in found if row])
            print(
                f"{case}, {len(rows)} seeds, peaks to {rows.peak.max():.0f}: worst error {rows.error.max():.2%}, or "
                f"{rows.restarted.max():.2%} from one state; stops {rows.early.min():.0%} to {rows.early.max():.0%} "
                f"before 1%; worst shell {rows.shell.max():.1%}",
                flush=True,
            )
