"""Reads psistream's output folders. `psistream.torch` has the PyTorch dataset."""

from .catalog import Part, runs, snapshots
from .ensemble import open_ensemble

__all__ = ["Part", "open_ensemble", "runs", "snapshots"]
