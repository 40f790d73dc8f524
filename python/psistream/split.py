"""Which part of the split a run or a snapshot belongs to."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, get_args

import numpy as np
import pandas as pd

from .files import Folder, model_card

Part = Literal["training", "validation", "held-out"]
GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def check_part(part: Part | None) -> None:
    if part not in (None, *get_args(Part)):
        raise ValueError(f"there is no part {part!r}; use one of {get_args(Part)}")


@dataclass(frozen=True)
class Split:
    holdout: float = 0.2
    validation: float = 0.1
    # For a model that holds out times and not seeds, the scale factors of each case that it learns to give.
    targets: dict[str, list[float]] = field(default_factory=dict)
    # The seeds that the model's ancestors saw, which it is never scored on.
    inherited: frozenset[int] = frozenset()

    @classmethod
    def of(cls, folder: Folder, holdout: float | None, validation: float | None) -> Split:
        """That of the folder's model, or else the default one. Shares that are given make it one by seed."""
        split, card = cls(), model_card(folder)
        if card:
            train = card["train"]
            by_time = train["split"] == "time" and holdout is None and validation is None
            targets = {case["name"]: cls.targets_of(case, train["task"]) for case in card["cases"] if by_time}
            inherited = frozenset(seed for ancestor in card.get("ancestors", []) for seed in ancestor["seen_seeds"])
            split = cls(train["holdout"], train["validation"], targets, inherited)
        return cls(
            split.holdout if holdout is None else holdout,
            split.validation if validation is None else validation,
            split.targets,
            split.inherited,
        )

    @staticmethod
    def targets_of(case: dict, task: str) -> list[float]:
        """Evolution does not learn the start from itself."""
        initial, times = case["settings"]["initial"], case["scale_factors"]
        start = 1 / (1 + initial["redshift"]) if initial else times[0]
        return [a for a in times if task != "evolution" or a > start * (1 + 1e-9)]

    def of_keys(self, keys: pd.Series | np.ndarray) -> np.ndarray:
        rest = keys - self.holdout
        return np.select([rest < 0, rest < self.validation], ["held-out", "validation"], "training")

    def of_runs(self, rows: pd.DataFrame) -> np.ndarray:
        parts = self.of_keys(rows.split_key)
        return np.where((parts == "held-out") & rows.seed.isin(self.inherited), "training", parts)

    def of_snapshots(self, rows: pd.DataFrame) -> np.ndarray:
        """By time, a snapshot's key is that of its index, and both ends are trained on."""
        keys = ((rows.snapshot.to_numpy(np.uint64) + np.uint64(1)) * GOLDEN >> np.uint64(11)) / 2.0**53
        times = [self.targets.get(name, [0.0, 1.0]) for name in rows.case_name]
        is_end = [not own[0] < a < own[-1] for a, own in zip(rows.a, times)]
        return np.where(is_end, "training", self.of_keys(keys))
