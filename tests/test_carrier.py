"""The carrier solver, against the wave solver and through every command. These seeds set no constant."""

import json
import re
import shutil

import numpy as np
import pytest

import oracle
import psistream as module
from product import LABELS, START, TRAINING, flip, psistream
from psistream.torch import Snapshots

CARRIER = {"simulation": {"solver": "carrier"}}
# ψ needs a grid of about 128 here.
FAST_FLOW = {"simulation": {"box_mpc_h": 2.0, "grid": 40, "seeds": [20], "scale_factors": [0.02, 0.05]}}


def true_wave(job, *layers, grid):
    (wave := job.beside("wave").write(*layers, simulation={"solver": "wave", "grid": grid, "accuracy": 2})).run()
    return wave


@pytest.mark.parametrize("precision", ["f32", "f64"])
def test_it_gives_the_wave_solvers_fields_and_spectra_on_a_third_of_the_grid(job, precision):
    store = {"fields": ["envelope", "carrier_phase", "density", "potential", "velocity"]}
    job.write(CARRIER, FAST_FLOW, simulation={"precision": precision}, store=store).run()
    wave = true_wave(job, FAST_FLOW, {"store": {"fields": ["psi", "potential", "velocity"]}}, grid=160)
    truth, own = wave.open("seed-0020").isel(time=1), job.open("seed-0020").isel(time=1)
    exported = job.export("--snapshot", 1, "--grid", 160, run_id="seed-0020")
    assert oracle.density_error(exported["psi"], truth.psi.values) < 2e-4
    assert np.abs(exported["psi"] - truth.psi.values).max() < 2e-3
    nodes = truth.isel(x=slice(None, None, 4), y=slice(None, None, 4), z=slice(None, None, 4))
    np.testing.assert_allclose(own.envelope * np.exp(1j * own.carrier_phase), nodes.psi, atol=2e-3)
    np.testing.assert_allclose(own.density, np.abs(nodes.psi) ** 2, atol=2e-3)
    for name in ("potential", "velocity_y"):
        np.testing.assert_allclose(own[name], nodes[name], atol=1e-3 * float(nodes[name].max()))
    rows = job.table("snapshots")
    assert rows.mass_error.max() < 2e-6 and rows.energy_error.max() < 2e-5
    both = job.table("spectra").merge(wave.table("spectra"), on=["snapshot", "modes", "k"]).dropna()
    assert len(both) > 15 and (both.power_x / both.power_y - 1).abs().max() < 0.1


def test_resolved_means_under_one_percent_anywhere_and_a_run_stops_soon_before_that(job):
    times = np.geomspace(0.08, 0.2, 24).tolist()
    tables = {"simulation": {"grid": 24, "seeds": [20, 21, 22], "scale_factors": times, "allow_unresolved": True}}
    job.write(CARRIER, tables).run()
    (fine := job.beside("fine").write(CARRIER, tables, simulation={"grid": 48})).run()
    for run in job.table("runs").itertuples():
        own, truth = job.open(run.run_id).envelope.values, fine.open(run.run_id).density.values
        first_wrong = next(a for a, *fields in zip(times, own, truth) if oracle.worst_error(*fields) > 0.01)
        assert 0.82 * first_wrong < run.resolved_until < first_wrong


def test_a_step_that_is_too_long_for_the_grid_stops_the_run(job):
    job.write(CARRIER, simulation={"grid": 48, "seeds": [20], "scale_factors": [0.1], "steps": 3}).run(code=3)
    assert job.table("runs").snapshots[0] == 0


@pytest.mark.parametrize("box", [1.0, 4.0], ids=["resolved", "aliased"])
def test_a_file_starts_it_whether_or_not_its_grid_resolves_psi(job, box):
    simulation = {"box_mpc_h": box, "grid": 48, "seeds": [20], "scale_factors": [0.02, 0.04]}
    job.write(CARRIER, simulation=simulation).run()
    np.savez(job.folder / "start.npz", **job.export("--a", 0.02, "--grid", 48, run_id="seed-0020"))
    initial = {"spectrum": None, "file": "start.npz", "redshift": 49}
    (again := job.beside("again").write(CARRIER, simulation=simulation, initial=initial)).run()
    assert "unresolved" not in psistream("plan", again.file).stdout or box > 1
    found, expected = (each.export("--a", 0.04, "--grid", 64, run_id="seed-0020")["psi"] for each in (again, job))
    assert oracle.psi_error(found, expected) < 3e-4


def test_particles_start_it(job):
    tables = {"simulation": {"grid": 48, "seeds": [20], "scale_factors": [0.03]}, "initial": {"method": "particles"}}
    job.write(CARRIER, tables).run()
    truth = true_wave(job, tables, grid=48).open("seed-0020").psi[0].values
    assert oracle.density_error(job.open("seed-0020").envelope[0].values, truth) < 1e-3


def test_a_start_that_particles_leave_noisy_says_so(job):
    job.write(CARRIER, FAST_FLOW, simulation={"grid": 96}, initial={"method": "particles"})
    assert 'initial.method = "field"' in job.run(code=3).stderr


def test_rounding_spares_the_carrier_phase(job):
    job.write(CARRIER, FAST_FLOW).run()
    (rounded := job.beside("rounded").write(CARRIER, FAST_FLOW, store={"mantissa_bits": 8})).run()
    found, expected = (each.export("--a", 0.05, "--grid", 50, run_id="seed-0020")["psi"] for each in (rounded, job))
    assert 1e-5 < oracle.psi_error(found, expected) < 2**-9


def test_a_sweep_of_solvers_is_sharded_verified_reported_and_read(job):
    job.write(sweep={"simulation.solver": ["wave", "carrier"]})
    for shard in ("0/2", "1/2"):
        job.run("--shard", shard)
    psistream("run", job.out / "pipeline.toml", "--out", job.out)
    assert sorted(job.table("runs").solver) == ["carrier", "carrier", "wave", "wave"]
    expected = job.contents()
    flip(job.shard("solver-carrier_seed-0001", 1, "carrier_phase"))
    assert "solver-carrier_seed-0001, snapshot 1" in psistream("verify", job.out, code=1).stdout
    job.run()
    assert job.contents() == expected
    psistream("report", job.out)
    assert (job.out / "report/projection-0.png").exists() and "<td>carrier" in (job.out / "report.html").read_text()
    ensemble = module.open_ensemble(job.out, case="solver-carrier")
    assert set(ensemble.data_vars) == {"envelope", "carrier_phase", "density", "potential"}
    assert set(Snapshots(job.out, None, case="solver-carrier")[0]) == {*LABELS, *ensemble.data_vars}
    with pytest.raises(ValueError, match="give one `case`"):
        module.open_ensemble(job.out)


def test_what_it_cannot_do_is_refused(job):
    assert "only on the CPU" in job.write(CARRIER).refusal("--device", "cuda")
    assert "export --grid" in job.write(CARRIER, store={"fields": ["psi"]}).refusal()
    assert "wave solver has no `envelope`" in job.write(store={"fields": ["envelope"]}).refusal()
    assert "runs of the wave solver" in job.write(CARRIER, TRAINING).refusal()


def test_a_wave_run_that_will_not_fit_is_told_the_solver_and_grid_that_will(job):
    job.write(simulation={"box_mpc_h": 6.0, "grid": 64, "seeds": [20], "scale_factors": [0.05]})
    advised = json.loads(psistream("plan", job.file, "--json").stdout)["total"]["alternative"]
    assert advised["solver"] == "carrier" and advised["grid"] <= 160
    assert f"a grid of {advised['grid']} should do" in psistream("plan", job.file).stdout
    assert f"`grid = {advised['grid']}`" in job.refusal("--set", "simulation.grid=4096")
    flags = re.search(r"--set simulation.solver=carrier[^,\n]*", job.run(code=3).stderr)[0].split()
    shutil.rmtree(job.out)
    job.run(*flags)


def test_plan_foresees_where_it_stops_and_the_advised_grid_goes_on(job):
    job.write(CARRIER, simulation={"box_mpc_h": 2.0, "seeds": [20, 21, 22, 23], "scale_factors": [0.3]})
    foreseen = [run["resolved_until"] for run in json.loads(psistream("plan", job.file, "--json").stdout)["runs"]]
    assert "no grid" in job.run(code=3).stderr
    stops = job.table("runs").resolved_until
    np.testing.assert_allclose(stops, foreseen, rtol=0.2)
    later = job.beside("later").write(CARRIER, simulation={"box_mpc_h": 2.0, "seeds": [20]})
    end = f"--set=simulation.scale_factors=[{1.1 * stops[0]}]"
    grid = re.search(r"simulation.grid=\d+", later.run(end, code=3).stderr)[0]
    shutil.rmtree(later.out)
    later.run(end, "--set", grid)


@pytest.mark.parametrize("solver", ["wave", "carrier"])
def test_linear_power_is_what_a_faint_run_has(job, solver):
    simulation = {"solver": solver, "box_mpc_h": 2.0, "seeds": [20], "scale_factors": [START, 0.1], "precision": "f64"}
    job.write(simulation=simulation, cosmology={"sigma8": 1e-3}, initial={"fixed_amplitude": True}).run()
    shells = job.table("spectra").dropna()
    assert shells.k.max() > 30
    np.testing.assert_allclose(shells.power, shells.linear_power, rtol=0.02)
