"""Drives the binary as a user would, and reads what it wrote with the real Python packages."""

import hashlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pandas
import pyarrow.parquet
import xarray

ROOT = Path(__file__).resolve().parent.parent
BINARY = os.environ.get("PSISTREAM", str(ROOT / "target/release/psistream"))
TABLE = ROOT / "data/axioncamb_m2.5e-22_matterpower_z127.dat"
START = 1 / 128
# The file of each table that holds the first seeds of a small box.
BLOCK = "seeds-0000-1023.parquet"
# What a sample in Python has beside its fields.
LABELS = ["a", "seed", "run_id", "axion_mass_ev", "sigma8", "omega_m", "omega_b", "h", "n_s", "box_mpc_h"]

SMALL = {
    "simulation": {"box_mpc_h": 1.0, "grid": 32, "seeds": [0, 1], "scale_factors": [0.02, 0.03]},
    "initial": {"spectrum": {"file": str(TABLE), "redshift": 127}},
}
# Runs that take a millisecond, from the built-in spectrum.
TINY = {"simulation": {"box_mpc_h": 1.0, "grid": 16, "seeds": list(range(5)), "scale_factors": [0.01, 0.011]}}
# Flags that move the bundled zoom into a small box.
SMALL_ZOOM = [
    "--set=simulation={ box_mpc_h = 1.0, grid = 64, seeds = [0], scale_factors = [0.03] }",
    "--set=zoom={ centre_mpc_h = [0.5, 0.5, 0.5], radius_mpc_h = 0.25 }",
]
# Overrides that train a tiny network in about a second.
TRAINING = {
    "simulation": {"seeds": list(range(10)), "scale_factors": [0.03, 0.035, 0.04]},
    "train": {"channels": 4, "steps": 40},
}


def toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{json.dumps(key)} = {toml(inner)}" for key, inner in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value)


def psistream(*arguments, code=0, cwd=None):
    done = subprocess.run([BINARY, *map(str, arguments)], capture_output=True, text=True, cwd=cwd, timeout=300)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def flip(path, bit=None):
    """By default, one in the middle of the file."""
    data = bytearray(path.read_bytes())
    bit = len(data) // 2 * 8 if bit is None else bit
    data[bit // 8] ^= 1 << bit % 8
    path.write_bytes(data)


def digests(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Job:
    """A pipeline file and its output folder."""

    def __init__(self, folder, name="job"):
        self.folder, self.file, self.out = folder, folder / f"{name}.toml", folder / name
        self.write()

    def beside(self, name):
        return Job(self.folder, name)

    def write(self, *layers, base=SMALL, **tables):
        """Later layers override earlier ones key by key, and None removes a key."""
        merged = {}
        for layer in (base, *layers, tables):
            for name, table in layer.items():
                merged[name] = {**merged.get(name, {}), **table}
        lines = []
        for name, table in merged.items():
            lines += [f"[{name}]", *(f"{key} = {toml(value)}" for key, value in table.items() if value is not None)]
        self.file.write_text("\n".join(lines) + "\n")
        return self

    def run(self, *flags, code=0):
        return psistream("run", self.file, "--out", self.out, *flags, code=code)

    def logs(self, *flags, code=0):
        """Runs it, and parses every line of stderr."""
        return [json.loads(line) for line in self.run("--log-format", "json", *flags, code=code).stderr.splitlines()]

    def start(self, *flags):
        command = [BINARY, "run", self.file, "--out", self.out, *flags]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def kill_once(self, condition, *flags):
        """Runs it until `condition` holds, which must be before its end."""
        process = self.start(*flags)
        wait_until(condition)
        process.kill()
        assert process.wait() == -signal.SIGKILL

    def refusal(self, *flags):
        """The message of a job that is refused before it writes anything."""
        message = self.run(*flags, code=2).stderr
        assert not self.out.exists() and "fix:" in message
        return message

    def table(self, name):
        return pyarrow.parquet.read_table(self.out / "catalog" / name).to_pandas()

    def query(self, sql):
        return pandas.DataFrame(json.loads(psistream("query", self.out, sql, "--format", "json").stdout))

    def open(self, run_id="seed-0000"):
        return xarray.open_zarr(self.out / "runs" / f"{run_id}.zarr")

    def export(self, *flags, run_id="seed-0000"):
        file = self.folder / "exported.npz"
        file.unlink(missing_ok=True)
        psistream("export", self.out, "--run", run_id, "--out", file, *flags)
        return dict(np.load(file))

    def shard(self, run_id="seed-0000", snapshot=0, field="psi"):
        return self.out / "runs" / f"{run_id}.zarr" / field / f"c.{snapshot}.0.0.0"

    def weights(self, model="model"):
        return (self.out / model / "weights.safetensors").read_bytes()

    def contents(self):
        """All that the job made, apart from timings."""
        files = [
            path
            for folder in ("runs", "restart", "last_resolved")
            for path in (self.out / folder).rglob("*")
            if path.is_file()
        ]
        files += self.out.glob("model/*.s*")
        found = {str(path.relative_to(self.out)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
        for table in (self.out / "catalog").iterdir():
            found[table.name] = (
                self.table(table.name).drop(columns=["seconds", "solver_seconds"], errors="ignore").to_csv()
            )
        return found

    def times(self):
        return {path: path.stat().st_mtime_ns for path in self.out.rglob("*") if path.is_file()}
