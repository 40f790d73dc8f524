"""A folder's snapshots for PyTorch."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import zarr
from torch.utils.data import Dataset

from .catalog import PARAMETERS, select
from .files import Folder, data_folder, store
from .split import Part


def components(vector: str) -> list[str]:
    return [f"{vector}_{axis}" for axis in "xyz"]


def default_fields(row: pd.Series) -> list[str]:
    settings = json.loads(row.settings)
    is_wave = settings["simulation"].get("solver", "wave") == "wave" and "zoom" not in settings
    if is_wave and {"psi", "potential"} <= set(settings["store"]["fields"]):
        return ["psi", "potential"]
    arrays = {
        "velocity": components("velocity"),
        "particles": [*components("displacement"), *components("particle_velocity"), "particle_mass"],
        "patch": ["corner", "frame_velocity", "patch_side"],
    }
    return [name for field in settings["store"]["fields"] for name in arrays.get(field, [field])]


class Snapshots(Dataset[dict[str, Any]]):
    """Each stored and resolved snapshot in one `part` of the split, as its `fields` and its labels.

    The labels are `a`, `seed`, the text `run_id`, and the run's `axion_mass_ev`, `sigma8`, `omega_m`, `omega_b`, `h`,
    `n_s` and `box_mpc_h`. By default the fields are `psi` and `potential` for a whole box of waves that stores both,
    and otherwise every stored array.
    """

    def __init__(
        self,
        folder: Folder,
        part: Part | None = "training",
        *,
        fields: Sequence[str] | None = None,
        case: str | None = None,
        holdout: float | None = None,
        validation: float | None = None,
    ) -> None:
        self.folder, self.fields = data_folder(folder), fields
        self.rows = select(folder, part, case, holdout, validation)[1]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self.rows.iloc[index]
        sample: dict[str, Any] = {name: torch.tensor(row[name], dtype=torch.float64) for name in ("a", *PARAMETERS)}
        sample |= {"seed": torch.tensor(int(row.seed), dtype=torch.uint64), "run_id": row.run_id}
        group = store(self.folder, row.run_id)
        for name in default_fields(row) if self.fields is None else self.fields:
            array = zarr.open_array(group, path=name, mode="r")
            sample[name] = torch.from_numpy(np.asarray(array[int(row.snapshot)]))
        return sample
