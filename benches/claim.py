"""The paper's claim that physics lowers the held-out residual at equal data loss, over three training seeds.

python benches/claim.py
"""

from __future__ import annotations

from pathlib import Path

from harness import ROOT, Finished, scratch, timed

PIPELINE = ROOT / "pipelines/paper-evolution-small.toml"

if __name__ == "__main__":
    print("physics, seed, validation data loss, then held-out density error, psi error, sp and kdk residuals")
    with scratch() as folder:
        for physics in ("none", "sp", "kdk"):
            for seed in range(3):
                out, flags = Path(folder, "out"), ["--set", f"train.physics={physics}", "--set", f"train.seed={seed}"]
                done = Finished(out, *timed("run", PIPELINE, "--out", out, "--threads", 1, *flags))
                scores = done.table("evaluation").query("method == 'model'")
                means = scores[["density_error", "psi_error", "sp_residual", "kdk_residual"]].mean()
                loss = done.table("training").validation_loss.min()
                print(physics, seed, *(f"{value:.3g}" for value in (loss, *means)), flush=True)
