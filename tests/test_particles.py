"""The particle-mesh solver, against linear theory, the waves and plain NumPy. These seeds set no constant."""

import json

import numpy as np
import pytest

from product import LABELS, ROOT, START, TRAINING, psistream
from psistream.torch import Snapshots

PARTICLES = {"simulation": {"solver": "particle-mesh", "seeds": [20]}}
LARGE_BOX = {"simulation": {"box_mpc_h": 500.0, "scale_factors": [1.0]}, "initial": {"spectrum": None}}
RUN = "seed-0020"


def vectors(snapshot, name):
    return np.array([snapshot[f"{name}_{axis}"].values for axis in "xyz"], float)


def growth(a, omega_m=0.27):
    x = np.linspace(1e-9, a, 200_001)
    hubble = np.sqrt(omega_m / x**3 + 1 - omega_m)
    return hubble[-1] * np.trapezoid((x * hubble) ** -3.0, x)


@pytest.mark.parametrize("steps", [None, 1])
def test_linear_growth_is_right_with_any_number_of_steps(job, steps):
    simulation = {"scale_factors": [START, 1.0], "steps": steps}
    job.write(
        PARTICLES, LARGE_BOX, simulation=simulation, cosmology={"sigma8": 0.01}, initial={"fixed_amplitude": True}
    ).run()
    first, last = (rows[:3] for _, rows in job.table("spectra").groupby("snapshot"))
    np.testing.assert_allclose(last.power.values / first.power.values, (growth(1) / growth(START)) ** 2, rtol=0.01)
    np.testing.assert_allclose(last.power, last.linear_power, rtol=0.01)


def test_a_few_steps_give_the_nonlinear_spectrum_of_many(job):
    job.write(PARTICLES, LARGE_BOX, simulation={"box_mpc_h": 200.0}).run()
    (
        fine := job.beside("fine").write(
            PARTICLES, LARGE_BOX, simulation={"box_mpc_h": 200.0, "accuracy": 8, "precision": "f64"}
        )
    ).run()
    own, truth = job.table("spectra").dropna(), fine.table("spectra").dropna()
    assert len(own) == 7 and (own.power / own.linear_power - 1).abs().max() > 0.1
    np.testing.assert_allclose(own.power, truth.power, rtol=0.005)
    assert fine.table("snapshots").energy_error[0] < 1e-3 and job.table("snapshots").mass_error[0] < 1e-6


def test_before_streams_cross_it_has_the_carrier_solvers_spectrum(job):
    box = {"simulation": {"box_mpc_h": 3.0, "grid": 48, "scale_factors": [0.05]}}
    job.write(PARTICLES, box).run()
    (carrier := job.beside("carrier").write(PARTICLES, box, simulation={"solver": "carrier"})).run()
    own, truth = job.table("spectra"), carrier.table("spectra")
    np.testing.assert_allclose(own.power[own.k <= 8], truth.power[own.k <= 8], rtol=0.005)
    np.testing.assert_allclose(own.power.dropna(), truth.power[own.power.notna()], rtol=0.1)


def test_a_large_box_starts_from_second_order_displacements(job):
    start = {"simulation": {"scale_factors": [0.1]}, "initial": {"redshift": 9}, "store": {"fields": ["particles"]}}
    runs = {0.8: job, 1e-4: job.beside("faint")}
    for sigma8, run in runs.items():
        run.write(PARTICLES, LARGE_BOX, start, cosmology={"sigma8": sigma8}).run()
    full, faint = (runs[sigma8].open(RUN).isel(time=0) for sigma8 in runs)
    first = vectors(faint, "displacement") * 0.8 / 1e-4
    k = np.meshgrid(*[2j * np.pi * np.fft.fftfreq(32, 500 / 32) * (np.arange(32) != 16)] * 3, indexing="ij")
    strain = np.array([[np.fft.ifftn(kj * np.fft.fftn(s)).real for kj in k] for s in first])
    source = (np.trace(strain) ** 2 - np.einsum("ij...,ji...", strain, strain)) / 2
    second = vectors(full, "displacement") - first
    found = sum(kj * np.fft.fftn(s) for kj, s in zip(k, second))[:8, :8, :8]
    expected = -3 / 7 * np.fft.fftn(source)[:8, :8, :8]
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)
    # v = aH(Ψ₁ + 2Ψ₂), while matter dominates.
    velocity = 10 * np.sqrt(270.73) * (first + 2 * second)
    assert np.linalg.norm(vectors(full, "particle_velocity") - velocity) < 3e-3 * np.linalg.norm(velocity)


def test_the_stored_density_is_the_stored_particles_spline(job):
    store = {"fields": ["density", "potential", "particles"]}
    job.write(PARTICLES, simulation={"grid": 16, "box_mpc_h": 2.0, "scale_factors": [0.3]}, store=store).run()
    snapshot = job.open(RUN).isel(time=0)
    cells = (np.indices((16,) * 3) + vectors(snapshot, "displacement") * 8).reshape(3, -1)
    distance = np.abs((cells[..., None] - np.arange(16) + 8) % 16 - 8)
    weights = (np.maximum(2 - distance, 0) ** 3 - 4 * np.maximum(1 - distance, 0) ** 3) / 6
    expected = np.einsum("p,px,py,pz->xyz", snapshot.particle_mass.values.ravel(), *weights)
    np.testing.assert_allclose(snapshot.density, expected, rtol=1e-4, atol=1e-5)
    assert expected.max() > 10 and snapshot.potential.argmin(...) == snapshot.density.argmax(...)
    assert set(Snapshots(job.out, None)[0]) == {*LABELS, *snapshot.data_vars}
    assert np.array_equal(job.export("--snapshot", 0, run_id=RUN)["displacement_y"], snapshot.displacement_y)


def test_any_threads_and_a_stop_give_the_same_bits(job):
    tables = {"simulation": {"grid": 48, "box_mpc_h": 2.5, "scale_factors": [0.5, 1.0]}, "halos": {}}
    job.write(PARTICLES, tables).run("--threads", 1)
    other = job.beside("other").write(PARTICLES, tables, store={"restart_seconds": 0})
    other.kill_once((other.out / "restart" / f"{RUN}.state").exists, "--threads", "3")
    other.write(PARTICLES, tables).run("--threads", 5)
    assert other.contents() == job.contents() and len(job.table("halos")) > 0


def test_a_cold_twin_has_the_same_long_modes_and_more_small_halos(job):
    twins = ROOT / "pipelines/cold-twin.toml"
    psistream("run", twins, "--out", job.out, "--set=simulation.grid=80", "--set=simulation.redshifts=[127, 1]")
    spectra = job.table("spectra").query("snapshot == 0").pivot(index="k", columns="run_id", values="power")
    ratio = (spectra["fuzzy_seed-0000"] / spectra["cold_seed-0000"]).dropna()
    assert 0.97 < ratio.iloc[0] < 1 and ratio.iloc[-1] < 0.05
    halos = job.table("halos").groupby("run_id").mass
    assert halos.count()["cold_seed-0000"] > halos.count()["fuzzy_seed-0000"] > 0
    assert job.table("halos").core_radius.isna().all()
    page = (job.out / "report.html").read_text()
    assert "no wave effects" in page and "holds down to wavelengths" in page
    assert {"fuzzy-over-cold-0", "mass-function", "profiles"} <= {file.stem for file in (job.out / "report").iterdir()}


def test_its_dataset_says_that_it_has_no_wave_effects_and_where_it_holds(job):
    job.write(PARTICLES).run()
    run, snapshots, spectra = job.table("runs").iloc[0], job.table("snapshots"), job.table("spectra")
    assert run.solver == "particle-mesh" and not run.wave_effects and "no wave effects" in job.open(RUN).comment
    assert list(job.open(RUN).data_vars) == ["density", "dispersion"] and snapshots.grid_error.isna().all()
    shells = spectra.merge(snapshots)
    assert shells.power[shells.k > shells.max_wavenumber].isna().all() and shells.power.count() >= 4
    psistream("verify", job.out)
    assert json.loads(psistream("plan", job.file, "--json").stdout)["runs"][0]["resolved_until"] == 1


def test_a_file_of_one_stream_is_a_start_and_one_of_two_is_refused(job, tmp_path):
    (wave := job.beside("wave").write(simulation={"seeds": [20], "grid": 48, "scale_factors": [0.02, 0.05]})).run()
    np.save(tmp_path / "psi.npy", wave.open(RUN).psi[0].values)
    from_file = {
        "simulation": {"grid": 48, "scale_factors": [0.05]},
        "initial": {"spectrum": None, "file": "psi.npy", "redshift": 49},
    }
    job.write(PARTICLES, from_file).run()
    np.testing.assert_allclose(
        job.table("spectra").power[:2], wave.table("spectra").query("snapshot == 1").power[:2], rtol=0.01
    )
    np.save(tmp_path / "psi.npy", np.cos(np.arange(48) * np.pi / 12) * np.ones((48,) * 3, complex))
    assert "one stream" in job.beside("two").write(PARTICLES, from_file).run(code=2).stderr


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"store": {"fields": ["psi"]}}, "store only what it gives: potential, density, particles"),
        (TRAINING, "use runs of the wave solver"),
        ({"initial": {"cold": True}}, "the table has a cutoff, which cannot be undone"),
        ({"initial": {"cold": True, "spectrum": None}, "simulation": {"solver": "wave"}}, "no wave resolves it"),
        ({"sweep": {'"simulation.box_mpc_h"': [1, 50]}}, "differs between these cases"),
        ({"initial": {"dataset": "."}}, "cannot go on from stored states"),
    ],
)
def test_what_particles_cannot_do_is_refused(job, tables, message):
    assert message in job.write(PARTICLES, tables).refusal()


def test_a_start_after_streams_have_crossed_is_refused(job):
    job.write(PARTICLES, LARGE_BOX, simulation={"box_mpc_h": 50.0}, initial={"redshift": 1})
    assert "start at a higher redshift" in job.run(code=2).stderr
