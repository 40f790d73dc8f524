"""A case's runs as one lazy xarray dataset."""

from __future__ import annotations

from itertools import product

import xarray as xr

from .catalog import PARAMETERS, select
from .files import Folder, data_folder, store
from .split import Part


def open_ensemble(
    folder: Folder,
    part: Part | None = None,
    *,
    case: str | None = None,
    holdout: float | None = None,
    validation: float | None = None,
) -> xr.Dataset:
    """The finished runs, with dimensions `(run, time, x, y, z)` and no missing value.

    `time` ends with the shortest run, which is usually the first to become unresolved. Those runs have the most power,
    so a mean over the survivors would be biased. A sweep needs its `case`, unless all its cases share their
    coordinates and fields.
    """
    chosen, rows = select(folder, part, case, holdout, validation)
    counts = rows.run_id.value_counts().reindex(chosen.run_id, fill_value=0)
    if counts.empty or counts.min() == 0:
        cause = "no such run is finished" if counts.empty else f"{counts.idxmin()} has no resolved snapshot"
        raise ValueError(f"{folder} has no time that all runs share: {cause}; `psistream.snapshots` lists the rest")
    root, members = data_folder(folder), []
    for run_id, indices in rows.groupby("run_id", sort=False).snapshot:
        times, group = list(indices[: counts.min()]), store(root, str(run_id))
        members.append(xr.open_zarr(group, chunks=None).isel(time=times))
        for field, time in product(members[-1].data_vars, times):
            group.check(str(field), time, members[-1][field].ndim - 1)
    first = members[0]
    if not all(member.coords.equals(first.coords) and set(member) == set(first) for member in members):
        cases = sorted(set(chosen.case_name))
        if len(cases) == 1 and chosen.box_mpc_h.nunique() > 1:
            raise ValueError("each run has sampled its own box; `psistream.torch.Snapshots` gives them one by one")
        remedy = (
            f"give one `case` of {cases}" if len(cases) > 1 else "`psistream.torch.Snapshots` gives them one by one"
        )
        raise ValueError(f"the runs differ in grid, box, times or fields; {remedy}")
    # One task for each snapshot, and not for each of its small chunks.
    members = [member.chunk(time=1) for member in members]
    ensemble = xr.concat(members, "run", coords="minimal", compat="override", combine_attrs="drop_conflicts")
    labels = {name: ("run", chosen[name].to_numpy()) for name in ("seed", "case_name", "part", *PARAMETERS)}
    return ensemble.assign_coords(run=list(chosen.run_id), **labels)
