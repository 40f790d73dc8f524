"""What a super-resolution model makes of real coarse simulations of its held-out seeds.

python benches/coarse.py out/paper-task
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import numpy as np

from harness import run, scratch, timed

if __name__ == "__main__":
    model = Path(sys.argv[1])
    card, errors = json.loads((model / "model/model.json").read_text()), []
    a, side = card["scale_factors"][0], card["grid"] // card["train"]["factor"]
    for seed in card["held_out_seeds"]:
        with scratch() as folder:
            coarse = run(folder, grid=side, seeds=[seed], scale_factors=[a], allow_unresolved=True).out
            files, flags = [Path(folder, name) for name in ("answer.npz", "truth.npz")], ["--run", f"seed-{seed:04}"]
            timed("predict", model, coarse, *flags, "--a", a, "--out", files[0])
            timed("export", model, *flags, "--a", a, "--out", files[1])
            answer, truth = (np.abs(np.load(file)["psi"]) ** 2 for file in files)
            errors.append(np.linalg.norm(answer - truth) / np.linalg.norm(truth - 1))
    print(f"density error over {len(errors)} seeds: mean {np.mean(errors):.2g}, {min(errors):.2g} to {max(errors):.2g}")
