"""The particle-mesh solver against linear theory, the carrier solver and JaxPM.

python benches/particles.py linear|carrier|jaxpm [--grid 128] [--seeds 60 61 62]
"""

from __future__ import annotations

import argparse
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import xarray

from harness import ROOT, Finished, measured, run, scratch, timed

LARGE_BOX = 500.0
# JaxPM's own examples start here.
PEER_START = 0.1


def large_box(folder: str, grid: int, seed: int, *settings: str, **simulation: Any) -> Finished:
    """A run to today with the built-in spectrum."""
    path, out = Path(folder, "large.toml"), Path(folder, "out")
    table = {"solver": "particle-mesh", "box_mpc_h": LARGE_BOX, "grid": grid, "seeds": [seed], "scale_factors": [1.0]}
    lines = [f"{key} = {json.dumps(value)}" for key, value in (table | simulation).items()]
    path.write_text(
        "\n".join(["cosmology = { h = 0.7, omega_b = 0.045 }", "store.fields = ['density']", "[simulation]", *lines])
    )
    shutil.rmtree(out, ignore_errors=True)
    return Finished(out, *timed("run", path, "--out", out, *(f"--set={setting}" for setting in settings)))


def linear(folder: str, grid: int, seed: int) -> str:
    spectra = large_box(folder, grid, seed, "cosmology.sigma8=0.01", "initial.fixed_amplitude=true").table("spectra")
    return f"P/P_linear in the first shells: {np.round((spectra.power / spectra.linear_power)[:3].tolist(), 4)}"


def carrier(folder: str, grid: int, seed: int) -> str:
    settings: dict[str, Any] = {"box_mpc_h": 4.0, "grid": grid, "seeds": [seed], "scale_factors": [0.05]}
    own, wave = (run(folder, solver=solver, **settings).table("spectra") for solver in ("particle-mesh", "carrier"))
    gap = (own.power / wave.power - 1)[wave.k <= 8].abs().max(skipna=False)
    return f"the largest |P/P_carrier − 1| for k ≤ 8: {gap:.2%}"


def jaxpm(folder: str, grid: int, seed: int, python: str) -> str:
    start = f"initial.redshift={1 / PEER_START - 1}"
    first = large_box(folder, grid, seed, start, 'store.fields=["particles"]', scale_factors=[PEER_START])
    arrays = xarray.open_zarr(next((first.out / "runs").iterdir())).isel(time=0)
    vectors = {
        name: np.stack([arrays[f"{name}_{axis}"] for axis in "xyz"], -1)
        for name in ("displacement", "particle_velocity")
    }
    particles = Path(folder, "particles.npz")
    np.savez(particles, displacement=vectors["displacement"], velocity=vectors["particle_velocity"])
    own = min((large_box(folder, grid, seed, start) for _ in range(3)), key=lambda finished: finished.seconds)
    power = own.table("spectra").power[: grid // 8].to_numpy()
    lines = [f"{own.seconds:.2f} s in {own.table('runs').steps[0]} steps, for the whole process"]
    for mesh_factor, steps, compensated in [(1, 10, False), (1, 5, True), (1, 10, True), (2, 10, False)]:
        flags = [particles, LARGE_BOX, PEER_START, mesh_factor, steps, int(compensated)]
        seconds, _, output = measured(python, ROOT / "benches/jaxpm_peer.py", *flags)
        peer = json.loads(output.splitlines()[-1])
        gap = np.abs(np.array(peer["power"][: len(power)]) / power - 1).max()
        lines.append(
            f"JaxPM, mesh {mesh_factor * grid}, {steps} steps, {'compensated' if compensated else 'as it is'}: "
            f"P(k) within {gap:.2%}; {seconds:.1f} s in all ({seconds / own.seconds:.1f}×), "
            f"and {peer['seconds']:.1f} s for its steps alone ({peer['seconds'] / own.seconds:.1f}×)"
        )
    return "\n  ".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("against", choices=["linear", "carrier", "jaxpm"])
    parser.add_argument("--grid", type=int, default=128)
    parser.add_argument("--seeds", nargs="*", type=int, default=[60, 61, 62])
    parser.add_argument(
        "--python", default=sys.executable, help="one that has jaxpm, which needs a newer JAX than Jaxion"
    )
    args = parser.parse_args()
    for seed in args.seeds:
        with scratch() as folder:
            if args.against == "jaxpm":
                result = jaxpm(folder, args.grid, seed, args.python)
            else:
                result = {"linear": linear, "carrier": carrier}[args.against](folder, args.grid, seed)
        print(f"seed {seed}: {result}", flush=True)
