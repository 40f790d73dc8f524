"""Reads psistream's output folders. `psistream.torch` has the PyTorch dataset."""

from .catalog import runs, snapshots
from .ensemble import open_ensemble
from .split import Part

__all__ = ["Part", "open_ensemble", "runs", "snapshots"]
