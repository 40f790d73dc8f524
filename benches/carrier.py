"""The carrier solver's speed and accuracy.

python benches/carrier.py wave [SEED ...]           4 Mpc/h to a = 0.05, against the wave solver
python benches/carrier.py large GRID [SEED ...]     10 Mpc/h to a = 0.07; `finer` also runs a grid 1.5 times as fine
python benches/carrier.py collapse [SEED ...]       where it stops in 1 and 2 Mpc/h, against the wave solver
python benches/carrier.py order [SEED ...]          convergence in time

The solver's constants were set on seeds from 1000, and its forecast also on 0 to 6.
"""

from __future__ import annotations

import json
import sys
from typing import Any

import numpy as np
import zarr

from harness import BINARY, ROOT, Finished, measured, pipeline, run, scratch

sys.path.append(str(ROOT / "tests"))
from oracle import density_error, interpolate, psi_error, worst_error

# The box, the carrier's grid and the wave's.
COLLAPSE_CASES = [(1.0, 32, 192), (1.0, 48, 256), (2.0, 32, 384)]


def stored(done: Finished, name: str, index: int = -1) -> np.ndarray:
    [group] = (done.out / "runs").iterdir()
    return np.asarray(zarr.open_array(group / name, mode="r")[index])


def carrier(folder: str, *settings: str, **simulation: Any) -> Finished:
    return run(folder, None, True, *settings, solver="carrier", **simulation)


def cost(done: Finished) -> str:
    return f"{done.seconds:.2f} s, {done.peak_bytes / 1e6:.0f} MB"


def against_the_wave(folder: str, seed: int) -> None:
    """Each side is the smallest of its list whose errors are under 2e-4 in the density and 1e-3 in psi."""
    simulation: dict[str, Any] = {"box_mpc_h": 4.0, "seeds": [seed], "scale_factors": [0.05], "allow_unresolved": True}
    plan = measured(BINARY, "plan", "--json", pipeline(folder, grid=16, **simulation))[2]
    needed = json.loads(plan)["total"]["grid_needed"]
    sides = [side for side in (320, 384, 448, 512, 576, 640, 720) if side > 0.65 * needed]
    finest = next((side for side in sides if side >= needed), sides[-1])
    converged = run(folder, None, True, "store.fields=['psi']", grid=finest, accuracy=2, precision="f64", **simulation)
    # The errors are taken on 128³ nodes, which all the runs can be sampled on.
    truth = converged.psi(0.05, 128)
    print(f"seed {seed}: the truth is {finest}³, with a grid error of {converged.table('snapshots').grid_error[0]:.0e}")
    for solver, grids in (("carrier", [64, 80, 96]), ("wave", [side for side in sides if side <= finest])):
        for grid in grids:
            repeats = [run(folder, solver=solver, grid=grid, **simulation) for _ in range(5 if grid < 128 else 1)]
            done = sorted(repeats, key=lambda each: each.seconds)[len(repeats) // 2]
            psi = done.psi(0.05, 128)
            errors = density_error(psi, truth), psi_error(psi, truth)
            print(f"  {solver} {grid}³: {cost(done)}; density {errors[0]:.1e}, psi {errors[1]:.1e}", flush=True)
            if errors[0] < 2e-4 and errors[1] < 1e-3:
                break


def large_box(folder: str, grid: int, seed: int, with_finer: bool) -> None:
    simulation: dict[str, Any] = {"box_mpc_h": 10.0, "seeds": [seed], "scale_factors": [0.07]}
    done = carrier(folder, grid=grid, **simulation)
    row = done.table("runs").iloc[0]
    print(f"seed {seed}, {grid}³: {row.status} at a = {row.resolved_until:.4f}; {cost(done)}", flush=True)
    if with_finer:
        simulation |= {"scale_factors": [1 / 128, 0.07], "allow_unresolved": True}
        done = carrier(folder, "store.fields=['envelope']", grid=grid, **simulation)
        spectra, envelope = done.table("spectra"), stored(done, "envelope")
        first, last = ((rows.power / rows.linear_power).to_numpy() for _, rows in spectra.groupby("snapshot"))
        print(f"  mass error {done.table('snapshots').mass_error.max():.0e}; growth over linear: {(last / first)[:4]}")
        simulation["scale_factors"] = [0.07]
        truth = stored(carrier(folder, "store.fields=['density']", grid=3 * grid // 2, **simulation), "density")
        in_box = density_error(interpolate(envelope, len(truth)), np.sqrt(truth))
        print(f"  against {len(truth)}³: {in_box:.1e} over the box, {worst_error(envelope, truth):.1e} at worst")


def collapse(folder: str, seed: int) -> tuple[float, float]:
    """The worst error of a resolved snapshot, and the share of a by which the run stops before its error is 1%."""
    box, grid, wave_grid = COLLAPSE_CASES[seed % len(COLLAPSE_CASES)]
    simulation: dict[str, Any] = {"box_mpc_h": box, "seeds": [seed]}
    limit = carrier(folder, grid=grid, scale_factors=[1.0], **simulation).table("runs").resolved_until[0]
    times = (limit * np.array([0.9, 0.97, 0.995, 1.04, 1.09, 1.16])).tolist()
    simulation |= {"scale_factors": times, "allow_unresolved": True}
    own = carrier(folder, grid=grid, **simulation)
    limit, mass_errors = own.table("runs").resolved_until[0], own.table("snapshots").mass_error
    envelopes, errors = [stored(own, "envelope", index) for index in range(len(times))], []
    wave = run(folder, None, True, "store.fields=['density']", grid=wave_grid, **simulation)
    step = max(wave_grid // (4 * grid), 1)
    for index, envelope in enumerate(envelopes):
        errors.append(worst_error(envelope, stored(wave, "density", index)[::step, ::step, ::step]))
    kept = np.searchsorted(times, limit, "right")
    wrong_at = np.interp(np.log(0.01), np.log(np.maximum.accumulate(errors)), times)
    worst, early = max(errors[:kept]), 1 - limit / wrong_at
    wave_error = wave.table("snapshots").grid_error[np.searchsorted(times, wrong_at)]
    print(
        f"seed {seed}, {box} Mpc/h, {grid}³: stops at {limit:.4f}, {early:.1%} early; worst error {worst:.2%}; "
        f"mass {mass_errors[:kept].max():.0e}; the wave's own grid error is {wave_error:.0e}",
        flush=True,
    )
    return worst, early


def order(folder: str, seed: int) -> None:
    simulation: dict[str, Any] = {"box_mpc_h": 4.0, "grid": 48, "seeds": [seed], "scale_factors": [0.04]}
    *ends, truth = (carrier(folder, steps=n, precision="f64", **simulation).psi(0.04, 48) for n in (16, 32, 64, 256))
    errors = np.array([psi_error(end, truth) for end in ends])
    print(f"seed {seed}: errors {errors} after 16, 32 and 64 steps, of order {np.log2(errors[:-1] / errors[1:])}")


if __name__ == "__main__":
    name, numbers = sys.argv[1], [int(word) for word in sys.argv[2:]]
    with scratch() as scratch_folder:
        if name in ("large", "finer"):
            for each in numbers[1:] or range(50, 56):
                large_box(scratch_folder, numbers[0], each, name == "finer")
        elif name == "collapse":
            worst_errors, margins = zip(*(collapse(scratch_folder, each) for each in numbers or range(50, 74)))
            print(f"worst error {max(worst_errors):.2%}; the median run stops {np.median(margins):.1%} early")
        else:
            for each in numbers or range(50, 53):
                {"wave": against_the_wave, "order": order}[name](scratch_folder, each)
