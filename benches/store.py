"""Storing and reading f32 snapshots, beside zarr-python and tensorstore with the same layout and codecs.

python benches/store.py

Writes are durable: tensorstore syncs by itself, and zarr-python's shards are synced here. Reads
come from the page cache. "disk" writes and syncs the same bytes with no format at all.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import tensorstore
import zarr

from harness import ROOT, scratch

FIELDS = ("psi", "potential")
COUNT = 5


def our_benchmark() -> str:
    command = ["cargo", "build", "--release", "--features", "bench", "--bench", "store", "--message-format=json"]
    messages = map(json.loads, subprocess.check_output(command, cwd=ROOT).splitlines())
    return next(m["executable"] for m in messages if m.get("target", {}).get("kind") == ["bench"])


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def seconds(work: Callable[[int], object]) -> float:
    times = []
    for snapshot in range(COUNT):
        began = time.perf_counter()
        work(snapshot)
        times.append(time.perf_counter() - began)
    return median(times)


def with_zarr(path: Path, fields: dict[str, np.ndarray]) -> tuple[float, float]:
    arrays = {name: zarr.open_array(path / name, mode="r+") for name in FIELDS}

    def write(snapshot: int) -> None:
        for name, array in arrays.items():
            array[snapshot] = fields[name]
            sync(path / name / f"c.{snapshot}.0.0.0")
            sync(path / name)

    return seconds(write), seconds(lambda snapshot: [array[snapshot] for array in arrays.values()])


def with_tensorstore(path: Path, fields: dict[str, np.ndarray]) -> tuple[float, float]:
    arrays = {
        name: tensorstore.open({"driver": "zarr3", "kvstore": f"file://{path / name}"}).result() for name in FIELDS
    }

    def together(futures: list[Any]) -> object:
        return [future.result() for future in futures]

    write = seconds(lambda snapshot: together([arrays[name][snapshot].write(fields[name]) for name in FIELDS]))
    return write, seconds(lambda snapshot: together([arrays[name][snapshot].read() for name in FIELDS]))


def with_disk(path: Path, fields: dict[str, np.ndarray]) -> tuple[float, float]:
    def write(snapshot: int) -> None:
        for name, field in fields.items():
            (path / name / f"c.{snapshot}").write_bytes(field.data)
            sync(path / name / f"c.{snapshot}")

    return seconds(write), seconds(lambda snapshot: [np.fromfile(path / name / f"c.{snapshot}") for name in FIELDS])


def one_round(path: Path, executable: str, n: int) -> dict[str, tuple[float, float]]:
    os.sync()
    ours = json.loads(subprocess.check_output([executable, str(path), str(n), str(COUNT)]))
    results = {"psistream": (median(ours["write"]), median(ours["read"]))}
    fields = {name: np.asarray(zarr.open_array(path / name)[0]) for name in FIELDS}
    for name, peer in [("zarr-python", with_zarr), ("tensorstore", with_tensorstore), ("disk", with_disk)]:
        for shard in path.glob("p*/c.*"):
            shard.unlink()
        os.sync()
        results[name] = peer(path, fields)
    shutil.rmtree(path)
    return results


def compare(path: Path, executable: str, n: int) -> None:
    """The disk's speed drifts, so the contenders take turns."""
    rounds = [one_round(path, executable, n) for _ in range(3)]
    for name in rounds[0]:
        write, read = np.median([results[name] for results in rounds], axis=0)
        print(f"{n}³ {name:12} writes {12e-9 * n**3 / write:5.2f} GB/s, reads {12e-9 * n**3 / read:5.2f} GB/s")


if __name__ == "__main__":
    with scratch() as folder:
        for side in (128, 256):
            compare(Path(folder, "run.zarr"), our_benchmark(), side)
