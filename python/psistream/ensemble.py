"""A case's runs as one lazy xarray dataset."""

from __future__ import annotations

import xarray as xr

from .catalog import Folder, Part, runs, snapshots, store


def open_ensemble(
    folder: Folder, part: Part | None = None, *, case: str | None = None, holdout: float = 0.2, validation: float = 0.1
) -> xr.Dataset:
    """The finished runs, with dimensions `(run, time, x, y, z)` and no missing value.

    `time` ends where the first run became unresolved. Those runs have the most power, so a mean over
    the survivors would be biased. A sweep needs its `case`, unless all its cases share their coordinates.
    """
    chosen = runs(folder, part, case=case, holdout=holdout, validation=validation)
    counts = snapshots(folder, chosen).run_id.value_counts().reindex(chosen.run_id, fill_value=0)
    if counts.empty or counts.min() == 0:
        cause = "no such run is finished" if counts.empty else f"{counts.idxmin()} has no resolved snapshot"
        raise ValueError(f"{folder} has no time that all runs share: {cause}; `psistream.snapshots` lists the rest")
    members = [
        xr.open_zarr(store(folder, run_id), chunks=None).isel(time=slice(counts.min())) for run_id in chosen.run_id
    ]
    if not all(member.coords.equals(members[0].coords) for member in members):
        raise ValueError(f"the runs differ in grid, box or times; give one `case` of {sorted(set(chosen.case_name))}")
    # One task for each snapshot, and not for each of its small chunks.
    members = [member.chunk(time=1) for member in members]
    ensemble = xr.concat(members, "run", coords="minimal", compat="override", combine_attrs="drop_conflicts")
    labels = {name: ("run", chosen[name].to_numpy()) for name in ("seed", "case_name", "part", "axion_mass_ev")}
    return ensemble.assign_coords(run=list(chosen.run_id), **labels)
