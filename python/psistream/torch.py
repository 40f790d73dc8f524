"""A folder's snapshots for PyTorch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import zarr
from torch.utils.data import Dataset

from .catalog import Folder, Part, runs, snapshots, store


class Snapshots(Dataset[dict[str, torch.Tensor]]):
    """Each stored and resolved snapshot in one `part` of the split by seed, as `a`, `seed` and its `fields`."""

    def __init__(
        self,
        folder: Folder,
        part: Part | None = "training",
        *,
        fields: Sequence[str] = ("psi", "potential"),
        case: str | None = None,
        holdout: float = 0.2,
        validation: float = 0.1,
    ) -> None:
        self.folder, self.fields = folder, fields
        self.rows = snapshots(folder, runs(folder, part, case=case, holdout=holdout, validation=validation))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        row = self.rows.iloc[index]
        sample = {
            "a": torch.tensor(row.a, dtype=torch.float64),
            "seed": torch.tensor(int(row.seed), dtype=torch.uint64),
        }
        for name in self.fields:
            values = np.asarray(zarr.open_array(store(self.folder, row.run_id) / name, mode="r")[int(row.snapshot)])
            if np.isnan(values.flat[0]):
                raise OSError(f"{name} of {row.run_id} at a = {row.a} is missing; run `psistream verify {self.folder}`")
            sample[name] = torch.from_numpy(values)
        return sample
