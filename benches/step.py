"""One f32 kick-drift-kick step on the full grid, beside Jaxion's and FFTW's four bare transforms.

python benches/step.py [SIDE ...]
"""

from __future__ import annotations

import os
import sys
import time

import numpy as np
import pyfftw

from harness import START, first_wavefunction, run, scratch
from jaxion_peer import evolve

PEER_SIDES = (64, 128, 256)
END = 0.01


def ours(folder: str, n: int) -> float:
    """From the wall times of two processes that differ only in their number of steps."""
    extra = max(6, round(4e8 / n**3))

    def best(steps: int) -> float:
        settings = {"grid": n, "seeds": [0], "scale_factors": [END], "steps": steps}
        return min(run(folder, None, False, **settings).seconds for _ in range(3 if n <= 256 else 2))

    return (best(2 + extra) - best(2)) / extra


def jaxion(folder: str, n: int, min_steps: int = 6) -> float:
    steps = max(min_steps, round(3e7 / n**3))
    return evolve(first_wavefunction(folder, n, 0).astype(np.complex64), START, END, steps, repeats=3)[2] / steps


def fftw(n: int) -> float:
    field, real = pyfftw.zeros_aligned((n, n, n), "complex64"), pyfftw.zeros_aligned((n, n, n), "float32")
    half = pyfftw.zeros_aligned((n, n, n // 2 + 1), "complex64")
    forward, backward = "FFTW_FORWARD", "FFTW_BACKWARD"
    pairs = [(field, field, forward), (field, field, backward), (real, half, forward), (half, real, backward)]
    threads = len(os.sched_getaffinity(0))
    plans = [pyfftw.FFTW(a, b, (0, 1, 2), way, ("FFTW_MEASURE",), threads) for a, b, way in pairs]
    times = []
    for _ in range(10):
        began = time.perf_counter()
        for plan in plans:
            plan.execute()
        times.append(time.perf_counter() - began)
    return min(times)


if __name__ == "__main__":
    with scratch() as folder:
        for n in [int(side) for side in sys.argv[1:]] or [64, 96, 128, 192, 256, 384, 512]:
            step = ours(folder, n)
            line = f"{n}³: {1e3 * step:.2f} ms, {1e9 * step / n**3:.2f} ns a cell"
            if n in PEER_SIDES:
                peer = jaxion(folder, n)
                line += f"; Jaxion {1e3 * peer:.1f} ms ({peer / step:.1f}×); FFTW {1e3 * fftw(n):.2f} ms"
            print(line, flush=True)
