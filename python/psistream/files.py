"""A folder's files, each checked as it is read."""

from __future__ import annotations

import hashlib
import json
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from zarr.storage import LocalStore

Folder = str | PathLike[str]
# The latest formats that this module reads.
DATASET_FORMAT = 2
MODEL_FORMAT = 2
SEAL = b"psistream-sha256:"


def damaged(path: Path, cause: str) -> OSError:
    return OSError(f"{path} {cause}; `psistream verify` on its folder says how to mend it")


def is_sealed(path: Path, data: bytes) -> bool:
    """Whether the file holds the SHA-256 of its other bytes. Those of format 1 hold none; a wrong one is damage."""
    before, mark, after = data.rpartition(SEAL)
    if mark and hashlib.sha256(before + mark + after[64:]).hexdigest().encode() != after[:64]:
        raise damaged(path, "fails its checksum")
    return bool(mark)


def document(path: Path, format_key: str, latest: int) -> dict[str, Any]:
    data = path.read_bytes()
    has_seal, found = is_sealed(path, data), json.loads(data)
    if found[format_key] > latest:
        raise ValueError(f"{path} is from a later psistream; upgrade this package")
    if found[format_key] > 1 and not has_seal:
        raise damaged(path, "fails its checksum")
    return found


def manifest(folder: Folder) -> dict[str, Any]:
    path = Path(folder, "dataset.json")
    if not path.exists():
        raise FileNotFoundError(f"{folder} is not a psistream dataset; give the `--out` folder of a run")
    return document(path, "psistream_format", DATASET_FORMAT)


def model_card(folder: Folder) -> dict[str, Any] | None:
    path = Path(folder, "model", "model.json")
    return document(path, "format", MODEL_FORMAT) if path.exists() else None


def data_folder(folder: Folder) -> Path:
    """Where the runs are: the folder itself, or the dataset that its model was trained from."""
    card = None if manifest(folder)["cases"] else model_card(folder)
    return Path(folder, card["train"]["dataset"] or "") if card else Path(folder)


def part(path: Path, case_id: str | None) -> pa.Table:
    data = path.read_bytes()
    has_seal, file = is_sealed(path, data), pq.ParquetFile(pa.BufferReader(data))
    footer = file.metadata.metadata or {}
    if not has_seal and b"psistream.crc32c" not in footer:
        raise damaged(path, "fails its checksum")
    if case_id and footer.get(b"psistream.owner") != case_id.encode():
        raise damaged(path, "belongs to another dataset")
    return file.read(use_threads=False)


def block(case: dict[str, Any], run: dict[str, Any]) -> str:
    """The stem of the files that hold a run's rows."""
    if not (size := case.get("seeds_per_block")):
        return str(run["id"])
    first = run["seed"] - run["seed"] % size
    return f"{case['name']}{'_' if case['name'] else ''}seeds-{first:04}-{first + size - 1:04}"


def table(folder: Folder, name: str) -> pd.DataFrame:
    """The rows of the runs that the manifest lists, apart from those that `verify` found damaged."""
    root, parts = data_folder(folder), []
    sound: set[str] = set()
    notes = {path.stem for path in (root / "damaged").glob("*.json")}
    for entry in manifest(root)["cases"]:
        blocks = {run["id"]: block(entry["case"], run) for run in entry["runs"] if run["id"] not in notes}
        sound |= blocks.keys()
        for stem in dict.fromkeys(blocks.values()):
            path = root / "catalog" / name / f"{stem}.parquet"
            if path.exists() and f"_{stem}" not in notes:
                parts.append(part(path, entry["case"].get("id")))
    if not parts:
        raise ValueError(f"{folder} has no {name} yet; let `psistream run` make some")
    rows = pa.concat_tables(parts, promote_options="default").to_pandas()
    return rows[rows.run_id.isin(sound)].reset_index(drop=True)


class RunStore(LocalStore):
    """A run's Zarr group, in which a missing chunk is an error and does not read as NaN."""

    async def get(self, key: str, *args: Any, **kwargs: Any) -> Any:
        found = await super().get(key, *args, **kwargs)
        if found is None and "/c." in key:
            raise damaged(self.root / key, "is missing")
        return found

    def check(self, field: str, snapshot: int, axes: int = 3) -> None:
        """Raises at once what reading that snapshot would. The field has this number of `axes` beside time."""
        if not (shard := self.root / field / f"c.{snapshot}{'.0' * axes}").exists():
            raise damaged(shard, "is missing")


def store(root: Path, run_id: str) -> RunStore:
    return RunStore(root / "runs" / f"{run_id}.zarr", read_only=True)
