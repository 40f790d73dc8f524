"""Time to a right answer: our whole process beside Jaxion's compiled loop, from one wavefunction.

python benches/answer.py SIDE SEED [SEED ...]

Each seed runs until its edge mass is 1e-4, or for as long as it is resolved. Errors are against an f64 run with
`accuracy = 2` on a grid twice as fine, so they include the grid's own.
"""

from __future__ import annotations

import sys
from pathlib import Path
from statistics import median

import numpy as np

from harness import ROOT, START, first_wavefunction, run, scratch
from jaxion_peer import evolve

sys.path.append(str(ROOT / "tests"))
from oracle import grid_errors, interpolate, psi_error

EDGE_MASS = 1e-4


def end_of(folder: str, n: int, seed: int) -> float:
    trial = np.geomspace(0.1, 0.2, 36) * (n / 128) ** 0.5
    rows = run(folder, keep=False, grid=n, seeds=[seed], scale_factors=trial.tolist()).table("snapshots")
    assert rows.edge_mass.min() < EDGE_MASS and len(rows) < len(trial)
    return float(np.interp(np.log(EDGE_MASS), np.log(rows.edge_mass.cummax() + 1e-30), rows.a))


def compare(folder: str, n: int, seed: int) -> None:
    a, start = end_of(folder, n, seed), first_wavefunction(folder, n, seed)
    single, double = Path(folder, "single.npy"), Path(folder, "double.npy")
    np.save(single, start.astype(np.complex64))
    np.save(double, start)
    truth = run(folder, grid=2 * n, seeds=[seed], scale_factors=[a], precision="f64", accuracy=2).psi(a)

    def errors(psi: np.ndarray) -> str:
        (box, peak), wave = grid_errors(psi, truth), psi_error(interpolate(psi.astype(complex), 2 * n), truth)
        return f"density error {box:.1e}, and {peak:.1e} at the peak; psi error {wave:.1e}"

    times = {}
    for file, precision in [(double, "f64"), (single, "f32")]:
        runs = [run(folder, file, grid=n, scale_factors=[a], precision=precision) for _ in range(3)]
        times[precision], last = median(finished.seconds for finished in runs), runs[-1]
        row, steps = last.table("snapshots").iloc[0], last.table("runs").steps[0]
        print(f"{n}³ seed {seed} to a = {a:.4f}, edge mass {row.edge_mass:.1e}, peak {row.max_density:.0f}")
        print(f"  {precision}: {times[precision]:.3f} s, {steps} steps, {errors(last.psi(a))}")
        print(f"       mass error {row.mass_error:.1e}, energy error {row.energy_error:.1e}", flush=True)
    psi, steps, seconds = evolve(np.load(single), START, a)
    print(f"  Jaxion: {seconds:.1f} s, {steps} steps, {errors(psi)}: {seconds / times['f32']:.0f}× longer", flush=True)


if __name__ == "__main__":
    with scratch() as folder:
        for seed in sys.argv[2:]:
            compare(folder, int(sys.argv[1]), int(seed))
