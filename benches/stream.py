"""Training off the solver: endless seeds, two cores against one, 100,000 runs, sampled parameters, and a sweep.

python benches/stream.py [endless] [fresh] [cores] [catalog] [parameters] [sweep] [super-resolution | evolution]
"""

from __future__ import annotations

import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from harness import BINARY, ROOT, Finished, measured, scratch, timed

STREAM = ROOT / "pipelines/stream.toml"
# No model is trained on these.
TEST_SEEDS = "simulation.seeds={ from = 10000000, count = 16 }"
ALL_TASKS = ["super-resolution", "evolution"]
TASKS = [task for task in ALL_TASKS if task in sys.argv] or ALL_TASKS


def command(file: Path, out: Path, *settings: str) -> list[str]:
    return [BINARY, "run", str(file), "--out", str(out), *(f"--set={setting}" for setting in settings)]


def without(folder: str, *tables: str, file: Path = STREAM) -> Path:
    """A copy of a pipeline without some of its tables, and never with a report."""
    kept = [part for part in file.read_text().split("\n[") if not part.startswith(("report]", *tables))]
    path = Path(folder, f"{file.stem}-{'-'.join(tables)}.toml")
    path.write_text("\n[".join(kept))
    return path


def run(file: Path, name: str, *settings: str, cores: str = "") -> Finished:
    shutil.rmtree(out := file.with_name(name), ignore_errors=True)
    pinned = ["taskset", "--cpu-list", cores] if cores else []
    return Finished(out, *measured(*pinned, *command(file, out, *settings))[:2])


def count_files(out: Path) -> int:
    return sum(path.is_file() for path in out.rglob("*"))


def errors_on(model: Finished, dataset: Finished) -> pd.Series:
    """Each method's mean density error."""
    timed("evaluate", model.out, "--dataset", dataset.out)
    rows = model.table("evaluation")
    return rows[rows.dataset == f"../{dataset.out.name}"].groupby("method").density_error.mean()


def endless(folder: str) -> None:
    out = Path(folder, "endless")
    began = time.perf_counter()
    words = command(without(folder), out, "train.steps=1000000")
    with open(log := Path(folder, "log"), "w") as errors, subprocess.Popen(words, stderr=errors) as process:
        while "training has begun" not in log.read_text() and process.poll() is None:
            time.sleep(0.01)
        print(f"the first of a million steps is done after {time.perf_counter() - began:.2f} s")
        for minute in range(1, 21):
            time.sleep(max(0, began + 60 * minute - time.perf_counter()))
            status = dict(line.split(":") for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
            now, peak = (int(status[key].split()[0]) * 1024 / 1e6 for key in ("VmRSS", "VmHWM"))
            print(f"  {minute} min: {now:.0f} MB, peak {peak:.0f} MB, {count_files(out)} files", flush=True)
        process.terminate()
    made = Finished(out, 0, 0)
    print(f"  {len(made.table('training'))} steps on {len(made.table('runs'))} runs")


def fresh(folder: str) -> None:
    keep = "store.keep_snapshots=true"
    sources = {"endless": [], "stored": ["simulation.seeds={ from = 0, count = 40 }", keep]}
    # The task, the tables that are left out, the settings, and the numbers of test seeds and of trainings.
    cases = [
        ("super-resolution", ["sample"], ["train.factor=8", "train.channels=32", "train.steps=4000"], 16, 1),
        ("super-resolution", ["sample"], ["train.steps=8000"], 48, 1),
        ("evolution", [], [], 48, 3),
    ]
    for task, tables, network, count, trainings in (case for case in cases if case[0] in TASKS):
        file = without(folder, *tables)
        file.write_text("\n".join(line for line in file.read_text().splitlines() if not line.startswith("reuse")))
        test = run(without(folder, *tables, "train"), "test", TEST_SEEDS, f"simulation.seeds.count={count}", keep)
        for seed, (name, source) in product(range(trainings), sources.items()):
            errors = errors_on(run(file, name, f"train.task={task}", f"train.seed={seed}", *network, *source), test)
            print(f"{task}, {name}: {errors['model']:.3e}, prior {errors['prior']:.3e}", flush=True)


def cores(folder: str) -> None:
    file = without(folder, "sample")
    settings = ["train.task=super-resolution", "train.steps=300", "train.reuse=1", "train.holdout=0"]
    for _ in range(3):
        one, two = (run(file, f"on-{cores}", *settings, cores=cores) for cores in ("0", "0,1"))
        solver, trainer = one.table("runs").solver_seconds.sum(), one.table("training").seconds.sum()
        # Two processes that share nothing show how far this machine's cores slow each other.
        with ThreadPoolExecutor() as pool:
            apart = list(pool.map(lambda core: run(file, f"on-{core}", *settings, cores=core).seconds, "01"))
        print(
            f"one core {one.seconds:.1f} s (solver {solver:.1f}, trainer {trainer:.1f}); two {two.seconds:.1f} s; ",
            end="",
        )
        print(f"ratio {two.seconds / one.seconds:.2f}, and {np.mean(apart) / 2 / one.seconds:.2f} for two processes")


def catalog(folder: str) -> None:
    file = without(folder, "train")
    for count in (1000, 1000, 1000, 100_000):
        settings = ["simulation.grid=16", "simulation.scale_factors=[0.01, 0.012]", f"simulation.seeds.count={count}"]
        made = run(file, "many", *settings)
        print(f"{count} runs: {1e3 * made.seconds / count:.2f} ms each, {made.peak_bytes / 1e6:.0f} MB", end=", ")
        print(f"{count_files(made.out)} files; a rerun {measured(*command(file, made.out, *settings))[0]:.2f} s")
    for sql in [
        "SELECT a, corr(sigma8, max_density) FROM runs JOIN snapshots USING (run_id) GROUP BY a",
        "SELECT k, corr(axion_mass_ev, power) FROM runs JOIN spectra USING (run_id) GROUP BY k",
    ]:
        print(f"  {timed('query', made.out, sql)[0]:.2f} s: {sql}")
    print(f"  verify: {timed('verify', made.out)[0]:.1f} s")


def parameters(folder: str) -> None:
    for task in TASKS:
        across = run(without(folder), "across", f"train.task={task}")
        for index, (mass, sigma8) in enumerate([(1.1e-22, 0.87), (1.6e-22, 0.75), (2.3e-22, 0.63), (2.3e-22, 0.87)]):
            point = [f"cosmology.axion_mass_ev={mass}", f"cosmology.sigma8={sigma8}"]
            test = run(without(folder, "sample", "train"), f"test-{index}", TEST_SEEDS, *point)
            alone = errors_on(run(without(folder, "sample"), "alone", f"train.task={task}", *point), test)
            error = errors_on(across, test)["model"]
            print(f"{task}, m = {mass}, σ8 = {sigma8}: across {error:.2e}, alone {alone['model']:.2e}, ", end="")
            print(f"ratio {error / alone['model']:.2f}; prior {alone['prior']:.2e}", flush=True)


def sweep(folder: str) -> None:
    file = ROOT / "pipelines/learning-rates.toml"
    swept = run(without(folder, file=file), "swept")
    rates = swept.table("models").learning_rate
    alone = [run(without(folder, "sweep", file=file), "one", f"train.learning_rate={rate}").seconds for rate in rates]
    print(
        f"the sweep takes {swept.seconds:.0f} s for {len(swept.table('runs'))} runs; one by one, {np.sum(alone):.0f} s"
    )
    sql = "SELECT model, learning_rate, validation_loss, density_error FROM models ORDER BY validation_loss"
    print(measured(BINARY, "query", swept.out, sql)[2])


if __name__ == "__main__":
    with scratch() as scratch_folder:
        for part in (endless, fresh, cores, catalog, parameters, sweep):
            if part.__name__ in sys.argv or len(sys.argv) == 1:
                part(scratch_folder)
