"""A GPU's solver step beside Jaxion's, and its training step beside PyTorch's.

python benches/gpu.py cuda|wgpu [--sides 256 512] [--case sr32] [--no-peers]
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
        file, out = (
            pipeline(folder, keep=False, grid=n, seeds=[0], scale_factors=[END], steps=steps),
            Path(folder, "out"),
        )
        shutil.rmtree(out, ignore_errors=True)
        return timed("run", file, "--out", out, "--device", device)[0]

    seconds(1)
    return (seconds(2 + extra) - seconds(2)) / extra


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("--sides", nargs="*", type=int, default=[256, 512])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--case", default="sr32", choices=list(train.CASES))
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    for n in args.sides:
        with scratch() as folder:
            step = solver_step(folder, n, args.device, args.steps)
            line = f"{n}³: {1e3 * step:.2f} ms, {n**3 / step / 1e6:.0f} million cells a second"
            print(
                line if args.no_peers else f"{line}; Jaxion takes {jaxion(folder, n) / step:.1f}× as long", flush=True
            )
    case = train.CASES[args.case]._replace(steps=max(2, args.steps // 50))
    with scratch() as folder:
        devices = ["--device", args.device, "--solver-device", "cpu"]
        short, long = (train.train(folder, case, steps, devices=devices) for steps in (2, 2 + case.steps))
        step, busy = (long.seconds - short.seconds) / case.steps, long.table("training").seconds[2:].mean()
    line = f"{args.case}: {step:.3f} s a step, of which {max(0, 1 - busy / step):.0%} is spent waiting for data"
    print(line if args.no_peers else f"{line}; PyTorch {train.peer(case, 'f32', False, 'cuda')[0]:.3f} s")
