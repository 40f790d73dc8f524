"""Runs the release binary on the paper's set-up, for the benchmarks."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray

ROOT = Path(__file__).resolve().parent.parent
BINARY = os.environ.get("PSISTREAM", str(ROOT / "target/release/psistream"))
TABLE = ROOT / "data/axioncamb_m2.5e-22_matterpower_z127.dat"
START = 1 / 128


def scratch() -> tempfile.TemporaryDirectory[str]:
    """On the checkout's disk, since /tmp may be memory."""
    return tempfile.TemporaryDirectory(dir=ROOT / "target")


@dataclass
class Finished:
    out: Path
    seconds: float
    peak_bytes: int

    def table(self, name: str) -> pd.DataFrame:
        return pd.read_parquet(self.out / "catalog" / name)

    def snapshot(self, index: int = -1) -> xarray.Dataset:
        return xarray.open_zarr(next((self.out / "runs").iterdir())).isel(time=index).load()

    def predicted(self, model: Path) -> Finished:
        """Replaces the last prediction beside this folder."""
        out = self.out.with_name("predicted")
        shutil.rmtree(out, ignore_errors=True)
        return Finished(out, *timed("predict", model, self.out, "--out", out))

    def psi(self, a: float, grid: int | None = None) -> np.ndarray:
        file = self.out / "snapshot.npz"
        file.unlink(missing_ok=True)
        flags = ["--grid", grid] if grid else []
        timed("export", self.out, "--run", self.table("runs").run_id[0], "--a", a, "--out", file, *flags)
        return np.load(file)["psi"]


def timed(*arguments: object) -> tuple[float, int]:
    return measured(BINARY, *arguments)[:2]


def measured(*command: object) -> tuple[float, int, str]:
    """The wall time, the peak memory and the output of a whole process."""
    with tempfile.NamedTemporaryFile("r") as peak:
        began = time.perf_counter()
        # GNU time starts the process, since a child of this one would count this one's memory as its own.
        words = ["time", "--quiet", "--format=%M", f"--output={peak.name}", *map(str, command)]
        done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
        seconds = time.perf_counter() - began
        if done.returncode not in (0, 3):
            raise RuntimeError(done.stdout)
        return seconds, int(peak.read()) * 1024, done.stdout


def pipeline(folder: str, file: Path | None = None, keep: bool = True, **simulation: Any) -> Path:
    """Starts from `file`, or else from the axionCAMB table."""
    start = f"file = '{file}'" if file else f"spectrum = {{ file = '{TABLE}', redshift = 127 }}"
    lines = [f"{key} = {json.dumps(value)}" for key, value in {"box_mpc_h": 1.0, **simulation}.items()]
    path = Path(folder, "bench.toml")
    store = f"keep_snapshots = {json.dumps(keep)}"
    path.write_text("\n".join(["[simulation]", *lines, "[initial]", start, "[store]", store]))
    return path


def run(folder: str, file: Path | None = None, keep: bool = True, *settings: str, **simulation: Any) -> Finished:
    """Replaces the last run in `folder`. `settings` are as for `--set`."""
    path, out = pipeline(folder, file, keep, **simulation), Path(folder, "out")
    shutil.rmtree(out, ignore_errors=True)
    os.sync()
    return Finished(out, *timed("run", path, "--out", out, *(f"--set={setting}" for setting in settings)))


def first_wavefunction(folder: str, grid: int, seed: int) -> np.ndarray:
    return run(folder, grid=grid, seeds=[seed], scale_factors=[START], precision="f64", grow_grid=False).psi(START)
