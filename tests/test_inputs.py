"""Pipeline files and arrays, as people really write and save them."""

import numpy as np
import pytest

import oracle
from product import ROOT, SMALL_ZOOM, START, TRAINING, psistream


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("grid = 32", "gird = 32", ["line 3", "unknown key `gird`", "did you mean `grid`"]),
        ("grid = 32", 'grid = "32"', ["line 3", "expected a whole number", "grid = 128"]),
        ("grid = 32", "grid = 33", ["line 3", "even", "use 36"]),
        ("grid = 32", "grid = 1000000", ["line 3", "4096"]),
        ("grid = 32", "grid = ", ["line 3"]),
        ("grid = 32", "", ["line 1", "missing key `grid`", "grid = 128"]),
        ("grid = 32", 'grid = 32\nprecision = "f16"', ["line 4", "`f32` or `f64`"]),
        ("box_mpc_h = 1.0", "box_mpc_h = nan", ["line 2", "NaN"]),
        ("[0, 1]", "{ from = 0, count = 1000000000000 }", ["line 4", "1000000"]),
        ("[0, 1]", "{ from = 0, cuont = 4 }", ["line 4", "did you mean `count`"]),
        ("[0, 1]", "[1, 1]", ["line 4", "twice"]),
        ("[0.02, 0.03]", "[0.03, 0.02]", ["line 5", "rising"]),
        ("[0.02, 0.03]", "[0.001]", ["line 5", "initial.redshift"]),
        ("[initial]", "[inital]", ["line 6", "did you mean `initial`"]),
        ("[initial]", "[cosmology]\naxion_mass_ev = 2.5\n[initial]", ["line 7", "2.5e-22"]),
        ("[initial]", "[train]\nfactor = 3\n[initial]", ["line 7", "2, 4 or 8"]),
        ("[initial]", '[sweep]\n"simulation.grid" = [32, 33]\n[initial]', ["line 7", "use 36"]),
        ("matterpower_z127", "absent", ["line 7", "cannot read"]),
    ],
)
def test_a_mistake_is_refused_with_its_line_and_its_fix(job, old, new, words):
    job.file.write_text(job.file.read_text().replace(old, new))
    message = job.refusal()
    assert all(word in message for word in words), message


def test_a_mistake_in_a_flag_names_the_flag(job):
    assert "--set simulation.grid" in job.refusal("--set", "simulation.grid=33")
    assert "table.key=value" in job.refusal("--set", "grid")
    assert "--shard" in job.write(TRAINING).refusal("--shard", "0/2")


def test_a_job_that_cannot_fit_is_refused_with_the_figures(job):
    assert "TB of memory" in job.refusal("--set", "simulation.grid=4096")
    job.write(simulation={"grid": 128, "seeds": {"from": 0, "count": 10**5}})
    assert "PB of disk" in job.refusal("--set", "simulation.scale_factors={from=0.02,to=0.03,count=10000}")


def test_bundled_pipelines_work_outside_the_repository(tmp_path):
    names = [line.split()[0] for line in psistream("init").stdout.splitlines()]
    assert sorted(names) == sorted(path.stem for path in (ROOT / "pipelines").glob("*.toml"))
    for name in names:
        psistream("init", name, cwd=tmp_path)
    small = ["--set", "simulation.grid=32", "--set", "simulation.scale_factors=[0.01]"]
    psistream("run", "mass-sweep.toml", *small, cwd=tmp_path)
    psistream("run", "ensemble.toml", *small, cwd=tmp_path)
    psistream("run", "large-box.toml", *small, "--set", "simulation.box_mpc_h=2", cwd=tmp_path)
    psistream("run", "from-disk.toml", "--set", "train.steps=2", cwd=tmp_path)
    psistream("run", "first-halo.toml", *small, cwd=tmp_path)
    psistream("run", "cold-twin.toml", *small, cwd=tmp_path)
    psistream("run", "zoom.toml", *SMALL_ZOOM, cwd=tmp_path)
    assert "1 run" in psistream("plan", "zoom.toml", cwd=tmp_path).stdout
    psistream(
        "run", "refine-large-box.toml", "--set=simulation.grid=32", "--set=simulation.box_mpc_h=0.5", cwd=tmp_path
    )
    psistream("predict", "models/refine", "out/refine-large-box", "--out", "out/refined", cwd=tmp_path)
    run = {"mass-sweep", "ensemble", "from-disk", "large-box", "first-halo", "cold-twin", "zoom", "refine-large-box"}
    for name in set(names) - run:
        assert "training takes" in psistream("plan", f"{name}.toml", cwd=tmp_path).stdout
    assert "60 runs" in psistream("plan", "quickstart.toml", cwd=tmp_path).stdout
    (tmp_path / "quickstart.toml").write_text("# mine")
    psistream("init", "quickstart", cwd=tmp_path, code=2)
    assert (tmp_path / "quickstart.toml").read_text() == "# mine"


def with_array(job, name="psi.npy"):
    simulation = {"grid": 16, "seeds": None, "scale_factors": [START], "grow_grid": False}
    return job.write(simulation=simulation, initial={"spectrum": None, "file": name})


PSI = oracle.resample(np.random.default_rng(0).standard_normal((6, 6, 6)) + 2j, 16)


@pytest.mark.parametrize(
    "array", [PSI, np.asfortranarray(PSI), PSI.astype(">c8"), PSI.real], ids=lambda a: str(a.dtype)
)
@pytest.mark.parametrize("name", ["psi.npy", "psi.npz"])
def test_an_array_is_read_in_any_order_and_precision(job, array, name):
    np.save(job.folder / "psi.npy", array)
    np.savez_compressed(job.folder / "psi.npz", a=START, psi=array)
    with_array(job, name).run()
    np.testing.assert_allclose(job.open("file").psi[0], array / np.sqrt(np.mean(np.abs(array) ** 2)), atol=1e-5)


@pytest.mark.parametrize(("scale", "kind"), [(1e30, "c8"), (1e-30, "c8"), (1e200, "c16"), (1e-200, "c16")])
def test_an_array_is_read_in_any_units(job, scale, kind):
    np.save(job.folder / "psi.npy", (scale * PSI).astype(kind))
    with_array(job).run()
    np.testing.assert_allclose(job.open("file").psi[0], PSI / np.sqrt(np.mean(np.abs(PSI) ** 2)), atol=1e-5)


@pytest.mark.parametrize(
    ("array", "words"),
    [(PSI[:8, :8, :8], "grid = 8"), (PSI[0], "shape"), (PSI.real.astype(int), "type"), (np.nan * PSI, "NaN")],
    ids=["grid", "shape", "type", "nan"],
)
def test_a_wrong_array_is_refused(job, array, words):
    np.save(job.folder / "psi.npy", array)
    assert words in with_array(job).run(code=2).stderr
    np.save(job.folder / "psi.npy", PSI)
    job.run()


def test_an_archive_is_held_to_its_checksum_and_its_own_scale_factor(job):
    np.savez(archive := job.folder / "psi.npz", psi=PSI, a=0.1)
    assert "its a is 0.1" in with_array(job, "psi.npz").refusal()
    np.savez(archive, psi=PSI)
    data = bytearray(archive.read_bytes())
    data[9000] ^= 1
    archive.write_bytes(data)
    assert "checksum" in job.run(code=2).stderr


def test_outputs_that_are_not_supported_are_refused(job):
    job.run()
    snapshot = [job.out, "--run", "seed-0000", "--a", 0.02, "--out"]
    for command in (["run", job.file, "--out"], ["export", *snapshot], ["import", job.file, "--out"], ["verify"]):
        assert "s3://" in psistream(*command, "s3://bucket/x.npz", cwd=job.folder, code=2).stderr
    learner = job.beside("learner").write(base={}, train={"dataset": "gs://bucket/x"})
    assert "gs://" in learner.refusal()
    for command in (["export", *snapshot], ["predict", job.out, *snapshot]):
        assert ".npz" in psistream(*command, "x.h5", cwd=job.folder, code=2).stderr
    assert not list(job.folder.glob("s3*")) and not (job.folder / "x.h5").exists()


def test_a_device_that_is_not_built_in_is_refused(job):
    for device in ("cuda", "wgpu"):
        assert f"--features {device}" in job.refusal("--device", device)


def test_every_verb_has_an_example_and_a_completion():
    verbs = [
        "run",
        "plan",
        "init",
        "query",
        "verify",
        "evaluate",
        "predict",
        "report",
        "export",
        "import",
        "completions",
    ]
    script = psistream("completions", "bash").stdout
    assert all(f"psistream {verb} " in psistream(verb, "--help").stdout.split("Examples:")[1] for verb in verbs)
    assert all(verb in script for verb in verbs) and "--extrapolate" in script
