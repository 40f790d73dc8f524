"""The paper's two networks, trained for up to an hour on one core, with and without physics.

python benches/paper_hour.py
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import xarray

from harness import ROOT, Finished, scratch, timed

# In fundamental modes of the box.
LARGE_SCALES = 4.5


def large_scale_error(truth: Path, predicted: Path, run_id: str, a: float) -> float:
    """A snapshot's density error, from the Fourier modes up to `LARGE_SCALES` alone."""
    true_density, density = (
        abs(xarray.open_zarr(folder / f"runs/{run_id}.zarr").psi.swap_dims(time="a").sel(a=a).values) ** 2
        for folder in (truth, predicted)
    )
    modes = np.fft.fftfreq(len(density), 1 / len(density))
    is_large = sum(k**2 for k in np.ix_(modes, modes, modes)) <= LARGE_SCALES**2
    error = np.fft.fftn(density - true_density, norm="ortho")[is_large]
    return float(np.linalg.norm(error) / np.linalg.norm(true_density - 1))


def print_scores(done: Finished) -> None:
    scores = done.table("evaluation")
    print(scores.groupby("method")[["density_error", "psi_error", "sp_residual", "kdk_residual"]].mean())
    predicted = done.predicted(done.out / "model").out
    held_out = scores.query("method == 'model'")[["run_id", "a"]].to_numpy()
    errors = [large_scale_error(done.out, predicted, run_id, a) for run_id, a in held_out]
    print(f"the model's density error on large scales: {np.mean(errors):.2g}", flush=True)


if __name__ == "__main__":
    with scratch() as folder:
        for task in ("super-resolution", "evolution"):
            for physics in ("none", "sp"):
                out, flags = Path(folder, f"{task}-{physics}"), ["--set", f"train.physics={physics}", "--threads", 1]
                done = Finished(out, *timed("run", ROOT / f"pipelines/paper-{task}-hour.toml", "--out", out, *flags))
                print(f"{task}, with physics = {physics}, took {done.seconds / 60:.0f} min")
                print_scores(done)
