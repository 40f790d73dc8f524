"""Whole optimiser steps of the paper's networks through `psistream run`, beside PyTorch's.

python benches/train.py [CASE ...] [--peers f32 compile bf16] [--infer] [--outputs]
"""

from __future__ import annotations

import argparse
import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness import Finished, measured, pipeline, scratch, timed

A = 0.02


class Case(NamedTuple):
    task: str
    side: int
    """Of the input."""
    channels: int
    batch: int
    steps: int
    """Enough for a few seconds."""

    @property
    def factor(self) -> int:
        return 4 if self.task == "super-resolution" else 1


CASES = {
    "sr16": Case("super-resolution", 16, 64, 1, 6),
    "sr32": Case("super-resolution", 32, 64, 1, 2),
    "sr8": Case("super-resolution", 8, 32, 4, 30),
    "evolution32": Case("evolution", 32, 64, 1, 16),
    "sr10": Case("super-resolution", 10, 48, 2, 12),
    "sr12": Case("super-resolution", 12, 20, 3, 16),
    "evolution20": Case("evolution", 20, 40, 3, 20),
    "evolution48": Case("evolution", 48, 24, 1, 16),
}


def train(folder: str, case: Case, steps: int, holdout: float = 0, devices: Sequence[str] = ()) -> Finished:
    """The dataset is made by the first call, and kept."""
    file = pipeline(folder, grid=case.side * case.factor, seeds=[0, 1], scale_factors=[A, A + 1e-3, A + 2e-3])
    out = Path(folder, "out")
    if not out.exists():
        timed("run", file, "--out", out)
    for model in out.glob("model*"):
        shutil.rmtree(model)
    settings = {"task": case.task, "network": "paper", "channels": case.channels, "batch": case.batch}
    settings |= {"steps": steps, "holdout": holdout, "validation": 0}
    flags = [flag for key, value in settings.items() for flag in ("--set", f"train.{key}={json.dumps(value)}")]
    return Finished(out, *timed("run", file, "--out", out, *flags, *devices))


def ours(folder: str, case: Case, infer: bool) -> tuple[float, int]:
    """A step is the difference between two processes' wall times, so making batches counts too."""
    if infer:
        return train(folder, case, 1, holdout=0.3).table("evaluation").seconds.min(), 0
    short, long = (train(folder, case, steps) for steps in (1, 1 + case.steps))
    return (long.seconds - short.seconds) / case.steps, long.peak_bytes


def peer(case: Case, mode: str, infer: bool, device: str = "cpu") -> tuple[float, int]:
    flags = ["--grid", case.side, "--channels", case.channels, "--steps", min(3, case.steps // 2), "--device", device]
    flags += ["--infer"] if infer else ["--batch", case.batch]
    flags += [] if mode == "f32" else [f"--{mode}"]
    _, peak, output = measured(sys.executable, Path(__file__).with_name("torch_peer.py"), case.task, *flags)
    return next(json.loads(line) for line in output.splitlines() if line.startswith("{"))["seconds_per_step"], peak


def output_gap(folder: str, case: Case) -> tuple[int, float]:
    """Our trained weights in the peer's network: their count, and the largest gap between the scaled answers."""
    import torch
    from safetensors.torch import load_file

    import torch_peer

    out, source, answer = train(folder, case, 3).out, Path(folder, "in.npz"), Path(folder, "out.npz")
    card, a, stride = json.loads((out / "model/model.json").read_text()), A + 7e-4, case.factor
    timed("export", out, "--run", "seed-0000", "--a", A, "--out", source)
    fields = {name: np.load(source)[name][::stride, ::stride, ::stride] for name in ("psi", "potential")}
    np.savez(source, **fields)
    timed("predict", out, source, "--a", a, "--out", answer, "--extrapolate")
    mu, sigma = (np.array(card["scaling"][name])[:, None, None, None] for name in ("mu", "sigma"))

    def scaled(arrays: dict[str, np.ndarray]) -> torch.Tensor:
        parts = np.arcsinh([arrays["psi"].real, arrays["psi"].imag, arrays["potential"]])
        return torch.tensor(2 * (parts - mu) / sigma - 1, dtype=torch.float32)[None]

    network = (torch_peer.SuperResolution if stride > 1 else torch_peer.Evolution)(case.channels)
    network.load_state_dict(load_file(out / "model/weights.safetensors"))
    first, last = card["condition_range"]
    s = torch.tensor([2 * np.log(a / first) / np.log(last / first) - 1], dtype=torch.float32)
    with torch.no_grad():
        expected = network(scaled(fields), s)
    if stride == 1:
        # The peer has the gain for one realization.
        expected = scaled(fields) + (expected - scaled(fields)) * card["output_gain"] / 0.1
    return sum(p.numel() for p in network.parameters()), (scaled(np.load(answer)) - expected).abs().max().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--peers", nargs="*", default=["f32"], choices=["f32", "compile", "bf16"])
    parser.add_argument("--infer", action="store_true", help="time one answer in place of a step")
    parser.add_argument("--outputs", action="store_true", help="compare answers in place of times")
    args = parser.parse_args()
    for name in args.cases:
        with scratch() as folder:
            if args.outputs:
                print("{}: {:,} parameters; answers within {:.1e}".format(name, *output_gap(folder, CASES[name])))
                continue
            seconds, peak = ours(folder, CASES[name], args.infer)
        line = f"{name}: {seconds:.3f} s" + f", {peak / 2**30:.2f} GiB" * (peak > 0)
        for mode in args.peers:
            theirs, peak = peer(CASES[name], mode, args.infer)
            line += f"; {mode} {theirs:.3f} s ({theirs / seconds:.1f}×), {peak / 2**30:.2f} GiB"
        print(line, flush=True)
