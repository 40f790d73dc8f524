"""The binary against the plain NumPy oracle."""

import json
import os

import numpy as np
import pandas
import pytest

import oracle
from product import START, TABLE, psistream

SPECTRUM = oracle.table_spectrum(TABLE)


def first_wavefunction(n, universe, seed=1):
    grid = oracle.Grid(n)
    return oracle.linear_wavefunction(oracle.gaussian_field(grid, SPECTRUM, seed), grid, universe, START)


def from_file(job, psi, **simulation):
    np.save(job.folder / "psi.npy", psi)
    simulation = {"grid": len(psi), "seeds": None, **simulation}
    return {"simulation": simulation, "initial": {"spectrum": None, "file": "psi.npy"}}


def at_start(job, seeds=(0,), grid=32, **initial):
    simulation = {"grid": grid, "seeds": list(seeds), "scale_factors": [START], "precision": "f64", "grow_grid": False}
    job.write(simulation=simulation, initial=initial).run()
    return job


def contrast(job, run_id="seed-0000"):
    return np.abs(job.open(run_id).psi[0].values) ** 2 - 1


@pytest.mark.parametrize(("n", "h"), [(32, 1.0), (48, 0.7), (42, 0.7), (50, 1.0)])
@pytest.mark.parametrize(("precision", "tolerance"), [("f32", 1e-4), ("f64", 1e-7)])
def test_fixed_steps_match_the_oracle(job, n, h, precision, tolerance):
    universe = oracle.Universe(omega_m=0.3, h=h)
    psi = first_wavefunction(n, universe)
    tables = from_file(job, 8.65 * psi, scale_factors=[0.03], steps=20, precision=precision)
    job.write(tables, cosmology={"omega_m": 0.3, "h": h}).run()
    expected = oracle.kick_drift_kick(psi, oracle.Grid(n), universe, oracle.even_steps(universe, START, 0.03, 20))
    assert np.abs(job.open("file").psi[0].values - expected).max() < tolerance
    assert job.table("runs").steps[0] == 20


def test_default_steps_match_many_of_the_oracles(job):
    universe = oracle.Universe()
    psi = first_wavefunction(32, universe)
    job.write(from_file(job, psi, scale_factors=[0.02, 0.04])).run()
    expected = oracle.kick_drift_kick(psi, oracle.Grid(32), universe, np.geomspace(START, 0.04, 600))
    found = job.open("file").psi[1].values
    assert oracle.density_error(found, expected) < 1e-4 and oracle.psi_error(found, expected) < 2e-4


def test_stored_fields_and_diagnostics_match_the_oracle(job):
    fields = ["psi", "potential", "density", "velocity"]
    simulation = {"box_mpc_h": 1.2, "scale_factors": [0.035], "precision": "f64"}
    job.write(simulation=simulation, store={"fields": fields}).run()
    run, grid, universe = job.open().isel(time=0), oracle.Grid(32, 1.2), oracle.Universe()
    psi, row = run.psi.values, job.table("snapshots").iloc[0]
    density = np.abs(psi) ** 2
    np.testing.assert_allclose(run.potential, oracle.potential(psi, grid, universe), atol=1e-10)
    np.testing.assert_allclose(run.density, density)
    slope = grid.derivative(psi.real, 1) + 1j * grid.derivative(psi.imag, 1)
    np.testing.assert_allclose(run.velocity_y, universe.lam / 0.035 * (slope / psi).imag, atol=1e-9)
    assert row.edge_mass == pytest.approx(oracle.edge_mass(psi), rel=1e-6, abs=0)
    assert row.max_density == pytest.approx(density.max())
    assert row.mass_error < 1e-10 and row.energy_error < 1e-3
    shells = job.table("spectra").query("run_id == 'seed-0000'")
    k, power, modes = oracle.power_spectrum(density - 1, grid)
    np.testing.assert_allclose([shells.k, shells.power.fillna(pandas.Series(power)), shells.modes], [k, power, modes])
    assert shells.power[:6].notna().all()
    assert [row.min_potential, row.max_potential] == [run.potential.min(), run.potential.max()]


def test_both_methods_match_the_oracle_from_the_same_contrast(job):
    field, particles = at_start(job), at_start(job.beside("particles"), method="particles")
    arguments = contrast(field), oracle.Grid(32), oracle.Universe(), START
    assert np.abs(field.open().psi[0].values - oracle.linear_wavefunction(*arguments)).max() < 1e-8
    assert np.abs(particles.open().psi[0].values - oracle.particle_wavefunction(*arguments)).max() < 1e-8


def test_a_seed_is_one_universe_on_every_grid_and_thread_count(job):
    small, large = at_start(job, grid=16), at_start(job.beside("large"), grid=40)
    np.testing.assert_allclose(oracle.resample(contrast(large), 16), contrast(small), atol=1e-14)
    one, three = (job.beside(name).write(initial={"method": "particles"}) for name in ("one", "three"))
    one.run("--threads", 1)
    three.run("--threads", 3)
    assert one.contents() == three.contents()


def test_a_seed_keeps_its_universe_between_versions(job):
    assert contrast(at_start(job))[1, 2, 3] == pytest.approx(-0.014122305940608, abs=1e-12)


def test_the_mean_spectrum_is_the_tables_and_pairs_and_fixed_amplitudes_are_exact(job):
    grid, seeds = oracle.Grid(16), 200
    modes = np.sqrt(SPECTRUM(np.sqrt(grid.k2))) * (grid.k2 > 0)
    _, expected, counts = oracle.power_spectrum(np.fft.ifftn(modes, norm="forward").real, grid)
    shells = at_start(job, range(seeds), grid=16).table("spectra").groupby("k").power
    # A shell's mean scatters by its own error; the lowest modes of a steep spectrum rule it.
    assert (np.abs(shells.mean() - expected) < 4 * shells.std() / np.sqrt(seeds)).all()
    assert shells.std().iloc[0] / expected[0] > np.sqrt(1 / counts[0])

    fixed = at_start(job.beside("fixed"), grid=16, fixed_amplitude=True, paired=True)
    np.testing.assert_allclose(fixed.table("spectra").power, np.tile(expected, 2), rtol=1e-6)
    np.testing.assert_allclose(contrast(fixed, "seed-0000-inverted"), -contrast(fixed), atol=1e-14)
    assert fixed.table("runs").split_key.nunique() == 1


def test_an_unresolved_run_stops_keeps_its_snapshots_and_names_a_grid_that_does(job):
    job.write(simulation={"seeds": list(range(6)), "scale_factors": [0.03, 0.06]})
    done = job.run(code=3)
    runs = job.table("runs").set_index("run_id")
    assert set(runs.status) == {"complete", "unresolved"} and job.table("snapshots").grid_error.max() <= 0.01
    failed = runs.query("status == 'unresolved'").index[0]
    assert np.isfinite(job.open(failed).psi[0]).all() and np.isnan(job.open(failed).psi[1]).all()
    assert f"a = 0.06: {(runs.status == 'complete').sum()} of 6" in done.stdout and failed in done.stdout
    job.run(code=3)

    advice = [word.strip(",") for word in done.stderr.split() if word.startswith("simulation.")]
    psistream("run", job.file, "--out", job.folder / "finer", "--set", advice[0], "--set", advice[1])

    job.run("--set", "simulation.allow_unresolved=true")
    assert list(job.table("runs").status) == list(runs.status) and len(job.table("snapshots")) == 12


def test_plan_foresees_the_steps_the_disk_and_where_the_grid_fails(job):
    job.write(simulation={"grid": 48, "seeds": list(range(10)), "scale_factors": [0.03, 0.2]})
    plan = json.loads(psistream("plan", job.file, "--json").stdout)
    assert "should become unresolved" in psistream("plan", job.file).stdout and not job.out.exists()
    job.run(code=3)
    for expected, found in zip(plan["runs"], job.table("runs").itertuples(), strict=True):
        assert expected["resolved_until"] == pytest.approx(found.resolved_until, rel=0.1)
        assert expected["steps"] == pytest.approx(found.steps, rel=0.3)
    sizes = {path.stat().st_ino: path.stat().st_size for path in job.times()}.values()
    assert plan["total"]["disk_bytes"] == pytest.approx(sum(sizes), rel=0.1)
    # The plan counts the runs' own files, and not those that the folder has once, or that the first runs share out.
    assert 0 < len(sizes) - plan["total"]["files"] <= 6 + 10 * os.cpu_count()
    assert plan["cases"][0]["k_jeans_start"] == pytest.approx(oracle.Universe().jeans_k(START))
