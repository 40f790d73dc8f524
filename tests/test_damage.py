"""Whatever happens to a folder is caught, or changes no answer. FLIPS=2000 makes the first test a long one."""

import json
import os
import random
import re
import shutil
import subprocess
import zipfile
from collections import defaultdict

import pytest
import zarr

import psistream as module
from product import BINARY, BLOCK, TRAINING, Job, digests, flip, psistream

SMALL = {"simulation": {"grid": 16, "seeds": list(range(5)), "scale_factors": [0.012, 0.015]}}
TABLES = ["runs", "snapshots", "spectra", "training", "evaluation", "evaluation_spectra", "evaluation_pdf"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """An evolution model, which needs the spectrum too, with an earlier model and scores on another dataset."""
    job = Job(tmp_path_factory.mktemp("original"))
    for steps in (2, 3):
        job.write(SMALL, train={"task": "evolution", "channels": 2, "steps": steps}, report={}).run()
    other = job.beside("other").write(SMALL, simulation={"seeds": [9]})
    other.run()
    psistream("evaluate", job.out, "--dataset", other.out)
    return job


@pytest.fixture
def trained(original, job):
    shutil.copy(original.file, job.file)
    shutil.copytree(original.out, job.out)
    return job


def readers(name):
    """The commands that read a file, each with the file that holds its answer, if that is not its output."""
    run = ["--run", (re.findall(r"seed-\d+", name) or ["seed-0001"])[0], "--a", "0.015", "--out", "answer.npz"]
    table = re.findall(r"catalog/(\w+)/", name) or ["runs"]
    return [
        (["query", "job", f"SELECT * FROM {table[0]}", "--format", "csv"], None),
        (["export", "job", *run[:3], "0.012", *run[4:]], "answer.npz"),
        (["export", "job", *run], "answer.npz"),
        (["predict", "job/model-1" if "model-1" in name else "job", "job", *run], "answer.npz"),
    ]


def answer(folder, command, file):
    """None if the command fails, as it must with a message and not with a crash."""
    done = subprocess.run([BINARY, *command], cwd=folder, capture_output=True)
    assert done.returncode in (0, 1, 2) and b"panicked" not in done.stderr, done.stderr
    if done.returncode or not file:
        return None if done.returncode else done.stdout
    with zipfile.ZipFile(folder / file) as archive:
        found = [(entry.filename, entry.CRC) for entry in archive.infolist()]
    (folder / file).unlink()
    return found


def test_one_flipped_bit_anywhere_is_caught_or_changes_no_answer(trained):
    kinds, chance, expected = defaultdict(list), random.Random(0), {}
    for name in sorted(digests(trained.out)):
        if (trained.out / name).stat().st_size:
            kinds[re.sub(r"seed-\d+|[0-9a-f]{16}|c\.\d|(?<=^report/).*", "", name)].append(name)
    assert len(kinds) > 30
    for index in range(int(os.environ.get("FLIPS", 3 * len(kinds)))):
        name = chance.choice(list(kinds.values())[index % len(kinds)])
        path = trained.out / name
        for command, file in readers(name):
            if (key := tuple(command)) not in expected:
                expected[key] = answer(trained.folder, command, file)
                assert expected[key]
        flip(path, bit := chance.randrange(8 * path.stat().st_size))
        found = [(answer(trained.folder, *reader), expected[tuple(reader[0])]) for reader in readers(name)]
        assert all(own in (None, clean) for own, clean in found), (name, bit)
        if answer(trained.folder, ["verify", "job"], None):
            # No command reads a figure's file, and a group need not have consolidated metadata.
            assert name.endswith(".png") or b"psistream-sha256:" not in path.read_bytes(), (name, bit)
            assert all(own == clean for own, clean in found) and not name.endswith((".json", ".parquet")), (name, bit)
        flip(path, bit)
        shutil.rmtree(trained.out / "damaged", ignore_errors=True)


@pytest.mark.parametrize(
    "pattern",
    [
        "catalog/training/*",
        "model/training.parquet",
        "catalog/evaluation/model.parquet",
        "catalog/evaluation_pdf/model.parquet",
        "catalog/models/*",
        "initial/*.txt",
        "tables/*/*",
        "pipeline.toml",
        "report.html",
    ],
)
def test_run_mends_these_and_does_not_train_again(trained, pattern):
    before, history = trained.contents(), trained.table("training")
    [path] = trained.out.glob(pattern)
    flip(path)
    assert path.name in psistream("verify", trained.out, code=1).stdout
    assert "training has begun" not in trained.run().stderr
    psistream("verify", trained.out)
    assert trained.contents() == before and trained.table("training").equals(history)


def test_an_earlier_model_takes_the_sound_copy_of_its_training_table(trained):
    flip(trained.out / "catalog/training/model.parquet")
    trained.run("--set", "train.steps=4")
    psistream("verify", trained.out)


@pytest.mark.parametrize("pattern", ["catalog/training/model.parquet", "initial/*.txt", "model/weights.safetensors"])
def test_a_removed_file_is_missed_and_restored(trained, pattern):
    before, [path] = trained.contents(), trained.out.glob(pattern)
    path.unlink()
    assert path.name in psistream("verify", trained.out, code=1).stdout
    trained.run()
    psistream("verify", trained.out)
    assert trained.contents()["training"] == before["training"] and path.exists()


@pytest.mark.parametrize("name", ["model/model.json", "model/weights.safetensors", "dataset.json", "pipeline.toml"])
def test_run_refuses_what_it_cannot_mend(trained, name):
    flip(trained.out / name)
    before = digests(trained.out)
    record = trained.out / "pipeline.toml"
    message = psistream("run", record, "--out", trained.out, code=2 if name == record.name else 1).stderr
    assert name in message and "fix:" in message and digests(trained.out) == before


def test_a_lost_manifest_is_made_again_around_the_runs(trained):
    before = trained.contents()
    (trained.out / "dataset.json").unlink()
    assert "another dataset" in trained.run("--set", "cosmology.omega_m=0.3", code=1).stderr
    trained.run()
    assert trained.contents() == before


def test_a_stray_copy_is_named_and_never_counted(trained):
    def counts():
        sql = " UNION ALL ".join(f"SELECT count(*), '{table}' FROM {table}" for table in TABLES)
        return sorted(psistream("query", trained.out, sql).stdout.splitlines()), len(module.snapshots(trained.out))

    before = counts()
    for path in [*trained.out.glob(f"catalog/*/{BLOCK}"), *trained.out.glob("catalog/*/model.parquet")]:
        shutil.copy(path, path.with_stem(f"{path.stem} (copy)"))
    assert psistream("verify", trained.out, code=1).stdout.count("(copy).parquet") == 7 and counts() == before


def test_runs_of_other_physics_that_were_copied_in_are_caught_and_remade(job):
    other, whole = job.beside("other"), job.beside("whole")
    other.write(SMALL, cosmology={"omega_m": 0.3}).run()
    whole.write(SMALL).run()
    job.write(SMALL).run()
    subprocess.run(["cp", "-r", other.out / "runs", other.out / "catalog", job.out])
    for command in (["query", job.out, "SELECT avg(power) FROM spectra"], ["run", job.file, "--out", job.out]):
        assert "another dataset" in psistream(*command, code=1).stderr
    with pytest.raises(OSError, match="another dataset"):
        module.open_ensemble(job.out)
    assert psistream("verify", job.out, code=1).stdout.count("another dataset") == 1
    job.run()
    assert job.contents() == whole.contents()


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_users_own_attributes_are_no_damage(trained):
    store = trained.out / "runs/seed-0001.zarr"
    group = zarr.open_group(store, mode="a")
    group.attrs["note"] = group["psi"].attrs["note"] = group["a"].attrs["note"] = "mine"
    zarr.consolidate_metadata(store)
    psistream("verify", trained.out)
    node = json.loads((store / "zarr.json").read_text())
    (store / "zarr.json").write_text(json.dumps({**node, "consolidated_metadata": None}))
    psistream("verify", trained.out)

    (store / "x/c.0").unlink()
    psistream("verify", trained.out, code=1)
    trained.run()
    assert zarr.open_array(store / "psi", mode="r").attrs["note"] == "mine"
    zarr.open_group(store, mode="a").attrs["box_mpc_h"] = 2.0
    psistream("verify", trained.out, code=1)


def test_a_missing_shard_is_an_error_in_python_and_not_nan(job):
    job.write(simulation=TRAINING["simulation"]).run()
    opened = module.open_ensemble(job.out)
    job.shard("seed-0003", 1).unlink()
    for read in (opened.load, lambda: module.open_ensemble(job.out)):
        with pytest.raises(OSError, match="psistream verify"):
            read()
