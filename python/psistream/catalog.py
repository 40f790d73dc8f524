"""Which runs and snapshots a folder really holds. A Zarr reader gives NaN for the rest, silently."""

from __future__ import annotations

import json
from os import PathLike
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import pandas as pd

Folder = str | PathLike[str]
Part = Literal["training", "validation", "held-out"]
FORMAT = 1


def table(folder: Folder, name: str) -> pd.DataFrame:
    manifest = Path(folder, "dataset.json")
    if not manifest.exists():
        raise FileNotFoundError(f"{folder} is not a psistream dataset; give the `--out` folder of a run")
    if json.loads(manifest.read_text())["psistream_format"] > FORMAT:
        raise ValueError(f"{folder} is from a later psistream; upgrade this package")
    files = sorted(Path(folder, "catalog", name).glob("*.parquet"))
    if not files:
        raise ValueError(f"{folder} has no {name} yet; let `psistream run` make some")
    return pd.read_parquet([str(file) for file in files])


def runs(
    folder: Folder, part: Part | None = None, *, case: str | None = None, holdout: float = 0.2, validation: float = 0.1
) -> pd.DataFrame:
    """The finished and undamaged runs, by seed, with the `part` of the split that each belongs to.

    The split is that of a `[train]` table with the same `holdout` and `validation`.
    """
    if part not in (None, *get_args(Part)):
        raise ValueError(f"there is no part {part!r}; use one of {get_args(Part)}")
    rows = table(folder, "runs")
    if case is not None and case not in set(rows.case_name):
        raise ValueError(f"there is no case {case!r}; use one of {sorted(set(rows.case_name))}")
    rest = rows.split_key - holdout
    rows["part"] = np.select([rest < 0, rest < validation], ["held-out", "validation"], "training")
    damaged = [note.stem for note in Path(folder, "damaged").glob("*.json")]
    rows = rows[(rows.status != "partial") & ~rows.run_id.isin(damaged)]
    for column, wanted in (("part", part), ("case_name", case)):
        rows = rows if wanted is None else rows[rows[column] == wanted]
    return rows.sort_values(["seed", "run_id"], ignore_index=True)


def snapshots(folder: Folder, chosen: pd.DataFrame | None = None) -> pd.DataFrame:
    """The stored and resolved snapshots of the `chosen` rows of `runs`, with their runs' columns."""
    rows = (runs(folder) if chosen is None else chosen).merge(table(folder, "snapshots"), on="run_id")
    if rows.checksum.isna().any():
        raise ValueError(f"{folder} kept no snapshots; make it again without `store.keep_snapshots = false`")
    return rows[rows.a <= rows.resolved_until].reset_index(drop=True)


def store(folder: Folder, run_id: str) -> Path:
    return Path(folder, "runs", f"{run_id}.zarr")
