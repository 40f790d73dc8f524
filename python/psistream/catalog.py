"""Which runs and snapshots a folder really holds. A Zarr reader gives NaN for the rest, silently."""

from __future__ import annotations

from pathlib import Path

import pandas as pd

from .files import Folder, data_folder, model_card, table
from .split import Part, Split, check_part

# The columns of `runs` that label a sample.
PARAMETERS = ("axion_mass_ev", "sigma8", "omega_m", "omega_b", "h", "n_s", "box_mpc_h")


def runs(
    folder: Folder,
    part: Part | None = None,
    *,
    case: str | None = None,
    holdout: float | None = None,
    validation: float | None = None,
) -> pd.DataFrame:
    """The finished and undamaged runs, by seed, with the `part` of the split that each belongs to.

    The split is that of the folder's model, or of a `[train]` table with that `holdout` and `validation`.
    """
    check_part(part)
    rows, split = table(folder, "runs"), Split.of(folder, holdout, validation)
    if case is not None and case not in set(rows.case_name):
        raise ValueError(f"there is no case {case!r}; use one of {sorted(set(rows.case_name))}")
    if split.targets and part not in (None, "training"):
        raise ValueError(
            f"the model in {folder} holds out times, and trains on every run; "
            "`open_ensemble` and `Snapshots` give its parts, and `holdout=` gives a split by seed"
        )
    rows["part"] = "training" if split.targets else split.of_runs(rows)
    rows = rows[rows.status != "partial"]
    if (card := model_card(folder)) and "run_ids" in card and data_folder(folder) != Path(folder):
        rows = rows[rows.run_id.isin(card["run_ids"])]
    for column, wanted in (("part", part), ("case_name", case)):
        rows = rows if wanted is None else rows[rows[column] == wanted]
    return rows.sort_values(["seed", "run_id"], ignore_index=True)


def snapshots(folder: Folder, chosen: pd.DataFrame | None = None) -> pd.DataFrame:
    """The stored and resolved snapshots of the `chosen` rows of `runs`, with their runs' columns."""
    rows = (runs(folder) if chosen is None else chosen).merge(table(folder, "snapshots"), on="run_id")
    if rows.checksum.isna().any():
        raise ValueError(f"{folder} kept no snapshots; make it again without `store.keep_snapshots = false`")
    if (split := Split.of(folder, None, None)).targets and chosen is None:
        rows["part"] = split.of_snapshots(rows)
    return rows[rows.a <= rows.resolved_until].reset_index(drop=True)


def select(
    folder: Folder, part: Part | None, case: str | None, holdout: float | None, validation: float | None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The runs and the snapshots of one `part`, whether seeds or times are held out."""
    check_part(part)
    split = Split.of(folder, holdout, validation)
    chosen = runs(folder, None if split.targets else part, case=case, holdout=holdout, validation=validation)
    rows = snapshots(folder, chosen)
    if split.targets:
        rows["part"] = split.of_snapshots(rows)
        rows = rows if part is None else rows[rows.part == part].reset_index(drop=True)
    return chosen, rows
