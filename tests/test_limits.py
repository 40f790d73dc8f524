"""Absurd input is refused, with its cause, in little memory."""

import io
import resource
import subprocess
import zipfile

import numpy as np
import pytest

from product import BINARY, TRAINING


def refusal(folder, *arguments, code=2):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))

    command = [BINARY, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, preexec_fn=cap, timeout=60)
    assert done.returncode == code and "fix:" in done.stderr and len(done.stderr) < 2000, done.stderr[:2000]
    return done.stderr


def header(shape):
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"descr": "<c8", "fortran_order": False, "shape": shape})
    return buffer.getvalue() + bytes(64)


@pytest.mark.parametrize(
    "setting",
    [
        "simulation.grid=1000000",
        "simulation.seeds={from=0,count=1000000000000}",
        "simulation.scale_factors={from=0.02,to=0.03,count=1000000000000}",
        *(f"train.{key}=1000000000000" for key in ("channels", "blocks", "batch", "steps", "factor", "crop")),
    ],
)
@pytest.mark.parametrize("verb", ["run", "plan"])
def test_absurd_sizes(job, verb, setting):
    assert setting.split("=")[0] in refusal(job.folder, verb, job.write(TRAINING).file, "--set", setting)


@pytest.mark.parametrize(
    "key",
    [
        *(f"cosmology.{key}" for key in ("omega_m", "omega_b", "h", "axion_mass_ev", "sigma8", "n_s")),
        *("simulation.box_mpc_h", "simulation.accuracy", "initial.redshift", "initial.spectrum.redshift"),
        *(f"train.{key}" for key in ("learning_rate", "clip", "holdout", "validation", "wait_seconds")),
        *("train.physics_weight", "train.physics_gap", "store.restart_seconds"),
    ],
)
def test_nan_and_infinity(job, key):
    for value in ("nan", "inf", "-inf"):
        assert key in refusal(job.folder, "run", job.write(TRAINING).file, "--set", f"{key}={value}")


def test_huge_and_binary_tables_and_pipelines(job):
    with open(job.folder / "huge", "wb") as huge:
        huge.truncate(1 << 36)
    (job.folder / "binary").write_bytes(np.random.default_rng(0).bytes(1 << 22))
    for name in ("huge", "binary", "/dev/zero"):
        assert "initial.spectrum.file" in refusal(job.folder, "run", job.file, "--set", f"initial.spectrum.file={name}")
        assert name in refusal(job.folder, "run", name)
        assert name in refusal(job.folder, "import", name, "--out", "imported")


def test_an_array_in_place_of_a_manifest(job):
    np.savez(job.folder / "psi.npz", psi=np.ones((8, 8, 8), complex))
    assert "takes a manifest" in refusal(job.folder, "import", "psi.npz", "--out", "imported")


@pytest.mark.parametrize("shape", [(4096,) * 3, (10**6,) * 3, (2**62,) * 3, (10**12,), (0, 0, 0)])
def test_headers_that_lie(job, shape):
    (job.folder / "lie.npy").write_bytes(header(shape))
    with zipfile.ZipFile(job.folder / "lie.npz", "w") as archive:
        archive.writestr("psi.npy", header(shape))
        archive.filelist[0].file_size = 1 << 62
    for name in ("lie.npy", "lie.npz"):
        manifest = f"box_mpc_h = 1.0\n[cosmology]\n[[snapshot]]\nfile = '{name}'\nrun = 'a'\na = 0.1"
        (job.folder / "import.toml").write_text(manifest)
        refusal(job.folder, "import", "import.toml", "--out", "imported")
        refusal(job.folder, "predict", name, "--factor", 4, "--out", "fine.npz")
        refusal(job.folder, "run", job.write(initial={"spectrum": None, "file": name}, simulation={"seeds": None}).file)


def test_a_header_of_four_gigabytes(job):
    lie = b"\x93NUMPY\x02\x00\xff\xff\xff\xff" + bytes(64)
    (job.folder / "lie.npy").write_bytes(lie)
    np.savez(job.folder / "lie.npz", psi=np.ones((4, 4, 4), complex))
    with zipfile.ZipFile(job.folder / "lie.npz", "a") as archive:
        archive.writestr("a.npy", lie)
    for name in ("lie.npy", "lie.npz"):
        assert "header" in refusal(job.folder, "predict", name, "--factor", 4, "--out", "fine.npz")


def test_a_job_over_the_address_space(job):
    assert "of memory" in refusal(job.folder, "run", job.file, "--set", "simulation.grid=512")


def test_queries_without_end(job):
    job.run()
    product = "FROM range(1000000000000)"
    assert "--memory-mib" in refusal(job.folder, "query", job.out, f"SELECT * {product} ORDER BY -value")
    assert "--format csv" in refusal(job.folder, "query", job.out, f"SELECT * {product}")
    # No estimate foresees this one.
    sql = "SELECT repeat(run_id, 100000000) a, repeat(status, 100000000) b FROM runs"
    assert "out of memory" in refusal(job.folder, "query", job.out, sql, "--format", "csv", code=1)
    command = [BINARY, "query", job.out, f"SELECT * {product}", "--format", "csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert len(process.stdout.read(1 << 24)) == 1 << 24
        process.stdout.close()
        assert process.wait(timeout=20) == 0
