"""What "resolved" and a value in `spectra` promise, against finer grids. These seeds set no constant."""

import numpy as np
import pytest

import oracle
from product import psistream

# A smooth flow that outruns its grid, and a halo whose core does.
FLOW = {"simulation": {"grid": 32, "seeds": [20, 21, 22], "scale_factors": np.geomspace(0.035, 0.1, 30).tolist()}}
HALO = {
    "cosmology": {"sigma8": 8.0},
    "simulation": {
        "box_mpc_h": 0.4,
        "grid": 40,
        "seeds": [20, 21, 22],
        "scale_factors": np.geomspace(0.1, 0.4, 36).tolist(),
    },
}


@pytest.mark.parametrize("tables", [FLOW, HALO], ids=["flow", "halo"])
def test_resolved_means_under_one_percent_and_a_run_stops_soon_before_that(job, tables):
    job.write(tables, simulation={"allow_unresolved": True}).run()
    settings = {"allow_unresolved": True, "grid": 2 * tables["simulation"]["grid"]}
    (fine := job.beside("fine").write(tables, simulation=settings)).run()
    spectra, true_spectra = job.table("spectra"), fine.table("spectra")
    for run in job.table("runs").itertuples():
        own, truth = job.open(run.run_id), fine.open(run.run_id)
        errors = (max(oracle.grid_errors(own.psi[time].values, truth.psi[time].values)) for time in range(len(own.a)))
        first_wrong = next(a for a, error in zip(own.a.values, errors) if error > 0.01)
        assert 0.8 * first_wrong < run.resolved_until < first_wrong
    both = spectra.merge(true_spectra, on=["run_id", "snapshot", "modes", "k"], suffixes=("", "_true")).dropna()
    assert len(both) > 100 and (both.power / both.power_true - 1).abs().max() < 0.1


@pytest.mark.parametrize(("precision", "sigma8"), [("f32", 0.8), ("f64", 0.8), ("f32", 0.01)])
def test_a_shell_that_is_noise_has_no_value(job, precision, sigma8):
    simulation = {"grid": 64, "seeds": [20, 21], "scale_factors": [0.01, 0.04, 0.06], "precision": precision}
    job.write(simulation=simulation, cosmology={"sigma8": sigma8}).run()
    converged = simulation | {"precision": "f64", "accuracy": 2, "grow_grid": False}
    (truth := job.beside("truth").write(simulation=converged, cosmology={"sigma8": sigma8})).run()
    found, expected = job.table("spectra"), truth.table("spectra")
    has_value = found.power.notna()
    np.testing.assert_allclose(found.power[has_value], expected.power[has_value], rtol=0.1)
    assert has_value[found.k < 25].all() and not has_value[found.k > 150].any()


def test_rounding_does_not_add_up_with_the_steps(job):
    simulation = {"seeds": [20], "scale_factors": [0.03], "steps": 10_000}
    job.write(simulation=simulation).run()
    (double := job.beside("double").write(simulation=simulation | {"precision": "f64"})).run()
    assert oracle.density_error(job.open("seed-0020").psi[0].values, double.open("seed-0020").psi[0].values) < 3e-4


def test_default_steps_follow_a_collapsing_peak(job):
    """This one grows severalfold in its last dynamical time."""
    simulation = {"grid": 256, "seeds": [0], "scale_factors": [0.202]}
    job.write(simulation=simulation, store={"keep_snapshots": False}).run()
    (exact := job.beside("exact").write(simulation=simulation | {"accuracy": 2}, store={"keep_snapshots": False})).run()
    assert job.table("snapshots").max_density[0] == pytest.approx(exact.table("snapshots").max_density[0], rel=5e-3)


def advice(done):
    lines = [line.split("--out with ")[1] for line in done.stderr.splitlines() if "--out with" in line]
    return [line.split(", or end")[0].split() for line in lines]


@pytest.mark.parametrize("grid", [8, 16, 32])
def test_the_advised_grid_does_at_the_first_try_and_is_not_lavish(job, grid):
    job.write(simulation={"grid": grid, "seeds": [20, 21, 22, 23], "scale_factors": [0.07]})
    [flags] = advice(job.run(code=3))
    psistream("run", job.file, "--out", job.folder / "finer", *flags)
    assert int(flags[1].removeprefix("simulation.grid=")) <= 80


def test_the_advice_names_each_case_that_needs_it_and_no_other(job):
    job.write(simulation={"grid": None, "scale_factors": [0.05]})
    cases = {"small": (0.5, 16), "large": (2.0, 32), "middle": (1.0, 16)}
    lines = (
        f"[[case]]\nname = '{name}'\nsimulation = {{ box_mpc_h = {box}, grid = {n} }}\n"
        for name, (box, n) in cases.items()
    )
    job.file.write_text(job.file.read_text() + "".join(lines))
    commands = advice(job.run(code=3))
    assert [flags[:2] for flags in commands] == [["--case", "large"], ["--case", "middle"]]
    for flags in commands:
        other = job.beside(flags[1])
        psistream("run", job.file, "--out", other.out, *flags)
        psistream("run", other.out / "pipeline.toml", "--out", other.out)
        assert set(other.table("runs").case_name) == {flags[1]}


def test_the_advice_never_passes_the_largest_grid(job):
    done = job.write(simulation={"box_mpc_h": 4.0, "scale_factors": [1.0]}).run(code=3)
    assert not advice(done) and "no grid up to the limit" in done.stderr
    assert "no grid up to the limit" in psistream("plan", job.file).stdout
