"""Naming a snapshot as a cosmologist does, and exporting ψ on another grid."""

import numpy as np
import pytest

import oracle
from product import psistream

REDSHIFTS = {"simulation": {"seeds": [0], "scale_factors": None, "redshifts": [127, 29, 20]}}


def refusal(job, *flags):
    return psistream("export", job.out, "--run", "seed-0000", "--out", job.folder / "x.npz", *flags, code=2).stderr


def test_redshifts_are_the_same_snapshots_as_their_scale_factors(job):
    job.write(REDSHIFTS).run()
    assert list(job.table("snapshots").a) == [1 / 128, 1 / 30, 1 / 21]
    before = job.contents()
    job.run("--set", f"simulation.scale_factors=[{1 / 128}, {1 / 30}, {1 / 21}]")
    assert job.contents() == before
    spaced = job.beside("spaced").write(simulation={"seeds": [0]})
    spaced.run("--set", "simulation.redshifts={ from = 50, to = 30, count = 3 }")
    assert list(spaced.table("snapshots").a) == [1 / 51, 1 / 41, 1 / 31]


@pytest.mark.parametrize(
    ("simulation", "words"),
    [
        ({"redshifts": [20, 30]}, "falling"),
        ({"redshifts": [200, 30]}, "initial.redshift"),
        ({"redshifts": [30, -1]}, "down to 0"),
        ({"redshifts": []}, "at least one"),
        ({"redshifts": None}, "`redshifts = "),
        ({"scale_factors": [0.02]}, "one of the two"),
    ],
)
def test_bad_redshifts_are_refused(job, simulation, words):
    assert words in job.write(REDSHIFTS, simulation=simulation).refusal()


def test_a_snapshot_is_found_by_any_of_its_names(job):
    job.write(REDSHIFTS).run()
    for flags in (["--z", 20], ["--snapshot", 2], ["--a", 0.0476], ["--a", 0.04762], ["--a", np.float32(1 / 21)]):
        assert job.export(*flags)["a"] == 1 / 21
    assert job.export("--a", 0.0078)["a"] == 1 / 128
    for flags in (["--a", 0.05], ["--a", 0.04765], ["--z", 20.1], ["--snapshot", 3]):
        assert "has no snapshot" in refusal(job, *flags)


def test_digits_that_fit_several_snapshots_are_refused(job):
    job.write(simulation={"seeds": [0], "scale_factors": [0.02001, 0.02002, 0.03, 0.03001]}).run()
    assert "give more digits" in refusal(job, "--a", 0.02)
    assert job.export("--a", 0.03)["a"] == 0.03


@pytest.mark.parametrize("solver", ["wave", "carrier"])
def test_a_part_of_the_box_is_a_window_on_the_whole(job, solver):
    job.write(simulation={"solver": solver, "seeds": [0], "precision": "f64"}).run()
    whole = job.export("--z", 49, "--grid", 100)
    stored = job.export("--z", 49)
    nodes = stored["psi"] if solver == "wave" else stored["envelope"] * np.exp(1j * stored["carrier_phase"])
    np.testing.assert_allclose(job.export("--z", 49, "--grid", 32)["psi"], nodes, atol=1e-12)
    np.testing.assert_allclose(whole["psi"], oracle.interpolate(nodes, 100), atol=1e-4)
    part = job.export("--z", 49, "--grid", 13, "--corner", "0.95,-0.02,0.3", "--size", 0.13)
    window = np.ix_(*((start + np.arange(13)) % 100 for start in (95, -2, 30)))
    for name in ("psi", "potential"):
        np.testing.assert_allclose(part[name], whole[name][window], atol=1e-10)
    assert (part["corner_x"], part["size_mpc_h"], part["box_mpc_h"]) == (0.95, 0.13, 1)


def test_a_part_is_never_taken_for_a_periodic_box(job):
    job.run()
    job.export("--a", 0.02, "--grid", 32, "--corner", "0,0,0", "--size", 0.5)
    tables = {"simulation": {"seeds": None}, "initial": {"spectrum": None, "file": "exported.npz", "redshift": 49}}
    assert "only a part" in job.beside("again").write(tables).refusal()
    assert "size" in refusal(job, "--a", 0.02, "--grid", 8, "--corner", "0,0,0", "--size", 2)
    assert "grid" in refusal(job, "--a", 0.02, "--grid", 0)
