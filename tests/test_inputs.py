"""Pipeline files, spectrum tables and arrays, as people really write and save them."""

import numpy as np
import pytest

import oracle
from product import ROOT, START, TABLE, TRAINING, psistream

K, POWER = np.loadtxt(TABLE, unpack=True)
TRANSFER = ROOT / "data/axioncamb_m2.5e-22_transfer_z127.dat"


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
    psistream("run", "from-disk.toml", "--set", "train.steps=2", cwd=tmp_path)
    for name in set(names) - {"mass-sweep", "ensemble", "from-disk"}:
        assert "training takes" in psistream("plan", f"{name}.toml", cwd=tmp_path).stdout
    assert "60 runs" in psistream("plan", "quickstart.toml", cwd=tmp_path).stdout
    (tmp_path / "quickstart.toml").write_text("# mine")
    psistream("init", "quickstart", cwd=tmp_path, code=2)
    assert (tmp_path / "quickstart.toml").read_text() == "# mine"


def rows(*columns, gap=" "):
    return [gap.join(f"{value:.17e}" for value in row) for row in zip(*columns)]


def with_table(job, text, cosmology=None, **spectrum):
    (job.folder / "table.dat").write_bytes(text if isinstance(text, bytes) else "\n".join(text).encode())
    simulation = {"grid": 16, "seeds": [0], "scale_factors": [START], "precision": "f64"}
    initial = {"spectrum": {"file": "table.dat", "redshift": 127, **spectrum}}
    return job.write(simulation=simulation, initial=initial, cosmology=cosmology or {})


def power(job):
    job.run()
    return job.table("spectra").power[:4]


@pytest.mark.parametrize(
    "text",
    [
        ["k,P", *rows(K, POWER, gap=",")],
        ["Linear spectrum, z = 127", "", "k [h/Mpc]\tP", *rows(K, POWER, gap="\t"), "", ""],
        ["," + row for row in rows(K[::-1], POWER[::-1], gap=",")],
        "\r\n\r\n".join(rows(K, POWER, gap=";")).encode("utf-8-sig"),
        "\r\n".join(rows(K, POWER, gap="\t")).encode("utf-16"),
    ],
    ids=["csv", "titled", "falling", "windows", "utf-16"],
)
def test_a_table_gives_one_spectrum_however_it_was_saved(job, text):
    assert list(power(with_table(job, text))) == list(power(with_table(job.beside("clean"), rows(K, POWER))))


def test_every_layout_and_redshift_gives_one_spectrum(job):
    cosmology, universe = {"sigma8": 0.8}, oracle.Universe()
    expected = power(with_table(job, rows(K, POWER), cosmology))
    transfer, other = np.sqrt(POWER / K**0.965), np.ones_like(K)
    header = "# 1:k (h/Mpc)  2:d_g  3:d_tot  4:phi"
    for layout, text in {
        "log10-power": rows(np.log10(K), np.log10(POWER)),
        "camb-transfer": rows(K, *[other] * 5, transfer, transfer, other),
        "axioncamb-transfer": rows(K, *[1e5 * other] * 6, other, transfer),
        "class-transfer": [header, *rows(K, other, -transfer * K**2, other)],
    }.items():
        assert "layout" in with_table(job.beside(layout), text).refusal()
        np.testing.assert_allclose(power(with_table(job.beside(layout), text, cosmology, layout=layout)), expected)

    later = rows(K, POWER * (universe.growth(0.5) / universe.growth(START)) ** 2)
    expected = power(with_table(job.beside("early"), rows(K, POWER)))
    np.testing.assert_allclose(power(with_table(job.beside("late"), later, redshift=1)), expected, rtol=1e-6)


def test_the_fuzzy_cutoff_is_applied_to_a_cold_table(job):
    x = 2.22 * 2.5 ** (1 / 25 - np.log(2.5) / 1000) * K / (9 * np.sqrt(2.5))
    cutoff = np.sin(x**2.5) / (x**2.5 * (1 + 0.16 * 2.5**-0.05 * x**3.5))
    cold = 1e-2 * K / (1 + (K / 0.02) ** 3.6) * 1e4
    found = power(with_table(job, rows(K, cold), fuzzy_cutoff=True))
    expected = power(with_table(job.beside("fuzzy"), rows(K, cold * cutoff**2)))
    np.testing.assert_allclose(found[:1], expected[:1], rtol=0.01)
    assert found[1] < 0.01 * power(with_table(job.beside("cold"), rows(K, cold)))[1]


@pytest.mark.parametrize(
    ("text", "settings", "words"),
    [
        (rows(K[K < 10], POWER[K < 10]), {}, "higher k"),
        (rows(K[K > 8], POWER[K > 8]), {}, "lower k"),
        (rows(K[K > 1], POWER[K > 1]), {"layout": "camb-transfer"}, "σ8"),
        (rows(K, np.sqrt(POWER / K)), {}, "camb-transfer"),
        (rows(POWER, K), {}, "first column"),
        (["# k [1/Mpc]  P [Mpc^3]", *rows(K, POWER)], {}, "h/Mpc"),
        (TRANSFER.read_bytes(), {"layout": "camb-transfer"}, "axioncamb-transfer"),
        (["# 1:k 2:d_g 3:d_b 4:d_tot", *rows(K, POWER, POWER)], {"layout": "class-transfer"}, "set `column`"),
        (bytes(range(256)) * 99, {}, "initial.spectrum.file"),
    ],
    ids=["short", "late", "no-sigma8", "transfer", "swapped", "units", "axioncamb", "stale", "binary"],
)
def test_a_table_is_never_guessed_at_or_extrapolated(job, text, settings, words):
    assert words in with_table(job, text, **settings).refusal()


def with_array(job, name="psi.npy"):
    simulation = {"grid": 16, "seeds": None, "scale_factors": [START], "grow_grid": False}
    return job.write(simulation=simulation, initial={"spectrum": None, "file": name})


PSI = oracle.resample(np.random.default_rng(0).standard_normal((6, 6, 6)) + 2j, 16)


@pytest.mark.parametrize(
    "array", [PSI, np.asfortranarray(PSI), PSI.astype(">c8"), 1e-20 * PSI, PSI.real], ids=lambda a: str(a.dtype)
)
@pytest.mark.parametrize("name", ["psi.npy", "psi.npz"])
def test_an_array_is_read_in_any_order_precision_and_scale(job, array, name):
    np.save(job.folder / "psi.npy", array)
    np.savez_compressed(job.folder / "psi.npz", a=START, psi=array)
    with_array(job, name).run()
    np.testing.assert_allclose(job.open("file").psi[0], array / np.sqrt(np.mean(np.abs(array) ** 2)), atol=1e-5)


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
