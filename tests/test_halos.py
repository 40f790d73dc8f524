"""The halo finder, on planted halos and through every command that fills its tables."""

import numpy as np
import pytest

from product import BLOCK, Job, flip, psistream

A, SIDE, BOX, OMEGA_M, HBAR_OVER_M = 0.25, 192, 0.24, 0.27, 1.91715e-2 / 2.5
CELL, MEAN_DENSITY = BOX / SIDE, 2.775366e11 * OMEGA_M
OMEGA = OMEGA_M / (OMEGA_M + (1 - OMEGA_M) * A**3)
THRESHOLD = (18 * np.pi**2 + 82 * (OMEGA - 1) - 39 * (OMEGA - 1) ** 2) / OMEGA
SMALL_BOX = {
    "simulation": {
        "solver": "particle-mesh",
        "box_mpc_h": 2.5,
        "grid": 48,
        "seeds": [20, 21, 22],
        "scale_factors": [0.1, 0.5, 1.0],
    }
}


def offsets(centre):
    return np.meshgrid(
        *((np.arange(SIDE) * CELL - c + BOX / 2) % BOX - BOX / 2 for c in centre), indexing="ij", sparse=True
    )


def profile(r, core_radius, scale_radius):
    """A true soliton, which an NFW envelope takes over from at 2.5 core radii."""
    peak = 2.85 * HBAR_OVER_M**2 / (1.5e4 * OMEGA_M * A * core_radius**4)
    soliton = lambda r: peak / (1 + 0.091 * (r / core_radius) ** 2) ** 8  # noqa: E731
    nfw = lambda r: 1 / (r * (1 + r / scale_radius) ** 2)  # noqa: E731
    join = 2.5 * core_radius
    return np.where(r < join, soliton(r), soliton(join) * nfw(np.maximum(r, join)) / nfw(join)) * np.exp(
        -((r / 0.04) ** 6)
    )


def true_mass(*shape):
    r = np.linspace(1e-6, 0.1, 20_000)
    mass = np.cumsum(4 * np.pi * r**2 * profile(r, *shape)) * (r[1] - r[0])
    return MEAN_DENSITY * mass[mass > THRESHOLD * 4 / 3 * np.pi * r**3][-1]


def planted(halos):
    return sum(profile(np.sqrt(sum(x**2 for x in offsets(centre))), *shape) for centre, shape in halos)


def search(folder, density, *flags):
    """Imports the density on a background that brings its mean to 1, and finds its halos."""
    assert density.mean() < 1
    np.save(folder / "psi.npy", np.sqrt(density + 1 - density.mean()).astype(np.complex64))
    (folder / "manifest.toml").write_text(
        f"box_mpc_h = {BOX}\ncosmology = {{ omega_m = {OMEGA_M}, axion_mass_ev = 2.5e-22 }}\n"
        f'snapshot = [{{ file = "psi.npy", run = "planted", a = {A} }}]'
    )
    job = Job(folder)
    psistream("import", folder / "manifest.toml", "--out", job.out)
    psistream("halos", job.out, *flags)
    return job


def test_planted_halos_are_all_found_across_edges_and_side_by_side(tmp_path):
    halos = [
        ((0.0004, 0.2391, 0.0), (0.0019, 0.008)),
        ((0.1003, 0.1207, 0.12), (0.0022, 0.005)),
        ((0.1303, 0.1301, 0.11), (0.0025, 0.004)),
        ((0.06, 0.2385, 0.1502), (0.003, 0.01)),
    ]
    job = search(tmp_path, planted(halos))
    found = job.table("halos")
    assert list(found.halo) == [0, 1, 2, 3] and found.mass.is_monotonic_decreasing
    for centre, shape in halos:
        distance = np.linalg.norm((found[["x", "y", "z"]].values - centre + BOX / 2) % BOX - BOX / 2, axis=1)
        halo = found.iloc[distance.argmin()]
        assert distance.min() < 0.05 * CELL
        assert halo.mass == pytest.approx(true_mass(*shape), rel=0.03)
        assert halo.mass == pytest.approx(4 / 3 * np.pi * halo.radius**3 * THRESHOLD * MEAN_DENSITY)
        assert halo.core_radius == pytest.approx(shape[0], rel=0.01)
        assert halo.core_density == pytest.approx(profile(0.0, *shape), rel=0.01)
        r = np.linspace(0, shape[0], 1000)
        assert halo.core_mass == pytest.approx(
            MEAN_DENSITY * np.trapezoid(4 * np.pi * r**2 * profile(r, *shape), r), rel=0.03
        )
        shells = job.table("profiles").query("halo == @halo.halo")
        assert len(shells) > 8
        np.testing.assert_allclose(shells.density, profile(shells.r, *shape), rtol=0.1)
    psistream("report", job.out)
    assert {"cores", "mass-function", "profiles"} <= {file.stem for file in (job.out / "report").iterdir()}


def test_a_core_of_under_a_cell_or_that_is_no_soliton_has_no_fit(tmp_path):
    narrow, wide = planted([((0.05, 0.05, 0.05), (0.9 * CELL, 0.001))]), planted([((0.15, 0.15, 0.15), (0.004, 0.004))])
    halos = search(tmp_path, narrow + 10 * wide).table("halos")
    assert len(halos) == 2 and halos[["core_radius", "core_density", "core_mass"]].isna().all(axis=None)


def test_filaments_and_interference_are_not_halos(tmp_path):
    x, y, z = offsets((0.06, 0.06, 0.06))
    random = np.random.default_rng(0)
    k = np.meshgrid(*[2 * np.pi * np.fft.fftfreq(SIDE, CELL)] * 3, sparse=True)
    modes = random.normal(size=(SIDE,) * 3 + (2,)) @ [1, 1j] * np.exp(-sum(axis**2 for axis in k) / (4 * 500**2))
    granules = np.abs(np.fft.ifftn(modes)) ** 2
    granules /= granules.mean()
    fringed = 900 * np.exp(-(x**2 + y**2) / (2 * 0.0015**2)) * (1 + 0.8 * np.cos(2 * np.pi * z / 0.006))
    x, y, z = offsets((0.17, 0.17, 0.17))
    granular = 400 * np.exp(-(y**2 + z**2) / (2 * 0.002**2)) * granules
    halo = planted([((0.17, 0.06, 0.06), (0.0025, 0.008))])
    r = np.sqrt(sum(axis**2 for axis in offsets((0.17, 0.06, 0.06))))
    density = fringed + granular + halo * np.where(r > 0.007, granules, 1)
    found = search(tmp_path, density).table("halos")
    assert len(found) == 1 and found.x[0] == pytest.approx(0.17, abs=CELL)


def test_streaming_and_searching_afterwards_give_the_same_rows(job):
    assert "with a resolved soliton" in job.write(SMALL_BOX, halos={}).run().stdout
    expected = {name: job.table(name) for name in ("halos", "profiles")}
    counts = job.table("snapshots").groupby("snapshot").halos.sum()
    assert counts[0] == 0 and counts.sum() == len(expected["halos"]) > 2
    ways = {"kept": {}, "no_density": {"fields": ["potential"]}, "unkept": {"keep_snapshots": False}}
    for name, store in ways.items():
        for by_command in (True, False):
            (other := job.beside(f"{name}-{by_command}").write(SMALL_BOX, store=store)).run()
            assert other.table("snapshots").halos.isna().all()
            shards = other.contents()
            psistream("halos", other.out) if by_command else other.write(SMALL_BOX, store=store, halos={}).run()
            assert all(other.table(table).equals(rows) for table, rows in expected.items())
            assert all(other.contents()[key] == digest for key, digest in shards.items() if key != "snapshots")
    (unkept := job.beside("streamed").write(SMALL_BOX, halos={}, store={"keep_snapshots": False})).run()
    assert unkept.table("halos").equals(expected["halos"]) and not (unkept.out / "runs").exists()
    query = "SELECT count(DISTINCT (run_id, snapshot, halo)) FROM halos JOIN profiles USING (run_id, snapshot, halo)"
    assert psistream("query", job.out, query, "--format", "csv").stdout.split()[-1] == str(counts.sum())


def test_another_overdensity_replaces_the_rows_and_the_same_one_changes_nothing(job):
    job.write(SMALL_BOX, halos={}).run()
    before, times = job.table("halos"), job.times()
    psistream("halos", job.out)
    assert {path: time for path, time in job.times().items() if path in times} == times
    psistream("halos", job.out, "--overdensity", 100)
    after = job.table("halos")
    assert set(after.overdensity) == {100} and after.mass.max() > before.mass.max()
    assert "multiple of the mean density" in psistream("halos", job.out, "--overdensity", 0.5, code=2).stderr
    psistream("verify", job.out)


@pytest.mark.parametrize("table", ["halos", "profiles"])
@pytest.mark.parametrize("damage", [flip, lambda path: path.unlink()])
def test_damaged_rows_are_reported_and_found_again_without_simulating(job, table, damage):
    job.write(SMALL_BOX, halos={}).run()
    expected, written = job.contents(), job.shard("seed-0020", 2, "density").stat().st_mtime_ns
    damage(job.out / "catalog" / table / BLOCK)
    assert "`psistream halos" in psistream("verify", job.out, code=1).stdout
    psistream("halos", job.out)
    psistream("verify", job.out)
    assert job.contents() == expected and job.shard("seed-0020", 2, "density").stat().st_mtime_ns == written
