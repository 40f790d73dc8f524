"""A GPU's solver step beside Jaxion's, and its training step beside PyTorch's.

python benches/gpu.py cuda|wgpu [--sides 256 512] [--cases sr32] [--peers f32 compile bf16] [--no-peers]
"""

from __future__ import annotations

import argparse
import os
import shutil
from pathlib import Path

import train
from harness import pipeline, scratch, timed
from step import END, jaxion

# JAX would otherwise keep most of the GPU's memory from the processes that follow.
os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"


def solver_step(folder: str, n: int, device: str, extra: int) -> float:
    """From the wall times of two processes that differ only in their number of steps."""

    def seconds(steps: int) -> float:
        file = pipeline(folder, keep=False, grid=n, seeds=[0], scale_factors=[END], steps=steps)
        out = Path(folder, "out")
        shutil.rmtree(out, ignore_errors=True)
        return timed("run", file, "--out", out, "--device", device)[0]

    # The driver caches what the first process compiles.
    seconds(1)
    return (seconds(2 + extra) - seconds(2)) / extra


def training_step(folder: str, case: train.Case, device: str) -> tuple[float, float]:
    """The wall time of a step, found in the same way, and the share of it that the trainer spends on other things."""
    devices = ["--device", device, "--solver-device", "cpu"]
    _, short, long = (train.train(folder, case, steps, devices=devices) for steps in (1, 2, 2 + case.steps))
    step = (long.seconds - short.seconds) / case.steps
    return step, max(0, 1 - long.table("training").seconds[2:].mean() / step)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("--sides", nargs="*", type=int, default=[256, 512])
    parser.add_argument(
        "--steps", type=int, default=2000, help="at 512³; smaller grids take more, and training a tenth"
    )
    parser.add_argument("--cases", nargs="*", default=["sr32"], choices=list(train.CASES))
    parser.add_argument("--peers", nargs="*", default=["f32"], choices=["f32", "compile", "bf16"])
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    for n in args.sides:
        with scratch() as folder:
            step = solver_step(folder, n, args.device, round(args.steps * (512 / n) ** 2))
            line = f"{n}³: {1e3 * step:.2f} ms, {n**3 / step / 1e6:.0f} million cells a second"
            if not args.no_peers:
                peer = jaxion(folder, n, min_steps=100)
                line += f"; Jaxion {1e3 * peer:.2f} ms ({peer / step:.1f}×)"
        print(line, flush=True)
    for name in args.cases:
        case = train.CASES[name]._replace(steps=max(2, args.steps // 10))
        with scratch() as folder:
            step, idle = training_step(folder, case, args.device)
        line = f"{name}: {1e3 * step:.1f} ms a step, {idle:.0%} of it outside the step"
        for mode in [] if args.no_peers else args.peers:
            peer = train.peer(case, mode, False, "cuda")[0]
            line += f"; PyTorch {mode} {1e3 * peer:.1f} ms ({peer / step:.1f}×)"
        print(line, flush=True)
